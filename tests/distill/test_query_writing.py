"""Queries that a language model writes, the teacher's filter, and the generated test set."""

import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rerank_ray
from rerank_ray import UserError
from rerank_ray.distill.generated_test_set import hold_out_documents
from rerank_ray.distill.query_generation import sample_source_documents
from rerank_ray.distill.query_prompts import QUERY_STYLES, has_passage_script, parse_query
from rerank_ray.distill.split_assignment import assign_splits, choose_sampling_keys
from rerank_ray.distill.teacher import TeacherScores, find_answered_queries
from rerank_ray.inference.text_generator import TextGenerator
from rerank_ray.pipeline import dry_run
from rerank_ray.recipe_loader import load_recipe
from rerank_ray.storage.sharded_column import ShardedColumn
from tests.support.data import generate_sentence, read_rows, write_jsonl
from tests.support.endpoint import make_completion, run_mock_endpoint
from tests.support.models import CAUSAL_MODEL

EXAMPLE = "пример запроса"
PASSAGES = [f"общее {generate_sentence(random.Random(index), 12)}" for index in range(20)]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Here is a query:\n\n1. Why is the sky blue?\n2. Other", "Why is the sky blue?"),
        ('**Search query:** "sky colour"', "sky colour"),
        ("«Почему небо синее?»", "Почему небо синее?"),
        ('"Dune" author', '"Dune" author'),
        ("3.5 mm jack", "3.5 mm jack"),
        ("What is the main idea of the passage?", None),
        ("word " * 100, None),
        ("...", None),
    ],
)
def test_query_is_parsed_from_a_reply(reply, expected):
    assert parse_query(reply) == expected


@pytest.mark.parametrize(
    ("query", "passage", "expected"),
    [
        ("leave policy", "员工应当提前两周提交休假申请", False),
        ("VPN настройка", "Настройте VPN в профиле", True),
        ("letter alpha", "The letter α is Greek", True),
    ],
)
def test_query_must_have_its_passages_script(query, passage, expected):
    assert has_passage_script(query, passage) is expected


def test_source_must_rank_near_the_top_without_grades():
    lists = [[9, 1, 2, 3, 4, 5, 6, 7], [6, 9, 8, 1, 2, 3, 4, 5], [6, 9, 8, 7, 2, 3, 4, 5], [1] * 8, [1, 2], [np.nan, 1]]
    scores = np.concatenate(lists).astype(np.float32)
    pairs = pa.table(
        {
            "query": np.repeat(np.arange(len(lists)), [len(items) for items in lists]),
            "label": np.concatenate([[1] + [np.nan] * (len(items) - 1) for items in lists]),
        }
    )
    assert find_answered_queries(pairs, TeacherScores(scores, ~np.isnan(scores), None)).tolist() == [0, 1]


def test_whole_files_and_equal_texts_are_held_out_together():
    hashes = np.random.default_rng(0).integers(2**63, size=300).astype(np.uint64)
    collection = SimpleNamespace(document_hashes=hashes, first_passage_indices=np.arange(300) // 3 * 3)
    is_held_out = hold_out_documents(collection, 1000, 0, "docs").reshape(100, 3)
    assert is_held_out.all(axis=1).sum() == is_held_out.any(axis=1).sum() == 20
    with pytest.raises(UserError, match="too few distinct passages"):
        hold_out_documents(SimpleNamespace(document_hashes=hashes[[0, 0]], first_passage_indices=None), 1, 0, "docs")


def test_files_with_the_same_first_passage_are_held_out_separately():
    hashes = np.random.default_rng(0).integers(2**63, size=300).astype(np.uint64)
    hashes[::3] = hashes[0]
    collection = SimpleNamespace(document_hashes=hashes, first_passage_indices=np.arange(300) // 3 * 3)
    assert hold_out_documents(collection, 1000, 0, "docs").reshape(100, 3).all(axis=1).sum() == 20


def test_written_queries_are_sampled_by_source_passage_unless_they_equal_another_query():
    query_keys = np.uint64([4, 3, 2, 1, 3, 1, 9])
    source_hashes = np.uint64([70, 70, 80, 80, 80])  # the last two queries are real
    assert choose_sampling_keys(query_keys, {0: source_hashes}).tolist() == [70, 70, 80, 1, 70, 1, 9]


@pytest.mark.parametrize("seed", [0, 1])
def test_validation_share_holds_for_queries_written_from_a_small_part_of_the_corpus(cluster, tmp_path, seed):
    document_hashes = np.random.default_rng(0).integers(2**64, size=10_000, dtype=np.uint64)
    source_rows, _ = sample_source_documents(document_hashes, 500, seed)
    texts = pa.chunked_array([[f"query {row}" for row in source_rows]], pa.large_string())
    queries = ShardedColumn.write_texts(texts, f"{tmp_path}/queries")
    splits = assign_splits({"made": queries}, {"made"}, {"made": document_hashes[source_rows]}, [], 0.2, seed)
    assert splits["made"].is_validation.mean() == pytest.approx(0.2, abs=0.06)


def respond(request):
    """Write five words of the passage as a query. Some styles get a bad reply instead."""
    passage = request.parse_prompt_field("Passage")
    if query := request.parse_prompt_field("Query"):
        return make_completion("Hmm") if passage == PASSAGES[0] and query.split()[-1] not in passage else None
    if request.is_test:
        return make_completion("Which city?")
    style_index = next(index for index, style in enumerate(QUERY_STYLES) if style in request.prompt)
    unrelated_query = f"общее {generate_sentence(random.Random(passage), 4)}"
    bad_replies = ["", EXAMPLE, f"english {PASSAGES.index(passage)}", "общее", unrelated_query]
    words = ["общее", *random.Random(style_index).sample(passage.split()[1:], 4)]
    return make_completion(bad_replies[style_index] if style_index < len(bad_replies) else " ".join(words))


@pytest.fixture(scope="module")
def server():
    with run_mock_endpoint(respond) as server:
        yield server


@pytest.fixture(scope="module")
def recipe(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("written")
    write_jsonl(directory / "docs/corpus.jsonl", [{"id": index, "text": text} for index, text in enumerate(PASSAGES)])
    distill = {
        "collections": {"docs": {"path": str(directory / "docs"), "made_queries": 16 * 8}},
        "teacher": server.make_settings("chat_api"),
        "query_generator": server.make_settings("chat_api"),
        "example_queries": [EXAMPLE],
        "list_size": 3,
        "depth": 10,
        "val_share": 0,
    }
    return {"output": str(directory / "out"), "distill": distill, "evaluate": {}}


@pytest.fixture(scope="module")
def build(cluster, recipe, server):
    summaries = rerank_ray.build(recipe)
    output_directory = Path(recipe["output"])
    return SimpleNamespace(
        **summaries,
        lists=read_rows(output_directory / "lists"),
        test_qrels=read_rows(output_directory / "generated_test/docs/qrels"),
        request_count=len(server.requests),
    )


def test_every_reply_is_used_or_counted(build):
    counts = build.distill["collections"]["docs (made)"]
    assert {reason: count for reason, count in counts.items() if "short" not in reason and "teacher" not in reason} == {
        "lists": 16 * 3,
        "replies without a usable query": 16,
        "queries dropped for repeating an example": 16,
        "queries dropped for not being in their passage's script": 16,
        "queries dropped as duplicates": 16,
        "queries dropped since their passage does not answer them": 16,
    }
    assert build.distill["query_generator"]["cost"]["scored"] == 20 * 8


def test_lists_have_grades_and_the_source_as_positive(build):
    assert len(build.lists) == 16 * 3
    for row in build.lists:
        assert (row["scores"][0], row["labels"][0]) == (3, 1)
        assert set(row["scores"][1:]) == {1}
        assert set(row["query"].split()) <= set(row["passages"][0].split())
        assert PASSAGES[0] not in row["passages"][1:]  # its answers are unusable


def test_held_out_documents_are_in_no_list(build):
    held_out_ids = {row["corpus-id"] for row in build.test_qrels}
    assert (len(held_out_ids), len(build.test_qrels)) == (4, 4 * 3)
    assert held_out_ids.isdisjoint(passage_id for row in build.lists for passage_id in row["passage_ids"])


def test_verdict_is_marked_as_resting_on_written_queries(build):
    assert build.evaluate["results"]["docs"]["first_stage"]["ndcg_at_10"] == 1
    assert build.evaluate["sets"]["docs"]["queries"] == 12
    assert build.evaluate["recommendation"]["headline"].endswith("This rests on model-written queries.")


def test_dry_run_gives_an_upper_bound(build, recipe, server, tmp_path, capsys):
    dry_run(recipe, [f"output={tmp_path}", "distill.test_queries=32"])
    text = capsys.readouterr().out
    assert "distill.query_generator would send text" in text
    assert "up to about 161 requests" in text
    assert "up to about 481 requests" in text
    assert len(server.requests) == build.request_count <= 161 + 481


@pytest.mark.slow
def test_repeated_stage_sends_no_request(build, recipe, server, tmp_path):
    rerank_ray.build(recipe, [f"output={tmp_path}", f"distill.store={recipe['output']}/teacher_scores"], only="distill")
    assert read_rows(tmp_path / "lists") == build.lists
    assert len(server.requests) == build.request_count


@pytest.mark.slow
def test_validation_queries_have_other_source_passages_than_training_queries(build, recipe, tmp_path):
    overrides = [f"output={tmp_path}", f"distill.store={recipe['output']}/teacher_scores", "distill.val_share=0.5"]
    rerank_ray.build(recipe, overrides, only="distill")
    training_sources, validation_sources = (
        {ids[0] for ids in pq.read_table(next(tmp_path.glob(f"lists/{split}-*")))["passage_ids"].to_pylist()}
        for split in ("train", "val")
    )
    assert training_sources.isdisjoint(validation_sources)


def test_dry_run_counts_the_queries_of_a_published_test_set(build, recipe, server, capsys):
    dry_run(recipe | {"evaluate": {"baseline": server.make_settings("rerank_api")}})
    assert "/v1/rerank: up to about 13 requests" in capsys.readouterr().out


def test_endpoint_teacher_is_neither_evaluated_by_default_nor_given_the_students_passages(recipe):
    loaded_recipe = load_recipe(recipe, ["train.model=student"])
    assert (loaded_recipe.evaluate.models, loaded_recipe.get_default_tokenizer_name()) == ({}, None)
    assert load_recipe(recipe, ["train.model=student", "distill.teacher=null"]).get_default_tokenizer_name() is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluate.sets.a=generated_test/dcs"], "no collection 'dcs'; did you mean 'docs'"),
        (
            ["evaluate.sets.a=generated_test/docs", "distill.query_generator=null", "distill.example_queries=[]"],
            "requires distill.query_generator",
        ),
        (["distill.query_generator.kind=rerank_api"], "query_generator must be"),
    ],
)
def test_invalid_generator_settings(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        dry_run(recipe, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/flan-t5-small", CAUSAL_MODEL])
def test_local_generator_truncates_only_the_passage(name):
    generator = TextGenerator({"name": name, "revision": None, "trust_remote_code": False}, "fp32", 96)
    instruction = "Write a question that this passage answers."
    token_ids = generator.tokenize_prompt(instruction, "The night train leaves at nine. " * 100)
    assert (len(token_ids) <= 96, generator.cut_short) == (True, 1)
    assert instruction in generator._tokenizer.decode(token_ids)
    passages = ["The night train to Vienna leaves at nine.", "Cats purr. " * 3]
    ((rows, replies),) = generator.iter_replies([instruction] * 2, passages, seed=0)
    assert re.search("train|Vienna", replies[rows.tolist().index(0)]), replies


@pytest.mark.slow
def test_documents_alone_get_a_verdict(cluster, make_tiny_model, tmp_path):
    corpus_path = Path(rerank_ray.__file__).parent.parent / "configs/sample/helpdesk/corpus.jsonl"
    (tmp_path / "docs").mkdir()
    for index, line in enumerate(corpus_path.read_text().splitlines()):
        (tmp_path / f"docs/{index}.txt").write_text(json.loads(line)["text"])
    distill = {
        "collections": {"docs": {"path": str(tmp_path / "docs"), "made_queries": 40}},
        "teacher": "bm25",
        "query_generator": "google/flan-t5-small",
        "test_queries": 10,
        "list_size": 4,
        "workers": 1,
    }
    recipe = {"output": str(tmp_path / "out"), "precision": "fp32", "distill": distill, "evaluate": {"workers": 1}}
    summaries = rerank_ray.build(recipe | {"train": {"model": make_tiny_model(), "lists": {"epochs": 1}}})
    assert summaries["distill"]["query_generator"]["cost"]["scored"] == 50
    assert "training_overlap" not in summaries["evaluate"]["sets"]["docs"]
    assert summaries["evaluate"]["results"]["docs"]["trained"]["recall_at_100"] > 0.5
    assert "model-written" in summaries["evaluate"]["recommendation"]["headline"]
