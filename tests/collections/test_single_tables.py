"""Sets that are one table of lists or pairs, and the language of a collection without queries."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

from rerank_ray import UserError
from rerank_ray.collections.grades import check_irrelevant_grade
from rerank_ray.retrieval.searcher import detect_collection_language
from rerank_ray.storage.sharded_column import ShardedColumn
from tests.collections.helpers import make_source, read_tables
from tests.curate.test_source_columns import write_table


@pytest.mark.parametrize("extension", ["parquet", "jsonl", "csv"])
def test_null_answers_are_unjudged_and_empty_answers_are_negatives(tmp_path, extension):
    rows = [
        {"question": f"question {answers}", "candidates": ["first text", "second text"], "answers": answers}
        for answers in ([1], [], None)
    ]
    tables = read_tables(path=write_table(tmp_path / f"a.{extension}", rows))
    assert tables["qrels"]["score"].to_pylist() == [0, 1, 0, 0]
    assert tables["excluded"]["reason"].to_pylist() == ["queries without judgments"]


def test_candidates_is_a_role_name(tmp_path):
    path = write_table(tmp_path / "a.jsonl", [{"question": "a query", "options": ["a b", "c d"], "answers": [1]}])
    assert read_tables(path=path, columns={"candidates": "options"})["qrels"]["score"].to_pylist() == [0, 1]


def test_list_grades_that_start_at_one_are_an_error(tmp_path):
    path = write_table(tmp_path / "a.jsonl", [{"query": "a query", "docs": ["a b", "c d"], "labels": [1, 5]}])
    with pytest.raises(UserError, match="the lowest grade is 1"):
        check_irrelevant_grade(read_tables(path=path), make_source(path=path).layout)


def test_label_map_applies_to_rounded_mean_grades(tmp_path):
    rows = [{"query": "a query", "passage": f"text {grade}", "relevance": grade} for grade in (1, 1.33, 2.67, 3)]
    tables = read_tables(path=write_table(tmp_path / "a.csv", rows), labels={1: 0, 3: 1})
    assert tables["qrels"]["score"].to_pylist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("queries", "expected"), [([], "pl"), (["annual leave"], "en")])
def test_language_is_that_of_the_documents_if_there_are_no_queries(tmp_path, queries, expected):
    documents = ShardedColumn.write_texts(pa.array(["Wniosek składa się w kadrach."]), f"{tmp_path}/corpus")
    collection = SimpleNamespace(documents=documents, queries=pa.table({"text": pa.array(queries, pa.string())}))
    assert detect_collection_language(collection) == expected
