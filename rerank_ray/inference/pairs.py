"""Query-document pairs that are given as row indices."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import compute_offsets
from rerank_ray.storage import pair_shards
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.storage.sharded_column import ShardedColumn


class IndexedPairs(NamedTuple):
    """Pair `i` is row `query_rows[i]` of `queries` and row `document_rows[i]` of `documents`."""

    queries: ShardedColumn
    documents: ShardedColumn
    query_rows: np.ndarray
    document_rows: np.ndarray

    def select(self, selection: np.ndarray) -> IndexedPairs:
        """Return the pairs in `selection`, a mask or an index array."""
        return self._replace(query_rows=self.query_rows[selection], document_rows=self.document_rows[selection])


class ShardedPairs(NamedTuple):
    """Like `IndexedPairs`, with the row indices in files."""

    queries: ShardedColumn
    documents: ShardedColumn
    shards: list[PairShard]

    @classmethod
    def write(cls, pairs: IndexedPairs, directory: str) -> Self:
        """Store `pairs` in their order, which need not be by query."""
        table = pa.table({"query": pairs.query_rows, "document": pairs.document_rows})
        shards = [
            PairShard.write(f"{directory}/{rows.start}.arrow", table[rows.start : rows.stop])
            for rows in pair_shards.split_queries(len(table), len(table))
        ]
        return cls(pairs.queries, pairs.documents, shards)

    def read_all(self) -> IndexedPairs:
        tables = [shard.read() for shard in self.shards]
        query_rows, document_rows = (
            np.concatenate([np.empty(0, np.int64), *(table[name].to_numpy() for table in tables)])
            for name in ("query", "document")
        )
        return IndexedPairs(self.queries, self.documents, query_rows, document_rows)


def concatenate_pairs(parts: Sequence[IndexedPairs]) -> IndexedPairs:
    """Return the pairs of all `parts` in order, indexed in the concatenation of their columns."""
    queries, query_starts = concatenate_columns([part.queries for part in parts])
    documents, document_starts = concatenate_columns([part.documents for part in parts])
    query_rows = [start + part.query_rows for start, part in zip(query_starts, parts, strict=True)]
    document_rows = [start + part.document_rows for start, part in zip(document_starts, parts, strict=True)]
    return IndexedPairs(queries, documents, np.concatenate(query_rows), np.concatenate(document_rows))


def concatenate_columns(columns: Sequence[ShardedColumn]) -> tuple[ShardedColumn, np.ndarray]:
    """Return the concatenation of columns of the same name, and the index of each one's first row in it."""
    shard_urls = [url for column in columns for url in column.shard_urls]
    shard_offsets = compute_offsets(np.concatenate([np.diff(column.shard_offsets) for column in columns]))
    column_starts = compute_offsets([len(column) for column in columns])[:-1]
    return ShardedColumn(shard_urls, shard_offsets, columns[0].column_name), column_starts
