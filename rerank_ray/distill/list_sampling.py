"""Retrieve the candidates of a collection's queries, and sample a list for each, one shard in a task."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from rerank_ray.arrays import replace_column
from rerank_ray.distill.candidate_sampling import sample_candidates, select_validation_candidates
from rerank_ray.distill.collection_loading import LoadedCollection
from rerank_ray.distill.settings import DistillSettings
from rerank_ray.distill.split_assignment import QuerySplits
from rerank_ray.inference.model_spec import ScorerSpec
from rerank_ray.retrieval.hit_tables import drop_excluded_documents, select_top_k
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage.pair_shards import PairShard, select_query_range
from rerank_ray.text.hashing import hash_texts


class SampledCandidates(NamedTuple):
    loaded: LoadedCollection
    shards: list[PairShard]  # query, document, label, first_stage_score; sorted by query, and not empty
    query_hashes: np.ndarray
    has_list: np.ndarray  # a mask of the queries


@dataclasses.dataclass(frozen=True)
class _Sampler:
    qrels: pa.Table
    query_hashes: np.ndarray
    document_hashes: np.ndarray
    id_ranks: np.ndarray
    splits: QuerySplits
    excluded_documents: np.ndarray | None  # these two are as in `LoadedCollection`
    is_held_out: np.ndarray | None
    has_first_stage_scores: bool
    settings: DistillSettings
    seed: int

    def sample_pairs(self, shard: PairShard) -> pa.Table:
        hits = self._select_allowed_hits(shard.read())
        qrels = select_query_range(self.qrels, shard.queries)
        is_training = ~self.splits.is_validation & ~self.splits.is_dropped
        training_pairs = sample_candidates(
            _select_queries(hits, is_training),
            _select_queries(qrels, is_training),
            self.query_hashes,
            self.document_hashes,
            self.settings.list_size,
            self.seed,
        )
        validation_hits = _select_queries(hits, self.splits.is_validation)
        validation_pairs = select_validation_candidates(
            validation_hits, qrels, self.document_hashes, self.settings.validation_depth
        )
        pairs = pa.concat_tables([training_pairs, validation_pairs]).sort_by("query")
        if not self.has_first_stage_scores:
            pairs = replace_column(pairs, "first_stage_score", pa.array(np.full(len(pairs), np.nan, np.float32)))
        return _select_queries(pairs, np.bincount(pairs["query"].to_numpy()) > 1)

    def _select_allowed_hits(self, hits: pa.Table) -> pa.Table:
        if self.excluded_documents is not None:
            return select_top_k(drop_excluded_documents(hits, self.excluded_documents), self.id_ranks)
        if self.is_held_out is not None:
            return select_top_k(hits.filter(~self.is_held_out[hits["document"].to_numpy()]), self.id_ranks)
        return hits


def sample_lists(
    loaded: LoadedCollection,
    splits: QuerySplits,
    retrievers: Sequence[ScorerSpec],
    settings: DistillSettings,
    seed: int,
    worker_request: WorkerRequest,
) -> SampledCandidates:
    """Sample a list for each query that has a split and at least two candidates."""
    collection = loaded.collection
    query_hashes = hash_texts(collection.queries["text"])
    has_list = np.zeros(len(query_hashes), bool)
    query_indices = np.flatnonzero(~splits.is_dropped)
    if not len(query_indices):
        return SampledCandidates(loaded, [], query_hashes, has_list)
    hit_shards, _ = loaded.searcher.retrieve_candidates(
        collection, query_indices, retrievers, settings.depth, loaded.settings.ignore_identical_ids, worker_request
    )
    sampler = _Sampler(
        # A judgment of a whole document does not identify which of its passages is relevant.
        qrels=collection.qrels[:0] if collection.has_document_level_qrels else collection.qrels,
        query_hashes=query_hashes,
        document_hashes=collection.document_hashes,
        id_ranks=loaded.searcher.id_ranks,
        splits=splits,
        excluded_documents=loaded.excluded_documents,
        is_held_out=loaded.is_held_out,
        # BM25 only orders candidates without scores for sampling; it did not retrieve them.
        has_first_stage_scores=bool(retrievers) or collection.candidates is None or collection.candidates.has_scores,
        settings=settings,
        seed=seed,
    )
    shards = []
    for shard, listed_queries in parallel.map_in_tasks(_write_sample, hit_shards, ray.put(sampler), label="sampling"):
        has_list[listed_queries] = True
        if shard.row_count:
            shards.append(shard)
    return SampledCandidates(loaded, shards, query_hashes, has_list)


def _write_sample(hit_shard: PairShard, sampler: _Sampler) -> tuple[PairShard, np.ndarray]:
    pairs = sampler.sample_pairs(hit_shard)
    return PairShard.write(f"{hit_shard.url}.sample", pairs, hit_shard.queries), np.unique(pairs["query"].to_numpy())


def _select_queries(pairs: pa.Table, query_mask: np.ndarray) -> pa.Table:
    return pairs.filter(query_mask[pairs["query"].to_numpy()])
