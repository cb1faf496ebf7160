"""Score sharded pairs with a local model, except those whose scores are in the answer cache.

The shards of all requests are grouped into partitions, and each cached row is sent to the partitions that have its
query. A pair that repeats within a partition is scored once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from rerank_ray.arrays import compute_offsets, expand_spans
from rerank_ray.inference.answer_cache import AnswerCache, match_answers
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.pairs import ShardedPairs, concatenate_columns
from rerank_ray.inference.scoring import score_pairs
from rerank_ray.inference.worker_pool import check_finite_scores
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem, pair_shards
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.hashing import hash_texts

CACHE_FILES_PER_TASK = 256

# The pairs, and the hashes of all of their columns' queries and documents.
type ShardedRequest = tuple[ShardedPairs, np.ndarray, np.ndarray]


class _Part(NamedTuple):
    """A request's shard. The starts are those of the request's rows in the concatenated columns."""

    shard: PairShard
    query_start: int
    document_start: int
    scores_url: str

    @property
    def row_count(self) -> int:
        return self.shard.row_count


@dataclasses.dataclass(frozen=True)
class _Partitions:
    """The steps that run on a worker, for one partition each."""

    parts: list[list[_Part]]  # by partition
    query_hashes: np.ndarray
    document_hashes: np.ndarray
    # For an embedder: the first row with the same text as each query and each document, so that it is embedded once.
    first_equal_rows: tuple[np.ndarray, np.ndarray] | None
    directory: str

    def read_rows(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        tables = [(part, part.shard.read()) for part in self.parts[index]]
        return (
            np.concatenate([part.query_start + table["query"].to_numpy() for part, table in tables]),
            np.concatenate([part.document_start + table["document"].to_numpy() for part, table in tables]),
        )

    def make_keys(self, query_rows: np.ndarray, document_rows: np.ndarray) -> np.ndarray:
        return np.stack([self.query_hashes[query_rows], self.document_hashes[document_rows]], axis=1)

    def write_misses(self, index: int, cached_rows: pa.Table) -> PairShard:
        query_rows, document_rows = self.read_rows(index)
        cached = match_answers(self.make_keys(query_rows, document_rows), cached_rows)
        filesystem.write_arrow(f"{self.directory}/lookup-{index}.arrow", pa.table(cached._asdict()))
        query_rows, document_rows = query_rows[cached.is_miss], document_rows[cached.is_miss]
        if self.first_equal_rows:
            query_rows, document_rows = self.first_equal_rows[0][query_rows], self.first_equal_rows[1][document_rows]
        misses = pa.table({"query": query_rows, "document": document_rows})
        return PairShard.write(f"{self.directory}/misses-{index}.arrow", misses)

    def write_scores(self, index: int, new_scores: np.ndarray) -> None:
        lookup = filesystem.read_arrow(f"{self.directory}/lookup-{index}.arrow")
        scores = lookup["values"].to_numpy().copy()
        scores[lookup["is_miss"].to_numpy()] = new_scores
        scores = scores[lookup["first_indices"].to_numpy()]
        offsets = compute_offsets([part.row_count for part in self.parts[index]])
        for part, (start, stop) in zip(self.parts[index], itertools.pairwise(offsets), strict=True):
            pair_shards.write_score_shard(part.scores_url, scores[start:stop])


def score_locally(
    model: ModelSpec,
    requests: Mapping[str, ShardedRequest],
    cache: AnswerCache,
    directory: str,
    progress_label: str,
    worker_request: WorkerRequest,
) -> tuple[dict[str, ShardedColumn], TeacherCost]:
    """Return each request's scores, which are in `directory`, and the total cost."""
    all_pairs, query_hashes, document_hashes = zip(*requests.values(), strict=True)
    queries, query_starts = concatenate_columns([pairs.queries for pairs in all_pairs])
    documents, document_starts = concatenate_columns([pairs.documents for pairs in all_pairs])
    score_columns = [
        pair_shards.make_score_column(pairs.shards, f"{directory}/{index}") for index, pairs in enumerate(all_pairs)
    ]
    parts = [
        _Part(shard, query_starts[index], document_starts[index], url)
        for index, pairs in enumerate(all_pairs)
        for shard, url in zip(pairs.shards, score_columns[index].shard_urls, strict=True)
    ]
    hashes = (np.concatenate(query_hashes), np.concatenate(document_hashes))
    is_embedder = model.kind == "embedding"
    first_equal_rows = (_find_first_equal(hashes[0]), _find_first_equal(hashes[1])) if is_embedder else None
    partitions = _Partitions(list(pair_shards.group_by_size(parts)), *hashes, first_equal_rows, directory)
    partitions_ref = ray.put(partitions)

    cache.write_description()
    miss_shards = _look_up_partitions(partitions_ref, len(partitions.parts), cache)
    result = score_pairs(
        model,
        {"misses": ShardedPairs(queries, documents, miss_shards)},
        {},
        f"{directory}/misses",
        progress_label,
        worker_request,
        on_scores=functools.partial(_save_scores, cache),
    )["misses"]
    parallel.map_in_tasks(
        _finish_partition, list(enumerate(miss_shards)), partitions_ref, result.scores, cache if is_embedder else None
    )
    cost = TeacherCost(
        scored=len(result.scores),
        reused=sum(part.row_count for part in parts) - len(result.scores),
        seconds=result.elapsed_seconds,
        cut_short=round(result.truncated_fraction * len(result.scores)),
    )
    return dict(zip(requests, score_columns, strict=True)), cost


def _find_first_equal(hashes: np.ndarray) -> np.ndarray:
    _, first_indices, distinct_indices = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices[distinct_indices]


def _look_up_partitions(partitions_ref: ray.ObjectRef, partition_count: int, cache: AnswerCache) -> list[PairShard]:
    """Return each partition's distinct pairs that are not in the cache."""
    if not partition_count:
        return []
    hashes_by_partition = parallel.map_in_tasks(_list_query_hashes, range(partition_count), partitions_ref)
    query_hashes = np.concatenate(hashes_by_partition)
    order = np.argsort(query_hashes)
    partition_indices = np.repeat(np.arange(partition_count), list(map(len, hashes_by_partition)))
    routes_ref = ray.put((query_hashes[order], partition_indices[order]))

    def route_rows(urls: Sequence[str]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        sorted_hashes, sorted_partitions = ray.get(routes_ref)
        for url in urls:
            rows = cache.read_files([url])
            starts = np.searchsorted(sorted_hashes, rows["query"].to_numpy())
            counts = np.searchsorted(sorted_hashes, rows["query"].to_numpy(), side="right") - starts
            yield rows.take(np.repeat(np.arange(len(rows)), counts)), sorted_partitions[expand_spans(starts, counts)]

    urls = cache.list_files()
    return parallel.map_partitions(
        route_rows,
        [urls[start : start + CACHE_FILES_PER_TASK] for start in range(0, len(urls), CACHE_FILES_PER_TASK)],
        cache.schema,
        lambda index, rows: ray.get(partitions_ref).write_misses(index, rows),
        partition_count,
    )


def _list_query_hashes(index: int, partitions: _Partitions) -> np.ndarray:
    query_rows, _ = partitions.read_rows(index)
    return np.unique(partitions.query_hashes[query_rows])


def _save_scores(cache: AnswerCache, queries: pa.Array, passages: pa.Array, scores: np.ndarray) -> None:
    cache.write_answers(np.stack([hash_texts(queries), hash_texts(passages)], axis=1), scores)


def _finish_partition(
    item: tuple[int, PairShard], partitions: _Partitions, miss_scores: ShardedColumn, cache: AnswerCache | None
) -> None:
    """Merge the cached and the new scores. `cache` is given if the new ones are not saved yet."""
    index, miss_shard = item
    new_scores = miss_scores.read_shard(index).to_numpy()
    if cache and len(new_scores):
        check_finite_scores(new_scores)
        misses = miss_shard.read()
        cache.write_answers(partitions.make_keys(misses["query"].to_numpy(), misses["document"].to_numpy()), new_scores)
    partitions.write_scores(index, new_scores)
