"""The optimized forward and backward passes of `Scorer` against those of transformers."""

import numpy as np
import pytest
import torch

from rerank_ray import Reranker
from rerank_ray.model.backends.cpu import quantized_layers
from rerank_ray.model.batching import Batch
from rerank_ray.model.cross_encoder import Scorer
from rerank_ray.model.loading import load_model
from rerank_ray.model.tokenization import PairTokenizer, load_tokenizer
from tests.support.models import ARCHITECTURES, PAIRS, needs_int16

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenize_pairs(model_directory):
    queries, passages = zip(*PAIRS, strict=True)
    tokens, _ = PairTokenizer(load_tokenizer(model_directory), 64)(queries, passages)
    return tokens


def compute_gradients(scorer, tokens):
    """Return the gradients of the mean squared logit, by parameter name."""
    logits = scorer.train()(Batch.from_tokens(tokens, torch.device("cpu")))
    logits.square().mean().backward()
    return {name: parameter.grad for name, parameter in scorer.named_parameters()}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("model_type", "config_overrides"), ARCHITECTURES)
def test_fast_path_gradients_match_the_reference(make_tiny_model, model_type, config_overrides, recompute):
    model_directory = make_tiny_model(model_type, **NO_DROPOUT, **config_overrides)
    tokens = tokenize_pairs(model_directory)
    fast_scorer = Scorer(load_model(model_directory), recompute=recompute)
    reference_scorer = Scorer(load_model(model_directory), fast=False)
    actual = compute_gradients(fast_scorer, tokens)
    expected = compute_gradients(reference_scorer, tokens)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@needs_int16
@pytest.mark.parametrize(
    ("model_type", "config_overrides"), [*ARCHITECTURES, ("electra", {"embedding_size": 24}), ("deberta-v2", {})]
)
def test_int16_logits_and_gradients_are_close_to_fp32(make_tiny_model, model_type, config_overrides, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_tile": False})
    model_directory = make_tiny_model(model_type, **NO_DROPOUT, **config_overrides)
    model = Reranker(model_directory, device="cpu")
    fp32_scores = Reranker(model_directory, precision="fp32", device="cpu").predict(PAIRS)
    assert model.dtype == torch.int16
    np.testing.assert_allclose(model.predict(PAIRS), fp32_scores, atol=0.02 * np.abs(fp32_scores).max())
    np.testing.assert_allclose([model.predict([pair])[0] for pair in PAIRS], model.predict(PAIRS), atol=2e-3)

    tokens = tokenize_pairs(model_directory)
    int16_scorer = Scorer(load_model(model_directory), recompute=True)
    reference_scorer = Scorer(load_model(model_directory), fast=False)
    quantized_layers.convert_to_int16(int16_scorer)
    actual_gradients = compute_gradients(int16_scorer, tokens)
    expected_gradients = compute_gradients(reference_scorer, tokens)
    max_norm = max(gradient.norm() for gradient in expected_gradients.values())
    for (name, actual), expected in zip(actual_gradients.items(), expected_gradients.values(), strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm() + 1e-3 * max_norm, name
