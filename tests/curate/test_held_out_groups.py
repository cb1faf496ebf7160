"""A source with a `group` column, whose test split later stages must treat as held out."""

import random
from types import SimpleNamespace

import pytest

from tests.curate.helpers import build_recipe, write_pair_source
from tests.support.data import generate_sentence, generate_word_pairs, read_rows, write_jsonl

TOPIC_COUNT = 30
ROW_COUNT = 120


@pytest.fixture(scope="module")
def topic_run(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("topics")
    rng = random.Random(0)
    # Every text has the word "общий", so that BM25 retrieves every passage for every query.
    rows = [
        {
            "topic": f"t{index // 4}",
            "question": f"{generate_sentence(rng, 4)} общий",
            "answer": f"{generate_sentence(rng)} общий",
        }
        for index in range(ROW_COUNT)
    ]
    faq_path = write_jsonl(directory / "faq.jsonl", rows)
    sources = {
        "faq": {"kind": "qa", "path": faq_path, "columns": {"group": "topic"}},
        "other": write_pair_source(directory / "pairs.jsonl", generate_word_pairs(50)),
    }
    summaries, kept_rows = build_recipe(
        directory / "output",
        sources,
        evaluate={"sets": {"faq": {"path": "held_out/faq", "depth": 1000}}},
        distill={"collections": {"same_file": faq_path}, "teacher": None},
    )
    return SimpleNamespace(
        input_rows=rows,
        split_by_query={row["query"]: row["split"] for row in kept_rows},
        evaluation=summaries["evaluate"]["sets"]["faq"],
        distilled_lists=read_rows(directory / "output/lists"),
    )


def test_rows_of_one_group_share_a_split(topic_run):
    topic_splits = {(row["topic"], topic_run.split_by_query[row["question"]]) for row in topic_run.input_rows}
    assert len(topic_splits) == TOPIC_COUNT


def test_held_out_queries_are_evaluated_against_all_passages(topic_run):
    test_query_count = sum(topic_run.split_by_query[row["question"]] == "test" for row in topic_run.input_rows)
    assert test_query_count >= 8
    assert topic_run.evaluation["queries"] == test_query_count
    assert topic_run.evaluation["candidates"] == test_query_count * ROW_COUNT


def test_distill_excludes_held_out_queries(topic_run):
    assert {topic_run.split_by_query[row["query"]] for row in topic_run.distilled_lists} == {"train", "val"}
