"""Killed workers, lost nodes, killed drivers, full disks and autoscaling, on real Ray processes."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from rerank_ray.runtime import parallel
from tests.support.cluster import (
    OBJECT_STORE_BYTES,
    create_local_cluster,
    get_command_lines,
    get_process_tree,
    kill_process_tree,
    wait_until,
)
from tests.support.data import generate_word_pairs, read_rows, run_curate, write_pairs


@pytest.fixture
def local_cluster(tmp_path):
    with create_local_cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, make_tiny_model):
    directory = tmp_path_factory.mktemp("inputs")
    pairs = generate_word_pairs(20_000)
    near_duplicates = [(query, f"{passage}!", label) for query, passage, label in pairs[:5000]]
    collection = {"path": "dataset/train", "max_queries": 300}
    return {
        "precision": "fp32",
        "curate": {
            "sources": {"words": {"kind": "pairs", "path": write_pairs(directory / "a.jsonl", pairs + near_duplicates)}}
        },
        "distill": {
            "collections": {"own": collection},
            "teacher": make_tiny_model(),
            "retriever": "bm25",
            "list_size": 12,
        },
        "train": {
            "model": make_tiny_model(),
            "workers": 2,
            "checkpoint_every": 10,
            "validation_rows": 0,  # validation could export the starting weights, which no fault changes
            "pairs": None,
            "lists": {"batch_size": 4, "epochs": 1},
        },
        "evaluate": {
            "sets": {"held": {"path": "dataset/test", "retriever": "bm25", "depth": 10, "max_queries": 400}},
            "models": {"base": None, "teacher": None},
        },
        "score": {"path": "dataset/val"},
    }


@pytest.fixture(scope="module")
def reference_output(tmp_path_factory, recipe):
    """The output directory of a job that runs `recipe` without faults."""
    directory = tmp_path_factory.mktemp("reference")
    with create_local_cluster(directory) as local_cluster:
        local_cluster.run_job(recipe, f"output={directory}/out")
    return directory / "out"


def assert_same_weights(actual_output, expected_output):
    """The tolerance is 1% of the change that training made."""
    initial_directory = yaml.safe_load((expected_output / "recipe.yaml").read_text())["train"]["model"]
    initial, actual, expected = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(Path(directory, "model.safetensors")).items())])
        for directory in (initial_directory, actual_output / "model", expected_output / "model")
    )
    assert (actual - expected).norm() < 0.01 * (expected - initial).norm()


def assert_same_outputs(actual_output, expected_output):
    for directory_name in ("dataset", "rejected"):
        actual_rows = sorted(map(repr, read_rows(actual_output / directory_name)))
        expected_rows = sorted(map(repr, read_rows(expected_output / directory_name)))
        assert len(actual_rows) > 1000
        assert actual_rows == expected_rows

    actual_lists = read_rows(actual_output / "lists")
    expected_lists = read_rows(expected_output / "lists")
    actual_candidates = [(row["query"], sorted(row["passages"])) for row in actual_lists]
    expected_candidates = [(row["query"], sorted(row["passages"])) for row in expected_lists]
    assert actual_candidates == expected_candidates
    actual_teacher_scores = [score for row in actual_lists for score in row["scores"]]
    expected_teacher_scores = [score for row in expected_lists for score in row["scores"]]
    np.testing.assert_allclose(actual_teacher_scores, expected_teacher_scores, atol=1e-4)

    assert_same_weights(actual_output, expected_output)

    actual_scores = [row["score"] for row in read_rows(actual_output / "scores")]
    expected_scores = [row["score"] for row in read_rows(expected_output / "scores")]
    np.testing.assert_allclose(actual_scores, expected_scores, atol=1e-2)

    actual_results = json.loads((actual_output / "evaluation/results.json").read_text())["held"]
    expected_results = json.loads((expected_output / "evaluation/results.json").read_text())["held"]
    assert actual_results["trained"] == pytest.approx(expected_results["trained"], abs=0.01)
    assert not (actual_output / ".work").exists()


def get_stage_running_predicates(output_directory, job):
    """Return, by stage name, a predicate that becomes true while `job` is running that stage."""
    return {
        "curate": lambda: (
            "reading and cleaning" in job.read_log() and any(output_directory.glob(".work/curate/*/scratch/*"))
        ),
        "distill": lambda: any(output_directory.glob("teacher_scores/*/*.parquet")),
        "train": lambda: any(output_directory.glob(".work/train/kept/*/*/step-*")),
        "evaluate": lambda: "held, searching" in job.read_log(),
        "score": lambda: any(output_directory.glob(".work/score/*/scratch/*")),
    }


def wait_for_stage(output_directory, job, stage):
    """Wait until `job` is running `stage`, and fail if it exits first."""
    is_stage_running = get_stage_running_predicates(output_directory, job)[stage]
    wait_until(lambda: is_stage_running() or job.poll() is not None)
    assert job.poll() is None, job.read_log()


def find_node_with_process(nodes, process_title):
    for node in nodes:
        if process_title in " ".join(get_command_lines(node)):
            return node
    return None


def kill_one_worker_per_step(monkeypatch, marker_directory):
    """In each `read_tables` call, the first worker to finish an item creates a marker file and receives SIGKILL.

    It has written its files by then, but Ray has not recorded the task as finished.
    """
    read_tables = parallel.read_tables
    step_indices = itertools.count()

    def read_tables_with_fault(read_function, items, **options):
        marker_path = marker_directory / f"killed-{next(step_indices)}"

        def read_then_kill_worker(item):
            yield from read_function(item)
            try:
                marker_path.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

        return read_tables(read_then_kill_worker, items, **options)

    monkeypatch.setattr(parallel, "read_tables", read_tables_with_fault)


def test_curate_gives_the_same_rows_when_workers_are_killed(cluster, tmp_path, monkeypatch):
    pairs = generate_word_pairs(400)
    near_duplicates = [(query, f"{passage}!", label) for query, passage, label in pairs[:100]]
    sources = {"words": {"kind": "pairs", "path": write_pairs(tmp_path / "pairs.jsonl", pairs + near_duplicates)}}
    _, expected_kept_rows, expected_rejected_rows = run_curate(tmp_path / "reference", sources)
    assert expected_kept_rows
    assert expected_rejected_rows

    kill_one_worker_per_step(monkeypatch, tmp_path)
    _, actual_kept_rows, actual_rejected_rows = run_curate(tmp_path / "output", sources)
    assert len(list(tmp_path.glob("killed-*"))) >= 2
    assert actual_kept_rows == expected_kept_rows
    assert sorted(map(repr, actual_rejected_rows)) == sorted(map(repr, expected_rejected_rows))


@pytest.mark.slow
def test_job_survives_a_lost_node_in_each_stage(local_cluster, recipe, reference_output, tmp_path):
    local_cluster.start_head()
    workers = [local_cluster.start_worker(), local_cluster.start_worker()]
    output_directory = tmp_path / "out"
    job = local_cluster.start_job(recipe, f"output={output_directory}", "train.restarts=0", "distill.workers=2")
    # `distill.workers` makes the teacher run on actors, while evaluation runs in tasks.
    process_titles = {"curate": "ray::_", "distill": "MapWorker", "train": "RayTrainWorker", "evaluate": "ray::Map"}
    for stage, process_title in process_titles.items():
        wait_for_stage(output_directory, job, stage)
        busy_worker = wait_until(partial(find_node_with_process, workers, process_title))
        kill_process_tree(busy_worker)
        assert f"{stage}: done" not in job.read_log()
        workers[workers.index(busy_worker)] = local_cluster.start_worker()
    assert job.wait(600) == 0, job.read_log()
    assert_same_outputs(output_directory, reference_output)


@pytest.mark.slow
def test_job_resumes_after_killed_drivers_and_truncated_files(local_cluster, recipe, reference_output, tmp_path):
    local_cluster.start_head()
    local_cluster.start_worker()
    local_cluster.start_worker()
    output_directory = tmp_path / "out"
    for stage in get_stage_running_predicates(output_directory, None):
        job = local_cluster.start_job(recipe, f"output={output_directory}")
        wait_for_stage(output_directory, job, stage)
        if stage == "train":
            assert "another job" in local_cluster.run_job(recipe, f"output={output_directory}", expected_exit_code=2)
        kill_process_tree(job)
        assert f"{stage}: done" not in job.read_log()
    for pattern in ("lists/train-*", "teacher_scores/*/*.parquet"):
        path = next(output_directory.glob(pattern))
        path.write_bytes(path.read_bytes()[:100])
    log = local_cluster.run_job(recipe, f"output={output_directory}")
    assert "train: up to date" in log
    assert "distill: done" in log
    assert_same_outputs(output_directory, reference_output)


@pytest.mark.slow
def test_killed_training_worker_resumes(local_cluster, recipe, tmp_path):
    """It uses every GPU of the host, if there are any."""
    train = {"model": recipe["train"]["model"], "zero_stage": 2, "checkpoint_every": 200, "pairs": {"epochs": 2}}
    training_recipe = {"curate": recipe["curate"], "train": train}
    jobs = {
        name: local_cluster.start_job(training_recipe, f"output={tmp_path / name}") for name in ("reference", "killed")
    }
    checkpoint_pattern = "killed/.work/train/kept/*/*/step-*.safetensors"
    wait_until(lambda: any(tmp_path.glob(checkpoint_pattern)) or jobs["killed"].poll() is not None)
    assert jobs["killed"].poll() is None, jobs["killed"].read_log()
    processes = get_process_tree(jobs["killed"])
    worker = next(process for process in processes if "RayTrainWorker" in "".join(get_command_lines(process)[:1]))
    worker.kill()
    for job in jobs.values():
        assert job.wait(300) == 0, job.read_log()

    summary = json.loads((tmp_path / "killed/.manifests/train.json").read_text())["summary"]["pairs"]
    assert len(summary["resumed_from"]) == 1
    gpu_count = torch.cuda.device_count()
    assert (summary["device"], summary["workers"]) == (("cuda", gpu_count) if gpu_count else ("cpu", 1))
    assert_same_weights(tmp_path / "killed", tmp_path / "reference")


@pytest.mark.slow
def test_training_starts_on_the_available_gpus_and_grows_and_shrinks(local_cluster, recipe, tmp_path):
    local_cluster.environment |= {
        "RERANK_RAY_SIMULATED_GPUS": "1",
        "RERANK_RAY_NODES": "[{CPU: 1, GPU: 1, max_workers: 2}]",
    }
    local_cluster.start_head()
    nodes = [local_cluster.start_worker(gpu_count=1)]
    train = {"model": recipe["train"]["model"], "restarts": 0, "checkpoint_every": 20, "pairs": {"epochs": 1000}}
    job = local_cluster.start_job({"curate": recipe["curate"], "train": train}, f"output={tmp_path}/out")

    def read_progress():
        assert job.poll() is None, job.read_log()
        paths = list(tmp_path.glob("out/.work/train/kept/*/*/progress.json"))
        return json.loads(paths[0].read_text()) if paths else {"step": 0, "resumed_from": []}

    def wait_for_steps(resume_count):
        """Wait for a checkpoint after `resume_count` resumes, and return whether each node has a worker."""
        wait_until(lambda: len(read_progress()["resumed_from"]) >= resume_count, timeout_seconds=600)
        first_step = read_progress()["step"]
        wait_until(lambda: read_progress()["step"] > first_step + 40)
        return [bool(find_node_with_process([node], "RayTrainWorker")) for node in nodes]

    assert wait_for_steps(resume_count=0) == [True]
    nodes.append(local_cluster.start_worker(gpu_count=1))
    assert wait_for_steps(resume_count=1) == [True, True]
    kill_process_tree(nodes.pop(0))
    assert wait_for_steps(resume_count=2) == [True]
    assert "a node was lost" in job.read_log()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU must be unusable")
def test_worker_with_an_unusable_gpu_stops_the_job(local_cluster, recipe, tmp_path):
    local_cluster.start_head()
    local_cluster.start_worker(gpu_count=1)
    model_directory = recipe["train"]["model"]
    for section in (
        {"train": {"model": model_directory}},
        {"score": {"path": "dataset/val", "model": model_directory}},
    ):
        log = local_cluster.run_job(
            {"curate": recipe["curate"]} | section, f"output={tmp_path}/out", expected_exit_code=2
        )
        assert "was given a GPU, but torch" in log


@pytest.mark.slow
def test_ctrl_c_leaves_no_process(local_cluster, recipe, tmp_path):
    output_directory = tmp_path / "out"
    job = local_cluster.start_job(
        recipe | {"distill": None}, f"output={output_directory}", "train.pairs={}", "train.lists=null"
    )
    wait_until(get_stage_running_predicates(output_directory, job)["train"])
    job_processes = get_process_tree(job)
    assert len(job_processes) > 5
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 1
    assert "Interrupted" in job.read_log()
    _, remaining_processes = psutil.wait_procs(job_processes, 15)
    assert [process for process in remaining_processes if process.status() != psutil.STATUS_ZOMBIE] == []


def make_tmpfs_command_prefix(directory, size):
    """Return a command prefix that mounts an empty tmpfs of `size` on `directory`, in a private mount namespace."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    prefix += [f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', str(directory)]
    directory.mkdir(exist_ok=True)
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mount namespaces are not available")
    return prefix


@pytest.mark.slow
def test_job_fails_if_a_node_does_not_share_a_path(local_cluster, recipe, tmp_path):
    local_cluster.start_head()
    local_cluster.start_worker(command_prefix=make_tmpfs_command_prefix(tmp_path / "private", "100m"))
    curate_recipe = {"curate": recipe["curate"]}
    log = local_cluster.run_job(curate_recipe, f"output={tmp_path}/private/out", expected_exit_code=2)
    assert f"does not share {tmp_path}/private/out with the head. Use an s3://" in log
    path = write_pairs(tmp_path / "private/in.jsonl", generate_word_pairs(10))
    log = local_cluster.run_job(
        curate_recipe, f"output={tmp_path}/out", f"curate.sources.words.path={path}", expected_exit_code=2
    )
    assert f"does not share {path}" in log


@pytest.mark.slow
def test_job_reports_a_full_disk_and_resumes_once_space_is_freed(local_cluster, recipe, reference_output, tmp_path):
    namespace_process = local_cluster.start_process(
        *make_tmpfs_command_prefix(tmp_path / "disk", "1m"), "sleep", "3600"
    )
    wait_until(lambda: get_command_lines(namespace_process) == ["sleep 3600"])
    nsenter_prefix = ["nsenter", f"--target={namespace_process.pid}", "--user", "--mount", "--preserve-credentials"]
    output_directory = tmp_path / "disk/out"
    # The path of the tmpfs from outside its mount namespace.
    mounted_directory = Path(f"/proc/{namespace_process.pid}/root{tmp_path}/disk")

    def resize_disk(size):
        subprocess.run([*nsenter_prefix, "mount", "-o", f"remount,size={size}", tmp_path / "disk"], check=True)

    assert "a disk is full" in local_cluster.run_job(
        recipe, f"output={output_directory}", expected_exit_code=2, command_prefix=nsenter_prefix
    )
    resize_disk("200m")
    job = local_cluster.start_job(
        recipe, f"output={output_directory}", "train.restarts=1", command_prefix=nsenter_prefix
    )
    wait_until(get_stage_running_predicates(mounted_directory / "out", job)["train"])
    with pytest.raises(OSError, match="No space"), (mounted_directory / "filler").open("wb") as filler:
        filler.write(bytes(200 << 20))
    assert job.wait(300) == 2, job.read_log()
    assert "a disk is full" in job.read_log()
    (mounted_directory / "filler").unlink()
    local_cluster.run_job(recipe, f"output={output_directory}", command_prefix=nsenter_prefix)
    assert_same_outputs(mounted_directory / "out", reference_output)


REPORT_USAGE_SCRIPT = """
import json, ray, time
ray.init(logging_level="ERROR")
while True:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    used_gpus = ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)
    print("resource_usage", json.dumps([len(nodes), sum("GPU" in node for node in nodes), used_gpus]), flush=True)
    time.sleep(0.4)
"""


@pytest.mark.slow
def test_cluster_scales_from_zero_workers_and_back_with_fake_gpus(local_cluster, recipe, tmp_path):
    local_cluster.environment |= {"RERANK_RAY_SIMULATED_GPUS": "1"}

    def make_node_type(max_workers, **resources):
        resources |= {"object_store_memory": OBJECT_STORE_BYTES}
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": max_workers}

    provider = {"type": "fake_multinode", "gcs_address": local_cluster.address, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    config = {"cluster_name": "test", "max_workers": 3, "idle_timeout_minutes": 0.25, "provider": provider}
    config |= {
        "head_node_type": "ray.head.default",
        "auth": {},
        "upscaling_speed": 1.0,
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "initialization_commands": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }
    config["available_node_types"] = {
        "ray.head.default": make_node_type(0, CPU=0),
        "cpu": make_node_type(1, CPU=1),
        "gpu": make_node_type(2, CPU=1, GPU=1),
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    head = local_cluster.start_head(
        f"--autoscaling-config={tmp_path}/cluster.yaml",
        RAY_FAKE_CLUSTER="1",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    )
    watcher = local_cluster.start_process(sys.executable, "-c", REPORT_USAGE_SCRIPT)

    def read_latest_usage():
        """Return the latest [worker node count, GPU node count, GPUs in use], or None before the first report."""
        lines = watcher.read_log().splitlines(keepends=True)
        reports = [line for line in lines if line.startswith("resource_usage ") and line.endswith("\n")]
        return json.loads(reports[-1].removeprefix("resource_usage ")) if reports else None

    assert wait_until(read_latest_usage) == [0, 0, 0]
    job = local_cluster.start_job(recipe, f"output={tmp_path}/out", "train.workers=null")
    peak_usage = {}
    deadline = time.monotonic() + 600
    while job.poll() is None:
        assert time.monotonic() < deadline, job.read_log()
        assert head.poll() is None, head.read_log()
        started_stages = [line.partition(":")[0] for line in job.read_log().splitlines() if line.endswith(": started")]
        if started_stages:
            stage = started_stages[-1]
            peak_usage[stage] = np.maximum(peak_usage.get(stage, 0), read_latest_usage())
        time.sleep(0.2)
    assert job.returncode == 0, job.read_log()
    assert peak_usage["curate"][1:].tolist() == [0, 0]
    assert all(peak_usage[stage][2] >= 1 for stage in ("distill", "evaluate", "score"))
    assert peak_usage["train"][1] == 2  # nodes; training may have finished on the first of them
    assert peak_usage["train"][2] >= 1
    wait_until(lambda: read_latest_usage() == [0, 0, 0])
