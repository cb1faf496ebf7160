"""Time the citations and evaluate stages.

python benchmarks/citations.py scale          at RuSciBenchReranking's size, on generated papers
python benchmarks/citations.py mteb           compared with the mteb package, on a benchmark built from VisPubData
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from unittest import mock

import generated
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import workloads
from stub_model import StubModelSpec

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray

PAPER_COUNT = 505_000
FILE_COUNT = 10
MODELS = {"embedder": "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder": "cross-encoder/ms-marco-MiniLM-L6-v2"}


def time_stage(recipe, stage_name):
    """Return the elapsed seconds and the summary."""
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        summary = rerank_ray.build(recipe, only=stage_name)[stage_name]
    return time.perf_counter() - start_time, summary


def make_dois(numbers):
    return pc.binary_join_element_wise("10.1000/", pa.array(numbers).cast(pa.string()), "")


def write_papers(file_index, directory):
    words = generated.vocabulary()
    generator = np.random.default_rng(file_index)
    row_count = PAPER_COUNT // FILE_COUNT
    ids = np.arange(row_count) * FILE_COUNT + file_index
    reference_counts = generator.poisson(8, row_count)
    reference_ids = np.repeat(ids, reference_counts) * generator.random(reference_counts.sum()) ** 0.3
    reference_offsets = np.append(0, np.cumsum(reference_counts))
    columns = {
        "id": make_dois(ids),
        "title": generated.texts(words, generator, row_count, 9),
        "abstract": generated.texts(words, generator, row_count, 90, 40),
        "year": 1995 + ids * 28 // PAPER_COUNT,
        "references": pa.ListArray.from_arrays(reference_offsets, make_dois(reference_ids.astype(int))),
        "subjects": pa.ListArray.from_arrays(
            np.arange(row_count + 1) * 2, make_dois(generator.integers(300, size=2 * row_count))
        ),
    }
    pq.write_table(pa.table(columns), f"{directory}/papers-{file_index}.parquet", row_group_size=25_000)


def measure_at_scale(scratch_directory, _):
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(write_papers, [(file_index, scratch_directory) for file_index in range(FILE_COUNT)])
    recipe = {"output": f"{scratch_directory}/out", "citations": {"papers": f"{scratch_directory}/papers-*"}}
    recipe["evaluate"] = {"sets": {"cites": "benchmark"}, "models": {"none": MODELS["cross-encoder"]}}
    seconds, summary = time_stage(recipe, "citations")
    print(f"Building: {seconds:.1f} s for {summary['sets']['benchmark']}")
    with mock.patch("rerank_ray.evaluate.systems.ModelSpec", StubModelSpec):
        seconds, summary = time_stage(recipe, "evaluate")
    print(
        f"Evaluating {summary['sets']['cites']['candidates']:,} candidates, "
        f"excluding tokenization and the model: {seconds:.1f} s"
    )
    print(
        *(
            line
            for line in open(f"{scratch_directory}/out/run.log")
            if line.startswith("  ") and line.endswith(" s)\n")
        ),
        sep="",
    )
    print(f"The driver's peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


def evaluate_with_mteb(directory, name, batch_size):
    import mteb
    from mteb.abstasks import AbsTaskRetrieval
    from sentence_transformers import CrossEncoder, SentenceTransformer

    class Citations(AbsTaskRetrieval):
        metadata = mteb.TaskMetadata(
            name="Citations",
            description="Citation reranking",
            dataset={"path": directory, "revision": "main"},
            type="Reranking",
            eval_splits=["test"],
            eval_langs=["eng-Latn"],
            main_score="ndcg_at_10",
        )

    start_time = time.perf_counter()
    model = CrossEncoder(name, activation_fn=lambda logits: logits) if "cross" in name else SentenceTransformer(name)
    result = mteb.evaluate(
        model, Citations(), cache=None, show_progress_bar=False, encode_kwargs={"batch_size": batch_size}
    )
    return time.perf_counter() - start_time, result.task_results[0].scores["test"][0]


def compare_with_mteb(scratch_directory, arguments):
    from mteb.results import TaskResult

    print(
        "| Model | Pairs | mteb, s | Ours in fp32, s | Ours by default, s | Ratio | nDCG@10: mteb, "
        "fp32, default | Largest difference in fp32 |"
    )
    print("|---|--:|--:|--:|--:|--:|---|--:|")
    for (model_kind, model_name), query_count in zip(MODELS.items(), arguments.queries, strict=True):
        recipe = {
            "output": f"{scratch_directory}/{model_kind}",
            "citations": {"papers": str(workloads.DATA / "vispubdata"), "queries": query_count},
        }
        recipe["evaluate"] = {
            "sets": {"Citations": {"path": "benchmark", "mteb_languages": "eng-Latn"}},
            "models": {"model": model_name},
            "latency_queries": 0,  # mteb does not measure latency
        }
        time_stage(recipe, "citations")
        fp32_seconds, fp32_summary = time_stage(recipe | {"precision": "fp32"}, "evaluate")
        default_seconds, default_summary = time_stage(recipe | {"precision": "auto"}, "evaluate")
        mteb_seconds, expected = evaluate_with_mteb(f"{scratch_directory}/{model_kind}/benchmark", model_name, 8)
        actual_metrics = [summary["results"]["Citations"]["model"] for summary in (fp32_summary, default_summary)]
        max_difference = max(abs(value - expected[metric]) for metric, value in actual_metrics[0].items())
        (result_path,) = Path(scratch_directory, model_kind).glob("evaluation/mteb/*/*/Citations.json")
        assert (
            TaskResult.from_disk(result_path).get_score()
            == json.loads(result_path.read_text())["scores"]["test"][0]["main_score"]
        )
        scores = ", ".join(f"{metrics['ndcg_at_10']:.4f}" for metrics in (expected, *actual_metrics))
        pair_count = default_summary["sets"]["Citations"]["candidates"]
        print(
            f"| {model_kind} | {pair_count:,} | {mteb_seconds:.0f} | {fp32_seconds:.0f} | {default_seconds:.0f} | "
            f"{mteb_seconds / default_seconds:.1f} | {scores} | {max_difference:.5f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["scale", "mteb"])
    parser.add_argument("--queries", type=int, nargs=2, default=[60, 8], help="for the embedder and the cross-encoder")
    arguments = parser.parse_args()
    with connect_ray(cpus=2), tempfile.TemporaryDirectory() as scratch_directory:
        {"scale": measure_at_scale, "mteb": compare_with_mteb}[arguments.benchmark](scratch_directory, arguments)
