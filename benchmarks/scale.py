"""Time, bytes read and peak memory of large jobs on generated text, with a model that does no inference.

    python benchmarks/scale.py run [--fraction 0.1]         evaluate a run file of 50M lines
    python benchmarks/scale.py documents [--fraction 0.1]   10M documents and 50,000 queries, to training shards
    python benchmarks/scale.py queries [--fraction 0.1]     1.4M queries and 200,000 documents, to training shards

`--fraction` scales the dimension that the job is named after. Local Arrow files are memory-mapped; they count as read
in full, as they would be on an object store. The one pass over the input's Parquet files is not counted.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import generated
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray
from stub_model import StubModelSpec

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray
from rerank_ray.storage import filesystem

MODEL = "cross-encoder/ms-marco-TinyBERT-L2-v2"
FILE_ROWS = 250_000
RUN_DEPTH = 100
SIZES = {"run": (500_000, 200_000), "documents": (50_000, 10_000_000), "queries": (1_400_000, 200_000)}


class ShardsWrittenError(Exception):
    """Ends a job where training would start."""


def write_texts(path, first_id, count, mean_word_count):
    generator = np.random.default_rng([first_id, mean_word_count])
    texts = generated.texts(generated.vocabulary(), generator, count, mean_word_count)
    pq.write_table(pa.table({"id": first_id + np.arange(count), "text": texts}), path, row_group_size=50_000)


def write_run(directory, query_count, document_count):
    """Each query's candidates are distinct, and one of them is relevant."""
    generator = np.random.default_rng(0)
    with open(f"{directory}/run.trec", "w") as run_file, open(f"{directory}/qrels.txt", "w") as qrels_file:
        for queries in np.array_split(np.arange(query_count), query_count // 5000 + 1):
            steps = generator.integers(1, document_count // RUN_DEPTH, (len(queries), RUN_DEPTH))
            documents = generator.permuted(steps.cumsum(axis=1), axis=1)
            scores = np.tile(np.arange(RUN_DEPTH, 0, -1), len(queries))
            columns = [
                pa.array(values).cast("string") for values in (queries.repeat(RUN_DEPTH), documents.ravel(), scores)
            ]
            lines = pc.binary_join_element_wise(columns[0], "Q0", columns[1], "0", columns[2], "generated\n", " ")
            run_file.writelines(lines.to_pylist())
            qrels_file.writelines(
                f"{query} 0 {row[query % 20]} 1\n" for query, row in zip(queries, documents, strict=True)
            )


def write_inputs(job_name, directory, query_count, document_count):
    for name, count, mean_word_count in (("queries", query_count, 7), ("corpus", document_count, 30)):
        Path(directory, name).mkdir(parents=True)
        for start in range(0, count, FILE_ROWS):
            write_texts(f"{directory}/{name}/{start}.parquet", start, min(FILE_ROWS, count - start), mean_word_count)
    if job_name == "run":
        write_run(directory, query_count, document_count)


def make_recipe(job_name, directory):
    collection = {"corpus": f"{directory}/corpus/*.parquet", "queries": f"{directory}/queries/*.parquet"}
    if job_name == "run":
        collection |= {"qrels": f"{directory}/qrels.txt", "run": f"{directory}/run.trec"}
        return {"evaluate": {"sets": {"generated": collection}, "models": {"stub": MODEL}}}
    distill = {"collections": {"generated": collection}, "teacher": MODEL, "depth": 20, "list_size": 20}
    return {"distill": distill, "train": {"model": MODEL, "max_length": 128}}


def count_reads(log_path):
    """Make this process append the size of each read from storage to `log_path`."""

    def wrap_function(name, get_size):
        function = getattr(filesystem, name)

        def call_and_count(url, *arguments):
            result = function(url, *arguments)
            with open(log_path, "a") as file:
                print(get_size(url, result), file=file)
            return result

        setattr(filesystem, name, call_and_count)

    wrap_function("read_arrow", lambda _, table: table.nbytes)
    wrap_function("read_bytes", lambda _, content: len(content or b""))
    wrap_function("open_file", lambda url, file: os.path.getsize(url) if file.readable() else 0)


@contextlib.contextmanager
def sample_memory():
    """Yield a list that receives, each second, the private and shared memory of this process and its descendants."""
    samples = []
    stop_event = threading.Event()

    def take_samples():
        while not stop_event.wait(1):
            with contextlib.suppress(psutil.Error):
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                private_bytes = sum((info := process.memory_info()).rss - info.shared for process in processes)
                samples.append(private_bytes + psutil.virtual_memory().shared)

    thread = threading.Thread(target=take_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job_name", choices=SIZES)
    parser.add_argument("--fraction", type=float, default=1)
    parser.add_argument("--cpus", type=int, default=2)
    parser.add_argument("--only", choices=["distill"], help="omit tokenization")
    arguments = parser.parse_args()
    sizes = list(SIZES[arguments.job_name])
    sizes[arguments.job_name == "documents"] = int(max(sizes) * arguments.fraction)
    with tempfile.TemporaryDirectory() as directory:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that the peak memory is the job's
            pool.apply(write_inputs, (arguments.job_name, f"{directory}/in", *sizes))
        log_path = f"{directory}/reads.log"
        count_reads(log_path)
        init_ray = functools.partial(ray.init, runtime_env={"worker_process_setup_hook": lambda: count_reads(log_path)})
        recipe = make_recipe(arguments.job_name, f"{directory}/in") | {"output": f"{directory}/out"}
        with (
            mock.patch("ray.init", init_ray),
            mock.patch("rerank_ray.evaluate.systems.ModelSpec", StubModelSpec),
            mock.patch("rerank_ray.inference.endpoints.spec.ModelSpec", StubModelSpec),
            mock.patch("rerank_ray.train.launcher.launch_job", side_effect=ShardsWrittenError),
            connect_ray(arguments.cpus),
            sample_memory() as memory_samples,
            contextlib.redirect_stdout(sys.stderr),
            contextlib.suppress(ShardsWrittenError),
        ):
            start_time = time.perf_counter()
            try:
                rerank_ray.build(recipe, only=arguments.only)
            finally:
                seconds = time.perf_counter() - start_time
        read_bytes = sum(map(int, Path(log_path).read_text().split()))
    driver_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print("| Queries | Documents | Seconds | Read, GB | Driver's peak, GB | All processes, GB |\n" + "|--:" * 6 + "|")
    gigabytes = [f"{count / 1e9:.2f}" for count in (read_bytes, driver_bytes, max(memory_samples))]
    print(f"| {sizes[0]:,} | {sizes[1]:,} | {seconds:.0f} | {' | '.join(gigabytes)} |")


if __name__ == "__main__":
    main()
