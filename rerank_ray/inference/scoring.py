"""Score query-document pairs that are given as row indices, with one worker pool for all requests."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from rerank_ray.inference.embedding import embed_texts, read_vectors
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.pairs import ShardedPairs
from rerank_ray.inference.worker_pool import InferenceTask, compute_task_offsets, iter_inference, predict_scores
from rerank_ray.model.protocols import LoadedModel
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem, pair_shards
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.storage.sharded_column import ShardedColumn

COSINE_BATCH_SIZE = 50_000  # pairs

type ScoreCallback = Callable[[pa.Array, pa.Array, np.ndarray], None]  # of queries, passages and scores


class ScoringResult(NamedTuple):
    scores: ShardedColumn  # with a shard for each shard of the request
    elapsed_seconds: float
    truncated_fraction: float
    extra_value: Any = None  # the return value of the request's extra task


class _ShardRequest(NamedTuple):
    request_name: str
    queries: ShardedColumn
    documents: ShardedColumn
    shard: PairShard
    task_offsets: list[int]
    scores_url: str


class _TaskPairs(NamedTuple):
    """A slice of a file of `query`, `document` and `index`, which is the pair's row in its shard."""

    queries: ShardedColumn
    documents: ShardedColumn
    url: str
    start: int
    stop: int


class _RowVectors(NamedTuple):
    vectors: ShardedColumn
    rows: np.ndarray  # sorted: for each vector, the row of its text


def score_pairs(
    model: ModelSpec,
    requests: Mapping[str, ShardedPairs],
    extra_tasks: Mapping[str, InferenceTask],
    scratch_directory: str,
    progress_label: str,
    worker_request: WorkerRequest,
    on_scores: ScoreCallback | None = None,
) -> dict[str, ScoringResult]:
    """Score each request's pairs into files in `scratch_directory`.

    `extra_tasks` has at most one more task per request name, to run on the same workers. A worker calls `on_scores`
    after each task. An embedding model skips both.
    """
    score_columns = {
        name: pair_shards.make_score_column(pairs.shards, f"{scratch_directory}/{index}")
        for index, (name, pairs) in enumerate(requests.items())
    }
    if model.kind == "embedding":
        return _score_by_cosine(model, requests, score_columns, scratch_directory, progress_label, worker_request)

    shard_requests = [
        _ShardRequest(name, pairs.queries, pairs.documents, shard, compute_task_offsets(shard.row_count), url)
        for name, pairs in requests.items()
        for shard, url in zip(pairs.shards, score_columns[name].shard_urls, strict=True)
    ]
    inference_tasks = list(extra_tasks.values())
    shard_index_by_task = {}
    planned_shards = parallel.map_in_tasks(_plan_shard, shard_requests, model.shares_query_prefixes())
    for shard_index, shard_tasks in enumerate(planned_shards):
        for pairs in shard_tasks:
            shard_index_by_task[len(inference_tasks)] = shard_index
            inference_tasks.append(
                InferenceTask(functools.partial(_score_task, pairs, on_scores), pairs.stop - pairs.start)
            )

    extra_values = {}
    elapsed_seconds = dict.fromkeys(requests, 0.0)
    truncated_counts: Counter[str] = Counter()
    values_by_shard: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}  # of the shards that are not complete
    for task_index, result in iter_inference(model, inference_tasks, progress_label, "pairs", worker_request):
        if task_index < len(extra_tasks):
            extra_values[list(extra_tasks)[task_index]] = result.value
            continue
        shard_index = shard_index_by_task[task_index]
        request = shard_requests[shard_index]
        elapsed_seconds[request.request_name] += result.elapsed_seconds
        truncated_counts[request.request_name] += result.truncated_count
        values_by_shard.setdefault(shard_index, []).append(result.value)
        if len(values_by_shard[shard_index]) == len(request.task_offsets):
            indices, scores = map(np.concatenate, zip(*values_by_shard.pop(shard_index), strict=True))
            pair_shards.write_score_shard(request.scores_url, scores[np.argsort(indices)])
    return {
        name: ScoringResult(
            column, elapsed_seconds[name], truncated_counts[name] / max(len(column), 1), extra_values.get(name)
        )
        for name, column in score_columns.items()
    }


def compute_scoring_order(pairs: pa.Table, shares_query_prefixes: bool) -> np.ndarray:
    """Sort by document, so that a task reads few files and tokenizes each passage once.

    Sort by query instead for a model that computes a query's prefix once for all its passages.
    """
    sort_keys = (pairs["query"].to_numpy(), pairs["document"].to_numpy())  # the last one is primary
    return np.lexsort(sort_keys[::-1] if shares_query_prefixes else sort_keys)


def _plan_shard(request: _ShardRequest, shares_query_prefixes: bool) -> list[_TaskPairs]:
    """Write the shard's pairs in the order of scoring, and return each task's slice."""
    if not request.task_offsets:
        pair_shards.write_score_shard(request.scores_url, np.empty(0, np.float32))
    pairs = request.shard.read()
    order = compute_scoring_order(pairs, shares_query_prefixes)
    query_rows, document_rows = (pairs[name].to_numpy()[order].astype(np.uint32) for name in ("query", "document"))
    url = f"{request.scores_url}.pairs"
    filesystem.write_arrow(
        url, pa.table({"query": query_rows, "document": document_rows, "index": order.astype(np.uint32)})
    )
    return [
        _TaskPairs(
            request.queries.select_shards(query_rows[start:stop]),
            request.documents.select_shards(document_rows[start:stop]),
            url,
            start,
            stop,
        )
        for start, stop in itertools.pairwise([*request.task_offsets, len(pairs)])
    ]


def _score_task(
    pairs: _TaskPairs, on_scores: ScoreCallback | None, model: LoadedModel
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs' rows in their shard, and their scores."""
    table = filesystem.read_arrow(pairs.url)[pairs.start : pairs.stop]
    queries = pairs.queries.take(table["query"].to_numpy().astype(np.int64))
    passages = pairs.documents.take(table["document"].to_numpy().astype(np.int64))
    scores = predict_scores(model, queries, passages).astype(np.float32)
    if on_scores:
        on_scores(queries, passages, scores)
    return table["index"].to_numpy(), scores


def _score_by_cosine(
    model: ModelSpec,
    requests: Mapping[str, ShardedPairs],
    score_columns: Mapping[str, ShardedColumn],
    scratch_directory: str,
    progress_label: str,
    worker_request: WorkerRequest,
) -> dict[str, ScoringResult]:
    """Embed each text once, however many pairs contain it, then compute each pair's cosine similarity."""
    embedding_requests = {}
    for name, pairs in requests.items():
        is_query_used, is_document_used = np.zeros(len(pairs.queries), bool), np.zeros(len(pairs.documents), bool)
        for _, (query_rows, document_rows) in parallel.iter_task_results(_list_distinct_rows, pairs.shards):
            is_query_used[query_rows] = is_document_used[document_rows] = True
        embedding_requests[name, "query"] = (pairs.queries, np.flatnonzero(is_query_used))
        embedding_requests[name, "passage"] = (pairs.documents, np.flatnonzero(is_document_used))
    embeddings = embed_texts(model, embedding_requests, scratch_directory, progress_label, worker_request)

    results = {}
    for name, pairs in requests.items():
        vectors_refs = [
            ray.put(_RowVectors(embeddings[name, side].vectors, embedding_requests[name, side][1]))
            for side in ("query", "passage")
        ]
        items = list(zip(pairs.shards, score_columns[name].shard_urls, strict=True))
        parallel.map_in_tasks(_write_cosines, items, *vectors_refs, label=f"{progress_label}, cosines")
        queries, passages = embeddings[name, "query"], embeddings[name, "passage"]
        text_count = len(queries.vectors) + len(passages.vectors)
        results[name] = ScoringResult(
            scores=score_columns[name],
            elapsed_seconds=queries.elapsed_seconds + passages.elapsed_seconds,
            truncated_fraction=(queries.truncated_count + passages.truncated_count) / max(text_count, 1),
        )
    return results


def _list_distinct_rows(shard: PairShard) -> tuple[np.ndarray, np.ndarray]:
    pairs = shard.read()
    return np.unique(pairs["query"].to_numpy()), np.unique(pairs["document"].to_numpy())


def _write_cosines(item: tuple[PairShard, str], queries: _RowVectors, passages: _RowVectors) -> None:
    shard, scores_url = item
    pairs = shard.read()
    query_indices = np.searchsorted(queries.rows, pairs["query"].to_numpy())
    passage_indices = np.searchsorted(passages.rows, pairs["document"].to_numpy())
    order = np.argsort(passage_indices, kind="stable")
    scores = np.empty(len(order), np.float32)
    for start in range(0, len(order), COSINE_BATCH_SIZE):
        batch = order[start : start + COSINE_BATCH_SIZE]
        query_vectors = read_vectors(queries.vectors, query_indices[batch])
        scores[batch] = np.einsum("ij,ij->i", query_vectors, read_vectors(passages.vectors, passage_indices[batch]))
    pair_shards.write_score_shard(scores_url, scores)
