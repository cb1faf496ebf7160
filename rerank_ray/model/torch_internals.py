"""Uses of torch's private APIs. Check each of them when raising torch's upper version bound.

The oneDNN operators are those that `torch.compile` emits for frozen weights; eager mode has no public equivalent.
"""

import ctypes

import torch

# From the OpenMP runtime that torch has loaded. None if it has none.
GOMP_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)

type PackedInt8Weight = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # values, scales and zero points


def supports_onednn_bf16() -> bool:
    # Unlike `torch.cpu.get_capabilities()`, this includes the CPUs on which oneDNN emulates bf16.
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_bf16_weight(weight: torch.Tensor, batch_tokens: int) -> torch.Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, batch_tokens)


def apply_bf16_linear(
    values: torch.Tensor, packed_weight: torch.Tensor, bias: torch.Tensor | None, activation: str
) -> torch.Tensor:
    """`activation` is `gelu` or `none`."""
    return torch.ops.mkldnn._linear_pointwise(values, packed_weight, bias, activation, [], "none")


def pack_int8_weight(quantized_values: torch.Tensor, scales: torch.Tensor, batch_tokens: int) -> PackedInt8Weight:
    """Raises AttributeError or RuntimeError if this build of torch lacks the operator."""
    packed_values = torch.ops.onednn.qlinear_prepack(quantized_values, [batch_tokens, quantized_values.shape[1]])
    return packed_values, scales, torch.zeros(len(scales), dtype=torch.long)


def apply_int8_linear(values: torch.Tensor, packed_weight: PackedInt8Weight, output_dtype: torch.dtype) -> torch.Tensor:
    """`values` are uint8, with a scale of 1 and a zero point of 128."""
    return torch.ops.onednn.qlinear_pointwise(
        values, 1.0, 128, *packed_weight, None, 1.0, 0, output_dtype, "none", [], ""
    )


def apply_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: tuple[torch.Tensor, torch.Tensor],
    max_lengths: tuple[int, int],
    dropout: float,
    window: int | None,
) -> torch.Tensor:
    """`offsets` and `max_lengths` are those of the queries and of the keys.

    The public `varlen_attn` has no dropout, so training would need this operator in any case.
    """
    outputs = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        *offsets,
        *max_lengths,
        dropout,
        False,
        False,
        window_size_left=window,
        window_size_right=window,
    )
    return outputs[0]
