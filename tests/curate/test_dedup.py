"""Which rows count as duplicates."""

from types import SimpleNamespace

import pytest

from tests.curate.helpers import PASSAGE, QUERY, write_pair_source
from tests.support.data import run_curate

DISTINCT_ROWS = [
    (QUERY, PASSAGE.replace("подают", "не подают"), 0),  # similar text, but the opposite label
    (QUERY, "совсем другой ответ на тот же самый вопрос", 1),
    ("совсем другой вопрос с тем же самым ответом", PASSAGE, 1),
    (QUERY + " в 1С 8.2", PASSAGE, 1),
    (QUERY + " в 1С 8.3", PASSAGE, 1),
]
DUPLICATE_ROWS = [
    (QUERY, PASSAGE, 1),
    (QUERY.upper(), f" <p>{PASSAGE}</p>", "1"),
    (QUERY + "?", PASSAGE + ".", "Entailment"),
]
CONFLICTING_ROWS = [("спорный вопрос", "спорный ответ", label) for label in (1, 1, 0)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path = tmp_path_factory.mktemp("dedup_input") / "a.jsonl"
    return {"a": write_pair_source(path, DISTINCT_ROWS + DUPLICATE_ROWS + CONFLICTING_ROWS)}


@pytest.fixture(scope="module")
def dedup_run(cluster, tmp_path_factory, sources):
    summary, kept_rows, rejected_rows = run_curate(tmp_path_factory.mktemp("dedup"), sources)
    kept_pairs = {(row["query"], row["passage"]) for row in kept_rows}
    return SimpleNamespace(summary=summary, kept_pairs=kept_pairs, rejected_rows=rejected_rows)


def test_duplicates_and_label_conflicts_are_dropped(dedup_run):
    assert dedup_run.summary["dropped"] == {"label_conflict": 3, "exact_duplicate": 1, "near_duplicate": 1}


def test_rows_that_differ_in_label_side_or_number_are_kept(dedup_run):
    assert dedup_run.kept_pairs > {(query, passage) for query, passage, _ in DISTINCT_ROWS}


def test_rejected_duplicates_refer_to_a_kept_row(dedup_run):
    duplicates = [row for row in dedup_run.rejected_rows if "duplicate" in row["reason"]]
    assert all((row["kept_query"], row["kept_passage"]) in dedup_run.kept_pairs for row in duplicates)


def test_merge_numbers_drops_rows_that_differ_in_a_number(cluster, tmp_path, sources):
    summary, _, _ = run_curate(tmp_path, sources, steps={"merge_numbers": True})
    assert summary["dropped"]["near_duplicate"] > 1
