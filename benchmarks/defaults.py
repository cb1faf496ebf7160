"""Quality on default settings: write each recipe with `init`, naming only the model, and run it.

    python benchmarks/defaults.py [--rows scifact medquad] [--seeds 1]

Overrides only select the test set, the seed, the output and, in the last row, the query generator. The Polish
and Russian rows take their data from `recipes/` instead. The two-layer models run with three seeds.
"""

import argparse
import gzip
import json
import os
import time
from functools import partial
from pathlib import Path

import defaults_peer
import numpy as np
import openpyxl
import pyarrow.parquet as pq
from workloads import DATA

import rerank_ray
from rerank_ray.scaffold.recipe_writer import write_recipe

TINYBERT = "cross-encoder/ms-marco-TinyBERT-L2-v2"
MINILM = "cross-encoder/ms-marco-MiniLM-L6-v2"
BERT_L2 = "google/bert_uncased_L-2_H-128_A-2"
MULTILINGUAL_MINILM = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
SYSTEMS = ("first_stage", "base", "trained", "blended", "peer")


def prepare_scifact(directory):
    return DATA / "scifact", []


def prepare_scifact_documents(directory):
    corpus_path = directory / "documents/corpus.jsonl.gz"
    corpus_path.parent.mkdir(exist_ok=True)
    corpus_path.write_bytes((DATA / "scifact/corpus.jsonl.gz").read_bytes())
    return corpus_path.parent, [f"evaluate.sets.test={{path: {DATA / 'scifact'}, depth: 30}}"]


def prepare_scifact_written(directory):
    """The documents, with few generated queries, since flan-t5-base takes seconds for each on a CPU."""
    input_path, overrides = prepare_scifact_documents(directory)
    generator = "distill.query_generator={name: google/flan-t5-base, max_length: 256}"
    return input_path, [*overrides, generator, "distill.collections.documents.made_queries=600"]


def prepare_selqa(directory):
    overrides = ["evaluate=null", f"evaluate.sets.test={DATA / 'selqa/selqa-ass-test.json.gz'}"]
    return DATA / "selqa/selqa-ass-dev.json.gz", overrides


def prepare_medquad(directory):
    """An .xlsx FAQ with a title row. The override is the one that `init` offers for its topic column."""
    book = openpyxl.Workbook()
    for row in (["MedQuAD: NIDDK and NINDS (CC BY 4.0)"], [], ["Topic", "Question", "Answer"]):
        book.active.append(row)
    with gzip.open(DATA / "medquad/qa.jsonl.gz") as file:
        for row in map(json.loads, file):
            book.active.append([row["id"].rpartition("-")[0], row["question"], row["answer"]])
    book.save(directory / "faq.xlsx")
    return directory / "faq.xlsx", ["curate.sources.faq.columns.group=Topic"]


def prepare_cmrc(directory):
    """Train on the trial set, and test on a sample of the dev set, whose paragraphs are different ones."""
    test_path = DATA / "cmrc2018-zh/squad-style-data/cmrc2018_dev.json.gz"
    test_set = f"{{path: {test_path}, depth: 10, max_queries: 200, query_order: md5}}"
    return DATA / "cmrc2018-zh/data/cmrc2018_trial.json.gz", ["evaluate=null", f"evaluate.sets.test={test_set}"]


def write_default_recipe(prepare_input, directory, model_name):
    """Return the path of the recipe that `init` writes, and the overrides."""
    input_path, overrides = prepare_input(directory)
    write_recipe([str(input_path)], str(directory / "recipe.yaml"), "utf-8", model_name)
    return directory / "recipe.yaml", overrides


def adapt_shipped_recipe(file_name, phase_names, directory, model_name):
    """Keep a recipe's data, and train half of the layers of `model_name` with automatic settings."""
    overrides = [f"train.model={model_name}", "train.layers=6"]
    overrides += [f"train.{phase}.{key}=auto" for phase in phase_names for key in ("learning_rate", "epochs")]
    return Path(__file__).parent / "recipes" / file_name, overrides


ROWS = {  # the function that returns the recipe and the overrides, the model, and the number of seeds
    "scifact": (partial(write_default_recipe, prepare_scifact), TINYBERT, 3),
    "scifact-documents": (partial(write_default_recipe, prepare_scifact_documents), TINYBERT, 3),
    "selqa": (partial(write_default_recipe, prepare_selqa), BERT_L2, 3),
    "medquad": (partial(write_default_recipe, prepare_medquad), MINILM, 1),
    "polish": (partial(adapt_shipped_recipe, "polish.yaml", ["lists"]), MULTILINGUAL_MINILM, 1),
    "russian": (partial(adapt_shipped_recipe, "russian_qa.yaml", ["pairs", "lists"]), MULTILINGUAL_MINILM, 1),
    "cmrc": (partial(write_default_recipe, prepare_cmrc), MULTILINGUAL_MINILM, 1),
    "scifact-written": (partial(write_default_recipe, prepare_scifact_written), TINYBERT, 1),
}


def read_scifact_pairs(run_directory):
    """Return the positive training pairs, and the corpus."""
    with gzip.open(DATA / "scifact/corpus.jsonl.gz") as file:
        documents = {str(row["_id"]): f"{row['title']} {row['text']}" for row in map(json.loads, file)}
    with open(DATA / "scifact/queries.jsonl") as file:
        queries = {str(row["_id"]): row["text"] for row in map(json.loads, file)}
    _, *judgments = map(str.split, (DATA / "scifact/qrels/train.tsv").read_text().splitlines())
    return [(queries[query], documents[document]) for query, document, _ in judgments], list(documents.values())


def read_curated_pairs(run_directory):
    rows = pq.read_table(run_directory / "dataset/train", filters=[("label", "=", 1)]).to_pylist()
    return [(row["query"], row["passage"]) for row in rows], None


PEER_PAIR_READERS = {"scifact": read_scifact_pairs, "medquad": read_curated_pairs}


def evaluate_recipe(recipe_path, overrides):
    """Return the nDCG@10 of each system."""
    (result,) = rerank_ray.build(recipe_path, overrides)["evaluate"]["results"].values()
    return {system: metrics["ndcg_at_10"] for system, metrics in result.items() if system in SYSTEMS}


def format_mean(seed_results, system):
    values = [result[system] for result in seed_results if system in result]
    return f"{np.mean(values):.3f}" if values else ""


def run_row(name, output_directory, max_seed_count, runs_peer):
    """Return the row of the table."""
    prepare_recipe, model_name, seed_count = ROWS[name]
    directory = output_directory / name
    directory.mkdir(parents=True)
    recipe_path, overrides = prepare_recipe(directory, model_name)
    results = []
    durations = []
    for seed in range(min(seed_count, max_seed_count)):
        run_directory = directory / str(seed)
        seed_overrides = [*overrides, f"seed={seed}", f"output={run_directory}"]
        start_time = time.perf_counter()
        results.append(evaluate_recipe(recipe_path, seed_overrides))
        durations.append(time.perf_counter() - start_time)
        if runs_peer and name in PEER_PAIR_READERS and seed == 0:
            peer_directory = str(directory / "peer")
            labeled_pairs = defaults_peer.mine_pairs(*PEER_PAIR_READERS[name](run_directory))
            defaults_peer.train_for_duration(model_name, labeled_pairs, durations[0], seed, peer_directory)
            results[0] = evaluate_recipe(recipe_path, [*seed_overrides, f"evaluate.models.peer={peer_directory}"])
    cells = [name, model_name.partition("/")[2], *(format_mean(results, system) for system in SYSTEMS)]
    cells += [", ".join(f"{result['trained']:.3f}" for result in results), f"{np.mean(durations) / 60:.0f}"]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--seeds", type=int, default=3, help="the maximum number of seeds")
    parser.add_argument("--no-peer", action="store_true", help="omit sentence-transformers' run of equal duration")
    parser.add_argument("--output", type=Path, default="runs/defaults")
    arguments = parser.parse_args()
    os.environ["RERANK_RAY_DATA"] = str(DATA.resolve())
    lines = [
        run_row(name, arguments.output.absolute(), arguments.seeds, not arguments.no_peer) for name in arguments.rows
    ]
    print("\n| Data | Model | BM25 | Untouched | Trained | Blended | Peer | Trained, by seed | Minutes per run |")
    print("|---|---|--:|--:|--:|--:|--:|---|--:|", *lines, sep="\n")


if __name__ == "__main__":
    main()
