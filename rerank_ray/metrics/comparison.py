"""Paired comparison of two systems, and binary classification metrics."""

import math
from collections.abc import Mapping
from typing import Literal, TypedDict

import numpy as np
from scipy import special

CONFIDENCE_LEVEL = 0.95
STATISTICAL_POWER = 0.8

type Verdict = Literal["better", "worse", "no clear difference"]


class PairedDifference(TypedDict):
    """Manifests and `details.json` store these keys."""

    difference: float
    interval: list[float] | None  # None with one query
    verdict: Verdict
    wins: int
    losses: int


class SystemComparison(PairedDifference):
    """The metric of `system` minus that of `against`."""

    system: str
    against: str


def compute_paired_difference(values: np.ndarray, baseline_values: np.ndarray) -> PairedDifference:
    """Return the mean of the per-query `values - baseline_values`, with its Student's t confidence interval."""
    differences = values - baseline_values
    query_count = len(differences)
    mean_difference = float(differences.mean())
    interval = None
    verdict: Verdict = "no clear difference"
    if query_count > 1:
        critical_value = special.stdtrit(query_count - 1, (1 + CONFIDENCE_LEVEL) / 2)
        margin = critical_value * differences.std(ddof=1) / np.sqrt(query_count)
        lower_bound = float(mean_difference - margin)
        upper_bound = float(mean_difference + margin)
        interval = [lower_bound, upper_bound]
        if lower_bound > 0:
            verdict = "better"
        elif upper_bound < 0:
            verdict = "worse"
    return PairedDifference(
        difference=mean_difference,
        interval=interval,
        verdict=verdict,
        wins=int((differences > 0).sum()),
        losses=int((differences < 0).sum()),
    )


def compare_values(values_by_system: Mapping[str, np.ndarray], system: str, other_system: str) -> SystemComparison:
    """Return the paired difference of the per-query values of `system` and `other_system`."""
    statistics = compute_paired_difference(values_by_system[system], values_by_system[other_system])
    return {"system": system, "against": other_system, **statistics}


def estimate_required_query_count(differences: np.ndarray, min_difference: float) -> int:
    """Return the number of queries at which the interval excludes 0 with the probability `STATISTICAL_POWER`.

    This assumes the variance and the mean of the per-query `differences`, but a mean of at least `min_difference`.
    """
    standard_deviation = differences.std(ddof=1) if len(differences) > 1 else 0.0
    effect_size = max(abs(differences.mean()), min_difference)
    critical_value = special.ndtri((1 + CONFIDENCE_LEVEL) / 2)
    z_test_count = ((critical_value + special.ndtri(STATISTICAL_POWER)) * standard_deviation / effect_size) ** 2
    return math.ceil(z_test_count + critical_value**2 / 2)  # the second term corrects for the t distribution


def compute_classification_metrics(scores: np.ndarray, is_positive: np.ndarray, are_logits: bool) -> dict[str, float]:
    """Return AUC if both classes occur, and accuracy and F1 if `are_logits`: only logits imply a threshold, 0."""
    from sklearn import metrics

    values = {}
    if 0 < is_positive.sum() < len(is_positive):
        values["auc"] = metrics.roc_auc_score(is_positive, scores)
    if are_logits:
        values["accuracy"] = metrics.accuracy_score(is_positive, scores > 0)
        values["f1"] = metrics.f1_score(is_positive, scores > 0, zero_division=0)
    return {name: round(float(value), 5) for name, value in values.items()}
