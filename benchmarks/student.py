"""Distil ms-marco-MiniLM-L6-v2 into a two-layer BERT on SelQA's dev questions, and score SelQA's test questions.

    python benchmarks/student.py [--epochs 3 --arms both]

The seeds share one set of lists. Each run trains on one thread, three at a time, on about the same number of pairs.
"""

import argparse
import gzip
import json
import multiprocessing
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from workloads import DATA

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray

ARMS = {"both": {}, "teacher only": {"listnet": 1}, "labels only": {"infonce": 1}}  # the first is the default loss
SEEDS, BATCH = (0, 1, 2), 16
SENTENCE = re.compile(r".+?(?:(?<=[a-z0-9)\"][.?!]) (?=[A-Z])|$)", re.S)


def xquad_sentences():
    """XQuAD as the same task: which sentence of the paragraph holds the answer."""
    for article in json.loads((DATA / "xquad/xquad.en.json").read_text())["data"]:
        for paragraph in article["paragraphs"]:
            sentences = list(SENTENCE.finditer(paragraph["context"]))
            for qa in paragraph["qas"]:
                right = [
                    n
                    for n, match in enumerate(sentences)
                    if match.start() <= qa["answers"][0]["answer_start"] < match.end()
                ]
                yield {"question": qa["question"], "candidates": [match[0] for match in sentences], "answers": right}


def make_recipe(directory, arm):
    real = {"selqa": {"path": str(DATA / "selqa"), "split": "dev"}, "xquad": {"path": f"{directory}/xquad.json"}}
    # Real questions are few, so each is taken three times. The teacher is paid for it once.
    collections = {f"{name}-{copy}": dict(collection) for name, collection in real.items() for copy in range(3)}
    teacher = None
    if arm != "labels only":
        collections["selqa-0"]["made_queries"] = 10_000
        teacher = {"name": "cross-encoder/ms-marco-MiniLM-L6-v2", "max_length": 128}
    distill = {"collections": collections, "teacher": teacher, "store": f"{directory}/teacher_scores"}
    lists = {"loss": ARMS[arm], "batch_size": BATCH, "learning_rate": 3e-4}
    train = {"model": "google/bert_uncased_L-2_H-128_A-2", "max_length": 128, "dropout": 0, "zero_stage": 0}
    sets = {"test": {"path": str(DATA / "selqa"), "split": "test"}, "unseen": f"{directory}/unseen.json"}
    return {
        "output": f"{directory}/{'taught' if teacher else 'labelled'}",
        "distill": distill | {"list_size": 8, "depth": 30, "val_share": 0},
        "train": train | {"lists": lists, "micro_batch_tokens": 16_384},
        "evaluate": {"sets": sets, "models": {"teacher": None}, "latency_queries": 0},
    }


def lists_and_pairs(output):
    sizes = pc.list_value_length(pq.read_table(f"{output}/lists", columns=["passages"])["passages"])
    return len(sizes), pc.sum(sizes).as_py()


def run(directory, arm, seed, epochs):
    recipe, output = make_recipe(directory, arm), f"{directory}/{arm.split()[0]}-{seed}"
    if not Path(output).exists():
        shutil.copytree(recipe["output"], output)
    (lists, pairs), (_, target_pair_count) = lists_and_pairs(output), lists_and_pairs(f"{directory}/taught")
    target_pair_count *= epochs
    overrides = [f"output={output}", f"seed={seed}", f"train.lists.epochs={-(-target_pair_count // pairs)}"]
    overrides += [f"train.lists.max_steps={round(target_pair_count / pairs * lists / BATCH)}"]
    with connect_ray(cpus=1):
        started = time.perf_counter()
        rerank_ray.build(recipe, overrides, only="train")
        seconds = time.perf_counter() - started
        results = rerank_ray.build(recipe, overrides, only="evaluate")["evaluate"]["results"]
    return *(results[name]["trained"]["ndcg_at_10"] for name in ("test", "unseen")), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="runs/student")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=ARMS)
    arguments = parser.parse_args()
    directory = Path(arguments.output).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "xquad.json").write_text(json.dumps(list(xquad_sentences())))
    dev, test = (json.load(gzip.open(DATA / f"selqa/selqa-ass-{split}.json.gz")) for split in ("dev", "test"))
    seen = {(row["article"], row["section"]) for row in dev}
    (directory / "unseen.json").write_text(json.dumps([r for r in test if (r["article"], r["section"]) not in seen]))
    with connect_ray():
        for arm in ("both", "labels only"):
            rerank_ray.build(make_recipe(directory, arm), only="distill")
    with ProcessPoolExecutor(len(SEEDS), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {
            arm: [pool.submit(run, directory, arm, seed, arguments.epochs) for seed in SEEDS] for arm in arguments.arms
        }
    print("| Learns from | Seeds | Mean | Sections not in dev | Training, s |\n|---|---|--:|--:|--:|")
    for arm, futures in runs.items():
        test_scores, unseen, seconds = np.array([future.result() for future in futures]).T
        seed_cells = ", ".join(f"{value:.3f}" for value in test_scores)
        print(f"| {arm} | {seed_cells} | {test_scores.mean():.4f} | {unseen.mean():.4f} | {seconds.mean():.0f} |")
