"""Synthetic texts, and readers and writers for the files that tests pass to the stages."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq

import rerank_ray

RUSSIAN_ALPHABET = "абвгдежзиклмнопрстуфхцчшыэюя"
WORDS = [
    "red",
    "blue",
    "green",
    "river",
    "stone",
    "cloud",
    "window",
    "garden",
    "engine",
    "winter",
    "music",
    "paper",
    "doctor",
    "market",
    "bridge",
    "forest",
]


def generate_sentence(rng: random.Random, word_count=8, alphabet=RUSSIAN_ALPHABET):
    return " ".join("".join(rng.choices(alphabet, k=rng.randint(4, 8))) for _ in range(word_count))


def compute_shingles(text):
    """Return the set of lowercase character 5-grams of `text`."""
    text = text.lower()
    return {text[start : start + 5] for start in range(max(len(text) - 4, 1))}


def compute_jaccard(first_text, second_text):
    first_shingles = compute_shingles(first_text)
    second_shingles = compute_shingles(second_text)
    return len(first_shingles & second_shingles) / len(first_shingles | second_shingles)


def write_jsonl(path: Path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return str(path)


def write_pairs(path: Path, rows):
    return write_jsonl(path, [dict(zip(("query", "passage", "label"), row, strict=False)) for row in rows])


def read_rows(directory: Path):
    """Return every Parquet row under `directory`, with the name of its file's parent directory as `split`."""
    paths = sorted(Path(directory).rglob("*.parquet"))
    return [row | {"split": path.parent.name} for path in paths for row in pq.read_table(path).to_pylist()]


def run_curate(output_directory: Path, sources, **settings):
    """Run the curate stage and return its summary, the kept rows and the rejected rows."""
    top_level_settings = {key: settings.pop(key) for key in ("evaluate", "seed") if key in settings}
    recipe = {"output": str(output_directory), "curate": {"sources": sources, **settings}, **top_level_settings}
    summary = rerank_ray.build(recipe, only="curate")["curate"]
    kept_rows = read_rows(output_directory / "dataset")
    rejected_rows = read_rows(output_directory / "rejected")
    assert (summary["kept"], summary["read"]) == (len(kept_rows), len(kept_rows) + len(rejected_rows))
    return summary, kept_rows, rejected_rows


def generate_word_pairs(count, seed=0):
    """Return (query, passage, label) rows that a tiny model can learn: a passage is relevant if it contains "yes"."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        label = index % 2
        query_words = rng.choices(WORDS, k=4)
        passage_words = rng.choices(WORDS, k=rng.randint(2, 20))
        passage_words.append("yes" if label else "no")
        rows.append((" ".join(query_words), " ".join(passage_words), label))
    return rows
