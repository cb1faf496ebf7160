"""Evaluate each shard of a set in a task, and merge the results, which have nothing for each candidate."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray

from rerank_ray.evaluate import breakdowns, query_metrics
from rerank_ray.evaluate.candidates import Candidates, CandidateSet
from rerank_ray.evaluate.evaluator import MetricSums, RankingEvaluator, sum_metrics
from rerank_ray.evaluate.probabilities import ProbabilityTotals, sum_probabilities
from rerank_ray.evaluate.settings import BASE, BASELINE, BLENDED, FIRST_STAGE
from rerank_ray.evaluate.summary_types import Blend
from rerank_ray.model.blend import blend_scores
from rerank_ray.model.calibration import Calibration
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

SAME_MODEL_TOLERANCE = 1e-4  # in logits


class ScoredSet(NamedTuple):
    candidates: CandidateSet
    reranker_scores: Mapping[str, ShardedColumn]  # by system
    blend: Blend | None

    def list_systems(self) -> list[str]:
        return [FIRST_STAGE, *self.reranker_scores, *([BLENDED] if self.blend else [])]

    def read_shard(self, shard_index: int) -> tuple[Candidates, dict[str, np.ndarray]]:
        """Return the candidates, and the scores of each of `list_systems`."""
        candidates = self.candidates.read_shard(shard_index)
        scores = {FIRST_STAGE: candidates.hits["score"].to_numpy()}
        scores |= {system: column.read_shard(shard_index).to_numpy() for system, column in self.reranker_scores.items()}
        if self.blend:
            list_indices = candidates.hits["query"].to_numpy() - self.candidates.shards[shard_index].queries.start
            scores[BLENDED] = blend_scores(
                scores[self.blend["model"]], scores[FIRST_STAGE], list_indices, self.blend["first_stage_weight"]
            ).astype(np.float32)
        return candidates, scores


class SetTotals(NamedTuple):
    """Numbers are sums over queries. Unless noted, arrays have an entry for each evaluated query, in order."""

    query_indices: np.ndarray
    metric_sums: dict[str, MetricSums]  # by system
    metric_values: dict[str, np.ndarray]  # of the main metric, by system
    best_sums: MetricSums  # of an ideal ranking of the candidates
    best_values: np.ndarray
    corpus_best_values: np.ndarray  # of an ideal ranking of the corpus
    top_documents: dict[str, np.ndarray]  # by system; -1 if a query has no candidates
    no_candidate_count: int
    no_positive_count: int
    missing_baseline_count: int
    judged_counts: dict[str, int]  # among the top 10, by system
    top_counts: dict[str, int]  # the hits in the top 10, by system
    depth_sums: dict[str, dict[int, float]]  # of the main metric, by system
    strategy_sums: dict[str, dict[str, MetricSums]]  # by strategy, then by system
    strategy_hit_counts: dict[str, int]
    probabilities: dict[str, ProbabilityTotals]  # by system
    labelled_pairs: breakdowns.LabelledPairs  # an entry for each labelled pair that is a candidate
    base_difference_counts: dict[str, int]  # by system: the candidates that it scores differently from `base`


@dataclasses.dataclass(frozen=True)
class SetEvaluation:
    scored_set: ScoredSet
    metric: str
    depths: list[int]
    calibrations: Mapping[str, Calibration]
    is_seen_query: np.ndarray

    def run(self, set_name: str, output_directory: str) -> SetTotals:
        """Write the run files and the metrics by query, and return the totals."""
        shard_indices = range(len(self.scored_set.candidates.shards))
        shard_totals = parallel.map_in_tasks(
            _evaluate_shard, shard_indices, ray.put(self), label=f"{set_name}, metrics"
        )
        write_refs = [
            parallel.submit_task(
                filesystem.concatenate_files,
                [self.get_run_url(system, index) for index in shard_indices],
                f"{output_directory}/runs/{set_name}/{system}.trec",
            )
            for system in self.scored_set.list_systems()
        ]
        if metrics_urls := [
            self.get_metrics_url(index) for index in shard_indices if len(shard_totals[index].query_indices)
        ]:
            url = f"{output_directory}/{query_metrics.DIRECTORY}/{set_name}.parquet"
            write_refs.append(parallel.submit_task(query_metrics.write_query_metrics, metrics_urls, url))
        ray.get(write_refs)
        return merge_totals(shard_totals)

    def get_run_url(self, system: str, shard_index: int) -> str:
        return f"{self.scored_set.candidates.scratch_directory}/runs/{system}/{shard_index}.trec"

    def get_metrics_url(self, shard_index: int) -> str:
        return f"{self.scored_set.candidates.scratch_directory}/metrics-{shard_index}.arrow"


def merge_totals(values: Sequence[Any]) -> Any:
    """Add numbers and concatenate arrays, also within mappings and named tuples."""
    match values[0]:
        case Mapping():
            keys = dict.fromkeys(itertools.chain.from_iterable(values))
            return {key: merge_totals([value[key] for value in values if key in value]) for key in keys}
        case tuple():
            return type(values[0])(*map(merge_totals, zip(*values, strict=True)))
        case np.ndarray():
            return np.concatenate(values)
    return sum(values)


def _evaluate_shard(shard_index: int, evaluation: SetEvaluation) -> SetTotals:
    candidates, scores_by_system = evaluation.scored_set.read_shard(shard_index)
    evaluator = RankingEvaluator(candidates)
    metric = evaluation.metric
    metrics_by_system = {system: evaluator.evaluate_scores(scores) for system, scores in scores_by_system.items()}
    missing_baseline_count = 0
    if candidates.baseline_run is not None:
        metrics_by_system[BASELINE] = evaluator.evaluate_run(candidates.baseline_run)
        missing_baseline_count = len(evaluator.qrels.keys() - candidates.baseline_run.keys())
    if evaluator.qrels:
        metrics_table = query_metrics.build_query_metrics(evaluator, metrics_by_system, evaluation.is_seen_query)
        filesystem.write_arrow(evaluation.get_metrics_url(shard_index), metrics_table)

    top_documents, judged_counts, top_counts = {}, {}, {}
    for system, scores in scores_by_system.items():
        hits = evaluator.rank_hits(scores)
        evaluator.write_run(evaluation.get_run_url(system, shard_index), system, hits)
        top_documents[system] = evaluator.find_top_documents(hits)
        judged_counts[system], top_counts[system] = evaluator.count_judged_at_10(hits)

    no_values = np.empty(0)
    metric_values = {system: metrics.get(metric, no_values) for system, metrics in metrics_by_system.items()}
    best_metrics = evaluator.evaluate_scores(evaluator.hit_grades, evaluator.hit_grades > 0)
    reranker_scores = {system: scores_by_system[system] for system in evaluation.scored_set.reranker_scores}
    strategy_sums, strategy_hit_counts = breakdowns.sum_by_strategy(
        evaluator, scores_by_system, evaluation.scored_set.candidates.collection.strategies
    )
    return SetTotals(
        query_indices=evaluator.query_indices,
        metric_sums={system: sum_metrics(metrics) for system, metrics in metrics_by_system.items()},
        metric_values=metric_values,
        best_sums=sum_metrics(best_metrics),
        best_values=best_metrics.get(metric, no_values),
        corpus_best_values=evaluator.evaluate_perfect_retrieval().get(metric, no_values),
        top_documents=top_documents,
        no_candidate_count=int((top_documents[FIRST_STAGE] < 0).sum()),
        no_positive_count=sum(max(grades.values()) < 1 for grades in evaluator.qrels.values()),
        missing_baseline_count=missing_baseline_count,
        judged_counts=judged_counts,
        top_counts=top_counts,
        depth_sums={
            system: breakdowns.sum_by_depth(evaluator, scores, metric, evaluation.depths, metric_values[system])
            for system, scores in reranker_scores.items()
        },
        strategy_sums=strategy_sums,
        strategy_hit_counts=strategy_hit_counts,
        probabilities=sum_probabilities(evaluator, scores_by_system, evaluation.calibrations),
        labelled_pairs=breakdowns.collect_labelled_pairs(candidates, scores_by_system),
        base_difference_counts={
            system: int((np.abs(scores - reranker_scores[BASE]) > SAME_MODEL_TOLERANCE).sum())
            for system, scores in reranker_scores.items()
            if BASE in reranker_scores and system != BASE
        },
    )
