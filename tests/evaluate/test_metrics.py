"""Metrics and confidence intervals, checked against trec_eval and SciPy."""

import numpy as np
import pytest
from scipy import stats

from rerank_ray.formats import trec
from rerank_ray.metrics import comparison, ranking

TREC_EVAL_MEASURES = {
    "ndcg_at_10": "ndcg_cut_10",
    "map_at_1000": "map",
    "recall_at_100": "recall_100",
    "precision_at_5": "P_5",
    "mrr_at_1000": "recip_rank",
    "hit_rate_at_1": "success_1",
}


def find_file(directory, name):
    """Return the file `name`, or else one whose name starts with it."""
    path = directory / name
    return path if path.exists() else next(directory.glob(f"{name}*"))


@pytest.mark.parametrize("qrels_name", ["qrels.test", "qrels.test.with-comments"])
def test_metrics_match_trec_eval(dataset_directory, qrels_name):
    directory = dataset_directory / "trec-eval"
    qrels_columns = trec.read_file(str(find_file(directory, qrels_name)), "qrels").to_pydict()
    run_columns = trec.read_file(str(find_file(directory, "results.test")), "run").to_pydict()
    qrels = ranking.group_by_query(qrels_columns["query"], qrels_columns["document"], map(int, qrels_columns["score"]))
    run = ranking.group_by_query(run_columns["query"], run_columns["document"], run_columns["score"])
    trec_eval_output = {}
    for line in find_file(directory, "out.test.aq").read_text().splitlines():
        measure, query_id, value = line.split()[:3]
        trec_eval_output[measure, query_id] = value

    actual = ranking.compute_per_query_metrics(qrels, run)

    for metric, measure in TREC_EVAL_MEASURES.items():
        expected = [float(trec_eval_output[measure, query_id]) for query_id in qrels]
        assert actual[metric] == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def paired_values():
    """Per-query values of two systems, of which the first is better."""
    values, baseline_values = np.random.default_rng(0).random((2, 30))
    return values + 0.5, baseline_values


def test_confidence_interval_matches_scipy(paired_values):
    expected = tuple(stats.ttest_rel(*paired_values).confidence_interval())
    assert comparison.compute_paired_difference(*paired_values)["interval"] == pytest.approx(expected)


def test_interval_above_zero_gives_the_verdict_better(paired_values):
    assert comparison.compute_paired_difference(*paired_values)["verdict"] == "better"
