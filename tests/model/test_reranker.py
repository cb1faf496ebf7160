"""`Reranker` against sentence-transformers, and its handling of threads, processes and invalid arguments."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder

from rerank_ray import Reranker, UserError
from tests.support.data import generate_word_pairs
from tests.support.models import ARCHITECTURES, PAIRS, TRAINED_RERANKER

PREDICT_AFTER_FORK_SCRIPT = f"""
import os, signal, sys
from rerank_ray import Reranker
model = Reranker("{TRAINED_RERANKER}", device="cpu", precision=sys.argv[1])
if os.fork() == 0:
    signal.alarm(60)
    os._exit(len(model.predict([("a query", "a passage " * 200)])) - 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    ("model_type", "config_overrides"), [*ARCHITECTURES, ("electra", {"embedding_size": 32}), ("deberta-v2", {})]
)
def test_logits_match_sentence_transformers(make_tiny_model, model_type, config_overrides):
    model_directory = make_tiny_model(model_type, **config_overrides)
    model = Reranker(model_directory, precision="fp32", device="cpu")
    reference = CrossEncoder(
        model_directory, max_length=model.max_length, activation_fn=torch.nn.Identity(), device="cpu"
    )
    expected = reference.predict(PAIRS)
    assert expected.std() > 0.01
    np.testing.assert_allclose(model.predict(PAIRS), expected, atol=1e-4)


def test_decoder_without_pad_token_id_matches_sentence_transformers(make_tiny_model):
    model_directory = make_tiny_model("llama", pad_token_id=None)
    reference = CrossEncoder(model_directory, activation_fn=torch.nn.Identity(), device="cpu")
    expected = reference.predict(PAIRS[:5], batch_size=1)
    actual = Reranker(model_directory, precision="fp32", device="cpu").predict(PAIRS[:5])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture(scope="module")
def bf16_model():
    return Reranker(TRAINED_RERANKER, precision="bf16")


def test_bf16_scores_are_close_to_fp32_distinct_and_independent_of_order(bf16_model):
    pairs = [pair[:2] for pair in generate_word_pairs(200)]
    scores = bf16_model.predict(pairs)
    assert scores.dtype == np.float32
    assert len(set(scores)) == len(set(pairs))
    np.testing.assert_allclose(scores, Reranker(TRAINED_RERANKER, precision="fp32").predict(pairs), atol=0.2)
    permutation = random.Random(0).sample(range(200), 200)
    assert bf16_model.predict([pairs[index] for index in permutation]).tolist() == scores[permutation].tolist()


def test_rank_returns_the_relevant_passage_first(bf16_model):
    hits = bf16_model.rank("capital of France", ["Cats purr.", "Paris is the capital of France."])
    assert [hit["corpus_id"] for hit in hits] == [1, 0]


def test_empty_input_returns_no_scores(bf16_model):
    assert len(bf16_model.predict([])) == 0


def test_model_without_trained_head_raises_user_error():
    with pytest.raises(UserError, match="not a trained cross-encoder"):
        Reranker("google/bert_uncased_L-2_H-128_A-2")


def test_max_length_above_the_model_limit_raises_user_error(make_tiny_model):
    with pytest.raises(UserError, match="reads at most 130 tokens"):
        Reranker(make_tiny_model(), max_length=131)


def test_string_instead_of_pair_raises_user_error(make_tiny_model):
    with pytest.raises(UserError, match="pair 0 is not two texts"):
        Reranker(make_tiny_model()).predict(["ab"])


def test_fp8_on_a_cpu_raises_user_error(make_tiny_model):
    with pytest.raises(UserError, match=r"precision fp8 is for NVIDIA GPUs .* not for cpu"):
        Reranker(make_tiny_model(), precision="fp8", device="cpu")


@pytest.mark.parametrize("precision", ["auto", pytest.param("int8", marks=pytest.mark.slow)])
def test_predict_works_in_a_process_forked_after_loading(precision):
    assert subprocess.run([sys.executable, "-c", PREDICT_AFTER_FORK_SCRIPT, precision]).returncode == 0


def test_predict_preserves_the_thread_count_and_does_not_depend_on_it(make_tiny_model):
    model = Reranker(make_tiny_model(), precision="fp32", device="cpu")
    original_thread_count = torch.get_num_threads()
    scores = []
    for thread_count in (3, 1, original_thread_count):
        torch.set_num_threads(thread_count)
        scores.append(model.predict(PAIRS))
        assert torch.get_num_threads() == thread_count
    np.testing.assert_allclose(scores[0], scores[1], atol=1e-5)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_prefetched_chunks_keep_order_and_truncation_count(make_tiny_model, monkeypatch, thread_count):
    model = Reranker(make_tiny_model(), precision="fp32", device="cpu")
    expected = model.predict(PAIRS)
    assert model.cut_short == 3
    monkeypatch.setattr("rerank_ray.model.batch_runner.CHUNK_SIZE", 4)
    monkeypatch.setattr("rerank_ray.model.backends.cpu.backend.CpuBackend.tokenizer_thread_count", thread_count)
    np.testing.assert_allclose(model.predict(PAIRS), expected, atol=1e-5)
    assert model.cut_short == 6
