"""Complete recipes, through Ray Data and Ray Train."""

import json
import os
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder

import rerank_ray
from rerank_ray import Reranker, UserError
from rerank_ray.recipe_loader import get_shipped_recipes_directory
from rerank_ray.storage import filesystem
from rerank_ray.train.stage import TrainStage
from tests.support.data import generate_word_pairs, write_pairs

pytestmark = pytest.mark.usefixtures("cluster")


@contextmanager
def poll_in_background(callback):
    """Call `callback` every 0.2 seconds in a thread while the block runs."""
    stop_event = threading.Event()

    def poll():
        while not stop_event.wait(0.2):
            with suppress(psutil.Error):
                callback()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def get_descendant_processes():
    return psutil.Process().children(recursive=True)


def kill_worker_after_step(output_directory, step):
    """Return a context manager that kills one training worker once a checkpoint at or after `step` exists."""
    killed_workers = []

    def kill_worker_once():
        if killed_workers:
            return
        if any(path.name >= f"step-{step:09}" for path in output_directory.rglob("step-*")):
            time.sleep(0.1)
            processes = get_descendant_processes()
            worker = next(process for process in processes if "RayTrainWorker" in " ".join(process.cmdline()))
            killed_workers.append(worker)
            worker.kill()

    return poll_in_background(kill_worker_once)


def interrupt_before_phase(interrupted_phase_name):
    """Return a patch that raises `KeyboardInterrupt(job_directory)` instead of running the named phase."""
    run_phase = TrainStage._run_phase

    def run_phase_or_interrupt(stage, phase_name, phase, model, job_directory, *arguments):
        if phase_name == interrupted_phase_name:
            raise KeyboardInterrupt(job_directory)
        return run_phase(stage, phase_name, phase, model, job_directory, *arguments)

    return mock.patch.object(TrainStage, "_run_phase", run_phase_or_interrupt)


def copy_directory(source_url, destination_url):
    for name in filesystem.list_files_recursively(source_url):
        filesystem.copy_file(f"{source_url}/{name}", f"{destination_url}/{name}")


def test_quickstart_passes_require_gain_and_is_up_to_date_on_rerun(tmp_path, capsys):
    listening_addresses = set()

    def record_listening_addresses():
        for process in get_descendant_processes():
            for connection in process.net_connections():
                if connection.status == "LISTEN":
                    listening_addresses.add(connection.laddr.ip)

    with poll_in_background(record_listening_addresses):
        overrides = [f"output={tmp_path}", "train.workers=2", "train.zero_stage=2"]
        summaries = rerank_ray.build(None, overrides, require_gain=True)
    assert listening_addresses, "no listening socket was seen"
    assert listening_addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    stdout = capsys.readouterr().out
    # Progress lines are indented, and a slow machine prints more of them.
    assert sum(not line.startswith(" ") for line in stdout.splitlines()) < 65
    assert all(word in stdout for word in ("Recommendation: Ship trained", "near_duplicate 1", str(tmp_path)))
    results = json.loads((tmp_path / "evaluation/results.json").read_text())["helpdesk"]
    assert results["trained"]["ndcg_at_10"] - 0.1 > results["base"]["ndcg_at_10"] > results["first_stage"]["ndcg_at_10"]
    assert any((tmp_path / "tensorboard").rglob("events.*"))
    assert "TrainingReport" not in (tmp_path / "run.log").read_text()

    rows = datasets.load_dataset(str(tmp_path / "dataset"), cache_dir=str(tmp_path / "cache"))["test"]
    pairs = [*zip(rows["query"], rows["passage"], strict=True), ("long", "word " * 900)]
    scores = Reranker(tmp_path / "model", precision="fp32").predict(pairs)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path / "model")).predict(pairs), scores, atol=1e-4)

    # A fresh copy of the same files is the same input.
    recipes_copy = shutil.copytree(get_shipped_recipes_directory(), tmp_path / "copy")
    assert rerank_ray.build(recipes_copy / "quickstart.yaml", [f"output={tmp_path}", "train.zero_stage=2"]) == summaries
    assert capsys.readouterr().out.count("up to date") == 3
    with pytest.raises(UserError, match=r"train.workers=3 needs 3 CPUs, but this cluster can never have more than 2"):
        rerank_ray.build(None, [f"output={tmp_path}", "train.workers=3", "train.lists.epochs=1"])
    assert "curate: up to date" in capsys.readouterr().out


@pytest.fixture
def recipe(tmp_path, make_tiny_model):
    source = {"kind": "pairs", "path": write_pairs(tmp_path / "pairs.jsonl", generate_word_pairs(400))}
    pairs = {"epochs": 3, "batch_size": 8, "max_rows": 250, "learning_rate": 1e-3}
    train = {"model": make_tiny_model(), "workers": 2, "zero_stage": 2, "checkpoint_every": 10, "pairs": pairs}
    return {"output": str(tmp_path / "out"), "curate": {"sources": {"words": source}}, "train": train}


@pytest.mark.slow
def test_training_resumes_to_identical_weights_after_worker_and_job_failures(recipe, tmp_path, capsys):
    recipe["distill"] = {"collections": {"own": "dataset/train"}, "teacher": None, "retriever": "bm25", "list_size": 4}
    recipe["train"]["lists"] = {"loss": "infonce", "max_steps": 5}
    reference_summary = rerank_ray.build(recipe, [f"output={tmp_path}/reference"])["train"]
    assert reference_summary["pairs"]["pairs"] == 3 * 250
    output_directory = tmp_path / "out"

    with kill_worker_after_step(output_directory, 20), pytest.raises(Exception, match="Training failed"):
        rerank_ray.build(recipe, ["train.restarts=0"])

    # Different settings or data select another checkpoint directory; execution-only settings do not.
    for override, expected_to_resume in (
        ("train.pairs.learning_rate=1", False),
        ("curate.sources.words.cap=99", False),
        ("train.zero_stage=3", True),
    ):
        with interrupt_before_phase("pairs"), pytest.raises(KeyboardInterrupt) as interrupt:
            rerank_ray.build(recipe, [override])
        assert any(Path(str(interrupt.value)).glob("step-*")) == expected_to_resume

    with (
        kill_worker_after_step(output_directory, 60),
        interrupt_before_phase("lists"),
        pytest.raises(KeyboardInterrupt),
    ):
        rerank_ray.build(recipe)
    resumed_summary = rerank_ray.build(recipe)["train"]
    assert "pairs: finished by an earlier run" in capsys.readouterr().out
    assert len(resumed_summary["pairs"]["resumed_from"]) == 2
    expected_curves = [phase["curve"] for phase in reference_summary.values()]
    assert [phase["curve"] for phase in resumed_summary.values()] == expected_curves
    actual_weights = load_file(output_directory / "model/model.safetensors")
    expected_weights = load_file(tmp_path / "reference/model/model.safetensors")
    torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)
    assert not (output_directory / ".work").exists()


@pytest.mark.slow
def test_out_of_memory_error_names_the_settings_to_lower(recipe):
    huge_bucket_override = "train.deepspeed={zero_optimization: {reduce_bucket_size: 1000000000000000}}"
    with pytest.raises(UserError, match=r"ran out of memory. Lower train.micro_batch_tokens"):
        rerank_ray.build(recipe, [huge_bucket_override, "train.restarts=0"])


def test_single_class_training_data_raises_user_error(recipe, tmp_path):
    write_pairs(tmp_path / "pairs.jsonl", generate_word_pairs(40)[1::2])
    with pytest.raises(UserError, match="every training row has the label 1"):
        rerank_ray.build(recipe)


@pytest.mark.slow
def test_build_reads_from_and_writes_to_s3(recipe, bucket, tmp_path):
    filesystem.copy_file(str(tmp_path / "pairs.jsonl"), f"{bucket}/in/pairs-1.jsonl")
    copy_directory(str(get_shipped_recipes_directory() / "sample/helpdesk"), f"{bucket}/helpdesk")
    recipe |= {"output": f"{bucket}/out", "evaluate": {"sets": {"helpdesk": f"{bucket}/helpdesk"}}}
    overrides = [f"curate.sources.words.path={bucket}/in/pairs-*.jsonl", "train.workers=1", "train.pairs.max_steps=12"]
    overrides += ["evaluate.models.base=null"]
    summaries = rerank_ray.build(recipe, overrides)
    assert (summaries["curate"]["read"], summaries["evaluate"]["sets"]["helpdesk"]["queries"]) == (400, 75)
    output_files = filesystem.list_files_recursively(f"{bucket}/out")
    assert {"model/model.safetensors", "evaluation/results.json", "run.log"} <= set(output_files)
    assert not any(name.startswith(".work") for name in output_files)
    assert rerank_ray.build(recipe, overrides) == summaries


@pytest.mark.slow
def test_teacher_loads_from_s3_and_reuses_cached_scores(recipe, bucket, make_tiny_model):
    copy_directory(make_tiny_model(), f"{bucket}/teacher")
    distill = {"collections": {"own": "dataset/train"}, "teacher": f"{bucket}/teacher", "store": f"{bucket}/scores"}
    recipe |= {"distill": distill | {"retriever": "bm25", "list_size": 4}, "train": None}
    first_cost = rerank_ray.build(recipe, [f"output={bucket}/a"])["distill"]["teacher"]
    second_cost = rerank_ray.build(recipe, [f"output={bucket}/b"])["distill"]["teacher"]
    assert first_cost["scored"] > 1000
    assert (second_cost["scored"], second_cost["reused"]) == (0, first_cost["scored"] + first_cost["reused"])


def test_local_ray_disables_usage_stats_and_sends_no_metadata_request():
    @ray.remote
    def probe_usage_reporting():
        from ray._common.usage import usage_lib

        with mock.patch.object(
            usage_lib, "get_cloud_from_metadata_requests", side_effect=AssertionError
        ) as metadata_request:
            cluster_config = usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
        return usage_lib.usage_stats_enabled(), cluster_config.cloud_provider, metadata_request.called

    assert ray.get(probe_usage_reporting.remote()) == (False, "local", False)
