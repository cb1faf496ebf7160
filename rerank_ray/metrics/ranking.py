"""Ranking metrics computed by trec_eval, under MTEB's names."""

from collections.abc import Iterable, Mapping

import numpy as np
import pytrec_eval

CUTOFFS = (1, 3, 5, 10, 20, 100, 1000)
_TREC_MEASURES = {"ndcg": "ndcg_cut", "map": "map_cut", "recall": "recall", "precision": "P", "hit_rate": "success"}


def group_by_query[Value](
    query_ids: Iterable[str], document_ids: Iterable[str], values: Iterable[Value]
) -> dict[str, dict[str, Value]]:
    """Return `{query_id: {document_id: value}}`, the format of qrels and runs. A repeated pair keeps its last value."""
    values_by_query: dict[str, dict[str, Value]] = {}
    for query_id, document_id, value in zip(query_ids, document_ids, values, strict=True):
        values_by_query.setdefault(str(query_id), {})[document_id] = value
    return values_by_query


def compute_per_query_metrics(
    qrels: Mapping[str, Mapping[str, int]], run: Mapping[str, Mapping[str, float]]
) -> dict[str, np.ndarray]:
    """Return each metric's value for each query of `qrels`, in order. A query that is missing from `run` scores 0."""
    cutoff_list = ",".join(map(str, CUTOFFS))
    measures = {"recip_rank", *(f"{measure}.{cutoff_list}" for measure in _TREC_MEASURES.values())}
    results = pytrec_eval.RelevanceEvaluator(qrels, measures).evaluate(run)

    def collect_values(measure: str) -> np.ndarray:
        return np.array([results[query_id][measure] if query_id in results else 0.0 for query_id in qrels])

    metrics = {}
    for name, measure in _TREC_MEASURES.items():
        for cutoff in CUTOFFS:
            metrics[f"{name}_at_{cutoff}"] = collect_values(f"{measure}_{cutoff}")
    reciprocal_ranks = collect_values("recip_rank")
    for cutoff in CUTOFFS:
        # trec_eval's reciprocal rank has no cutoff. The 0.5 keeps rounding from excluding rank `cutoff`.
        is_within_cutoff = reciprocal_ranks >= 1 / (cutoff + 0.5)
        metrics[f"mrr_at_{cutoff}"] = np.where(is_within_cutoff, reciprocal_ranks, 0.0)
    return metrics
