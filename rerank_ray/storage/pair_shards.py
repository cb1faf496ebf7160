"""Tables with a row per (query, document) pair, stored in shards so that no process holds all of them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import compute_offsets
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

PAIRS_PER_SHARD = 500_000  # a task needs up to 500 bytes for each
SCORE_COLUMN = "score"


class PairShard(NamedTuple):
    """An Arrow file whose columns `query` and `document` are row indices."""

    url: str
    row_count: int
    queries: range  # it has all of their pairs; empty if the pairs are not sharded by query

    @classmethod
    def write(cls, url: str, pairs: pa.Table, queries: range = range(0)) -> Self:
        filesystem.write_arrow(url, pairs)
        return cls(url, len(pairs), queries)

    def read(self) -> pa.Table:
        return filesystem.read_arrow(self.url)


class _HasRowCount(Protocol):
    @property
    def row_count(self) -> int: ...


def split_queries(query_count: int, pair_count: int) -> list[range]:
    """Return the queries of each shard, assuming that they have similar numbers of pairs."""
    shard_count = max(min(math.ceil(pair_count / PAIRS_PER_SHARD), query_count), 1)
    offsets = [index * query_count // shard_count for index in range(shard_count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(offsets)))


def find_shard_indices(query_indices: np.ndarray, query_ranges: Sequence[range]) -> np.ndarray:
    return np.searchsorted([queries.stop for queries in query_ranges], query_indices, side="right")


def select_query_range(pairs: pa.Table, queries: range) -> pa.Table:
    query_indices = pairs["query"].to_numpy()
    return pairs.filter((query_indices >= queries.start) & (query_indices < queries.stop))


def group_by_size[Part: _HasRowCount](parts: Iterable[Part], shards_per_group: int = 1) -> Iterator[list[Part]]:
    """Yield consecutive `parts` that together fill at most `shards_per_group` shards, or a single larger part."""
    group: list[Part] = []
    row_count = 0
    for part in parts:
        if group and row_count + part.row_count > shards_per_group * PAIRS_PER_SHARD:
            yield group
            group, row_count = [], 0
        group.append(part)
        row_count += part.row_count
    if group:
        yield group


def make_score_column(shards: Sequence[PairShard], directory: str) -> ShardedColumn:
    """Return a column with a file in `directory` for each of `shards`. `write_score_shard` creates the files."""
    urls = [f"{directory}/scores-{index}.arrow" for index in range(len(shards))]
    return ShardedColumn(urls, compute_offsets([shard.row_count for shard in shards]).astype(np.int64), SCORE_COLUMN)


def write_score_shard(url: str, scores: np.ndarray) -> None:
    filesystem.write_arrow(url, pa.table({SCORE_COLUMN: scores}))


def write_score_column(scores: np.ndarray, shards: Sequence[PairShard], directory: str) -> ShardedColumn:
    """Store `scores`, which has a value for each row of all `shards`."""
    column = make_score_column(shards, directory)
    for url, (start, stop) in zip(column.shard_urls, itertools.pairwise(column.shard_offsets), strict=True):
        write_score_shard(url, scores[start:stop])
    return column
