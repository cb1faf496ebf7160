"""Batch inference on Ray Data: a pool of workers, each of which loads the model once and reads its own input."""

import copy
import dataclasses
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import ray.data

from rerank_ray.console import progress
from rerank_ray.errors import UserError, find_user_error, is_out_of_memory
from rerank_ray.inference.worker_cache import ExpiringCache
from rerank_ray.model.protocols import LoadedModel, TextEmbedder
from rerank_ray.runtime import parallel, ray_internals, resources
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import shared_paths

# Without a limit, a worker that runs out of memory would restart forever. Ray 2.64 is to remove the options of
# `map_batches` that take this value, and has no replacement yet.
MAX_WORKER_RESTARTS = 5
IDLE_MODEL_TIMEOUT_SECONDS = 5

type _RunnerArguments = tuple[LoadableModel, int, Callable[[], None]]


class InferenceTask[Value](NamedTuple):
    run: Callable[[Any], Value]  # of the loaded model
    item_count: int  # pairs or texts, for the progress report
    exclusive: bool = False  # whether no other task may run on the worker meanwhile, as in a latency measurement


@dataclasses.dataclass
class InferenceResult[Value]:
    value: Value
    elapsed_seconds: float  # divided by the pool's concurrency, so that the sum over tasks is the pool's time
    truncated_count: int


class LoadableModel(Protocol):
    """What a worker needs of a model's spec."""

    @property
    def kind(self) -> str: ...

    def load_model(self) -> Any:
        """Return what the tasks receive. Its attribute `cut_short` counts the truncated inputs."""


def compute_task_offsets(item_count: int) -> list[int]:
    """Return the index of each task's first item. The last tasks are small, so that the workers finish together.

    The offsets do not depend on the worker count, since in reduced precision a score depends slightly on its batch.
    """
    has_gpus = resources.plan_workers("workers", None).gpus_per_worker
    min_task_size, max_task_size = (512, 16_384) if has_gpus else (32, 2048)
    full_task_size = int(np.clip(item_count // 32, 8 * min_task_size, max_task_size))
    offsets = []
    offset = 0
    while offset < item_count:
        offsets.append(offset)
        remaining_count = item_count - offset
        offset += min(full_task_size, max(remaining_count // 4, min_task_size))
    return offsets


def partition_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Split `rows` into one array per task."""
    return np.split(rows, compute_task_offsets(len(rows)))[1:]


def choose_thread_count(
    model: LoadableModel, inference_tasks: Sequence[InferenceTask], pool: resources.WorkerPlan
) -> int:
    """Return how many tasks an actor runs concurrently.

    With two, one reads, tokenizes and writes while the other uses the GPU. Unlike two actors, they share the weights.
    """
    if not pool.gpus_per_worker or any(task.exclusive for task in inference_tasks):
        return 1
    return 2 if model.kind == "classifier" else 1  # only `Reranker` is thread-safe


def run_inference[Value](
    model: LoadableModel,
    inference_tasks: Sequence[InferenceTask[Value]],
    progress_label: str,
    progress_unit: str,
    worker_request: WorkerRequest,
) -> list[InferenceResult[Value]]:
    """Return the results in task order. `worker_request` is the key and the value of the pool size setting."""
    results_by_index = dict(iter_inference(model, inference_tasks, progress_label, progress_unit, worker_request))
    return [results_by_index[index] for index in range(len(inference_tasks))]


def iter_inference[Value](
    model: LoadableModel,
    inference_tasks: Sequence[InferenceTask[Value]],
    progress_label: str,
    progress_unit: str,
    worker_request: WorkerRequest,
) -> Iterator[tuple[int, InferenceResult[Value]]]:
    """Yield each task's index and result when it is ready."""
    if not inference_tasks:
        return
    pool = resources.plan_workers(*worker_request, max_count=len(inference_tasks))
    thread_count = choose_thread_count(model, inference_tasks, pool)
    dataset = parallel.create_dataset(list(enumerate(inference_tasks)))
    ray_internals.disable_progress_timeout(dataset)  # a large teacher's task may exceed 30 minutes on a CPU
    runner_arguments = (model, pool.cpus_per_worker, shared_paths.make_shared_path_check())
    if pool.gpus_per_worker or worker_request.worker_count:
        dataset = _map_on_actors(dataset, runner_arguments, pool, len(inference_tasks), thread_count)
    else:
        dataset = _map_on_task_workers(dataset, runner_arguments, pool, len(inference_tasks))

    concurrency = pool.count * thread_count
    total_item_count = sum(task.item_count for task in inference_tasks)
    with (
        progress.ProgressReporter(progress_label, total_item_count, progress_unit) as reporter,
        _translate_memory_errors(progress_label, worker_request.setting_name),
    ):
        for index, result in parallel.iter_results(dataset):
            yield index, dataclasses.replace(result, elapsed_seconds=result.elapsed_seconds / concurrency)
            reporter.advance(inference_tasks[index].item_count)


def _map_on_task_workers(
    dataset: ray.data.Dataset, runner_arguments: _RunnerArguments, pool: resources.WorkerPlan, task_count: int
) -> ray.data.Dataset:
    """Unlike actors, these processes outlive the pool, so all models of a run share one import of torch."""
    ray_internals.keep_only_concurrency_cap(dataset)
    return dataset.map_batches(
        functools.partial(_run_with_cached_model, uuid.uuid4().hex, runner_arguments),
        # A queued task starts without idle time.
        compute=ray.data.TaskPoolStrategy(size=min(2 * pool.count, task_count)),
        num_cpus=pool.cpus_per_worker,
        max_retries=MAX_WORKER_RESTARTS,
        **parallel.BLOCK_BATCH_OPTIONS,
    )


def _map_on_actors(
    dataset: ray.data.Dataset,
    runner_arguments: _RunnerArguments,
    pool: resources.WorkerPlan,
    task_count: int,
    thread_count: int,
) -> ray.data.Dataset:
    """Only actors hold a GPU between tasks, and guarantee at most `pool.count` copies of the model."""
    # A queued task removes an actor's idle time between tasks, but unbalances the load if there are few tasks.
    max_tasks_in_flight = 2 if pool.gpus_per_worker or task_count >= 8 * pool.count else 1
    # Ray's default threshold of 1.75 is slow or unreachable.
    ray_internals.set_upscaling_threshold(dataset, 0.6 * max_tasks_in_flight / thread_count)
    return dataset.map_batches(
        _ModelRunner,
        fn_constructor_args=runner_arguments,
        # The pool starts small, so that inference begins on the first node while the autoscaler starts the others.
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            max_size=pool.count,
            initial_size=resources.count_schedulable_workers(pool),
            max_tasks_in_flight_per_actor=max_tasks_in_flight,
            max_concurrent_calls_per_actor=thread_count,
            enable_true_multi_threading=True,
        ),
        num_cpus=pool.cpus_per_worker,
        num_gpus=pool.gpus_per_worker,
        # Task retries stay unlimited, since the loss of one node uses several before Ray marks the node as dead.
        max_restarts=MAX_WORKER_RESTARTS,
        **parallel.BLOCK_BATCH_OPTIONS | {"batch_size": 1},  # Ray Data requires an integer `batch_size` with GPUs
    )


@contextmanager
def _translate_memory_errors(progress_label: str, setting_name: str) -> Iterator[None]:
    remedy = f"Lower {setting_name} or the model's max_length, or use a smaller model or nodes with more memory."
    try:
        yield
    except Exception as error:
        if find_user_error(error):
            raise
        if is_out_of_memory(error):
            raise UserError(f"{progress_label}: a worker ran out of memory. {remedy}") from error
        if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.WorkerCrashedError):
            raise UserError(
                f"{progress_label}: a worker died {MAX_WORKER_RESTARTS + 1} times. Unless its nodes were lost, it "
                f"most likely ran out of memory. {remedy}"
            ) from error
        raise


def predict_scores(model: LoadedModel, queries: pa.Array, passages: pa.Array) -> np.ndarray:
    """Return a score for each pair. An embedding model's score is the cosine similarity."""
    if isinstance(model, TextEmbedder):
        query_vectors = _embed_deduplicated(model, queries, "query")
        passage_vectors = _embed_deduplicated(model, passages, "passage")
        scores = np.einsum("ij,ij->i", query_vectors, passage_vectors)
    else:
        scores = model.predict(list(zip(queries.to_pylist(), passages.to_pylist(), strict=True)))
    check_finite_scores(scores)
    return scores


def check_finite_scores(scores: np.ndarray) -> None:
    if not np.isfinite(scores).all():
        raise UserError(
            "the model returned a score that is not finite. Its weights may be corrupt; otherwise try precision=fp32."
        )


def _embed_deduplicated(model: TextEmbedder, texts: pa.Array, side: str) -> np.ndarray:
    """Return a vector for each of `texts`, embedding each distinct text once."""
    encoded_texts = texts.dictionary_encode()
    distinct_vectors = model.embed(encoded_texts.dictionary.to_pylist(), side)
    return distinct_vectors[encoded_texts.indices.to_numpy()]


class _ModelRunner:
    def __init__(self, model_spec: LoadableModel, cpu_count: int, check_shared_paths: Callable[[], None]) -> None:
        self._model_spec = model_spec
        self._cpu_count = cpu_count
        self._check_shared_paths = check_shared_paths
        self._model: LoadedModel | None = None
        self._loading_lock = threading.Lock()

    def __call__(self, block: pa.Table) -> pa.Table:
        # The model is not loaded in the constructor, whose errors Ray would report as a dead actor.
        with self._loading_lock:
            if self._model is None:
                self._model = self._load_model()
        return parallel.pack_values(
            *((index, _run_task(task, self._model)) for index, task in parallel.unpack_values(block))
        )

    def _load_model(self) -> LoadedModel:
        self._check_shared_paths()
        with parallel.pause_gc():
            import torch

            resources.check_assigned_gpu()
            torch.set_num_threads(self._cpu_count)
            return self._model_spec.load_model()


_runner_cache: ExpiringCache[_ModelRunner] = ExpiringCache(IDLE_MODEL_TIMEOUT_SECONDS)


def _run_with_cached_model(pool_id: str, runner_arguments: _RunnerArguments, block: pa.Table) -> pa.Table:
    with _runner_cache.use_value(pool_id, lambda: _ModelRunner(*runner_arguments)) as run_block:
        return run_block(block)


def _run_task[Value](task: InferenceTask[Value], shared_model: LoadedModel) -> InferenceResult[Value]:
    model = copy.copy(shared_model)  # the same weights, with a truncation count that no other thread changes
    start_time = time.monotonic()
    value = task.run(model)
    return InferenceResult(value, time.monotonic() - start_time, model.cut_short - shared_model.cut_short)
