"""The passages of one split, clustered and indexed once for all tasks that mine negatives from them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.curate.partitions import Partition, group_by_source, read_masked_rows
from rerank_ray.retrieval import bm25
from rerank_ray.text import analyzer, lsh
from rerank_ray.text.unicode import as_texts

# A passage with this Jaccard similarity to a positive is not a negative. Bands of 3 find 99.9% of such pairs.
NEAR_DUPLICATE_THRESHOLD = 0.6
NEAR_DUPLICATE_BAND_WIDTH = 3
ROW_ORDER = [(name, "ascending") for name in ("passage_index", "context", "query")]


class SourceIndex(NamedTuple):
    corpus: pa.Table  # passage, passage_cluster, context: the source's distinct passages
    shard: bm25.IndexShard
    statistics: bm25.CorpusStatistics
    language: str

    def rank_passages(self, queries: pa.Array, depth: int) -> list[list[int]]:
        """Return the indices of each query's top `depth` passages, among those that share a term with it."""
        id_ranks = np.arange(len(self.corpus))
        hits = bm25.search_shards(queries, self.language, [self.shard], self.statistics, id_ranks, depth)
        return [indices[indices >= 0].tolist() for indices in hits.documents]


class SplitIndex(NamedTuple):
    # By global row index, for the split's rows and for all rows that share a query with them.
    passage_indices: np.ndarray
    passage_clusters: np.ndarray
    source_indexes: dict[int, SourceIndex]


def append_passage_ids(*tables: pa.Table) -> list[pa.Table]:
    """Add `passage_index`, the rank among the distinct passages of all `tables`, and `passage_cluster`."""
    passages = pc.unique(pa.concat_arrays([as_texts(table["passage"]) for table in tables])).sort()
    clusters = lsh.cluster_near_duplicates(passages, NEAR_DUPLICATE_THRESHOLD, NEAR_DUPLICATE_BAND_WIDTH)
    results = []
    for table in tables:
        indices = pc.index_in(table["passage"], passages)
        table = table.append_column("passage_index", indices)
        results.append(table.append_column("passage_cluster", pa.array(clusters[indices.to_numpy()])))
    return results


def build_split_index(partitions: list[Partition], is_indexed: np.ndarray, query_clusters: np.ndarray) -> SplitIndex:
    """Index the rows in the mask `is_indexed`, each source by itself."""
    passage_indices, passage_clusters = np.zeros(len(is_indexed), np.int32), np.zeros(len(is_indexed), np.int64)
    if not is_indexed.any():
        return SplitIndex(passage_indices, passage_clusters, {})
    is_read = np.isin(query_clusters, query_clusters[is_indexed])
    (rows,) = append_passage_ids(pa.concat_tables(read_masked_rows(partitions, is_read, is_indexed=is_indexed)))
    passage_indices[is_read] = rows["passage_index"].to_numpy()
    passage_clusters[is_read] = rows["passage_cluster"].to_numpy()

    source_indexes = {}
    for source_index, source_rows in group_by_source(rows.filter(rows["is_indexed"])):
        order = pc.sort_indices(source_rows, ROW_ORDER).to_numpy()
        _, first_indices = np.unique(source_rows["passage_index"].to_numpy()[order], return_index=True)
        corpus = source_rows.select(["passage", "passage_cluster", "context"]).take(order[first_indices])
        language = analyzer.detect_language(source_rows["query"])
        shard = bm25.IndexShard.from_texts(corpus["passage"], language)
        statistics = bm25.CorpusStatistics.from_shards([shard])
        source_indexes[source_index] = SourceIndex(corpus.combine_chunks(), shard, statistics, language)
    return SplitIndex(passage_indices, passage_clusters, source_indexes)
