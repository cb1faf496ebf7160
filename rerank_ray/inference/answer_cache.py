"""A model's answers are expensive, so each is written to a cache as soon as it is computed and is never recomputed.

The cache has a directory for each model and its settings. Its Parquet files have the columns `query` and `passage`,
which are 64-bit XXH3 hashes of the texts, and the answer, which is null if it was unusable. Each file has one writer
and never loses a row, so jobs can share a cache.
"""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rerank_ray.errors import redact_secrets
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.runtime.stage import compute_fingerprint
from rerank_ray.storage import filesystem, shared_paths

FORMAT_VERSION = "v1"
SCORE_FIELD = pa.field("score", pa.float32())
TEXT_FIELD = pa.field("text", pa.string())
MAX_REWRITTEN_ROWS = 4096
LOCAL_WRITE_INTERVAL_SECONDS = 0.05
REMOTE_WRITE_INTERVAL_SECONDS = 2

type Answer = float | str | None


class CachedAnswers(NamedTuple):
    """Each field has one entry per key."""

    values: pa.Array  # null if missing or unusable
    is_miss: np.ndarray  # the key is not cached, and no earlier key equals it
    first_indices: np.ndarray  # the index of the first equal key


class AnswerCache:
    """One model's answers. An array of `keys` has a uint64 row of (query hash, passage hash) for each pair."""

    def __init__(self, root: str, fingerprint_inputs: Mapping[str, object], model_name: str, field: pa.Field) -> None:
        self.directory = f"{root}/{FORMAT_VERSION}-{compute_fingerprint(fingerprint_inputs)}"
        self._description = json.dumps({**fingerprint_inputs, "name": model_name})
        self._field = field
        self.schema = pa.schema([("query", pa.uint64()), ("passage", pa.uint64()), field])

    def write_description(self) -> None:
        filesystem.write_text(f"{self.directory}/teacher.json", redact_secrets(self._description))
        shared_paths.register_shared_path(f"{self.directory}/teacher.json")

    def list_files(self) -> list[str]:
        names = filesystem.list_directory(self.directory)
        return [f"{self.directory}/{name}" for name in names if name.endswith(".parquet")]

    def make_file_url(self) -> str:
        return f"{self.directory}/{uuid.uuid4().hex}.parquet"

    def write_answers(self, keys: np.ndarray, answers: np.ndarray | Sequence[Answer], url: str | None = None) -> None:
        columns = {"query": keys[:, 0], "passage": keys[:, 1], self._field.name: pa.array(answers, self._field.type)}
        write_parquet(url or self.make_file_url(), pa.table(columns))

    def read_files(self, urls: Sequence[str]) -> pa.Table:
        tables = [self.schema.empty_table()]
        for url in urls:
            content = filesystem.read_bytes(url)  # a storage error must not become a cache miss
            with suppress(pa.ArrowInvalid, OSError):  # the file is corrupt, so its answers are computed again
                tables.append(pq.ParquetFile(pa.BufferReader(content or b"")).read())
        return pa.concat_tables(tables)

    def look_up_answers(self, keys: np.ndarray) -> CachedAnswers:
        return match_answers(keys, self.read_files(self.list_files()))


def match_answers(keys: np.ndarray, cached_rows: pa.Table) -> CachedAnswers:
    """`cached_rows` has a cache's schema."""
    query_hashes, passage_hashes, answers = cached_rows.columns
    cached_keys = np.stack([query_hashes.to_numpy(), passage_hashes.to_numpy()], axis=1)
    binary_keys = _to_binary_keys(keys)
    cache_indices = pc.index_in(binary_keys, _to_binary_keys(cached_keys))
    first_indices = pc.index_in(binary_keys, binary_keys).to_numpy()
    return CachedAnswers(
        values=answers.combine_chunks().take(cache_indices),
        is_miss=cache_indices.is_null().to_numpy(zero_copy_only=False) & (first_indices == np.arange(len(keys))),
        first_indices=first_indices,
    )


class AnswerWriter:
    """Saves answers that arrive a few at a time.

    Object stores cannot append, and a file per answer would be slow to read, so a file is rewritten until it is full.
    """

    _keys: np.ndarray

    def __init__(self, cache: AnswerCache) -> None:
        self._cache = cache
        is_local = filesystem.is_local(cache.directory)
        self.interval_seconds = LOCAL_WRITE_INTERVAL_SECONDS if is_local else REMOTE_WRITE_INTERVAL_SECONDS
        self._last_write_time = -np.inf
        self._start_file()

    def _start_file(self) -> None:
        self._url = self._cache.make_file_url()
        self._keys = np.empty((0, 2), np.uint64)
        self._answers: list[Answer] = []
        self._written_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write_file()

    def add_answers(self, keys: np.ndarray, answers: Sequence[Answer]) -> None:
        self._keys = np.concatenate([self._keys, keys])
        self._answers += answers
        self.write_if_due()

    def write_if_due(self) -> None:
        if time.monotonic() - self._last_write_time >= self.interval_seconds:
            self._write_file()

    def _write_file(self) -> None:
        if len(self._answers) == self._written_count:
            return
        self._cache.write_answers(self._keys, self._answers, self._url)
        self._written_count = len(self._answers)
        self._last_write_time = time.monotonic()
        if self._written_count >= MAX_REWRITTEN_ROWS:
            self._start_file()


def _to_binary_keys(keys: np.ndarray) -> pa.Array:
    """View each row of two uint64 hashes as one 16-byte value, which Arrow can look up."""
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(16), len(keys), [None, pa.py_buffer(keys)])
