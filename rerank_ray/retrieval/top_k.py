"""Each query's top k documents, accumulated over the shards of a corpus.

A query has a min-heap of int64 entries: the bits of a float32 score in the high half, and the rank of the document's id
in the low half. Positive floats sort as their bits do, so one comparison orders by score and then by id.
"""

from typing import NamedTuple

import numpy as np

from rerank_ray.text.unicode import kernel

_BLOCK_SIZE = 64


class Hits(NamedTuple):
    """[queries, depth] arrays, best first. Where a query has fewer than `depth` hits, the document index is -1."""

    documents: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_heaps(cls, heaps: np.ndarray, id_ranks: np.ndarray) -> Hits:
        entries = -np.sort(-heaps, axis=1)
        documents_by_id_rank = np.empty_like(id_ranks)
        documents_by_id_rank[id_ranks] = np.arange(len(id_ranks))
        documents = np.where(entries > 0, documents_by_id_rank[entries & 0xFFFFFFFF], -1)
        scores = (entries >> 32).astype(np.int32).view(np.float32)
        return cls(documents, scores)


def merge_heaps(*heaps: np.ndarray) -> np.ndarray:
    """Return each query's greatest entries among all `heaps`, in no particular order."""
    depth = heaps[0].shape[1]
    merged = heaps[0]
    for other in heaps[1:]:
        merged = np.partition(np.hstack([merged, other]), depth, axis=1)[:, depth:]
    return merged


@kernel
def push_score_matrix(heaps: np.ndarray, heap_rows: np.ndarray, score_bits: np.ndarray, id_ranks: np.ndarray) -> None:
    """Push row `i` of the [queries, documents] `score_bits` onto the heap at `heap_rows[i]`."""
    for index in range(len(heap_rows)):
        push_scores(heaps[heap_rows[index]], score_bits[index], id_ranks)


@kernel
def push_scores(heap: np.ndarray, score_bits: np.ndarray, id_ranks: np.ndarray) -> None:
    """Push every score above 0. Most blocks are skipped after a test of their maximum, which vectorizes."""
    for start in range(0, len(score_bits), _BLOCK_SIZE):
        block = score_bits[start : start + _BLOCK_SIZE]
        block_max = np.int32(0)
        for index in range(len(block)):
            block_max = max(block_max, block[index])
        if block_max and block_max >= heap[0] >> 32:
            for index in range(len(block)):
                if block[index] and block[index] >= heap[0] >> 32:
                    push_top_k(heap, block[index], id_ranks[start + index])


@kernel
def push_top_k(heap: np.ndarray, score_bits: int, id_rank: int) -> None:
    """Replace the minimum of `heap` if the new entry is greater."""
    entry = (np.int64(score_bits) << 32) | id_rank
    if entry <= heap[0]:
        return
    index = 0
    while 2 * index + 1 < len(heap):
        left, right = 2 * index + 1, min(2 * index + 2, len(heap) - 1)
        child = right if heap[right] < heap[left] else left
        if heap[child] >= entry:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = entry
