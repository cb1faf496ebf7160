"""The CUDA backend's kernels and padding against plain torch. Without a GPU, Triton's interpreter runs them."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from rerank_ray import Reranker
from rerank_ray.arrays import compute_offsets
from rerank_ray.model.backends.base import Backend
from rerank_ray.model.backends.cuda.backend import CudaBackend
from rerank_ray.model.backends.cuda.buckets import choose_bucket, pad_batch
from rerank_ray.model.batching import Batch
from rerank_ray.model.cross_encoder import Scorer
from rerank_ray.model.loading import choose_device, load_model
from rerank_ray.model.tokenization import PairTokenizer, Tokens, load_tokenizer
from tests.support.models import ARCHITECTURES, PAIRS

kernels = pytest.importorskip("rerank_ray.model.backends.cuda.kernels", reason="torch installs Triton on Linux only")
layers = pytest.importorskip("rerank_ray.model.backends.cuda.layers")

DEVICE = choose_device(None)
SHAPES = [(1, 32), (37, 384), (5, 2624)]


def make_input(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE).requires_grad_()


def assert_same_outputs_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    upstream = [torch.randn_like(output) for output in expected]
    gradients = [torch.autograd.grad(outputs, inputs, upstream) for outputs in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("uses_sum", [False, True])
def test_add_norm_matches_torch(shape, uses_sum, monkeypatch):
    monkeypatch.setattr(kernels, "NORM_BACKWARD_PROGRAMS", 3)  # so that a program loops over tiles
    update, residual = make_input(2, *shape)
    weight, bias = make_input(2, shape[1])
    actual = kernels.AddNorm.apply(update, residual, weight, bias, 1e-5)
    expected = (update + residual, functional.layer_norm(update + residual, shape[1:], weight, bias))
    first_index = 0 if uses_sum else 1
    assert_same_outputs_and_gradients(actual[first_index:], expected[first_index:], (update, residual, weight, bias))


@pytest.mark.parametrize("shape", SHAPES)
def test_norm_without_residual_and_bias_matches_torch(shape):
    values, weight = make_input(1, *shape), make_input(shape[1])
    _, actual = kernels.AddNorm.apply(values, None, weight, None, 1e-12)
    expected = functional.layer_norm(values, shape[1:], weight, eps=1e-12)
    assert_same_outputs_and_gradients([actual], [expected], (values, weight))


@pytest.mark.parametrize("shape", SHAPES)
def test_gated_gelu_matches_torch(shape):
    values = make_input(*shape)
    activated, gates = values.chunk(2, -1)
    assert_same_outputs_and_gradients([kernels.GatedGelu.apply(values)], [functional.gelu(activated) * gates], values)


@pytest.mark.parametrize("head_size", [8, 24, 64])
def test_rotation_of_a_strided_view_matches_torch(head_size):
    values = make_input(45, 9, head_size)
    angles = make_input(45, 1, head_size // 2).detach()
    cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
    actual = kernels.Rotation.apply(values[:, :6], cos, sin)
    assert_same_outputs_and_gradients([actual], [Backend(DEVICE).rotate(values[:, :6], cos, sin)], values)


@pytest.fixture
def load_scorer(make_tiny_model):
    def load(kind, options):
        model_directory = make_tiny_model(kind, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **options)
        tokens, _ = PairTokenizer(load_tokenizer(model_directory), 64)(*zip(*PAIRS[-9:], strict=True))
        return Scorer(load_model(model_directory)).to(DEVICE).train(), Batch.from_tokens(tokens, DEVICE)

    return load


def compute_logits_and_gradients(scorer, batch, sequence_count):
    logits = scorer(batch)[:sequence_count]
    return logits, torch.autograd.grad(logits.square().mean(), list(scorer.parameters()))


@pytest.mark.parametrize(("kind", "options"), ARCHITECTURES[:4])
def test_fused_layers_keep_logits_gradients_and_parameter_names(load_scorer, kind, options):
    scorer, batch = load_scorer(kind, options)
    expected_names = list(scorer.state_dict())
    expected = compute_logits_and_gradients(scorer, batch, len(batch.lengths))
    layers.fuse_elementwise_layers(scorer)
    assert any(isinstance(module, layers.FusedLayerNorm) for module in scorer.modules())
    assert list(scorer.state_dict()) == expected_names
    actual = compute_logits_and_gradients(scorer, batch, len(batch.lengths))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_fused_layers_keep_the_order_of_gradients(load_scorer, kind):
    """ZeRO 2 needs the same order on all workers, and Triton may run on only some."""
    scorer, batch = load_scorer(kind, {})
    names = []
    for name, parameter in scorer.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: names.append(name))
    scorer(batch).sum().backward()
    expected_names = names.copy()
    names.clear()
    layers.fuse_elementwise_layers(scorer)
    scorer(batch).sum().backward()
    assert names == expected_names


@torch.no_grad()
def test_fused_query_key_value_keeps_logits(load_scorer):
    scorer, batch = load_scorer("bert", {})
    for name, parameter in scorer.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    expected = scorer(batch)
    layers.fuse_query_key_value(scorer)
    assert sum(name.endswith("query_key_value") for name, _ in scorer.named_modules()) == 2
    torch.testing.assert_close(scorer(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "options"), ARCHITECTURES[:4])
def test_padding_to_a_bucket_keeps_logits_and_gradients(load_scorer, kind, options):
    scorer, batch = load_scorer(kind, options)
    padded_batch = pad_batch(batch, choose_bucket(batch.lengths))
    actual = compute_logits_and_gradients(scorer, padded_batch, len(batch.lengths))
    expected = compute_logits_and_gradients(scorer, batch, len(batch.lengths))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@given(st.sampled_from([1, 3, 40, 600, 8192]), st.integers(1, 400), st.integers(0, 100))
def test_padded_batch_has_the_shape_of_its_bucket(max_length, sequence_count, seed):
    lengths = np.random.default_rng(seed).integers(1, max_length + 1, sequence_count)
    zeros = np.zeros(lengths.sum(), np.int32)
    bucket = choose_bucket(lengths)
    padded = pad_batch(Batch.from_tokens(Tokens(zeros, zeros, compute_offsets(lengths)), torch.device("cpu")), bucket)
    assert (len(padded.ids), len(padded.lengths), padded.max_length) == bucket
    assert padded.offsets.tolist() == compute_offsets(padded.lengths).tolist()
    assert 1 <= padded.lengths.min() <= padded.lengths.max() <= min(max(lengths.max(), 8), bucket.max_length)
    assert bucket.token_count <= 1.125 * (lengths.sum() + bucket.sequence_count) + 128


def test_training_steps_of_one_size_share_few_buckets():
    generator = np.random.default_rng(0)
    assert len({choose_bucket(generator.integers(50, 400, 32)) for _ in range(1000)}) <= 10


@pytest.fixture
def cuda_backend_on_cpu(monkeypatch):
    """A CUDA backend that `Reranker` uses for CPU tensors, with padded attention in place of FlashAttention."""
    if torch.cuda.is_available():
        pytest.skip("test_gpu.py runs the backend on the GPU")
    properties = SimpleNamespace(total_memory=80 << 30, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    backend = CudaBackend(DEVICE)
    for module in ("reranker", "architectures.bert", "architectures.modernbert"):
        monkeypatch.setattr(f"rerank_ray.model.{module}.get_backend", lambda _: backend)
    return backend


@pytest.mark.filterwarnings("error:Triton cannot run")
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_cuda_backend_scores_match_transformers(cuda_backend_on_cpu, make_tiny_model, kind):
    pairs = PAIRS[:9]
    tokens, _ = PairTokenizer(load_tokenizer(make_tiny_model(kind)), 64)(*zip(*pairs, strict=True))
    expected = Scorer(load_model(make_tiny_model(kind)), fast=False).eval()(Batch.from_tokens(tokens, DEVICE)).detach()
    model = Reranker(make_tiny_model(kind), precision="fp16")
    assert any(isinstance(module, layers.FusedLayerNorm) for module in model._forward.modules())
    np.testing.assert_allclose(model.predict(pairs), expected, atol=0.03)


def test_cuda_backend_uses_torch_kernels_if_triton_fails(cuda_backend_on_cpu, make_tiny_model, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels, "choose_tiling", fail)
    with pytest.warns(UserWarning, match="Triton cannot run.*C compiler"):
        model = Reranker(make_tiny_model("modernbert"), precision="fp16")
    expected = Reranker(make_tiny_model("modernbert"), precision="fp32").predict(PAIRS)
    np.testing.assert_allclose(model.predict(PAIRS), expected, atol=0.03)
