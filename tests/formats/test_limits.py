"""Input at and beyond the documented size limits."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.cluster import create_local_cluster

READ_WITH_MEMORY_LIMIT_SCRIPT = """
import resource, sys, psutil
from rerank_ray.formats.column_mapping import PASSAGE, QUERY
from rerank_ray.formats.schema_detection import open_table
from rerank_ray.formats.settings import TableOptions

def summarize_batches(path):
    table, _ = open_table(path, {"query": QUERY, "passage": PASSAGE}, TableOptions())
    batches = list(table.get_fragments()[0].read_batches({"query": "scalar"}))
    errors = [error for batch in batches for error in batch.errors.values()]
    return sum(len(batch.line_numbers) for batch in batches), *errors

summarize_batches(sys.argv[1])  # a small file, so that lazy imports do not count against the limit
memory_limit = psutil.Process().memory_info().data + (80 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
print(summarize_batches(sys.argv[2]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
@pytest.mark.parametrize(
    ("file_name", "header", "row_template"),
    [("a.csv", "query,passage\n", "q,%s\n"), ("a.jsonl", "", '{"query":"q","passage":"%s"}\n')],
)
def test_100_mb_line_is_rejected_within_80_mb_of_memory(tmp_path, file_name, header, row_template):
    small_path = tmp_path / file_name
    small_path.write_text(header + row_template % "a")
    large_path = tmp_path / f"large-{file_name}"
    large_path.write_text(header + row_template % "a" + row_template % ("x" * 100_000_000) + row_template % "b")
    command = [sys.executable, "-c", READ_WITH_MEMORY_LIMIT_SCRIPT, small_path, large_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stdout.strip() == "(3, 'the line has more than 16,000,000 characters')", process.stderr


@pytest.mark.slow
def test_column_with_more_than_2_gb_of_text_is_curated(tmp_path):
    row_count = 110_000
    passage_length = 20_000
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, row_count * passage_length, np.uint8)
    letters[5::7] = ord(" ")
    offsets = pa.py_buffer(np.arange(row_count + 1) * passage_length)
    passages = pa.LargeStringArray.from_buffers(row_count, offsets, pa.py_buffer(letters))
    queries = [f"query {index}" for index in range(row_count)]
    table = pa.table({"query": queries, "passage": passages, "label": [1] * row_count})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=row_count, compression=None, use_dictionary=False)
    source = {"kind": "pairs", "path": str(tmp_path / "in.parquet"), "steps": {"val_share": 0, "test_share": 0}}
    with create_local_cluster(tmp_path) as local_cluster:
        local_cluster.run_job({"output": str(tmp_path / "out"), "curate": {"sources": {"large": source}}})
    assert json.loads((tmp_path / "out/dataset/stats.json").read_text())["kept"] == row_count
    output_file = pq.ParquetFile(next(tmp_path.glob("out/dataset/train/*")))
    assert output_file.read_row_group(0)["passage"][0].as_py() == passages[0].as_py().strip()
    for path in list(tmp_path.rglob("*.parquet")):
        path.unlink()
