"""Inputs, architectures and markers that the CPU and GPU model tests share."""

import pytest

from rerank_ray.model.backends.cpu.kernels.cpu_features import HAS_INT16
from tests.support.data import generate_word_pairs

needs_int16 = pytest.mark.skipif(not HAS_INT16, reason="this CPU has no AVX2")

TRAINED_RERANKER = "cross-encoder/ms-marco-TinyBERT-L2-v2"
CAUSAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PAIRS = [pair[:2] for pair in generate_word_pairs(20)]
# Edge cases: three pairs that are truncated, empty texts, and special tokens in non-ASCII texts.
PAIRS += [
    ("long " * 200, "short"),
    ("short", "long " * 200),
    ("one " * 90, "two " * 90),
    ("", ""),
    ("Где <pad> 中文?", "żółw [SEP]"),
]
# The `model_type` and `config_overrides` arguments of `make_tiny_model`.
ARCHITECTURES = [
    ("bert", {}),
    ("xlm-roberta", {}),
    ("modernbert", {}),
    ("modernbert", {"classifier_pooling": "mean"}),
    ("modernbert", {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}),
]
