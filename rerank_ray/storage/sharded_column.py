"""A column stored in Arrow files, from which any worker reads the rows that it needs."""

import dataclasses

import numpy as np
import pyarrow as pa

from rerank_ray.storage import filesystem

SHARD_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class ShardedColumn:
    shard_urls: list[str]
    shard_offsets: np.ndarray  # the index of each shard's first row, followed by the total row count
    column_name: str = "text"

    @classmethod
    def write_texts(cls, texts: pa.Array | pa.ChunkedArray, url_prefix: str) -> ShardedColumn:
        """Write `texts` to files of SHARD_ROWS rows each."""
        shard_offsets = np.append(np.arange(0, len(texts), SHARD_ROWS), len(texts))
        shard_urls = []
        for offset in shard_offsets[:-1]:
            url = f"{url_prefix}-{offset}.arrow"
            filesystem.write_arrow(url, pa.table({"text": texts.slice(offset, SHARD_ROWS)}))
            shard_urls.append(url)
        return cls(shard_urls, shard_offsets)

    def __len__(self) -> int:
        return int(self.shard_offsets[-1])

    def read_shard(self, shard_index: int) -> pa.ChunkedArray:
        return filesystem.read_arrow(self.shard_urls[shard_index], [self.column_name])[self.column_name]

    def read_all(self) -> pa.ChunkedArray:
        """The column must have at least one shard."""
        return pa.chunked_array([self.read_shard(index).combine_chunks() for index in range(len(self.shard_urls))])

    def select_shards(self, row_indices: np.ndarray) -> ShardedColumn:
        """Return a column that is small to send to a task, and whose `take` works for `row_indices` only."""
        first, last = np.searchsorted(self.shard_offsets, [row_indices.min(), row_indices.max()], side="right") - 1
        return ShardedColumn(self.shard_urls[first : last + 1], self.shard_offsets[first : last + 2], self.column_name)

    def take(self, row_indices: np.ndarray) -> pa.Array:
        """Return the values at `row_indices`, which must not be empty. Only shards with such a row are read."""
        order = np.argsort(row_indices, kind="stable")
        sorted_indices = row_indices[order]
        boundaries = np.searchsorted(sorted_indices, self.shard_offsets)
        chunks = []
        for shard_index in np.flatnonzero(np.diff(boundaries)).tolist():
            start, stop = boundaries[shard_index : shard_index + 2]
            local_indices = sorted_indices[start:stop] - self.shard_offsets[shard_index]
            chunks.append(self.read_shard(shard_index).take(local_indices).combine_chunks())
        return pa.concat_arrays(chunks).take(np.argsort(order))
