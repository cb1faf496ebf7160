import functools
import os
import signal
import time
import uuid
import weakref
from types import SimpleNamespace

import pytest

from rerank_ray import UserError
from rerank_ray.inference import worker_pool
from rerank_ray.inference.worker_cache import ExpiringCache
from rerank_ray.inference.worker_pool import InferenceTask, choose_thread_count, run_inference
from rerank_ray.runtime import resources
from rerank_ray.runtime.worker_request import WorkerRequest
from tests.support.cluster import wait_until


class StubModelSpec:
    def load_model(self):
        return SimpleNamespace(cut_short=0)


def test_models_share_processes_and_are_loaded_once_in_each(cluster):
    class UniqueModelSpec:
        def load_model(self):
            return SimpleNamespace(cut_short=0, load_id=uuid.uuid4())

    def identify_model(model):
        time.sleep(0.05)
        return os.getpid(), model.load_id

    tasks = [InferenceTask(identify_model, 1)] * 20
    loads_by_run = [
        {result.value for result in run_inference(UniqueModelSpec(), tasks, "run", "tasks", WorkerRequest("key", None))}
        for _ in range(2)
    ]
    first_loads, second_loads = map(dict, loads_by_run)
    assert [len(first_loads), len(second_loads)] == list(map(len, loads_by_run))
    assert first_loads.keys() & second_loads.keys()
    assert set(first_loads.values()).isdisjoint(second_loads.values())


def test_cached_value_is_freed_before_the_next_is_created_and_after_the_timeout():
    references = []

    def create_value():
        assert all(reference() is None for reference in references)
        value = StubModelSpec()
        value.cycle = value
        references.append(weakref.ref(value))
        return value

    cache = ExpiringCache(timeout_seconds=0.5)
    for key in "aabb":
        with cache.use_value(key, create_value):
            pass
    assert len(references) == 2
    wait_until(lambda: references[-1]() is None, timeout_seconds=20)


@pytest.mark.parametrize(
    ("worker_count", "task_count"), [(None, 8), (2, 8), pytest.param(2, 40, marks=pytest.mark.slow)]
)
def test_pool_scales_up_to_the_free_cpus(cluster, monkeypatch, tmp_path, worker_count, task_count):
    def get_worker_pid(_model):
        (tmp_path / str(os.getpid())).touch()
        for _ in range(50):  # tasks are slow until the second worker has started
            if len(list(tmp_path.iterdir())) >= 2:
                break
            time.sleep(0.1)
        return os.getpid()

    monkeypatch.setattr(resources, "count_schedulable_workers", lambda pool: 1)
    inference_tasks = [InferenceTask(get_worker_pid, 1)] * task_count
    results = run_inference(
        StubModelSpec(), inference_tasks, "waiting", "tasks", WorkerRequest("workers", worker_count)
    )
    assert len({result.value for result in results}) == 2


def test_concurrent_tasks_count_their_own_truncations(cluster, monkeypatch, tmp_path):
    def record_truncations(truncated_count, model):
        model.cut_short += truncated_count
        (tmp_path / str(truncated_count)).touch()
        # Times out unless two tasks run concurrently.
        wait_until(lambda: len(list(tmp_path.iterdir())) >= 2, timeout_seconds=20)

    monkeypatch.setattr(worker_pool, "choose_thread_count", lambda *_: 2)
    inference_tasks = [InferenceTask(functools.partial(record_truncations, count), 1) for count in range(8)]
    results = run_inference(StubModelSpec(), inference_tasks, "truncating", "tasks", WorkerRequest("workers", 1))
    assert [result.truncated_count for result in results] == list(range(8))


@pytest.mark.parametrize(
    ("exhaust_memory", "expected_message"),
    [
        (lambda _: bytearray(1 << 60), "teacher: a worker ran out of memory. Lower distill.workers"),
        pytest.param(
            lambda _: os.kill(os.getpid(), signal.SIGKILL),  # as the kernel does
            "teacher: a worker died 6 times.* Lower distill.workers",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["raised", "killed"],
)
@pytest.mark.parametrize("worker_count", [None, 1])
def test_out_of_memory_worker_ends_the_job_with_the_remedy(cluster, worker_count, exhaust_memory, expected_message):
    tasks = [InferenceTask(exhaust_memory, 1)]
    with pytest.raises(UserError, match=expected_message):
        run_inference(StubModelSpec(), tasks, "teacher", "pairs", WorkerRequest("distill.workers", worker_count))


@pytest.mark.parametrize(
    ("kind", "gpu_count", "exclusive", "expected"),
    [("classifier", 1, False, 2), ("classifier", 1, True, 1), ("classifier", 0, False, 1), ("causal", 1, False, 1)],
)
def test_only_thread_safe_gpu_tasks_run_concurrently(kind, gpu_count, exclusive, expected):
    inference_tasks = [InferenceTask(print, 1), InferenceTask(print, 1, exclusive)]
    pool = resources.WorkerPlan(count=1, cpus_per_worker=1, gpus_per_worker=gpu_count)
    assert choose_thread_count(SimpleNamespace(kind=kind), inference_tasks, pool) == expected
