"""Near-duplicate detection: LSH bands give candidates, and the exact Jaccard similarity of the texts verifies them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.text import minhash, unicode
from rerank_ray.text.minhash import decode_lowercase, hash_shingles
from rerank_ray.text.unicode import kernel
from rerank_ray.text.union_find import find_component_roots, find_root, union_rows

# These bound the work per row, so that a large bucket does not take quadratic time.
MAX_CANDIDATES_PER_BUCKET = 48
MAX_FAILED_COMPARISONS = 8  # candidates are compared in descending order of signature matches
# A candidate is skipped if its estimated similarity is this far (four standard deviations) below the threshold.
SIMILARITY_MARGIN = 0.2

# Queries with this similarity are duplicates. 16 bands of width 6 find 99% of them at the threshold and all at 0.9.
QUERY_THRESHOLD = 0.8
QUERY_BAND_WIDTH = 6

# The modes of `_match_rows`.
_KEEP_FIRST = 0  # index the rows that have no match; a row's parent is its match
_CLUSTER = 1  # index every row; merge a row with all of its matches
_LOOKUP = 2  # index the reference rows; another row's parent is its match


def find_canonical_rows(
    texts: pa.Array, signatures: np.ndarray, pairs: np.ndarray, salts: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return, for each pair, the index of an earlier kept pair that it nearly duplicates on both sides.

    A pair without such a match is kept, and gets its own index. `pairs` is a [rows, 2] array of indices into `texts`.
    Pairs with different `salts` never match.
    """
    band_keys = minhash.compute_pair_band_keys(signatures[pairs[:, 0]], signatures[pairs[:, 1]], salts)
    return _match_rows(texts, signatures, pairs, band_keys, thresholds, _KEEP_FIRST, reference_count=0)


def cluster_near_duplicates(texts: pa.Array, threshold: float, band_width: int) -> np.ndarray:
    """Return, for each text, the lowest index that a chain of near-duplicates connects it to."""
    parents = _match_texts(texts, threshold, band_width, _CLUSTER, reference_count=0)
    edges = np.stack([np.arange(len(texts)), parents])
    return find_component_roots(len(texts), [edges])


def find_near_duplicates(reference_texts: pa.Array, texts: pa.Array, threshold: float, band_width: int) -> np.ndarray:
    """Return, for each of `texts`, the index of a near-duplicate in `reference_texts`, or -1."""
    reference_count = len(reference_texts)
    all_texts = pa.concat_arrays([unicode.as_texts(reference_texts), unicode.as_texts(texts)])
    parents = _match_texts(all_texts, threshold, band_width, _LOOKUP, reference_count)[reference_count:]
    return np.where(parents < reference_count, parents, -1)


def find_duplicate_queries(
    reference_queries: pa.Array, queries: pa.Array, sketch: minhash.Sketch, *extra_hashes: np.ndarray
) -> np.ndarray:
    """Return, for each of `queries`, the index of a duplicate or near-duplicate in `reference_queries`, or -1.

    `sketch` is that of `queries`. Each of `extra_hashes` has one more alphanumeric hash per query to match exactly.
    """
    reference_sketch = minhash.compute_sketch(reference_queries)
    reference_hashes = pa.array(reference_sketch.alphanumeric_hash)
    exact_matches = [pc.index_in(hashes, reference_hashes) for hashes in (sketch.alphanumeric_hash, *extra_hashes)]
    match_indices = np.array(pc.coalesce(*exact_matches).fill_null(-1))

    band_keys = minhash.compute_band_keys(sketch.signatures, QUERY_BAND_WIDTH)
    reference_band_keys = minhash.compute_band_keys(reference_sketch.signatures, QUERY_BAND_WIDTH)
    is_shared_key = pc.is_in(band_keys.ravel(), pa.array(reference_band_keys.ravel())).to_numpy(zero_copy_only=False)
    has_shared_key = is_shared_key.reshape(band_keys.shape).any(axis=0)
    candidate_indices = np.flatnonzero(has_shared_key & (match_indices < 0))
    if len(candidate_indices) > 0:
        match_indices[candidate_indices] = find_near_duplicates(
            reference_queries, queries.take(candidate_indices), QUERY_THRESHOLD, QUERY_BAND_WIDTH
        )
    return match_indices


def _match_texts(texts: pa.Array, threshold: float, band_width: int, mode: int, reference_count: int) -> np.ndarray:
    """Call `_match_rows` with one text per row."""
    signatures = minhash.compute_sketch(texts).signatures
    text_indices = np.arange(len(texts))[:, None]
    band_keys = minhash.compute_band_keys(signatures, band_width)
    thresholds = np.full(len(texts), threshold)
    return _match_rows(texts, signatures, text_indices, band_keys, thresholds, mode, reference_count)


def _match_rows(
    texts: pa.Array,
    signatures: np.ndarray,
    text_indices: np.ndarray,
    band_keys: np.ndarray,
    thresholds: np.ndarray,
    mode: int,
    reference_count: int,
) -> np.ndarray:
    """Match each row against the earlier rows that `mode` indexes, and return each row's parent.

    `text_indices` is a [rows, sides] array of indices into `texts`; rows match if every side reaches the threshold.
    The first `reference_count` rows are indexed without being matched.
    """
    band_count, row_count = band_keys.shape
    buckets = np.empty((row_count, band_count), np.int32)
    for band, keys in enumerate(band_keys):
        buckets[:, band] = pa.array(keys).dictionary_encode().indices.to_numpy()
    data, offsets = unicode.get_utf8_buffers(texts)
    shingle_buffer = minhash.allocate_shingle_buffer(offsets)
    parents = np.arange(row_count)
    _match_kernel(
        data=data,
        offsets=offsets,
        lowercase_table=unicode.get_lowercase_table(),
        shingle_buffer=shingle_buffer,
        hash_table=np.empty(1 << (8 * len(shingle_buffer)).bit_length(), np.int64),
        signatures=signatures,
        text_indices=np.array(text_indices, np.int64, order="C"),
        buckets=buckets,
        thresholds=np.array(thresholds, np.float64),
        mode=mode,
        reference_count=reference_count,
        parents=parents,
        bucket_heads=np.full_like(buckets, -1),
        next_in_bucket=np.empty_like(buckets),
        last_visited_by=np.full(row_count, -1),
        candidates=np.empty(MAX_CANDIDATES_PER_BUCKET * band_count, np.int64),
        signature_matches=np.empty(MAX_CANDIDATES_PER_BUCKET * band_count, np.int64),
    )
    return parents


@kernel
def _compute_jaccard(
    data: np.ndarray,
    offsets: np.ndarray,
    lowercase_table: np.ndarray,
    shingle_buffer: np.ndarray,
    hash_table: np.ndarray,
    first_text: int,
    second_text: int,
) -> float:
    """Return the Jaccard similarity of the shingles of two texts, given by index.

    The shingles of both go into `hash_table`, where the two low bits of an entry mark the texts that contain it.
    """
    capacity = 16
    byte_count = offsets[first_text + 1] - offsets[first_text] + offsets[second_text + 1] - offsets[second_text]
    while capacity < 2 * byte_count:
        capacity *= 2
    hash_table[:capacity] = 0
    intersection_size = union_size = 0
    for text_bit, text in ((1, first_text), (2, second_text)):
        code_point_count = decode_lowercase(data, offsets[text], offsets[text + 1], lowercase_table, shingle_buffer)
        for shingle_hash in shingle_buffer[: hash_shingles(shingle_buffer, code_point_count)]:
            slot = (shingle_hash >> 8) & (capacity - 1)
            while hash_table[slot] and hash_table[slot] >> 2 != shingle_hash:
                slot = (slot + 1) & (capacity - 1)
            union_size += hash_table[slot] == 0
            intersection_size += text_bit == 2 and hash_table[slot] & 3 == 1
            hash_table[slot] |= (shingle_hash << 2) | text_bit
    return intersection_size / union_size


@kernel
def _count_signature_matches(first_signature: np.ndarray, second_signature: np.ndarray) -> int:
    match_count = 0
    for index in range(len(first_signature)):
        match_count += first_signature[index] == second_signature[index]
    return match_count


@kernel
def _match_kernel(
    data: np.ndarray,
    offsets: np.ndarray,
    lowercase_table: np.ndarray,
    shingle_buffer: np.ndarray,
    hash_table: np.ndarray,
    signatures: np.ndarray,
    text_indices: np.ndarray,
    buckets: np.ndarray,
    thresholds: np.ndarray,
    mode: int,
    reference_count: int,
    parents: np.ndarray,
    bucket_heads: np.ndarray,
    next_in_bucket: np.ndarray,
    last_visited_by: np.ndarray,
    candidates: np.ndarray,
    signature_matches: np.ndarray,
) -> None:
    """Fill `parents`. Each bucket is a linked list of rows, newest first, in `bucket_heads` and `next_in_bucket`."""
    signature_size = signatures.shape[1]
    for row in range(len(text_indices)):
        # Collect candidates from the row's buckets.
        candidate_count = 0
        searched_band_count = buckets.shape[1] if row >= reference_count else 0
        for band in range(searched_band_count):
            other_row = bucket_heads[buckets[row, band], band]
            for _ in range(MAX_CANDIDATES_PER_BUCKET):
                if other_row < 0:
                    break
                if last_visited_by[other_row] != row:
                    last_visited_by[other_row] = row
                    min_match_count = signature_size
                    for side in range(text_indices.shape[1]):
                        match_count = _count_signature_matches(
                            signatures[text_indices[row, side]], signatures[text_indices[other_row, side]]
                        )
                        min_match_count = min(min_match_count, match_count)
                    if min_match_count >= (thresholds[row] - SIMILARITY_MARGIN) * signature_size:
                        candidates[candidate_count] = other_row
                        signature_matches[candidate_count] = min_match_count
                        candidate_count += 1
                other_row = next_in_bucket[other_row, band]

        # Verify the candidates, best first. -1 in `signature_matches` marks one that needs no further comparison.
        failure_count = 0
        while candidate_count and failure_count < MAX_FAILED_COMPARISONS and (mode == _CLUSTER or parents[row] == row):
            best_index = 0
            for index in range(candidate_count):
                if mode == _CLUSTER and find_root(parents, candidates[index]) == find_root(parents, row):
                    signature_matches[index] = -1
                best_index = index if signature_matches[index] > signature_matches[best_index] else best_index
            if signature_matches[best_index] < 0:
                break
            other_row = candidates[best_index]
            signature_matches[best_index] = -1
            is_similar = True
            for side in range(text_indices.shape[1]):
                text, other_text = text_indices[row, side], text_indices[other_row, side]
                if is_similar and text != other_text:
                    similarity = _compute_jaccard(
                        data, offsets, lowercase_table, shingle_buffer, hash_table, text, other_text
                    )
                    is_similar = similarity >= thresholds[row]
            if not is_similar:
                failure_count += 1
            elif mode == _CLUSTER:
                union_rows(parents, row, other_row)
            else:
                parents[row] = other_row

        # Index the row, so that later rows can match it.
        if mode == _CLUSTER or (parents[row] == row if mode == _KEEP_FIRST else row < reference_count):
            for band in range(buckets.shape[1]):
                next_in_bucket[row, band] = bucket_heads[buckets[row, band], band]
                bucket_heads[buckets[row, band], band] = row
