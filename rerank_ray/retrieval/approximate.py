"""Approximate dense search: a query is compared only with the documents in its nearest clusters.

faiss finds the clusters. Its inverted-file index would then scan them for one query at a time, limited by memory
bandwidth; here each cluster is multiplied with all of its queries at once. The scores of the hits are exact.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import ray

from rerank_ray.arrays import compute_offsets
from rerank_ray.inference.embedding import read_vectors
from rerank_ray.retrieval.exact import push_cosines, remove_score_offset, search_exactly
from rerank_ray.retrieval.sharded_search import search_in_parallel
from rerank_ray.retrieval.top_k import Hits
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn

CLUSTER_COUNT = 1024  # more would make the matrices of one shard too small to multiply efficiently
TRAINING_VECTORS_PER_CLUSTER = 40
KMEANS_ITERATIONS = 8
SHARD_DOCUMENTS = 125_000
CALIBRATION_QUERY_COUNT = 256
CALIBRATION_RECALL = 0.96  # a margin over the promised 0.95, for the sampling error
# Building the index costs as much as an exact search for about 1,600 queries.
MIN_QUERY_COUNT = 4000
MIN_DOCUMENT_COUNT = 100_000


class _GroupedRows(NamedTuple):
    """Cluster `i` has the rows `rows[offsets[i] : offsets[i + 1]]`."""

    rows: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_clusters(cls, clusters: np.ndarray, cluster_count: int) -> Self:
        """`clusters` has the same number of cluster indices in each row."""
        flat_clusters = clusters.ravel().astype(np.uint16)
        rows = np.argsort(flat_clusters, kind="stable") // clusters.shape[1]
        return cls(rows.astype(np.int32), compute_offsets(np.bincount(flat_clusters, minlength=cluster_count)))


type _GroupedVectors = tuple[np.ndarray, _GroupedRows]


@dataclasses.dataclass(frozen=True)
class ClusterIndex:
    vectors: ShardedColumn
    clusters: ShardedColumn  # each document's cluster index
    centroids: np.ndarray

    @classmethod
    def build(cls, vectors: ShardedColumn, directory: str, label: str) -> Self:
        shard_offsets = np.append(np.arange(0, len(vectors), SHARD_DOCUMENTS), len(vectors))
        sample_rows = _sample_rows(len(vectors), CLUSTER_COUNT * TRAINING_VECTORS_PER_CLUSTER)
        sample_refs = [
            parallel.submit_task(read_vectors, vectors, rows)
            for rows in np.array_split(sample_rows, min(len(shard_offsets) - 1, len(sample_rows)))
        ]
        centroids = ray.get(parallel.submit_task(_train_centroids, CLUSTER_COUNT, *sample_refs))

        def write_clusters(row_range: tuple[int, int]) -> str:
            url = f"{directory}/clusters-{row_range[0]}.arrow"
            clusters = _find_nearest_clusters(read_vectors(vectors, np.arange(*row_range)), centroids, 1)
            filesystem.write_arrow(url, pa.table({"cluster": clusters[:, 0]}))
            return url

        urls = parallel.map_items(write_clusters, list(itertools.pairwise(shard_offsets)), f"{label}, indexing")
        return cls(vectors, ShardedColumn(urls, shard_offsets, "cluster"), centroids)

    def choose_probe_count(self, query_vectors: ShardedColumn, id_ranks: np.ndarray, depth: int, label: str) -> int:
        """Return how many clusters to search, so that a sample of the queries reaches `CALIBRATION_RECALL`."""
        rows = _sample_rows(len(query_vectors), CALIBRATION_QUERY_COUNT)
        hits_ref = search_exactly(query_vectors, rows, self.vectors, id_ranks, depth, f"{label}, calibrating")
        return ray.get(parallel.submit_task(self._count_needed_probes, query_vectors, rows, hits_ref))

    def search(
        self, query_vectors: ShardedColumn, probe_count: int, id_ranks: np.ndarray, depth: int, label: str
    ) -> ray.ObjectRef:
        """Return a reference to the `Hits` of all `query_vectors`."""
        return search_in_parallel(
            prepare_queries=lambda rows: self._read_queries(query_vectors, probe_count, rows),
            read_shard=self._read_shard,
            search_shards=_search_clusters,
            query_indices=np.arange(len(query_vectors)),
            shard_offsets=self.clusters.shard_offsets,
            id_ranks=id_ranks,
            depth=depth,
            label=label,
            finish_hits=remove_score_offset,
        )

    def _count_needed_probes(self, query_vectors: ShardedColumn, rows: np.ndarray, exact_hits: Hits) -> int:
        documents = exact_hits.documents
        nearest_clusters = _find_nearest_clusters(
            read_vectors(query_vectors, rows), self.centroids, len(self.centroids)
        )
        hit_clusters = self.clusters.take(documents.ravel()).to_numpy().reshape(documents.shape)
        cluster_ranks = np.take_along_axis(np.argsort(nearest_clusters, axis=1), hit_clusters, axis=1)
        return int(np.quantile(cluster_ranks, CALIBRATION_RECALL, method="higher")) + 1

    def _read_queries(self, query_vectors: ShardedColumn, probe_count: int, rows: np.ndarray) -> _GroupedVectors:
        vectors = read_vectors(query_vectors, rows)
        clusters = _find_nearest_clusters(vectors, self.centroids, probe_count)
        return vectors, _GroupedRows.from_clusters(clusters, len(self.centroids))

    def _read_shard(self, shard_index: int) -> _GroupedVectors:
        rows = np.arange(*self.clusters.shard_offsets[shard_index : shard_index + 2])
        clusters = self.clusters.read_shard(shard_index).to_numpy()
        return read_vectors(self.vectors, rows), _GroupedRows.from_clusters(clusters[:, None], len(self.centroids))


def _sample_rows(row_count: int, sample_size: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).choice(row_count, min(sample_size, row_count), replace=False))


def _train_centroids(cluster_count: int, *samples: np.ndarray) -> np.ndarray:
    import faiss

    vectors = np.concatenate(samples)
    kmeans = faiss.Kmeans(vectors.shape[1], cluster_count, niter=KMEANS_ITERATIONS, spherical=True)
    kmeans.train(vectors)
    return np.asarray(kmeans.centroids)


def _find_nearest_clusters(vectors: np.ndarray, centroids: np.ndarray, count: int) -> np.ndarray:
    """Return `count` cluster indices for each vector, nearest first."""
    import faiss

    _, clusters = faiss.knn(vectors, centroids, count, faiss.METRIC_INNER_PRODUCT)
    return clusters


def _search_clusters(
    queries: _GroupedVectors, shards: Iterable[_GroupedVectors], id_ranks: np.ndarray, depth: int
) -> np.ndarray:
    query_vectors, query_groups = queries
    heaps = np.zeros((len(query_vectors), depth), np.int64)
    shard_start = 0
    for vectors, groups in shards:
        for cluster in np.flatnonzero(np.diff(groups.offsets)):
            rows = groups.rows[groups.offsets[cluster] : groups.offsets[cluster + 1]]
            query_rows = query_groups.rows[query_groups.offsets[cluster] : query_groups.offsets[cluster + 1]]
            push_cosines(heaps, query_vectors, query_rows, vectors[rows], id_ranks[shard_start + rows])
        shard_start += len(vectors)
    return heaps
