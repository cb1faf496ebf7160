import bm25s
import pyarrow as pa
import pytest

from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.train.source_lists import group_pairs_by_query, search_validation_lists


def test_pairs_are_grouped_by_query_with_positives_first():
    pairs = pa.table({"query": ["b", "a", "b", "a"], "passage": ["w", "x", "y", "z"], "label": [0.0, 0.0, 1.0, 1.0]})
    assert group_pairs_by_query(pairs).to_pylist() == [
        {"query": "a", "passages": ["z", "x"], "labels": [1, 0]},
        {"query": "b", "passages": ["y", "w"], "labels": [1, 0]},
    ]


def test_validation_lists_are_the_hits_of_bm25():
    positives = {"red fox": "red dog barn", "blue cat": "green fish"}  # the second shares no term with its query
    other_passages = ["red fox den", "fox trap", "blue cat", "old barn"]
    table = pa.table({"query": list(positives), "passage": list(positives.values())})
    (validation_list,) = search_validation_lists(table, pa.array(other_passages, TEXT)).to_pylist()

    passages = [*positives.values(), *other_passages]
    reference = bm25s.BM25()
    reference.index([passage.split() for passage in passages], show_progress=False)
    expected = {
        text: score for text, score in zip(passages, reference.get_scores(["red", "fox"]), strict=True) if score
    }
    actual = dict(zip(validation_list["passages"], validation_list["first_stage_scores"], strict=True))
    assert actual == pytest.approx(expected)
    assert validation_list["labels"] == [passage == "red dog barn" for passage in validation_list["passages"]]
