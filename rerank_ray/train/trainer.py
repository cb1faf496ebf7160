"""The training loop of one phase, on one worker of an initialized process group. It does not need Ray."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import distributed

from rerank_ray.errors import UserError
from rerank_ray.model.backends import get_backend
from rerank_ray.model.loading import choose_dtype
from rerank_ray.model.scoring_config import parse_scoring_config
from rerank_ray.storage import filesystem
from rerank_ray.train.checkpoints import Checkpoint, CheckpointWriter, TensorGroups, open_latest_checkpoint
from rerank_ray.train.dataset import Examples
from rerank_ray.train.deepspeed_engine import TrainingEngine, reduce_minimum
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.model_export import export_and_verify_model
from rerank_ray.train.model_selection import Candidate, score_with_weights, select_weights
from rerank_ray.train.objective import Objective, compute_learning_rate
from rerank_ray.train.optimizer_state import ADAM_MOMENTS
from rerank_ray.train.starting_model import create_student_loader
from rerank_ray.train.student import get_kept_rows, get_trainable_parameters, load_student
from rerank_ray.train.summary import CurvePoint, ValidationResult
from rerank_ray.train.validation import ValidationSet, get_selection_key

PROGRESS_INTERVAL_SECONDS = 1
MAX_CURVE_POINTS = 200

type ProgressCallback = Callable[[dict[str, object]], None]  # takes the fields of `TrainerState`


@dataclasses.dataclass
class TrainerState:
    """What a checkpoint stores, by field name, besides the model's and the optimizer's state.

    It needs no random state: a step's rows and dropout depend only on the seed and the step's index.
    """

    step: int = 0  # the number of finished steps
    pairs: int = 0  # the number of pairs in those steps
    seconds: float = 0  # spent in those steps, without validation and checkpoints
    curve: list[CurvePoint] = dataclasses.field(default_factory=list)
    validations: list[ValidationResult] = dataclasses.field(default_factory=list)
    start: ValidationResult | None = None  # before training, if the model already was a reranker
    best: ValidationResult | None = None
    probe_scores: list[float] = dataclasses.field(default_factory=list)  # of the best weights
    losses: list[float] = dataclasses.field(default_factory=list)  # since the curve's last point
    resumed_from: list[int] = dataclasses.field(default_factory=list)  # the step of each restored checkpoint


def _negotiate_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype` if every worker chose it, else float32.

    Even int16 and float32 cannot be mixed. Their layers produce gradients in different orders, and ZeRO 2 sums the
    workers' gradients in the order of arrival.
    """
    dtype_index = (torch.float32, torch.int16, torch.bfloat16, torch.float16).index(dtype)
    lowest_index = reduce_minimum(dtype_index, device)
    all_workers_agree = reduce_minimum(dtype_index == lowest_index, device)
    return dtype if all_workers_agree else torch.float32


class Trainer:
    def __init__(self, job: TrainingJob, device: torch.device) -> None:
        """Load the model, and restore the latest checkpoint in `job.directory` if there is one."""
        self.job = job
        self.state = TrainerState()
        self._backend = get_backend(device)
        self._objective = Objective(job.phase, job.pos_weight)
        self._best_weights: dict[str, torch.Tensor] = {}  # empty except on rank 0
        self._validation_set: ValidationSet | None = None
        if job.dataset.validation_shards:
            self._validation_set = ValidationSet.read_shards(job.dataset.validation_shards, self._objective)
        self._checkpoint_writer = CheckpointWriter(job.directory)  # used on rank 0 only

        scorer, self._has_pretrained_head = load_student(job.model, job.settings, job.dataset.used_token_ids, job.seed)
        with open_latest_checkpoint(job.directory, get_kept_rows(scorer)) as checkpoint:
            if checkpoint:
                scorer.load_state_dict(
                    {name: checkpoint.read_tensor("weights", name) for name in get_trainable_parameters(scorer)},
                    strict=False,
                )
            dtype = _negotiate_dtype(choose_dtype(job.precision, device), device)
            self.engine = TrainingEngine(scorer, job.settings, dtype, device)
            if checkpoint:
                self._restore_checkpoint(checkpoint)

    def run(self, report_progress: ProgressCallback = lambda _: None) -> None:
        """Train, then export the best weights and write `job.result_url`.

        Every worker calls `report_progress` after the same steps. It may raise an exception to abandon the job.
        """
        if self.state.step == 0 and self._has_pretrained_head and self._validation_set:
            scores = self.engine.score_examples(self._validation_set.examples)
            self.state.start = self._validation_set.compute_metrics(scores)
        report_progress(dataclasses.asdict(self.state))
        try:
            self._run_steps(report_progress)
        finally:
            # A failed write must neither replace the error that ended training nor discard a finished run.
            with suppress(Exception):
                self._checkpoint_writer.wait_for_write()
        self.engine.close()
        if self.engine.rank == 0:
            self._write_result()

    def _run_steps(self, report_progress: ProgressCallback) -> None:
        job = self.job
        state = self.state
        engine = self.engine
        validation_interval = job.validation_interval
        checkpoint_interval = job.settings.checkpoint_every
        batches = job.dataset.iter_batches(job.phase.batch_size, job.seed, state.step)
        prepared_step = engine.prepare_step(next(batches), self._objective)
        pending_losses: list[torch.Tensor] = []
        start_time = last_report_time = time.monotonic()
        while state.step < job.total_steps and not self._should_stop_early():
            self._seed_dropout()
            pending_losses.append(engine.compute_gradients(prepared_step, self._objective))
            state.pairs += prepared_step.pair_count
            prepared_step = engine.prepare_step(next(batches), self._objective)  # while a GPU computes the gradients
            engine.update_weights(compute_learning_rate(job.phase, state.step, job.total_steps))
            state.step += 1

            should_validate = state.step % validation_interval == 0 or state.step == job.total_steps
            should_save = bool(checkpoint_interval and state.step % checkpoint_interval == 0)
            should_read_losses = len(pending_losses) == self._backend.loss_read_interval
            if should_validate or should_save or should_read_losses:
                step_losses, is_checkpoint_due, is_report_due = self._reduce_losses(pending_losses, last_report_time)
                self._record_losses(step_losses)
                should_save = should_save or is_checkpoint_due
                state.seconds += time.monotonic() - start_time
                if should_validate:
                    self._update_best_weights()
                if should_save:
                    self._save_checkpoint()
                if should_validate or is_report_due:
                    report_progress(dataclasses.asdict(state))
                    last_report_time = time.monotonic()
                pending_losses = []
                start_time = time.monotonic()

    def _seed_dropout(self) -> None:
        seed_sequence = np.random.SeedSequence([self.job.seed, self.state.step, self.engine.rank])
        self._backend.get_generator().manual_seed(int(seed_sequence.generate_state(1)[0]))

    def _reduce_losses(
        self, local_losses: list[torch.Tensor], last_report_time: float
    ) -> tuple[list[float], bool, bool]:
        """Return each step's loss summed over workers, and whether a timed checkpoint and a report are due.

        The workers' timers differ, so rank 0 decides, and tells the others in the same all-reduce.
        """
        is_checkpoint_due = not self.job.settings.checkpoint_every and self._checkpoint_writer.is_due()
        is_report_due = time.monotonic() - last_report_time > PROGRESS_INTERVAL_SECONDS
        flags = local_losses[0].new_tensor([is_checkpoint_due, is_report_due]) * (self.engine.rank == 0)
        values = torch.cat([torch.stack(local_losses), flags])
        distributed.all_reduce(values)
        *step_losses, checkpoint_flag, report_flag = values.tolist()
        return step_losses, bool(checkpoint_flag), bool(report_flag)

    def _record_losses(self, step_losses: list[float]) -> None:
        """Add the losses of the most recent steps to the curve. Raise UserError if one is not finite."""
        state = self.state
        total_steps = self.job.total_steps
        curve_interval = math.ceil(total_steps / MAX_CURVE_POINTS)
        for step, loss in enumerate(step_losses, start=state.step - len(step_losses) + 1):
            if not math.isfinite(loss):
                raise UserError(f"the loss became {loss} at step {step}. {self._format_divergence_hint()}")
            state.losses.append(loss)
            if step % curve_interval == 0 or step == total_steps:
                learning_rate = compute_learning_rate(self.job.phase, step - 1, total_steps)
                mean_loss = float(np.mean(state.losses))
                state.curve.append(CurvePoint(step=step, loss=mean_loss, learning_rate=learning_rate))
                state.losses = []

    def _update_best_weights(self) -> None:
        """Validate, and keep the weights if they are the best so far. Without validation examples, keep the last."""
        state = self.state
        result = ValidationResult(step=state.step)
        if self._validation_set:
            scores = self.engine.score_examples(self._validation_set.examples)
            self._check_scores_finite(scores)
            result.update(self._validation_set.compute_metrics(scores))
            state.validations.append(result)
            if state.best and get_selection_key(result) <= get_selection_key(state.best):
                return
        elif state.step < self.job.total_steps:
            return
        probe_scores = self.engine.score_examples(self._probe_examples)
        self._check_scores_finite(probe_scores)
        if len(set(self.job.dataset.probe_pairs)) > 3 and probe_scores.max() - probe_scores.min() < 1e-6:
            raise UserError(
                f"the model gives every pair the same score at step {state.step}. {self._format_divergence_hint()}"
            )
        state.best = result
        state.probe_scores = probe_scores.tolist()
        self._best_weights = self.engine.optimizer_state.gather_tensors()

    @functools.cached_property
    def _probe_examples(self) -> Examples:
        job = self.job
        tokenize = create_student_loader(job.model, job.settings.max_length).load_pair_encoder(for_training=True)
        queries, passages = zip(*job.dataset.probe_pairs, strict=True)
        tokens, _ = tokenize(queries, passages)
        zeros = np.zeros(len(queries), np.float32)  # scoring ignores the targets
        return Examples(
            tokens, labels=zeros, teacher_scores=zeros, query_hashes=zeros, pair_offsets=np.arange(len(queries) + 1)
        )

    def _check_scores_finite(self, scores: torch.Tensor) -> None:
        if not scores.isfinite().all():
            raise UserError(
                f"the model's scores are not finite at step {self.state.step}. {self._format_divergence_hint()}"
            )

    def _format_divergence_hint(self) -> str:
        hint = f"Lower train.{self.job.phase_name}.learning_rate (now {self.job.phase.learning_rate:g})"
        if self.engine.dtype == torch.float16:
            hint += ", or use precision=bf16"
        return f"{hint}."

    def _should_stop_early(self) -> bool:
        patience = self.job.phase.patience
        best = self.state.best
        if not patience or not best:
            return False
        validations_since_best = sum(result["step"] > best["step"] for result in self.state.validations)
        return validations_since_best >= patience

    def _save_checkpoint(self) -> None:
        optimizer_state = self.engine.optimizer_state

        def gather_tensors() -> TensorGroups:
            moments = {moment: optimizer_state.gather_tensors(moment) for moment in ADAM_MOMENTS}
            return {"weights": optimizer_state.gather_tensors(), "best": self._best_weights, **moments}

        if self.engine.rank == 0:
            stored_state = dataclasses.asdict(self.state) | {"counters": optimizer_state.get_counters()}
            self._checkpoint_writer.submit_checkpoint(self.state.step, gather_tensors, stored_state)
        else:
            gather_tensors()  # a collective

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore everything except the current weights, which are loaded before the engine is created."""
        stored_state = dict(checkpoint.state)
        counters = stored_state.pop("counters")
        self.state = TrainerState(**stored_state)
        self.state.resumed_from.append(self.state.step)
        if self.engine.rank == 0:
            names = checkpoint.list_tensor_names("best")
            self._best_weights = {name: checkpoint.read_tensor("best", name).clone() for name in names}
        self.engine.optimizer_state.restore(checkpoint.read_tensor, counters)

    def _write_result(self) -> None:
        """Export the best weights, and write the workers' keys of `PhaseSummary`."""
        job = self.job
        state = self.state
        engine = self.engine
        result = dataclasses.asdict(state)
        selected = Candidate("checkpoint", self._best_weights, state.best or {})
        if state.start and self._validation_set:
            selected, result["average"] = select_weights(
                job, selected, state.start, self._validation_set, engine.dtype, engine.device
            )
        probe_scores = state.probe_scores
        if selected.name != "checkpoint":
            probe_tokens = self._probe_examples.tokens
            probe_scores = score_with_weights(job, selected.weights, probe_tokens, engine.dtype, engine.device).tolist()
        scoring_config = parse_scoring_config(selected.result, "model")
        result |= {
            "files": export_and_verify_model(
                job, selected.weights, scoring_config, probe_scores, engine.dtype, str(engine.device)
            ),
            "exported": selected.name,
            "new_head": not self._has_pretrained_head,
            "workers": engine.world_size,
            "device": engine.device.type,
            "dtype": str(engine.dtype).removeprefix("torch."),
        }
        filesystem.write_json(job.result_url, result)
