"""The steps of attention for a block of 32 queries, with one query in each lane of a vector.

The operands of a product are 32-bit words, each a float32 or a pair of bf16. In the row-interleaved layout, adjacent
values of a row share a word. In the column-interleaved layout, adjacent values of a column do.
"""

import math
from typing import NamedTuple

from rerank_ray.model.backends.cpu.kernels.microkernel import (
    TILE_ROWS,
    get_values_per_word,
    multiply_tile,
    transpose_tile,
)
from rerank_ray.model.backends.cpu.kernels.openmp import inline_function
from rerank_ray.model.backends.cpu.kernels.simd import (
    VECTOR_WIDTH,
    Pointer,
    SimdValue,
    allocate_stack_tile,
    load_vector,
    offset_pointer,
    store_low_16_bits,
    store_vector,
)
from rerank_ray.model.backends.cpu.kernels.simd_math import (
    broadcast,
    compute_lane_distances,
    exp2,
    fast_exp2,
    maximum,
    pack_bf16_pair,
    round_to_bf16,
)

MASKED_SCORE = -1e20
LOG2_E = math.log2(math.e)

type KeyRange = tuple[int, int]  # the first key and the key count, both multiples of TILE_ROWS


class HeadView(NamedTuple):
    """The [token_count, head_size] matrix of one head, for consecutive tokens."""

    pointer: Pointer
    token_stride: int
    token_count: int
    head_size: int  # a multiple of 32


@inline_function
def round_up_to_tile(row_count: int) -> int:
    return row_count + -row_count % TILE_ROWS


@inline_function
def slice_block(head: HeadView, block_start: int) -> HeadView:
    """Return up to 32 tokens of `head`, starting at `block_start`."""
    remaining_count = head.token_count - block_start
    pointer = offset_pointer(head.pointer, block_start * head.token_stride)
    return HeadView(
        pointer, head.token_stride, remaining_count if remaining_count < VECTOR_WIDTH else VECTOR_WIDTH, head.head_size
    )


@inline_function
def compute_key_range(key_count: int, block_start: int, window: int) -> KeyRange:
    """Return the keys within `window` of the query block at `block_start`, extended to tile boundaries."""
    first_key = block_start - round_up_to_tile(window) if block_start > round_up_to_tile(window) else 0
    key_stop = block_start + VECTOR_WIDTH + window if block_start + VECTOR_WIDTH + window < key_count else key_count
    return first_key, round_up_to_tile(key_stop) - first_key


@inline_function
def store_row_interleaved(words: Pointer, offset: int, vector: SimdValue) -> None:
    """Store 32 consecutive values of a row. `offset` counts values, not words."""
    if get_values_per_word(words) == 2:
        store_low_16_bits(words, offset // 2, round_to_bf16(vector))
    else:
        store_vector(words, offset, vector)


@inline_function
def store_column_interleaved(words: Pointer, row: int, even_row: SimdValue, odd_row: SimdValue) -> None:
    """Store rows `row` and `row + 1` of a matrix with 32 columns."""
    if get_values_per_word(words) == 2:
        store_vector(words, row * (VECTOR_WIDTH // 2), pack_bf16_pair(even_row, odd_row))
    else:
        store_vector(words, row * VECTOR_WIDTH, even_row)
        store_vector(words, row * VECTOR_WIDTH + VECTOR_WIDTH, odd_row)


@inline_function
def _load_or_zero(head: HeadView, row: int, column: int) -> SimdValue:
    return load_vector(head.pointer, row * head.token_stride + column) if row < head.token_count else broadcast(0.0)


@inline_function
def pack_row_interleaved(words: Pointer, head: HeadView) -> None:
    """Pack `head` as [tokens, head_size], with the tokens zero-padded to a multiple of `TILE_ROWS`."""
    for column in range(0, head.head_size, VECTOR_WIDTH):
        for row in range(round_up_to_tile(head.token_count)):
            store_row_interleaved(words, row * head.head_size + column, _load_or_zero(head, row, column))


@inline_function
def pack_column_interleaved(words: Pointer, head: HeadView) -> None:
    """Pack `head` as [head_size / 32, tokens, 32], with the tokens zero-padded to a multiple of `TILE_ROWS`."""
    for column in range(0, head.head_size, VECTOR_WIDTH):
        for row in range(0, round_up_to_tile(head.token_count), 2):
            even_row = _load_or_zero(head, row, column)
            odd_row = _load_or_zero(head, row + 1, column)
            packed_row = column // VECTOR_WIDTH * round_up_to_tile(head.token_count) + row
            store_column_interleaved(words, packed_row, even_row, odd_row)


@inline_function
def compute_scores(
    scores: Pointer, block: HeadView, packed_keys: Pointer, key_range: KeyRange, scratch: Pointer
) -> None:
    """Write one vector per key in `key_range`: its dot products with the rows of `block`.

    `packed_keys` is row-interleaved.
    """
    transposed = allocate_stack_tile(scores)
    depth = block.head_size // get_values_per_word(scratch)
    for column in range(0, block.head_size, VECTOR_WIDTH):
        transpose_tile(transposed, offset_pointer(block.pointer, column), block.token_stride, block.token_count)
        for row in range(0, VECTOR_WIDTH, 2):
            even_row = load_vector(transposed, row * VECTOR_WIDTH)
            odd_row = load_vector(transposed, row * VECTOR_WIDTH + VECTOR_WIDTH)
            store_column_interleaved(scratch, column + row, even_row, odd_row)
    first_key, range_length = key_range
    for row in range(0, range_length, TILE_ROWS):
        left_tile = offset_pointer(packed_keys, (first_key + row) * depth), depth, 1
        output_tile = offset_pointer(scores, row * VECTOR_WIDTH), VECTOR_WIDTH, False
        multiply_tile(output_tile, left_tile, scratch, depth, None)


@inline_function
def mask_and_find_max(scores: Pointer, key_count: int, block_start: int, window: int) -> SimdValue:
    """Mask the `scores` of padding and of keys outside `window`, and return each query's maximum score."""
    first_key, range_length = compute_key_range(key_count, block_start, window)
    for row in range(key_count - first_key, range_length):
        store_vector(scores, row * VECTOR_WIDTH, broadcast(MASKED_SCORE))
    if window < key_count:
        for row in range(range_length):
            excess_distance = maximum(compute_lane_distances(first_key + row - block_start) - float(window), 0.0)
            store_vector(
                scores, row * VECTOR_WIDTH, load_vector(scores, row * VECTOR_WIDTH) + excess_distance * MASKED_SCORE
            )
    even_max = odd_max = broadcast(MASKED_SCORE)
    for row in range(0, range_length, 2):
        even_max = maximum(even_max, load_vector(scores, row * VECTOR_WIDTH))
        odd_max = maximum(odd_max, load_vector(scores, row * VECTOR_WIDTH + VECTOR_WIDTH))
    return maximum(even_max, odd_max)


@inline_function
def compute_weight(score: SimdValue, max_score: SimdValue, scale: float, words: Pointer) -> SimdValue:
    """Return the unnormalized softmax weight. If `words` holds bf16, a less accurate exponential suffices."""
    exponent = (score - max_score) * (scale * LOG2_E)
    return fast_exp2(exponent) if get_values_per_word(words) == 2 else exp2(exponent)


@inline_function
def compute_weighted_values(
    output: HeadView,
    query_factors: Pointer,
    packed_weights: Pointer,
    packed_values: Pointer,
    key_count: int,
    key_range: KeyRange,
) -> None:
    """Write each query's weighted sum of the values in `key_range`, multiplied by its entry in `query_factors`.

    `packed_weights` and `packed_values` are column-interleaved.
    """
    first_key, range_length = key_range
    accumulators = allocate_stack_tile(query_factors)
    depth = range_length // get_values_per_word(packed_values)
    for column in range(0, output.head_size, VECTOR_WIDTH):
        value_offset = column * round_up_to_tile(key_count) + first_key * VECTOR_WIDTH
        right_panel = offset_pointer(packed_values, value_offset // get_values_per_word(packed_values))
        for row in range(0, output.token_count, TILE_ROWS):
            output_tile = offset_pointer(accumulators, row * VECTOR_WIDTH), VECTOR_WIDTH, False
            left_tile = offset_pointer(packed_weights, row), 1, VECTOR_WIDTH
            multiply_tile(output_tile, left_tile, right_panel, depth, None)
        for row in range(output.token_count):
            store_vector(
                output.pointer,
                row * output.token_stride + column,
                load_vector(accumulators, row * VECTOR_WIDTH) * query_factors[row],
            )


@inline_function
def accumulate_key_value_gradients(
    gradients: Pointer, block: HeadView, packed_weights: Pointer, key_range: KeyRange, scratch: Pointer
) -> None:
    """For each key in `key_range`, add its weighted sum of the rows of `block` to its row of `gradients`.

    `packed_weights` is row-interleaved.
    """
    first_key, range_length = key_range
    pack_column_interleaved(scratch, block)
    weight_stride = VECTOR_WIDTH // get_values_per_word(scratch)
    depth = round_up_to_tile(block.token_count) // get_values_per_word(scratch)
    for column in range(0, block.head_size, VECTOR_WIDTH):
        for row in range(0, range_length, TILE_ROWS):
            output_tile = offset_pointer(gradients, (first_key + row) * block.head_size + column), block.head_size, True
            left_tile = offset_pointer(packed_weights, row * weight_stride), weight_stride, 1
            multiply_tile(output_tile, left_tile, offset_pointer(scratch, column * depth), depth, None)
