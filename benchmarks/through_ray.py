"""Compare each job, from process start to exit, with the same model work in this process, and time the start-up.

    python benchmarks/through_ray.py --jobs score evaluate distill train

A job's time includes starting a local Ray, reading, BM25, writing and the report; the in-process time excludes them.
A shared machine's speed drifts, so they alternate: the job is suspended while this process measures a sample.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bm25s
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import training
import workloads

from rerank_ray import Reranker

ROOT = Path(__file__).parent.parent
MODEL = workloads.MODELS["minilm"][0]
SCIFACT = str((workloads.DATA / "scifact").resolve())
ENVIRONMENT = dict(os.environ)  # before `init_single_process_group` sets RANK
TIME_SLICE_SECONDS = 30


def time_job(job_name, *arguments, expected_exit_code=0, after_time_slice=lambda: None):
    """Return the seconds for which the job ran. It is suspended while `after_time_slice` runs."""
    command = [sys.executable, ROOT / f"jobs/{job_name}.py", *arguments]
    seconds = 0
    start_time = time.perf_counter()
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TIME_SLICE_SECONDS)
            with suspend_process_tree(process):
                seconds += time.perf_counter() - start_time
                after_time_slice()
                start_time = time.perf_counter()
    assert process.returncode == expected_exit_code, f"{command} exited with code {process.returncode}"
    return seconds


@contextlib.contextmanager
def suspend_process_tree(process):
    process_tree = [psutil.Process(process.pid)] if process.poll() is None else []
    process_tree += [child for member in process_tree for child in member.children(recursive=True)]

    def apply_to_processes(method):
        for member in process_tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                method(member)

    apply_to_processes(psutil.Process.suspend)
    try:
        yield
    finally:
        apply_to_processes(psutil.Process.resume)


def make_scoring_measurement(pairs, sample_size):
    """Return a function that scores a new sample of `pairs` and returns the pairs per second."""
    model = Reranker(MODEL)
    generator = random.Random(0)
    model.predict(pairs[:100])

    def measure_rate():
        sample = generator.sample(pairs, sample_size)
        start_time = time.perf_counter()
        model.predict(sample)
        return sample_size / (time.perf_counter() - start_time)

    return measure_rate


def retrieve_pairs(depth):
    """Pair a sample of SciFact's queries with their BM25 hits, which are longer than the average abstract."""
    queries, passages = workloads.read_texts("scifact")
    index = bm25s.BM25()
    index.index(bm25s.tokenize(passages, show_progress=False), show_progress=False)
    queries = queries[:: len(queries) * depth // 12_000]
    hits = index.retrieve(bm25s.tokenize(queries, show_progress=False), k=depth, show_progress=False)[0]
    return [(query, passages[row]) for query, rows in zip(queries, hits, strict=True) for row in rows]


def write_table(directory, rows):
    pq.write_table(
        pa.table(list(zip(*rows, strict=True)), ["query", "passage", "label"][: len(rows[0])]),
        directory / "rows.parquet",
    )
    return str(directory / "rows.parquet")


def count_rows(directory):
    return sum(pq.read_metadata(file).num_rows for file in directory.rglob("*.parquet"))


# Each `prepare_*` function returns a recipe, a function that measures the in-process rate, and a function that counts
# the pairs in the output directory.
def prepare_score(directory):
    pairs = list(dict.fromkeys(workloads.sample_pairs("xquad", 28_000)))
    recipe = {"score": {"path": write_table(directory, pairs), "model": MODEL}}
    return recipe, make_scoring_measurement(pairs, 500), lambda output: count_rows(output / "scores")


def prepare_evaluate(directory):
    recipe = {"evaluate": {"sets": {"scifact": {"path": SCIFACT, "depth": 40}}, "models": {"minilm": MODEL}}}

    def count_pairs(output_directory):
        return len((output_directory / "evaluation/runs/scifact/minilm.trec").read_text().splitlines())

    return recipe, make_scoring_measurement(retrieve_pairs(40), 250), count_pairs


def prepare_distill(directory):
    recipe = {"distill": {"collections": {"scifact": {"path": SCIFACT, "max_queries": 600}}, "teacher": MODEL}}
    measure_rate = make_scoring_measurement(retrieve_pairs(100), 250)
    return recipe, measure_rate, lambda output: count_rows(output / "teacher_scores")


def prepare_train(directory):
    pairs = workloads.sample_pairs("xquad", 8000)
    rows = [(query, passage, index % 2) for index, (query, passage) in enumerate(pairs)]
    recipe = {"curate": {"sources": {"xquad": {"kind": "pairs", "path": write_table(directory, rows)}}}}
    recipe["train"] = {"model": MODEL, "validation_rows": 0, "pairs": {"epochs": 1}}
    training_rows = training.make_training_rows("xquad", "bce", 8000)
    generator = random.Random(0)
    batch_size = 32
    step_count = 4

    def measure_rate():
        sample = generator.sample(training_rows, batch_size * (step_count + training.WARM_UP_STEPS))
        return batch_size * step_count / training.time_training_steps(MODEL, sample, batch_size, "bce")

    return recipe, measure_rate, lambda output: count_rows(output / "dataset/train")


JOBS = {"score": prepare_score, "evaluate": prepare_evaluate, "distill": prepare_distill, "train": prepare_train}


def compare_job(job_name, directory):
    """Return the job's row of the result table."""
    recipe, measure_rate, count_pairs = JOBS[job_name](directory)
    output_directory = directory / "out"
    (directory / "recipe.yaml").write_text(json.dumps(recipe | {"output": str(output_directory)}))
    options = "--config", directory / "recipe.yaml"
    if "curate" in recipe:
        time_job("curate", *options)
    rates = [measure_rate()]
    job_seconds = time_job(job_name, *options, after_time_slice=lambda: rates.append(measure_rate()))
    pair_count = count_pairs(output_directory)
    rate_fraction = pair_count / job_seconds / statistics.mean(rates)
    rerun_seconds = time_job(job_name, *options)
    return (
        f"| {job_name} | {pair_count:,} | {job_seconds:.0f} | {min(rates):.0f} to {max(rates):.0f} "
        f"| {rate_fraction:.0%} | {rerun_seconds:.1f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    job_names = parser.parse_args().jobs
    training.init_single_process_group()
    print("| Job | Pairs | Seconds | In process, pairs/s | Fraction of their mean | Rerun, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for job_name in job_names:
        with tempfile.TemporaryDirectory() as scratch_directory:
            print(compare_job(job_name, Path(scratch_directory)), flush=True)
    error_seconds = time_job("build", "trian.workers=2", expected_exit_code=2)
    print(f"--help: {time_job('build', '--help'):.2f} s. A recipe error: {error_seconds:.2f} s")


if __name__ == "__main__":
    main()
