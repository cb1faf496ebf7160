"""Break one set's metrics down by reranking depth, negative sampling strategy, source and query."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.collection import Collection, look_up_pair_values
from rerank_ray.evaluate.candidates import Candidates
from rerank_ray.evaluate.evaluator import MetricSums, RankingEvaluator, sum_metrics
from rerank_ray.evaluate.summary_types import LargestChanges, MetricsBySystem, QueryChange
from rerank_ray.metrics import comparison

MAX_CHANGED_QUERIES = 5  # in each direction
MAX_TEXT_CHARACTERS = 400


class LabelledPairs(NamedTuple):
    is_positive: np.ndarray
    sources: np.ndarray
    scores_by_system: dict[str, np.ndarray]


def sum_by_depth(
    evaluator: RankingEvaluator, scores: np.ndarray, metric: str, depths: Sequence[int], full_depth_values: np.ndarray
) -> dict[int, float]:
    """Sum `metric` as if only the first stage's top `depth` hits were reranked, and the rest stayed below them."""
    candidates = evaluator.candidates
    ranks = candidates.hits["rank"].to_numpy()
    query_indices = candidates.hits["query"].to_numpy()
    # Unlike raw scores, dense ranks are exact in float32 and above every negated first-stage rank.
    dense_score_ranks = np.unique(scores, return_inverse=True)[1].astype(float)
    # Hits past the metric's cutoff cannot count, unless many passages belong to one judged document.
    cutoff = len(ranks) if candidates.collection.has_document_level_qrels else int(metric.rpartition("_")[2])

    sums_by_depth = {}
    for depth in depths:
        values = full_depth_values
        if evaluator.qrels and depth < ranks.max(initial=0):
            depth_scores = np.where(ranks <= depth, dense_score_ranks, -ranks)
            row_indices = np.flatnonzero(ranks <= max(depth, cutoff))
            is_top = _compute_top_k_mask(query_indices[row_indices], depth_scores[row_indices], cutoff)
            values = evaluator.evaluate_scores(depth_scores, row_indices[is_top])[metric]
        sums_by_depth[depth] = float(values.sum())
    return sums_by_depth


def _compute_top_k_mask(query_indices: np.ndarray, scores: np.ndarray, k: int) -> np.ndarray:
    """Return whether each score is among its query's `k` highest, including ties."""
    order = np.lexsort((-scores, query_indices))
    sorted_query_indices = query_indices[order]
    query_starts = np.searchsorted(sorted_query_indices, query_indices)
    query_stops = np.searchsorted(sorted_query_indices, query_indices, "right")
    kth_indices = order[np.minimum(query_starts + k, query_stops) - 1]
    return scores >= scores[kth_indices]


def sum_by_strategy(
    evaluator: RankingEvaluator, scores_by_system: Mapping[str, np.ndarray], all_strategies: pa.Table
) -> tuple[dict[str, dict[str, MetricSums]], dict[str, int]]:
    """Rank the positives against the negatives of each sampling strategy separately, and count those negatives."""
    if len(all_strategies) == 0:
        return {}, {}
    candidates = evaluator.candidates
    hit_strategies = look_up_pair_values(candidates.collection.strategies, "strategy", candidates.hits)
    is_positive = evaluator.hit_grades > 0
    sums_by_strategy = {}
    negative_counts = {}
    for strategy in sorted(pc.unique(all_strategies["strategy"]).drop_null().to_pylist()):
        is_selected = is_positive | (hit_strategies == strategy)
        negative_counts[strategy] = int((is_selected & ~is_positive).sum())
        sums_by_strategy[strategy] = {
            system: sum_metrics(evaluator.evaluate_scores(scores, is_selected))
            for system, scores in scores_by_system.items()
        }
    return sums_by_strategy, negative_counts


def collect_labelled_pairs(candidates: Candidates, scores_by_system: Mapping[str, np.ndarray]) -> LabelledPairs:
    """Return the collection's labelled pairs that are among the hits."""
    pairs, hits = candidates.collection.pairs, candidates.hits
    if pairs is None:
        return LabelledPairs(np.empty(0, bool), np.empty(0, object), {})
    indexed_hits = hits.select(["query", "document"]).append_column("row", pa.array(np.arange(len(hits))))
    nullable_hit_indices = look_up_pair_values(indexed_hits, "row", pairs).astype(float)
    is_scored = ~np.isnan(nullable_hit_indices)
    hit_indices = nullable_hit_indices[is_scored].astype(int)
    pairs = pairs.filter(is_scored)
    return LabelledPairs(
        pairs["score"].to_numpy() > 0,
        pairs["source"].to_numpy(),
        {system: scores[hit_indices] for system, scores in scores_by_system.items()},
    )


def evaluate_classification(
    pairs: LabelledPairs, logit_systems: set[str]
) -> tuple[MetricsBySystem, dict[str, MetricsBySystem], dict[str, int]]:
    """Return the metrics of all `pairs`, then each source's metrics and pair count."""

    def evaluate_pairs(selection: np.ndarray | slice) -> MetricsBySystem:
        return {
            system: comparison.compute_classification_metrics(
                scores[selection], pairs.is_positive[selection], system in logit_systems
            )
            for system, scores in pairs.scores_by_system.items()
        }

    metrics_by_source = {}
    pair_counts = {}
    for source in sorted(set(pairs.sources)):
        is_from_source = pairs.sources == source
        metrics_by_source[source] = evaluate_pairs(is_from_source)
        pair_counts[source] = int(is_from_source.sum())
    return evaluate_pairs(slice(None)), metrics_by_source, pair_counts


def find_largest_metric_changes(
    collection: Collection,
    query_indices: np.ndarray,
    *,
    challenger_values: np.ndarray,
    baseline_values: np.ndarray,
    challenger_documents: np.ndarray,
    baseline_documents: np.ndarray | None,
) -> LargestChanges:
    """Return the queries whose metric rose and fell most from the baseline to the challenger.

    The documents are each query's first hit, or -1. `baseline_documents` is None if the baseline is a run file.
    """

    def read_passage(documents: np.ndarray | None, index: int) -> str | None:
        if documents is None or documents[index] < 0:
            return None
        return collection.documents.take(documents[[index]])[0].as_py()[:MAX_TEXT_CHARACTERS]

    def describe_change(index: int) -> QueryChange:
        return QueryChange(
            query=collection.queries["text"][query_indices[index]].as_py()[:MAX_TEXT_CHARACTERS],
            after=float(challenger_values[index]),
            before=float(baseline_values[index]),
            first_after=read_passage(challenger_documents, index),
            first_before=read_passage(baseline_documents, index),
        )

    def describe_largest(changes: np.ndarray) -> list[QueryChange]:
        largest_indices = np.argsort(-changes, kind="stable")[:MAX_CHANGED_QUERIES]
        return [describe_change(index) for index in largest_indices if changes[index] > 0]

    gains = challenger_values - baseline_values
    return LargestChanges(gained=describe_largest(gains), lost=describe_largest(-gains))
