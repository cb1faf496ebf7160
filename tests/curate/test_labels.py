"""Conversion of labels to numbers."""

import random
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rerank_ray import UserError
from rerank_ray.curate.labels import read_labels
from rerank_ray.curate.settings import SourceSettings
from tests.support.data import generate_sentence, run_curate, write_pairs

EXPECTED_LABELS_BY_SOURCE = {
    "class_names": {"0": 0, "1": 1, "2": 1},
    "graded": {"3,0": 1, "2,9": 0},
    "mixed_spellings": {"1": 1, "Not Entailment": 0, "０．２５": 0.25, "TRUE": 1, "0": 0},
    "mapped": {"0": 1, "2": 0},
}


def make_rows(rng, labels):
    """Each row's passage is its raw label, so that the output shows what the label became."""
    return [(generate_sentence(rng), str(label), label) for label in labels]


def read_pair_labels(values, class_names=(), **settings):
    return read_labels(pa.array(values), SourceSettings(kind="pairs", **settings), class_names).tolist()


@pytest.fixture(scope="module")
def label_run(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    rng = random.Random(0)
    premises, hypotheses, labels = zip(*make_rows(rng, [0, 1, 2, -1]), strict=True)
    dataset = datasets.Dataset.from_dict({"premise": premises, "hypothesis": hypotheses, "label": labels})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["contradiction", "neutral", "entailment"]))
    dataset.to_parquet(directory / "class_names.parquet")
    (directory / "graded.csv").write_text(f"{generate_sentence(rng)};3,0;3,0\n{generate_sentence(rng)};2,9;2,9\n")
    write_pairs(directory / "mixed/a.jsonl", make_rows(rng, ["1", "Not Entailment", "０．２５", "TRUE"]))
    pq.write_table(
        pa.table({"query": [generate_sentence(rng)], "passage": [0], "label": [0]}), directory / "mixed/b.parquet"
    )
    mapped_path = write_pairs(directory / "mapped.jsonl", make_rows(rng, [0, 2, "neutral"]))
    sources = {
        "class_names": {"kind": "nli", "path": str(directory / "class_names.parquet")},
        "graded": {"kind": "graded", "path": str(directory / "graded.csv"), "threshold": 3},
        "mixed_spellings": {"kind": "pairs", "path": str(directory / "mixed")},
        "mapped": {"kind": "nli", "path": mapped_path, "labels": {0: 1, 2: 0, "neutral": None}},
    }
    summary, kept_rows, _ = run_curate(directory / "output", sources)
    return SimpleNamespace(summary=summary, kept_rows=kept_rows)


@pytest.mark.parametrize("source_name", EXPECTED_LABELS_BY_SOURCE)
def test_labels_are_converted_to_numbers(label_run, source_name):
    actual = {row["passage"]: row["label"] for row in label_run.kept_rows if row["source"] == source_name}
    assert actual == EXPECTED_LABELS_BY_SOURCE[source_name]


def test_unknown_and_ignored_labels_are_dropped(label_run):
    assert label_run.summary["dropped"] == {"unknown_label": 1, "ignored_label": 1}


def test_nli_source_with_only_unmapped_numbers_raises_user_error(cluster, tmp_path):
    path = write_pairs(tmp_path / "numbers.jsonl", make_rows(random.Random(0), [0, 2]))
    with pytest.raises(UserError, match=r"numbers.jsonl.*none of its labels is known. Found: '0', '2'"):
        run_curate(tmp_path / "output", {"unmapped": {"kind": "nli", "path": path}})


def test_class_names_take_precedence_over_class_indices():
    assert read_pair_labels(["0", "1"], ["relevant", "irrelevant"]) == [1, 0]


def test_unrecognized_class_name_is_an_unknown_label():
    assert np.isnan(read_pair_labels(["0"], ["cats", "dogs"])).all()


def test_punctuation_labels_can_be_mapped():
    actual = read_pair_labels(["+", "-", "1", "junk"], labels={"+": 1, "-": 0})
    assert actual == pytest.approx([1, 0, 1, np.nan], nan_ok=True)
