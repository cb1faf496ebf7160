"""Endpoints in the score and curate stages, and a real server.

The last test needs `llama-server` on the PATH, and a GGUF file of SmolLM2-135M-Instruct in RERANK_RAY_GGUF.
"""

import os
import random
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import suppress

import pytest

import rerank_ray
from rerank_ray import UserError
from rerank_ray.pipeline import dry_run
from tests.support.cluster import create_local_cluster, kill_process_tree, wait_until
from tests.support.data import generate_sentence, read_rows, run_curate, write_jsonl, write_pairs
from tests.support.endpoint import make_completion, run_mock_endpoint

API_KEY = "key-0123456789"


def test_score_stage_gives_null_for_invalid_rows_and_unusable_answers(cluster, tmp_path, capsys):
    pairs = [("red", "red car"), ("red", ""), ("red", "odd"), ("red", "blue car"), ("red", "red car")]
    with run_mock_endpoint(lambda request: make_completion("?") if '"odd"' in request.prompt else None) as server:
        score = {"path": write_pairs(tmp_path / "pairs.jsonl", pairs), "model": server.make_settings("chat_api")}
        recipe = {"output": str(tmp_path / "out"), "score": score}
        dry_run(recipe)
        assert "up to about 6 requests" in capsys.readouterr().out
        summary = rerank_ray.build(recipe)["score"]
    assert [row["score"] for row in read_rows(tmp_path / "out/scores")] == [3, None, None, 0, 3]
    assert (summary["unscored"], len(server.requests)) == (2, 1 + 3)


def test_dry_run_estimates_the_requests_of_a_teacher_in_curate(tmp_path, capsys):
    rng = random.Random(0)
    rows = [{"question": generate_sentence(rng, 4), "answer": generate_sentence(rng)} for _ in range(30)]
    with run_mock_endpoint() as server:
        source = {"kind": "qa", "path": write_jsonl(tmp_path / "faq.jsonl", rows), "negatives": 2}
        sources = {"faq": source | {"teacher": server.make_settings("chat_api")}, "other": source}
        dry_run({"output": str(tmp_path / "out"), "curate": {"sources": sources}})
    assert f"send text to {server.url}/v1/chat/completions: up to about 91 requests" in capsys.readouterr().out
    assert not server.requests


@pytest.mark.slow
def test_rerank_api_filters_mined_negatives_by_a_margin_of_logits(cluster, tmp_path):
    rng = random.Random(0)
    questions = [f"общее {generate_sentence(rng, 4)}" for _ in range(30)]
    rows = [{"question": question, "answer": f"{question} {generate_sentence(rng)}"} for question in questions]
    with run_mock_endpoint() as server:
        source = {"kind": "qa", "path": write_jsonl(tmp_path / "faq.jsonl", rows), "negatives": 2}
        summary, kept_rows, _ = run_curate(
            tmp_path / "out", {"faq": source | {"teacher": server.make_settings("rerank_api")}}
        )
    assert summary["teachers"]["faq"]["scored"] == len(kept_rows) > 30


@pytest.mark.slow
def test_rerun_after_a_kill_requests_only_uncached_pairs(tmp_path):
    pairs = [("red", f"red car {index}") for index in range(100)]
    resume_event = threading.Event()

    def answer_after_event(request):
        if server.requests.index(request) > 60:
            resume_event.wait(120)

    with run_mock_endpoint(answer_after_event) as server, create_local_cluster(tmp_path) as local_cluster:
        model = server.make_settings("chat_api", concurrency=4)
        recipe = {
            "output": f"{tmp_path}/out",
            "score": {"path": write_pairs(tmp_path / "a.jsonl", pairs), "model": model},
        }
        job = local_cluster.start_job(recipe)
        wait_until(lambda: len(server.requests) == 1 + 60 + 4)  # the test request, the answered ones, those in flight
        time.sleep(1)
        kill_process_tree(job)
        resume_event.set()
        server.requests.clear()
        local_cluster.run_job(recipe)
    assert len(server.requests) == 40
    assert [row["score"] for row in read_rows(tmp_path / "out/scores")] == [3] * 100


@pytest.fixture(scope="module")
def llama_settings():
    executable = shutil.which("llama-server")
    model_path = os.environ.get("RERANK_RAY_GGUF", "")
    if not executable:
        pytest.skip("llama-server is not on the PATH; conda-forge's package llama.cpp has it")
    if not os.path.isfile(model_path):
        pytest.skip("RERANK_RAY_GGUF does not name a GGUF file of SmolLM2-135M-Instruct")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    options = ["--host", "127.0.0.1", "--port", str(port), "--api-key", API_KEY, "--ctx-size", "1024", "--threads", "1"]
    with subprocess.Popen([executable, "--model", model_path, *options, "--parallel", "2"]) as process:
        try:
            wait_until(is_ready)
            base_url = f"http://127.0.0.1:{port}/v1"
            yield {"kind": "chat_api", "name": "smollm2", "base_url": base_url, "api_key_env": "LLAMA_KEY"}
        finally:
            process.terminate()


@pytest.mark.slow
def test_llama_cpp_grades_pairs_and_writes_queries(llama_settings, cluster, tmp_path, monkeypatch):
    passages = [
        "The night train to Vienna leaves the city at nine and arrives at six.",
        "Cats purr in the city when they are happy, and sometimes when they are hurt.",
        "To reset your city library password, open the portal and choose Forgot Password.",
    ]
    pairs = [("When does the train leave?", passage) for passage in [*passages, " ".join(map(str, range(1000)))]]
    score = {"path": write_pairs(tmp_path / "pairs.jsonl", pairs), "model": llama_settings}
    recipe = {"output": str(tmp_path / "out"), "score": score}
    monkeypatch.setenv("LLAMA_KEY", "wrong-key")
    with pytest.raises(UserError, match=r"HTTP 401.*Check the key in LLAMA_KEY"):
        rerank_ray.build(recipe)

    monkeypatch.setenv("LLAMA_KEY", API_KEY)
    cost = rerank_ray.build(recipe)["score"]["endpoint_cost"]
    *scores, long_passage_score = [row["score"] for row in read_rows(tmp_path / "out/scores")]
    assert all(0 < score < 3 and not score.is_integer() for score in scores), scores  # they come from logprobs
    assert long_passage_score is None
    assert "context size" in cost["rejection"]

    write_jsonl(tmp_path / "docs/corpus.jsonl", [{"id": index, "text": text} for index, text in enumerate(passages)])
    collection = {"path": str(tmp_path / "docs"), "made_queries": 24}
    generator = llama_settings | {"request_options": {"seed": 0}}
    distill = {"collections": {"docs": collection}, "teacher": None, "query_generator": generator, "val_share": 0}
    summary = rerank_ray.build({"output": recipe["output"], "distill": distill})["distill"]
    assert summary["query_generator"]["cost"]["requests"] == 1 + 24
    assert summary["splits"]["train"] == len(read_rows(tmp_path / "out/lists")) > 0
