"""What a user would otherwise write: the card's gates, exact dedup and MinHash near-dedup, from files to a file.

    python benchmarks/curation_peers.py polars|python|datatrove INPUT_FOLDER OUTPUT_FOLDER

None of them checks a match on the text, splits, or stores the rejected rows. Like `rules: strict`, they merge by
similarity alone and do not try to keep minimal pairs.
"""

import hashlib
import re
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SIDES = ("query", "passage")


def polars_and_rensa(source, target):
    import polars as pl
    from rensa import RMinHash, RMinHashLSH

    rows = pl.scan_parquet(f"{source}/*.parquet").with_columns(
        pl.col(*SIDES)
        .str.replace_all(r"<[^>]+>|[\x00-\x08\x0e-\x1f]", "")
        .str.replace_all(r"\s{2,}|[^\S ]", " ")
        .str.strip_chars()
    )
    query, passage = (pl.col(side).str.len_chars() for side in SIDES)
    longer, shorter = pl.max_horizontal(query, passage), pl.min_horizontal(query, passage)
    rows = rows.filter(query >= 10, passage >= 20, longer <= 3000, longer <= 10 * shorter)
    for text in map(pl.col, SIDES):
        # Counting matches is slow, and only a text with a Latin letter can fail.
        mixed = pl.when(text.str.contains("[a-zA-Z]")).then(text)
        russian = (mixed.str.count_matches("[а-яёА-ЯЁ]") >= mixed.str.count_matches("[a-zA-Z]")).fill_null(True)
        rows = rows.filter(russian, ~text.str.contains(r"https?://|www\.|^[\d\s]+$|\S{31}"))
    rows = rows.with_columns(key=pl.concat_str(SIDES, separator="|||").str.to_lowercase())
    rows = rows.filter(pl.col("key").hash().is_first_distinct())
    rows = rows.filter(pl.struct(pl.col("query").str.head(50), "passage").hash().is_first_distinct()).collect()

    index, copies = RMinHashLSH(0.8, 128, 8), []
    for start in range(0, len(rows), 5000):
        keys = rows["key"].slice(start, 5000)
        # Shingles are hashed in NumPy: a list of strings for each row would take most of the time.
        points = np.frombuffer(keys.str.join("").item().encode("utf-32-le"), np.uint32).astype(np.uint64)
        hashes = points[:-4].copy()
        for step in range(1, 5):
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes += points[step : len(points) - 4 + step]
        ends = np.cumsum(keys.str.len_chars().to_numpy(), dtype=np.int64)
        hashes = np.delete(hashes, (ends[:-1, None] - np.arange(1, 5)).ravel())
        offsets = np.append(0, ends - 4 * np.arange(1, len(ends) + 1)).astype(np.uint64)
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(hashes, offsets, 128, 0)
        copies += index.insert_matrix_and_query_duplicate_flags(matrix, start)
    rows.filter(~pl.Series(copies)).drop("key").write_parquet(f"{target}/kept.parquet", compression="snappy")


def python_and_datasketch(source, target):
    from datasketch import MinHash, MinHashLSH

    garbage, junk = re.compile(r"<[^>]+>|[\x00-\x08\x0e-\x1f]"), re.compile(r"https?://|www\.|^[\d\s]+$|\S{31}")
    cyrillic, latin = re.compile("[а-яёА-ЯЁ]"), re.compile("[a-zA-Z]")
    index, blank, seen, kept = MinHashLSH(0.8, 128), MinHash(128), set(), []
    for number, row in enumerate(pq.read_table(source).to_pylist()):
        query, passage = texts = [" ".join(garbage.sub("", row[side]).split()) for side in SIDES]
        shorter, longer = sorted(map(len, texts))
        if len(query) < 10 or len(passage) < 20 or longer > 3000 or longer > 10 * shorter:
            continue
        if any(junk.search(text) or len(cyrillic.findall(text)) < len(latin.findall(text)) for text in texts):
            continue
        key = f"{query}|||{passage}".lower()
        marks = {hashlib.md5(key.encode()).digest(), (query[:50], passage)}
        if marks & seen:
            continue
        seen |= marks
        signature = blank.copy()
        signature.update_batch([key[start : start + 5].encode() for start in range(len(key) - 4)])
        if not index.query(signature):
            index.insert(number, signature)
            kept.append(row | {"query": query, "passage": passage})
    pq.write_table(pa.Table.from_pylist(kept), f"{target}/kept.parquet")


def datatrove(source, target):
    """Its MinHash alone, with its defaults, on both cores."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.writers import ParquetWriter

    def joined(_, row, path, number):
        return {"text": f"{row['query']} {row['passage']}", "id": f"{path}/{number}"}

    reader, config = ParquetReader(source, adapter=joined), minhash.MinhashConfig()
    stages = [
        ([reader, minhash.MinhashDedupSignature(f"{target}/signatures", language="ru")], 2),
        ([minhash.MinhashDedupBuckets(f"{target}/signatures", f"{target}/buckets")], config.num_buckets),
        ([minhash.MinhashDedupCluster(f"{target}/buckets", f"{target}/remove")], 1),
        ([reader, minhash.MinhashDedupFilter(f"{target}/remove"), ParquetWriter(f"{target}/kept")], 2),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(
            pipeline, tasks, workers=2, logging_dir=f"{target}/logs/{number}", start_method="fork"
        ).run()


if __name__ == "__main__":
    name, source, target = sys.argv[1:]
    Path(target).mkdir(parents=True)
    started = time.perf_counter()
    {"polars": polars_and_rensa, "python": python_and_datasketch, "datatrove": datatrove}[name](source, target)
    print(time.perf_counter() - started)
