"""Scoring in int8 on a CPU: with oneDNN, unless the int8 kernel of `kernels.gemm` applies."""

import numpy as np
import torch
from torch import nn

from rerank_ray import numba_cache
from rerank_ray.errors import UserError
from rerank_ray.model import torch_internals
from rerank_ray.model.backends.cpu import quantized_layers
from rerank_ray.model.backends.cpu.kernels.cpu_features import HAS_INT8, HAS_INT16
from rerank_ray.model.backends.cpu.kernels.quantization import pack_int8, quantize_to_int8
from rerank_ray.model.layer_replacement import ReplacementLinear, replace_layers


@numba_cache.njit(fastmath=True)
def _quantize_activations(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 values with a zero point of 128, and their scales.

    Each row has its own scale, since a few tokens have far larger values than the rest.
    """
    quantized_values = np.empty(values.shape, np.uint8)
    scales = np.empty((len(values), 1), np.float32)
    value_bits = values.view(np.int32)
    for row in range(len(values)):
        max_bits = np.int32(1 << 23)
        # Positive floats have the same order as their bits, and the integer maximum vectorizes.
        for column in range(values.shape[1]):
            max_bits = max(max_bits, np.int32(value_bits[row, column] & 0x7FFFFFFF))
        scale = np.float32(np.int32(max_bits).view(np.float32) / np.float32(127) + np.float32(1e-30))
        # Rounded up to a value that bf16 represents exactly.
        scales[row, 0] = np.int32((np.float32(scale).view(np.int32) + 0xFFFF) & ~0xFFFF).view(np.float32)
        inverse_scale = np.float32(1) / scales[row, 0]
        for column in range(values.shape[1]):
            quantized_values[row, column] = np.int32(values[row, column] * inverse_scale + np.float32(128.5))
    return quantized_values, scales


class OneDnnInt8Linear(ReplacementLinear):
    packed_weight: torch_internals.PackedInt8Weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.flatten(0, -2).float().contiguous().numpy()
        quantized_values, scales = map(torch.from_numpy, _quantize_activations(rows))
        output = torch_internals.apply_int8_linear(quantized_values, self.packed_weight, input.dtype)
        scales = scales.to(output.dtype)
        output = output.mul_(scales) if self.bias is None else torch.addcmul(self.bias, output, scales, out=output)
        return output.unflatten(0, input.shape[:-1])


def quantize_linear_layers(model: nn.Module, dtype: torch.dtype, batch_tokens: int) -> None:
    """Quantize every plain `nn.Linear` from its float32 weights. The head's layers are subclasses and are skipped."""
    if dtype == torch.int16 and HAS_INT8:
        quantized_layers.pack_for_scoring(model, pack_int8)
        return
    # Without VNNI, x86 adds two products in 16 bits with saturation; 2 * 255 * 64 just fits.
    max_magnitude = 64 if HAS_INT16 and not HAS_INT8 else 127

    def quantize_layer(layer: nn.Module) -> nn.Module | None:
        if type(layer) is not nn.Linear:
            return None
        quantized_values, scales = quantize_to_int8(layer.weight.data, max_magnitude)
        quantized_layer = OneDnnInt8Linear.from_layer(layer)
        try:
            quantized_layer.packed_weight = torch_internals.pack_int8_weight(quantized_values, scales, batch_tokens)
        except (AttributeError, RuntimeError) as error:
            raise UserError(f"this build of torch cannot compute in int8: {error}") from None
        return quantized_layer

    replace_layers(model, quantize_layer)
