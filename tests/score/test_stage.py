"""The score stage returns its input rows with a score each."""

import gzip
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import rerank_ray
from tests.support.data import WORDS, write_jsonl

JSONL_ROW_COUNT = 600
NULL_PASSAGE_INDEX = 3


@pytest.fixture(scope="module")
def scoring(cluster, make_tiny_model, tmp_path_factory):
    """The summary and the output rows for a JSON Lines file and a one-row CSV file with other columns."""
    directory = tmp_path_factory.mktemp("score")
    rows = [
        {"Question": WORDS[index % len(WORDS)], "text": f"passage {index}", "score": index, "meta": {"tags": ["a"]}}
        for index in range(JSONL_ROW_COUNT)
    ]
    rows[NULL_PASSAGE_INDEX]["text"] = None
    write_jsonl(directory / "input/a.jsonl", rows)
    (directory / "input/b.csv.gz").write_bytes(gzip.compress(b"Question,text,id\nred,blue,007\n"))
    settings = {"model": make_tiny_model(), "path": str(directory / "input")}
    summary = rerank_ray.build({"output": str(directory), "precision": "fp32", "score": settings})["score"]
    return SimpleNamespace(summary=summary, rows=pq.read_table(directory / "scores").to_pylist())


def test_row_without_a_passage_is_unscored(scoring):
    assert scoring.summary["unscored"] == 1
    assert scoring.rows[NULL_PASSAGE_INDEX]["score"] is None


def test_existing_scores_are_kept_in_order_as_input_score(scoring):
    assert [row["input_score"] for row in scoring.rows] == [*range(JSONL_ROW_COUNT), None]


def test_other_columns_are_preserved(scoring):
    assert scoring.rows[0]["meta"] == {"tags": ["a"]}
    assert scoring.rows[-1]["id"] == "007"


def test_scores_match_reranker_predict(scoring, make_tiny_model):
    rows = [row for index, row in enumerate(scoring.rows) if index != NULL_PASSAGE_INDEX]
    expected = rerank_ray.Reranker(make_tiny_model(), precision="fp32").predict(
        [(row["Question"], row["text"]) for row in rows]
    )
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-4)
