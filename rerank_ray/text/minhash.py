"""MinHash signatures of lowercase character 5-grams, computed on Arrow's buffers, and their LSH band keys."""

import functools
from typing import NamedTuple

import numpy as np

from rerank_ray.text import unicode
from rerank_ray.text.unicode import (
    DIGIT,
    MARK,
    SPACE,
    TABLE_SIZE,
    TextColumn,
    decode_code_point,
    get_character_class,
    inline,
    kernel,
)

SHINGLE_SIZE = 5
PERMUTATION_COUNT = 96
BAND_COUNT = 16
# A shingle's hash is the 32-bit dot product of its code points and these multipliers, which vectorizes.
SHINGLE_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1], np.uint32)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplication is a bijection


class Sketch(NamedTuple):
    """Each field has one row per text."""

    signatures: np.ndarray
    lowercase_hash: np.ndarray
    alphanumeric_hash: np.ndarray  # of the lowercase letters and digits only, with ё mapped to е
    digits_hash: np.ndarray  # of the numbers in the text, in order


@functools.cache
def _get_permutations() -> np.ndarray:
    """Return datasketch's affine permutations as [2, PERMUTATION_COUNT]: the multipliers, then the increments."""
    from datasketch import MinHash

    return np.array(MinHash(PERMUTATION_COUNT, scheme="affine32").permutations, np.uint32)


def compute_sketch(column: TextColumn, permutation_count: int = PERMUTATION_COUNT) -> Sketch:
    """Hash each text. Signatures use the first `permutation_count` permutations; with 0 they are skipped."""
    data, offsets = unicode.get_utf8_buffers(column)
    signatures = np.empty((len(offsets) - 1, permutation_count), np.uint32)
    hashes = np.empty((3, len(signatures)), np.uint64)
    if permutation_count > 0:
        multipliers, increments = _get_permutations()[:, :permutation_count].copy()
    else:
        multipliers, increments = np.empty((2, 0), np.uint32)
    _sketch_kernel(
        data,
        offsets,
        unicode.get_class_table(),
        unicode.get_lowercase_table(),
        multipliers,
        increments,
        allocate_shingle_buffer(offsets),
        signatures,
        hashes,
    )
    return Sketch(signatures, *hashes)


def allocate_shingle_buffer(offsets: np.ndarray) -> np.ndarray:
    """Return a buffer that fits the code points or the shingle hashes of the longest text."""
    return np.empty(np.diff(offsets).max(initial=0) + SHINGLE_SIZE, np.uint32)


def combine_hashes(*hashes: np.ndarray | np.uint64) -> np.ndarray:
    """Combine `hashes` elementwise into one hash, which depends on their order."""
    combined = np.zeros(1, np.uint64)
    for operand in hashes:
        combined = (combined ^ operand) * _HASH_MULTIPLIER + _HASH_MULTIPLIER
        combined ^= combined >> np.uint64(29)
    return combined * _HASH_MULTIPLIER


def compute_band_keys(signatures: np.ndarray, band_width: int) -> np.ndarray:
    """Return [bands, texts] keys. Texts with Jaccard similarity J share a key with probability J ** `band_width`."""
    keys = np.empty((signatures.shape[1] // band_width, len(signatures)), np.uint64)
    _band_keys_kernel(signatures, band_width, keys)
    return keys


def compute_pair_band_keys(
    query_signatures: np.ndarray, passage_signatures: np.ndarray, salts: np.ndarray
) -> np.ndarray:
    """Return [BAND_COUNT, pairs] keys, each from four signature values of the query and four of the passage.

    Without both sides in each key, every query on a frequent passage would be a candidate. With both sides at Jaccard
    similarity 0.9, two pairs share one of 16 such keys with probability 0.9999; at 0.8, with probability 0.947.
    """
    keys = compute_band_keys(query_signatures, 4)[:BAND_COUNT]
    keys *= _HASH_MULTIPLIER
    keys += compute_band_keys(passage_signatures, 4)[:BAND_COUNT]
    keys += salts
    return keys


@inline
def _mix_bits(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(32))) * _HASH_MULTIPLIER
    return (value ^ (value >> np.uint64(29))) * _HASH_MULTIPLIER


@kernel
def decode_lowercase(
    data: np.ndarray, offset: int, end_offset: int, lowercase_table: np.ndarray, buffer: np.ndarray
) -> int:
    """Write the lowercase code points of `data[offset:end_offset]` to `buffer`, and return their count."""
    count = 0
    while offset < end_offset:
        code_point, width = decode_code_point(data, offset)
        buffer[np.uint64(count)] = lowercase_table[np.uint64(code_point)] if code_point < TABLE_SIZE else code_point
        offset += width
        count += 1
    return count


@kernel
def hash_shingles(buffer: np.ndarray, code_point_count: int) -> int:
    """Replace the code points in `buffer` with their shingle hashes, and return the shingle count.

    A text shorter than `SHINGLE_SIZE` is padded with zeros to one shingle.
    """
    buffer[code_point_count:SHINGLE_SIZE] = 0
    shingle_count = max(code_point_count - SHINGLE_SIZE + 1, 1)
    for start in range(shingle_count):
        shingle_hash = np.uint32(0)
        for index in range(SHINGLE_SIZE):
            shingle_hash = np.uint32(shingle_hash + buffer[np.uint64(start + index)] * SHINGLE_MULTIPLIERS[index])
        buffer[np.uint64(start)] = shingle_hash
    return shingle_count


@kernel
def _sketch_kernel(
    data: np.ndarray,
    offsets: np.ndarray,
    class_table: np.ndarray,
    lowercase_table: np.ndarray,
    multipliers: np.ndarray,
    increments: np.ndarray,
    buffer: np.ndarray,
    signatures: np.ndarray,
    hashes: np.ndarray,
) -> None:
    for row in range(len(signatures)):
        code_point_count = decode_lowercase(data, offsets[row], offsets[row + 1], lowercase_table, buffer)
        lowercase_hash = alphanumeric_hash = digits_hash = np.uint64(0)
        previous_code_point = 0
        previous_class = second_previous_class = SPACE
        for code_point in buffer[:code_point_count]:
            character_class = get_character_class(class_table, code_point)
            lowercase_hash = (lowercase_hash ^ (lowercase_hash >> np.uint64(47)) ^ code_point) * _HASH_MULTIPLIER
            # Marks other than the stress mark are vowels in some scripts, and "+" and "#" distinguish C++ from C#.
            if (
                character_class >= DIGIT
                or (character_class == MARK and code_point != 0x301)
                or (code_point in (0x2B, 0x23) and previous_class != SPACE)
            ):
                folded_code_point = np.uint64(0x435 if code_point == 0x451 else code_point)  # ё -> е
                alphanumeric_hash = (
                    alphanumeric_hash ^ (alphanumeric_hash >> np.uint64(47)) ^ folded_code_point
                ) * _HASH_MULTIPLIER
            if character_class == DIGIT:
                is_negative = previous_code_point in (0x2D, 0x2212) and second_previous_class == SPACE
                number_prefix = np.uint64(((previous_class != DIGIT) + is_negative) << 32)
                digits_hash = _mix_bits(digits_hash + code_point + number_prefix)
            previous_code_point = np.int64(code_point)  # type: ignore[assignment]
            second_previous_class = previous_class
            previous_class = np.int64(character_class)  # type: ignore[assignment]
        hashes[0, row] = _mix_bits(lowercase_hash)
        hashes[1, row] = _mix_bits(alphanumeric_hash if alphanumeric_hash else lowercase_hash)
        hashes[2, row] = digits_hash
        if not len(multipliers):
            continue

        # datasketch's affine32 scheme: MurmurHash3's finalizer, then multiplier * hash + increment in 32 bits.
        shingles = buffer[: hash_shingles(buffer, code_point_count)]
        for shingle_index in range(len(shingles)):
            value = shingles[shingle_index]
            value = np.uint32(np.uint32(value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            value = np.uint32(np.uint32(value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
            shingles[shingle_index] = value ^ (value >> np.uint32(16))
        signature = signatures[row]
        signature[:] = 0xFFFFFFFF
        # Four shingles per iteration keep the signature's loads and stores from being the bottleneck.
        last_index = len(shingles) - 1
        for shingle_index in range(0, len(shingles), 4):
            a, b = shingles[shingle_index], shingles[min(shingle_index + 1, last_index)]
            c, d = shingles[min(shingle_index + 2, last_index)], shingles[min(shingle_index + 3, last_index)]
            for permutation_index in range(len(multipliers)):
                multiplier, increment = multipliers[permutation_index], increments[permutation_index]
                min_ab = min(np.uint32(a * multiplier + increment), np.uint32(b * multiplier + increment))
                min_cd = min(np.uint32(c * multiplier + increment), np.uint32(d * multiplier + increment))
                signature[permutation_index] = min(signature[permutation_index], min(min_ab, min_cd))


@kernel
def _band_keys_kernel(signatures: np.ndarray, band_width: int, keys: np.ndarray) -> None:
    for row in range(len(signatures)):
        for band in range(len(keys)):
            key = np.uint64(band + 1)
            for index in range(band * band_width, (band + 1) * band_width):
                key = (key * _HASH_MULTIPLIER) ^ signatures[row, np.uint64(index)]
            keys[band, row] = _mix_bits(key)
