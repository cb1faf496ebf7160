"""Select the system to judge, and decide what each set's per-query values show about it."""

import dataclasses
import enum
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rerank_ray.evaluate.settings import BASE, BLENDED, FIRST_STAGE
from rerank_ray.metrics.comparison import SystemComparison, compare_values, estimate_required_query_count

MIN_GAIN = 0.01  # in the main metric; a smaller difference is not worth more queries
MIN_QUERY_COUNT = 10  # with fewer, a few equal differences give an interval of almost no width
MIN_ADVISED_QUERY_COUNT = 30  # with fewer, the variance is too uncertain to rule out a gain
# The ceiling is reached if reranking can recover less than this fraction of what perfect retrieval would.
CEILING_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class SetEvidence:
    """One set's main metric on the queries that can be used: those that the model was not trained on."""

    metric: str
    values_by_system: Mapping[str, np.ndarray]  # one value per query; no systems if no query can be used
    candidate_ceiling: float = 1.0  # the mean for an ideal ranking of the candidates
    corpus_ceiling: float = 1.0  # the mean for an ideal ranking of the corpus
    missing_baseline_query_count: int = 0

    def get_mean(self, system: str) -> float:
        return float(self.values_by_system[system].mean())

    def compare(self, system: str, other_system: str) -> SystemComparison:
        return compare_values(self.values_by_system, system, other_system)


class Outcome(enum.IntEnum):
    """What one set shows. Among several sets, the lowest value determines the recommendation."""

    INCOMPLETE_BASELINE = enum.auto()
    LOSS = enum.auto()
    LOSS_AT_CEILING = enum.auto()
    INCONCLUSIVE = enum.auto()
    GAIN = enum.auto()
    CEILING = enum.auto()
    NO_GAIN = enum.auto()


@dataclasses.dataclass(frozen=True)
class SetDecision:
    outcome: Outcome
    incumbent: str  # the best system to keep instead
    comparisons: list[SystemComparison]
    additional_query_count: int = 0  # if `outcome` is INCONCLUSIVE


def select_best_model(model_names: Sequence[str], sets: Collection[SetEvidence]) -> str:
    """Return the model with the highest unweighted mean over `sets`."""
    return max(model_names, key=lambda name: sum(evidence.get_mean(name) for evidence in sets))


def should_blend(model_name: str, first_stage_weight: float, sets: Collection[SetEvidence]) -> bool:
    """Return whether to judge the blend instead of the model.

    The weight, fitted on validation data, makes the choice: taking the higher test score would overstate the gain.
    Only a clear loss overrules it, as when a set has another first stage than the validation data had.
    """
    return first_stage_weight > 0 and all(
        BLENDED in evidence.values_by_system and evidence.compare(BLENDED, model_name)["verdict"] != "worse"
        for evidence in sets
    )


def is_at_ceiling(evidence: SetEvidence, system: str) -> bool:
    """Return whether nearly all that `system` loses is due to positives that are not among the candidates."""
    mean = evidence.get_mean(system)
    retrieval_loss = evidence.corpus_ceiling - evidence.candidate_ceiling
    reranking_loss = evidence.candidate_ceiling - mean
    return retrieval_loss >= MIN_GAIN and reranking_loss < CEILING_FRACTION * (retrieval_loss + reranking_loss)


def decide_set(
    evidence: SetEvidence, system: str, model_name: str, baseline: str, equals_baseline: bool
) -> SetDecision:
    """Judge `system`, which is `model_name` or its blend. `equals_baseline` is whether that model is the baseline's.

    A gain is a clear win over both the baseline and the first stage, without a clear loss to the starting model.
    """
    values = evidence.values_by_system
    rivals = [name for name in dict.fromkeys((FIRST_STAGE, baseline, BASE)) if name in values and name != model_name]
    incumbent = max(rivals, key=evidence.get_mean)
    comparisons = [evidence.compare(system, rival) for rival in reversed(rivals)]
    unbeaten = [
        comparison
        for comparison in comparisons
        if comparison["against"] in (baseline, FIRST_STAGE) and comparison["verdict"] != "better"
    ]
    query_count = len(values[system])
    has_enough_queries = query_count >= MIN_QUERY_COUNT
    has_loss = has_enough_queries and any(comparison["verdict"] == "worse" for comparison in comparisons)

    if evidence.missing_baseline_query_count:
        return SetDecision(Outcome.INCOMPLETE_BASELINE, baseline, comparisons)
    if has_enough_queries and not unbeaten and not has_loss:
        return SetDecision(Outcome.GAIN, incumbent, comparisons)
    if has_enough_queries and is_at_ceiling(evidence, incumbent):
        return SetDecision(Outcome.LOSS_AT_CEILING if has_loss else Outcome.CEILING, incumbent, comparisons)
    if has_loss:
        return SetDecision(Outcome.LOSS, incumbent, comparisons)
    if equals_baseline:
        baseline_comparison = evidence.compare(baseline, incumbent)
        if has_enough_queries and baseline_comparison["verdict"] == "worse":
            return SetDecision(Outcome.NO_GAIN, incumbent, [baseline_comparison, *comparisons])
        return SetDecision(Outcome.NO_GAIN, baseline, comparisons)

    required_counts = [MIN_ADVISED_QUERY_COUNT]
    for comparison in unbeaten:
        required_count = estimate_required_query_count(values[system] - values[comparison["against"]], MIN_GAIN)
        if query_count >= MIN_ADVISED_QUERY_COUNT and (
            required_count <= query_count or _compute_max_gain(evidence, comparison) < MIN_GAIN
        ):
            return SetDecision(Outcome.NO_GAIN, incumbent, comparisons)
        required_counts.append(required_count)
    return SetDecision(Outcome.INCONCLUSIVE, incumbent, comparisons, _round_up(max(required_counts) - query_count))


def _compute_max_gain(evidence: SetEvidence, comparison: SystemComparison) -> float:
    """Return the largest gain that both the confidence interval and the candidates allow."""
    upper_bound = comparison["interval"][1] if comparison["interval"] else math.inf
    return min(upper_bound, evidence.candidate_ceiling - evidence.get_mean(comparison["against"]))


def _round_up(count: int) -> int:
    """Round up to two significant digits, and to a multiple of 10."""
    step = 10 ** max(len(str(count)) - 2, 1)
    return math.ceil(count / step) * step
