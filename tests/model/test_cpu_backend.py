"""The CPU backend's replacements for linear layers: prepacked bf16 and quantized int8."""

import numpy as np
import pytest
import torch

from rerank_ray import Reranker, UserError
from rerank_ray.model.backends.cpu import onednn_int8
from rerank_ray.model.backends.cpu.kernels.quantization import quantize_to_int8
from tests.support.data import generate_word_pairs
from tests.support.models import PAIRS, TRAINED_RERANKER

for_each_int8_kernel = pytest.mark.parametrize("use_vnni_kernel", sorted({False, onednn_int8.HAS_INT8}))


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this CPU")
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "deberta-v2"])
def test_prepacking_weights_preserves_the_logits(make_tiny_model, model_type, monkeypatch):
    model_directory = make_tiny_model(model_type)
    model = Reranker(model_directory, precision="bf16", device="cpu")
    assert any(hasattr(module, "packed_weight") for module in model._forward.modules())
    actual = model.predict(PAIRS)
    monkeypatch.setattr("rerank_ray.model.backends.cpu.backend.prepack_weights", lambda *_: None)
    expected = Reranker(model_directory, precision="bf16", device="cpu").predict(PAIRS)
    np.testing.assert_allclose(actual, expected, atol=0.05)


@for_each_int8_kernel
def test_int8_scores_are_close_to_fp32(monkeypatch, use_vnni_kernel):
    monkeypatch.setattr(onednn_int8, "HAS_INT8", use_vnni_kernel)
    pairs = [pair[:2] for pair in generate_word_pairs(150)]
    model = Reranker(TRAINED_RERANKER, precision="int8", device="cpu")
    actual = model.predict(pairs)
    expected = Reranker(TRAINED_RERANKER, precision="fp32").predict(pairs)
    tolerance = 0.6 if use_vnni_kernel else 0.8  # without VNNI the weights have one bit less
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert model.agreement > 0.99


@for_each_int8_kernel
def test_int8_that_degrades_the_ranking_raises_user_error(monkeypatch, use_vnni_kernel):
    def quantize_coarsely(*arguments):
        quantized_values, scales = quantize_to_int8(*arguments)
        return quantized_values & ~63, scales

    monkeypatch.setattr(onednn_int8, "HAS_INT8", use_vnni_kernel)
    for module_name in ("onednn_int8", "kernels.quantization"):
        monkeypatch.setattr(f"rerank_ray.model.backends.cpu.{module_name}.quantize_to_int8", quantize_coarsely)
    pairs = [pair[:2] for pair in generate_word_pairs(150)]
    degraded_model = Reranker(TRAINED_RERANKER, precision="int8", device="cpu")
    for input_pairs in (pairs, pairs[:1]):
        with pytest.raises(UserError, match="int8 degrades the ranking"):
            degraded_model.predict(input_pairs)


def test_int8_does_not_clip_the_largest_products():
    layer = torch.nn.Linear(64, 32, bias=False)
    torch.nn.init.ones_(layer.weight)
    model = torch.nn.Sequential(layer)
    onednn_int8.quantize_linear_layers(model, torch.float32, batch_tokens=8)
    torch.testing.assert_close(model(torch.ones(8, 64)), torch.full((8, 32), 64.0), rtol=0.01, atol=0)


@for_each_int8_kernel
@pytest.mark.parametrize("model_type", ["modernbert", "deberta-v2"])
def test_int8_scores_correlate_with_fp32_in_other_architectures(
    make_tiny_model, model_type, use_vnni_kernel, monkeypatch
):
    monkeypatch.setattr(onednn_int8, "HAS_INT8", use_vnni_kernel)
    model_directory = make_tiny_model(model_type)
    actual = Reranker(model_directory, precision="int8", device="cpu").predict(PAIRS[:19])
    expected = Reranker(model_directory, precision="fp32", device="cpu").predict(PAIRS[:19])
    assert np.corrcoef(actual, expected)[0, 1] > 0.95


def test_auto_precision_supports_an_architecture_that_reads_its_weights_directly(make_tiny_model):
    model_directory = make_tiny_model("bloom", slow_but_exact=True, pretraining_tp=2)
    actual = Reranker(model_directory, precision="auto", device="cpu").predict(PAIRS[:5])
    expected = Reranker(model_directory, precision="fp32", device="cpu").predict(PAIRS[:5])
    np.testing.assert_allclose(actual, expected, atol=0.1)
