"""Give each query one split, which agrees with the evaluation sets, with curate and across collections."""

import enum
import functools
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray

from rerank_ray.arrays import compute_offsets
from rerank_ray.collections.layout import Layout
from rerank_ray.collections.loader import read_evaluation_queries
from rerank_ray.distill.settings import compute_auto_val_share
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.runtime import parallel
from rerank_ray.settings import AUTO
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import OutputDirectory
from rerank_ray.storage.sharded_column import ShardedColumn
from rerank_ray.text import lsh, minhash
from rerank_ray.text.normalization import normalize_texts

MIN_REAL_VALIDATION_QUERY_COUNT = 20  # for `val_share: auto`
# Source passages are those with the lowest seeded hashes. Without a salt, all of them could be in validation.
SOURCE_SALT = np.uint64(1)


class Usage(enum.IntFlag):
    """Where another stage has a duplicate or near-duplicate of a query."""

    EVALUATION = enum.auto()
    TRAIN = enum.auto()
    VAL = enum.auto()
    TEST = enum.auto()
    REJECTED_FROM_GROUP = enum.auto()  # in `rejected/`, from a source that is split by `group`


class ReferenceQueries(NamedTuple):
    """Queries of another stage. Only workers call `read_queries`, which returns normalized texts."""

    usage: Usage
    read_queries: Callable[[], pa.Array]


class QuerySplits(NamedTuple):
    """The masks have one entry per query of a collection."""

    is_dropped: np.ndarray
    is_validation: np.ndarray
    counts: Counter[str]  # of the queries that were dropped or moved, by reason; the summary stores the reasons


def list_evaluation_references(evaluation_sets: list[Layout]) -> list[ReferenceQueries]:
    read_queries = functools.partial(read_evaluation_queries, evaluation_sets)
    return [ReferenceQueries(Usage.EVALUATION, read_queries)] if evaluation_sets else []


def make_test_reference(query_texts: pa.ChunkedArray) -> ReferenceQueries:
    """Return a reference to the queries of a generated test set."""
    return ReferenceQueries(Usage.EVALUATION, lambda: normalize_texts(query_texts)[0])


def list_curate_references(output: OutputDirectory, grouped_source_names: Sequence[str]) -> list[ReferenceQueries]:
    """Return a reference for each file of curate's splits, and of its rejected rows if a source has a `group`."""
    references = [
        ReferenceQueries(usage, functools.partial(_read_curated_queries, url))
        for split, usage in (("train", Usage.TRAIN), ("val", Usage.VAL), ("test", Usage.TEST))
        for url in output.list_published_files("curate", f"dataset/{split}/")
    ]
    if grouped_source_names:
        for url in output.list_published_files("curate", "rejected/"):
            read_queries = functools.partial(_read_curated_queries, url, grouped_source_names)
            references.append(ReferenceQueries(Usage.REJECTED_FROM_GROUP, read_queries))
    return references


def assign_splits(
    query_texts: Mapping[str, ShardedColumn],
    generated_names: Container[str],
    source_hashes: Mapping[str, np.ndarray],
    references: Sequence[ReferenceQueries],
    val_share: float | str,
    seed: int,
) -> dict[str, QuerySplits]:
    """Return the splits of the queries of each collection in `query_texts`. `val_share` may be `auto`.

    For a collection of model-written queries, `source_hashes` has the hash of each query's source passage.
    """
    query_keys, usages = _find_usages(list(query_texts.values()), references)
    usages = merge_usages(usages, query_keys)
    query_counts = [len(texts) for texts in query_texts.values()]
    if val_share == AUTO:
        is_generated = np.repeat([name in generated_names for name in query_texts], query_counts)
        # A generated query that equals a real one must get that one's split.
        val_shares = choose_val_shares(~np.isin(query_keys, query_keys[~is_generated]))
    else:
        val_shares = np.full(len(query_keys), val_share)
    offsets = compute_offsets(query_counts)
    source_hashes_by_offset = {
        offset: minhash.combine_hashes(source_hashes[name], SOURCE_SALT)
        for name, offset in zip(query_texts, offsets[:-1], strict=True)
        if name in source_hashes
    }
    sampling_keys = choose_sampling_keys(query_keys, source_hashes_by_offset)
    is_sampled = minhash.combine_hashes(sampling_keys, np.uint64(seed)) / 2**64 < val_shares
    return {
        name: choose_splits(usages[start:stop], is_sampled[start:stop], has_validation=val_share != 0)
        for name, start, stop in zip(query_texts, offsets[:-1], offsets[1:], strict=True)
    }


def choose_sampling_keys(query_keys: np.ndarray, source_hashes_by_offset: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the key that determines each query's split. For a model-written query, it is its source passage's hash.

    Otherwise a validation query would have paraphrases with the same positive in training.
    """
    sampling_keys = query_keys.copy()
    is_written = np.zeros(len(query_keys), bool)
    for offset, hashes in source_hashes_by_offset.items():
        sampling_keys[offset : offset + len(hashes)] = hashes
        is_written[offset : offset + len(hashes)] = True
    # Equal queries must have one split, and a query that is not model-written has priority.
    order = np.argsort(is_written, kind="stable")
    _, first_indices = np.unique(query_keys[order], return_index=True)
    representatives = order[first_indices]
    return sampling_keys[representatives[np.searchsorted(query_keys[representatives], query_keys)]]


def choose_val_shares(is_generated: np.ndarray) -> np.ndarray:
    """Return each query's probability of validation. Generated queries are held out only if real ones are too few."""
    real_count = int((~is_generated).sum())
    real_share = compute_auto_val_share(real_count)
    has_real_validation = real_share * real_count >= MIN_REAL_VALIDATION_QUERY_COUNT
    generated_share = 0 if has_real_validation else compute_auto_val_share(int(is_generated.sum()))
    return np.where(is_generated, generated_share, real_share)


def merge_usages(usages: np.ndarray, query_keys: np.ndarray) -> np.ndarray:
    """Give queries with the same key the union of their usages, since punctuation affects near-duplicate matching."""
    distinct_keys, key_indices = np.unique(query_keys, return_inverse=True)
    usages_by_key = np.zeros(len(distinct_keys), usages.dtype)
    np.bitwise_or.at(usages_by_key, key_indices, usages)
    return usages_by_key[key_indices]


def choose_splits(usages: np.ndarray, is_sampled: np.ndarray, has_validation: bool) -> QuerySplits:
    """`is_sampled` marks the queries that are for validation unless their `usages` determine otherwise."""
    in_evaluation, in_train, in_val, in_test, in_rejected = (usages & usage.value > 0 for usage in Usage)
    drop_conditions = {
        "matching an evaluation query": in_evaluation,
        "matching a test query of curate": in_test,
        "matching both a training and a validation query of curate": in_train & in_val,
        "matching a validation query of curate, as val_share is 0": in_val & (not has_validation),
        # The split of such a row's group is not recorded, and it may be a held-out one.
        "being rejected by curate from a source with a group": in_rejected & ~in_train & ~in_val,
    }
    is_dropped = np.zeros(len(usages), bool)
    counts: Counter[str] = Counter()
    for reason, condition in drop_conditions.items():
        counts[f"queries dropped for {reason}"] = int((condition & ~is_dropped).sum())
        is_dropped |= condition
    counts["queries moved to validation to follow curate"] = int((in_val & ~is_sampled & ~is_dropped).sum())
    counts["queries moved to training to follow curate"] = int((in_train & is_sampled & ~is_dropped).sum())
    return QuerySplits(is_dropped, (in_val | (is_sampled & ~in_train)) & ~is_dropped, counts)


def _find_usages(
    query_columns: Sequence[ShardedColumn], references: Sequence[ReferenceQueries]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's key, which ignores case and punctuation, and its `Usage` flags."""
    keys_ref, queries_ref = parallel.submit_task(_sketch_queries, query_columns, bool(references), num_returns=2)
    query_keys = ray.get(keys_ref)

    def find_matching_queries(reference: ReferenceQueries) -> np.ndarray:
        queries, sketch = ray.get(queries_ref)
        return np.flatnonzero(lsh.find_duplicate_queries(reference.read_queries(), queries, sketch) >= 0)

    usages = np.zeros(len(query_keys), np.uint8)
    matches = parallel.map_items(find_matching_queries, references, "matching queries")
    for reference, query_indices in zip(references, matches, strict=True):
        usages[query_indices] |= reference.usage.value
    return query_keys, usages


def _sketch_queries(
    query_columns: Sequence[ShardedColumn], needs_signatures: bool
) -> tuple[np.ndarray, tuple[pa.Array, minhash.Sketch]]:
    """Return the keys, for the driver, and the normalized queries with their sketch, for the workers."""
    shards = [column.read_shard(index) for column in query_columns for index in range(len(column.shard_urls))]
    queries, _ = normalize_texts(pa.chunked_array([chunk for shard in shards for chunk in shard.chunks], TEXT))
    sketch = minhash.compute_sketch(queries, minhash.PERMUTATION_COUNT if needs_signatures else 0)
    return sketch.alphanumeric_hash, (queries, sketch)


def _read_curated_queries(url: str, source_names: Sequence[str] = ()) -> pa.Array:
    """Return the normalized, distinct queries of `source_names` (default: all sources) in one Parquet file."""
    with filesystem.open_file(url) as file:
        rows = pq.ParquetFile(file).read(["query", "source"])
    if source_names:
        rows = rows.filter(pc.field("source").isin(source_names))
    queries, _ = normalize_texts(pc.unique(rows["query"]).drop_null())
    return queries
