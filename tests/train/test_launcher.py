"""The restart policy, with a worker function that fails in place of training."""

import os
import signal
from types import SimpleNamespace

import pytest
import ray.train

from rerank_ray.runtime.resources import WorkerPlan
from rerank_ray.train import launcher

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.slow]


@pytest.mark.parametrize(
    ("fail", "expected_attempt_count"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), 2), (lambda: {}["key"], 1)],
    ids=["killed", "deterministic"],
)
def test_only_a_transient_failure_is_retried_up_to_restarts(tmp_path, monkeypatch, fail, expected_attempt_count):
    def record_attempt_and_fail(*_):
        (tmp_path / f"attempt-{os.getpid()}").touch()
        fail()

    monkeypatch.setattr(launcher, "_run_worker", record_attempt_and_fail)
    job = SimpleNamespace(phase_name="pairs", progress_url="", settings=SimpleNamespace(restarts=1))
    with pytest.raises(ray.train.WorkerGroupError):
        launcher.launch_job(job, WorkerPlan(count=1, cpus_per_worker=1, gpus_per_worker=0), str(tmp_path))
    assert len(list(tmp_path.glob("attempt-*"))) == expected_attempt_count
