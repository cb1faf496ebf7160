"""Scoring speed on one GPU beside the best bf16 setting of sentence-transformers (ST). It needs no Ray.

    python benchmarks/gpu_scoring.py --models minilm --work scifact

Each setting has a process. They load, compile and warm up at once, and are then timed one at a time, tokenizing
included. A small job is the mean of 20 different requests. For a large one, ST's setting is chosen on a sample.
"""

import argparse
import functools
import itertools
import tempfile
import time
from concurrent.futures import wait

import numpy as np
import torch
import workloads
from scoring import sample_batches

from rerank_ray import Reranker

OUR_SETTINGS = ("auto", "fp8")
SMALL_JOB_PAIRS = 100
REQUEST_COUNT = 20
ERROR_PAIRS = 100


@functools.cache
def load_reranker(model_directory, precision):
    model = Reranker(model_directory, precision=precision)
    model._check = None  # random weights have no ranking to keep; the table gives the error
    return model


def predict(model_directory, setting, batch_size, pairs):
    if setting in (*OUR_SETTINGS, "fp32"):
        return load_reranker(model_directory, setting).predict(pairs)
    return workloads.load_peer(model_directory, setting).predict(pairs, batch_size=batch_size)


def measure_rate(model_directory, setting, batch_size, requests, round_count):
    """Return the pairs per second of the fastest round."""
    round_seconds = []
    for _ in range(round_count):
        started = time.perf_counter()
        for pairs in requests:
            predict(model_directory, setting, batch_size, pairs)
        round_seconds.append(time.perf_counter() - started)
    return sum(map(len, requests)) / min(round_seconds)


def make_requests(work, pair_count):
    request_count = REQUEST_COUNT if pair_count <= SMALL_JOB_PAIRS else 1
    pairs = workloads.sample_pairs(work, pair_count * request_count)
    return [pairs[start : start + pair_count] for start in range(0, len(pairs), pair_count)]


def list_peer_options(settings, pair_count):
    """Return each (setting, batch size) to try. Graphs save launches, which do not limit a large job."""
    if pair_count <= SMALL_JOB_PAIRS:
        return list(itertools.product(settings, (10, pair_count)))
    return [(setting, size) for setting in settings if setting != "compiled with graphs" for size in (32, 128, 512)]


def compare(model_directory, processes, requests, peer_settings):
    """Return the cells of one row of the table."""

    def measure(setting, batch_size, selected_requests):
        round_count = 4 if len(requests) > 1 else 2  # ST's graphs first replay in the third round
        arguments = (model_directory, setting, batch_size, selected_requests, round_count)
        rate = processes[setting].submit(measure_rate, *arguments).result()
        if setting not in OUR_SETTINGS:
            processes[setting].submit(torch.cuda.empty_cache).result()
        return rate

    def measure_error(setting):
        pairs = list(itertools.chain(*requests))[:ERROR_PAIRS]
        actual = processes[setting].submit(predict, model_directory, setting, 32, pairs).result()
        expected = processes["auto"].submit(predict, model_directory, "fp32", 32, pairs).result()
        return np.abs(actual - expected).max()

    sample = [sample_batches(pairs, batch_count=3, batch_size=512) for pairs in requests]
    rates = {option: measure(*option, sample) for option in list_peer_options(peer_settings, len(requests[0]))}
    print("ST, pairs/s:", {option: round(rate) for option, rate in rates.items()}, flush=True)
    best_option = max(rates, key=rates.get)
    peer_rate = rates[best_option] if sample == requests else measure(*best_option, requests)
    cells = [f"{peer_rate:,.0f} ({measure_error(peer_settings[0]):.3f})", f"{best_option[0]}, {best_option[1]}"]
    for setting in OUR_SETTINGS:
        if setting in processes:
            rate = measure(setting, None, requests)
            cells += [f"{rate:,.0f} ({measure_error(setting):.3f})", f"{rate / peer_rate:.1f}"]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=workloads.GPU_MODELS, choices=workloads.MODELS)
    parser.add_argument("--work", nargs="+", default=["scifact"])
    parser.add_argument("--pairs", nargs="+", type=int, default=[20, 20_000])
    parser.add_argument("--peer-settings", nargs="+", default=workloads.PEER_SETTINGS)
    arguments = parser.parse_args()
    has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    settings = [*(OUR_SETTINGS if has_fp8 else ["auto"]), *arguments.peer_settings]
    lines = [
        "| Model | Work | Pairs | ST, pairs/s (error) | ST's setting | Ours (error) | Ratio | FP8 (error) | Ratio |",
        "|---|---|--:|--:|---|--:|--:|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        directories = {name: workloads.prepare_model_directory(name, scratch) for name in arguments.models}
        processes = {name: {setting: workloads.start_process() for setting in settings} for name in directories}
        warm_up_requests = make_requests(arguments.work[0], arguments.pairs[0])
        wait(
            process.submit(measure_rate, directories[name], setting, 10, warm_up_requests, 2)
            for name in directories
            for setting, process in processes[name].items()
        )
        for name, directory in directories.items():
            for work, pair_count in itertools.product(arguments.work, arguments.pairs):
                cells = compare(directory, processes[name], make_requests(work, pair_count), arguments.peer_settings)
                lines.append(f"| {name} | {work} | {pair_count:,} | {' | '.join(cells)} |")
                print(lines[-1], flush=True)
            for process in processes[name].values():
                process.shutdown()
    print("\n".join(lines))


if __name__ == "__main__":
    main()
