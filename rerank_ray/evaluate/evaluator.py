"""Rank one set's candidates by a system's scores, compute the metrics and compare systems."""

import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.collection import encode_pair_keys, look_up_pair_values
from rerank_ray.collections.document_reader import get_document_id
from rerank_ray.evaluate.candidates import Candidates, Run
from rerank_ray.evaluate.settings import BLENDED, FIRST_STAGE
from rerank_ray.evaluate.summary_types import Metrics
from rerank_ray.evaluate.systems import Systems
from rerank_ray.formats import trec
from rerank_ray.metrics import comparison, ranking
from rerank_ray.metrics.comparison import SystemComparison
from rerank_ray.retrieval.hit_tables import select_top_k

type PerQueryMetrics = dict[str, np.ndarray]  # by metric name, one value for each evaluated query
type MetricSums = dict[str, float]  # by metric name, over queries

METRIC_DECIMALS = 5


class RankingEvaluator:
    """Evaluates rankings of one set against its qrels. Every `scores` array is aligned with `candidates.hits`."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self._collection = candidates.collection
        self._hit_query_ids = self._get_query_ids(candidates.hits["query"])
        self._hit_document_ids = self.get_document_ids(candidates.hits["document"])

        qrels = self._collection.qrels
        qrels = qrels.filter(np.isin(qrels["query"].to_numpy(), candidates.evaluated_query_indices))
        self.query_indices = np.unique(qrels["query"].to_numpy())  # aligned with the arrays of `PerQueryMetrics`
        # Judged negatives change none of these metrics. A query's first row stays so that the query is still counted.
        is_first_of_query = np.diff(qrels["query"].to_numpy(), prepend=-1) > 0
        qrels = qrels.filter(is_first_of_query | (qrels["score"].to_numpy() > 0))
        grades = qrels["score"].to_numpy().clip(min=0).astype(int).tolist()  # trec_eval crashes on TREC Web's -2
        self.qrels = ranking.group_by_query(
            self._get_query_ids(qrels["query"]), qrels["document_id"].to_pylist(), grades
        )
        self.hit_grades = np.nan_to_num(
            look_up_pair_values(qrels, "score", self.map_to_judged_documents(candidates.hits))
        )

    def evaluate_scores(self, scores: np.ndarray, row_selection: np.ndarray | slice = slice(None)) -> PerQueryMetrics:
        """Evaluate the ranking that `scores` gives to the hits in `row_selection`, a mask or an index array."""
        row_indices = np.arange(len(scores))[row_selection]
        if self._collection.has_document_level_qrels:
            # `ranking.group_by_query` keeps a document's last score, which in ascending order is its best passage's.
            row_indices = row_indices[np.argsort(scores[row_indices], kind="stable")]
        run = ranking.group_by_query(
            self._hit_query_ids[row_indices], self._hit_document_ids[row_indices], scores[row_indices].tolist()
        )
        return self.evaluate_run(run)

    def evaluate_run(self, run: Run) -> PerQueryMetrics:
        return ranking.compute_per_query_metrics(self.qrels, run) if self.qrels else {}

    def evaluate_perfect_retrieval(self) -> PerQueryMetrics:
        """Evaluate an ideal ranking of the judged documents that are in the corpus."""
        qrels = self._collection.qrels
        qrels = qrels.filter((qrels["document"].to_numpy() >= 0) & (qrels["score"].to_numpy() > 0))
        query_ids = self._collection.queries["id"].take(qrels["query"]).to_pylist()
        grades = qrels["score"].to_numpy().astype(float).tolist()
        return self.evaluate_run(ranking.group_by_query(query_ids, qrels["document_id"].to_pylist(), grades))

    def rank_hits(self, scores: np.ndarray) -> pa.Table:
        """Rank the hits with `select_top_k`. If the qrels judge documents, keep only their best passages."""
        id_ranks = self.candidates.id_ranks
        scored_hits = self.candidates.hits.select(["query", "document"]).append_column("score", pa.array(scores))
        ranked_hits = select_top_k(scored_hits, id_ranks)
        if not self._collection.has_document_level_qrels:
            return ranked_hits
        keys = encode_pair_keys(self.map_to_judged_documents(ranked_hits))
        _, best_passage_indices = np.unique(keys, return_index=True)
        return select_top_k(ranked_hits.take(best_passage_indices), id_ranks)

    def write_run(self, url: str, system: str, ranked_hits: pa.Table) -> None:
        query_ids = self._collection.queries["id"].take(ranked_hits["query"])
        document_ids = pa.array(self.get_document_ids(ranked_hits["document"]), query_ids.type)
        trec.write_run(url, query_ids, document_ids, ranked_hits["rank"], ranked_hits["score"], system)

    def count_judged_at_10(self, ranked_hits: pa.Table) -> tuple[int, int]:
        """Return how many of the top 10 hits are judged, and how many there are."""
        top_hits = self.map_to_judged_documents(ranked_hits.filter(ranked_hits["rank"].to_numpy() <= 10))
        return int((~np.isnan(look_up_pair_values(self._collection.qrels, "score", top_hits))).sum()), len(top_hits)

    def find_top_documents(self, ranked_hits: pa.Table) -> np.ndarray:
        """Return the first hit of each evaluated query, or -1."""
        first_indices = pc.index_in(self.query_indices, ranked_hits["query"].combine_chunks())
        return ranked_hits["document"].take(first_indices).fill_null(-1).to_numpy()

    def map_to_judged_documents(self, hits: pa.Table) -> pa.Table:
        """If the qrels judge documents, replace each passage by the index that stands for its document in them."""
        first_passages = self._collection.first_passage_indices
        if first_passages is None or not self._collection.has_document_level_qrels:
            return hits
        return hits.set_column(1, "document", pa.array(first_passages[hits["document"].to_numpy()]))

    def get_document_ids(self, document_indices: pa.ChunkedArray) -> np.ndarray:
        """Return the ids that the qrels use for these rows of the corpus."""
        ids = self._collection.document_ids.take(document_indices).to_pylist()
        if self._collection.has_document_level_qrels:
            ids = [get_document_id(passage_id) for passage_id in ids]
        return np.array(ids, object)

    def _get_query_ids(self, query_indices: pa.ChunkedArray) -> np.ndarray:
        distinct_indices, inverse_indices = np.unique(query_indices.to_numpy(), return_inverse=True)
        return np.array(self._collection.queries["id"].take(distinct_indices).to_pylist(), object)[inverse_indices]


def sum_metrics(per_query_metrics: PerQueryMetrics) -> MetricSums:
    return {name: float(values.sum()) for name, values in per_query_metrics.items()}


def average_sums(sums: Mapping[str, float], query_count: int) -> Metrics:
    return {name: round(total / query_count, METRIC_DECIMALS) for name, total in sums.items()}


def compute_confidence_interval(values: np.ndarray) -> list[float] | None:
    """Return the confidence interval of the mean of `values`, or None for a single value."""
    return comparison.compute_paired_difference(values, np.zeros_like(values))["interval"]


def compare_systems(values_by_system: Mapping[str, np.ndarray], systems: Systems) -> list[SystemComparison]:
    """Compare the per-query values of every pair of systems, beginning with the pairs that have the first stage."""
    # The blend and the challenger sort first and the baseline last, so that they are the subjects of their comparisons.
    names = sorted(
        values_by_system.keys() - {FIRST_STAGE},
        key=lambda name: (name != BLENDED, name != systems.challenger, name == systems.baseline, name),
    )
    system_pairs = [(name, FIRST_STAGE) for name in names]
    system_pairs.extend(itertools.combinations(names, 2))
    return [comparison.compare_values(values_by_system, system, other) for system, other in system_pairs]
