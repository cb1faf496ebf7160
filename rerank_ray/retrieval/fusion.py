"""Reciprocal rank fusion of the hits of several retrievers."""

from collections.abc import Sequence

import pyarrow as pa

RANK_CONSTANT = 60


def fuse_reciprocal_ranks(hit_tables: Sequence[pa.Table]) -> pa.Table:
    """Return a `query`, `document`, `score` table, where the score sums 1 / (`RANK_CONSTANT` + rank) over tables."""
    hits = pa.concat_tables(hit_tables)
    scores = 1 / (RANK_CONSTANT + hits["rank"].to_numpy())
    hits = hits.select(["query", "document"]).append_column("score", pa.array(scores))
    fused_hits = hits.group_by(["query", "document"], use_threads=False).aggregate([("score", "sum")])
    return fused_hits.rename_columns(["query", "document", "score"])
