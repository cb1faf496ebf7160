"""Scoring with FP8 products, for `precision: fp8`."""

import torch
from torch import nn
from torch.nn import functional

from rerank_ray.model.backends import activations
from rerank_ray.model.backends.cuda.kernels import quantize_rows
from rerank_ray.model.backends.cuda.layers import fuse_query_key_value, iter_encoder_modules

FEATURE_MULTIPLE = 16  # required by the FP8 product


class Fp8Linear(nn.Linear):
    quantized_weight: torch.Tensor
    weight_scales: torch.Tensor
    gelu_on_input = False  # the preceding activation, fused with the quantization

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows, row_scales = quantize_rows(input.flatten(0, -2), apply_gelu=self.gelu_on_input)
        outputs = functional.scaled_mm(
            rows,
            self.quantized_weight.T,
            scale_a=row_scales,
            scale_recipe_a=functional.ScalingType.RowWise,
            scale_b=self.weight_scales.T,
            scale_recipe_b=functional.ScalingType.RowWise,
            bias=self.bias,
            output_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
        return outputs.unflatten(0, input.shape[:-1])


def quantize_model(model: nn.Module) -> None:
    """Convert every plain linear layer. The head's layers have another class, and stay in float32."""
    fuse_query_key_value(model)
    for module in model.modules():
        if type(module) is nn.Linear and all(size % FEATURE_MULTIPLE == 0 for size in module.weight.shape):
            module.quantized_weight, module.weight_scales = quantize_rows(module.weight.data)
            module.__class__ = Fp8Linear
    for layer in iter_encoder_modules(model):
        activation = getattr(getattr(layer, "intermediate", None), "intermediate_act_fn", None)
        if activations.is_gelu(activation) and isinstance(layer.output.dense, Fp8Linear):
            layer.output.dense.gelu_on_input = True
            layer.intermediate.intermediate_act_fn = nn.Identity()
