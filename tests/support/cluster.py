"""Real Ray nodes as processes on loopback, and jobs that run on them."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from rerank_ray.runtime.cluster import create_private_environment
from tests.conftest import ROOT

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
OBJECT_STORE_BYTES = 200 << 20
# Adds a node as ray.cluster_utils does. `ray start --address` would need Ray to listen on every interface.
WORKER_SCRIPT = f"""
import signal, sys, ray
parameters = ray._private.parameter.RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, num_gpus=int(sys.argv[2]),
    object_store_memory={OBJECT_STORE_BYTES}, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0,
)
node = ray._private.node.Node(parameters, head=False, spawn_reaper=False)
print("Ray runtime started")
signal.pause()
"""


def wait_until(condition, timeout_seconds=240):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} seconds"
        time.sleep(0.1)
    return result


def get_process_tree(process):
    """Return `process` followed by its descendants, or an empty list if it no longer exists."""
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_process_tree(process):
    """Simulate the loss of a node: all its processes receive SIGKILL at once, so none shuts down cleanly."""
    for member in get_process_tree(process):
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def get_command_lines(process):
    """Return the command lines of `process` and its descendants."""
    command_lines = []
    for member in get_process_tree(process):
        with suppress(psutil.Error):
            command_lines.append(" ".join(member.cmdline()))
    return command_lines


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class LoggedProcess(subprocess.Popen):
    """A subprocess that writes its stdout and stderr to `log_path`."""

    def __init__(self, command, environment, log_path):
        self.log_path = log_path
        with log_path.open("w") as log_file:
            super().__init__(list(map(str, command)), env=environment, stdout=log_file, stderr=subprocess.STDOUT)

    def read_log(self):
        return self.log_path.read_text()


class LocalCluster:
    """Starts nodes and jobs. Until `start_head` is called, each job starts its own Ray instance."""

    def __init__(self, directory, environment):
        self.directory = directory
        self.environment = environment
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.processes = []

    def start_process(self, *command, **environment_overrides):
        log_path = self.directory / f"process-{len(self.processes)}.log"
        process = LoggedProcess(command, self.environment | environment_overrides, log_path)
        self.processes.append(process)
        return process

    def _start_node(self, *command, **environment_overrides):
        node = self.start_process(*command, **environment_overrides)
        wait_until(lambda: "Ray runtime started" in node.read_log() or node.poll() is not None)
        assert node.poll() is None, node.read_log()
        return node

    def start_head(self, *options, **environment_overrides):
        self.environment |= {"RAY_ADDRESS": self.address}
        default_options = [
            "--block",
            "--node-ip-address=127.0.0.1",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
            "--num-cpus=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
            f"--port={self.port}",
            "--include-dashboard=false",
        ]
        return self._start_node(RAY_EXECUTABLE, "start", "--head", *default_options, *options, **environment_overrides)

    def start_worker(self, command_prefix=(), gpu_count=0):
        return self._start_node(*command_prefix, sys.executable, "-c", WORKER_SCRIPT, self.address, gpu_count)

    def start_job(self, recipe, *arguments, command_prefix=()):
        recipe_path = self.directory / f"recipe-{len(self.processes)}.yaml"
        recipe_path.write_text(yaml.safe_dump(recipe))
        command = [sys.executable, ROOT / "jobs/build.py", "--config", recipe_path, *arguments]
        return self.start_process(*command_prefix, *command)

    def run_job(self, recipe, *arguments, expected_exit_code=0, command_prefix=()):
        """Wait for a new job to exit with `expected_exit_code`, and return its log."""
        job = self.start_job(recipe, *arguments, command_prefix=command_prefix)
        assert job.wait(600) == expected_exit_code, job.read_log()
        return job.read_log()


@contextmanager
def create_local_cluster(directory):
    """Yield a `LocalCluster` that writes its logs and recipes to `directory`, and kill its processes on exit."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory:
        # Without RAY_TMPDIR, `ray start` would register itself as the user's current cluster.
        private_environment = create_private_environment() | {"RAY_TMPDIR": ray_directory}
        overrides = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONUNBUFFERED": "1"}
        cluster = LocalCluster(directory, dict(os.environ) | private_environment | overrides)
        try:
            yield cluster
        finally:
            for process in reversed(cluster.processes):
                if process.poll() is None:
                    kill_process_tree(process)
