"""The `Stage` implementation for `train` with `train.search`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rerank_ray.console import progress
from rerank_ray.errors import UserError, find_user_error
from rerank_ray.runtime.stage import Context, ModelCheck, compute_fingerprint
from rerank_ray.storage.model_source import ModelSource
from rerank_ray.storage.output_directory import StageDirectories, StageResult
from rerank_ray.train.input_cache import InputCache
from rerank_ray.train.search_space import Trial, format_value, format_values
from rerank_ray.train.search_summary import SearchSummary, TrialOutcome, TrialSummary, format_search_summary
from rerank_ray.train.settings import EXECUTION_ONLY_KEYS, TrainSettings
from rerank_ray.train.stage import TrainStage, locate_exported_model
from rerank_ray.train.summary import TrainSummary
from rerank_ray.train.training_data import TrainingSource

if TYPE_CHECKING:
    from rerank_ray.train.tuner import TrialJob


class SearchStage(TrainStage):
    """Runs one phase of all trials, then the next. Trials that differ only in a later phase share the earlier job."""

    def __init__(
        self,
        settings: TrainSettings,
        context: Context,
        list_producer_stages: list[str],
        sources: Sequence[TrainingSource],
        trials: Sequence[Trial],
    ) -> None:
        super().__init__(settings, context, list_producer_stages, sources)
        self._trials = trials
        self._trial_stages = [TrainStage(trial.settings, context, list_producer_stages, sources) for trial in trials]

    def get_fingerprint_inputs(self) -> dict[str, object]:
        trial_inputs = [stage.get_fingerprint_inputs() for stage in self._trial_stages]
        return {"trials": trial_inputs, "prune_trials": self._settings.prune_trials}

    def check_inputs(self) -> None:
        for stage in self._trial_stages:
            stage.check_inputs()

    def list_model_checks(self) -> list[ModelCheck]:
        return [check for stage in self._trial_stages for check in stage.list_model_checks()]

    def estimate_cost(self) -> list[str]:
        return [f"trial {index + 1}: {format_values(trial.values)}" for index, trial in enumerate(self._trials)]

    def run(self, stage_directories: StageDirectories) -> StageResult:
        from rerank_ray.train.trial_selection import has_common_loss, select_best_result

        # All by trial index. A trial stays in `models` while each of its jobs finishes.
        models: dict[int, ModelSource | None] = dict.fromkeys(range(len(self._trials)))
        summaries: dict[int, TrainSummary] = {index: {} for index in models}
        trial_summaries: dict[int, TrialSummary] = {}
        model_files: dict[int, list[str]] = {}
        for phase_name in self._settings.get_phases():
            trial_jobs, failures = self._run_trials(phase_name, models, stage_directories)
            for index in list(models):
                values = {key: format_value(value) for key, value in self._trials[index].values.items()}
                outcome = failures[index] if index in failures else trial_jobs[index].read_outcome()
                trial_summaries[index] = {"settings": values, **outcome}
                if trial_summaries[index]["status"] != "finished":
                    del models[index]
                    continue
                job = trial_jobs[index].job
                summaries[index][phase_name] = phase_summary = self._summarize_job(job)
                model_files[index] = phase_summary.pop("files")
                models[index] = locate_exported_model(job.directory, model_files[index], job.model)
            if not models:
                raise UserError(_format_no_result_message(list(trial_summaries.values())))

        results = [trial_summaries[index]["validation"] for index in models]
        is_loss_comparable = has_common_loss([trial_jobs[index].job for index in models])
        best_index = list(models)[select_best_result(results, is_loss_comparable=is_loss_comparable)]
        best_model = models[best_index]
        assert best_model
        result = self._trial_stages[best_index]._write_model(
            best_model, model_files[best_index], summaries[best_index], stage_directories.staging_directory
        )
        result.summary[phase_name]["search"] = SearchSummary(
            metric="ndcg_at_10" if "ndcg_at_10" in results[0] else "loss",
            best_index=best_index,
            trials=list(trial_summaries.values()),
        )
        return result

    def _run_trials(
        self, phase_name: str, models: Mapping[int, ModelSource | None], directories: StageDirectories
    ) -> tuple[dict[int, TrialJob], dict[int, TrialOutcome]]:
        """Run one phase of the trials in `models`, each from its model of the previous phase.

        Return their jobs, and the outcomes of those that could not start, such as for a loss without targets.
        """
        from rerank_ray.train.monitor import get_tensorboard_directory, monitor_jobs
        from rerank_ray.train.trial_selection import check_scores_comparable
        from rerank_ray.train.tuner import TrialJob, run_trial_jobs

        phase_names = list(self._settings.get_phases())
        later_phase_names = phase_names[phase_names.index(phase_name) + 1 :]
        input_cache = InputCache(f"{directories.scratch_directory}/{phase_name}")
        jobs_by_key: dict[str, TrialJob] = {}
        jobs_by_index = {}
        failures = {}
        monitored_jobs = {}
        for index, model in models.items():
            stage = self._trial_stages[index]
            inputs = stage._collect_fingerprint_inputs(excluded_keys=[*EXECUTION_ONLY_KEYS, *later_phase_names])
            key = compute_fingerprint([phase_name, inputs])
            if key not in jobs_by_key:
                scratch_directory = f"{directories.scratch_directory}/{key}"
                try:
                    job = stage._prepare_job(
                        phase_name,
                        stage._settings.get_phases()[phase_name],
                        model or stage._prepare_starting_model(scratch_directory, key),
                        f"{directories.checkpoint_directory}/{key}/{phase_name}",
                        input_cache,
                    )
                except UserError as error:
                    message = str(find_user_error(error))
                    failures[index] = TrialOutcome(
                        status="failed", phase=phase_name, step=0, steps=0, validation={}, error=message
                    )
                    continue
                values = {
                    name: value
                    for name, value in self._trials[index].values.items()
                    if name.partition(".")[0] not in later_phase_names
                }
                label = f"{phase_name} ({format_values(values) or 'all trials'})"
                jobs_by_key[key] = TrialJob(job, label, scratch_directory, directories.fingerprint)
                if status := jobs_by_key[key].find_status():
                    progress.print_status(f"  {label}: {status} by an earlier run")
                else:
                    monitored_jobs[get_tensorboard_directory(self._context.output, job, key, values)] = job
            jobs_by_index[index] = jobs_by_key[key]

        # Only the last phase's validation measures the model that would be exported.
        is_compared = not later_phase_names and len(jobs_by_key) > 1
        if is_compared:
            check_scores_comparable([trial_job.job for trial_job in jobs_by_key.values()])
        if monitored_jobs:
            with monitor_jobs(phase_name, monitored_jobs):
                run_trial_jobs(
                    list(jobs_by_key.values()),
                    self._plan_training_workers(),
                    should_prune=is_compared and self._settings.prune_trials,
                )
        return jobs_by_index, failures

    def format_summary(self, summary: dict[str, Any]) -> str:
        *_, last_phase = summary.values()
        return f"{format_search_summary(last_phase['search'])}\n{super().format_summary(summary)}"


def _format_no_result_message(trials: Sequence[TrialSummary]) -> str:
    lines = [
        f"  {format_values(trial['settings'])}: {trial.get('error', 'pruned, which train.prune_trials=false prevents')}"
        for trial in trials
    ]
    return "\n".join(["no trial of train.search finished.", *lines])
