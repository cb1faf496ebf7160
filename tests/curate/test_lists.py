"""Sources of kind `lists`."""

import random
from types import SimpleNamespace

import pytest

from rerank_ray.formats.list_rows import parse_list_row
from tests.curate.helpers import build_recipe
from tests.support.data import generate_sentence, write_jsonl

EXPECTED_SCORES_BY_FORMAT = {"triplet": [1, 0, 0], "tuple": [1, 0, 0], "labelled": [2, 0, 0], "flag": [3, -1, -2]}


def make_list_rows(list_format, query, positive, negatives):
    """Return the input rows that represent one list, with two `negatives`, in `list_format`."""
    first_negative, second_negative = negatives
    return {
        "triplet": [{"anchor": query, "positive": positive, "negative": negative} for negative in negatives],
        "tuple": [{"query": query, "answer": positive, "negative_1": first_negative, "negative_2": second_negative}],
        "labelled": [{"query": query, "docs": [first_negative, positive, second_negative], "labels": [0, 2, 0]}],
        "flag": [{"query": query, "pos": [positive], "neg": negatives, "pos_scores": [3], "neg_scores": [-1, -2]}],
    }[list_format]


@pytest.fixture(scope="module")
def list_run(cluster, tmp_path_factory, make_tiny_model):
    """Curate 30 lists in each format and one malformed list, and train on them."""
    directory = tmp_path_factory.mktemp("lists")
    rng = random.Random(0)
    rows_by_format = {list_format: [] for list_format in EXPECTED_SCORES_BY_FORMAT}
    expected_lists = {}
    for _ in range(30):
        for list_format, scores in EXPECTED_SCORES_BY_FORMAT.items():
            query, positive, negative = generate_sentence(rng, 4), generate_sentence(rng), generate_sentence(rng)
            negatives = [negative, f"{negative}."]  # near duplicates, of which a `pairs` source would keep one
            rows_by_format[list_format] += make_list_rows(list_format, query, positive, negatives)
            expected_lists[query] = ([positive, *negatives], scores)
    rows_by_format["flag"].append({"query": "q", "pos": ["a"], "neg": ["b"], "pos_scores": [1], "neg_scores": [1, 2]})
    sources = {
        list_format: {"kind": "lists", "path": write_jsonl(directory / f"{list_format}.jsonl", rows)}
        for list_format, rows in rows_by_format.items()
    }
    train = {"model": make_tiny_model(), "lists": {"loss": {"margin_mse": 1, "infonce": 1}, "max_steps": 3}}
    summaries, kept_rows = build_recipe(directory / "output", sources, steps={"max_class_ratio": 1}, train=train)
    lists = [row for row in kept_rows if row["split"] == "lists"]
    return SimpleNamespace(summaries=summaries, lists=lists, expected_lists=expected_lists)


def test_only_malformed_lists_and_exact_duplicates_are_dropped(list_run):
    # The two triplets of each list repeat its positive.
    assert list_run.summaries["curate"]["dropped"] == {"malformed": 1, "exact_duplicate": 30}


def test_every_format_yields_complete_lists_sorted_by_score(list_run):
    assert {row["query"]: (row["passages"], row["scores"]) for row in list_run.lists} == list_run.expected_lists


def test_every_format_yields_labels_from_0_to_1(list_run):
    assert {tuple(row["labels"]) for row in list_run.lists} == {(1, 0, 0)}


def test_model_trains_on_curated_lists(list_run):
    step_count, lists_per_step, list_size = 3, 8, 3
    assert list_run.summaries["train"]["lists"]["pairs"] == step_count * lists_per_step * list_size


def test_top_scored_passage_is_the_positive_of_an_unlabelled_list():
    assert parse_list_row({"passages": ["a", "b"], "labels": ["-2.5", "-0,5"]}) == [("a", 0, -2.5), ("b", 1, -0.5)]


def test_non_numeric_score_raises_value_error():
    with pytest.raises(ValueError, match="must be numbers"):
        parse_list_row({"passages": ["a"], "scores": ["high"]})
