"""Write the sampled candidates that the teacher accepts as one list per query, in descending order of score."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections.collection import Collection
from rerank_ray.distill.collection_loading import Origin
from rerank_ray.distill.teacher import MemberScores, find_answered_queries
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.runtime import parallel
from rerank_ray.storage.pair_shards import PairShard

PAIRS_PER_FILE = 100_000


class WrittenLists(NamedTuple):
    urls: list[str]
    query_indices: np.ndarray  # of the lists that the teacher accepts
    counts: Counter[str]  # for the summary
    has_labels: bool


@dataclasses.dataclass(frozen=True)
class ListWriter:
    """Writes one collection's lists. Those of a test set are only filtered."""

    collection_name: str
    collection: Collection
    origin: Origin
    shards: list[PairShard]
    member_scores: MemberScores
    is_validation: np.ndarray
    list_size: int
    directory: str
    file_prefix: str

    def write_lists(self) -> WrittenLists:
        results = parallel.map_in_tasks(_write_shard, range(len(self.shards)), ray.put(self), label="writing lists")
        counts: Counter[str] = Counter()
        for result in results:
            counts.update(result.counts)  # unlike addition, this keeps zeros, and so the order of the keys
        return WrittenLists(
            urls=[url for result in results for url in result.urls],
            query_indices=np.concatenate([np.empty(0, int), *(result.query_indices for result in results)]),
            counts=counts,
            has_labels=any(result.has_labels for result in results),
        )

    def read_scored_pairs(self, shard_index: int) -> tuple[pa.Table, Counter[str]]:
        """Add the column `score`, and drop what the teacher did not score or rejects. Return the counts too."""
        pairs = self.shards[shard_index].read()
        queries = pairs["query"].to_numpy()
        teacher = self.member_scores.read_shard(shard_index, queries)
        has_list = np.bincount(queries, teacher.is_usable)[queries] > 1
        is_answered = np.ones(len(queries), bool)
        if self.member_scores.columns and self.origin in (Origin.WRITTEN, Origin.TEST):
            is_answered = np.isin(queries, find_answered_queries(pairs, teacher))
        is_kept = teacher.is_usable & has_list & is_answered
        _, list_sizes = np.unique(queries[is_kept], return_counts=True)
        if self.origin == Origin.TEST:
            counts = Counter({"test queries": len(list_sizes)})
        else:
            counts = Counter({"lists": len(list_sizes), "of them short": int((list_sizes < self.list_size).sum())})
        counts["candidates dropped for an unusable answer of the teacher"] = int((~teacher.is_usable).sum())
        counts["queries dropped for having under two usable answers"] = len(np.unique(queries[~has_list]))
        counts["queries dropped since their passage does not answer them"] = len(
            np.unique(queries[has_list & ~is_answered])
        )
        return pairs.append_column("score", pa.array(teacher.scores)).filter(is_kept), counts

    def iter_files(self, shard_index: int, pairs: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Yield the URL and the pairs of each file, which has about `PAIRS_PER_FILE` and ends with a whole list."""
        first_file_index = sum(math.ceil(shard.row_count / PAIRS_PER_FILE) for shard in self.shards[:shard_index])
        pair_queries = pairs["query"].to_numpy()
        for split, query_mask in (("train", ~self.is_validation), ("val", self.is_validation)):
            split_rows = np.flatnonzero(query_mask[pair_queries])
            split_queries = pair_queries[split_rows]
            file_offsets = np.searchsorted(split_queries, split_queries[PAIRS_PER_FILE::PAIRS_PER_FILE])
            rows_by_file = [rows for rows in np.split(split_rows, file_offsets) if len(rows)]
            for file_index, rows in enumerate(rows_by_file, first_file_index):
                yield f"{self.directory}/{split}-{self.file_prefix}-{file_index:05}.parquet", pairs.take(rows)


def _write_shard(shard_index: int, writer: ListWriter) -> WrittenLists:
    pairs, counts = writer.read_scored_pairs(shard_index)
    urls = []
    if writer.origin != Origin.TEST:
        for url, file_pairs in writer.iter_files(shard_index, pairs):
            _write_file(url, file_pairs, writer.collection, writer.collection_name)
            urls.append(url)
    has_labels = bool((pairs["label"].to_numpy() > 0).any())
    return WrittenLists(urls, np.unique(pairs["query"].to_numpy()), counts, has_labels)


def _write_file(url: str, pairs: pa.Table, collection: Collection, collection_name: str) -> None:
    queries = collection.queries.take(pc.unique(pairs["query"]))
    pairs = pairs.append_column("document_id", collection.document_ids.take(pairs["document"]))
    sort_keys = [("query", "ascending"), ("score", "descending"), ("document_id", "ascending")]
    pairs = pairs.sort_by(sort_keys).combine_chunks()
    _, list_starts = np.unique(pairs["query"].to_numpy(), return_index=True)
    list_offsets = np.append(list_starts, len(pairs))

    def group_by_query(values: pa.Array, dtype: pa.DataType) -> pa.Array:
        return pa.LargeListArray.from_arrays(list_offsets, values.cast(dtype))

    def group_numbers(column_name: str) -> pa.Array:
        # `from_pandas` converts NaN to null.
        return group_by_query(pa.array(pairs[column_name].to_numpy(), from_pandas=True), pa.float32())

    columns = {
        "query": queries["text"],
        "passages": group_by_query(collection.documents.take(pairs["document"].to_numpy()), TEXT),
        "scores": group_numbers("score"),
        "labels": group_numbers("label"),
        "first_stage_scores": group_numbers("first_stage_score"),
        "query_id": queries["id"],
        "passage_ids": group_by_query(pairs["document_id"].chunk(0), TEXT),
        "collection": pa.repeat(pa.scalar(collection_name, TEXT), len(queries)),
    }
    write_parquet(url, pa.table(columns))
