"""Time the quickstart from start to exit, beside a sentence-transformers script with the same training and scoring.

    python benchmarks/small_job.py

The script gets the quickstart's curated pairs and candidates, so it does no cleaning, mining, validation or metrics.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODEL = "cross-encoder/ms-marco-TinyBERT-L2-v2"
SAMPLE_DIRECTORY = ROOT / "configs/sample/helpdesk"
EPOCHS = 4
PAIRS_PER_STEP = 32


def run_peer(run_directory):
    from datasets import Dataset
    from pyarrow import parquet
    from sentence_transformers.cross_encoder import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments

    texts = {
        name: {row["_id"]: row["text"] for row in map(json.loads, (SAMPLE_DIRECTORY / f"{name}.jsonl").open())}
        for name in ("queries", "corpus")
    }
    run_lines = (run_directory / "evaluation/runs/helpdesk/first_stage.trec").read_text().splitlines()
    candidates = [(texts["queries"][fields[0]], texts["corpus"][fields[2]]) for fields in map(str.split, run_lines)]
    pairs = parquet.read_table(run_directory / "dataset/train", columns=["query", "passage", "label"])
    model = CrossEncoder(MODEL)
    model.predict(candidates)
    arguments = CrossEncoderTrainingArguments(
        run_directory / "peer",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=PAIRS_PER_STEP,
        save_strategy="no",
        report_to="none",
    )
    CrossEncoderTrainer(model, arguments, Dataset.from_dict(pairs.to_pydict())).train()
    model.predict(candidates)
    model.save_pretrained(str(run_directory / "peer"))


def time_command(*arguments):
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="the first may compile kernels")
    parser.add_argument("--peer", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        return run_peer(arguments.peer)
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as directory:
            seconds = time_command(ROOT / "jobs/build.py", f"output={directory}")
            peer_seconds = time_command(__file__, "--peer", directory)
        print(f"rerank_ray: {seconds:.0f} s. sentence-transformers: {peer_seconds:.0f} s.", flush=True)
    return None


if __name__ == "__main__":
    main()
