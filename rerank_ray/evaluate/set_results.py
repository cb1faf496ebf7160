"""One set's metrics, details and evidence, from the totals of its shards."""

from collections.abc import Mapping

import numpy as np

from rerank_ray.evaluate import breakdowns
from rerank_ray.evaluate.decision import SetEvidence
from rerank_ray.evaluate.evaluator import METRIC_DECIMALS, average_sums, compare_systems, compute_confidence_interval
from rerank_ray.evaluate.probabilities import subtract_thresholds, summarize_probabilities
from rerank_ray.evaluate.settings import BLENDED
from rerank_ray.evaluate.shard_evaluation import SetEvaluation, SetTotals
from rerank_ray.evaluate.summary_types import MetricsBySystem, RankingDetails, TrainingOverlap
from rerank_ray.evaluate.systems import Systems

# A set with more training queries is not used for a verdict: the rest are probably the same data's validation split.
MAX_SEEN_FRACTION = 0.5


def summarize_set(
    evaluation: SetEvaluation, totals: SetTotals, systems: Systems
) -> tuple[MetricsBySystem, RankingDetails, SetEvidence]:
    candidates = evaluation.scored_set.candidates
    metric = evaluation.metric
    query_count = len(totals.query_indices)

    def average_by_system(sums_by_system: Mapping[str, Mapping[str, float]]) -> MetricsBySystem:
        return {system: average_sums(sums, query_count) for system, sums in sums_by_system.items()}

    results = average_by_system(totals.metric_sums)
    details = RankingDetails(
        metric=metric,
        first_stage=candidates.first_stage_description,
        queries=query_count,
        left_out=dict(candidates.excluded_counts),
        queries_without_candidates=totals.no_candidate_count,
        queries_not_in_baseline=totals.missing_baseline_count,
        queries_without_positives=totals.no_positive_count,
        candidates=sum(shard.row_count for shard in candidates.shards),
        depth=candidates.statistics.max_rank,
        best_possible=average_sums(totals.best_sums, query_count),
        judged_at_10={
            system: judged_count / max(totals.top_counts[system], 1)
            for system, judged_count in totals.judged_counts.items()
        },
        comparisons=[],
    )
    evidence = SetEvidence(metric, {})
    if query_count:
        values_by_system = totals.metric_values
        details["comparisons"] = compare_systems(values_by_system, systems)
        is_seen = evaluation.is_seen_query[totals.query_indices]
        evidence = _collect_evidence(metric, totals, is_seen)
        if systems.primary and is_seen.any():
            details["training_overlap"] = TrainingOverlap(
                model=systems.primary,
                queries=int(is_seen.sum()),
                comparisons=compare_systems(evidence.values_by_system, systems),
            )
        details["intervals"] = {
            system: compute_confidence_interval(values) for system, values in values_by_system.items()
        }
        details["by_depth"] = {
            system: {depth: {metric: round(total / query_count, METRIC_DECIMALS)} for depth, total in sums.items()}
            for system, sums in totals.depth_sums.items()
        }
        if systems.challenger:
            details["movers"] = breakdowns.find_largest_metric_changes(
                candidates.collection,
                totals.query_indices,
                challenger_values=values_by_system[systems.challenger],
                baseline_values=values_by_system[systems.baseline],
                challenger_documents=totals.top_documents[systems.challenger],
                baseline_documents=totals.top_documents.get(systems.baseline),
            )
    if len(candidates.collection.strategies) > 0:
        details["by_strategy"] = {
            strategy: average_by_system(sums_by_system)
            for strategy, sums_by_system in totals.strategy_sums.items()
            if totals.strategy_hit_counts[strategy]
        }
    details["probabilities"] = summarize_probabilities(totals.probabilities, evaluation.calibrations)
    if candidates.collection.pairs is not None:
        logit_systems = {system for system, model in systems.models.items() if model.kind != "embedding"}
        pairs = totals.labelled_pairs
        # Blended scores are not comparable across queries.
        pair_scores = {system: scores for system, scores in pairs.scores_by_system.items() if system != BLENDED}
        classification_metrics, details["by_source"], details["pairs_by_source"] = breakdowns.evaluate_classification(
            pairs._replace(scores_by_system=subtract_thresholds(pair_scores, evaluation.calibrations)), logit_systems
        )
        for system, metrics in classification_metrics.items():
            results[system] |= metrics
    return results, details, evidence


def _collect_evidence(metric: str, totals: SetTotals, is_seen: np.ndarray) -> SetEvidence:
    if is_seen.mean() > MAX_SEEN_FRACTION:
        return SetEvidence(metric, {})
    return SetEvidence(
        metric,
        {system: values[~is_seen] for system, values in totals.metric_values.items()},
        candidate_ceiling=float(totals.best_values[~is_seen].mean()),
        corpus_ceiling=float(totals.corpus_best_values[~is_seen].mean()),
        missing_baseline_query_count=totals.missing_baseline_count,
    )
