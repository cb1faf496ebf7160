"""Each loss against a reference implementation, mostly that of sentence-transformers on the same tiny model."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import losses as reference_losses
from torch.nn import functional

from rerank_ray.train import losses

LOSS_FUNCTIONS = [
    losses.bce_loss,
    losses.mse_loss,
    losses.margin_mse_loss,
    losses.ranknet_loss,
    losses.kl_loss,
    losses.infonce_loss,
    losses.lambda_loss,
]
QUERIES = ["red river", "green stone", "blue cloud"]
PASSAGE_LISTS = [
    ["a garden", "the engine", "winter music", "paper"],
    ["doctor", "market bridge"],
    ["forest", "window", "red"],
]
FIRST_PASSAGES = [passages[0] for passages in PASSAGE_LISTS]
SECOND_PASSAGES = [passages[1] for passages in PASSAGE_LISTS]
GRADE_LISTS = [torch.tensor([3.0, 1.0, 1.0, 0.0]), torch.tensor([0.0, 2.0]), torch.tensor([1.0, 0.0, 2.0])]

# Lists of (score, target), including ragged, tied and single-item ones.
ITEMS = st.tuples(st.floats(-80, 80, width=32), st.sampled_from([0.0, 1.0]))
ITEM_LISTS = st.lists(st.lists(ITEMS, min_size=1, max_size=4), min_size=1, max_size=4)


def pad_rows(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def make_mask(rows):
    return pad_rows([[True] * len(row) for row in rows])


def make_loss_inputs(item_lists):
    scores = pad_rows([[score for score, _ in items] for items in item_lists])
    targets = pad_rows([[target for _, target in items] for items in item_lists])
    return scores, targets, make_mask(item_lists)


def compute_mean(loss_sum):
    return float(loss_sum.total / loss_sum.term_count)


@torch.no_grad()
def compute_reference(loss_module, inputs, targets):
    return float(loss_module(inputs, targets))


@pytest.fixture(scope="module")
def model(make_tiny_model):
    return CrossEncoder(make_tiny_model(), activation_fn=torch.nn.Identity(), device="cpu").eval()


@pytest.fixture(scope="module")
def scores(model):
    score_lists = [
        model.predict([(query, passage) for passage in passages])
        for query, passages in zip(QUERIES, PASSAGE_LISTS, strict=True)
    ]
    return pad_rows(score_lists)


@pytest.fixture
def grades():
    return pad_rows(GRADE_LISTS)


@pytest.fixture
def mask():
    return make_mask(PASSAGE_LISTS)


def test_ranknet_matches_sentence_transformers(model, scores, grades, mask):
    expected = compute_reference(reference_losses.RankNetLoss(model), [QUERIES, PASSAGE_LISTS], GRADE_LISTS)
    actual_in_bits = compute_mean(losses.ranknet_loss(scores, grades, mask)) / math.log(2)
    assert actual_in_bits == pytest.approx(expected, abs=1e-4)


def test_lambda_loss_matches_sentence_transformers(model, scores, grades, mask):
    expected = compute_reference(reference_losses.LambdaLoss(model), [QUERIES, PASSAGE_LISTS], GRADE_LISTS)
    assert compute_mean(losses.lambda_loss(scores, grades, mask)) == pytest.approx(expected, abs=1e-4)


def test_kl_plus_target_entropy_matches_sentence_transformers_listnet(model, scores, grades, mask):
    expected = compute_reference(reference_losses.ListNetLoss(model), [QUERIES, PASSAGE_LISTS], GRADE_LISTS)
    entropy = np.mean([torch.distributions.Categorical(logits=logits).entropy() for logits in GRADE_LISTS])
    assert compute_mean(losses.kl_loss(scores, grades, mask)) + entropy == pytest.approx(expected, abs=1e-4)


def test_bce_matches_sentence_transformers(model, scores, grades, mask):
    labels = grades.clamp(max=1)
    reference_loss = reference_losses.BinaryCrossEntropyLoss(model, pos_weight=torch.tensor(0.5))
    expected = compute_reference(reference_loss, [QUERIES, FIRST_PASSAGES], labels[:, 0] * 0.9 + 0.05)
    actual = compute_mean(losses.bce_loss(scores[:, :1], labels[:, :1], mask[:, :1], smoothing=0.1, pos_weight=0.5))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_mse_matches_sentence_transformers(model, scores, grades, mask):
    expected = compute_reference(reference_losses.MSELoss(model), [QUERIES, FIRST_PASSAGES], grades[:, 0])
    actual = compute_mean(losses.mse_loss(scores[:, :1], grades[:, :1], mask[:, :1]))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_margin_mse_matches_sentence_transformers(model, scores, grades, mask):
    inputs = [QUERIES, FIRST_PASSAGES, SECOND_PASSAGES]
    expected = compute_reference(reference_losses.MarginMSELoss(model), inputs, grades[:, 0] - grades[:, 1])
    actual = compute_mean(losses.margin_mse_loss(scores[:, :2], grades[:, :2], mask[:, :2]))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_infonce_with_one_positive_matches_cross_entropy(scores, mask):
    positive_indices = torch.zeros(len(QUERIES), dtype=torch.long)
    labels = torch.eye(4)[positive_indices]
    expected = float(functional.cross_entropy(scores.masked_fill(~mask, -torch.inf), positive_indices))
    assert compute_mean(losses.infonce_loss(scores, labels, mask)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("loss_function", LOSS_FUNCTIONS)
@given(item_lists=ITEM_LISTS)
def test_gradients_are_finite_and_zero_on_padding(loss_function, item_lists):
    scores, targets, mask = make_loss_inputs(item_lists)
    loss_function(scores.requires_grad_(), targets, mask).total.backward()
    assert scores.grad.isfinite().all()
    assert not scores.grad[~mask].any()


@pytest.mark.parametrize("loss_function", LOSS_FUNCTIONS)
@given(item_lists=ITEM_LISTS)
def test_loss_of_a_padded_batch_is_the_sum_over_its_lists(loss_function, item_lists):
    total, term_count = loss_function(*make_loss_inputs(item_lists))
    expected = np.sum([loss_function(*make_loss_inputs([items])) for items in item_lists], axis=0)
    assert [float(total), int(term_count)] == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.01, 0.5)])
def test_listnet_is_kl_on_standardized_targets(scale, shift):
    scores = torch.tensor([[0.5, -1, 2, 9], [1, 2, 3, 4]])
    targets = torch.tensor([[3.0, 1, -4, 99], [1, 1, 1, 1]])
    mask = torch.tensor([[True, True, True, False], [True] * 4])
    target_probabilities = (2 * targets[0, :3] / targets[0, :3].std(correction=0)).softmax(0)
    expected = float(functional.kl_div(scores[0, :3].log_softmax(0), target_probabilities, reduction="sum"))
    total, term_count = losses.listnet_loss(scores, targets * scale + shift, mask)
    assert float(total) == pytest.approx(expected, abs=1e-4)
    assert int(term_count) == 1  # the second list's targets are all equal, so it has no term
