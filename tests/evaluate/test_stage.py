"""The evaluate stage's conventions and its errors."""

import random

import pytest

from rerank_ray import UserError
from tests.evaluate.helpers import run_evaluate, write_beir_set, write_mteb_set
from tests.support.data import WORDS, write_jsonl


@pytest.fixture(scope="module")
def evaluation(cluster, make_tiny_model, tmp_path_factory):
    """An evaluation of a model that gives every pair the same score."""
    directory = tmp_path_factory.mktemp("conventions")
    # Of the three judged queries, q2 lacks its positive and q3 has no candidates.
    candidates = {"q1": ["7", "007", "c"], "q2": ["7", "007"]}
    reversed_candidates = {query_id: ids[::-1] for query_id, ids in candidates.items()}
    rng = random.Random(0)
    easy_rows = [
        {"question": f"{first} {second}", "context": f"{first} {second} {rng.random()}"}
        for first in WORDS[:8]
        for second in WORDS[8:]
    ]
    # The query "c" has the id of the document that matches it best. "spam" has only a negative grade.
    identical_ids_path = write_beir_set(directory / "identical_ids", [("c", "7", 1), ("spam", "7", -2)])
    queries = [{"_id": "c", "text": "happy cats purr in the capital"}, {"_id": "spam", "text": "wine"}]
    write_jsonl(directory / "identical_ids/queries.jsonl", queries)
    sets = {
        "partial": write_mteb_set(directory / "partial", candidates),
        "reversed": write_mteb_set(directory / "reversed", reversed_candidates),
        "easy": write_jsonl(directory / "easy.jsonl", easy_rows),
        "identical_ids": {"path": identical_ids_path, "ignore_identical_ids": True, "depth": 1},
    }
    return run_evaluate(directory / "output", sets, models={"constant": make_tiny_model(constant=True)})


def test_candidate_order_does_not_change_metrics(evaluation):
    assert evaluation.summary["results"]["partial"] == evaluation.summary["results"]["reversed"]


def test_ties_are_ordered_by_descending_document_id(evaluation):
    # The order for q1 is c, 7, 007, so its positive has rank 2. The other two queries score 0.
    assert evaluation.summary["results"]["partial"]["constant"]["mrr_at_10"] == pytest.approx(1 / 2 / 3, abs=1e-5)


def test_positives_outside_the_candidates_lower_the_best_possible_metric(evaluation):
    assert evaluation.summary["sets"]["partial"]["best_possible"]["ndcg_at_10"] == pytest.approx(1 / 3, abs=1e-5)


def test_queries_without_candidates_are_counted(evaluation):
    assert evaluation.summary["sets"]["partial"]["queries_without_candidates"] == 1


def test_ignore_identical_ids_excludes_the_document_with_the_query_id(evaluation):
    assert list(evaluation.read_run_scores("identical_ids", "first_stage")) == [("c", "7"), ("spam", "d d")]


def test_model_worse_than_first_stage_is_reported(evaluation):
    assert "constant is WORSE than the first stage" in evaluation.stdout


def test_candidate_outside_the_corpus_raises_user_error(cluster, tmp_path):
    path = write_mteb_set(tmp_path / "mteb", {"q1": ["7", "07"]})
    with pytest.raises(UserError, match="the candidate '07' is not in the corpus"):
        run_evaluate(tmp_path / "output", {"invalid": path})


def test_ambiguous_subset_raises_user_error(cluster, tmp_path):
    path = write_mteb_set(tmp_path / "mteb", {"q1": ["7"]}, ("ru-", "pl-"))
    with pytest.raises(UserError, match="several subsets; set `subset` to one of pl, ru"):
        run_evaluate(tmp_path / "output", {"invalid": path})


def test_missing_split_raises_user_error(cluster, tmp_path):
    path = write_beir_set(tmp_path / "beir")
    with pytest.raises(UserError, match="no qrels for the split 'dev'"):
        run_evaluate(tmp_path / "output", {"invalid": {"path": path, "split": "dev"}})


def test_qrels_that_match_no_document_raise_user_error(cluster, tmp_path):
    path = write_beir_set(tmp_path / "beir", [("q1", "x", 1)])
    with pytest.raises(UserError, match="no judged document is in the corpus"):
        run_evaluate(tmp_path / "output", {"invalid": path})


def test_non_integer_grade_raises_user_error(cluster, tmp_path):
    path = write_beir_set(tmp_path / "beir", [("q1", "7", "high")])
    with pytest.raises(UserError, match="line 2: a grade must be a whole number"):
        run_evaluate(tmp_path / "output", {"invalid": path})


def test_conflicting_document_ids_raise_user_error(cluster, tmp_path):
    path = write_beir_set(tmp_path / "beir")
    corpus_path = write_jsonl(tmp_path / "corpus.jsonl", [{"id": "a", "text": "x"}, {"id": "a", "text": "y"}])
    with pytest.raises(UserError, match="two documents with different texts have the id 'a'"):
        run_evaluate(tmp_path / "output", {"invalid": {"path": path, "corpus": corpus_path}})
