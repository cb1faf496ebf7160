"""A loaded collection: documents and candidates stay in shards on storage; the driver keeps ids, queries and qrels."""

import dataclasses
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.arrays import combine_indices
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.storage.sharded_column import ShardedColumn


class CandidateShards(NamedTuple):
    shards: list[PairShard]  # query, document, score; they cover all queries
    has_scores: bool  # otherwise some or all are null


@dataclasses.dataclass(frozen=True)
class Collection:
    """In the tables, `query` and `document` are row indices. A judged document that is not in the corpus is -1."""

    documents: ShardedColumn
    document_ids: pa.Array
    document_hashes: np.ndarray
    queries: pa.Table  # id, text
    query_texts: ShardedColumn
    qrels: pa.Table  # query, document, document_id, score
    candidates: CandidateShards | None
    pairs: pa.Table | None  # labelled pairs: query, document, score, source
    strategies: pa.Table  # query, document, strategy: how a benchmark sampled each negative
    excluded_counts: Counter[str]  # by reason; stage summaries store the reasons
    notes: list[str]  # sentences for stage summaries: columns, skipped files and missing documents
    # If documents were split into passages: for each passage, the index of its document's first passage. That index
    # represents the document in `qrels` and `candidates` if they are at document level.
    first_passage_indices: np.ndarray | None = None
    has_document_level_qrels: bool = False
    has_document_level_run: bool = False
    candidates_description: str = "the run file"  # if they have scores


def encode_pair_keys(pairs: pa.Table) -> np.ndarray:
    """Return one integer per row that encodes its `query` and `document` indices."""
    return combine_indices(pairs["query"].to_numpy(), pairs["document"].to_numpy())


def look_up_pair_values(table: pa.Table, column_name: str, pairs: pa.Table) -> np.ndarray:
    """Return `table[column_name]` for each (query, document) in `pairs`, or None or NaN if `table` lacks it."""
    row_indices = pc.index_in(encode_pair_keys(pairs), pa.array(encode_pair_keys(table)))
    return table[column_name].take(row_indices).to_numpy()
