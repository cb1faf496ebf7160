"""Triton kernels for the memory-bound steps of a layer. Each reads its input once and computes in float32."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

TILE_ELEMENTS = 2048
NORM_BACKWARD_PROGRAMS = 1024  # each sums the weight gradients of its rows, so there are no atomics
FP8_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)

# The row count differs between batches, and must not cause a recompilation.
row_kernel = triton.jit(do_not_specialize=["row_count"])


class Tiling(NamedTuple):
    program_count: int
    constants: dict[str, int]


def choose_tiling(row_count: int, width: int) -> Tiling:
    """Divide a matrix into tiles of whole rows, with about `TILE_ELEMENTS` elements each."""
    tile_width = triton.next_power_of_2(width)
    tile_height = max(TILE_ELEMENTS // tile_width, 1)
    warp_count = 4 if tile_width <= TILE_ELEMENTS else 8
    constants = {"WIDTH": width, "TILE_HEIGHT": tile_height, "TILE_WIDTH": tile_width, "num_warps": warp_count}
    return Tiling(triton.cdiv(row_count, tile_height), constants)


@triton.jit
def _index_tile(
    tile_index: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows = (tile_index * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)).to(tl.int64)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    return rows, columns, (rows < row_count) & (columns < WIDTH)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _standardize(
    values: tl.tensor, mask: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / WIDTH + epsilon)
    return centered * inverse_deviation, inverse_deviation


@triton.jit
def _normal_cdf(values: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)


@row_kernel
def _norm_forward(
    inputs: tl.tensor,
    residuals: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = _index_tile(tl.program_id(0), row_count, WIDTH, TILE_HEIGHT, TILE_WIDTH)
    offsets = rows * WIDTH + columns
    values = _load(inputs + offsets, mask)
    if residuals is not None:
        # Rounded first, so that the backward pass normalizes the same values.
        rounded = (values + _load(residuals + offsets, mask)).to(sums.dtype.element_ty)
        tl.store(sums + offsets, rounded, mask)
        values = rounded.to(tl.float32)
    values, _ = _standardize(values, mask, epsilon, WIDTH)
    values *= _load(weight + columns, columns < WIDTH)
    if bias is not None:
        values += _load(bias + columns, columns < WIDTH)
    tl.store(outputs + offsets, values, mask)


@row_kernel
def _norm_backward(
    sums: tl.tensor,
    weight: tl.tensor,
    sum_gradients: tl.tensor,
    output_gradients: tl.tensor,
    input_gradients: tl.tensor,
    partial_gradients: tl.tensor,
    epsilon: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    all_columns = tl.arange(0, TILE_WIDTH)
    scale = _load(weight + all_columns, all_columns < WIDTH)[None, :]
    weight_gradient = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    bias_gradient = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    tile_index = tl.program_id(0)
    while tile_index * TILE_HEIGHT < row_count:
        rows, columns, mask = _index_tile(tile_index, row_count, WIDTH, TILE_HEIGHT, TILE_WIDTH)
        offsets = rows * WIDTH + columns
        standardized, inverse_deviation = _standardize(_load(sums + offsets, mask), mask, epsilon, WIDTH)
        upstream = _load(output_gradients + offsets, mask)
        weight_gradient += upstream * standardized
        bias_gradient += upstream
        scaled = upstream * scale
        projection = tl.sum(scaled, 1)[:, None] + standardized * tl.sum(scaled * standardized, 1)[:, None]
        gradient = (scaled - projection / WIDTH) * inverse_deviation
        if sum_gradients is not None:
            gradient += _load(sum_gradients + offsets, mask)
        tl.store(input_gradients + offsets, gradient, mask)
        tile_index += tl.num_programs(0)
    partial_gradients += tl.program_id(0) * 2 * WIDTH + all_columns
    tl.store(partial_gradients, tl.sum(weight_gradient, 0), all_columns < WIDTH)
    tl.store(partial_gradients + WIDTH, tl.sum(bias_gradient, 0), all_columns < WIDTH)


class AddNorm(torch.autograd.Function):
    """Return `inputs + residuals` and its layer norm. Without `residuals`, the first result is None."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        residuals: torch.Tensor | None,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        epsilon: float,
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        inputs = inputs.contiguous()
        outputs = torch.empty_like(inputs)
        sums = None
        if residuals is not None:
            residuals = residuals.contiguous()
            sums = torch.empty_like(inputs)
        row_count = inputs.numel() // len(weight)
        program_count, constants = choose_tiling(row_count, len(weight))
        _norm_forward[(program_count,)](inputs, residuals, weight, bias, sums, outputs, epsilon, row_count, **constants)
        context.save_for_backward(inputs if sums is None else sums, weight)
        context.epsilon = epsilon
        context.set_materialize_grads(False)  # BERT does not use the sum
        return sums, outputs

    @staticmethod
    def backward(context: Any, sum_gradients: torch.Tensor | None, output_gradients: torch.Tensor) -> Any:
        sums, weight = context.saved_tensors
        row_count = sums.numel() // len(weight)
        program_count, constants = choose_tiling(row_count, len(weight))
        program_count = min(program_count, NORM_BACKWARD_PROGRAMS)
        input_gradients = torch.empty_like(sums)
        partial_gradients = sums.new_empty((program_count, 2, len(weight)), dtype=torch.float32)
        if sum_gradients is not None:
            sum_gradients = sum_gradients.contiguous()
        _norm_backward[(program_count,)](
            *(sums, weight, sum_gradients, output_gradients.contiguous(), input_gradients, partial_gradients),
            *(context.epsilon, row_count),
            **constants,
        )
        weight_gradient, bias_gradient = partial_gradients.sum(0).to(weight.dtype)
        _, has_residuals, _, has_bias, _ = context.needs_input_grad
        residual_gradients = input_gradients if has_residuals else None
        return input_gradients, residual_gradients, weight_gradient, bias_gradient if has_bias else None, None


@row_kernel
def _gated_gelu(
    inputs: tl.tensor,
    output_gradients: tl.tensor,
    results: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """Store the outputs in `results`, or the input gradients if there are `output_gradients`."""
    rows, columns, mask = _index_tile(tl.program_id(0), row_count, WIDTH, TILE_HEIGHT, TILE_WIDTH)
    input_offsets = rows * 2 * WIDTH + columns
    values = _load(inputs + input_offsets, mask)
    gates = _load(inputs + input_offsets + WIDTH, mask)
    cdf = _normal_cdf(values)
    if output_gradients is None:
        tl.store(results + rows * WIDTH + columns, values * cdf * gates, mask)
    else:
        upstream = _load(output_gradients + rows * WIDTH + columns, mask)
        density = 0.3989422804014327 * tl.exp(-0.5 * values * values)
        tl.store(results + input_offsets, upstream * gates * (cdf + values * density), mask)
        tl.store(results + input_offsets + WIDTH, upstream * values * cdf, mask)


class GatedGelu(torch.autograd.Function):
    """Return GELU of the first half of the last dimension, times the second half."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.contiguous()
        context.save_for_backward(inputs)
        return _launch_gated_gelu(inputs, None, inputs.new_empty((*inputs.shape[:-1], inputs.shape[-1] // 2)))

    @staticmethod
    def backward(context: Any, output_gradients: torch.Tensor) -> Any:
        (inputs,) = context.saved_tensors
        return _launch_gated_gelu(inputs, output_gradients.contiguous(), torch.empty_like(inputs))


def _launch_gated_gelu(
    inputs: torch.Tensor, output_gradients: torch.Tensor | None, results: torch.Tensor
) -> torch.Tensor:
    row_count = inputs.numel() // inputs.shape[-1]
    program_count, constants = choose_tiling(row_count, inputs.shape[-1] // 2)
    _gated_gelu[(program_count,)](inputs, output_gradients, results, row_count, **constants)
    return results


@row_kernel
def _rotate(
    inputs: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    outputs: tl.tensor,
    direction: tl.tensor,
    token_stride: tl.tensor,
    row_count: tl.tensor,
    HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """A row is one head of one token, and `WIDTH` is half of its size."""
    rows, columns, mask = _index_tile(tl.program_id(0), row_count, WIDTH, TILE_HEIGHT, TILE_WIDTH)
    tokens = rows // HEAD_COUNT
    inputs += tokens * token_stride + rows % HEAD_COUNT * 2 * WIDTH + columns
    first_half = _load(inputs, mask)
    second_half = _load(inputs + WIDTH, mask)
    angle_offsets = (tokens * 2 + 1) * WIDTH + columns  # the second half, where the sine is not negated
    cosines = _load(cos + angle_offsets, mask)
    sines = _load(sin + angle_offsets, mask) * direction
    outputs += rows * 2 * WIDTH + columns
    tl.store(outputs, first_half * cosines - second_half * sines, mask)
    tl.store(outputs + WIDTH, second_half * cosines + first_half * sines, mask)


class Rotation(torch.autograd.Function):
    """`Backend.rotate`. Its gradient is the opposite rotation."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(cos, sin)
        return _launch_rotation(inputs, cos, sin, direction=1.0)

    @staticmethod
    def backward(context: Any, output_gradients: torch.Tensor) -> Any:
        cos, sin = context.saved_tensors
        return _launch_rotation(output_gradients, cos, sin, direction=-1.0), None, None


def _launch_rotation(inputs: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: float) -> torch.Tensor:
    token_count, head_count, head_size = inputs.shape
    if inputs.stride()[1:] != (head_size, 1):
        inputs = inputs.contiguous()
    outputs = inputs.new_empty(inputs.shape)
    row_count = token_count * head_count
    program_count, constants = choose_tiling(row_count, head_size // 2)
    _rotate[(program_count,)](
        *(inputs, cos.contiguous(), sin.contiguous(), outputs, direction, inputs.stride(0), row_count, head_count),
        **constants,
    )
    return outputs


@row_kernel
def _quantize_rows(
    inputs: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    APPLY_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = _index_tile(tl.program_id(0), row_count, WIDTH, TILE_HEIGHT, TILE_WIDTH)
    values = _load(inputs + rows * WIDTH + columns, mask)
    if APPLY_GELU:
        values *= _normal_cdf(values)
    scale = tl.maximum(tl.max(tl.abs(values), 1)[:, None], 1e-12) / FP8_MAX
    tl.store(scales + rows, scale, rows < row_count)
    tl.store(outputs + rows * WIDTH + columns, (values * (1 / scale)).to(tl.float8e4nv), mask)


def quantize_rows(inputs: torch.Tensor, *, apply_gelu: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a matrix in FP8, and a float32 scale per row: a few tokens have far larger values than the rest."""
    row_count, width = inputs.shape
    outputs = inputs.new_empty(inputs.shape, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty((row_count, 1), dtype=torch.float32)
    program_count, constants = choose_tiling(row_count, width)
    _quantize_rows[(program_count,)](inputs.contiguous(), outputs, scales, row_count, apply_gelu, **constants)
    return outputs, scales
