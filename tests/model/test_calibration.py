"""Fitting, storing and evaluating a calibration."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import f1_score, precision_recall_curve

from rerank_ray import Reranker, UserError
from rerank_ray.metrics.calibration import compute_calibration_error, find_abstentions, find_answers, sum_errors_by_bin
from rerank_ray.model.calibration import Calibration, fit_calibration
from rerank_ray.model.scoring_config import ScoringConfig, load_scoring_config, parse_scoring_config

CALIBRATION_VALUES = {"logit_scale": 2.0, "logit_bias": -1.0, "threshold": 0.3}


def generate_logits(seed, scale=1, shift=0, row_count=20_000):
    """Return logits that are `scale` times the true log-odds plus `shift`, the labels and the true probabilities."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-2, 2, row_count)
    return (scale * log_odds + shift).astype(np.float32), rng.random(row_count) < expit(log_odds), expit(log_odds)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (3, -8), (0.01, 100)])
def test_fit_recovers_the_true_probabilities_on_other_data(scale, shift):
    calibration = fit_calibration(*generate_logits(0, scale, shift)[:2])
    logits, is_relevant, expected = generate_logits(1, scale, shift)
    probabilities = calibration.compute_probabilities(logits)
    np.testing.assert_allclose(probabilities, expected, atol=0.025)
    assert compute_calibration_error(sum_errors_by_bin(probabilities, is_relevant), len(is_relevant)) < 0.015


@pytest.mark.parametrize("seed", range(5))
def test_threshold_has_the_highest_f1_also_with_tied_logits(seed):
    logits, is_relevant, _ = generate_logits(seed, shift=-6, row_count=200)
    logits = logits.round(seed % 2)
    calibration = fit_calibration(logits, is_relevant)
    is_accepted = calibration.compute_probabilities(logits) >= calibration.threshold
    precision, recall, _ = precision_recall_curve(is_relevant, logits)
    expected = (2 * precision * recall / (precision + recall + 1e-12)).max()
    assert f1_score(is_relevant, is_accepted) == pytest.approx(expected)
    assert (is_accepted == (logits > calibration.threshold_logit)).all()


def test_separable_classes_give_platt_targets_and_a_threshold_between_them():
    logits = np.repeat([3.0, 5.0], 18)
    calibration = fit_calibration(logits, logits > 4)
    assert calibration.compute_probabilities(np.array([3, 5])) == pytest.approx([0.05, 0.95], abs=1e-3)
    assert calibration.threshold_logit == pytest.approx(4)


@pytest.mark.parametrize(
    ("logits", "is_relevant"),
    [(np.arange(99), np.arange(99) >= 90), (np.arange(99), np.arange(99) < 50), (np.ones(99), np.arange(99) < 50)],
    ids=["nine positives", "inverted", "constant"],
)
def test_unusable_data_gives_no_calibration(logits, is_relevant):
    assert fit_calibration(logits, is_relevant) is None


def test_calibration_error_weights_bins_by_their_size():
    probabilities = np.array([0.25, 0.25, 0.25, 1.0])
    errors_by_bin = sum_errors_by_bin(probabilities, np.array([1, 1, 0, 0]))
    assert compute_calibration_error(errors_by_bin, 4) == pytest.approx((3 * 5 / 12 + 1) / 4)


def test_answer_and_abstention_rates_count_queries():
    query_indices = np.array([0, 0, 1, 1, 2, 2, 5])
    is_positive = np.array([1, 0, 1, 0, 1, 0, 0], bool)
    is_accepted = np.array([1, 0, 0, 1, 0, 0, 0], bool)
    assert find_answers(query_indices, is_accepted, is_positive).tolist() == [True, True, False]
    assert find_abstentions(query_indices, is_accepted, is_positive).tolist() == [True, False, True, True]
    assert len(find_answers(query_indices, is_accepted, np.zeros(7, bool))) == 0
    assert len(find_abstentions(query_indices, is_accepted, np.ones(7, bool))) == 0


@pytest.mark.parametrize("weight", [None, 0.0, 0.5])
@pytest.mark.parametrize("calibration", [None, Calibration(**CALIBRATION_VALUES)])
def test_scoring_config_round_trip(tmp_path, weight, calibration):
    ScoringConfig(weight, calibration).save(tmp_path)
    assert load_scoring_config(str(tmp_path)) == ScoringConfig(weight, calibration)


@pytest.mark.parametrize(("key", "value"), [("threshold", 1), ("logit_scale", -1), ("logit_bias", None)])
def test_invalid_calibration_raises_user_error(key, value):
    with pytest.raises(UserError, match=f"model/rerank_ray.json: {key} must be a number"):
        parse_scoring_config(CALIBRATION_VALUES | {key: value}, "model")


def test_calibration_changes_probabilities_but_not_logits(make_tiny_model, tmp_path):
    directory = shutil.copytree(make_tiny_model(), tmp_path / "model")
    (directory / "rerank_ray.json").write_text(json.dumps(CALIBRATION_VALUES))
    pairs = [("a query", "a passage"), ("a query", "another")]
    plain_model, calibrated_model = (Reranker(name, precision="fp32") for name in (make_tiny_model(), directory))
    logits = plain_model.predict(pairs)
    assert calibrated_model.predict(pairs).tolist() == logits.tolist()
    assert calibrated_model.predict_probabilities(pairs) == pytest.approx(expit(2 * logits - 1), abs=1e-6)
    assert plain_model.predict_probabilities(pairs) == pytest.approx(expit(logits), abs=1e-6)
    assert (calibrated_model.threshold, plain_model.threshold) == (0.3, None)
