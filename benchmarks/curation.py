"""Curation's speed and accuracy on generated pairs, from files to files on a running two-core Ray.

python benchmarks/curation.py peers [--datatrove PYTHON]   beside the scripts in curation_peers.py
python benchmarks/curation.py scale                        2M and 20M rows, and the driver's memory
python benchmarks/curation.py crowds                       many near copies; many queries on one passage
python benchmarks/curation.py inputs --rows 600000         other formats, small files and mining, beside Parquet
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import generated
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray

FILE_ROWS = 250_000
JUNK_PASSAGES = ["коротко", "only words in English here", "1234567890 " * 2 + "1234567890"]
JUNK_SUFFIX = " https://example.com"
CONTRASTING_WORDS = ["не", "без", "снова", "II", "B", "C++", "2"]
BINS = [0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0]


def jaccard(*texts):
    first, second = ({text[start : start + 5] for start in range(len(text) - 4)} for text in map(str.lower, texts))
    return len(first & second) / len(first | second)


def edit_text(text, similarity, generator):
    """With letters changed or added until it is about so alike."""
    result = text
    while result == text or jaccard(text, result) > similarity + 0.01:
        index = generator.randrange(len(result)) if jaccard(text, result) - 10 / len(text) > similarity else len(result)
        index += result[index : index + 1] == " "  # joining words could make one too long for the gates
        spaced = " " * (len(result[:index].rpartition(" ")[2]) > 12 and index == len(result))
        result = result[:index] + spaced + generator.choice(generated.CONSONANTS) + result[index + 1 :]
    return result


def insert_word(text, word, generator):
    words = text.split()
    words.insert(generator.randrange(len(words) + 1), word)
    return " ".join(words)


def write_file(words, seed, rows, path):
    """Queries of about 109 characters with three passages of about 74.

    3% are junk, 3% exact copies and 3% planted edits. 1% are minimal pairs: another row plus one word on each side.
    """
    generator, choices, planted_count = np.random.default_rng(seed), random.Random(seed), rows * 3 // 100
    count = rows - 3 * planted_count - rows // 100
    queries = generated.texts(words, generator, rows // 3 + 1, 16, min_words=6).take(np.arange(rows) // 3)
    table = pa.table(
        {
            "query": queries,
            "passage": generated.texts(words, generator, rows, 11, min_words=7),
            "label": (generator.random(rows) < 0.6) * 1,
        }
    )
    # Well inside the gates, so that any of these that goes missing was lost as a duplicate.
    table = table.filter(pc.utf8_length(pc.field("passage")) >= 25).filter(pc.utf8_length(pc.field("query")) <= 220)
    table = table.filter(pc.utf8_length(pc.field("query")) >= 20).filter(pc.utf8_length(pc.field("passage")) <= 190)[
        :count
    ]
    added, planted = [], []
    for number, row in enumerate(table.take(generator.choice(count, rows - count, replace=False)).to_pylist()):
        query, passage = row["query"], row["passage"]
        if number < planted_count:
            passage = choices.choice([*JUNK_PASSAGES, passage + JUNK_SUFFIX])
        elif number < 2 * planted_count:
            query, passage = (
                query.capitalize(),
                choices.choice([f" {passage}\n", f"<b>{passage}</b>", passage.replace(" ", "  ")]),
            )
        elif number < 3 * planted_count:
            similarity = choices.uniform(0.6, 0.8) if number % 3 == 0 else choices.uniform(0.8, 1)
            passage = edit_text(passage, similarity, choices)
            query = edit_text(query, choices.uniform(similarity, 1), choices) if number % 2 else query
        else:
            word = choices.choice(CONTRASTING_WORDS)
            query, passage = insert_word(query, word, choices), insert_word(passage, word, choices)
        if number >= 2 * planted_count:
            similarity = min(jaccard(row["query"], query), jaccard(row["passage"], passage))
            planted.append((row["passage"], passage, similarity, number >= 3 * planted_count))
        added.append(row | {"query": query, "passage": passage})
    distinct = table["passage"]
    table = pa.concat_tables([table, pa.Table.from_pylist(added, table.schema)])
    pq.write_table(table.take(generator.permutation(rows)), path, row_group_size=62_500)
    pq.write_table(
        pa.table(list(zip(*planted, strict=True)), ["original", "copy", "similarity", "is_minimal_pair"]),
        f"{path}.planted".replace("/in/", "/"),
    )
    return len(distinct)


def generate(directory, rows):
    Path(directory, "in").mkdir(parents=True)
    files, words = max(rows // FILE_ROWS, 2), generated.vocabulary()
    with multiprocessing.get_context("spawn").Pool(2) as pool:  # so that this process's memory is the driver's alone
        return sum(
            pool.starmap(
                write_file, [(words, seed, rows // files, f"{directory}/in/{seed}.parquet") for seed in range(files)]
            )
        )


def time_curation(directory, rules="strict", kind="pairs", **steps):
    """The default is `strict`, because the peers implement its gates."""
    shutil.rmtree(f"{directory}/{rules}", ignore_errors=True)
    sources = {"pairs": {"kind": kind, "path": f"{directory}/in"}}
    recipe = {"language": "ru", "rules": rules, "steps": steps, "sources": sources}
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        stats = rerank_ray.build({"output": f"{directory}/{rules}", "curate": recipe})["curate"]
    return time.perf_counter() - started, stats


def time_peer(name, directory, python=sys.executable):
    shutil.rmtree(f"{directory}/{name}", ignore_errors=True)
    command = [python, Path(__file__).with_name("curation_peers.py"), name, f"{directory}/in", f"{directory}/{name}"]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def accuracy(directory, distinct, outputs):
    planted = pq.read_table(sorted(map(str, Path(directory).glob("*.planted"))))
    similarity, columns = planted["similarity"].to_numpy(), []
    is_minimal_pair = planted["is_minimal_pair"].to_numpy()
    for pattern in outputs.values():
        kept = pq.read_table(sorted(map(str, Path(directory).glob(pattern))), columns=["passage"])[
            "passage"
        ].combine_chunks()
        # `gentle` keeps junk, and may keep a passage with the URL instead of its near duplicate without it.
        kept = pc.unique(pc.replace_substring(kept, JUNK_SUFFIX, ""))
        kept = kept.filter(pc.invert(pc.is_in(kept, pa.array(JUNK_PASSAGES, kept.type))))
        left = sum(
            pc.is_in(planted[name], kept.cast(pa.string())).to_numpy().astype(int) for name in ("original", "copy")
        )
        shares = [
            np.mean(left[~is_minimal_pair & (low <= similarity) & (similarity < high + (high == 1))] < 2)
            for low, high in itertools.pairwise(BINS)
        ]
        shares.append(np.mean(left[is_minimal_pair] < 2))
        columns.append(
            [*(f"{planted_count:.2%}" for planted_count in shares), f"{distinct - len(kept) + (left == 2).sum():,}"]
        )
    print(
        f"\n| Jaccard of the less alike side | {' | '.join(f'{name}: merged' for name in outputs)} "
        f"|\n|---|{'--:|' * len(outputs)}"
    )
    for name, *cells in zip(
        [*(f"{low} to {high}" for low, high in itertools.pairwise(BINS)), "minimal pairs", "other distinct pairs lost"],
        *columns,
        strict=True,
    ):
        print(f"| {name} | {' | '.join(cells)} |")


def against_peers(scratch, arguments):
    rows, part = arguments.rows, 50_000
    distinct = generate(f"{scratch}/large", rows)
    generate(f"{scratch}/part", part)
    small = time_curation(f"{scratch}/part")[0]
    turns = [
        (
            time_curation(f"{scratch}/large")[0],
            time_peer("polars", f"{scratch}/large"),
            time_curation(f"{scratch}/large", "gentle")[0],
        )
        for _ in range(arguments.repeats)
    ]
    seconds, polars, gentle = np.median(turns, axis=0)
    timed = [
        ("rerank_ray, strict", rows, seconds),
        ("rerank_ray, gentle", rows, gentle),
        ("Polars + rensa", rows, polars),
    ]
    timed += [("rerank_ray, strict", part, small), ("Polars + rensa", part, time_peer("polars", f"{scratch}/part"))]
    timed += [("Python + datasketch", part, time_peer("python", f"{scratch}/part"))]
    if arguments.datatrove:
        timed += [("datatrove", part, time_peer("datatrove", f"{scratch}/part", arguments.datatrove))]
    print("| Tool | Rows | Seconds | Rows/s | Our rate on the large input, over this |\n|---|--:|--:|--:|--:|")
    for name, count, taken in timed:
        print(f"| {name} | {count:,} | {taken:.1f} | {count / taken:,.0f} | {rows / seconds / (count / taken):.1f} |")
    outputs = {f"rerank_ray, {rules}": f"{rules}/dataset/*/*.parquet" for rules in ("gentle", "strict")}
    accuracy(f"{scratch}/large", distinct, outputs | {"Polars + rensa": "polars/*.parquet"})


def scale(scratch, arguments):
    for rows in (arguments.rows, 10 * arguments.rows):
        generate(directory := f"{scratch}/{rows}", rows)
        seconds = time_curation(directory)[0]
        print(
            f"{rows:,} rows: {seconds:.1f} s; the driver's peak is "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
        )
        shutil.rmtree(directory)


def crowds(scratch, _):
    words, generator, choices = generated.vocabulary(), np.random.default_rng(0), random.Random(0)
    query, passage = generated.texts(words, generator, 2, 30, min_words=29).to_pylist()
    for count in (25_000, 100_000):
        questions = generated.texts(words, generator, count, 7).to_pylist()
        cases = {
            "near copies of one row": [
                (edit_text(query, 0.94, choices), edit_text(passage, 0.94, choices)) for _ in range(count)
            ],
            "distinct queries on one passage": [(question, passage) for question in questions],
            "templated queries on one passage": [(f"{query} {question}", passage) for question in questions],
        }
        for name, rows in cases.items():
            Path(directory := f"{scratch}/{name}{count}", "in").mkdir(parents=True)
            pq.write_table(
                pa.table([*zip(*rows, strict=True), [1] * count], ["query", "passage", "label"]),
                f"{directory}/in/a.parquet",
            )
            for merge_words in (False, True):
                seconds, stats = time_curation(directory, "gentle", merge_words=merge_words)
                print(f"{count:,} {name}, {merge_words=}: {seconds:.1f} s, {stats['kept']:,} kept")


def write_jsonl(table, path):
    Path(path).write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in table.to_pylist()))


def compare_inputs(scratch, arguments):
    """All inputs give the same number of rows. The questions get three mined negatives each."""
    generate(f"{scratch}/source", arguments.rows)
    pairs = pq.read_table(f"{scratch}/source/in")
    questions = pairs.group_by("query").aggregate([("passage", "min")]).rename_columns(["question", "answer"])
    inputs = {  # the table, its kind, the extension and the writer of its files, and their number
        "Parquet": (pairs, "pairs", "parquet", pq.write_table, 4),
        "CSV": (pairs, "pairs", "csv", pyarrow.csv.write_csv, 4),
        "JSON Lines": (pairs, "pairs", "jsonl", write_jsonl, 4),
        "Parquet in 404 files": (pairs, "pairs", "parquet", pq.write_table, 404),
        "CSV in 404 files": (pairs, "pairs", "csv", pyarrow.csv.write_csv, 404),
        "Questions in Parquet": (questions[: arguments.rows // 4], "qa", "parquet", pq.write_table, 4),
    }
    for name, (table, _, extension, write_table, file_count) in inputs.items():
        Path(scratch, name, "in").mkdir(parents=True)
        for index, rows in enumerate(np.array_split(np.arange(len(table)), file_count)):
            write_table(table.take(rows), f"{scratch}/{name}/in/{index}.{extension}")
    rounds = [
        {name: time_curation(f"{scratch}/{name}", "gentle", kind)[0] for name, (_, kind, *_) in inputs.items()}
        for _ in range(arguments.repeats)
    ]
    print("| Input | Seconds | Relative to Parquet, by round |\n|---|--:|---|")
    for name in inputs:
        ratios = ", ".join(f"{seconds[name] / seconds['Parquet']:.2f}" for seconds in rounds)
        print(f"| {name} | {np.median([seconds[name] for seconds in rounds]):.1f} | {ratios} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", choices=["peers", "scale", "crowds", "inputs"])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--datatrove", metavar="PYTHON", help="the interpreter of an environment that has datatrove")
    arguments = parser.parse_args()
    with connect_ray(cpus=2):
        for what in arguments.what:
            with tempfile.TemporaryDirectory() as scratch:
                generate(f"{scratch}/warm", 20_000)  # starts Ray's workers and loads the kernels
                time_curation(f"{scratch}/warm")
                {"peers": against_peers, "scale": scale, "crowds": crowds, "inputs": compare_inputs}[what](
                    scratch, arguments
                )
