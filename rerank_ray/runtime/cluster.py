"""Connect to the cluster that the job was submitted to, or start a private local one."""

import atexit
import functools
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rerank_ray.console import progress
from rerank_ray.errors import UserError
from rerank_ray.runtime import ray_internals

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS: listen on loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # saves starting a process; a local node is never drained
    # After the default of 1 s, a short training run would end the idle workers, and evaluation would import anew.
    "RAY_idle_worker_killing_time_threshold_ms": "120000",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
PROVIDER_FILE_NAME = "ray_bootstrap_config.yaml"
CONNECT_TIMEOUT_SECONDS = 30


def create_private_environment() -> dict[str, str]:
    """Return environment variables under which Ray listens on loopback only and makes no outbound requests."""
    return PRIVATE_ENVIRONMENT | {"HOME": _create_private_home(Path.home())}


@functools.cache  # Ray writes its authentication token there once per process, and each later instance needs it
def _create_private_home(user_home: Path) -> str:
    """Return a temporary home directory, with symlinks to the user's caches and credentials.

    Even with usage statistics disabled, Ray queries the cloud metadata address for its provider, unless a file in the
    home directory names one.
    """
    temporary_directory = tempfile.TemporaryDirectory(prefix="rerank-ray-home-")
    atexit.register(temporary_directory.cleanup)
    private_home = Path(temporary_directory.name)
    if os.access(user_home, os.W_OK):
        # Otherwise downloaded models would be deleted with the temporary home directory.
        (user_home / ".cache").mkdir(exist_ok=True)
    for entry in user_home.iterdir() if user_home.is_dir() else ():
        if entry.name == ".ray":
            shutil.copytree(entry, private_home / entry.name)  # Ray refuses to create a token behind a symlink
        elif entry.name != PROVIDER_FILE_NAME:
            (private_home / entry.name).symlink_to(entry)
    (private_home / PROVIDER_FILE_NAME).write_text("provider: {type: local}\n")
    return str(private_home)


@contextmanager
def connect_ray(cpus: int | None = None) -> Iterator[None]:
    """Use an existing connection, else RAY_ADDRESS (set by `ray job submit`), else a new local Ray with `cpus` CPUs."""
    address = os.environ.get("RAY_ADDRESS", "")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
    elif address not in ("", "local"):
        _check_address_reachable(address)
        with _open_ray_session(address):
            yield
    else:
        progress.print_status("Starting a local Ray")
        with (
            _override_environment(create_private_environment()),  # first, because the next step imports Ray
            ray_internals.disable_multi_node_mode(),
            _open_ray_session("local", num_cpus=cpus, include_dashboard=False, **ray_internals.LOOPBACK_INIT_OPTIONS),
        ):
            yield


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and restore the whole environment on exit, which also undoes what Ray has set."""
    original_environment = os.environ.copy()
    try:
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(original_environment)


def _check_address_reachable(address: str) -> None:
    """Fail early for an unreachable `host:port`, which `ray.init` would retry for 15 minutes."""
    match = re.fullmatch(r"([\w.-]+):(\d+)", address)
    if match is None:
        return
    host, port = match.groups()
    try:
        socket.create_connection((host, int(port)), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise _make_connection_error(address, error) from None


@contextmanager
def _open_ray_session(address: str, **init_options: object) -> Iterator[None]:
    import ray

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address=address, **init_options)
        except ConnectionError as error:
            raise _make_connection_error(address, error) from None
        if threading.current_thread() is threading.main_thread():
            # Ray's handler would terminate the process without unwinding the stack.
            signal.signal(signal.SIGTERM, sigterm_handler)
        yield
    finally:
        ray.shutdown()


def _make_connection_error(address: str, cause: OSError) -> UserError:
    return UserError(f"no Ray cluster answers at RAY_ADDRESS={address}: {cause}")
