"""Keys of JSON Lines that first appear after the sample that the driver reads."""

import pytest

from rerank_ray import UserError, build
from rerank_ray.formats import json_columns
from rerank_ray.formats.tables import TableSource
from tests.collections.helpers import make_source, parse_advice, read_tables
from tests.curate.test_source_columns import read_source
from tests.support.data import write_jsonl

TRIPLET = {"query": "a query", "positive": "a positive", "negative_1": "a negative"}
FAQ_ROW = {"question": "a question", "answer": "an answer"}


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(json_columns, "MAX_SAMPLE_CHARACTERS", 200)


def write_late_keys(tmp_path, row, **late_fields):
    return write_jsonl(tmp_path / "a.jsonl", [row] * 20 + [row | late_fields])


def test_driver_samples_a_file_once_and_workers_read_a_late_title(tmp_path, monkeypatch):
    rows = [{"_id": f"d{index}", "text": "a text"} for index in range(20)]
    path = write_jsonl(tmp_path / "corpus.jsonl", [*rows, {"_id": "d20", "title": "Title", "text": "text", "url": "a"}])
    (task,) = make_source(corpus=path).layout.read_tasks
    assert task.fragment.table.column_names == ("_id", "text")

    monkeypatch.delattr(json_columns, "read_lines")
    tables = read_tables(corpus=path)
    assert tables["corpus"]["text"].to_pylist() == ["a text"] * 20 + ["Title text"]
    assert tables["notes"]["text"].to_pylist() == [
        f"{path}, line 21: the key 'title' first appears here, and is read as title.",
        f"{path}, line 21: the key 'url' first appears here, and is unused.",
    ]


def test_late_key_in_columns_is_read(tmp_path):
    path = write_late_keys(tmp_path, TRIPLET, other="a late negative")
    source = {"kind": "lists", "path": path, "columns": {"negatives": ["negative_1", "other"]}}
    assert ("a query", "a late negative", 0) in read_source(source)


@pytest.mark.parametrize("key", ["human_label", "negatives", "context", "query"])
def test_late_key_that_may_change_the_meaning_stops_with_working_advice(tmp_path, key):
    source = {"kind": "qa", "path": write_late_keys(tmp_path, FAQ_ROW, **{key: "0"})}
    with pytest.raises(UserError, match=f"line 21: the key '{key}' first appears here") as error:
        read_source(source)
    assert len(read_source(source | parse_advice(error, "ignore_columns"))) == 21


def test_curate_reads_late_negatives_and_reports_late_keys(cluster, tmp_path, capsys):
    path = write_late_keys(tmp_path, TRIPLET, negative_2="a late negative", url="a")
    summaries = build({"output": f"{tmp_path}/output", "curate": {"sources": {"a": {"kind": "lists", "path": path}}}})
    assert summaries["curate"]["kept"] == 3
    assert f"a: {path}, line 21: the key 'url' first appears here, and is unused." in capsys.readouterr().out


@pytest.mark.parametrize(("late_fields", "max_characters"), [({}, 10**6), ({}, 70_000), ({"url": "a"}, 10**6)])
def test_sample_covers_the_records_after_the_first_thousand(tmp_path, monkeypatch, late_fields, max_characters):
    monkeypatch.setattr(json_columns, "MAX_SAMPLE_CHARACTERS", max_characters)
    path = write_jsonl(tmp_path / "a.jsonl", [FAQ_ROW] * 2000 + [FAQ_ROW | late_fields])
    table = json_columns.detect_json_columns(TableSource(path, "jsonl", ()), [])
    assert table.column_names == (*FAQ_ROW, *late_fields)
    assert table.is_sampled == (max_characters < 10**6)
