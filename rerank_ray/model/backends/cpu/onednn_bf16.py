"""Scoring in bf16 on a CPU, with the weights reordered into oneDNN's layout once instead of on each call."""

import torch
from torch import nn

from rerank_ray.model import torch_internals
from rerank_ray.model.backends.cpu.gelu_fusion import fuse_gelu
from rerank_ray.model.layer_replacement import ReplacementLinear, replace_layers


class OneDnnBf16Linear(ReplacementLinear):
    packed_weight: torch.Tensor
    gelu_output_count = 0

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        activation = "gelu" if self.gelu_output_count else "none"
        return torch_internals.apply_bf16_linear(input, self.packed_weight, self.bias, activation)


def pack_for_scoring(model: nn.Module, batch_tokens: int) -> None:
    """Pack every plain `nn.Linear` that has bf16 weights."""

    def pack_layer(layer: nn.Module) -> nn.Module | None:
        if type(layer) is not nn.Linear or layer.weight.dtype != torch.bfloat16:
            return None
        packed_layer = OneDnnBf16Linear.from_layer(layer)
        packed_layer.packed_weight = torch_internals.pack_bf16_weight(layer.weight.data, batch_tokens)
        return packed_layer

    replace_layers(model, pack_layer)
    fuse_gelu(model, lambda layer, output_count: type(layer) is OneDnnBf16Linear and output_count == layer.out_features)
