"""`rerank-ray serve` as a process, and the application on Ray Serve."""

import json
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from rerank_ray.cli import main
from rerank_ray.serve.service import load_service
from rerank_ray.serve.settings import ServeSettings
from rerank_ray.storage import filesystem
from tests.conftest import ROOT
from tests.serve.helpers import BODY, CALIBRATION, PAIRS, open_request, read_metric
from tests.support.cluster import LoggedProcess, create_local_cluster, find_free_port, get_command_lines, wait_until


def test_server_listens_on_loopback_and_finishes_a_request_after_sigterm(model_directory, tmp_path):
    command = [sys.executable, ROOT / "jobs/serve.py", model_directory, "--port=0", "--precision=fp32"]
    process = LoggedProcess(command, os.environ | {"PYTHONPATH": str(ROOT)}, tmp_path / "server.log")
    try:
        wait_until(lambda: "Serving" in process.read_log() or process.poll() is not None)
        assert process.poll() is None, process.read_log()
        server = psutil.Process(process.pid)
        assert [connection.laddr.ip for connection in server.net_connections()] == ["127.0.0.1"]
        assert "raylet" not in " ".join(get_command_lines(process))

        content = json.dumps(BODY).encode()
        client = httpx.Client(base_url=re.search(r"http://\S+", process.read_log())[0], trust_env=False)
        with client, open_request(client, len(content)) as connection:
            wait_until(lambda: read_metric(client, "rerank_active_requests") == 1)
            process.terminate()
            wait_until(lambda: all(item.status != psutil.CONN_LISTEN for item in server.net_connections()))
            connection.sendall(content)
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        assert process.wait(60) == 0, process.read_log()
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-requests=0"], "max_requests: Input should be greater than 0"),
        (["--api-key-env=ABSENT_VARIABLE"], "an environment variable that is set"),
        ([], "has no config.json"),
    ],
)
def test_invalid_argument_exits_with_status_2(tmp_path, capsys, arguments, message):
    assert main(["serve", str(tmp_path), "--port=0", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_port_in_use_exits_with_status_2(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        assert main(["serve", str(tmp_path), f"--port={other_server.getsockname()[1]}"]) == 2
    assert "Address already in use" in capsys.readouterr().err


@pytest.mark.slow
def test_model_is_loaded_from_an_object_store(bucket, model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: tmp_path)  # for the download cache
    for path in model_directory.iterdir():
        filesystem.copy_file(str(path), f"{bucket}/served/{path.name}")
    assert load_service(ServeSettings(model=f"{bucket}/served")).scoring_config.calibration == CALIBRATION


@pytest.mark.slow
def test_ray_serve_config_serves_the_model_and_adds_a_replica_under_load(model, model_directory, tmp_path):
    config = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text())
    config["http_options"]["port"] = port = find_free_port()
    (application,) = config["applications"]
    application["args"] = {"model": str(model_directory), "precision": "fp32", "max_documents": 100}
    (deployment,) = application["deployments"]
    deployment["ray_actor_options"]["num_cpus"] = 1
    # The tiny model answers so quickly that, on average, less than one request is ongoing.
    deployment["autoscaling_config"] |= {"max_replicas": 2, "upscale_delay_s": 0, "target_ongoing_requests": 0.1}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_healthy():
        assert process.poll() is None, process.read_log()
        with suppress(httpx.TransportError):
            return client.get("/health").status_code == 200

    def send_load_and_count_replicas():
        body = BODY | {"documents": [f"passage {index} " * 30 for index in range(30)]}
        responses = executor.map(lambda _: client.post("/v2/rerank", json=body), range(16))
        assert {response.status_code for response in responses} == {200}
        replica_start_times.add(read_metric(client, "process_start_time_seconds"))
        return len(replica_start_times)

    replica_start_times = set()
    with create_local_cluster(tmp_path) as cluster, client, ThreadPoolExecutor(8) as executor:
        cluster.start_head("--num-cpus=2")
        serve_executable = Path(sys.executable).with_name("serve")
        process = cluster.start_process(
            serve_executable, "run", f"--address={cluster.address}", tmp_path / "serve.yaml"
        )
        wait_until(is_healthy)
        results = client.post("/v2/rerank", json=BODY).json()["results"]
        actual = {result["index"]: result["relevance_score"] for result in results}
        assert actual == pytest.approx(dict(enumerate(model.predict_probabilities(PAIRS))), rel=1e-4)
        assert client.post("/v2/rerank", json=BODY | {"documents": ["a"] * 101}).status_code == 422
        wait_until(lambda: send_load_and_count_replicas() == 2)
