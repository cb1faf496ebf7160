"""Operations on one shard's hits: a table of `query`, `document`, `score` and, once it is ranked, `rank`."""

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import combine_indices, expand_spans
from rerank_ray.retrieval.top_k import Hits


def select_top_k(hits: pa.Table, id_ranks: np.ndarray, depth: int | None = None) -> pa.Table:
    """Return each query's top `depth` hits (default: all), sorted by query and rank.

    The columns are `query`, `document`, `score` (float32) and `rank` (from 1). Ties are ordered by descending document
    id, as in trec_eval.
    """
    queries = hits["query"].to_numpy()
    documents = hits["document"].to_numpy()
    scores = hits["score"].to_numpy().astype(np.float32)
    order = np.lexsort((-id_ranks[documents], -scores, queries))
    ranks = np.arange(len(order)) - np.searchsorted(queries[order], queries[order]) + 1
    table = pa.table({"query": queries[order], "document": documents[order], "score": scores[order], "rank": ranks})
    return table.filter(ranks <= depth) if depth else table


def build_hit_table(hits: Hits, query_indices: np.ndarray) -> pa.Table:
    """Convert `hits`, which has a row for each of `query_indices`, to the format of `select_top_k`."""
    rows, columns = np.nonzero(hits.documents >= 0)
    return pa.table(
        {
            "query": query_indices[rows],
            "document": hits.documents[rows, columns],
            "score": hits.scores[rows, columns],
            "rank": columns + 1,
        }
    )


def drop_excluded_documents(hits: pa.Table, excluded_documents: np.ndarray) -> pa.Table:
    """`excluded_documents` has a document index for each query, or -1."""
    return hits.filter(excluded_documents[hits["query"].to_numpy()] != hits["document"].to_numpy())


def expand_to_passages(hits: pa.Table, first_passages: np.ndarray) -> pa.Table:
    """Replace each document in `hits` with all of its passages, which inherit its score and rank."""
    first_passage_indices = hits["document"].to_numpy()
    passage_counts = np.bincount(first_passages)[first_passage_indices]
    hits = hits.take(np.repeat(np.arange(len(hits)), passage_counts))
    return hits.set_column(1, "document", pa.array(expand_spans(first_passage_indices, passage_counts)))


def select_best_passages(hits: pa.Table, passage_scores: np.ndarray) -> pa.Table:
    """Keep one passage of each document that `expand_to_passages` replaced."""
    queries = hits["query"].to_numpy()
    ranks = hits["rank"].to_numpy()
    order = np.lexsort((-passage_scores, ranks, queries))
    document_keys = combine_indices(queries, ranks)  # the passages of a document share its rank
    _, first_indices = np.unique(document_keys[order], return_index=True)
    return hits.take(order[first_indices])
