"""One split for a query across curate and distill."""

import random
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import rerank_ray
from rerank_ray import UserError
from rerank_ray.distill.split_assignment import Usage, choose_splits, merge_usages
from rerank_ray.planning import plan_stages, prepare_run
from tests.support.data import generate_sentence, read_rows, write_jsonl

ROW_COUNT = 80
REJECTED_COUNT = 5
SUFFIX = " ещё"  # makes a near duplicate


@pytest.fixture(scope="module")
def faq_rows():
    rng = random.Random(0)
    # Every text has the word "общий", so that every query has candidates.
    rows = [
        {
            "topic": f"t{index % 20}",
            "question": f"{generate_sentence(rng, 10)} общий",
            "answer": f"{generate_sentence(rng)} общий",
        }
        for index in range(ROW_COUNT)
    ]
    for row in rows:
        row["answer"] += f" {row['question']}"  # a validation query needs a retrieved positive
    for row in rows[:REJECTED_COUNT]:
        row["answer"] += " https://example.com"
    return rows


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, faq_rows):
    directory = tmp_path_factory.mktemp("splits")
    faq_path = write_jsonl(directory / "faq.jsonl", faq_rows)
    copies = [row | {"question": row["question"].upper() + SUFFIX} for row in faq_rows]
    collections = {"faq": faq_path, "copies": write_jsonl(directory / "copies.jsonl", copies), "own": "dataset/train"}
    return {
        "output": str(directory / "out"),
        "curate": {
            "sources": {"faq": {"kind": "qa", "path": faq_path, "columns": {"group": "topic"}}},
            "steps": {"drop_urls": True, "val_share": 0.2, "test_share": 0.2},
        },
        "distill": {"collections": collections, "teacher": None, "list_size": 2, "val_share": 0.3},
    }


@pytest.fixture(scope="module")
def build(cluster, recipe):
    summary = rerank_ray.build(recipe)["distill"]
    curated_queries = {"train": set(), "val": set(), "test": set()}
    for row in read_rows(f"{recipe['output']}/dataset"):
        curated_queries[row["split"]].add(row["query"])
    assert all(curated_queries.values())
    return SimpleNamespace(counts=summary["collections"], curated_queries=curated_queries)


def read_list_queries(recipe, split, collection):
    """Return the queries of a collection's lists, with near duplicates restored to their originals."""
    urls = prepare_run(recipe, [], None, None)[1].output.list_published_files("distill", f"lists/{split}")
    rows = pq.read_table(urls).to_pylist()
    return {row["query"].lower().removesuffix(SUFFIX) for row in rows if row["collection"] == collection}


@pytest.mark.parametrize("collection", ["faq", "copies"])
@pytest.mark.parametrize("split", ["train", "val"])
def test_lists_have_exactly_the_queries_of_the_curated_split(recipe, build, split, collection):
    assert read_list_queries(recipe, split, collection) == build.curated_queries[split]


def test_curated_training_split_is_validated_on_the_curated_validation_split(recipe, build):
    assert read_list_queries(recipe, "train", "own") == build.curated_queries["train"]
    assert read_list_queries(recipe, "val", "own (val)") == build.curated_queries["val"]
    assert not read_list_queries(recipe, "val", "own") | read_list_queries(recipe, "train", "own (val)")


def test_dropped_queries_are_counted(build):
    test_count = len(build.curated_queries["test"])
    assert {reason: count for reason, count in build.counts["faq"].items() if "moved" not in reason} == {
        "lists": ROW_COUNT - test_count - REJECTED_COUNT,
        "queries dropped for matching a test query of curate": test_count,
        "queries dropped for being rejected by curate from a source with a group": REJECTED_COUNT,
    }


def test_distill_depends_on_curate_without_reading_its_output_as_a_collection(recipe, tmp_path):
    overrides = [f"output={tmp_path}", "distill.collections.own=null"]
    fingerprints = set()
    for share in (0.1, 0.2):
        _, stage = plan_stages(*prepare_run(recipe, [*overrides, f"curate.steps.val_share={share}"], None, None), None)
        fingerprints.add(stage.fingerprint)
    assert len(fingerprints) == 2
    with pytest.raises(UserError, match="distill needs the output of curate"):
        plan_stages(*prepare_run(recipe, overrides, "distill", None), "distill")


def test_sample_mode_does_not_drop_the_queries_beyond_its_cap(recipe):
    assert prepare_run(recipe, [], None, None)[0].get_grouped_source_names() == ["faq"]
    assert prepare_run(recipe, [], None, 10)[0].get_grouped_source_names() == []


@pytest.mark.parametrize(
    ("usage", "expected_splits", "expected_reason"),
    [
        (0, ["train", "val"], None),
        (Usage.TRAIN, ["train", "train"], "moved to training"),
        (Usage.VAL, ["val", "val"], "moved to validation"),
        (Usage.TRAIN | Usage.REJECTED_FROM_GROUP, ["train", "train"], "moved to training"),
        (Usage.REJECTED_FROM_GROUP, [None, None], "rejected by curate"),
        (Usage.TRAIN | Usage.VAL, [None, None], "both a training and a validation query"),
        (Usage.TRAIN | Usage.TEST, [None, None], "a test query"),
        (Usage.EVALUATION | Usage.TEST, [None, None], "an evaluation query"),
    ],
)
def test_usage_overrides_the_sampled_split(usage, expected_splits, expected_reason):
    splits = choose_splits(np.full(2, usage, np.uint8), np.array([False, True]), has_validation=True)
    assert np.where(splits.is_dropped, None, np.where(splits.is_validation, "val", "train")).tolist() == expected_splits
    counts = [(expected_reason in reason, count) for reason, count in (+splits.counts).items()]
    assert counts == ([(True, expected_splits.count(None) or 1)] if expected_reason else [])


def test_curated_validation_query_is_dropped_without_validation_lists():
    splits = choose_splits(np.array([Usage.VAL, 0], np.uint8), np.zeros(2, bool), has_validation=False)
    assert (splits.is_dropped.tolist(), splits.is_validation.tolist()) == ([True, False], [False, False])


def test_queries_with_the_same_key_share_their_usages():
    usages = merge_usages(np.array([Usage.VAL, 0, 0, Usage.TEST], np.uint8), np.array([7, 3, 7, 7]))
    assert usages.tolist() == [Usage.VAL | Usage.TEST, 0, Usage.VAL | Usage.TEST, Usage.VAL | Usage.TEST]
