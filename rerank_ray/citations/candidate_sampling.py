"""Sample each query's candidates. The sample depends only on the seed, the query's id and the graph."""

from collections.abc import Sequence

import numpy as np
import xxhash
from scipy import sparse

from rerank_ray.arrays import compute_offsets
from rerank_ray.citations.graph import CitationGraph
from rerank_ray.citations.settings import CitationSettings

# The strategy with the fewest negatives is sampled first, since no candidate may repeat.
STRATEGIES = ("reference", "reference_of_reference", "subject", "random")


def sample_candidates(
    graph: CitationGraph, query_indices: np.ndarray, is_eligible: np.ndarray, settings: CitationSettings, seed: int
) -> np.ndarray:
    """Return rows of (query index, candidate index, index in `STRATEGIES`).

    `is_eligible` marks the papers that may be candidates. A query without a positive or a negative gets no rows.
    """
    eligible_papers = np.flatnonzero(is_eligible)
    query_ids = graph.ids.take(query_indices).to_pylist()
    rows = []
    for query, query_id in zip(query_indices.tolist(), query_ids, strict=True):
        rng = np.random.default_rng([seed, xxhash.xxh3_64_intdigest(query_id.encode())])
        cited_papers = _get_neighbors(graph.references, query)
        # Exclude by content, so that a duplicate of a cited paper under another id cannot be a negative.
        excluded_hashes = {int(graph.content_hashes[query])}
        positives = _sample_from_pools([cited_papers], settings.positives, graph, is_eligible, excluded_hashes, rng)
        excluded_hashes.update(graph.content_hashes[cited_papers].tolist())

        earlier_count = graph.earlier_paper_counts[query]
        negatives_by_strategy = []
        for pools in (
            [_get_neighbors(graph.references, paper) for paper in cited_papers],
            [_get_neighbors(graph.subject_papers, subject) for subject in _get_neighbors(graph.subjects, query)],
            [eligible_papers],
        ):
            earlier_pools = [pool[: pool.searchsorted(pool.dtype.type(earlier_count))] for pool in pools]
            negatives_by_strategy.append(
                _sample_from_pools(earlier_pools, settings.negatives, graph, is_eligible, excluded_hashes, rng)
            )
        if positives and any(negatives_by_strategy):
            for strategy_index, papers in enumerate([positives, *negatives_by_strategy]):
                rows += [(query, paper, strategy_index) for paper in papers]
    return np.array(rows, np.int32).reshape(-1, 3)


def _get_neighbors(adjacency: sparse.csr_array, row: int) -> np.ndarray:
    return adjacency.indices[adjacency.indptr[row] : adjacency.indptr[row + 1]]


def _sample_from_pools(
    pools: Sequence[np.ndarray],
    count: int,
    graph: CitationGraph,
    is_eligible: np.ndarray,
    excluded_hashes: set[int],
    rng: np.random.Generator,
) -> list[int]:
    """Sample up to `count` eligible papers that are not in `excluded_hashes`, and add their content hashes to it.

    The pools are not concatenated, since each may hold a large fraction of the collection.
    """
    pool_offsets = compute_offsets([len(pool) for pool in pools])
    total_size = pool_offsets[-1]
    sampled_papers: list[int] = []
    sample_size = 0
    while len(sampled_papers) < count and sample_size < total_size:
        sample_size = min(max(8 * sample_size, 2 * count), total_size)
        flat_indices = rng.choice(total_size, sample_size, replace=False)
        pool_indices = np.searchsorted(pool_offsets, flat_indices, side="right") - 1
        local_indices = flat_indices - pool_offsets[pool_indices]
        for pool_index, local_index in zip(pool_indices.tolist(), local_indices.tolist(), strict=True):
            paper = int(pools[pool_index][local_index])
            if is_eligible[paper] and (content_hash := int(graph.content_hashes[paper])) not in excluded_hashes:
                excluded_hashes.add(content_hash)
                sampled_papers.append(paper)
                if len(sampled_papers) == count:
                    break
    return sampled_papers
