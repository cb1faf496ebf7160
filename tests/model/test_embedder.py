import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import AutoTokenizer

from rerank_ray.model.embedder import Embedder
from tests.support.models import PAIRS


def test_embeddings_match_sentence_transformers():
    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [text for pair in PAIRS[-8:] for text in pair] + ["word " * 400]
    expected = SentenceTransformer(model_name).encode(texts, prompt="q: ", normalize_embeddings=True)
    actual = Embedder(model_name, precision="fp32", query_prefix="q: ").embed(texts, "query")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_static_embeddings_match_sentence_transformers(make_tiny_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(make_tiny_model())
    reference = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)])
    reference.save(str(tmp_path))
    texts = [query for query, _ in PAIRS[:5]]
    actual = Embedder(str(tmp_path), precision="fp32", max_length=64).embed(texts, "query")
    np.testing.assert_allclose(actual, reference.encode(texts, normalize_embeddings=True), atol=1e-5)


def test_bf16_embedder_keeps_rotary_frequencies_in_fp32(make_tiny_model):
    model_directory = make_tiny_model("modernbert")
    model = Embedder(model_directory, precision="bf16")
    assert {buffer.dtype for buffer in model._model.buffers()} == {torch.float32}
    texts = [query for query, _ in PAIRS]
    expected = Embedder(model_directory, precision="fp32").embed(texts, "query")
    np.testing.assert_allclose(model.embed(texts, "query"), expected, atol=0.05)
