"""The results of `distill` and `evaluate` do not depend on how their pairs are sharded."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import rerank_ray
from rerank_ray.retrieval import searcher
from rerank_ray.storage import pair_shards
from tests.support.data import read_rows, write_jsonl

QUERY_COUNT = 40
DOCUMENT_COUNT = 60


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    """A run file in shuffled order, with repeated lines and with no line for a quarter of the queries."""
    directory = tmp_path_factory.mktemp("collection")
    rng = np.random.default_rng(0)
    words = "paris wine cats spy river bank tree moon fire snow bread milk".split()
    for name, count, length in (("corpus", DOCUMENT_COUNT, 8), ("queries", QUERY_COUNT, 4)):
        rows = [{"_id": f"{name[0]}{index}", "text": " ".join(rng.choice(words, length))} for index in range(count)]
        write_jsonl(directory / f"{name}.jsonl", rows)
    judgments = [(query, document) for query in range(QUERY_COUNT) for document in rng.permutation(DOCUMENT_COUNT)[:6]]
    (directory / "qrels.txt").write_text("".join(f"q{query} 0 c{document} 1\n" for query, document in judgments))
    pairs = rng.integers([QUERY_COUNT // 4, 0], [QUERY_COUNT, DOCUMENT_COUNT], (600, 2))
    (directory / "run.trec").write_text(
        "".join(f"q{query} Q0 c{document} 1 {rng.random():.2f} test\n" for query, document in pairs)
    )
    files = {"corpus": "corpus.jsonl", "queries": "queries.jsonl", "qrels": "qrels.txt", "run": "run.trec"}
    return {role: str(directory / name) for role, name in files.items()}


def build_with_both_shard_sizes(recipe, tmp_path, monkeypatch):
    """Return the output directory and the summaries of a run with one shard, and of one with many."""
    results = []
    for pairs_per_shard in (10_000, 70):
        monkeypatch.setattr(pair_shards, "PAIRS_PER_SHARD", pairs_per_shard)
        monkeypatch.setattr(searcher, "SHARDS_PER_SEARCH", 4)
        output = tmp_path / str(pairs_per_shard)
        results.append((output, rerank_ray.build(recipe | {"output": str(output), "precision": "fp32"})))
    return results


def round_numbers(value):
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 3))


def test_evaluation_is_the_same_in_many_shards(cluster, collection, make_tiny_model, tmp_path, monkeypatch):
    sets = {"given": collection | {"depth": 15}, "searched": collection | {"run": None, "depth": 15}}
    section = {"sets": sets, "models": {"tiny": make_tiny_model()}, "baseline": collection["run"], "latency_queries": 0}
    outputs = []
    for output, summaries in build_with_both_shard_sizes({"evaluate": section}, tmp_path, monkeypatch):
        summary = summaries["evaluate"]
        for details in summary["sets"].values():
            del details["pairs_per_second"]
        run_lines = {
            str(path.relative_to(output)): [line.split()[:4] for line in path.read_text().splitlines()]
            for path in output.glob("evaluation/runs/*/*.trec")
        }
        query_metrics = pq.read_table(output / "evaluation/queries/given.parquet").sort_by("system").to_pylist()
        outputs.append(round_numbers([summary, run_lines, query_metrics]))
    assert outputs[0][0]["sets"]["given"]["queries_without_candidates"] == QUERY_COUNT // 4
    assert len(outputs[0][1]["evaluation/runs/searched/tiny.trec"]) == 15 * QUERY_COUNT
    assert outputs[1] == outputs[0]


def test_lists_are_the_same_in_many_shards(cluster, collection, make_tiny_model, tmp_path, monkeypatch):
    collections = {
        "given": collection | {"made_queries": 0},
        "searched": collection | {"run": None, "made_queries": 20},
    }
    section = {"collections": collections, "teacher": [make_tiny_model(), "bm25"], "depth": 15, "list_size": 6}
    outputs = []
    for output, summaries in build_with_both_shard_sizes({"distill": section}, tmp_path, monkeypatch):
        rows = sorted(read_rows(output / "lists"), key=lambda row: (row["collection"], row["query_id"]))
        scores = np.concatenate([row.pop("scores") for row in rows])
        outputs.append((rows, summaries["distill"]["splits"], summaries["distill"]["collections"], scores))
    assert len(outputs[0][0]) > QUERY_COUNT
    assert outputs[1][:3] == outputs[0][:3]
    np.testing.assert_allclose(outputs[1][3], outputs[0][3], atol=1e-3)
