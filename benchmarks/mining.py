"""Time lists of 20 for 100,000 queries over 1M generated passages, with file I/O, compared with bm25s.

python benchmarks/mining.py
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import bm25s
import generated
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import Stemmer

import rerank_ray
from rerank_ray.runtime.cluster import connect_ray

PASSAGE_COUNT = 1_000_000
QUERY_COUNT = 100_000
PEER_QUERY_COUNT = 10_000

if __name__ == "__main__":
    words = generated.vocabulary()
    generator = np.random.default_rng(0)
    texts = {
        "corpus": generated.texts(words, generator, PASSAGE_COUNT, 50, 20),
        "queries": generated.texts(words, generator, QUERY_COUNT, 7),
    }
    with (
        connect_ray(cpus=2),
        tempfile.TemporaryDirectory() as scratch_directory,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        Path(scratch_directory, "in").mkdir()
        for name, column in texts.items():
            table = pa.table({"id": np.arange(len(column)), "text": column})
            pq.write_table(table, f"{scratch_directory}/in/{name}.parquet", row_group_size=50_000)
        start_time = time.perf_counter()
        settings = {"collections": {"generated": f"{scratch_directory}/in"}, "teacher": None, "depth": 20}
        rerank_ray.build({"output": f"{scratch_directory}/out", "distill": settings})
        mining_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    options = {"stopwords": "ru", "stemmer": Stemmer.Stemmer("russian"), "show_progress": False}
    index = bm25s.BM25(backend="numba")
    index.index(bm25s.tokenize(texts["corpus"].to_pylist(), **options), show_progress=False)
    indexing_seconds = time.perf_counter() - start_time
    for query_count in (10, PEER_QUERY_COUNT):  # the first call compiles the kernels
        start_time = time.perf_counter()
        index.retrieve(
            bm25s.tokenize(texts["queries"][:query_count].to_pylist(), **options),
            k=20,
            n_threads=2,
            show_progress=False,
        )
    search_seconds = (time.perf_counter() - start_time) * QUERY_COUNT / PEER_QUERY_COUNT
    print(
        f"rerank_ray: {mining_seconds:.0f} s. "
        f"bm25s: {indexing_seconds:.0f} s to index and {search_seconds:.0f} s to search "
        "(extrapolated from a tenth of the queries)."
    )
