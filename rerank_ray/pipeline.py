"""Run a recipe: find the stages that are out of date, check them all, then run and publish each in order."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from rerank_ray.console import log_capture, progress
from rerank_ray.errors import (
    ENOSPC_MESSAGE,
    NoGainError,
    UserError,
    find_user_error,
    format_disk_full_message,
    redact_secrets,
)
from rerank_ray.evaluate.stage import EvaluateStage
from rerank_ray.evaluate.summary import format_recommendation, list_gain_failures
from rerank_ray.evaluate.summary_types import EvaluationSummary
from rerank_ray.planning import plan_stages, prepare_run
from rerank_ray.recipe import STAGE_NAMES, Recipe
from rerank_ray.recipe_loader import RecipeSource, dump_recipe, map_strings
from rerank_ray.report import stage as report
from rerank_ray.report.model_card_results import update_model_card
from rerank_ray.runtime import dependencies
from rerank_ray.runtime.cluster import connect_ray
from rerank_ray.runtime.stage import Stage
from rerank_ray.storage import shared_paths
from rerank_ray.storage.output_directory import OutputDirectory, StageResult
from rerank_ray.storage.shared_paths import FileSizes


def build(
    recipe: RecipeSource = None,
    overrides: Sequence[str] = (),
    *,
    only: str | None = None,
    sample: int | None = None,
    require_gain: bool = False,
) -> dict[str, Any]:
    """Run a recipe (a YAML file, a shipped one's name or a mapping; default: the quickstart).

    Returns each stage's summary. `only` names a single stage, which then uses what earlier stages last published.
    `sample` limits each source to that number of rows. With `require_gain`, raises NoGainError unless the model clearly
    beats the baseline on every set.
    """
    settings, context = prepare_run(recipe, overrides, only, sample)
    output = context.output
    with output.hold_lease(), log_capture.capture_output(output.log_url):
        try:
            progress.print_status(f"Output: {output.root}")
            input_files_by_stage = plan_stages(settings, context, only)
            stages = list(input_files_by_stage)
            if require_gain and not _has_challenger(stages):
                raise UserError("--require-gain needs `evaluate` with the trained model, or one model to evaluate")
            output.check_no_path_conflicts(report.NAME, [report.FILE])
            _run_stages(input_files_by_stage, settings, output)
            update_model_card(output)  # first, since the report's fingerprint covers the card's size
            _publish_report(stages[-1].name, settings, output)
        except Exception as error:
            if user_error := find_user_error(error):
                raise UserError(str(user_error)) from None
            if ENOSPC_MESSAGE in str(error):
                raise UserError(format_disk_full_message(output.root)) from None
            error.add_note(f"The log is {output.log_url}")
            raise
        summaries = {stage.name: output.read_manifest(stage.name).summary for stage in stages}
        if recommendation := format_recommendation(cast(EvaluationSummary, summaries.get("evaluate", {}))):
            progress.print_status(f"\n{recommendation}")
        for stage in stages:
            progress.print_status(f"\n{stage.format_summary(summaries[stage.name])}")
            _print_input_notes(stage)
        directories = ", ".join(f"{directory}/" for stage in stages for directory in stage.output_subdirectories)
        progress.print_status(f"\nIn {output.root}: {directories}, {report.FILE}, recipe.yaml and run.log")
    if require_gain and (failures := list_gain_failures(cast(EvaluationSummary, summaries["evaluate"]))):
        raise NoGainError("\n".join(failures))
    return summaries


def dry_run(
    recipe: RecipeSource = None, overrides: Sequence[str] = (), *, only: str | None = None, sample: int | None = None
) -> None:
    """Check a recipe, its files and its models, and print what `build` would do. Does not start Ray."""
    settings, context = prepare_run(recipe, overrides, only, sample)
    progress.print_status(f"Output: {context.output.root}")
    for stage in plan_stages(settings, context, only):
        if _check_if_pending(stage, context.output):
            for check in stage.list_model_checks():
                check()
            progress.print_status("\n  ".join([f"{stage.name}: would run", *stage.estimate_cost()]))
        _print_input_notes(stage)


def _print_input_notes(stage: Stage) -> None:
    for note in stage.list_input_notes():
        progress.print_status(f"Note: {redact_secrets(note)}")


def _has_challenger(stages: list[Stage]) -> bool:
    """Return whether `stages` evaluate a model that `require_gain` can compare with the baseline."""
    return any(isinstance(stage, EvaluateStage) and stage.systems.challenger for stage in stages)


def _check_if_pending(stage: Stage, output: OutputDirectory) -> bool:
    """Return whether `stage` must run. If so, check its output paths and inputs; if not, print that it is current."""
    if output.is_current(stage.name, stage.fingerprint):
        progress.print_status(f"{stage.name}: up to date")
        return False
    output.check_no_path_conflicts(stage.name, stage.fixed_files)
    stage.check_inputs()
    return True


def _run_stages(input_files_by_stage: Mapping[Stage, FileSizes], recipe: Recipe, output: OutputDirectory) -> None:
    pending_stages = []
    for stage in input_files_by_stage:
        output.finish_publishing(stage.name)
        if output.is_current(stage.name, stage.fingerprint) and not stage.verify_published_output():
            output.expire_stage(stage.name)
        if _check_if_pending(stage, output):
            pending_stages.append(stage)
            dependencies.expire_dependents(stage, STAGE_NAMES, output)
    if not pending_stages:
        output.save_recipe(redact_secrets(dump_recipe(recipe)))
        return
    with connect_ray():
        from rerank_ray.runtime.model_checks import run_model_checks

        for stage in pending_stages:
            stage.check_cluster()
        run_model_checks([check for stage in pending_stages for check in stage.list_model_checks()])
        output.save_recipe(redact_secrets(dump_recipe(recipe)))
        report.unpublish_page(output)
        for stage in pending_stages:
            _run_stage(stage, input_files_by_stage[stage], recipe, output)


def _run_stage(stage: Stage, input_files: FileSizes, recipe: Recipe, output: OutputDirectory) -> None:
    start_time = time.monotonic()
    progress.print_status(f"{stage.name}: started")
    stage_directories = output.prepare_stage_directories(stage.name, stage.fingerprint)
    with stage.input_snapshot.require_unchanged(), shared_paths.require_shared_paths(input_files):
        shared_paths.register_shared_path(output.lease_url)
        result = stage.run(stage_directories)
    summary = result.summary | dependencies.make_summary_entries(stage, output)
    settings = _collect_stage_settings(stage, recipe, output)
    settings_path = output.write_stage_settings(stage.name, stage_directories.staging_directory, settings)
    output.publish(stage.name, stage.fingerprint, StageResult([*result.files, settings_path], summary))
    progress.print_status(f"{stage.name}: done in {progress.format_duration(time.monotonic() - start_time)}")


def _collect_stage_settings(stage: Stage, recipe: Recipe, output: OutputDirectory) -> dict[str, Any]:
    """Return the top-level settings, the stage's section, and the earlier sections as their stages last ran them."""
    values = map_strings(dataclasses.asdict(recipe), redact_secrets)
    sections: dict[str, Any] = {}
    for name in STAGE_NAMES[: STAGE_NAMES.index(stage.name)]:
        if values[name] or name in stage.depends_on:
            sections |= output.read_stage_settings(name) or {name: values[name]}
    top_level_values = {key: value for key, value in values.items() if key not in (*STAGE_NAMES, "output")}
    return sections | top_level_values | {stage.name: values[stage.name]}


def _publish_report(last_stage_name: str, recipe: Recipe, output: OutputDirectory) -> None:
    # After a single-stage run, the outputs of later stages may describe other data or another model.
    stage_count = STAGE_NAMES.index(last_stage_name) + 1
    stage_names = [name for name in STAGE_NAMES[:stage_count] if getattr(recipe, name)]
    report.publish_page(output, stage_names, redact_secrets(dump_recipe(recipe)))
