from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from rerank_ray.inference.pairs import IndexedPairs, ShardedPairs
from rerank_ray.inference.score_cache import score_with_cache
from rerank_ray.inference.scoring import compute_scoring_order, score_pairs
from rerank_ray.inference.worker_pool import InferenceTask
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem, pair_shards, sharded_column
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.hashing import hash_texts

TEXTS = pa.array([str(number) for number in range(20)])  # each text is its row index
WORKER_REQUEST = WorkerRequest("workers", None)


class StubScorer:
    cut_short = 0

    def predict(self, pairs):
        return np.array([100 * int(query) + int(passage) for query, passage in pairs], np.float32)


class StubEmbedder:
    cut_short = 0

    def embed(self, texts, side):
        angles = np.array([int(text) for text in texts], np.float32)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1)


class StubModelSpec:
    settings = SimpleNamespace(name="stub")

    def __init__(self, kind):
        self.kind = kind

    def get_fingerprint_inputs(self):
        return {"kind": self.kind}

    def shares_query_prefixes(self):
        return self.kind == "causal"

    def load_model(self):
        return StubEmbedder() if self.kind == "embedding" else StubScorer()


@pytest.fixture(params=[1000, 40], ids=["one_partition", "several_partitions"])
def requests(request, tmp_path, monkeypatch):
    """Two requests with repeated pairs, each large enough for several tasks."""
    monkeypatch.setattr(pair_shards, "PAIRS_PER_SHARD", request.param)
    monkeypatch.setattr(sharded_column, "SHARD_ROWS", 6)
    texts = ShardedColumn.write_texts(TEXTS, str(tmp_path / "texts"))
    generator = np.random.default_rng(0)
    return {
        name: ShardedPairs.write(
            IndexedPairs(texts, texts, *generator.integers(len(TEXTS), size=(2, 100))), str(tmp_path / name)
        )
        for name in ("a", "b")
    }


def assert_scores(column, sharded_pairs, kind):
    pairs = sharded_pairs.read_all()
    is_embedder = kind == "embedding"
    expected = (
        np.cos(pairs.query_rows - pairs.document_rows) if is_embedder else 100 * pairs.query_rows + pairs.document_rows
    )
    np.testing.assert_allclose(column.read_all().to_numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(("shares_query_prefixes", "sorted_column"), [(False, "document"), (True, "query")])
def test_tasks_group_pairs_by_the_text_that_the_model_computes_once(shares_query_prefixes, sorted_column):
    pairs = pa.table({"query": [2, 0, 1, 0], "document": [1, 3, 0, 2]})
    rows = pairs[sorted_column].take(compute_scoring_order(pairs, shares_query_prefixes)).to_pylist()
    assert rows == sorted(rows)


def test_scores_and_extra_values_return_to_their_request(cluster, requests, tmp_path):
    extra_tasks = {"b": InferenceTask(lambda _model: "extra", 0)}
    results = score_pairs(StubModelSpec("classifier"), requests, extra_tasks, str(tmp_path), "test", WORKER_REQUEST)
    for name, pairs in requests.items():
        assert_scores(results[name].scores, pairs, "classifier")
    assert {name: result.extra_value for name, result in results.items()} == {"a": None, "b": "extra"}


def test_embedding_model_scores_by_cosine_similarity(cluster, requests, tmp_path):
    results = score_pairs(StubModelSpec("embedding"), requests, {}, str(tmp_path), "test", WORKER_REQUEST)
    for name, pairs in requests.items():
        assert_scores(results[name].scores, pairs, "embedding")


def test_cache_scores_each_distinct_pair_of_a_partition_once(cluster, requests, tmp_path):
    hashed_requests = {name: (pairs, hash_texts(TEXTS), hash_texts(TEXTS)) for name, pairs in requests.items()}
    partitions = pair_shards.group_by_size(shard for pairs in requests.values() for shard in pairs.shards)
    distinct_pair_count = sum(
        len({tuple(row.values()) for shard in shards for row in shard.read().to_pylist()}) for shards in partitions
    )
    for expected_count in (distinct_pair_count, 0):
        scores, cost = score_with_cache(
            StubModelSpec("classifier"), hashed_requests, str(tmp_path / "cache"), str(tmp_path), "test", WORKER_REQUEST
        )
        for name, pairs in requests.items():
            assert_scores(scores[name], pairs, "classifier")
        assert (cost["scored"], cost["reused"]) == (expected_count, 200 - expected_count)


def test_cached_embedder_embeds_each_distinct_text_once(cluster, requests, tmp_path):
    # Request "b" has the same texts in other rows.
    reversed_texts = ShardedColumn.write_texts(TEXTS[::-1], str(tmp_path / "reversed"))
    hashes = hash_texts(TEXTS)
    hashed_requests = {
        "a": (requests["a"], hashes, hashes),
        "b": (requests["b"]._replace(queries=reversed_texts, documents=reversed_texts), hashes[::-1], hashes[::-1]),
    }
    scratch_directory = tmp_path / "scratch"
    for _ in range(2):
        scores, cost = score_with_cache(
            StubModelSpec("embedding"),
            hashed_requests,
            str(tmp_path / "cache"),
            str(scratch_directory),
            "test",
            WORKER_REQUEST,
        )
        for name, pairs in requests.items():
            assert_scores(scores[name], pairs, "embedding")
    assert cost["scored"] == 0
    vector_count = sum(len(filesystem.read_arrow(str(path))) for path in scratch_directory.rglob("vectors-*"))
    assert vector_count == 2 * len(TEXTS)  # as a query and as a passage
