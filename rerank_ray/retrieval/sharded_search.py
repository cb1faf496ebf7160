"""Search the shards of an index in Ray tasks, and merge each query's top k.

Tasks divide the corpus, so the bytes read from storage do not depend on the number of workers. They also divide the
queries if the corpus is too small to occupy the CPUs, and then share its shards through the object store.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import ray

from rerank_ray.console import progress
from rerank_ray.retrieval.top_k import Hits, merge_heaps
from rerank_ray.runtime import parallel, resources

MIN_DOCUMENTS_PER_TASK = 20_000  # below this, merging a task's hits costs about as much as finding them
MIN_QUERIES_PER_TASK = 256
MAX_HITS_PER_TASK = 10_000_000  # 80 MB of heaps
TASKS_PER_CPU = 4
MERGE_FAN_IN = 8


class SearchPlan(NamedTuple):
    shard_ranges: list[range]
    query_batch_count: int
    shares_shards: bool


@dataclasses.dataclass(frozen=True)
class _LazyShards[Shard]:
    """Reads each shard when it is needed, so that a task holds one at a time."""

    read_shard: Callable[[int], Shard]
    shard_indices: range

    def __iter__(self) -> Iterator[Shard]:
        return map(self.read_shard, self.shard_indices)


def plan_search(shard_offsets: np.ndarray, query_count: int, depth: int, cpu_count: int) -> SearchPlan:
    document_count = shard_offsets[-1]
    range_count = np.clip(document_count // MIN_DOCUMENTS_PER_TASK, 1, TASKS_PER_CPU * cpu_count)
    first_shards = np.searchsorted(shard_offsets, np.arange(range_count) * document_count // range_count)
    boundaries = np.union1d(first_shards, [len(shard_offsets) - 1]).tolist()
    shard_ranges = list(itertools.starmap(range, itertools.pairwise(boundaries)))

    min_batch_count = min(math.ceil(query_count * depth / MAX_HITS_PER_TASK), query_count)
    parallel_batch_count = min(math.ceil(cpu_count / len(shard_ranges)), math.ceil(query_count / MIN_QUERIES_PER_TASK))
    return SearchPlan(shard_ranges, max(min_batch_count, parallel_batch_count), shares_shards=parallel_batch_count > 1)


def search_in_parallel[Queries, Shard](
    *,
    prepare_queries: Callable[[np.ndarray], Queries],
    read_shard: Callable[[int], Shard],
    search_shards: Callable[[Queries, Iterable[Shard], np.ndarray, int], np.ndarray],
    query_indices: np.ndarray,
    shard_offsets: np.ndarray,
    id_ranks: np.ndarray,
    depth: int,
    label: str,
    finish_hits: Callable[[Hits, np.ndarray], Hits] | None = None,
) -> ray.ObjectRef:
    """Return a reference to the `Hits` with the top `depth` documents for each of `query_indices`.

    `search_shards` takes prepared queries, consecutive shards, their documents' `id_ranks` and `depth`, and returns
    the queries' heaps. `finish_hits` takes the result and `id_ranks`, on a worker.
    """
    plan = plan_search(shard_offsets, len(query_indices), depth, resources.get_max_cpu_count())
    range_arguments = []
    for shard_indices in plan.shard_ranges:
        shards = _LazyShards(read_shard, shard_indices)
        range_id_ranks = id_ranks[shard_offsets[shard_indices.start] : shard_offsets[shard_indices.stop]]
        range_arguments.append(
            (parallel.submit_task(list, shards) if plan.shares_shards else shards, ray.put(range_id_ranks))
        )

    pending_refs = []
    merged_refs = []
    for batch_indices in np.array_split(query_indices, plan.query_batch_count):
        queries_ref = parallel.submit_task(prepare_queries, batch_indices)
        heap_refs = [
            parallel.submit_task(search_shards, queries_ref, *arguments, depth) for arguments in range_arguments
        ]
        pending_refs += heap_refs
        merged_refs.append(_submit_merge(heap_refs))
    del heap_refs  # a reference would keep these heaps in the object store
    with progress.ProgressReporter(f"{label}, searching", len(pending_refs), "parts") as reporter:
        while pending_refs:
            _, pending_refs = ray.wait(pending_refs, fetch_local=False)
            reporter.advance(1)
    return parallel.submit_task(_collect_hits, finish_hits, id_ranks, *merged_refs)


def _collect_hits(
    finish_hits: Callable[[Hits, np.ndarray], Hits] | None, id_ranks: np.ndarray, *heaps: np.ndarray
) -> Hits:
    hits = Hits.from_heaps(np.concatenate(heaps), id_ranks)
    return finish_hits(hits, id_ranks) if finish_hits else hits


def _submit_merge(heap_refs: list[ray.ObjectRef]) -> ray.ObjectRef:
    """Merge in a tree of tasks, so that none holds all heaps."""
    while len(heap_refs) > 1:
        groups = [heap_refs[start : start + MERGE_FAN_IN] for start in range(0, len(heap_refs), MERGE_FAN_IN)]
        heap_refs = [parallel.submit_task(merge_heaps, *group) for group in groups]
    return heap_refs[0]
