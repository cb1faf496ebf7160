"""First-stage candidates for the queries of a collection, from retrievers or from the collection's own lists."""

import dataclasses
import math
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections.collection import Collection
from rerank_ray.inference.model_spec import BM25Spec, ModelSpec, ScorerSpec
from rerank_ray.retrieval import hit_tables
from rerank_ray.retrieval.bm25_retriever import BM25Retriever, PairScorer
from rerank_ray.retrieval.dense import DenseRetriever
from rerank_ray.retrieval.fusion import fuse_reciprocal_ranks
from rerank_ray.retrieval.retriever import Retriever
from rerank_ray.retrieval.top_k import Hits
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import pair_shards
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.text.analyzer import detect_language

LANGUAGE_SAMPLE_DOCUMENTS = 10_000
SHARDS_PER_SEARCH = 20  # a search reads the corpus once, and holds all of its hits in one task


class _SearchedShard(NamedTuple):
    queries: range
    query_indices: np.ndarray  # those that were searched
    first_row: int  # in the search's `Hits`


@dataclasses.dataclass(frozen=True)
class _ShardWriter:
    """Ranks one shard's hits on a worker, and writes them in the format of `select_top_k`."""

    id_ranks: np.ndarray
    depth: int
    excluded_documents: np.ndarray | None
    directory: str

    def write_hits(self, hits: pa.Table, queries: range) -> PairShard:
        return PairShard.write(f"{self.directory}/{queries.start}.arrow", hits, queries)

    def rank_hits(self, hits: pa.Table, depth: int | None) -> pa.Table:
        if self.excluded_documents is not None:
            hits = hit_tables.drop_excluded_documents(hits, self.excluded_documents)
        return hit_tables.select_top_k(hits, self.id_ranks, depth)


class Searcher:
    """Searches the documents of one collection.

    With `evaluating`, BM25 also returns documents that share no term with the query, as bm25s does, and a candidate
    document keeps all of its passages.
    """

    def __init__(
        self, collection: Collection, language: str | None, scratch_directory: str, label: str, evaluating: bool
    ) -> None:
        self._corpus = collection.documents
        self._scratch_directory = scratch_directory
        self._label = label
        self._evaluating = evaluating
        self.id_ranks = pc.rank(collection.document_ids, tiebreaker="first").to_numpy().astype(np.int64) - 1
        language = language or detect_collection_language(collection)
        self.bm25 = BM25Retriever(self._corpus, self.id_ranks, language, scratch_directory, label, pad_hits=evaluating)
        self._dense_retrievers: dict[ModelSpec, DenseRetriever] = {}

    def retrieve_candidates(
        self,
        query_collection: Collection,
        query_indices: np.ndarray,
        retrievers: Sequence[ScorerSpec],
        depth: int,
        ignore_identical_ids: bool,
        worker_request: WorkerRequest,
    ) -> tuple[list[PairShard], str]:
        """Return the hits for the sorted `query_indices`, and a description of the first stage.

        `query_collection` must have this searcher's documents. Each of `retrievers` is an embedding model or BM25;
        several are fused by reciprocal rank. If `retrievers` is empty, the hits are the collection's own candidates,
        or those of BM25 if it has none.
        """
        excluded_documents = None
        if ignore_identical_ids:
            same_id_documents = pc.index_in(query_collection.queries["id"], query_collection.document_ids)
            excluded_documents = same_id_documents.fill_null(-1).to_numpy()
        directory = f"{self._scratch_directory}/hits-{uuid.uuid4().hex}"
        writer = _ShardWriter(self.id_ranks, depth, excluded_documents, directory)
        if retrievers or query_collection.candidates is None:
            selected_retrievers = [self._get_retriever(spec) for spec in retrievers or [BM25Spec()]]
            shards = self._search(query_collection, query_indices, selected_retrievers, writer, worker_request)
            return shards, " + ".join(retriever.name for retriever in selected_retrievers)
        return self._rank_own_candidates(query_collection, query_indices, writer)

    def _search(
        self,
        collection: Collection,
        query_indices: np.ndarray,
        retrievers: Sequence[Retriever],
        writer: _ShardWriter,
        worker_request: WorkerRequest,
    ) -> list[PairShard]:
        search_depth = min(writer.depth + (writer.excluded_documents is not None), len(self.id_ranks))
        row_ranges = pair_shards.split_queries(len(query_indices), len(query_indices) * search_depth)
        search_count = math.ceil(len(row_ranges) / SHARDS_PER_SEARCH)
        writer_ref = ray.put(writer)
        shards = []
        for shard_indices in np.array_split(np.arange(len(row_ranges)), search_count):
            start, stop = row_ranges[shard_indices[0]].start, row_ranges[shard_indices[-1]].stop
            hits_refs = [
                retriever.search(collection.query_texts, query_indices[start:stop], search_depth, worker_request)
                for retriever in retrievers
            ]
            searched_shards = []
            for rows in (row_ranges[index] for index in shard_indices):
                indices = query_indices[rows.start : rows.stop]
                searched_shards.append(_SearchedShard(range(indices[0], indices[-1] + 1), indices, rows.start - start))
            shards += parallel.map_in_tasks(_write_searched_shard, searched_shards, writer_ref, *hits_refs)
        return shards

    def _rank_own_candidates(
        self, collection: Collection, query_indices: np.ndarray, writer: _ShardWriter
    ) -> tuple[list[PairShard], str]:
        assert collection.candidates is not None
        first_passages = collection.first_passage_indices if collection.has_document_level_run else None
        # Without scores, the order in the file often leaks the labels, so it cannot serve as a first stage.
        lacks_scores = first_passages is None and not collection.candidates.has_scores
        # Unless one passage stands for each document, the first document's passages would fill a training list.
        needs_bm25 = lacks_scores or (first_passages is not None and not self._evaluating)
        scorer = self.bm25.make_pair_scorer(collection.query_texts) if needs_bm25 else None
        shards = parallel.map_in_tasks(
            _write_own_shard,
            collection.candidates.shards,
            *map(ray.put, (writer, query_indices, first_passages)),
            scorer,
            label=f"{self._label}, ranking candidates",
        )
        return shards, "BM25 on the set's own candidates" if lacks_scores else collection.candidates_description

    def _get_retriever(self, spec: ScorerSpec) -> Retriever:
        """Return the retriever for `spec`. It is cached, so that later searches reuse its index."""
        if isinstance(spec, BM25Spec):
            return self.bm25
        if spec not in self._dense_retrievers:
            self._dense_retrievers[spec] = DenseRetriever(
                spec, self._corpus, self.id_ranks, self._scratch_directory, self._label
            )
        return self._dense_retrievers[spec]


def detect_collection_language(collection: Collection) -> str:
    """Return the language of the queries or, if there are none, of the first documents."""
    if len(collection.queries) > 0:
        return detect_language(collection.queries["text"])
    return detect_language(collection.documents.read_shard(0)[:LANGUAGE_SAMPLE_DOCUMENTS])


def _write_searched_shard(shard: _SearchedShard, writer: _ShardWriter, *retriever_hits: Hits) -> PairShard:
    rows = slice(shard.first_row, shard.first_row + len(shard.query_indices))
    tables = [
        hit_tables.build_hit_table(Hits(hits.documents[rows], hits.scores[rows]), shard.query_indices)
        for hits in retriever_hits
    ]
    if len(tables) == 1 and writer.excluded_documents is None:
        return writer.write_hits(tables[0], shard.queries)
    hits = fuse_reciprocal_ranks(tables) if len(tables) > 1 else tables[0]
    return writer.write_hits(writer.rank_hits(hits, writer.depth), shard.queries)


def _write_own_shard(
    shard: PairShard,
    writer: _ShardWriter,
    query_indices: np.ndarray,
    first_passages: np.ndarray | None,
    scorer: PairScorer | None,
) -> PairShard:
    """`first_passages` is given if the candidates are entire documents."""
    hits = shard.read()
    hits = hits.filter(np.isin(hits["query"].to_numpy(), query_indices))
    if first_passages is not None:
        hits = hit_tables.select_top_k(hits, writer.id_ranks, writer.depth)
        hits = hit_tables.expand_to_passages(hits, first_passages)
        if scorer:
            hits = hit_tables.select_best_passages(hits, scorer.score_pairs(hits))
    elif scorer:
        hits = hits.select(["query", "document"]).append_column("score", pa.array(scorer.score_pairs(hits)))
        hits = writer.rank_hits(hits, depth=None)
    else:
        hits = writer.rank_hits(hits, writer.depth)
    return writer.write_hits(hits, shard.queries)
