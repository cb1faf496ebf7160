"""Put fused kernels into the layers of the architectures that have a packed forward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from rerank_ray.model.architectures import supports_packing
from rerank_ray.model.architectures.layers import GPU_KERNEL_ARCHITECTURES
from rerank_ray.model.backends import activations
from rerank_ray.model.backends.cuda import kernels
from rerank_ray.model.layer_replacement import ReplacementLayerNorm


class FusedLayerNorm(ReplacementLayerNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return kernels.AddNorm.apply(input, None, self.weight, self.bias, self.eps)[1]

    def add_and_norm(self, update: torch.Tensor, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return kernels.AddNorm.apply(update, hidden, self.weight, self.bias, self.eps)


class FusedGatedMlp(nn.Module):
    """ModernBERT's MLP, with the same parameter names."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.Wi = mlp.Wi
        self.drop = mlp.drop
        self.Wo = mlp.Wo

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.Wo(self.drop(kernels.GatedGelu.apply(self.Wi(input))))


class GeluLinear(nn.Linear):
    """GELU as the epilogue of cuBLASLt's product. It is the tanh form, which is within 0.0005 of the exact one."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        outputs = torch._addmm_activation(self.bias, input.flatten(0, -2), self.weight.T, use_gelu=True)
        return outputs.unflatten(0, input.shape[:-1])


def iter_encoder_modules(model: nn.Module) -> Iterator[Any]:
    """Yield the modules of the supported encoders in `model`. Other architectures may bypass a layer's `forward`."""
    modules: list[Any] = list(model.modules())
    for encoder in modules:
        is_packed_body = getattr(encoder, "base_model", None) is encoder and supports_packing(encoder)
        if is_packed_body and encoder.config.model_type in GPU_KERNEL_ARCHITECTURES:
            yield from list(encoder.modules())


def fuse_elementwise_layers(model: nn.Module) -> None:
    """The replacements have gradients, and keep the parameter names."""
    for module in iter_encoder_modules(model):
        for name, child in module.named_children():
            if type(child) is nn.LayerNorm:
                module.set_submodule(name, FusedLayerNorm.from_layer(child).train(child.training))
        mlp: Any = getattr(module, "mlp", None)
        if type(mlp).__name__ == "ModernBertMLP" and activations.is_gelu(mlp.act):
            module.mlp = FusedGatedMlp(mlp)


def fuse_query_key_value(model: nn.Module) -> None:
    """Add one linear layer for the three projections of each attention module, whose weights become views of it."""
    for attention in iter_encoder_modules(model):
        if not hasattr(attention, "query") or hasattr(attention, "query_key_value"):
            continue
        projections = (attention.query, attention.key, attention.value)
        fused = nn.Linear(attention.query.in_features, 3 * attention.query.out_features, device="meta")
        for name in ("weight", "bias"):
            values = torch.cat([getattr(projection, name).data for projection in projections])
            setattr(fused, name, nn.Parameter(values))
            for projection, view in zip(projections, values.chunk(3), strict=True):
                getattr(projection, name).data = view
        attention.query_key_value = fused


def fuse_for_scoring(model: nn.Module) -> None:
    fuse_elementwise_layers(model)
    fuse_query_key_value(model)
    for module in iter_encoder_modules(model):
        if activations.is_gelu(getattr(module, "intermediate_act_fn", None)):
            module.dense.__class__ = GeluLinear
            module.intermediate_act_fn = nn.Identity()
