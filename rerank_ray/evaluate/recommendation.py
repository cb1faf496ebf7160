"""Combine the sets' decisions into one recommendation, with its reasons as text."""

from collections.abc import Mapping, Sequence

from rerank_ray.evaluate import decision
from rerank_ray.evaluate.decision import Outcome, SetDecision, SetEvidence
from rerank_ray.evaluate.settings import BASE, BLENDED, FIRST_STAGE
from rerank_ray.evaluate.summary_types import Blend, Recommendation
from rerank_ray.metrics.formatting import format_comparison, format_metric_name

_SYSTEM_DESCRIPTIONS = {FIRST_STAGE: "the first stage alone", BASE: "the starting model"}


def recommend(
    evidence_by_set: Mapping[str, SetEvidence],
    model_names: Sequence[str],
    *,
    challenger: str | None,
    baseline: str,
    blend: Blend | None = None,
    equals_base: bool = False,
    overlap_notes: Sequence[str] = (),
) -> Recommendation:
    """Return the recommendation for the systems in `model_names`.

    `equals_base` is whether the challenger gives the starting model's scores. `overlap_notes` has a sentence for each
    set from whose evidence training queries were removed.
    """
    sets = {name: evidence for name, evidence in evidence_by_set.items() if evidence.values_by_system}
    if not sets:
        requirement = "that the model was not trained on" if overlap_notes else "with a positive and a negative"
        headline = f"Evaluate on queries {requirement}."
        return Recommendation(action="get_other_queries", headline=headline, reasons=list(overlap_notes))
    if not model_names:
        return _recommend_without_model(sets)

    notes = []
    model_name = challenger
    if model_name is None:
        contenders = [name for name in model_names if name != baseline] or [baseline]
        model_name = decision.select_best_model(contenders, sets.values())
        if len(contenders) > 1:
            notes.append(f"{model_name} is the best of {len(contenders)} models here, which can overstate its gain.")
    if equals_base:
        notes.append(f"{model_name} gives the same scores as the starting model.")

    system = model_name
    blend_clause = ""
    if blend and blend["model"] == model_name:
        if decision.should_blend(model_name, blend["first_stage_weight"], sets.values()):
            system = BLENDED
            blend_clause = f", blended with the first stage at weight {blend['first_stage_weight']:.2g}"
        elif blend["first_stage_weight"] > 0:
            notes.append("The blend is not judged: on some set it is clearly worse, or the first stage has no scores.")

    equals_baseline = equals_base and baseline == BASE
    decisions = {
        name: decision.decide_set(evidence, system, model_name, baseline, equals_baseline)
        for name, evidence in sets.items()
    }
    reasons = [reason for name in sets for reason in _list_reasons(name, sets[name], decisions[name])]
    recommendation = _combine_decisions(decisions, system, model_name, blend_clause, equals_baseline)
    if recommendation.get("system") == BLENDED:
        notes.append("The blend was selected on validation data. Pass first_stage_scores to Reranker.rank to use it.")
    if overlap_notes:
        recommendation["headline"] += " This counts only the queries that the model was not trained on."
    recommendation["reasons"] = [*overlap_notes, *reasons, *notes]
    return recommendation


def _combine_decisions(
    decisions: Mapping[str, SetDecision], system: str, model_name: str, blend_clause: str, equals_baseline: bool
) -> Recommendation:
    outcome = min(set_decision.outcome for set_decision in decisions.values())
    deciding_sets = {name: set_decision for name, set_decision in decisions.items() if set_decision.outcome == outcome}
    incumbent = next(iter(deciding_sets.values())).incumbent
    incumbent_description = _SYSTEM_DESCRIPTIONS.get(incumbent, incumbent)
    match outcome:
        case Outcome.INCOMPLETE_BASELINE:
            headline = "Add the missing queries to the baseline's run."
            return Recommendation(action="complete_baseline", headline=headline, reasons=[])
        case Outcome.GAIN if equals_baseline:
            headline = f"Keep {_SYSTEM_DESCRIPTIONS[BASE]}{blend_clause}."
            return Recommendation(action="keep", system=system, headline=headline, reasons=[])
        case Outcome.GAIN:
            headline = f"Ship {model_name}{blend_clause}."
            return Recommendation(action="ship", system=system, headline=headline, reasons=[])
        case Outcome.CEILING | Outcome.LOSS_AT_CEILING:
            headline = f"Improve retrieval: {incumbent_description} is near the best that the candidates allow."
            return Recommendation(action="improve_retrieval", headline=headline, reasons=[])
        case Outcome.INCONCLUSIVE:
            counts = {name: set_decision.additional_query_count for name, set_decision in deciding_sets.items()}
            requests = " and ".join(f"{count:,} more queries for {name}" for name, count in counts.items())
            headline = f"Get about {requests}: there are too few to judge {system}."
            return Recommendation(action="get_more_queries", additional_queries=counts, headline=headline, reasons=[])
        case Outcome.LOSS | Outcome.NO_GAIN:
            headline = f"Keep {incumbent_description}."
            return Recommendation(action="keep", system=incumbent, headline=headline, reasons=[])


def _recommend_without_model(sets: Mapping[str, SetEvidence]) -> Recommendation:
    reasons = [f"{name}: {_format_ceiling(evidence, FIRST_STAGE)}" for name, evidence in sets.items()]
    if all(decision.is_at_ceiling(evidence, FIRST_STAGE) for evidence in sets.values()):
        headline = "Improve retrieval: the first stage is near the best that the candidates allow."
        return Recommendation(action="improve_retrieval", headline=headline, reasons=reasons)
    return Recommendation(action="add_model", headline="Add a reranker to evaluate.models.", reasons=reasons)


def _list_reasons(set_name: str, evidence: SetEvidence, set_decision: SetDecision) -> list[str]:
    reasons = [format_comparison(comparison, evidence.metric) for comparison in set_decision.comparisons]
    if set_decision.outcome == Outcome.INCOMPLETE_BASELINE:
        reasons = [f"the baseline's run lacks {evidence.missing_baseline_query_count:,} of the queries."]
    elif set_decision.outcome in (Outcome.CEILING, Outcome.LOSS_AT_CEILING):
        reasons.insert(0, _format_ceiling(evidence, set_decision.incumbent))
    return [f"{set_name}: {reason}" for reason in reasons]


def _format_ceiling(evidence: SetEvidence, system: str) -> str:
    return (
        f"{system} has {format_metric_name(evidence.metric)} {evidence.get_mean(system):.4f}; "
        f"the candidates allow {evidence.candidate_ceiling:.4f}, and perfect retrieval {evidence.corpus_ceiling:.4f}."
    )
