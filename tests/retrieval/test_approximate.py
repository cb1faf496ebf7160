"""Approximate dense search, against a full sort of the cosines."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import ray

from rerank_ray.arrays import compute_offsets
from rerank_ray.retrieval import approximate, dense
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

DEPTH = 20


def generate_vectors(count, seed):
    centers = np.random.default_rng(0).normal(size=(100, 16))
    rng = np.random.default_rng(seed)
    vectors = centers[rng.integers(len(centers), size=count)] + 0.8 * rng.normal(size=(count, 16))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def write_vectors(vectors, url_prefix):
    shards = np.array_split(vectors, 7)
    urls = [f"{url_prefix}-{index}.arrow" for index in range(len(shards))]
    for url, shard in zip(urls, shards, strict=True):
        filesystem.write_arrow(url, pa.table({"vector": pa.FixedSizeListArray.from_arrays(shard.ravel(), 16)}))
    return ShardedColumn(urls, compute_offsets(list(map(len, shards))), "vector")


@pytest.mark.parametrize("is_large", [True, False])
def test_large_search_reaches_its_recall_and_a_small_one_is_exact(cluster, tmp_path, monkeypatch, is_large):
    documents, queries = generate_vectors(6000, seed=1), generate_vectors(1000, seed=2)
    monkeypatch.setattr(approximate, "CLUSTER_COUNT", 64)
    monkeypatch.setattr(approximate, "SHARD_DOCUMENTS", 2500)
    if is_large:
        monkeypatch.setattr(dense, "MIN_DOCUMENT_COUNT", len(documents))
        monkeypatch.setattr(dense, "MIN_QUERY_COUNT", len(queries))
    corpus, query_column = write_vectors(documents, tmp_path / "corpus"), write_vectors(queries, tmp_path / "queries")
    # These columns hold vectors in place of texts, so embedding is the identity.
    monkeypatch.setattr(
        dense,
        "embed_texts",
        lambda _, requests, *__: {key: SimpleNamespace(vectors=column) for key, (column, _) in requests.items()},
    )
    model = SimpleNamespace(kind="embedding", settings=SimpleNamespace(name="stub"), uses_approximate_index=True)
    id_ranks = np.random.default_rng(0).permutation(len(documents))
    retriever = dense.DenseRetriever(model, corpus, id_ranks, str(tmp_path), "test")
    hits = ray.get(retriever.search(query_column, np.arange(len(queries)), DEPTH, None))

    cosines = queries @ documents.T
    hit_cosines = np.take_along_axis(cosines, hits.documents, axis=1)
    np.testing.assert_allclose(hits.scores, hit_cosines, atol=1e-6)
    assert all(len(set(row)) == DEPTH for row in hits.documents.tolist())
    recall = (hit_cosines >= np.sort(cosines)[:, [-DEPTH]] - 1e-6).mean()
    assert 0.95 <= recall < 0.99 if is_large else recall == 1
