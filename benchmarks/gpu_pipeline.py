"""Run `recipes/gpu.yaml` through Ray on every GPU of this host, and report the GPU utilization of each stage.

    python benchmarks/gpu_pipeline.py OUTPUT_DIRECTORY [KEY=VALUE...]

Utilization is the fraction of time in which a kernel runs, from nvidia-smi, averaged over the GPUs. A stage's active
interval runs from its first to its last sample above 20%, and so leaves out the start of its workers.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import workloads

ROOT = Path(__file__).parent.parent
ACTIVE_PERCENT = 20


@contextmanager
def sample_utilization():
    """Yield a list that receives (time, percent) for each GPU, ten times a second. Without a GPU it stays empty."""
    samples = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        command.append(f"--id={visible_devices}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read_samples():
            for line in process.stdout:
                samples.append((time.monotonic(), float(line)))

        reader = threading.Thread(target=read_samples)
        reader.start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def run_recipe(output_directory, overrides):
    """Return the start and end time of each stage."""
    command = [sys.executable, ROOT / "jobs/build.py", "--config", ROOT / "benchmarks/recipes/gpu.yaml"]
    command += [f"output={output_directory}", *overrides]
    environment = os.environ | {"RERANK_RAY_DATA": str(workloads.DATA.resolve())}
    intervals = {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if match := re.match(r"(\w+): (started|done)", line):
                intervals.setdefault(match[1], []).append(time.monotonic())
    if process.returncode:
        sys.exit(process.returncode)
    return intervals


def format_stage(name, start, end, samples):
    times, percents = np.reshape([sample for sample in samples if start <= sample[0] <= end], (-1, 2)).T
    active_indices = np.flatnonzero(percents > ACTIVE_PERCENT)
    if not len(active_indices):
        return f"| {name} | {end - start:.0f} | | | |"
    first, last = active_indices[[0, -1]]
    active_cells = f"{times[last] - times[first]:.0f} | {percents[first : last + 1].mean():.0f}%"
    return f"| {name} | {end - start:.0f} | {percents.mean():.0f}% | {active_cells} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with sample_utilization() as samples:
        intervals = run_recipe(arguments.output_directory, arguments.overrides)
    np.savetxt(arguments.output_directory / "utilization.csv", samples, "%.2f", ",", header="seconds,percent")
    print("\n| Stage | Seconds | Utilization | Active interval, s | Utilization in it |\n|---|--:|--:|--:|--:|")
    for name, (start, end) in intervals.items():
        print(format_stage(name, start, end, samples))


if __name__ == "__main__":
    main()
