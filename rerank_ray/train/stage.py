"""The `Stage` implementation for `train`."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from rerank_ray.console import progress
from rerank_ray.errors import UserError
from rerank_ray.runtime.stage import Context, ModelCheck, Stage, compute_fingerprint
from rerank_ray.settings import AUTO
from rerank_ray.storage import filesystem
from rerank_ray.storage.model_features import list_training_features
from rerank_ray.storage.model_source import ModelSource
from rerank_ray.storage.output_directory import StageDirectories, StageResult
from rerank_ray.train.auto_settings import ModelProfile, choose_max_length, resolve_auto_settings
from rerank_ray.train.input_cache import NON_TOKENIZER_KEYS, InputCache
from rerank_ray.train.inputs import INPUT_DIRECTORIES, check_list_targets, find_published_input, merge_inputs
from rerank_ray.train.model_card import render_model_card
from rerank_ray.train.settings import (
    EXECUTION_ONLY_KEYS,
    ListSettings,
    PhaseSettings,
    TrainSettings,
)
from rerank_ray.train.starting_model import check_starting_model, check_student_tokenizer, find_starting_model
from rerank_ray.train.summary import PhaseSummary, TrainSummary, format_train_summary
from rerank_ray.train.training_data import TrainingSource

if TYPE_CHECKING:
    from rerank_ray.runtime.resources import WorkerPlan
    from rerank_ray.train.dataset import TokenizedDataset
    from rerank_ray.train.job import TrainingJob


def locate_exported_model(job_directory: str, model_files: Sequence[str], starting_model: ModelSource) -> ModelSource:
    version = compute_fingerprint([filesystem.compute_digest(f"{job_directory}/model/{file}") for file in model_files])
    return ModelSource(f"{job_directory}/model", version, trust_remote_code=starting_model.trust_remote_code)


class TrainStage(Stage):
    name = "train"
    output_subdirectories = ("model",)
    fixed_files = ("model/README.md", "model/config.json", "model/model.safetensors", "model/tokenizer.json")

    def __init__(
        self,
        settings: TrainSettings,
        context: Context,
        list_producer_stages: list[str],
        sources: Sequence[TrainingSource] = (),
    ) -> None:
        """`list_producer_stages` are the stages that write the input of `train.lists`. `sources` are for the card."""
        if settings.model == "trained":
            raise UserError(
                "train.model cannot be `trained`. To continue training that model, copy model/ and set train.model "
                "to the copy."
            )
        self._context = context
        self._sources = sources
        self._model = find_starting_model(settings, context)
        self._settings = dataclasses.replace(settings, max_length=choose_max_length(settings, self._model))
        input_stages = {"pairs": ["curate"], "lists": list_producer_stages}
        self._input_fingerprints: dict[str, dict[str, str]] = {}  # by phase and by stage
        for phase_name in settings.get_phases():
            self._input_fingerprints[phase_name] = {
                stage_name: context.get_upstream_fingerprint(stage_name, f"train.{phase_name}")
                for stage_name in input_stages[phase_name]
            }

    def get_fingerprint_inputs(self) -> dict[str, object]:
        return self._collect_fingerprint_inputs(excluded_keys=("workers", "restarts", "checkpoint_every"))

    def _collect_fingerprint_inputs(self, excluded_keys: Collection[str]) -> dict[str, object]:
        settings = {
            key: value for key, value in self._settings.get_fingerprint_values().items() if key not in excluded_keys
        }
        return settings | {
            "data": self._input_fingerprints,
            "seed": self._context.seed,
            "precision": self._context.precision,
            "model": self._model.version,
            **list_training_features(self._model),
        }

    def check_inputs(self) -> None:
        check_starting_model(self._model, self._settings)

    def list_model_checks(self) -> list[ModelCheck]:
        return [functools.partial(check_student_tokenizer, self._model, self._settings)]

    def check_cluster(self) -> None:
        self._plan_training_workers()

    def _plan_training_workers(self) -> WorkerPlan:
        from rerank_ray.runtime.resources import plan_workers

        return plan_workers("train.workers", self._settings.workers, cpu_default_count=1)

    def run(self, stage_directories: StageDirectories) -> StageResult:
        checkpoint_key = compute_fingerprint(self._collect_fingerprint_inputs(excluded_keys=EXECUTION_ONLY_KEYS))
        model = self._prepare_starting_model(stage_directories.scratch_directory, checkpoint_key)
        model_files: list[str] = []
        summary: TrainSummary = {}
        for phase_name, phase in self._settings.get_phases().items():
            job_directory = f"{stage_directories.checkpoint_directory}/{checkpoint_key}/{phase_name}"
            phase_summary = self._run_phase(
                phase_name, phase, model, job_directory, stage_directories.scratch_directory, checkpoint_key
            )
            model_files = phase_summary.pop("files")
            summary[phase_name] = phase_summary
            # The next phase starts from this phase's model.
            model = locate_exported_model(job_directory, model_files, model)
        return self._write_model(model, model_files, summary, stage_directories.staging_directory)

    def _write_model(
        self, model: ModelSource, model_files: list[str], summary: TrainSummary, staging_directory: str
    ) -> StageResult:
        for file in model_files:
            filesystem.copy_file(f"{model.location}/{file}", f"{staging_directory}/model/{file}")
        model_card = render_model_card(self._settings, self._model.on_hub, self._context, summary, self._sources)
        filesystem.write_text(f"{staging_directory}/model/README.md", model_card)
        return StageResult([f"model/{file}" for file in {*model_files, "README.md"}], summary)

    def _prepare_starting_model(self, scratch_directory: str, version: str) -> ModelSource:
        import ray

        from rerank_ray.runtime import parallel
        from rerank_ray.train.starting_model import write_reduced_model

        if not self._settings.layers:
            return self._model
        directory = f"{scratch_directory}/starting-model"
        ray.get(
            parallel.submit_task(write_reduced_model, self._model, self._settings.layers, self._context.seed, directory)
        )
        return ModelSource(directory, version, trust_remote_code=self._model.trust_remote_code)

    def _resolve_phase(self, phase: PhaseSettings, model: ModelSource, dataset: TokenizedDataset) -> PhaseSettings:
        import ray

        from rerank_ray.runtime import parallel
        from rerank_ray.train.starting_model import estimate_parameter_count

        if AUTO not in (phase.epochs, phase.learning_rate):
            return phase
        parameter_count = ray.get(parallel.submit_task(estimate_parameter_count, model))
        is_reranker = self._model.is_reranker() and not self._settings.layers
        profile = ModelProfile(parameter_count, is_reranker, has_adapters=self._settings.lora is not None)
        return resolve_auto_settings(phase, profile, dataset.count_steps_per_epoch(phase.batch_size))

    def _run_phase(
        self,
        phase_name: str,
        phase: PhaseSettings,
        model: ModelSource,
        job_directory: str,
        scratch_directory: str,
        checkpoint_key: str,
    ) -> PhaseSummary:
        from rerank_ray.runtime.resources import spans_nodes
        from rerank_ray.train.launcher import launch_job
        from rerank_ray.train.monitor import get_tensorboard_directory, monitor_jobs

        summary_url = f"{job_directory}/summary.json"
        if stored_summary := filesystem.read_json(summary_url):
            progress.print_status(f"  {phase_name}: finished by an earlier run")
            return stored_summary
        job = self._prepare_job(
            phase_name, phase, model, job_directory, InputCache(f"{scratch_directory}/{phase_name}")
        )
        workers = self._plan_training_workers()
        is_elastic = self._settings.workers is None and spans_nodes(workers)  # some nodes may never be provisioned
        with monitor_jobs(phase_name, {get_tensorboard_directory(self._context.output, job, checkpoint_key): job}):
            launch_job(job, workers, scratch_directory, is_elastic=is_elastic)
        summary = self._summarize_job(job)
        filesystem.write_json(summary_url, summary)
        return summary

    def _prepare_job(
        self, phase_name: str, phase: PhaseSettings, model: ModelSource, job_directory: str, input_cache: InputCache
    ) -> TrainingJob:
        from rerank_ray.train.job import TrainingJob

        context = self._context
        dataset = self._preprocess_inputs(phase_name, phase, model, input_cache)
        phase = self._resolve_phase(phase, model, dataset)
        return TrainingJob(
            phase_name, self._settings, phase, model, dataset, context.seed, context.precision, job_directory
        )

    def _summarize_job(self, job: TrainingJob) -> PhaseSummary:
        summary: PhaseSummary = filesystem.read_json(job.result_url)
        summary["steps"] = job.total_steps
        summary["cut_share"] = job.dataset.truncated_count / job.dataset.pair_count
        summary["pos_weight"] = job.pos_weight
        summary["epochs"] = int(job.phase.epochs)
        summary["learning_rate"] = float(job.phase.learning_rate)
        return summary

    def _preprocess_inputs(
        self, phase_name: str, phase: PhaseSettings, model: ModelSource, input_cache: InputCache
    ) -> TokenizedDataset:
        """Tokenize a phase's input. Raise UserError if the phase cannot learn from it."""
        from rerank_ray.train.preprocessing import preprocess_dataset
        from rerank_ray.train.source_lists import write_source_lists

        settings = self._settings
        context = self._context
        stage_names = self._input_fingerprints[phase_name]
        inputs = [find_published_input(context.output, phase_name, stage_name) for stage_name in stage_names]
        if isinstance(phase, ListSettings) and phase.sources:
            write_lists = functools.partial(write_source_lists, context.output, phase.sources)
            inputs.append(input_cache.get_or_create(phase.sources, write_lists))
        splits = merge_inputs(inputs, phase, settings.validation_rows)
        if splits[0].row_count == 0:
            directories = [f"{INPUT_DIRECTORIES[phase_name, stage_name]}/" for stage_name in stage_names]
            raise UserError(f"train.{phase_name} found no training rows in {' and '.join(directories)}")
        if phase_name == "lists":
            check_list_targets(phase, inputs)
        dataset = input_cache.get_or_create(
            [[split for split in splits if split.row_count], self._collect_fingerprint_inputs(NON_TOKENIZER_KEYS)],
            functools.partial(preprocess_dataset, splits, model, settings.max_length, context.seed),
        )
        has_scores = any(phase_input.has_scores for phase_input in inputs)
        if not (has_scores or (dataset.positive_count and dataset.negative_count)):
            only_label = 0 if dataset.negative_count else 1
            raise UserError(
                f"train.{phase_name} needs both classes, but every training row has the label {only_label}. "
                "A source of positives only should have `kind: qa`, with `negatives` above 0."
            )
        return dataset

    def format_summary(self, summary: dict[str, Any]) -> str:
        return format_train_summary(summary)
