"""Evaluate the calibration and the threshold that were saved with a model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rerank_ray.collections.collection import look_up_pair_values
from rerank_ray.evaluate.evaluator import METRIC_DECIMALS, RankingEvaluator
from rerank_ray.evaluate.summary_types import MetricsBySystem
from rerank_ray.metrics.calibration import compute_calibration_error, find_abstentions, find_answers, sum_errors_by_bin
from rerank_ray.model.calibration import Calibration, compute_sigmoid


class ProbabilityTotals(NamedTuple):
    row_count: int
    errors_by_bin: dict[int, float]
    sigmoid_errors_by_bin: dict[int, float]
    answers: np.ndarray
    abstentions: np.ndarray


def sum_probabilities(
    evaluator: RankingEvaluator, scores_by_system: Mapping[str, np.ndarray], calibrations: Mapping[str, Calibration]
) -> dict[str, ProbabilityTotals]:
    """Return the totals of each system in `calibrations` on all candidates. An unjudged one counts as a negative."""
    hits = evaluator.candidates.hits
    collection = evaluator.candidates.collection
    if len(hits) == 0:
        return {}
    # `hit_grades` omits the labelled pairs of queries that cannot be ranked.
    grades = evaluator.hit_grades if collection.pairs is None else look_up_pair_values(collection.qrels, "score", hits)
    is_positive = grades > 0
    query_indices = hits["query"].to_numpy()
    totals = {}
    for system, calibration in calibrations.items():
        logits = scores_by_system[system]
        probabilities = calibration.compute_probabilities(logits)
        is_accepted = probabilities >= calibration.threshold
        totals[system] = ProbabilityTotals(
            row_count=len(hits),
            errors_by_bin=sum_errors_by_bin(probabilities, is_positive),
            sigmoid_errors_by_bin=sum_errors_by_bin(compute_sigmoid(logits), is_positive),
            answers=find_answers(query_indices, is_accepted, is_positive),
            abstentions=find_abstentions(query_indices, is_accepted, is_positive),
        )
    return totals


def summarize_probabilities(
    totals_by_system: Mapping[str, ProbabilityTotals], calibrations: Mapping[str, Calibration]
) -> MetricsBySystem:
    results = {}
    for system, totals in totals_by_system.items():
        metrics = {
            "calibration_error": compute_calibration_error(totals.errors_by_bin, totals.row_count),
            "sigmoid_calibration_error": compute_calibration_error(totals.sigmoid_errors_by_bin, totals.row_count),
            "threshold": calibrations[system].threshold,
        }
        for name, outcomes in (("answer_rate", totals.answers), ("abstention_rate", totals.abstentions)):
            if len(outcomes):
                metrics[name] = float(outcomes.mean())
        results[system] = {name: round(value, METRIC_DECIMALS) for name, value in metrics.items()}
    return results


def subtract_thresholds(
    scores_by_system: Mapping[str, np.ndarray], calibrations: Mapping[str, Calibration]
) -> dict[str, np.ndarray]:
    """Shift each calibrated system's logits so that its threshold is at 0, where accuracy and F1 are measured."""
    return {
        system: scores.astype(np.float64) - (calibrations[system].threshold_logit if system in calibrations else 0)
        for system, scores in scores_by_system.items()
    }
