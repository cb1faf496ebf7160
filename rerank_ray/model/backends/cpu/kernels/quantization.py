"""Quantize the operands of a matrix product to int16 or int8, with one scale per vector (row or column)."""

from typing import NamedTuple

import torch
from torch.nn import functional

from rerank_ray.model.backends.cpu.kernels.cpu_features import USE_WINOGRAD
from rerank_ray.model.backends.cpu.kernels.microkernel import (
    GROUP_SIZE,
    accumulate_correction,
    get_values_per_word,
    select_group_starts,
    transpose_tile,
)
from rerank_ray.model.backends.cpu.kernels.openmp import (
    acquire_thread_index,
    get_thread_count,
    inline_function,
    pad_to_vector_width,
    parallel_kernel,
    shared_range,
)
from rerank_ray.model.backends.cpu.kernels.simd import (
    VECTOR_WIDTH,
    Pointer,
    SimdValue,
    get_first_lane,
    load_vector,
    offset_pointer,
    prefetch_vector,
    store_low_8_bits,
    store_low_16_bits,
    store_vector,
)
from rerank_ray.model.backends.cpu.kernels.simd_math import (
    absolute,
    broadcast,
    maximum,
    pack_int16_pair,
    reduce_max,
    reduce_sum,
    round_to_integer,
    sqrt,
)

MAX_INT16_MAGNITUDE = 2**14 - 1  # so that the sum of two values fits in 16 bits
MAX_INT16_NORM = 46_340  # the dot product of two vectors with this norm fits in 32 bits (Cauchy-Schwarz)
MIN_SCALE = 1e-20  # the squares of smaller values underflow, which would make the norm 0


class PackedMatrix(NamedTuple):
    """Quantized vectors, interleaved in panels of 32."""

    words: torch.Tensor  # [panel_count, depth, 32]
    scales: torch.Tensor
    corrections: torch.Tensor  # the excess that an int8 or Winograd tile adds to each product with the vector
    sums: torch.Tensor  # of each vector, before quantization
    vector_count: int
    vector_length: int


class _PackingJob(NamedTuple):
    """Starts with the fields of `PackedMatrix`."""

    words: torch.Tensor
    scales: torch.Tensor
    corrections: torch.Tensor
    sums: torch.Tensor
    vector_count: int
    vector_length: int
    depth: int  # words per vector
    source: torch.Tensor
    source_stride: int
    by_rows: bool
    scratch: torch.Tensor


def pack_int16(matrix: torch.Tensor, *, by_rows: bool = False) -> PackedMatrix:
    """Quantize and pack the columns of a float32 `matrix`, or its rows if `by_rows`."""
    vector_count, vector_length = matrix.shape if by_rows else matrix.shape[::-1]
    padded_count = vector_count + -vector_count % VECTOR_WIDTH
    depth = -(-vector_length // (2 * GROUP_SIZE)) * GROUP_SIZE
    matrix = pad_to_vector_width(matrix)
    words = matrix.new_empty(padded_count // VECTOR_WIDTH, depth, VECTOR_WIDTH, dtype=torch.int32)
    scratch = matrix.new_empty(get_thread_count(), vector_length + VECTOR_WIDTH, VECTOR_WIDTH)
    packed = PackedMatrix(
        words=words,
        scales=matrix.new_empty(padded_count),
        corrections=words.new_empty(padded_count),
        sums=matrix.new_empty(padded_count),
        vector_count=vector_count,
        vector_length=vector_length,
    )
    _pack_panels(_PackingJob(*packed, depth, matrix, matrix.stride(0), by_rows, scratch))
    return packed


def pack_int8(matrix: torch.Tensor) -> PackedMatrix:
    """Quantize and pack the rows of `matrix`, for use as the right operand only.

    `run_gemm` then quantizes the left operand to 8 bits too, with a zero point of 128.
    """
    vector_count, vector_length = matrix.shape
    padded = functional.pad(matrix, (0, -vector_length % (4 * GROUP_SIZE), 0, -vector_count % VECTOR_WIDTH))
    quantized_values, scales = quantize_to_int8(padded)
    panels = quantized_values.view(torch.int32).unflatten(0, (-1, VECTOR_WIDTH))
    return PackedMatrix(
        words=panels.transpose(1, 2).contiguous().view(torch.uint32),
        scales=scales,
        corrections=128 * quantized_values.sum(1, dtype=torch.int32),
        sums=scales[:0],
        vector_count=vector_count,
        vector_length=vector_length,
    )


def quantize_to_int8(matrix: torch.Tensor, max_magnitude: int = 127) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the quantized values and the scale of each row."""
    scales = matrix.abs().amax(1).clamp(min=MIN_SCALE) / max_magnitude
    return (matrix / scales[:, None]).round().to(torch.int8), scales


@inline_function
def _compute_int16_scale(max_magnitude: SimdValue, square_sum: SimdValue, vector_length: int) -> SimdValue:
    # Rounding can increase the norm by up to sqrt(vector_length) / 2.
    norm_scale = sqrt(square_sum) * (1 / (MAX_INT16_NORM - vector_length**0.5))
    return maximum(maximum(norm_scale, max_magnitude * (1 / MAX_INT16_MAGNITUDE)), MIN_SCALE)


@inline_function
def quantize_row_block(
    words: Pointer,
    words_stride: int,
    scales: Pointer,
    corrections: Pointer,
    source: Pointer,
    source_stride: int,
    row_count: int,
    row_length: int,
) -> None:
    """Quantize rows into row-major `words`, which is faster than packing panels.

    `words_stride` must be a multiple of 32, plus 16.
    """
    for row in range(row_count):
        row_values = offset_pointer(source, row * source_stride)
        row_words = offset_pointer(words, row * words_stride)
        max_magnitude = square_sum = broadcast(0.0)
        for column in range(0, row_length, VECTOR_WIDTH):
            prefetch_vector(row_values, 2 * source_stride + column)
            value = load_vector(row_values, column)
            max_magnitude = maximum(max_magnitude, absolute(value))
            square_sum = square_sum + value * value
        if get_values_per_word(words) == 4:  # `square_sum` only propagates NaN here
            scale = maximum(reduce_max(max_magnitude) * (1 / 127) + reduce_sum(square_sum) * 0.0, MIN_SCALE)
            scales[row] = get_first_lane(scale)
        else:
            scale = _compute_int16_scale(reduce_max(max_magnitude), reduce_sum(square_sum), row_length)
            scales[row] = get_first_lane(scale)
        inverse_scale = broadcast(1 / scales[row])
        for column in range(0, words_stride * get_values_per_word(words), VECTOR_WIDTH):
            if column < row_length:
                quantized_values = round_to_integer(load_vector(row_values, column) * inverse_scale)
            else:
                quantized_values = broadcast(0)
            if get_values_per_word(words) == 4:
                store_low_8_bits(row_words, column // 4, quantized_values + 128)
            else:
                store_low_16_bits(row_words, column // 2, quantized_values)
    # A second pass, since a load that spans two recent stores stalls.
    for row in range(row_count):
        row_words = offset_pointer(words, row * words_stride)
        correction = broadcast(0)
        phase = 0
        if USE_WINOGRAD and get_values_per_word(words) == 2:
            for offset in range(0, words_stride - VECTOR_WIDTH // 2, VECTOR_WIDTH):
                group_starts = select_group_starts(load_vector(row_words, offset), phase)
                correction = accumulate_correction(correction, group_starts, load_vector(row_words, offset + 1))
                phase = phase - 1 if phase else GROUP_SIZE - 1
        corrections[row] = get_first_lane(reduce_sum(correction))


@parallel_kernel
def _pack_panels(job_pointer: Pointer) -> None:
    job = job_pointer[0]
    panel = offset_pointer(
        job.scratch, acquire_thread_index(job_pointer) * (job.vector_length + VECTOR_WIDTH) * VECTOR_WIDTH
    )
    for first_vector in shared_range(job_pointer, job.vector_count, VECTOR_WIDTH):
        if job.by_rows:
            for k in range(0, job.vector_length, VECTOR_WIDTH):
                transpose_tile(
                    offset_pointer(panel, k * VECTOR_WIDTH),
                    offset_pointer(job.source, first_vector * job.source_stride + k),
                    job.source_stride,
                    job.vector_count - first_vector,
                )
        else:
            for k in range(job.vector_length):
                prefetch_vector(job.source, (k + 16) * job.source_stride + first_vector)
                store_vector(panel, k * VECTOR_WIDTH, load_vector(job.source, k * job.source_stride + first_vector))

        max_magnitude = square_sum = value_sum = broadcast(0.0)
        for k in range(job.vector_length):
            prefetch_vector(job.words, first_vector * job.depth + k // 2 * VECTOR_WIDTH)
            value = load_vector(panel, k * VECTOR_WIDTH)
            max_magnitude = maximum(max_magnitude, absolute(value))
            square_sum = square_sum + value * value
            value_sum = value_sum + value
        for k in range(job.vector_length, 2 * job.depth):
            store_vector(panel, k * VECTOR_WIDTH, broadcast(0.0))

        scale = _compute_int16_scale(max_magnitude, square_sum, job.vector_length)
        inverse_scale = broadcast(1.0) / scale
        correction = broadcast(0)
        words = offset_pointer(job.words, first_vector * job.depth)
        for group_offset in range(0, job.depth * VECTOR_WIDTH, GROUP_SIZE * VECTOR_WIDTH):
            for offset in range(group_offset, group_offset + GROUP_SIZE * VECTOR_WIDTH, VECTOR_WIDTH):
                low = load_vector(panel, 2 * offset)
                high = load_vector(panel, 2 * offset + VECTOR_WIDTH)
                store_vector(words, offset, pack_int16_pair(low * inverse_scale, high * inverse_scale))
            correction = accumulate_correction(
                correction, load_vector(words, group_offset), load_vector(words, group_offset + VECTOR_WIDTH)
            )
        store_vector(job.scales, first_vector, scale)
        store_vector(job.corrections, first_vector, correction)
        store_vector(job.sums, first_vector, value_sum)
