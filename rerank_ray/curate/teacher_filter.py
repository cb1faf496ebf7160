"""Find the mined negatives that a teacher model scores too close to a positive."""

import numpy as np
import pyarrow as pa

from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.corpus_candidates import DEFAULT_WORKER_REQUEST
from rerank_ray.curate.partitions import Partition
from rerank_ray.curate.settings import SPLITS
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.pairs import IndexedPairs, ShardedPairs
from rerank_ray.inference.score_cache import TeacherCost, score_with_cache
from rerank_ray.runtime import parallel
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.hashing import hash_texts


def find_false_negatives(
    source_index: int,
    teacher: ModelSpec | EndpointSpec,
    partitions: list[Partition],
    row_status: np.ndarray,
    context: CurationContext,
    score_cache_directory: str,
) -> tuple[np.ndarray, TeacherCost]:
    """Return the global indices of the source's false negatives, and the teacher's cost.

    A false negative scores above its query's lowest-scoring positive minus `margin`. The margin is a difference of
    logits, because a ratio would have the wrong direction for negative logits.
    """

    def read_pair_keys(partition: Partition) -> pa.Table:
        keys = partition.read_keys(["source", "query", "positive"])
        is_kept = partition.slice_rows(row_status) < len(SPLITS)
        local_indices = np.flatnonzero((keys["source"].to_numpy() == source_index) & is_kept)
        rows = partition.read_text().take(local_indices)
        return pa.table(
            {
                # The score cache hashes the exact text, whereas the `query` key ignores case.
                "query_hash": hash_texts(rows["query"]),
                "passage_hash": hash_texts(rows["passage"]),
                "query": keys["query"].take(local_indices),
                "positive": keys["positive"].take(local_indices),
                "row_index": local_indices + partition.row_offset,
            }
        )

    progress_label = f"{context.source_names[source_index]}, teacher"
    pair_keys = pa.concat_tables(parallel.map_items(read_pair_keys, partitions, f"{progress_label}'s pairs"))
    row_indices = pair_keys["row_index"].to_numpy()
    query_hashes = np.zeros(len(row_status), np.uint64)
    query_hashes[row_indices] = pair_keys["query_hash"].to_numpy()
    passage_hashes = np.zeros(len(row_status), np.uint64)
    passage_hashes[row_indices] = pair_keys["passage_hash"].to_numpy()

    text_urls = [partition.text_url for partition in partitions]
    offsets = np.array([*(partition.row_offset for partition in partitions), len(row_status)])
    pairs = IndexedPairs(
        ShardedColumn(text_urls, offsets, "query"),
        ShardedColumn(text_urls, offsets, "passage"),
        row_indices,
        row_indices,
    )
    sharded_pairs = ShardedPairs.write(pairs, f"{context.directories.scratch_directory}/teacher-{source_index}")
    requests = {"pairs": (sharded_pairs, query_hashes, passage_hashes)}
    scores_by_request, cost = score_with_cache(
        teacher,
        requests,
        score_cache_directory,
        context.directories.scratch_directory,
        progress_label,
        DEFAULT_WORKER_REQUEST,
    )
    scores = scores_by_request["pairs"].read_all().to_numpy()

    is_positive = pair_keys["positive"].to_numpy() > 0
    _, query_ids = np.unique(pair_keys["query"].to_numpy(), return_inverse=True)
    min_positive_scores = np.full(len(row_indices), np.inf)
    np.fmin.at(min_positive_scores, query_ids[is_positive], scores[is_positive])  # an unusable answer is NaN
    score_thresholds = min_positive_scores[query_ids] - context.sources[source_index].margin
    return row_indices[~is_positive & (scores > score_thresholds)], cost
