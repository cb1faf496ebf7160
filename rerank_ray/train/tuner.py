"""Run the jobs of one phase as Ray Tune trials, and prune the poor ones.

A trial's actor reserves no CPU, so it cannot starve the Ray Train workers that it launches. All state is in the jobs'
own files: after a kill, a new Tune experiment replays the results of the jobs that had ended and resumes the others.
"""

import dataclasses
import math
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import MedianStoppingRule, TrialScheduler

from rerank_ray.console import progress
from rerank_ray.errors import UserError
from rerank_ray.runtime.resources import WorkerPlan, count_concurrent_plans
from rerank_ray.storage import filesystem, shared_paths
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.launcher import ResourceError, launch_job
from rerank_ray.train.search_summary import TrialOutcome, TrialStatus
from rerank_ray.train.summary import TrainingProgress, ValidationResult, get_exported_result
from rerank_ray.train.trial_selection import get_score

# Fractions of a job's steps. Before half, the order of trials mostly reflects their warm-up.
PRUNING_MILESTONES = (0.5, 0.75)
MIN_REFERENCE_TRIAL_COUNT = 2
POLL_INTERVAL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class TrialJob:
    job: TrainingJob
    label: str  # for status lines
    scratch_directory: str
    search_fingerprint: str

    @property
    def stop_url(self) -> str:
        """Exists once the job is pruned. Another search may share the job's checkpoints, but not this decision."""
        return f"{self.job.directory}/pruned-{self.search_fingerprint}"

    @property
    def error_url(self) -> str:
        """Has the message of a failure. It is a scratch file, so the next run retries the job."""
        return f"{self.scratch_directory}/error.json"

    def find_status(self) -> TrialStatus | None:
        """Return None if the job still has to run."""
        urls: dict[TrialStatus, str] = {
            "finished": self.job.result_url,
            "failed": self.error_url,
            "pruned": self.stop_url,
        }
        return next((status for status, url in urls.items() if filesystem.exists(url)), None)

    def read_outcome(self) -> TrialOutcome:
        job = self.job
        status = self.find_status()
        assert status, f"{self.label} has not ended"
        state: Any = filesystem.read_json(job.result_url if status == "finished" else job.progress_url) or {}
        outcome = TrialOutcome(
            status=status,
            phase=job.phase_name,
            step=state.get("step", 0),
            steps=job.total_steps,
            validation={},
        )
        if status == "finished":
            outcome["validation"] = get_exported_result(state)
        elif status == "pruned":
            outcome["validation"] = state["best"] or ValidationResult()
        else:
            outcome["error"] = filesystem.read_json(self.error_url)
        return outcome


class MedianPruner(MedianStoppingRule):
    """Asks a poor job's workers to stop, and lets its trial end by itself.

    If Tune killed the trial, the workers' placement group would stay reserved on a Ray without the dashboard, which
    Ray Train needs in order to release it.
    """

    def __init__(self, stop_urls: Sequence[str]) -> None:
        super().__init__(
            time_attr="milestone",
            metric="score",
            mode="max",
            grace_period=PRUNING_MILESTONES[0],
            min_samples_required=MIN_REFERENCE_TRIAL_COUNT,
            min_time_slice=math.inf,  # never pause a trial
        )
        self._stop_urls = stop_urls
        self._pruned_indices: set[int] = set()

    def on_trial_result(self, tune_controller: object, trial: TuneTrial, result: dict[str, Any]) -> str:
        index = trial.config["index"]
        if index in self._pruned_indices:
            return TrialScheduler.CONTINUE
        if super().on_trial_result(tune_controller, trial, result) == TrialScheduler.STOP:
            self._pruned_indices.add(index)
            filesystem.write_text(self._stop_urls[index], "")
        return TrialScheduler.CONTINUE


class _StatusPrinter(tune.Callback):
    def __init__(self, trial_jobs: Sequence[TrialJob]) -> None:
        self._pending_jobs = {index: job for index, job in enumerate(trial_jobs) if not job.find_status()}

    def on_trial_complete(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: object) -> None:
        if trial_job := self._pending_jobs.get(trial.config["index"]):
            progress.print_status(f"  {trial_job.label}: {trial_job.find_status()}")


def run_trial_jobs(trial_jobs: Sequence[TrialJob], workers: WorkerPlan, *, should_prune: bool) -> None:
    """Block until each job has a status. An error that is not one job's own is raised after the others have ended."""
    trainable = tune.with_parameters(
        _run_trial, trial_jobs=trial_jobs, workers=workers, check_shared_paths=shared_paths.make_shared_path_check()
    )
    # On the driver's node, a trial outlives a preempted worker node, and shares Tune's temporary directory.
    trainable = tune.with_resources(trainable, {f"node:{ray.util.get_node_ip_address()}": 0.001})
    previous_sigint_handler = signal.getsignal(signal.SIGINT)
    with tempfile.TemporaryDirectory(prefix="rerank-ray-tune-") as storage_path:
        tuner = tune.Tuner(
            trainable,
            param_space={"index": tune.grid_search(list(range(len(trial_jobs))))},
            tune_config=tune.TuneConfig(
                scheduler=MedianPruner([trial_job.stop_url for trial_job in trial_jobs]) if should_prune else None,
                max_concurrent_trials=count_concurrent_plans(workers),
            ),
            run_config=tune.RunConfig(storage_path=storage_path, verbose=0, callbacks=[_StatusPrinter(trial_jobs)]),
        )
        try:
            errors = tuner.fit().errors
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGINT, previous_sigint_handler)
    if errors:
        raise errors[0]
    if not all(trial_job.find_status() for trial_job in trial_jobs):
        raise KeyboardInterrupt  # Tune's SIGINT handler returns as if the experiment had ended


def list_milestone_scores(state: TrainingProgress, total_steps: int) -> list[tuple[float, float]]:
    """Return each milestone that the job has passed, with its best score up to the first validation from there on."""
    # After the last step, pruning would save nothing.
    validations = [result for result in state["validations"] if result["step"] < total_steps]
    scores = [get_score(result) for result in validations]
    milestone_scores = []
    for milestone in PRUNING_MILESTONES:
        earlier_count = sum(result["step"] < milestone * total_steps for result in validations)
        if earlier_count < len(validations):
            milestone_scores.append((milestone, max(scores[: earlier_count + 1])))
    return milestone_scores


def _run_trial(
    config: dict[str, int], trial_jobs: Sequence[TrialJob], workers: WorkerPlan, check_shared_paths: Callable[[], None]
) -> None:
    """In a trial's actor, run a job unless it has ended, and report its milestones to the scheduler."""
    trial_job = trial_jobs[config["index"]]
    job = trial_job.job
    tune.report({"milestone": 0, "score": -math.inf})  # Tune requires these keys of a trial that fails early too

    def run_job() -> None:
        if trial_job.find_status():
            return
        try:
            launch_job(job, workers, trial_job.scratch_directory, check_shared_paths, trial_job.stop_url)
        except ResourceError:
            raise  # these settings may be the best ones, so the search must not conclude without them
        except UserError as error:
            filesystem.write_json(trial_job.error_url, str(error))

    reported_count = 0
    is_done = False
    with futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_job)
        while not is_done:
            is_done = bool(futures.wait([future], POLL_INTERVAL_SECONDS).done)
            state = None
            with suppress(Exception):  # each storage client has its own error types; the next poll may succeed
                state = filesystem.read_json(job.progress_url)
            for milestone, score in list_milestone_scores(state, job.total_steps)[reported_count:] if state else []:
                tune.report({"milestone": milestone, "score": score})
                reported_count += 1
        future.result()
