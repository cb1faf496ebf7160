"""Aggregate a search log on Ray. Queries and hashes are shuffled; passages stay in scratch until they are graded."""

import math
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
import ray.data

from rerank_ray.arrays import combine_indices, compute_offsets, replace_column
from rerank_ray.collections.id_resolver import find_document_indices
from rerank_ray.collections.layout import Layout
from rerank_ray.collections.loader import load_collection
from rerank_ray.console import progress
from rerank_ray.curate.clicks.grading import aggregate_impressions, grade_pairs
from rerank_ray.curate.clicks.summary import ClickSummary
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.rejects import RowCounts, write_rejected_rows
from rerank_ray.curate.settings import Rules
from rerank_ray.curate.sources import ROW_SCHEMA
from rerank_ray.errors import UserError
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text import minhash
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.normalization import normalize_texts
from rerank_ray.text.unicode import as_texts

IMPRESSIONS_PER_BUCKET = 1_000_000
BATCHES_PER_READ_TASK = 8
PAIRS_PER_FILE = 50_000


class PairFile(NamedTuple):
    """Graded pairs in scratch, whose `passage_index` refers to `passages`."""

    url: str
    source_index: int
    passages: ShardedColumn


class AggregatedLog(NamedTuple):
    pair_files: list[PairFile]
    counts: RowCounts  # of the rows that were rejected before aggregation
    summary: ClickSummary


class _StoredBatch(NamedTuple):
    """One batch of valid impressions in scratch: their keys, and their distinct passages or document ids."""

    first_origin: int
    keys_url: str
    passages_url: str
    row_count: int
    passage_count: int
    min_position: float  # infinite without positions
    has_times: bool


class _Corpus(NamedTuple):
    document_ids: pa.Array
    document_hashes: np.ndarray  # of the normalized texts
    has_chunked_documents: bool


class _BucketResult(NamedTuple):
    pair_urls: list[str]
    counts: RowCounts
    totals: Counter[str]


def aggregate_log(
    impressions: ray.data.Dataset, source_index: int, layout: Layout | None, context: CurationContext, cpu_count: int
) -> AggregatedLog:
    """Grade the pairs of one source. `layout` is that of its corpus."""
    source_name = context.source_names[source_index]
    batches, counts = _store_batches(impressions, source_index, context)
    row_count = sum(batch.row_count for batch in batches)
    min_position = min((batch.min_position for batch in batches), default=math.inf)
    first_position = int(min_position >= 1) if math.isfinite(min_position) else None
    passage_offsets = compute_offsets([batch.passage_count for batch in batches])
    passages = ShardedColumn([batch.passages_url for batch in batches], passage_offsets)
    corpus_ref = None
    if layout:
        corpus_directory = f"{context.directories.scratch_directory}/corpus-{source_index}"
        collection = load_collection(layout, corpus_directory, f"{source_name}, reading its corpus", judged_only=False)
        passages = collection.documents
        hashes = _hash_documents(passages, context.rules[source_index], f"{source_name}, hashing its corpus")
        corpus_ref = ray.put(_Corpus(collection.document_ids, hashes, layout.has_chunked_documents))
    bucket_count = math.ceil(row_count / IMPRESSIONS_PER_BUCKET / cpu_count) * cpu_count

    def read_keys(batch_indices: range) -> Iterator[pa.Table]:
        for batch_index in batch_indices:
            rows = filesystem.read_arrow(batches[batch_index].keys_url)
            rows = replace_column(rows, "passage_index", pc.add(rows["passage_index"], passage_offsets[batch_index]))
            buckets = rows["query_hash"].to_numpy() % np.uint64(bucket_count)
            yield rows.append_column("bucket", pa.array(buckets.astype(np.int32)))

    def grade_bucket(rows: pa.Table) -> _BucketResult:
        corpus = ray.get(corpus_ref) if corpus_ref else None
        return _grade_bucket(rows, corpus, first_position, source_index, context)

    totals = Counter(rows=row_count + counts.read.total())
    pair_files = []
    if batches:
        indices = range(len(batches))
        read_tasks = [indices[start : start + BATCHES_PER_READ_TASK] for start in indices[::BATCHES_PER_READ_TASK]]
        with progress.ProgressReporter(f"{source_name}, aggregating", row_count, "rows") as reporter:
            for result in parallel.map_groups(parallel.read_tables(read_keys, read_tasks), "bucket", grade_bucket):
                reporter.advance(result.totals["valid_rows"])
                pair_files += [PairFile(url, source_index, passages) for url in result.pair_urls]
                counts += result.counts
                totals += result.totals
        _check_totals(totals, counts, source_index, context)
    summary = ClickSummary(
        rows=totals["rows"],
        merged_rows=totals["merged_rows"],
        queries=totals["queries"],
        never_clicked_queries=totals["queries"] - totals["clicked_queries"],
        has_positions=first_position is not None,
        has_times=any(batch.has_times for batch in batches),
    )
    return AggregatedLog(pair_files, counts, summary)


def read_pair_file(file: PairFile) -> Iterator[pa.Table]:
    """Yield the file's pairs in ROW_SCHEMA."""
    pairs = filesystem.read_arrow(file.url)
    yield _build_rows(pairs, file.passages.take(pairs["passage_index"].to_numpy()), file.source_index)


def _store_batches(
    impressions: ray.data.Dataset, source_index: int, context: CurationContext
) -> tuple[list[_StoredBatch], RowCounts]:
    def store_batch(rows: pa.Table) -> tuple[_StoredBatch | None, RowCounts]:
        is_valid = rows["reason"].is_null()
        counts = _reject_rows(rows.filter(pc.invert(is_valid)), source_index, context)
        rows = rows.filter(is_valid) if counts.read.total() else rows
        return _write_batch(rows, source_index, context) if len(rows) else None, counts

    batches = []
    counts = RowCounts()
    with progress.ProgressReporter(f"{context.source_names[source_index]}, reading", None, "rows") as reporter:
        for batch, batch_counts in parallel.map_blocks(impressions, store_batch):
            counts += batch_counts
            if batch:
                batches.append(batch)
                reporter.advance(batch.row_count)
    return sorted(batches), counts


def _write_batch(rows: pa.Table, source_index: int, context: CurationContext) -> _StoredBatch:
    rules = context.rules[source_index]
    origins = combine_indices(rows["file"].to_numpy().astype(np.int64), rows["line"].to_numpy())
    queries = as_texts(rows["query"]).dictionary_encode()
    passages = as_texts(rows["passage"]).dictionary_encode()
    passage_indices = passages.indices.to_numpy().astype(np.int64)
    search_ids = as_texts(rows["search_id"]).dictionary_encode()
    search_hashes = np.where(pc.equal(search_ids.dictionary, ""), 0, hash_texts(search_ids.dictionary))
    keys = {name: rows[name] for name in ("query", "clicks", "impressions", "position", "time")} | {
        "query_hash": _hash_normalized(queries.dictionary, rules)[queries.indices.to_numpy()],
        "passage_index": passage_indices,
        "search_hash": search_hashes[search_ids.indices.to_numpy()],
        "origin": origins,
    }
    if context.sources[source_index].corpus:
        keys["document_id"] = pc.utf8_trim_whitespace(rows["passage"])
    else:
        keys["passage_hash"] = _hash_normalized(passages.dictionary, rules)[passage_indices]
    url_prefix = f"{context.directories.scratch_directory}/{uuid.uuid4().hex}"
    batch = _StoredBatch(
        first_origin=int(origins[0]),
        keys_url=f"{url_prefix}.impressions",
        passages_url=f"{url_prefix}.passages",
        row_count=len(rows),
        passage_count=len(passages.dictionary),
        min_position=float(np.fmin.reduce(rows["position"].to_numpy(), initial=math.inf)),
        has_times=not np.isnan(rows["time"].to_numpy()).all(),
    )
    filesystem.write_arrow(batch.keys_url, pa.table(keys))
    filesystem.write_arrow(batch.passages_url, pa.table({"text": passages.dictionary}))
    return batch


def _hash_normalized(texts: pa.Array, rules: Rules) -> np.ndarray:
    """Return the hashes by which deduplication and the list writer will identify `texts`."""
    normalized_texts, _ = normalize_texts(texts, "latin", rules.strip_markup, rules.strip_ambiguous_markup)
    return minhash.compute_sketch(normalized_texts, 0).lowercase_hash


def _hash_documents(documents: ShardedColumn, rules: Rules, progress_label: str) -> np.ndarray:
    def hash_shard(shard_index: int) -> np.ndarray:
        return _hash_normalized(as_texts(documents.read_shard(shard_index)), rules)

    return np.concatenate(parallel.map_items(hash_shard, range(len(documents.shard_urls)), progress_label))


def _grade_bucket(
    rows: pa.Table, corpus: _Corpus | None, first_position: int | None, source_index: int, context: CurationContext
) -> _BucketResult:
    """Write the graded pairs of `rows`, which has every impression of its queries."""
    totals = Counter(valid_rows=len(rows))
    counts = RowCounts()
    if corpus:
        indices = find_document_indices(rows["document_id"], corpus.document_ids, corpus.has_chunked_documents)
        unknown_rows = rows.filter(indices < 0)
        reasons = pa.repeat("unknown_document", len(unknown_rows))
        unknown_rows = _build_rows(
            unknown_rows.append_column("reason", reasons), unknown_rows["document_id"], source_index
        )
        counts = _reject_rows(unknown_rows, source_index, context)
        rows = replace_column(rows, "passage_index", pa.array(indices))
        rows = rows.append_column("passage_hash", pa.array(corpus.document_hashes[indices])).filter(indices >= 0)
    if not len(rows):
        return _BucketResult([], counts, totals)

    pairs = grade_pairs(aggregate_impressions(rows), first_position, context.sources[source_index].position_bias)
    query_indices = pairs["query_index"].to_numpy()
    clicks = pairs["clicks"].to_numpy()
    totals.update(
        merged_rows=len(rows) - len(pairs),
        queries=int(query_indices.max()) + 1,
        clicked_queries=int(np.count_nonzero(np.bincount(query_indices, clicks))),
        skipped_pairs=int(np.count_nonzero(clicks < pairs["impressions"].to_numpy())),
    )
    # Sorted, so that each file needs few shards of the passages.
    pairs = pairs.sort_by([("passage_index", "ascending"), ("origin", "ascending")])
    urls = []
    for offset in range(0, len(pairs), PAIRS_PER_FILE):
        urls.append(f"{context.directories.scratch_directory}/{uuid.uuid4().hex}.pairs")
        filesystem.write_arrow(urls[-1], pairs.slice(offset, PAIRS_PER_FILE))
    return _BucketResult(urls, counts, totals)


def _build_rows(table: pa.Table, passages: pa.Array | pa.ChunkedArray, source_index: int) -> pa.Table:
    """Return `table` in ROW_SCHEMA, with null in the columns that it lacks."""
    file_indices, line_numbers = np.divmod(table["origin"].to_numpy(), 1 << 32)
    no_hashes = np.zeros(len(table), np.uint64)
    columns = {field.name: pa.nulls(len(table), field.type) for field in ROW_SCHEMA}
    columns |= {name: table[name] for name in table.column_names if name in columns}
    columns |= {
        "passage": passages,
        "file": file_indices,
        "line": line_numbers,
        "context": no_hashes,
        "group": no_hashes,
    }
    return pa.table(columns | {"source": np.full(len(table), source_index)}).cast(ROW_SCHEMA)


def _reject_rows(rows: pa.Table, source_index: int, context: CurationContext) -> RowCounts:
    counts = write_rejected_rows(rows, context)
    counts.read[source_index, "files"] = len(rows)
    return counts


def _check_totals(totals: Counter[str], counts: RowCounts, source_index: int, context: CurationContext) -> None:
    """Raise UserError if the log cannot give one list with a clicked and a skipped passage."""
    source = context.sources[source_index]
    location = f"source {context.source_names[source_index]} ({source.location})"
    rejections = ", ".join(f"{count:,} as {reason}" for (_, reason), count in sorted(counts.dropped.items()))
    rejected_note = f" Rows rejected: {rejections}." if rejections else ""
    if source.corpus and not totals["queries"]:
        raise UserError(
            f"{location}: none of its document ids is in {source.corpus.path}. Name the log's ids in "
            "`columns: {document: ...}`, and those of the corpus in `corpus: {path: ..., columns: {id: ...}}`."
        )
    if not totals["clicked_queries"]:
        raise UserError(f"{location}: no row has a click.{rejected_note}")
    if not totals["skipped_pairs"]:
        raise UserError(
            f"{location}: every row has a click.{rejected_note} Export the results that were shown and skipped too or, "
            "if the rows are totals, name the column of times shown in `columns: {impressions: ...}`."
        )
