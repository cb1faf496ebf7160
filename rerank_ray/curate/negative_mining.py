"""Mine hard negatives for QA sources: passages that a first stage ranks high, but that do not answer the query."""

import functools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.corpus_candidates import CorpusCandidates
from rerank_ray.curate.dedup import find_duplicates
from rerank_ray.curate.dedup_keys import compute_row_keys
from rerank_ray.curate.filters import apply_source_filters
from rerank_ray.curate.mining_index import ROW_ORDER, SourceIndex, SplitIndex, append_passage_ids, build_split_index
from rerank_ray.curate.partitions import Partition, group_by_source, read_key_column, read_masked_rows, write_partition
from rerank_ray.curate.rejects import RowCounts, write_rejected_rows
from rerank_ray.curate.settings import SPLITS, SourceSettings
from rerank_ray.curate.sources import ROW_SCHEMA
from rerank_ray.text import minhash
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.unicode import as_texts

QUERIES_PER_TASK = 20_000
MAX_TASKS_PER_SPLIT = 64
# A passage is not a negative if it shares with a positive more than this fraction of the shorter text's shingles.
CONTAINMENT_THRESHOLD = 0.6
CONTAINMENT_SHINGLE_LENGTH = 12
MIN_ANSWER_LENGTH = 4  # a shorter answer occurs in passages by chance

type Row = dict[str, Any]


class MiningTask(NamedTuple):
    """The queries of one split whose cluster hash, modulo `task_count`, is `task_index`."""

    split_index: int
    task_index: int
    task_count: int


class _Exclusions(NamedTuple):
    """What disqualifies a passage as a negative."""

    keys_by_query_cluster: dict[int, set[int]]  # passage clusters and context hashes
    answers_by_query: dict[str, set[str]]  # both lower-cased


def plan_mining_tasks(
    partitions: list[Partition], row_status: np.ndarray, context: CurationContext
) -> list[MiningTask]:
    status_counts = np.bincount(row_status[_read_mining_mask(partitions, context)], minlength=len(SPLITS))
    mining_tasks = []
    for split_index in range(len(SPLITS)):
        task_count = min(math.ceil(status_counts[split_index] / QUERIES_PER_TASK), MAX_TASKS_PER_SPLIT)
        mining_tasks += [MiningTask(split_index, task_index, task_count) for task_index in range(task_count)]
    return mining_tasks


def index_split(
    split_index: int,
    partitions: list[Partition],
    row_status: np.ndarray,
    query_clusters: np.ndarray,
    context: CurationContext,
    corpus_source_indices: list[int],
) -> SplitIndex:
    """Index the split's passages for the sources that mine from their own, and not from a corpus."""
    has_corpus = np.isin(read_key_column(partitions, "source"), corpus_source_indices)
    is_indexed = _read_mining_mask(partitions, context) & (row_status == split_index) & ~has_corpus
    return build_split_index(partitions, is_indexed, query_clusters)


def mine_negatives(
    task: MiningTask,
    split: SplitIndex,
    partitions: list[Partition],
    row_status: np.ndarray,
    query_clusters: np.ndarray,
    context: CurationContext,
    corpus_candidates: Mapping[int, CorpusCandidates],
) -> tuple[Partition, RowCounts]:
    """Mine negatives for the task's queries into a new partition. `corpus_candidates` is keyed by source index."""
    sort_key = (task.split_index, task.task_index)
    counts = RowCounts()
    in_split = _read_mining_mask(partitions, context) & (row_status == task.split_index)
    in_task = in_split & (query_clusters % np.uint64(task.task_count) == task.task_index)
    if not in_task.any():
        return Partition("", 0, sort_key), counts
    # A passage that any source pairs with one of the task's queries is excluded, even if its row was dropped.
    shares_query = np.isin(query_clusters, query_clusters[in_task])
    rows = pa.concat_tables(read_masked_rows(partitions, shares_query, in_task=in_task, query_cluster=query_clusters))

    mined_rows: list[Row] = []
    for source_index, task_rows in group_by_source(rows.filter(rows["in_task"])):
        corpus: pa.Table | SourceIndex
        if source_index in corpus_candidates:
            candidates = corpus_candidates[source_index].get_passages(task_rows["query"], context.rules[source_index])
            clustered_rows, corpus = append_passage_ids(rows, candidates)
        else:
            corpus = split.source_indexes[source_index]
            clustered_rows = rows.append_column("passage_index", pa.array(split.passage_indices[shares_query]))
            clustered_rows = clustered_rows.append_column(
                "passage_cluster", pa.array(split.passage_clusters[shares_query])
            )
        source = context.sources[source_index]
        counts.requested_negatives[source_index] = source.mined * len(task_rows)
        source_rows = clustered_rows.filter(pc.field("in_task") & (pc.field("source") == source_index))
        exclusions = _collect_exclusions(clustered_rows)
        for positive_row, negatives in _sample_negatives(source_rows, corpus, exclusions, source, context.seed):
            if not negatives:
                counts.queries_without_negatives[source_index] += 1
            mined_rows += [
                positive_row | {"passage": passage, "label": 0.0, "answer": None, "context": 0, "group": 0}
                for passage in negatives
            ]
    if not mined_rows:
        return Partition("", 0, sort_key), counts
    partition, filter_counts = _build_mined_partition(pa.Table.from_pylist(mined_rows, ROW_SCHEMA), sort_key, context)
    counts += filter_counts
    return partition, counts


def _read_mining_mask(partitions: list[Partition], context: CurationContext) -> np.ndarray:
    """Return a mask of the rows whose source mines negatives."""
    source_mask = np.array([source.mined > 0 for source in context.sources])
    return source_mask[read_key_column(partitions, "source")]


def _collect_exclusions(rows: pa.Table) -> _Exclusions:
    keys_by_query_cluster: dict[int, set[int]] = defaultdict(set)
    for column in ("passage_cluster", "context"):
        for query_cluster, key in zip(rows["query_cluster"].to_pylist(), rows[column].to_pylist(), strict=True):
            keys_by_query_cluster[query_cluster].add(key)
    answers_by_query: dict[str, set[str]] = defaultdict(set)
    for query, answer_lines in zip(rows["query"].to_pylist(), rows["answer"].to_pylist(), strict=True):
        answers_by_query[query.lower()].update((answer_lines or "").lower().splitlines())
    return _Exclusions(keys_by_query_cluster, answers_by_query)


def _build_mined_partition(
    rows: pa.Table, sort_key: tuple[int, ...], context: CurationContext
) -> tuple[Partition, RowCounts]:
    """Filter and deduplicate the mined rows, and write the remaining ones to a new partition."""
    rows, counts = apply_source_filters(rows, context, "mined")
    counts += write_rejected_rows(rows.filter(rows["reason"].is_valid()), context)
    rows = rows.filter(rows["reason"].is_null())
    duplicate_indices, duplicate_rows = find_duplicates(rows, context)
    counts += write_rejected_rows(duplicate_rows, context)
    keys = compute_row_keys(
        rows, minhash.compute_sketch(rows["query"], 0), minhash.compute_sketch(rows["passage"], 0), context
    )
    is_kept = ~np.isin(np.arange(len(rows)), duplicate_indices)
    return write_partition(rows, keys, is_kept, sort_key, context), counts


def _sample_negatives(
    rows: pa.Table, candidates: pa.Table | SourceIndex, exclusions: _Exclusions, source: SourceSettings, seed: int
) -> Iterator[tuple[Row, list[str]]]:
    """Yield one positive row and the sampled negatives for each distinct query of `rows`, which are of one source.

    `candidates` are the hits in the source's corpus, or else the index of its own passages.
    """
    first_rank, last_rank = source.negative_ranks
    rows_by_query: dict[str, list[Row]] = {}
    for row in rows.sort_by(ROW_ORDER).to_pylist():
        rows_by_query.setdefault(row["query"], []).append(row)
    queries = as_texts(list(rows_by_query))
    if isinstance(candidates, SourceIndex):
        corpus = candidates.corpus
        search_depth = min(len(corpus), 5 * last_rank + 50)  # beyond `last_rank`, because some hits are excluded
        rankings = candidates.rank_passages(queries, search_depth)
    else:
        # Corpus documents have no context hash, so their cluster serves as one.
        corpus = candidates.append_column("context", candidates["passage_cluster"])
        search_depth = 0
        rankings = _get_corpus_rankings(queries, candidates)
    passage_clusters = corpus["passage_cluster"].to_numpy().tolist()
    context_hashes = corpus["context"].to_numpy().tolist()
    passages = as_texts(corpus["passage"])
    get_passage = functools.cache(lambda index: passages[index].as_py())  # a task needs only some of a large corpus
    get_lowercase_passage = functools.cache(lambda index: get_passage(index).lower())

    for (query, positive_rows), ranking in zip(rows_by_query.items(), rankings, strict=True):
        rng = random.Random(f"{seed} {query}")
        negative_count = source.negatives * len(positive_rows)
        excluded_keys = exclusions.keys_by_query_cluster[positive_rows[0]["query_cluster"]]
        answers = exclusions.answers_by_query[query.lower()]
        long_answers = [answer for answer in answers if len(answer) >= MIN_ANSWER_LENGTH]
        positive_shingles = []
        if not isinstance(candidates, SourceIndex):
            # A corpus may contain a fragment of a positive, or a positive within a longer document.
            positive_shingles = [_compute_shingles(row["passage"]) for row in positive_rows]
        # Passages that share no term with the query tie for the ranks after the hits.
        unranked = rng.sample(range(len(corpus)), search_depth) if len(ranking) < search_depth else []

        seen_clusters: set[int] = set()
        eligible_indices: list[int] = []
        for position, index in enumerate(ranking + unranked):
            max_eligible = last_rank if position < len(ranking) else min(last_rank, first_rank - 1 + negative_count)
            if len(eligible_indices) >= max_eligible:
                break
            cluster = passage_clusters[index]
            if cluster in seen_clusters or cluster in excluded_keys or context_hashes[index] in excluded_keys:
                continue
            seen_clusters.add(cluster)
            if positive_shingles and _overlaps_any(_compute_shingles(get_passage(index)), positive_shingles):
                continue
            if answers:
                passage = get_lowercase_passage(index)
                if passage in answers or any(answer in passage for answer in long_answers):
                    continue
            eligible_indices.append(index)
        pool = eligible_indices[first_rank - 1 :]
        yield positive_rows[0], [get_passage(index) for index in rng.sample(pool, min(negative_count, len(pool)))]


def _get_corpus_rankings(queries: pa.Array, corpus_candidates: pa.Table) -> list[list[int]]:
    """Return each query's row indices in `corpus_candidates`, which is in rank order."""
    indices_by_query_hash = defaultdict(list)
    for index, query_hash in enumerate(corpus_candidates["query_hash"].to_pylist()):
        indices_by_query_hash[query_hash].append(index)
    return [indices_by_query_hash[query_hash] for query_hash in hash_texts(queries).tolist()]


def _overlaps_any(shingles: set[str], other_shingle_sets: list[set[str]]) -> bool:
    return any(
        len(shingles & other) > CONTAINMENT_THRESHOLD * min(len(shingles), len(other)) for other in other_shingle_sets
    )


def _compute_shingles(text: str) -> set[str]:
    text = text.lower()
    shingle_count = len(text) - CONTAINMENT_SHINGLE_LENGTH + 1
    return {text[start : start + CONTAINMENT_SHINGLE_LENGTH] for start in range(shingle_count)}
