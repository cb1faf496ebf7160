"""Format the evaluation summary for the console, and check it for `--require-gain`."""

from typing import TYPE_CHECKING

from rerank_ray.console.tables import format_table
from rerank_ray.evaluate.settings import BLENDED
from rerank_ray.evaluate.summary_types import EvaluationSummary, JudgeResults, MetricsBySystem, SetDetails
from rerank_ray.inference.score_cache import format_teacher_cost
from rerank_ray.metrics.formatting import (
    format_comparison,
    format_metric_name,
    format_probability_metrics,
    format_provenance,
    select_latency_columns,
)

if TYPE_CHECKING:  # it imports SciPy, which would slow start-up
    from rerank_ray.metrics.comparison import SystemComparison

RANKING_METRICS = ("ndcg_at_10", "map_at_1000", "mrr_at_10")
CLASSIFICATION_METRICS = ("auc", "accuracy", "f1")
GENERATED_QUERIES_NOTE = (
    "a model wrote the queries, and each one's source passage is its only positive. Confirm the result on real queries."
)


def format_recommendation(summary: EvaluationSummary) -> str | None:
    """Return the text that opens a run's summary, or None if the manifest has no recommendation."""
    if "recommendation" not in summary:
        return None
    recommendation = summary["recommendation"]
    details = [*recommendation["reasons"], format_provenance(summary["models"], summary["date"])]
    return "\n  ".join([f"Recommendation: {recommendation['headline']}", *details])


def format_training_overlap(details: SetDetails) -> str:
    overlap = details["training_overlap"]
    text = (
        f"{overlap['model']} was trained on {overlap['queries']:,} of the {details['queries']:,} queries, "
        "or on near duplicates, which inflates its metrics."
    )
    if overlap["comparisons"]:
        return text
    return f"{text} Its test queries are in held_out/SOURCE, or for labelled pairs in dataset/test."


def list_unscored_notes(details: SetDetails) -> list[str]:
    return [
        f"{system} gave no usable answer for {counts['candidates']:,} candidates, so their {counts['queries']:,} "
        "queries are left out for all systems."
        for system, counts in details.get("unscored", {}).items()
    ]


def format_summary(summary: EvaluationSummary) -> str:
    blend = summary.get("blend")
    # At weight 0, the blend's comparisons repeat the model's.
    omitted_system = BLENDED if blend and blend["first_stage_weight"] == 0 else None
    sections = [
        _format_set(name, summary["results"][name], details, omitted_system)
        for name, details in summary["sets"].items()
    ]
    if len(summary["sets"]) > 1 and summary["mean"]:
        rows = [[system, *(means[metric] for metric in RANKING_METRICS)] for system, means in summary["mean"].items()]
        sections.append(
            "Unweighted mean over the sets:\n"
            + format_table(["system", *map(format_metric_name, RANKING_METRICS)], rows)
        )
    if costs := summary.get("endpoint_costs"):
        sections.append("\n".join(format_teacher_cost(cost, recipe_key) for recipe_key, cost in costs.items()))
    return "\n\n".join(sections)


def list_gain_failures(summary: EvaluationSummary) -> list[str]:
    """Return a message for each set whose confidence interval does not show that the challenger beats the baseline.

    Queries that the model was trained on do not count. Nor does the blend, since most servers cannot apply it.
    """
    messages = []
    for set_name, details in summary["sets"].items():
        overlap = details.get("training_overlap")
        comparisons = overlap["comparisons"] if overlap else details["comparisons"]
        comparison = _find_comparison(comparisons, summary["challenger"], summary["baseline"])
        if missing_count := details["queries_not_in_baseline"]:
            messages.append(
                f"{set_name}: the baseline's run lacks {missing_count:,} of the queries, so the comparison is not fair."
            )
        elif overlap and (comparison is None or comparison["verdict"] != "better"):
            messages.append(f"{set_name}: {format_training_overlap(details)}")
            if comparison:
                messages.append(f"{set_name}: on the other queries, {format_comparison(comparison, details['metric'])}")
        elif comparison is None:
            messages.append(f"{set_name}: no query could be ranked.")
        elif comparison["verdict"] != "better":
            messages.append(f"{set_name}: {format_comparison(comparison, details['metric'])}")
    if messages and "recommendation" in summary and summary["recommendation"].get("system") == BLENDED:
        messages.append("The blend is recommended, but --require-gain tests the model alone.")
    return messages


def _find_comparison(
    comparisons: list[SystemComparison], system: str | None, other_system: str
) -> SystemComparison | None:
    for comparison in comparisons:
        if comparison["system"] == system and comparison["against"] == other_system:
            return comparison
    return None


def _format_set(set_name: str, results: MetricsBySystem, details: SetDetails, omitted_system: str | None) -> str:
    lines = [
        f"{set_name} ({details['split']}): {details['queries']:,} queries, {details['candidates']:,} candidates; "
        f"first stage: {details['first_stage']}",
        _format_metrics_table(results, details),
    ]
    comparisons = [comparison for comparison in details["comparisons"] if comparison["system"] != omitted_system]
    lines += [format_comparison(comparison, details["metric"]) for comparison in comparisons]
    lines += [format_probability_metrics(*item) for item in details.get("probabilities", {}).items()]
    if "training_overlap" in details:
        lines.append(f"Note: {format_training_overlap(details)}")
    if details.get("by_depth"):
        lines.append("\n" + _format_depth_table(details))
    lines += _format_notes(details)
    if "by_strategy" in details:
        lines.append("\n" + _format_strategy_table(details))
    if len(details.get("by_source", {})) > 1:
        lines.append("\n" + _format_source_table(list(results), details))
    if "judge" in details:
        lines.append("\n" + _format_judge_results(details["judge"]))
    return "\n".join(lines)


def _format_judge_results(judge: JudgeResults) -> str:
    agreement = judge["agreement"]
    kappa = "" if agreement["kappa"] is None else f"; Cohen's kappa is {agreement['kappa']:.2f}"
    metric_names = list(next(iter(judge["results"].values())))
    rows = [[system, *metrics.values()] for system, metrics in judge["results"].items()]
    lines = [
        f"Model-labelled results: {judge['model']} graded {judge['graded']:,} unjudged pairs and found "
        f"{judge['relevant']:,} relevant; {judge['ungraded']:,} remain unjudged.",
        f"It agrees with {judge['judgment_source']} on {agreement['confirmed_positives']:,} of "
        f"{agreement['positives']:,} positives and {agreement['confirmed_negatives']:,} of "
        f"{agreement['negatives']:,} negatives{kappa}.",
        format_table(["model-labelled", *map(format_metric_name, metric_names)], rows),
        *(f"Model-labelled: {format_comparison(comparison, metric_names[0])}" for comparison in judge["comparisons"]),
    ]
    return "\n".join(lines)


def _format_metrics_table(results: MetricsBySystem, details: SetDetails) -> str:
    distinct_metrics = dict.fromkeys((details["metric"], *RANKING_METRICS, *CLASSIFICATION_METRICS))
    columns = [metric for metric in distinct_metrics if any(metric in metrics for metrics in results.values())]
    metrics_by_row = dict(results)
    if details["queries"]:
        metrics_by_row["(best possible)"] = details["best_possible"]
    judged_percentages = {system: f"{fraction:.0%}" for system, fraction in details["judged_at_10"].items()}
    rows = [
        [
            system,
            *(metrics.get(metric, "") for metric in columns),
            judged_percentages.get(system, ""),
            details["pairs_per_second"].get(system, ""),
        ]
        for system, metrics in metrics_by_row.items()
    ]
    return format_table(["system", *map(format_metric_name, columns), "judged@10", "pairs/s"], rows)


def _format_notes(details: SetDetails) -> list[str]:
    notes = [*details.get("notes", []), *list_unscored_notes(details)]
    if "has_generated_queries" in details:
        notes.append(f"Note: {GENERATED_QUERIES_NOTE}")
    if details["left_out"]:
        exclusions = [f"{count:,} {reason}" for reason, count in details["left_out"].items()]
        notes.append(f"Left out: {', '.join(exclusions)}.")
    if query_count := details["queries_without_candidates"]:
        notes.append(f"{query_count:,} queries have no candidates and score 0.")
    if query_count := details["queries_without_positives"]:
        notes.append(f"{query_count:,} queries have no positives and score 0.")
    if query_count := details["queries_not_in_baseline"]:
        notes.append(f"Note: the baseline's run lacks {query_count:,} of the queries, and scores 0 on them.")
    truncations = [f"{system} {fraction:.1%}" for system, fraction in details["cut_short"].items() if fraction]
    if truncations:
        notes.append(f"Truncated at the length limit: {', '.join(truncations)}.")
    return notes


def _format_depth_table(details: SetDetails) -> str:
    metric = details["metric"]
    latency_columns = select_latency_columns(details["by_depth"])
    rows = [
        [system, int(depth), values[metric], *(round(values[key]) if key in values else "" for key in latency_columns)]
        for system, metrics_by_depth in details["by_depth"].items()
        for depth, values in metrics_by_depth.items()
    ]
    return format_table(
        ["one query on one worker", "depth", format_metric_name(metric), *latency_columns.values()], rows
    )


def _format_strategy_table(details: SetDetails) -> str:
    metric = details["metric"]
    rows = [
        [strategy, *(metrics[metric] for metrics in metrics_by_system.values())]
        for strategy, metrics_by_system in details["by_strategy"].items()
    ]
    scored_systems = list(details["judged_at_10"])  # without a baseline that is a run file
    return format_table([f"{format_metric_name(metric)} against negatives from", *scored_systems], rows)


def _format_source_table(systems: list[str], details: SetDetails) -> str:
    systems = [system for system in systems if system != BLENDED]
    rows = []
    for source, metrics in details["by_source"].items():
        pair_count = details["pairs_by_source"][source] if "pairs_by_source" in details else metrics["pairs"]
        rows.append([source, pair_count, *(metrics.get(system, {}).get("auc", "") for system in systems)])
    return format_table(["AUC by source", "pairs", *systems], rows)
