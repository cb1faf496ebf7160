"""Loading of a collection: parallel reading, deduplication, query selection, and mapping of ids to row indices."""

import hashlib
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.arrays import compute_offsets
from rerank_ray.collections.collection import Collection
from rerank_ray.collections.grades import check_irrelevant_grade
from rerank_ray.collections.id_resolver import IdResolver, deduplicate_pairs, get_file_id_variants, unescape_ids
from rerank_ray.collections.layout import SINGLE_TABLE_KINDS, CollectionReadTask, Layout, TrecFile
from rerank_ray.collections.normalization import (
    CollectionTables,
    merge_collection_tables,
    read_collection_tables,
    read_trec_qrels,
)
from rerank_ray.errors import UserError
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.normalization import normalize_texts
from rerank_ray.text.unicode import as_texts

if TYPE_CHECKING:  # it imports Ray
    from rerank_ray.collections.candidate_loading import CandidatePart


class _ReadResult(NamedTuple):
    tables_by_url: dict[str, CollectionTables]  # by the URL of each batch's document texts
    parts: list[CandidatePart]


def load_collection(
    layout: Layout, scratch_directory: str, progress_label: str, judged_only: bool | None
) -> Collection:
    """Read the collection with Ray, and write its texts to `scratch_directory`.

    `judged_only=True` excludes queries without qrels. `None` does so only if at least one query has qrels.
    """
    from rerank_ray.collections.candidate_loading import list_candidate_ids, write_candidate_shards

    if judged_only:
        layout.check_judged_queries()
    tables, shard_sizes, candidate_parts = _read_files(layout, scratch_directory, progress_label)
    check_irrelevant_grade(tables, layout)
    kept_indices = _find_first_row_per_id(tables["documents"], layout, "documents")
    if len(kept_indices) == 0:
        raise UserError(f"{layout.location} has no documents")
    queries, excluded_counts = _select_queries(tables, layout, judged_only)
    if max_documents := layout.settings.max_documents:
        distinct_ids = as_texts(tables["documents"]["id"].take(kept_indices))
        candidate_ids = list_candidate_ids(candidate_parts, as_texts(queries["id"]))
        is_kept = _find_referenced_documents(distinct_ids, queries, tables["qrels"], candidate_ids, layout)
        is_kept[:max_documents] = True
        kept_indices = kept_indices[is_kept]

    document_texts = _filter_shards(shard_sizes, kept_indices, progress_label)
    documents = tables["documents"].take(kept_indices)
    document_ids = as_texts(documents["id"])
    resolver = IdResolver(as_texts(queries["id"]), document_ids, layout.has_chunked_documents)
    has_run = bool(layout.settings.run)
    candidates = None
    if has_run or candidate_parts:
        location = str(layout.settings.get_file_path("run") or layout.location)
        candidates = write_candidate_shards(candidate_parts, resolver, has_run, location, scratch_directory)
    qrels = deduplicate_pairs(resolver.resolve_pairs(tables["qrels"]))
    return Collection(
        documents=document_texts,
        document_ids=document_ids,
        document_hashes=documents["text"].to_numpy(),
        queries=queries,
        query_texts=ShardedColumn.write_texts(queries["text"], f"{scratch_directory}/queries"),
        qrels=qrels,
        candidates=candidates,
        pairs=resolver.resolve_pairs(tables["pairs"]) if len(tables["pairs"]) > 0 else None,
        strategies=resolver.resolve_pairs(tables["strategies"]),
        excluded_counts=excluded_counts,
        notes=layout.notes + tables["notes"]["text"].to_pylist() + _describe_missing_documents(qrels),
        first_passage_indices=resolver.get_first_passage_indices(),
        has_document_level_qrels=resolver.is_document_level(tables["qrels"]),
        has_document_level_run=has_run and any(part.is_document_level for part in candidate_parts),
        candidates_description="the run file" if has_run else "the logged order",
    )


def read_evaluation_queries(layouts: list[Layout]) -> pa.Array:
    """Return the normalized, distinct and sorted texts of the judged queries of all `layouts`."""
    texts = pa.chunked_array([_read_judged_queries(layout) for layout in layouts], TEXT)
    normalized_texts, _ = normalize_texts(texts)
    return pc.unique(normalized_texts).sort()


def count_queries_and_documents(layout: Layout, max_queries_for_documents: int) -> tuple[int, int]:
    """Return, without Ray, the number of queries that distillation would use and the number of documents.

    Documents are counted only for up to `max_queries_for_documents` queries; otherwise their count is 0.
    """
    queries, _ = _select_queries(_read_without_corpus(layout), layout, judged_only=None)
    if len(queries) > max_queries_for_documents:
        return len(queries), 0
    corpus_tasks = [task for task in layout.read_tasks if task.table_kind in ("corpus", *SINGLE_TABLE_KINDS)]
    document_count = sum(
        len(tables.get("corpus", ())) for task in corpus_tasks for tables in read_collection_tables(task)
    )
    return len(queries), min(document_count, layout.settings.max_documents or document_count)


def _read_judged_queries(layout: Layout) -> pa.Array:
    tables = _read_without_corpus(layout)
    queries = tables["queries"]
    is_judged = pc.is_in(queries["id"], as_texts(tables["qrels"]["query"]))
    return as_texts(queries.filter(is_judged)["text"])


def _read_without_corpus(layout: Layout) -> CollectionTables:
    """Read the queries and qrels in this process, skipping separate corpus and candidate files."""
    batches = []
    for task in layout.read_tasks:
        if task.table_kind in ("corpus", "top_ranked", "run"):
            continue
        for tables in read_collection_tables(task):
            tables.pop("corpus", None)
            batches.append(tables)
    return merge_collection_tables(batches + _read_all_trec_qrels(layout))


def _read_files(
    layout: Layout, scratch_directory: str, progress_label: str
) -> tuple[CollectionTables, dict[str, int], list[CandidatePart]]:
    """Write the document texts and the candidates to `scratch_directory`.

    Returns the other tables, the row count of each shard of texts by URL, and the candidates: those of the run file
    if there is one.
    """
    from rerank_ray.collections.candidate_loading import write_part, write_run_parts
    from rerank_ray.runtime import parallel

    candidates_name = "run" if layout.settings.run else "candidates"
    is_chunked = layout.has_chunked_documents

    def read_task(indexed_task: tuple[int, CollectionReadTask | TrecFile]) -> _ReadResult:
        task_index, task = indexed_task
        result = _ReadResult({}, [])
        parts_prefix = f"{scratch_directory}/{candidates_name}-{task_index}"
        if isinstance(task, TrecFile):
            return _ReadResult({}, write_run_parts(task.url, task.options.encoding, parts_prefix, is_chunked))
        for batch_index, tables in enumerate(read_collection_tables(task)):
            shard_url = f"{scratch_directory}/corpus-{task_index}-{batch_index}.arrow"
            if "corpus" in tables:
                corpus = tables.pop("corpus")
                filesystem.write_arrow(shard_url, corpus)
                tables["documents"] = corpus.set_column(1, "text", pa.array(hash_texts(corpus["text"])))
            if len(candidates := tables.pop(candidates_name, ())):
                result.parts.append(write_part(candidates, f"{parts_prefix}-{batch_index}.arrow", is_chunked))
            tables.pop("candidates", None)  # a run file replaces them
            result.tables_by_url[shard_url] = tables
        return result

    run_files = [file for file in layout.trec_files if file.file_type == "run"]
    tasks: list[CollectionReadTask | TrecFile] = [*layout.read_tasks, *run_files]
    results = parallel.map_items(read_task, list(enumerate(tasks)), progress_label)
    tables_by_url = {url: tables for result in results for url, tables in result.tables_by_url.items()}
    shard_sizes = {url: len(tables["documents"]) for url, tables in tables_by_url.items() if "documents" in tables}
    tables = merge_collection_tables([*tables_by_url.values(), *_read_all_trec_qrels(layout)])
    return tables, shard_sizes, [part for result in results for part in result.parts]


def _read_all_trec_qrels(layout: Layout) -> list[CollectionTables]:
    return [read_trec_qrels(file) for file in layout.trec_files if file.file_type == "qrels"]


def _filter_shards(shard_sizes: dict[str, int], kept_indices: np.ndarray, progress_label: str) -> ShardedColumn:
    """Return the rows at the sorted `kept_indices` as a column. Only shards that lose rows are rewritten."""
    from rerank_ray.runtime import parallel

    input_offsets = compute_offsets(list(shard_sizes.values()))
    output_offsets = np.searchsorted(kept_indices, input_offsets)
    rewrites = []
    shard_urls = []
    shard_offsets = []
    for shard_index, (url, row_count) in enumerate(shard_sizes.items()):
        start, stop = output_offsets[shard_index : shard_index + 2]
        output_url = url
        if stop - start < row_count:
            output_url = f"{url}.distinct"
            rewrites.append((url, kept_indices[start:stop] - input_offsets[shard_index], output_url))
        if stop > start:
            shard_urls.append(output_url)
            shard_offsets.append(start)
    parallel.map_items(_rewrite_shard, rewrites, f"{progress_label}, repeated documents")
    return ShardedColumn(shard_urls, np.array([*shard_offsets, output_offsets[-1]]))


def _rewrite_shard(rewrite: tuple[str, np.ndarray, str]) -> None:
    input_url, row_indices, output_url = rewrite
    filesystem.write_arrow(output_url, filesystem.read_arrow(input_url).take(row_indices))


def _find_first_row_per_id(table: pa.Table, layout: Layout, record_type: str) -> np.ndarray:
    """Return the sorted index of each id's first row. Raise UserError if rows with one id differ in `text`."""
    ids = as_texts(table["id"])
    row_indices = np.arange(len(ids))
    first_indices = pc.index_in(ids, ids).to_numpy()
    duplicate_indices = np.flatnonzero(first_indices != row_indices)

    texts = table["text"]
    text_differs = pc.not_equal(texts.take(duplicate_indices), texts.take(first_indices[duplicate_indices]))
    conflicting_ids = ids.take(duplicate_indices).filter(text_differs.combine_chunks())
    if len(conflicting_ids) > 0:
        raise UserError(
            f"{layout.location}: two {record_type} with different texts have the id '{conflicting_ids[0].as_py()}'; "
            f"expected one text per id (conflicting rows: {len(conflicting_ids):,})"
        )
    return np.delete(row_indices, duplicate_indices)


def _select_queries(
    tables: CollectionTables, layout: Layout, judged_only: bool | None
) -> tuple[pa.Table, Counter[str]]:
    """Return the queries to use, and the count of everything that was excluded, by reason."""
    settings = layout.settings
    excluded_counts = Counter(tables["excluded"]["reason"].to_pylist())
    queries = tables["queries"].take(_find_first_row_per_id(tables["queries"], layout, "queries"))

    judged_ids = pc.unique(tables["qrels"]["query"])
    is_judged = pc.is_in(queries["id"], judged_ids)
    judged_count = pc.sum(is_judged, min_count=0).as_py()
    excluded_counts["judged queries that have no text"] = len(judged_ids) - judged_count
    if judged_only or (judged_only is None and len(judged_ids) > 0):
        excluded_counts["queries without judgments"] += len(queries) - judged_count
        queries = queries.filter(is_judged)

    if settings.max_queries and len(queries) > settings.max_queries:
        if settings.query_order == "md5":
            texts = queries["text"].to_pylist()
            digests = [hashlib.md5(text.encode(), usedforsecurity=False).hexdigest() for text in texts]
            queries = queries.take(np.argsort(digests, kind="stable"))
        excluded_counts["queries past max_queries"] = len(queries) - settings.max_queries
        queries = queries[: settings.max_queries]
    return queries, +excluded_counts  # unary plus drops the zero counts


def _find_referenced_documents(
    document_ids: pa.Array, queries: pa.Table, qrels: pa.Table, candidate_ids: pa.Array, layout: Layout
) -> np.ndarray:
    """Return a mask of the documents that are judged for one of `queries`, or are among `candidate_ids`."""
    qrels = qrels.filter(pc.is_in(qrels["query"], as_texts(queries["id"])))
    referenced_ids = pa.concat_arrays([as_texts(qrels["document"]), candidate_ids])
    referenced_ids = pa.concat_arrays([referenced_ids, unescape_ids(referenced_ids)])

    id_variants = [document_ids]
    if layout.has_chunked_documents:
        id_variants += get_file_id_variants(document_ids)
    masks = [pc.is_in(ids, referenced_ids).to_numpy(zero_copy_only=False) for ids in id_variants]
    return np.logical_or.reduce(masks)


def _describe_missing_documents(qrels: pa.Table) -> list[str]:
    """Return a sentence about the judged documents that are not in the corpus, if there are any."""
    missing_qrels = qrels.filter(pc.field("document") < 0)
    if len(missing_qrels) == 0:
        return []
    missing_ids = pc.unique(missing_qrels["document_id"])
    affected_queries = pc.unique(missing_qrels.filter(pc.field("score") > 0)["query"])
    return [
        f"{len(missing_ids):,} of {len(pc.unique(qrels['document_id'])):,} judged documents are not in the corpus, "
        f"such as '{missing_ids[0]}', so {len(affected_queries):,} of {len(pc.unique(qrels['query'])):,} queries "
        "have a positive that no system can retrieve."
    ]
