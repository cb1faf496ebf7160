import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.model.tokenization import PairTokenizer, load_tokenizer

load_cached_tokenizer = functools.cache(load_tokenizer)


@functools.cache
def load_cached_pair_tokenizer(model_directory, max_length):
    return PairTokenizer(load_cached_tokenizer(model_directory), max_length)


def make_text(word_count):
    return " ".join(map(str, range(word_count)))


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@given(
    word_counts=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 20)), min_size=1), max_length=st.integers(14, 17)
)
def test_token_ids_match_the_transformers_tokenizer(make_tiny_model, model_type, word_counts, max_length):
    model_directory = make_tiny_model(model_type)
    reference = load_cached_tokenizer(model_directory)
    queries = [make_text(word_count) for word_count, _ in word_counts]
    passages = [make_text(word_count) for _, word_count in word_counts]
    tokens, _ = load_cached_pair_tokenizer(model_directory, max_length)(queries, passages)
    expected = reference(queries, passages, truncation=True, max_length=max_length)
    assert [ids.tolist() for ids in np.split(tokens.ids, tokens.offsets[1:-1])] == expected["input_ids"]
