"""Turn curated pairs into lists: for training by grouping them, and for validation by searching their passages."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rerank_ray.arrays import combine_indices, compute_offsets
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.retrieval import bm25
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory
from rerank_ray.text.analyzer import detect_language
from rerank_ray.text.hashing import hash_texts
from rerank_ray.train.inputs import PhaseInput, SplitFiles

PAIRS_PER_FILE = 100_000
VALIDATION_DEPTH = 20
# One task searches each source, so these bound its memory and time.
MAX_VALIDATION_QUERIES = 2000
MAX_TRAINING_PASSAGES = 200_000


def write_source_lists(output: OutputDirectory, source_names: Sequence[str], output_directory: str) -> PhaseInput:
    """Write lists for the curate sources in `source_names`."""
    training_urls = output.list_published_files("curate", "dataset/train/")
    validation_urls = output.list_published_files("curate", "dataset/val/")
    source_summaries = output.read_manifest("curate").summary["sources"]
    pair_count = sum(source_summaries[name]["splits"]["train"] for name in source_names)

    def write_validation_file(source_name: str) -> SplitFiles:
        url = f"{output_directory}/val-{source_name}.parquet"
        return _write_validation_lists(validation_urls, training_urls, source_name, url)

    validated_names = [name for name in source_names if source_summaries[name]["positives"]["val"]]
    files = parallel.map_items(write_validation_file, validated_names, "validation lists")
    if pair_count:
        files += _write_training_lists(training_urls, source_names, pair_count, output_directory)
    return PhaseInput(files, has_scores=False, has_labels=True)


def _read_pairs(url: str, source_names: Sequence[str]) -> pa.Table:
    with filesystem.open_file(url) as file:
        return pq.ParquetFile(file).read().filter(pc.field("source").isin(source_names))


def _write_training_lists(
    urls: list[str], source_names: Sequence[str], pair_count: int, output_directory: str
) -> list[SplitFiles]:
    """Keep curate's negatives, which passed its checks for false negatives."""
    file_count = math.ceil(pair_count / PAIRS_PER_FILE)

    def read_file(url: str) -> Iterator[pa.Table]:
        pairs = _read_pairs(url, source_names)
        yield pairs.append_column("file", pa.array(hash_texts(pairs["query"]) % np.uint64(file_count), pa.int64()))

    def write_file(pairs: pa.Table) -> SplitFiles:
        url = f"{output_directory}/train-{pairs['file'][0].as_py()}.parquet"
        lists = group_pairs_by_query(pairs)
        write_parquet(url, lists)
        return SplitFiles("training", [url], len(lists), math.ceil(len(pairs) / len(lists)))

    files = parallel.map_groups(parallel.read_tables(read_file, urls), "file", write_file)
    return sorted(files, key=lambda split_files: split_files.urls)


def group_pairs_by_query(pairs: pa.Table) -> pa.Table:
    """Return a list for each query, with its positives first."""
    pairs = pairs.sort_by([("query", "ascending"), ("label", "descending"), ("passage", "ascending")]).combine_chunks()
    query_counts = pc.value_counts(pairs["query"])  # in order of appearance
    offsets = compute_offsets(query_counts.field("counts").to_numpy())
    return pa.table(
        {
            "query": query_counts.field("values"),
            "passages": pa.LargeListArray.from_arrays(offsets, pairs["passage"].chunk(0)),
            "labels": pa.LargeListArray.from_arrays(offsets, pairs["label"].chunk(0)),
        }
    )


def _write_validation_lists(
    validation_urls: list[str], training_urls: list[str], source_name: str, output_url: str
) -> SplitFiles:
    def read_positives(url: str) -> pa.Table:
        return _read_pairs(url, [source_name]).filter(pc.field("label") >= 0.5)

    training_passages = pa.array([], TEXT)
    for url in training_urls:
        passages = pa.chunked_array([training_passages, *read_positives(url)["passage"].cast(TEXT).chunks])
        training_passages = _sample_distinct_texts(passages, MAX_TRAINING_PASSAGES)
    lists = search_validation_lists(pa.concat_tables(map(read_positives, validation_urls)), training_passages)
    write_parquet(output_url, lists)
    return SplitFiles("validation", [output_url] if len(lists) else [], len(lists), VALIDATION_DEPTH)


def search_validation_lists(positives: pa.Table, other_passages: pa.Array) -> pa.Table:
    """Return BM25's top passages for each query of `positives`. A list without a positive is omitted."""
    queries = _sample_distinct_texts(positives["query"].cast(TEXT), MAX_VALIDATION_QUERIES)
    passages = pc.unique(pa.chunked_array([*positives["passage"].cast(TEXT).chunks, other_passages])).sort()
    language = detect_language(queries)
    shard = bm25.IndexShard.from_texts(passages, language)
    statistics = bm25.CorpusStatistics.from_shards([shard])
    hits = bm25.search_shards(queries, language, [shard], statistics, np.arange(len(passages)), VALIDATION_DEPTH)

    positives = positives.filter(pc.is_in(positives["query"], queries))
    positive_keys = combine_indices(
        pc.index_in(positives["query"], queries).to_numpy().astype(np.int64),
        pc.index_in(positives["passage"], passages).to_numpy(),
    )
    is_hit = hits.documents >= 0
    hit_queries, _ = np.nonzero(is_hit)
    is_positive = np.isin(combine_indices(hit_queries, hits.documents[is_hit]), positive_keys)
    offsets = compute_offsets(is_hit.sum(1))
    pair_columns = {
        "passages": passages.take(hits.documents[is_hit]),
        "labels": pa.array(is_positive.astype(np.float32)),
        "first_stage_scores": pa.array(hits.scores[is_hit].astype(np.float32)),
    }
    list_columns = {name: pa.LargeListArray.from_arrays(offsets, values) for name, values in pair_columns.items()}
    return pa.table({"query": queries} | list_columns).take(np.unique(hit_queries[is_positive]))


def _sample_distinct_texts(texts: pa.ChunkedArray, max_count: int) -> pa.Array:
    """Select by hash, so that the sample does not depend on the order of `texts`."""
    distinct_texts = pc.unique(texts)
    return distinct_texts.take(np.argsort(hash_texts(distinct_texts))[:max_count])
