"""Exact search by cosine similarity. All vectors must have unit length."""

from collections.abc import Iterable

import numpy as np
import ray

from rerank_ray.inference.embedding import read_vectors, to_matrix
from rerank_ray.retrieval.sharded_search import search_in_parallel
from rerank_ray.retrieval.top_k import Hits, push_score_matrix
from rerank_ray.storage.sharded_column import ShardedColumn

_QUERY_BATCH_SIZE = 512
_SCORE_OFFSET = 2  # the heaps need positive scores, and a cosine can be as low as -1


def search_exactly(
    query_vectors: ShardedColumn,
    query_rows: np.ndarray,
    corpus_vectors: ShardedColumn,
    id_ranks: np.ndarray,
    depth: int,
    label: str,
) -> ray.ObjectRef:
    """Return a reference to the `Hits` of `query_rows`."""
    return search_in_parallel(
        prepare_queries=lambda batch_rows: read_vectors(query_vectors, batch_rows),
        read_shard=lambda shard_index: to_matrix(corpus_vectors.read_shard(shard_index)),
        search_shards=fill_heaps,
        query_indices=query_rows,
        shard_offsets=corpus_vectors.shard_offsets,
        id_ranks=id_ranks,
        depth=depth,
        label=label,
        finish_hits=remove_score_offset,
    )


def fill_heaps(query_vectors: np.ndarray, shards: Iterable[np.ndarray], id_ranks: np.ndarray, depth: int) -> np.ndarray:
    """Return each query's heap of its top `depth` documents."""
    heaps = np.zeros((len(query_vectors), depth), np.int64)
    query_rows = np.arange(len(query_vectors), dtype=np.int32)
    shard_start = 0
    for shard in shards:
        push_cosines(heaps, query_vectors, query_rows, shard, id_ranks[shard_start : shard_start + len(shard)])
        shard_start += len(shard)
    return heaps


def push_cosines(
    heaps: np.ndarray,
    query_vectors: np.ndarray,
    query_rows: np.ndarray,
    document_vectors: np.ndarray,
    id_ranks: np.ndarray,
) -> None:
    """Push every document onto the heaps at `query_rows`, with an offset that `remove_score_offset` undoes."""
    id_ranks = id_ranks.astype(np.int64)
    for start in range(0, len(query_rows), _QUERY_BATCH_SIZE):
        batch_rows = query_rows[start : start + _QUERY_BATCH_SIZE]
        scores = query_vectors[batch_rows] @ document_vectors.T
        scores += _SCORE_OFFSET
        push_score_matrix(heaps, batch_rows, scores.view(np.int32), id_ranks)


def remove_score_offset(hits: Hits, id_ranks: np.ndarray) -> Hits:
    return Hits(hits.documents, hits.scores - _SCORE_OFFSET)
