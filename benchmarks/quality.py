"""Compare our trained model with CrossEncoderTrainer's, on the same pairs, steps and settings, for three seeds.

    python benchmarks/quality.py

The pairs are SelQA's dev questions with their candidate sentences. Each seed holds out 30% of the questions.
"""

import contextlib
import gzip
import io
import json
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import workloads
from datasets import Dataset
from sentence_transformers.cross_encoder import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments, losses
from transformers import set_seed

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray

MODEL = "google/bert_uncased_L-2_H-128_A-2"
LEARNING_RATE = 3e-4
EPOCHS = 2
BATCH_SIZE = 32
MAX_LENGTH = 128


def train_with_peer(dataset_directory, seed, output_directory):
    set_seed(seed)
    model = CrossEncoder(MODEL, num_labels=1, max_length=MAX_LENGTH)
    hyperparameters = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
        "seed": seed,
    }
    runtime_options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    settings = CrossEncoderTrainingArguments(
        output_directory, warmup_steps=0.1, weight_decay=0.01, **hyperparameters, **runtime_options
    )
    rows = Dataset(pq.read_table(dataset_directory, columns=["query", "passage", "label"]))
    CrossEncoderTrainer(model, settings, rows, loss=losses.BinaryCrossEntropyLoss(model)).train()
    model.save_pretrained(output_directory)


if __name__ == "__main__":
    questions = json.load(gzip.open(workloads.DATA / "selqa/selqa-ass-dev.json.gz"))
    rows = [
        (question["question"], text, index in question["answers"])
        for question in questions
        for index, text in enumerate(question["candidates"])
    ]
    seed_scores = []
    with (
        connect_ray(cpus=2),
        tempfile.TemporaryDirectory() as scratch_directory,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        pq.write_table(
            pa.table(list(zip(*rows, strict=True)), ["query", "passage", "label"]), f"{scratch_directory}/pairs.parquet"
        )
        for seed in range(3):
            source = {"kind": "pairs", "path": f"{scratch_directory}/pairs.parquet"}
            recipe = {
                "output": f"{scratch_directory}/{seed}",
                "seed": seed,
                "curate": {"sources": {"selqa": source}, "steps": {"val_share": 0, "test_share": 0.3}},
                "train": {
                    "model": MODEL,
                    "max_length": MAX_LENGTH,
                    "pairs": {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE},
                },
                "evaluate": {
                    "sets": {"held_out": "dataset/test"},
                    "models": {"peer": f"{scratch_directory}/peer-{seed}"},
                },
            }
            rerank_ray.build(recipe, only="curate")
            train_with_peer(f"{scratch_directory}/{seed}/dataset/train", seed, f"{scratch_directory}/peer-{seed}")
            results = rerank_ray.build(recipe)["evaluate"]["results"]["held_out"]
            seed_scores.append([results[system]["ndcg_at_10"] for system in ("trained", "peer")])
    print("| nDCG@10 | Seed 0 | Seed 1 | Seed 2 | Mean |\n|---|--:|--:|--:|--:|")
    for name, scores in zip(("rerank_ray", "CrossEncoderTrainer"), np.transpose(seed_scores), strict=True):
        print(f"| {name} | " + " | ".join(f"{score:.3f}" for score in (*scores, scores.mean())) + " |")
