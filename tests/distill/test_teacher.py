"""An ensemble teacher, and the first stage's scores."""

import random
from pathlib import Path
from types import SimpleNamespace

import bm25s
import numpy as np
import pytest
import Stemmer
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rerank_ray
from rerank_ray import Reranker
from rerank_ray.distill.teacher import combine_scores
from rerank_ray.model.embedder import Embedder
from rerank_ray.planning import plan_stages, prepare_run
from tests.support.data import WORDS, read_rows, write_jsonl

DEPTH = 4
SCORES = st.floats(-100, 100, width=32).map(lambda score: round(score, 1))


def standardize(scores):
    return stats.zscore(np.array(scores, np.float64)) if len(set(scores)) > 1 else np.zeros(len(scores))


@given(st.lists(st.lists(st.tuples(SCORES, SCORES), min_size=2, max_size=6), min_size=1, max_size=4))
def test_ensemble_sums_the_scores_standardized_within_each_list(lists):
    lists = [np.array(pairs, np.float32).T for pairs in lists]
    pair_queries = np.repeat(3 * np.arange(len(lists)), [scores.shape[1] for scores in lists])
    expected = np.concatenate([standardize(first) + standardize(second) for first, second in lists])
    np.testing.assert_allclose(combine_scores(list(np.hstack(lists)), pair_queries), expected, atol=1e-5)


def test_constant_member_adds_zero():
    member_scores = [np.full(3, 0.1, np.float32), np.array([1, 2, 3], np.float32)]
    assert combine_scores(member_scores, np.zeros(3, int)) == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])


@pytest.fixture(scope="module")
def passages():
    rng = random.Random(0)
    return [" ".join(rng.sample(WORDS, 8)) + f" number{index}" for index in range(30)]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, make_tiny_model, passages):
    directory = tmp_path_factory.mktemp("ensemble")
    rng = random.Random(1)
    rows = [{"question": " ".join(rng.sample(WORDS, 5)), "answer": passage} for passage in passages]
    # Two files, so that the corpus has two shards.
    write_jsonl(directory / "qa/a.jsonl", rows[:15])
    write_jsonl(directory / "qa/b.jsonl", rows[15:])
    teacher = [make_tiny_model(), {"name": make_tiny_model(hidden_size=16), "kind": "embedding"}, "bm25"]
    collection = {"path": str(directory / "qa"), "made_queries": 0}
    distill = {"collections": {"qa": collection}, "teacher": teacher, "depth": DEPTH, "list_size": DEPTH}
    return {"output": str(directory / "out"), "precision": "fp32", "distill": distill | {"workers": 1, "val_share": 0}}


@pytest.fixture(scope="module")
def ensemble_build(cluster, recipe):
    summary = rerank_ray.build(recipe)["distill"]
    return SimpleNamespace(summary=summary, lists=read_rows(Path(recipe["output"], "lists")))


@pytest.fixture(scope="module")
def compute_bm25(passages):
    """A function from a query to the bm25s score of each passage."""
    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, **options), show_progress=False)
    return lambda query: dict(zip(passages, index.get_scores(bm25s.tokenize([query], **options)[0]), strict=True))


def test_lists_have_the_sum_of_all_members(ensemble_build, make_tiny_model, compute_bm25):
    reranker = Reranker(make_tiny_model(), precision="fp32")
    embedder = Embedder(make_tiny_model(hidden_size=16), precision="fp32")
    assert len(ensemble_build.lists) == 30
    for row in ensemble_build.lists:
        query, passages = row["query"], row["passages"]
        member_scores = [
            reranker.predict([(query, passage) for passage in passages]),
            embedder.embed(passages, "passage") @ embedder.embed([query], "query")[0],
            [compute_bm25(query)[passage] for passage in passages],
        ]
        assert row["scores"] == pytest.approx(sum(map(standardize, member_scores)), abs=2e-3)
        assert row["scores"] == sorted(row["scores"], reverse=True)


def test_first_stage_score_is_null_only_for_a_positive_outside_the_hits(ensemble_build, compute_bm25):
    null_count = 0
    for row in ensemble_build.lists:
        expected = compute_bm25(row["query"])
        min_hit_score = sorted(expected.values())[-DEPTH]
        for passage, label, score in zip(row["passages"], row["labels"], row["first_stage_scores"], strict=True):
            if score is None:
                assert label == 1
                assert expected[passage] <= min_hit_score
                null_count += 1
            else:
                assert score == pytest.approx(expected[passage], abs=1e-5)
                assert expected[passage] >= min_hit_score
    assert null_count


def test_summary_has_the_cost_of_each_member(ensemble_build, recipe):
    pair_count = sum(len(row["passages"]) for row in ensemble_build.lists)
    (stage,) = plan_stages(*prepare_run(recipe, [], None, None), None)
    text = stage.format_summary(ensemble_build.summary)
    reranker_name, embedder, _ = recipe["distill"]["teacher"]
    for name in (reranker_name, embedder["name"], "bm25"):
        assert f"Teacher {name} scored {pair_count} pairs" in text


@pytest.mark.parametrize("member_index", [0, 1])
def test_member_shares_its_cache_with_the_single_teacher(ensemble_build, recipe, member_index):
    distill = recipe["distill"] | {"teacher": recipe["distill"]["teacher"][member_index]}
    cost = rerank_ray.build(recipe | {"distill": distill})["distill"]["teacher"]
    assert (cost["scored"], cost["reused"]) == (0, sum(len(row["passages"]) for row in ensemble_build.lists))


def test_bm25_alone_keeps_its_raw_scores(cluster, recipe, compute_bm25, tmp_path):
    rerank_ray.build(recipe, [f"output={tmp_path}", "distill.teacher=bm25"])
    lists = read_rows(tmp_path / "lists")
    assert len(lists) == 30
    for row in lists:
        expected = compute_bm25(row["query"])
        assert row["scores"] == pytest.approx([expected[passage] for passage in row["passages"]], abs=1e-5)


def test_each_teacher_has_its_own_fingerprint(recipe, make_tiny_model):
    teachers = ["null", "bm25", make_tiny_model(), f"[{make_tiny_model()}, bm25]"]
    fingerprints = {
        stage.fingerprint
        for teacher in teachers
        for stage in plan_stages(*prepare_run(recipe, [f"distill.teacher={teacher}"], None, None), None)
    }
    assert len(fingerprints) == len(teachers)
