"""Compare `rerank-ray serve` with Infinity and with `Reranker` in process, on a CPU; then overload it.

    python3.12 -m venv infinity && infinity/bin/pip install 'infinity-emb[server,torch,optimum]==0.0.80' \
        'transformers<4.49' 'torch<2.9'
    python benchmarks/serving.py --infinity infinity
    python benchmarks/serving.py --parts overload --overload-seconds 600

Infinity's `optimum` does not import with later versions of transformers and torch. A short trial selects Infinity's
fastest configuration, and the fastest one whose logits are right. Servers run one at a time and get the same requests.
"""

import argparse
import asyncio
import collections
import itertools
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx
import numpy as np
import psutil
import workloads
from huggingface_hub import hf_hub_download

from rerank_ray import Reranker

REQUEST_COUNTS = {(20, 1): 40, (20, 16): 64, (100, 1): 15, (100, 16): 32}  # by list size and client count
TRIAL_REQUEST_COUNT = 8
TRIAL_CLIENT_COUNT = 4
MAX_LOGIT_ERROR = 0.25  # bf16 stays below this
SERVER_NAME = "rerank-ray serve"


class InfinityConfig(NamedTuple):
    """The fields are the names of Infinity's settings."""

    engine: str
    dtype: str
    bettertransformer: bool
    batch_size: int

    @property
    def name(self):
        return f"{self.engine}{'+BetterTransformer' * self.bettertransformer}, {self.dtype}, batch {self.batch_size}"


class Endpoint(NamedTuple):
    url: str
    model_name: str = ""

    def make_body(self, query, passages):
        return {"model": self.model_name, "query": query, "documents": passages, "raw_scores": True}


class Measurement(NamedTuple):
    requests_per_second: float
    p95_seconds: float


@contextmanager
def start_server(command, environment=None):
    """Yield the base URL and the process, once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    base_url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log_file:
        command = [*command, "--host=127.0.0.1", f"--port={port}"]
        process = psutil.Popen(command, env=os.environ | (environment or {}), stdout=log_file, stderr=log_file)
        try:
            while not is_healthy(base_url):
                if process.poll() is not None:
                    sys.exit(f"{command} failed:\n{Path(log_file.name).read_text()}")
                time.sleep(0.5)
            yield base_url, process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
                process.wait()


def is_healthy(base_url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{base_url}/health").is_success
    return False


@contextmanager
def start_our_server(model_directory):
    with start_server([sys.executable, Path(__file__).parents[1] / "jobs/serve.py", model_directory]) as (url, process):
        yield Endpoint(f"{url}/v2/rerank"), process


@contextmanager
def start_infinity(environment_directory, directory_by_engine, configs):
    """Yield an endpoint for each of `configs`, all in one process."""
    settings = {field: [getattr(config, field) for config in configs] for field in InfinityConfig._fields}
    settings["model_id"] = [directory_by_engine[config.engine] for config in configs]
    settings["served_model_name"] = [config.name for config in configs]
    environment = {f"INFINITY_{name.upper()}": ";".join(map(str, values)) for name, values in settings.items()}
    environment |= {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0"}
    options = ["--device=cpu", "--no-model-warmup", "--log-level=warning"]
    with (
        tempfile.TemporaryDirectory() as home_directory,
        start_server(
            [environment_directory / "bin/infinity_emb", "v2", *options],
            environment | {"INFINITY_HOME": home_directory},
        ) as (url, _),
    ):
        yield {config: Endpoint(f"{url}/rerank", config.name) for config in configs}


def open_session():
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # shorter than uvicorn's
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(300))


async def measure_endpoint(endpoint, lists, client_count):
    """Each client sends its next request when it has the previous response."""
    pending_lists = iter(lists)
    durations = []

    async def run_client():
        for query, passages in pending_lists:
            request_time = time.perf_counter()
            async with session.post(endpoint.url, json=endpoint.make_body(query, passages)) as response:
                response.raise_for_status()
                assert len((await response.json())["results"]) == len(passages)
            durations.append(time.perf_counter() - request_time)

    async with open_session() as session:
        start_time = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return Measurement(len(lists) / (time.perf_counter() - start_time), np.percentile(durations, 95))


def time_reranker(model, lists):
    start_time = time.perf_counter()
    for query, passages in lists:
        model.rank(query, passages)
    return time.perf_counter() - start_time


def measure_logit_error(endpoint, query, passages, expected_logits):
    """This also warms up the server."""
    response = httpx.post(endpoint.url, json=endpoint.make_body(query, passages), timeout=300).raise_for_status()
    return max(abs(hit["relevance_score"] - expected_logits[hit["index"]]) for hit in response.json()["results"])


def sample_lists(arguments, request_count, list_size=20, seed=0):
    return workloads.sample_lists(arguments.work, math.ceil(request_count * arguments.scale), seed, list_size)


def select_infinity_configs(arguments, directory_by_engine, reference):
    """Return the fastest configuration whose logits are right, and the fastest of all if that is another."""
    variants = [("torch", "float32", True), ("torch", "int8", False), ("optimum", "float32", False)]
    if workloads.has_bf16():
        variants += [("torch", "bfloat16", True), ("torch", "bfloat16", False)]
    configs = [InfinityConfig(*variant, batch_size) for variant in variants for batch_size in arguments.batch_sizes]
    lists = sample_lists(arguments, TRIAL_REQUEST_COUNT, seed=1)
    rates, errors = {}, {}
    print("| Infinity's configuration | Requests/s in the trial | Logit error |\n|---|--:|--:|")
    with start_infinity(arguments.infinity, directory_by_engine, configs) as endpoints:
        for config, endpoint in endpoints.items():
            errors[config] = measure_logit_error(endpoint, *reference)
            rates[config] = asyncio.run(measure_endpoint(endpoint, lists, TRIAL_CLIENT_COUNT)).requests_per_second
            print(f"| {config.name} | {rates[config]:.2f} | {errors[config]:.3f} |", flush=True)
    accurate_configs = [config for config in configs if errors[config] <= MAX_LOGIT_ERROR]
    return list(dict.fromkeys([max(accurate_configs, key=rates.get), max(configs, key=rates.get)]))


def compare_throughput(arguments, model_directory):
    lists_by_load = {load: sample_lists(arguments, count, load[0]) for load, count in REQUEST_COUNTS.items()}
    ((query, passages),) = workloads.sample_lists(arguments.work, 1, seed=2)
    pairs = [(query, passage) for passage in passages]
    reference = (query, passages, Reranker(model_directory, precision="fp32").predict(pairs))
    errors, results = {}, {}

    def measure_server(name, endpoint):
        errors[name] = measure_logit_error(endpoint, *reference)
        results[name] = {
            load: asyncio.run(measure_endpoint(endpoint, lists, load[1])) for load, lists in lists_by_load.items()
        }

    with start_our_server(model_directory) as (endpoint, _):
        measure_server(SERVER_NAME, endpoint)
    if arguments.infinity:
        with tempfile.TemporaryDirectory() as onnx_directory:
            export_command = [arguments.infinity / "bin/optimum-cli", "export", "onnx", "--task=text-classification"]
            subprocess.run([*export_command, "--model", model_directory, onnx_directory], check=True, stdout=sys.stderr)
            directory_by_engine = {"torch": model_directory, "optimum": onnx_directory}
            for config in select_infinity_configs(arguments, directory_by_engine, reference):
                with start_infinity(arguments.infinity, directory_by_engine, [config]) as endpoints:
                    measure_server(f"Infinity ({config.name})", endpoints[config])

    print("\n| List | Clients | System | Requests/s | 95% ms | Ours over it | Logit error |")
    print("|--:|--:|---|--:|--:|--:|--:|")
    for load, (name, measurements) in itertools.product(lists_by_load, results.items()):
        rate, p95_seconds = measurements[load]
        ratio = results[SERVER_NAME][load].requests_per_second / rate
        cells = [*load, name, f"{rate:.2f}", f"{1000 * p95_seconds:,.0f}", f"{ratio:.2f}", f"{errors[name]:.3f}"]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare_with_reranker(arguments, model_directory):
    """The two alternate after each client's request, since the machine's speed drifts by more than they differ."""
    model = Reranker(model_directory)
    time_reranker(model, sample_lists(arguments, 2, seed=1))
    print("\n| List | Clients | Server, requests/s | `Reranker` in process | Ratio |\n|--:|--:|--:|--:|--:|")
    with start_our_server(model_directory) as (endpoint, _):
        for (list_size, client_count), request_count in REQUEST_COUNTS.items():
            lists = sample_lists(arguments, request_count // 2, list_size)
            server_seconds = reranker_seconds = 0
            for batch in itertools.batched(lists, client_count, strict=False):
                server_seconds += len(batch) / asyncio.run(measure_endpoint(endpoint, batch, client_count))[0]
                reranker_seconds += time_reranker(model, batch)
            rates = f"{len(lists) / server_seconds:.2f} | {len(lists) / reranker_seconds:.2f}"
            print(f"| {list_size} | {client_count} | {rates} | {reranker_seconds / server_seconds:.2f} |", flush=True)


async def send_at_rate(endpoint, process, lists, rate, duration_seconds):
    """Send requests whatever the responses. Return their durations by status or error, and the memory at each one."""
    durations = collections.defaultdict(list)
    resident_bytes = []

    async def send_request(query, passages):
        request_time = time.perf_counter()
        try:
            async with session.post(endpoint.url, json=endpoint.make_body(query, passages)) as response:
                body = await response.json()
                outcome = response.status
                assert outcome != 200 or len(body["results"]) == len(passages)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = type(error).__name__
        durations[outcome].append(time.perf_counter() - request_time)

    async with open_session() as session, asyncio.TaskGroup() as tasks:
        start_time = time.perf_counter()
        for index in range(math.ceil(rate * duration_seconds)):
            await asyncio.sleep(start_time + index / rate - time.perf_counter())
            tasks.create_task(send_request(*lists[index % len(lists)]))
            resident_bytes.append(process.memory_info().rss)
    return durations, resident_bytes


def overload_server(arguments, model_directory):
    lists = workloads.sample_lists(arguments.work, 1000)
    with start_our_server(model_directory) as (endpoint, process):
        capacity, _ = asyncio.run(measure_endpoint(endpoint, sample_lists(arguments, 48), 16))
        durations, resident_bytes = asyncio.run(
            send_at_rate(endpoint, process, lists, 2 * capacity, arguments.overload_seconds)
        )
    print(f"\n{2 * capacity:.1f} requests/s, twice the capacity, for {arguments.overload_seconds:g} s:\n")
    print("| Status | Requests | 95% ms |\n|---|--:|--:|")
    for outcome, values in durations.items():
        print(f"| {outcome} | {len(values):,} | {1000 * np.percentile(values, 95):,.0f} |")
    peaks = [f"{part.max() / 2**20:,.0f}" for part in np.array_split(resident_bytes, 5) if len(part)]
    print(f"\nPeak resident MiB in each fifth of the run: {', '.join(peaks)}")
    if durations.keys() - {200, 429}:
        sys.exit("Some requests were neither answered nor refused with status 429.")


def main():
    parts = {"throughput": compare_throughput, "overhead": compare_with_reranker, "overload": overload_server}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--infinity", type=Path, help="a virtual environment that has infinity-emb")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[2, 8, 32], help="to try for Infinity")
    parser.add_argument("--work", default="xquad", choices=["xnli", "xquad", "scifact"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the request counts")
    parser.add_argument("--overload-seconds", type=float, default=45)
    arguments = parser.parse_args()
    model_name = workloads.MODELS["minilm"][0]
    Reranker(model_name)  # downloads the files
    model_directory = str(Path(hf_hub_download(model_name, "config.json")).parent)
    for part in arguments.parts:
        parts[part](arguments, model_directory)


if __name__ == "__main__":
    main()
