"""The written dataset, its `stats.json` and its card."""

import json
import random
from types import SimpleNamespace

import datasets
import pytest

from tests.curate.helpers import write_pair_source
from tests.support.data import generate_sentence, run_curate

ROW_COUNTS = [0, 1, 100]


def load_dataset(output_directory):
    return datasets.load_dataset(str(output_directory / "dataset"), cache_dir=str(output_directory / "cache"))


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    """The result of curating a non-commercial source that has only positives, by its row count."""
    runs = {}
    for row_count in ROW_COUNTS:
        directory = tmp_path_factory.mktemp("dataset_output")
        rng = random.Random(0)
        rows = [(generate_sentence(rng), generate_sentence(rng) + " <img src=x> | *", 1) for _ in range(row_count)]
        source = write_pair_source(directory / "a.jsonl", rows, licence="CC BY-NC 4.0")
        summary, _, _ = run_curate(directory, {"a": source}, rules="strict")
        card = (directory / "dataset/README.md").read_text()
        runs[row_count] = SimpleNamespace(row_count=row_count, directory=directory, summary=summary, card=card)
    return runs


@pytest.fixture(params=ROW_COUNTS)
def run(request, runs):
    return runs[request.param]


def test_class_balance_keeps_all_rows_of_a_single_class(run):
    assert run.summary["kept"] == run.row_count


def test_stats_json_equals_the_summary(run):
    assert json.loads((run.directory / "dataset/stats.json").read_text()) == run.summary


def test_card_names_non_commercial_sources(run):
    assert "Non-commercial: a." in run.card


def test_card_contains_no_html_from_the_rows(run):
    assert "<img" not in run.card


@pytest.mark.parametrize(
    ("row_count", "expected_split_sizes"), [(1, {"train": 1}), (100, {"train": 80, "val": 10, "test": 10})]
)
def test_load_dataset_reads_the_splits_and_columns(runs, row_count, expected_split_sizes):
    dataset = load_dataset(runs[row_count].directory)
    assert dataset.num_rows == expected_split_sizes
    assert dataset["train"].column_names == ["query", "passage", "label", "source"]


def test_load_dataset_does_not_return_cached_rows_after_a_rebuild(cluster, tmp_path):
    rng = random.Random(0)
    for row_count in (100, 200):
        rows = [(generate_sentence(rng), generate_sentence(rng), 1) for _ in range(row_count)]
        run_curate(tmp_path, {"a": write_pair_source(tmp_path / "a.jsonl", rows)})
        assert sum(load_dataset(tmp_path).num_rows.values()) == row_count
