"""Prepare one set for reranking: its qrels, its candidates and their first-stage scores."""

import collections
import dataclasses
import math
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.collection import Collection
from rerank_ray.collections.layout import Layout
from rerank_ray.collections.loader import load_collection
from rerank_ray.errors import UserError
from rerank_ray.evaluate.settings import EvaluationSetSettings
from rerank_ray.inference.model_spec import ScorerSpec
from rerank_ray.inference.pairs import IndexedPairs, ShardedPairs
from rerank_ray.inference.score_cache import ScoreRequest
from rerank_ray.metrics import ranking
from rerank_ray.retrieval.searcher import Searcher
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.pair_shards import PairShard, select_query_range
from rerank_ray.text.hashing import hash_texts

type Run = Mapping[str, Mapping[str, float]]  # scores by query id, then by document id


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Candidates in memory: one shard of a set, or the top of each of its rankings."""

    collection: Collection
    id_ranks: np.ndarray  # of the documents, for `select_top_k`
    hits: pa.Table  # query, document, score, rank
    evaluated_query_indices: np.ndarray  # the queries that count in the means
    baseline_run: Run | None  # if the baseline is a run file


class HitStatistics(NamedTuple):
    max_rank: int
    min_score: float
    max_score: float

    @property
    def has_usable_scores(self) -> bool:
        """A run file may have one placeholder in place of scores."""
        return -math.inf < self.min_score < self.max_score < math.inf


@dataclasses.dataclass(frozen=True)
class CandidateSet:
    """All candidates of a set. Its shards cover every query."""

    collection: Collection
    id_ranks: np.ndarray
    shards: list[PairShard]
    first_stage_description: str
    evaluated_query_indices: np.ndarray
    excluded_counts: collections.Counter[str]  # by reason
    scratch_directory: str
    baseline_urls: list[str] | None = None  # for each shard, a table of `query`, `document_id` and `score`

    @property
    def pairs(self) -> ShardedPairs:
        return ShardedPairs(self.collection.query_texts, self.collection.documents, self.shards)

    @cached_property
    def statistics(self) -> HitStatistics:
        max_ranks, min_scores, max_scores = zip(*parallel.map_in_tasks(_compute_statistics, self.shards), strict=True)
        return HitStatistics(max(max_ranks), min(min_scores), max(max_scores))

    def read_shard(self, shard_index: int) -> Candidates:
        queries = self.shards[shard_index].queries
        tables = {name: getattr(self.collection, name) for name in ("qrels", "pairs", "strategies")}
        collection = dataclasses.replace(
            self.collection,
            **{name: select_query_range(table, queries) for name, table in tables.items() if table is not None},
        )
        baseline_run = None
        if self.baseline_urls:
            # `ranking.group_by_query` keeps a document's last score, which in ascending order is its highest.
            run = filesystem.read_arrow(self.baseline_urls[shard_index]).sort_by("score")
            query_ids = collection.queries["id"].take(run["query"]).to_pylist()
            baseline_run = ranking.group_by_query(query_ids, run["document_id"].to_pylist(), run["score"].to_pylist())
        hits = self.shards[shard_index].read()
        return Candidates(collection, self.id_ranks, hits, self.evaluated_query_indices, baseline_run)

    def exclude_queries(self, query_indices: np.ndarray, reason: str) -> CandidateSet:
        """Return these candidates without the given queries, which are counted under `reason`."""
        if not len(query_indices):
            return self
        shards = []
        for shard in self.shards:
            hits = shard.read()
            hits = hits.filter(~np.isin(hits["query"].to_numpy(), query_indices))
            shards.append(PairShard.write(f"{self.scratch_directory}/{uuid.uuid4().hex}.arrow", hits, shard.queries))
        return dataclasses.replace(
            self,
            shards=shards,
            evaluated_query_indices=np.setdiff1d(self.evaluated_query_indices, query_indices),
            excluded_counts=self.excluded_counts + collections.Counter({reason: len(query_indices)}),
        )


def make_score_request(collection: Collection, query_rows: np.ndarray, document_rows: np.ndarray) -> ScoreRequest:
    pairs = IndexedPairs(collection.query_texts, collection.documents, query_rows, document_rows)
    return pairs, hash_texts(collection.queries["text"]), collection.document_hashes


def find_candidates(
    set_name: str,
    settings: EvaluationSetSettings,
    layout: Layout,
    retrievers: Sequence[ScorerSpec],
    scratch_directory: str,
    worker_request: WorkerRequest,
) -> CandidateSet:
    """Load a set and run its first stage on the judged queries."""
    collection = load_collection(layout, scratch_directory, f"{set_name}, reading", judged_only=True)
    query_count = len(collection.queries)
    if query_count == 0:
        raise UserError(
            f"evaluate.sets.{set_name} has no query with a judgment. Excluded: {dict(collection.excluded_counts)}"
        )
    if not pc.any(pc.greater_equal(collection.qrels["document"], 0)).as_py():
        example_id = collection.qrels["document_id"][0]
        raise UserError(
            f"evaluate.sets.{set_name}: no judged document is in the corpus; "
            f"the qrels have document ids such as '{example_id}'"
        )
    searcher = Searcher(collection, settings.language, scratch_directory, set_name, evaluating=True)
    query_indices = np.arange(query_count)
    shards, first_stage_description = searcher.retrieve_candidates(
        collection, query_indices, retrievers, settings.depth, settings.ignore_identical_ids, worker_request
    )

    evaluated_query_indices = query_indices
    excluded_counts = collection.excluded_counts.copy()
    if collection.pairs is not None:
        # Among labelled pairs most queries may have one row, which says nothing about ranking.
        qrel_queries = collection.qrels["query"].to_numpy()
        is_relevant = collection.qrels["score"].to_numpy() > 0
        evaluated_query_indices = np.intersect1d(qrel_queries[is_relevant], qrel_queries[~is_relevant])
        excluded_counts["queries without both a positive and a negative"] = query_count - len(evaluated_query_indices)
    nonzero_counts = +excluded_counts  # unary plus drops a Counter's zero entries
    return CandidateSet(
        collection,
        searcher.id_ranks,
        shards,
        first_stage_description,
        evaluated_query_indices,
        nonzero_counts,
        scratch_directory,
    )


def _compute_statistics(shard: PairShard) -> HitStatistics:
    hits = shard.read()
    scores = hits["score"].to_numpy()
    return HitStatistics(
        int(hits["rank"].to_numpy().max(initial=0)),
        float(scores.min(initial=math.inf)),
        float(scores.max(initial=-math.inf)),
    )
