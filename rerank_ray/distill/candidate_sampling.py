"""Sample the candidates that the teacher scores."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.arrays import combine_indices, rank_within_groups
from rerank_ray.collections.collection import look_up_pair_values
from rerank_ray.text.minhash import combine_hashes


def sample_candidates(
    hits: pa.Table, qrels: pa.Table, query_hashes: np.ndarray, document_hashes: np.ndarray, list_size: int, seed: int
) -> pa.Table:
    """Return a table of `query`, `document`, `label` and `first_stage_score`, sorted by query.

    The label is NaN for an unjudged pair, and the score for a text that is not among the query's `hits`.

    Retrieved positives fill up to half of a list. A query that has none gets one of its other positives: more would
    teach the model that whatever the first stage misses is relevant.

    The rest alternates between the best remaining hit and one sampled from all ranks, in an order that does not depend
    on `list_size`: a longer list contains every shorter one that was long enough for all of its positives.
    """
    hit_queries, hit_documents, hit_ranks = (hits[name].to_numpy() for name in ("query", "document", "rank"))
    shuffle_keys = combine_hashes(query_hashes[hit_queries], document_hashes[hit_documents], np.uint64(seed))
    # The lowest priority value is selected first. Even values follow the ranking and odd values the shuffle.
    hit_priorities = np.minimum(2 * (hit_ranks - 1), 2 * rank_within_groups(hit_queries, shuffle_keys) + 1)

    qrels = qrels.filter(qrels["document"].to_numpy() >= 0)
    is_retrieved = np.isin(_hash_pairs(qrels, document_hashes), _hash_pairs(hits, document_hashes))
    positive_queries, positive_documents = _select_positives(qrels, is_retrieved, document_hashes, list_size // 2, seed)
    queries = np.append(positive_queries, hit_queries)
    documents = np.append(positive_documents, hit_documents)
    priorities = np.append(np.full(len(positive_queries), -1), hit_priorities)

    # A text that has several ids is listed once.
    duplicate_groups = _hash_pairs(pa.table({"query": queries, "document": documents}), document_hashes)
    is_first = rank_within_groups(duplicate_groups, priorities) == 0
    queries, documents, priorities = queries[is_first], documents[is_first], priorities[is_first]

    is_selected = rank_within_groups(queries, priorities) < list_size
    return _build_pairs(queries[is_selected], documents[is_selected], hits, qrels, document_hashes)


def select_validation_candidates(hits: pa.Table, qrels: pa.Table, document_hashes: np.ndarray, depth: int) -> pa.Table:
    """Return each query's top `depth` hits, which are what the model will rerank, as `sample_candidates` does.

    A query is omitted if it has known positives but none among these hits, since no ranking of them is better.
    """
    hits = hits.filter(hits["rank"].to_numpy() <= depth)
    corpus_qrels = qrels.filter(qrels["document"].to_numpy() >= 0)
    is_positive_hit = look_up_pair_values(corpus_qrels, "score", hits) > 0
    # A text that has several ids is listed once, under a positive id if there is one.
    is_first = rank_within_groups(_hash_pairs(hits, document_hashes), hits["rank"].to_numpy(), ~is_positive_hit) == 0
    queries, documents = hits["query"].to_numpy(), hits["document"].to_numpy()
    missed_queries = np.setdiff1d(qrels["query"].to_numpy()[qrels["score"].to_numpy() > 0], queries[is_positive_hit])
    is_selected = is_first & ~np.isin(queries, missed_queries)
    return _build_pairs(queries[is_selected], documents[is_selected], hits, corpus_qrels, document_hashes)


def _build_pairs(
    queries: np.ndarray, documents: np.ndarray, hits: pa.Table, qrels: pa.Table, document_hashes: np.ndarray
) -> pa.Table:
    pair_keys = np.sort(combine_indices(queries, documents))
    pairs = pa.table({"query": pair_keys >> 32, "document": pair_keys & 0xFFFFFFFF})
    pairs = pairs.append_column("label", pa.array(look_up_pair_values(qrels, "score", pairs)))
    # Matched by text, because a positive may have been retrieved under another id.
    hit_rows = pc.index_in(_hash_pairs(pairs, document_hashes), pa.array(_hash_pairs(hits, document_hashes)))
    return pairs.append_column("first_stage_score", pa.array(hits["score"].take(hit_rows).to_numpy(), pa.float32()))


def _hash_pairs(pairs: pa.Table, document_hashes: np.ndarray) -> np.ndarray:
    """Return a hash of each pair's query index and document text."""
    return combine_hashes(pairs["query"].to_numpy().astype(np.uint64), document_hashes[pairs["document"].to_numpy()])


def _select_positives(
    qrels: pa.Table, is_retrieved: np.ndarray, document_hashes: np.ndarray, max_per_query: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the query and document indices of the highest-graded positives. A seeded hash breaks ties."""
    queries, documents, grades = (qrels[name].to_numpy() for name in ("query", "document", "score"))
    positive_rows = np.flatnonzero(grades > 0)
    shuffle_keys = combine_hashes(document_hashes[documents[positive_rows]], np.uint64(seed))
    ranks = rank_within_groups(
        queries[positive_rows], shuffle_keys, -grades[positive_rows], ~is_retrieved[positive_rows]
    )
    selected_rows = positive_rows[ranks < np.where(is_retrieved[positive_rows], max_per_query, 1)]
    return queries[selected_rows], documents[selected_rows]
