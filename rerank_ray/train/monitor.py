"""On the driver, poll the workers' progress, display it and write it for TensorBoard."""

import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress

from rerank_ray.console import progress
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.search_space import format_value
from rerank_ray.train.summary import TrainingProgress

POLL_INTERVAL_SECONDS = 1
MAX_RUN_NAME_BYTES = 200  # file systems allow 255


def get_tensorboard_directory(
    output: OutputDirectory, job: TrainingJob, job_key: str, searched_values: Mapping[str, object] | None = None
) -> str:
    """Return the job's directory, whose name TensorBoard displays. `job_key` separates jobs that differ otherwise."""
    values = {"learning_rate": job.phase.learning_rate, "epochs": job.phase.epochs}
    for key, value in (searched_values or {}).items():
        values.setdefault(key.removeprefix(f"{job.phase_name}."), format_value(value))
    model_name = filesystem.get_file_name(job.settings.model.rstrip("/"))
    parts = [model_name, *(f"{key}={value}" for key, value in values.items())]
    name = ",".join(re.sub(r"[^\w.=+-]+", "_", part).strip("_") for part in parts)
    short_name = name.encode()[:MAX_RUN_NAME_BYTES].decode(errors="ignore")
    return f"{output.root}/tensorboard/{job.phase_name}/{short_name},{job_key[:6]}"


@contextmanager
def monitor_jobs(label: str, jobs_by_tensorboard_directory: Mapping[str, TrainingJob]) -> Iterator[None]:
    """Poll each job's `progress_url` in a background thread while the block runs, and once more after it."""
    stop_event = threading.Event()
    total_steps = sum(job.total_steps for job in jobs_by_tensorboard_directory.values())

    def poll_progress() -> None:
        with ExitStack() as stack:
            writers = {
                directory: stack.enter_context(closing(_CurveWriter(directory)))
                for directory in jobs_by_tensorboard_directory
            }
            steps = dict.fromkeys(writers, 0)
            is_last_poll = False
            while not is_last_poll:
                is_last_poll = stop_event.wait(POLL_INTERVAL_SECONDS)
                for directory, job in jobs_by_tensorboard_directory.items():
                    with suppress(Exception):  # each storage client has its own error types; the next poll may succeed
                        state: TrainingProgress | None = filesystem.read_json(job.progress_url)
                        if not state:
                            continue
                        status = _format_status(state, total_steps) if len(steps) == 1 else ""
                        reporter.advance(state["step"] - steps[directory], status)
                        steps[directory] = state["step"]
                        writers[directory].write_new_points(state, is_final=is_last_poll)

    with progress.ProgressReporter(label, total_steps, "steps") as reporter:
        polling_thread = threading.Thread(target=poll_progress, daemon=True)
        polling_thread.start()
        try:
            yield
        finally:
            stop_event.set()
            polling_thread.join()


class _CurveWriter:
    """Writes one job's events to a local directory, and copies them to `directory`, which may be remote."""

    def __init__(self, directory: str) -> None:
        from tensorboardX import SummaryWriter  # it imports torch, which in a thread overlaps the workers' start

        self._directory = directory
        self._local_directory = tempfile.TemporaryDirectory()
        self._writer = SummaryWriter(self._local_directory.name, flush_secs=2)
        self._written_points: set[tuple[str, int]] = set()  # series name and step

    def write_new_points(self, state: TrainingProgress, *, is_final: bool) -> None:
        previous_point_count = len(self._written_points)
        for series_name, points in (("train", state["curve"]), ("validation", state["validations"])):
            for point in points:
                step = point["step"]
                if (series_name, step) in self._written_points:
                    continue
                self._written_points.add((series_name, step))
                for metric_name, value in point.items():
                    if metric_name != "step":
                        self._writer.add_scalar(f"{series_name}/{metric_name}", value, step)
        if is_final:
            self._writer.close()
        if is_final or len(self._written_points) > previous_point_count:
            local_directory = self._local_directory.name
            for file_name in filesystem.list_files_recursively(local_directory):
                filesystem.copy_file(f"{local_directory}/{file_name}", f"{self._directory}/{file_name}")

    def close(self) -> None:
        self._writer.close()
        self._local_directory.cleanup()


def _format_status(state: TrainingProgress, total_steps: int) -> str:
    recent_losses = state["losses"] or [point["loss"] for point in state["curve"][-5:]]
    if not recent_losses:
        return ""
    status = f"loss {sum(recent_losses) / len(recent_losses):.3f}, {state['pairs'] / state['seconds']:,.0f} pairs/s"
    if state["step"] < total_steps:
        remaining_seconds = (total_steps - state["step"]) * state["seconds"] / state["step"]
        status += f", {progress.format_duration(remaining_seconds)} left"
    return status
