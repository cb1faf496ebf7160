"""`evaluate` alone on an output's trained model: the blend, the overlap with training data and the recommendation."""

import copy
import datetime
import json
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from lxml import html

from rerank_ray import Reranker
from rerank_ray.evaluate.summary import format_recommendation, format_summary, list_gain_failures
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.model.calibration import Calibration
from rerank_ray.model.scoring_config import ScoringConfig
from rerank_ray.report.page import render_page
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory, StageResult
from tests.evaluate.helpers import CORPUS, QUERIES, run_evaluate, write_beir_set
from tests.support.data import generate_sentence, write_jsonl

# The probability of any logit of the tiny model is about 0.1, and above the threshold.
SCORING_CONFIG = ScoringConfig(0.4, Calibration(logit_scale=1e-4, logit_bias=-2.1972, threshold=0.05))
_rng = random.Random(0)
QUESTIONS = [generate_sentence(_rng, 10, "abcdefghijklmnop") for _ in range(30)]
QUESTION_INDICES_BY_FILE = {
    "curate": {
        "dataset/train/part-00000.parquet": [0, 0, 1],
        "dataset/lists/train-00000.parquet": [1, 2],
        "dataset/val/part-00000.parquet": [4],
        "dataset/test/part-00000.parquet": [5],
        "dataset/lists/test-00000.parquet": [6],
    },
    "distill": {"lists/train-00-00000.parquet": [3], "lists/val-00-00000.parquet": [7]},
}


def publish_stages(output_directory, model_directory):
    """Publish the files that curate, distill and train would, without running them."""
    output = OutputDirectory(str(output_directory))
    with output.hold_lease():
        for stage_name in ("curate", "distill", "train"):
            staging_directory = output.prepare_stage_directories(stage_name, "0").staging_directory
            for path, indices in QUESTION_INDICES_BY_FILE.get(stage_name, {}).items():
                write_parquet(
                    f"{staging_directory}/{path}", pa.table({"query": [QUESTIONS[index] for index in indices]})
                )
            if stage_name == "train":
                SCORING_CONFIG.save(shutil.copytree(model_directory, Path(staging_directory, "model")))
            output.publish(stage_name, "0", StageResult(filesystem.list_files_recursively(staging_directory), {}))


@pytest.fixture(scope="module")
def evaluation(cluster, make_tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    publish_stages(directory / "output", make_tiny_model())
    # An exact copy, one in upper case and one with a suffix, then questions as they are.
    queries = [QUESTIONS[0], QUESTIONS[1].upper(), f"{QUESTIONS[2]} pls", *QUESTIONS[3:]]
    rows = [{"question": query, "context": f"on {query[:20]}"} for query in queries]
    labelled_rows = [
        {"query": query, "passage": passage, "label": label, "source": source}
        for query, source in zip(QUESTIONS[:3], "aab", strict=True)
        for label, passage in enumerate([f"not {query[:3]}", query[:20]])
    ]
    sets = {
        "overlapping": write_jsonl(directory / "overlapping.jsonl", rows),
        "training": write_jsonl(directory / "training.jsonl", labelled_rows),
        "disjoint": write_beir_set(directory / "disjoint"),
    }
    models = {"trained": "trained", "base": make_tiny_model(), "pairs": make_tiny_model()}
    return run_evaluate(directory / "output", sets, models=models)


@pytest.fixture(scope="module")
def page(evaluation):
    return html.fromstring((evaluation.output_directory / "report.html").read_text())


def test_blended_run_has_the_scores_of_reranker_rank(evaluation):
    first_stage_scores = evaluation.read_run_scores("disjoint", "first_stage")
    blended_scores = evaluation.read_run_scores("disjoint", "blended")
    hits = Reranker(evaluation.output_directory / "model", precision="fp32").rank(
        QUERIES["q1"],
        list(CORPUS.values()),
        first_stage_scores=[first_stage_scores["q1", document_id] for document_id in CORPUS],
    )
    actual = [blended_scores["q1", list(CORPUS)[hit["corpus_id"]]] for hit in hits]
    assert actual == pytest.approx([hit["score"] for hit in hits], abs=1e-3)


def test_blend_is_in_the_results_the_summary_and_the_report(evaluation, page):
    results = json.loads((evaluation.output_directory / "evaluation/results.json").read_text())
    assert results["overlapping"]["blended"]["ndcg_at_10"] > results["overlapping"]["trained"]["ndcg_at_10"]
    assert "auc" not in results["training"]["blended"]
    assert "blended is better than trained" in evaluation.stdout
    assert "blended is trained with the first stage at weight 0.4." in page.text_content()


def test_saved_calibration_and_threshold_are_evaluated_and_reported(evaluation, page):
    probabilities = evaluation.summary["sets"]["training"]["probabilities"]
    assert list(probabilities) == ["trained"]
    assert probabilities["trained"]["calibration_error"] == pytest.approx(0.5 - 0.1, abs=1e-3)
    results = evaluation.summary["results"]["training"]
    assert (results["trained"]["f1"], results["base"]["f1"]) == (0.66667, 0)  # the logits are negative
    assert results["trained"]["auc"] == results["base"]["auc"]
    expected = "At its threshold of 0.05, 100% of the queries with a relevant candidate get a passage, and 0%"
    assert expected in evaluation.stdout
    assert expected in page.text_content()


def test_only_duplicates_of_training_queries_are_counted(evaluation):
    sets = evaluation.summary["sets"]
    counts = {name: details.get("training_overlap", {}).get("queries") for name, details in sets.items()}
    assert counts == {"overlapping": 4, "training": 3, "disjoint": None}


def test_overlap_is_stated_beside_the_recommendation(evaluation, page):
    expected = "overlapping: trained was trained on 4 of the 30 queries"
    assert expected in format_recommendation(evaluation.summary)
    assert expected in page.get_element_by_id("recommendation").text_content()


def test_gain_on_training_queries_does_not_pass_require_gain(evaluation):
    summary = copy.deepcopy(evaluation.summary)
    for details in summary["sets"].values():
        for comparison in details["comparisons"]:
            comparison["verdict"] = "better"
    failures = list_gain_failures(summary)
    assert {failure.partition(":")[0] for failure in failures} == {"overlapping", "training"}
    assert "trained was trained on 3 of the 3 queries" in failures[-1]


def test_recommendation_opens_the_summary_and_the_report(evaluation, page):
    headline = evaluation.summary["recommendation"]["headline"]
    assert evaluation.stdout.split("\n\n")[1].startswith(f"Recommendation: {headline}")
    assert page.get_element_by_id("verdict").text_content().strip().startswith(headline)


def test_recommendation_names_the_models_and_the_date(evaluation, page, make_tiny_model):
    date = datetime.date.fromisoformat(evaluation.summary["date"])
    assert abs((date - datetime.date.today()).days) <= 1
    expected = f"Evaluated on {date}; trained is model/; base is {make_tiny_model()}"
    assert expected in format_recommendation(evaluation.summary)
    assert expected in page.get_element_by_id("recommendation").text_content()


def test_model_with_the_starting_weights_is_recognized(evaluation):
    assert "trained gives the same scores as the starting model." in evaluation.summary["recommendation"]["reasons"]


def test_no_depth_exceeds_the_candidate_count(evaluation, page):
    assert list(evaluation.summary["sets"]["overlapping"]["by_depth"]["trained"]) == ["10", "20", "30"]
    assert [header for header in page.xpath("//th/text()") if header.startswith("recall")] == ["recall@20"]


def test_latency_of_a_few_queries_has_no_percentile(evaluation, page):
    assert evaluation.summary["sets"]["overlapping"]["by_depth"]["trained"]["30"].keys() == {
        "ndcg_at_10",
        "median_ms",
        "queries",
    }
    assert "95% ms" not in evaluation.stdout + page.text_content()


def test_model_named_pairs_does_not_overwrite_the_pair_count(evaluation):
    details = evaluation.summary["sets"]["training"]
    assert details["pairs_by_source"] == {"a": 4, "b": 2}
    assert details["by_source"]["a"]["pairs"] == details["by_source"]["a"]["base"]


def test_summary_without_the_optional_keys_is_printed_and_rendered(evaluation):
    summary = copy.deepcopy(evaluation.summary)
    for key in ("recommendation", "models", "date", "blend"):
        del summary[key]
    for set_name, details in summary["sets"].items():
        del details["depth"], summary["results"][set_name]["pairs"]
        details.pop("training_overlap", None)
        details["pairs_per_second"].pop("pairs")
        for source, pair_count in details.pop("pairs_by_source", {}).items():
            details["by_source"][source]["pairs"] = pair_count
    assert format_recommendation(summary) is None
    assert "AUC by source" in format_summary(summary)
    assert "trained is not clearly different from base" in render_page({"evaluate": summary}, [], "")


def test_blend_of_weight_zero_has_no_printed_comparisons(evaluation):
    summary = copy.deepcopy(evaluation.summary)
    summary["blend"]["first_stage_weight"] = 0
    assert "blended is " in format_summary(evaluation.summary)
    assert "blended is " not in format_summary(summary)
