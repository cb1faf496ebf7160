"""Run a job on Ray Train's workers, and restart them after a failure."""

import functools
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

import ray
import ray.train
from pyarrow import fs
from ray.train.collective import broadcast_from_rank_zero

from rerank_ray.console import progress
from rerank_ray.errors import ENOSPC_MESSAGE, UserError, find_user_error, format_disk_full_message, is_out_of_memory
from rerank_ray.runtime import parallel, ray_internals, resources
from rerank_ray.runtime.resources import WorkerPlan
from rerank_ray.storage import filesystem, shared_paths
from rerank_ray.train.job import TrainingJob
from rerank_ray.train.process_group import join_process_group

OUT_OF_MEMORY_MESSAGE = (
    "training ran out of memory. Lower train.micro_batch_tokens or train.max_length, set "
    "train.activation_checkpointing=true, or raise train.zero_stage. Only max_length changes the result."
)
MAX_EXEMPT_NODE_LOSSES = 50  # so that a job which crashes its own nodes ends
RESIZE_INTERVAL_SECONDS = 180  # a resize discards the steps since the last checkpoint, so this exceeds their interval
# A restart would only repeat these. Lost peers and storage clients raise many other types.
DETERMINISTIC_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    ValueError,
)


class ResourceError(UserError):
    """A job ran out of memory or disk space, or a node lacks its paths or a usable GPU."""


class _StopRequestedError(Exception):
    """Raised on every worker at the same step."""


def launch_job(
    job: TrainingJob,
    workers: WorkerPlan,
    scratch_directory: str,
    check_shared_paths: Callable[[], None] | None = None,
    stop_url: str | None = None,
    *,
    is_elastic: bool = False,
) -> None:
    """Block until `job` has finished, or raise the error that stopped it.

    A caller other than the driver passes the driver's `check_shared_paths`. Once a file exists at `stop_url`, the job
    ends without a result. If `is_elastic`, the job runs on as many of `workers` as the cluster has at the time.
    """
    check_shared_paths = check_shared_paths or shared_paths.make_shared_path_check()
    run_worker = functools.partial(_run_worker, job, workers, check_shared_paths, stop_url)
    scaling = _build_scaling_config(workers, is_elastic)
    failure_count = 0
    initial_lost_count = lost_count = resources.count_lost_nodes()
    while True:
        try:
            return _run_attempt(job, run_worker, scaling, scratch_directory)
        except ray.train.TrainingFailedError as error:
            _check_is_restartable(error)
            # Ray Train exempts only a node that was drained first, but a spot node may terminate without notice.
            resources.probe_nodes()
            previous_lost_count, lost_count = lost_count, resources.count_lost_nodes()
            is_node_lost = lost_count > previous_lost_count
            if not is_node_lost or lost_count - initial_lost_count > MAX_EXEMPT_NODE_LOSSES:
                failure_count += 1
            if failure_count > job.settings.restarts:
                raise
            cause = "a node was lost" if is_node_lost else f"a worker failed ({failure_count} so far)"
            progress.print_status(f"  {job.phase_name}: {cause}; resuming from the last checkpoint")


def _run_attempt(
    job: TrainingJob, run_worker: Callable[[], None], scaling: ray.train.ScalingConfig, scratch_directory: str
) -> None:
    storage_path = f"{scratch_directory}/ray-train"
    arrow_filesystem = None
    if not filesystem.is_local(scratch_directory):
        arrow_filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem.get_filesystem(scratch_directory)))
        storage_path = storage_path.partition("://")[2]
    run_config = ray.train.RunConfig(
        name=job.phase_name,
        storage_path=storage_path,
        storage_filesystem=arrow_filesystem,
        callbacks=[ray_internals.make_report_callback(functools.partial(_store_progress, job.progress_url, {}))],
    )
    previous_sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        ray_internals.run_train_workers(run_worker, scaling, run_config)
    except SystemExit:  # from Ray Train's SIGINT handler, which would exit as if the program had succeeded
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, previous_sigint_handler)


def _build_scaling_config(workers: WorkerPlan, is_elastic: bool) -> ray.train.ScalingConfig:
    worker_resources = {"CPU": workers.cpus_per_worker}
    if workers.gpus_per_worker:
        worker_resources["GPU"] = 1
    return ray.train.ScalingConfig(
        num_workers=(1, workers.count) if is_elastic else workers.count,
        use_gpu=bool(workers.gpus_per_worker),
        resources_per_worker=worker_resources,
        elastic_resize_monitor_interval_s=RESIZE_INTERVAL_SECONDS,
    )


def _check_is_restartable(error: ray.train.TrainingFailedError) -> None:
    """Raise the error that the caller should see, unless a restart may succeed."""
    if user_error := find_user_error(error):
        raise user_error from None
    if is_out_of_memory(error):
        raise ResourceError(OUT_OF_MEMORY_MESSAGE) from error
    if not isinstance(error, ray.train.WorkerGroupError):
        raise error
    for failure in error.worker_failures.values():
        if isinstance(failure, DETERMINISTIC_ERRORS) or type(failure) is Exception:  # as DeepSpeed raises it
            raise error


def _store_progress(progress_url: str, state: dict[str, object], changes: Mapping[str, object]) -> None:
    """Runs in Ray Train's controller. A write delays training only if it outlasts the interval between reports."""
    state.update(changes)
    with suppress(Exception):  # each storage client has its own error types, and the next report may succeed
        filesystem.write_json(progress_url, state)


def _run_worker(
    job: TrainingJob, workers: WorkerPlan, check_shared_paths: Callable[[], None], stop_url: str | None
) -> None:
    with parallel.pause_gc():
        import torch

        from rerank_ray.train.trainer import Trainer

    try:
        check_shared_paths()
        resources.check_assigned_gpu()
    except UserError as error:  # a search must not attribute it to one trial's settings
        raise ResourceError(str(error)) from None
    is_rank_zero = ray.train.get_context().get_world_rank() == 0
    ray_internals.disable_report_logging()
    reported_state: dict[str, object] = {}

    def report_progress(state: dict[str, object]) -> None:
        # Ray also writes each report to its own logs, so the curve is sent only when it has grown.
        changes = {key: value for key, value in state.items() if (key, value) not in reported_state.items()}
        reported_state.update(changes)
        ray.train.report(changes if is_rank_zero else {})
        if not stop_url or state["step"] == job.total_steps:
            return
        if broadcast_from_rank_zero(is_rank_zero and filesystem.exists(stop_url)):
            raise _StopRequestedError

    device = join_process_group(workers)
    try:
        with parallel.pause_gc():
            trainer = Trainer(job, device)
        trainer.run(report_progress)
    except _StopRequestedError:
        pass
    except Exception as error:
        if is_out_of_memory(error):
            raise ResourceError(OUT_OF_MEMORY_MESSAGE) from error
        if ENOSPC_MESSAGE in str(error):
            raise ResourceError(format_disk_full_message(job.directory)) from error
        raise
    torch.distributed.destroy_process_group()
