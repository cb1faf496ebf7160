"""Score the sampled candidates with the teacher: one model, BM25, or an ensemble of them."""

import itertools
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import rank_within_groups, standardize_within_groups
from rerank_ray.distill.list_sampling import SampledCandidates
from rerank_ray.distill.summary import MemberCost
from rerank_ray.inference.cached_scoring import ShardedRequest
from rerank_ray.inference.cost import TeacherCost
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import BM25Spec, ScorerSpec
from rerank_ray.inference.pairs import ShardedPairs
from rerank_ray.inference.prompts import MIN_RELEVANT_GRADE
from rerank_ray.inference.score_cache import score_with_cache
from rerank_ray.retrieval.bm25_retriever import PairScorer
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.pair_shards import PairShard, make_score_column, write_score_shard
from rerank_ray.storage.sharded_column import ShardedColumn

MAX_SOURCE_RANK = 3


class TeacherScores(NamedTuple):
    """Each field has one entry per sampled pair."""

    scores: np.ndarray  # NaN without a teacher
    is_usable: np.ndarray  # whether every member gave a usable answer
    grades: np.ndarray | None  # the mean expected grade of the `chat_api` members, if there are any


class MemberScores(NamedTuple):
    """The scores of one collection's sample. Both lists have an entry for each member of the teacher."""

    columns: list[ShardedColumn]
    is_grader: list[bool]

    def read_shard(self, shard_index: int, pair_queries: np.ndarray) -> TeacherScores:
        member_scores = [column.read_shard(shard_index).to_numpy() for column in self.columns]
        return _merge_members(member_scores, self.is_grader, pair_queries)


def score_candidates(
    members: Sequence[ScorerSpec | EndpointSpec],
    samples: Mapping[str, SampledCandidates],
    cache_directory: str,
    scratch_directory: str,
    worker_request: WorkerRequest,
) -> tuple[dict[str, MemberScores], list[MemberCost]]:
    """Return the members' scores by collection, and the cost of each of `members`.

    One model at a time scores all collections, so it is loaded once.
    """
    requests = {name: _make_request(sample) for name, sample in samples.items()}
    member_scores = []
    member_costs = []
    for member in members:
        if isinstance(member, BM25Spec):
            member_name = "bm25"
            scores, cost = _score_with_bm25(samples, scratch_directory)
        else:
            member_name = member.settings.name
            progress_label = f"teacher {member_name}" if len(members) > 1 else "teacher"
            scores, cost = score_with_cache(
                member, requests, cache_directory, scratch_directory, progress_label, worker_request
            )
        member_scores.append(scores)
        member_costs.append(MemberCost(name=member_name, cost=cost))
    is_grader = [isinstance(member, EndpointSpec) and member.kind == "chat_api" for member in members]
    results = {name: MemberScores([scores[name] for scores in member_scores], is_grader) for name in samples}
    return results, member_costs


def _merge_members(
    member_scores: Sequence[np.ndarray], is_grader: Sequence[bool], pair_queries: np.ndarray
) -> TeacherScores:
    is_usable = np.ones(len(pair_queries), bool)
    for scores in member_scores:
        is_usable &= ~np.isnan(scores)
    combined_scores = np.full(len(pair_queries), np.nan, np.float32)
    combined_scores[is_usable] = combine_scores(
        [scores[is_usable] for scores in member_scores], pair_queries[is_usable]
    )
    grades = list(itertools.compress(member_scores, is_grader))
    return TeacherScores(combined_scores, is_usable, np.mean(grades, axis=0) if grades else None)


def find_answered_queries(pairs: pa.Table, teacher: TeacherScores) -> np.ndarray:
    """Return the generated queries that, by the teacher, are answered by their source passage, which has label 1.

    A grade shows that directly. Other scores have no fixed scale, so the source must be near the top of its list.
    """
    queries = pairs["query"].to_numpy()
    is_source = (pairs["label"].to_numpy() > 0) & teacher.is_usable
    if teacher.grades is not None:
        return queries[is_source & (teacher.grades >= MIN_RELEVANT_GRADE)]
    ranks = rank_within_groups(queries, is_source, -teacher.scores)  # the source loses ties, and NaN is last
    list_sizes = np.bincount(queries, teacher.is_usable)[queries]
    return queries[is_source & (ranks < np.minimum(MAX_SOURCE_RANK, list_sizes / 2))]


def combine_scores(member_scores: Sequence[np.ndarray], pair_queries: np.ndarray) -> np.ndarray:
    """Return the sum of the members' standardized scores, the raw scores of a single member, or NaN for none."""
    if not member_scores:
        return np.full(len(pair_queries), np.nan, np.float32)
    if len(member_scores) == 1:
        return member_scores[0]
    return np.sum([standardize_within_groups(pair_queries, scores) for scores in member_scores], axis=0).astype(
        np.float32
    )


def sum_costs(member_costs: Sequence[MemberCost]) -> TeacherCost:
    costs = [member["cost"] for member in member_costs]
    return TeacherCost(
        scored=sum(cost["scored"] for cost in costs),
        reused=sum(cost["reused"] for cost in costs),
        seconds=sum(cost["seconds"] for cost in costs),
        cut_short=sum(cost["cut_short"] for cost in costs),
    )


def _make_request(sample: SampledCandidates) -> ShardedRequest:
    collection = sample.loaded.collection
    pairs = ShardedPairs(collection.query_texts, collection.documents, sample.shards)
    return pairs, sample.query_hashes, collection.document_hashes


def _score_with_bm25(
    samples: Mapping[str, SampledCandidates], scratch_directory: str
) -> tuple[dict[str, ShardedColumn], TeacherCost]:
    """BM25 is not cached: its score depends on the whole corpus, not only on the pair."""
    start_time = time.monotonic()
    columns = {}
    for name, sample in samples.items():
        columns[name] = make_score_column(sample.shards, f"{scratch_directory}/{uuid.uuid4().hex}")
        if sample.shards:
            scorer = sample.loaded.searcher.bm25.make_pair_scorer(sample.loaded.collection.query_texts)
            items = list(zip(sample.shards, columns[name].shard_urls, strict=True))
            parallel.map_in_tasks(_write_bm25_scores, items, scorer, label=f"{name}, BM25")
    pair_count = sum(map(len, columns.values()))
    return columns, TeacherCost(scored=pair_count, reused=0, seconds=time.monotonic() - start_time, cut_short=0)


def _write_bm25_scores(item: tuple[PairShard, str], scorer: PairScorer) -> None:
    shard, scores_url = item
    write_score_shard(scores_url, scorer.score_pairs(shard.read()))
