"""Run the evaluate stage: retrieve candidates, score them with each model, compute metrics and write the results."""

import datetime
from collections.abc import Mapping, Sequence

import numpy as np

from rerank_ray.collections.source import CollectionSource
from rerank_ray.evaluate import judge, mteb_writer, training_overlap
from rerank_ray.evaluate.baseline_run import add_baseline_run, read_run_parts
from rerank_ray.evaluate.candidates import find_candidates
from rerank_ray.evaluate.evaluator import (
    METRIC_DECIMALS,
)
from rerank_ray.evaluate.latency import select_depths
from rerank_ray.evaluate.recommendation import recommend
from rerank_ray.evaluate.reranking import score_with_endpoints, score_with_models
from rerank_ray.evaluate.set_results import summarize_set
from rerank_ray.evaluate.settings import EvaluateSettings, EvaluationSetSettings
from rerank_ray.evaluate.shard_evaluation import ScoredSet, SetEvaluation
from rerank_ray.evaluate.summary import GENERATED_QUERIES_NOTE, format_training_overlap, list_unscored_notes
from rerank_ray.evaluate.summary_types import (
    EvaluationDetails,
    EvaluationSummary,
    MetricsBySystem,
    RankingDetails,
    SetDetails,
)
from rerank_ray.evaluate.systems import Systems
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ScorerSpec
from rerank_ray.inference.scoring import ScoringResult
from rerank_ray.runtime.model_lookup import TRAINED
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageDirectories


def run_evaluation(
    settings: EvaluateSettings,
    systems: Systems,
    judge_endpoint: EndpointSpec | None,
    sources: Mapping[str, CollectionSource],
    retrievers: Mapping[str, Sequence[ScorerSpec]],
    directories: StageDirectories,
    worker_request: WorkerRequest,
) -> EvaluationSummary:
    """Write `evaluation/` in `directories`. `sources` and `retrievers` are keyed by set name."""
    candidates_by_set = {}
    for set_name, set_settings in settings.sets.items():
        scratch_directory = f"{directories.scratch_directory}/sets/{set_name}"
        candidates_by_set[set_name] = find_candidates(
            set_name, set_settings, sources[set_name].layout, retrievers[set_name], scratch_directory, worker_request
        )
    if systems.baseline_run_url:
        parts = read_run_parts(systems.baseline_run_url, directories.scratch_directory)
        candidates_by_set = {
            set_name: add_baseline_run(candidates, parts, systems.baseline_run_url, set_name, settings.sets[set_name])
            for set_name, candidates in candidates_by_set.items()
        }
    blend, calibrations = systems.read_blend(), systems.read_calibrations()
    training_urls = training_overlap.list_training_files(systems)
    existing_urls = [url for url in training_urls if filesystem.exists(url)]
    seen_masks = training_overlap.find_seen_queries(
        {set_name: candidates.collection.queries["text"] for set_name, candidates in candidates_by_set.items()},
        existing_urls,
    )
    # Endpoints come first, since they may stop the run at `max_requests`.
    endpoint_outputs = score_with_endpoints(candidates_by_set, systems.endpoints)
    candidates_by_set = endpoint_outputs.candidates_by_set
    model_outputs = score_with_models(
        candidates_by_set, systems.models, settings.latency_queries, directories.scratch_directory, worker_request
    )
    model_outputs |= endpoint_outputs.results

    output_directory = f"{directories.staging_directory}/evaluation"
    results = {}
    details_by_set = {}
    evidence_by_set = {}
    scored_sets = {}
    equals_base = True  # whether the challenger is the starting model, as when training kept that model
    for set_name, candidates in candidates_by_set.items():
        split, set_settings = sources[set_name].split, settings.sets[set_name]
        set_outputs = {system: model_outputs[system][set_name] for system in systems.rerankers}
        scored_sets[set_name] = ScoredSet(
            candidates,
            {system: output.scores for system, output in set_outputs.items()},
            blend if candidates.statistics.has_usable_scores else None,
        )
        depths = select_depths(candidates.statistics.max_rank)
        evaluation = SetEvaluation(
            scored_sets[set_name], set_settings.metric, depths, calibrations, seen_masks[set_name]
        )
        totals = evaluation.run(set_name, output_directory)
        equals_base &= totals.base_difference_counts.get(systems.challenger or "") == 0
        results[set_name], ranking_details, evidence_by_set[set_name] = summarize_set(evaluation, totals, systems)
        set_details = _make_set_details(ranking_details, set_outputs, split, candidates.collection.notes)
        details_by_set[set_name] = set_details
        if set_details["queries"]:
            _describe_models(
                set_name, set_settings, split, set_outputs, results[set_name], set_details, systems, output_directory
            )
        if unscored_counts := endpoint_outputs.unscored_counts[set_name]:
            details_by_set[set_name]["unscored"] = unscored_counts
        if sources[set_name].stage == "distill":
            details_by_set[set_name]["has_generated_queries"] = True

    endpoint_costs = endpoint_outputs.costs
    if judge_endpoint:
        judge_results, endpoint_costs[judge_endpoint.recipe_key] = judge.evaluate_with_judge(
            judge_endpoint, sources, scored_sets, systems, f"{output_directory}/judge"
        )
        for set_name, set_results in judge_results.items():
            details_by_set[set_name]["judge"] = set_results

    overlap_notes = [
        f"{set_name}: {format_training_overlap(set_details)}"
        for set_name, set_details in details_by_set.items()
        if "training_overlap" in set_details
    ]
    recommendation = recommend(
        evidence_by_set,
        list(systems.rerankers),
        challenger=systems.challenger,
        baseline=systems.baseline,
        blend=blend,
        equals_base=equals_base,
        overlap_notes=overlap_notes,
    )
    for set_name, set_details in details_by_set.items():
        recommendation["reasons"] += [f"{set_name}: {note}" for note in list_unscored_notes(set_details)]
    if any(endpoint_outputs.unscored_counts.values()):
        recommendation["headline"] += " This counts only the queries that every system scored."
    if generated_names := [name for name in details_by_set if "has_generated_queries" in details_by_set[name]]:
        recommendation["headline"] += " This rests on model-written queries."
        recommendation["reasons"] += [f"{name}: {GENERATED_QUERIES_NOTE}" for name in generated_names]
    if missing_count := len(training_urls) - len(existing_urls):
        recommendation["reasons"].append(
            f"Training files that were deleted, and not checked for these queries: {missing_count:,}."
        )

    ranked_results = [results[set_name] for set_name in results if details_by_set[set_name]["queries"]]
    details = EvaluationDetails(
        sets=details_by_set,
        mean=_average_over_sets(ranked_results),
        baseline=systems.baseline,
        challenger=systems.challenger,
        blend=blend,
        recommendation=recommendation,
        models=systems.get_model_names(),
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
    )
    if endpoint_costs:
        details["endpoint_costs"] = endpoint_costs
    filesystem.write_json(f"{output_directory}/results.json", results)
    filesystem.write_json(f"{output_directory}/details.json", details)
    uses_trained = any(model.settings.name == TRAINED for model in systems.models.values())
    return {**details, "results": results, "uses_trained": uses_trained}


def _describe_models(
    set_name: str,
    set_settings: EvaluationSetSettings,
    split: str,
    model_outputs: Mapping[str, ScoringResult],
    results: MetricsBySystem,
    details: SetDetails,
    systems: Systems,
    output_directory: str,
) -> None:
    """Add each local model's latency to `details`, and write its MTEB result."""
    for system in systems.models:
        output = model_outputs[system]
        for depth, latency in (output.extra_value or {}).items():
            details["by_depth"][system][depth] |= latency
        model_directory = mteb_writer.get_model_directory(f"{output_directory}/mteb", system, systems)
        mteb_writer.write_model_metadata(model_directory, system, systems)
        mteb_writer.write_result(
            model_directory, set_name, set_settings, split, results[system], output.elapsed_seconds
        )


def _make_set_details(
    ranking_details: RankingDetails, model_outputs: Mapping[str, ScoringResult], split: str, notes: list[str]
) -> SetDetails:
    return {
        **ranking_details,
        "pairs_per_second": {
            system: round(len(output.scores) / output.elapsed_seconds)
            for system, output in model_outputs.items()
            if output.elapsed_seconds
        },
        "split": split,
        "notes": notes,
        "cut_short": {system: output.truncated_fraction for system, output in model_outputs.items()},
    }


def _average_over_sets(set_results: Sequence[MetricsBySystem]) -> MetricsBySystem:
    """Return the unweighted mean of each ranking metric. Only some sets have classification metrics, or a blend."""
    if not set_results:
        return {}
    means = {}
    for system, metrics in set_results[0].items():
        if any(system not in results for results in set_results):
            continue
        ranking_metrics = [metric for metric in metrics if "_at_" in metric]
        means[system] = {
            metric: round(float(np.mean([results[system][metric] for results in set_results])), METRIC_DECIMALS)
            for metric in ranking_metrics
        }
    return means
