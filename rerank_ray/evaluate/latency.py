"""Measure the time that a model takes to score one query's candidates on an otherwise idle worker."""

import functools
import itertools
import time
from collections.abc import Iterator

import numpy as np
import ray

from rerank_ray.evaluate.settings import DEPTHS
from rerank_ray.evaluate.summary_types import Latency
from rerank_ray.inference.pairs import IndexedPairs, ShardedPairs
from rerank_ray.inference.worker_pool import InferenceTask, predict_scores
from rerank_ray.model.protocols import LoadedModel, TextEmbedder

# By default, timing scores about this fraction of the set's pair count, within these limits on the query count.
BUDGET_FRACTION = 0.04
MIN_QUERY_COUNT = 3
MAX_QUERY_COUNT = 50
MIN_P95_QUERY_COUNT = 20  # with fewer, the slowest 5% is less than one query


def select_depths(max_rank: int) -> list[int]:
    """Return the distinct values of `DEPTHS` after limiting each to `max_rank`."""
    return sorted({min(depth, int(max_rank)) for depth in DEPTHS} - {0})


def make_latency_task(
    all_pairs: ShardedPairs, depths: list[int], query_count: int | None
) -> InferenceTask[dict[int, Latency]]:
    """Return a task that times `query_count` random queries, and whose result is a `Latency` for each depth."""
    sample = list(itertools.islice(_iter_candidate_lists(all_pairs), query_count or MAX_QUERY_COUNT))
    if query_count is None:
        mean_list_size = np.mean([len(ranks) for _, ranks in sample])
        pair_budget = BUDGET_FRACTION * sum(shard.row_count for shard in all_pairs.shards)
        pairs_per_query = sum(min(depth, mean_list_size) for depth in depths)
        sample = sample[: max(int(pair_budget / pairs_per_query), MIN_QUERY_COUNT)]
    return InferenceTask(functools.partial(_measure_latency, sample, depths), 0, exclusive=True)


def _iter_candidate_lists(all_pairs: ShardedPairs) -> Iterator[tuple[IndexedPairs, np.ndarray]]:
    """Yield each query's pairs and their ranks, in random order within each shard."""
    for shard in all_pairs.shards:
        hits = shard.read()
        query_rows, document_rows, ranks = (hits[name].to_numpy() for name in ("query", "document", "rank"))
        _, offsets, counts = np.unique(query_rows, return_index=True, return_counts=True)
        for index in np.random.default_rng(0).permutation(len(offsets)):
            rows = slice(offsets[index], offsets[index] + counts[index])
            yield (
                IndexedPairs(all_pairs.queries, all_pairs.documents, query_rows[rows], document_rows[rows]),
                ranks[rows],
            )


def _measure_latency(
    candidate_lists: list[tuple[IndexedPairs, np.ndarray]], depths: list[int], model: LoadedModel
) -> dict[int, Latency]:
    durations_by_depth: dict[int, list[float]] = {depth: [] for depth in depths}
    run_count = 2 if ray.get_gpu_ids() else 1  # on a GPU, the first batch of each shape captures a graph
    for index, (pairs, ranks) in enumerate(candidate_lists):
        queries = pairs.queries.take(pairs.query_rows)
        passages = pairs.documents.take(pairs.document_rows)
        if index == 0:
            predict_scores(model, queries[:1], passages[:1])  # the first call may load kernels
            while not isinstance(model, TextEmbedder) and model.checking:
                predict_scores(model, queries, passages)
        for depth in depths:
            for _ in range(run_count):
                start_time = time.perf_counter()
                predict_scores(model, queries.filter(ranks <= depth), passages.filter(ranks <= depth))
            durations_by_depth[depth].append(1000 * (time.perf_counter() - start_time))
    return {depth: _summarize_durations(durations_ms) for depth, durations_ms in durations_by_depth.items()}


def _summarize_durations(durations_ms: list[float]) -> Latency:
    latency = Latency(median_ms=float(np.median(durations_ms)), queries=len(durations_ms))
    if len(durations_ms) >= MIN_P95_QUERY_COUNT:
        latency["p95_ms"] = float(np.percentile(durations_ms, 95))
    return latency
