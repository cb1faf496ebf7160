"""Build and search a BM25 index on Ray, with one index shard per corpus shard."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from rerank_ray.retrieval.bm25 import CorpusStatistics, IndexShard, WeightedQueries, fill_heaps, score_shard_pairs
from rerank_ray.retrieval.sharded_search import search_in_parallel
from rerank_ray.retrieval.top_k import Hits
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.analyzer import analyze_texts


class _StoredIndex(NamedTuple):
    shard_urls: list[str]
    statistics_ref: ray.ObjectRef  # of `CorpusStatistics`


class PairScorer(NamedTuple):
    """Scores given pairs in the calling task, with the statistics of the whole corpus."""

    stored_index: _StoredIndex
    shard_offsets: np.ndarray
    query_texts: ShardedColumn
    language: str

    def score_pairs(self, pairs: pa.Table) -> np.ndarray:
        """Return the score of each `query` and `document` in `pairs`, whether or not a search would find it."""
        scores = np.empty(len(pairs), np.float32)
        if len(pairs) == 0:
            return scores
        distinct_queries, query_indices = np.unique(pairs["query"].to_numpy(), return_inverse=True)
        query_terms = analyze_texts(self.query_texts.take(distinct_queries), self.language)
        statistics = ray.get(self.stored_index.statistics_ref)
        documents = pairs["document"].to_numpy()
        order = np.argsort(documents, kind="stable")
        rows_by_shard = np.split(order, np.searchsorted(documents[order], self.shard_offsets[1:-1]))
        for url, rows, shard_start in zip(
            self.stored_index.shard_urls, rows_by_shard, self.shard_offsets, strict=False
        ):
            if len(rows):
                scores[rows] = score_shard_pairs(
                    query_terms, _read_shard(url), statistics, query_indices[rows], documents[rows] - shard_start
                )
        return scores


class BM25Retriever:
    """A `Retriever` with one index shard per corpus shard.

    With `pad_hits`, documents that share no term with the query fill its hits up to `depth`, as in bm25s.
    """

    name = "BM25"

    def __init__(
        self,
        corpus: ShardedColumn,
        id_ranks: np.ndarray,
        language: str,
        scratch_directory: str,
        label: str,
        pad_hits: bool,
    ) -> None:
        self._corpus = corpus
        self._id_ranks = id_ranks
        self._language = language
        self._scratch_directory = scratch_directory
        self._label = label
        self._pad_hits = pad_hits
        self._index: _StoredIndex | None = None

    def search(
        self, query_texts: ShardedColumn, query_indices: np.ndarray, depth: int, worker_request: WorkerRequest
    ) -> ray.ObjectRef:
        shard_urls, statistics_ref = self._get_or_build_index()
        # The tasks capture locals, because `self` would be pickled with all of `id_ranks`.
        language = self._language

        def prepare_queries(batch_indices: np.ndarray) -> WeightedQueries:
            return WeightedQueries.from_texts(query_texts.take(batch_indices), language, ray.get(statistics_ref))

        return search_in_parallel(
            prepare_queries=prepare_queries,
            read_shard=lambda shard_index: _read_shard(shard_urls[shard_index]),
            search_shards=fill_heaps,
            query_indices=query_indices,
            shard_offsets=self._corpus.shard_offsets,
            id_ranks=self._id_ranks,
            depth=depth,
            label=self._label,
            finish_hits=_pad_with_unmatched_documents if self._pad_hits else None,
        )

    def make_pair_scorer(self, query_texts: ShardedColumn) -> PairScorer:
        return PairScorer(self._get_or_build_index(), self._corpus.shard_offsets, query_texts, self._language)

    def _get_or_build_index(self) -> _StoredIndex:
        if self._index is None:
            self._index = _write_index(self._corpus, self._language, self._scratch_directory, self._label)
        return self._index


def _write_index(corpus: ShardedColumn, language: str, scratch_directory: str, label: str) -> _StoredIndex:
    def write_shard(shard_index: int) -> str:
        url = f"{scratch_directory}/bm25-{shard_index}.arrow"
        filesystem.write_arrow(url, IndexShard.from_texts(corpus.read_shard(shard_index), language).to_table())
        return url

    shard_urls = parallel.map_items(write_shard, range(len(corpus.shard_urls)), f"{label}, indexing")
    return _StoredIndex(
        shard_urls, parallel.wait_until_ready(parallel.submit_task(_compute_corpus_statistics, shard_urls))
    )


def _read_shard(url: str) -> IndexShard:
    return IndexShard.from_table(filesystem.read_arrow(url))


def _compute_corpus_statistics(shard_urls: list[str]) -> CorpusStatistics:
    return CorpusStatistics.from_shards(map(_read_shard, shard_urls))


def _pad_with_unmatched_documents(hits: Hits, id_ranks: np.ndarray) -> Hits:
    """Fill the missing hits in place. The added documents tie at score 0, so they are in descending order of id."""
    highest_id_documents = np.argsort(-id_ranks)[: hits.documents.shape[1]]
    for row in np.flatnonzero(hits.documents[:, -1] < 0):
        documents = hits.documents[row]
        is_missing = documents < 0
        unmatched_documents = highest_id_documents[~np.isin(highest_id_documents, documents)]
        documents[is_missing] = unmatched_documents[: is_missing.sum()]
    return hits
