"""Retrieve candidate negatives for a QA source from its `corpus`, by BM25 or from a run file."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections.layout import CollectionReadTask, Layout
from rerank_ray.collections.loader import load_collection
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.partitions import Partition, read_key_column, read_masked_rows
from rerank_ray.curate.settings import SPLITS, Rules
from rerank_ray.errors import UserError
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.tables import TableSource
from rerank_ray.retrieval.searcher import Searcher
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.pair_shards import PairShard
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.normalization import normalize_texts

DEFAULT_WORKER_REQUEST = WorkerRequest("workers", None)
EXTRA_SEARCH_DEPTH = 10  # replaces the candidates that turn out to answer the query


@dataclasses.dataclass(frozen=True)
class CorpusCandidates:
    """The ranked candidates of one source."""

    documents: ShardedColumn
    hit_urls: list[str]  # tables of `query` (a hash) and `document` (an index), in rank order within a query

    def get_passages(self, queries: pa.ChunkedArray, rules: Rules) -> pa.Table:
        """Return the candidates of `queries`, as `query_hash` and normalized `passage`."""
        hits = pa.concat_tables(map(filesystem.read_arrow, self.hit_urls))
        hits = hits.filter(np.isin(hits["query"].to_numpy(), hash_texts(queries)))
        texts = self.documents.take(hits["document"].to_numpy()) if len(hits) else pa.array([], pa.large_string())
        passages, _ = normalize_texts(texts, "latin", rules.strip_markup, rules.strip_ambiguous_markup)
        return pa.table({"query_hash": hits["query"], "passage": passages})


def retrieve_corpus_candidates(
    source_index: int,
    layout: Layout,
    partitions: list[Partition],
    row_status_ref: ray.ObjectRef,
    context: CurationContext,
) -> CorpusCandidates | None:
    """Search the corpus in `layout` for the source's kept queries. Return None if there are no such queries."""
    source_name = context.source_names[source_index]
    scratch_directory = f"{context.directories.scratch_directory}/corpus-{source_index}"
    queries_url = f"{scratch_directory}/questions.parquet"
    query_count = ray.get(
        parallel.submit_task(_write_queries, source_index, partitions, row_status_ref, context, queries_url)
    )
    if not query_count:
        return None
    fragments = TableSource(queries_url, "parquet", ("id", "text")).get_fragments()
    query_read_tasks = [CollectionReadTask("queries", fragment, {"id": "id", "text": "text"}) for fragment in fragments]
    layout = dataclasses.replace(layout, read_tasks=[*layout.read_tasks, *query_read_tasks])
    collection = load_collection(layout, scratch_directory, f"{source_name}, reading its corpus", judged_only=False)

    depth = context.sources[source_index].negative_ranks[1] + EXTRA_SEARCH_DEPTH
    query_indices = np.arange(len(collection.queries))
    searcher = Searcher(collection, None, scratch_directory, source_name, evaluating=False)
    shards, _ = searcher.retrieve_candidates(collection, query_indices, [], depth, False, DEFAULT_WORKER_REQUEST)
    query_hashes_ref = ray.put(hash_texts(collection.queries["text"]))
    return CorpusCandidates(collection.documents, parallel.map_in_tasks(_write_hashed_hits, shards, query_hashes_ref))


def _write_hashed_hits(shard: PairShard, query_hashes: np.ndarray) -> str:
    hits = shard.read()
    url = f"{shard.url}.hashed"
    filesystem.write_arrow(url, pa.table({"query": query_hashes[hits["query"]], "document": hits["document"]}))
    return url


def _write_queries(
    source_index: int, partitions: list[Partition], row_status: np.ndarray, context: CurationContext, url: str
) -> int:
    """Write the source's distinct kept queries, and return their count. Only a run file needs the original ids."""
    row_mask = (read_key_column(partitions, "source") == source_index) & (row_status < len(SPLITS))
    if not row_mask.any():
        return 0
    rows = pa.concat_tables(table.select(["id", "query"]) for table in read_masked_rows(partitions, row_mask))
    if context.sources[source_index].run:
        queries_without_id = rows.filter(pc.equal(rows["id"].fill_null(""), ""))["query"]
        if len(queries_without_id) > 0:
            raise UserError(
                f"source {context.source_names[source_index]}: the query {queries_without_id[0].as_py()[:100]!r} "
                "has no id, which is required to look it up in the run file"
            )
        queries = rows.group_by(["id", "query"]).aggregate([]).sort_by("id").rename_columns(["id", "text"])
    else:
        texts = pc.unique(rows["query"]).sort()
        queries = pa.table({"id": np.arange(len(texts)), "text": texts})
    write_parquet(url, queries)
    return len(queries)
