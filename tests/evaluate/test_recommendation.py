"""The recommendation, from synthetic per-query values."""

import numpy as np
import pytest
from scipy import stats

from rerank_ray.evaluate.decision import SetEvidence
from rerank_ray.evaluate.recommendation import recommend
from rerank_ray.metrics.comparison import estimate_required_query_count

BLEND = {"model": "trained", "first_stage_weight": 0.3}


def make_evidence(means, query_count=100, noise=0.1, **fields):
    """Return a set with exactly these `means`. Systems with equal means have equal values."""
    values_by_system = {}
    for system, mean in means.items():
        deviations = np.random.default_rng(round(mean * 1e4)).normal(0, noise, query_count)
        values_by_system[system] = mean + deviations - deviations.mean()
    return SetEvidence("ndcg_at_10", values_by_system, **fields)


def recommend_for(*sets, **arguments):
    model_names = [name for name in sets[0].values_by_system if name not in ("first_stage", "blended")]
    defaults = {"challenger": "trained", "baseline": "base" if "base" in model_names else "first_stage"}
    return recommend(dict(zip("abc", sets, strict=False)), model_names, **defaults | arguments)


GAIN = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.7})
LOSS = make_evidence({"first_stage": 0.5, "base": 0.7, "trained": 0.6})
TIE = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.601}, noise=0.01)
INCONCLUSIVE = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.615})
CEILING = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.605}, candidate_ceiling=0.61)
LOSS_AT_CEILING = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.55}, candidate_ceiling=0.61)


@pytest.mark.parametrize(
    ("sets", "expected_action", "expected_system"),
    [
        ([GAIN], "ship", "trained"),
        ([LOSS], "keep", "base"),
        ([TIE], "keep", "base"),
        ([INCONCLUSIVE], "get_more_queries", None),
        ([CEILING], "improve_retrieval", None),
        ([LOSS_AT_CEILING], "improve_retrieval", None),
        ([GAIN, TIE, CEILING], "ship", "trained"),
        ([GAIN, LOSS], "keep", "base"),
        ([GAIN, LOSS_AT_CEILING], "improve_retrieval", None),
        ([GAIN, INCONCLUSIVE], "get_more_queries", None),
        ([GAIN, SetEvidence("ndcg_at_10", {})], "ship", "trained"),
    ],
)
def test_action_follows_the_outcomes_of_the_sets(sets, expected_action, expected_system):
    recommendation = recommend_for(*sets)
    assert (recommendation["action"], recommendation.get("system")) == (expected_action, expected_system)


@pytest.mark.parametrize(
    ("means", "arguments", "expected_headline"),
    [
        # There is no starting reranker.
        ({"first_stage": 0.5, "trained": 0.6}, {}, "Ship trained."),
        ({"first_stage": 0.6, "trained": 0.5}, {}, "Keep the first stage alone."),
        # Training helped, but both rerankers lose to the first stage.
        ({"first_stage": 0.7, "base": 0.5, "trained": 0.6}, {}, "Keep the first stage alone."),
        # Both beat the baseline, but training did harm.
        ({"first_stage": 0.5, "base": 0.7, "trained": 0.6}, {"baseline": "first_stage"}, "Keep the starting model."),
        # There is no training.
        ({"first_stage": 0.5, "small": 0.6, "large": 0.7}, {"challenger": None}, "Ship large."),
        ({"first_stage": 0.5, "old": 0.7, "new": 0.6}, {"challenger": "new", "baseline": "old"}, "Keep old."),
        ({"first_stage": 0.5, "only": 0.6}, {"challenger": None, "baseline": "only"}, "Ship only."),
        ({"first_stage": 0.5}, {"challenger": None}, "Add a reranker to evaluate.models."),
    ],
)
def test_headline_names_the_system_to_use(means, arguments, expected_headline):
    assert recommend_for(make_evidence(means), **arguments)["headline"] == expected_headline


@pytest.mark.parametrize(
    ("other_means", "query_count", "expected_headline"),
    [
        ({"first_stage": 0.5}, 100, "Keep the starting model."),
        ({"first_stage": 0.5}, 5, "Keep the starting model."),
        ({"first_stage": 0.7}, 100, "Keep the first stage alone."),
        ({"first_stage": 0.7, "blended": 0.705}, 100, "Keep the first stage alone."),
        (
            {"first_stage": 0.5, "blended": 0.7},
            100,
            "Keep the starting model, blended with the first stage at weight 0.3.",
        ),
    ],
)
def test_unchanged_model_is_not_shipped(other_means, query_count, expected_headline):
    evidence = make_evidence({"base": 0.6, "trained": 0.6, **other_means}, query_count)
    recommendation = recommend_for(evidence, equals_base=True, blend=BLEND if "blended" in other_means else None)
    assert (recommendation["action"], recommendation["headline"]) == ("keep", expected_headline)
    assert "trained gives the same scores as the starting model." in recommendation["reasons"]


@pytest.mark.parametrize(
    ("weight", "blended_mean", "expected_system"),
    [(0.3, 0.71, "blended"), (0.3, 0.69, "blended"), (0, 0.71, "trained"), (0.3, 0.55, "trained")],
)
def test_validation_weight_selects_the_blend_unless_it_clearly_loses(weight, blended_mean, expected_system):
    evidence = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.7, "blended": blended_mean})
    recommendation = recommend_for(evidence, blend=BLEND | {"first_stage_weight": weight})
    assert (recommendation["action"], recommendation["system"]) == ("ship", expected_system)


def test_ceiling_that_retrieval_cannot_raise_is_not_attributed_to_retrieval():
    means = {"first_stage": 0.5, "base": 0.6, "trained": 0.599}
    evidence = make_evidence(means, candidate_ceiling=0.6, corpus_ceiling=0.6)
    assert recommend_for(evidence)["action"] == "keep"


@pytest.mark.parametrize("query_count", [1, 3])
def test_a_few_queries_with_equal_gains_do_not_ship(query_count):
    evidence = make_evidence({"first_stage": 0.5, "trained": 1.0}, query_count, noise=0)
    assert recommend_for(evidence)["additional_queries"] == {"a": 30}


def test_incomplete_baseline_run_prevents_shipping():
    evidence = make_evidence({"first_stage": 0.5, "base": 0.6, "trained": 0.7}, missing_baseline_query_count=2)
    assert recommend_for(GAIN, evidence)["action"] == "complete_baseline"


def test_headline_is_qualified_if_training_queries_were_removed():
    recommendation = recommend_for(GAIN, overlap_notes=["a: 3 queries"])
    assert recommendation["headline"].endswith("only the queries that the model was not trained on.")
    assert recommendation["reasons"][0] == "a: 3 queries"


def test_additional_query_count_is_the_required_count_less_the_current_count():
    values = INCONCLUSIVE.values_by_system
    expected = estimate_required_query_count(values["trained"] - values["base"], 0.01) - 100
    assert expected <= recommend_for(INCONCLUSIVE)["additional_queries"]["a"] <= 1.1 * expected


@pytest.mark.parametrize(("mean", "standard_deviation"), [(0.1, 0.2), (-0.03, 0.2)])
def test_required_query_count_has_the_stated_power(mean, standard_deviation):
    rng = np.random.default_rng(0)
    differences = mean + standard_deviation * stats.zscore(rng.normal(size=20), ddof=1)
    query_count = estimate_required_query_count(differences, 0.01)
    p_values = stats.ttest_1samp(rng.normal(mean, standard_deviation, (3000, query_count)), 0, axis=1).pvalue
    assert (p_values < 0.05).mean() == pytest.approx(0.8, abs=0.03)
