"""A collection's own candidates or its run file: from parts as they were read, to validated shards by query."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections.collection import CandidateShards
from rerank_ray.collections.id_resolver import IdResolver, deduplicate_pairs, names_entire_files
from rerank_ray.errors import UserError
from rerank_ray.formats import trec
from rerank_ray.formats.settings import MAX_CANDIDATES_PER_QUERY
from rerank_ray.formats.text_encoding import Encoding
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem, pair_shards
from rerank_ray.storage.pair_shards import PairShard

SHARDS_PER_READ_TASK = 4  # each task builds a hash table of all document ids
_CANDIDATE_SCHEMA = pa.schema({"query": pa.int64(), "document": pa.int64(), "score": pa.float64()})


class CandidatePart(NamedTuple):
    """An Arrow file of `query`, `document` and `score`, with string ids and in any order."""

    url: str
    row_count: int
    is_document_level: bool


def write_part(pairs: pa.Table, url: str, has_chunked_documents: bool) -> CandidatePart:
    filesystem.write_arrow(url, pairs)
    return CandidatePart(url, len(pairs), has_chunked_documents and names_entire_files(pairs))


def write_run_parts(
    run_url: str, encoding: Encoding, url_prefix: str, has_chunked_documents: bool
) -> list[CandidatePart]:
    return [
        write_part(pairs, f"{url_prefix}-{index}.arrow", has_chunked_documents)
        for index, pairs in enumerate(trec.iter_tables(run_url, "run", encoding))
    ]


def group_parts(parts: Sequence[CandidatePart]) -> list[list[CandidatePart]]:
    """Return the parts of each read task."""
    return list(pair_shards.group_by_size(parts, SHARDS_PER_READ_TASK))


def read_parts(parts: Sequence[CandidatePart]) -> pa.Table:
    return pa.concat_tables(filesystem.read_arrow(part.url) for part in parts)


def list_candidate_ids(parts: Sequence[CandidatePart], query_ids: pa.Array) -> pa.Array:
    """Return the distinct document ids that `parts` have for `query_ids`."""
    document_ids = pa.array([], TEXT)
    for _, new_ids in parallel.iter_task_results(_list_document_ids, group_parts(parts), ray.put(query_ids)):
        document_ids = pc.unique(pa.chunked_array([document_ids, new_ids]))
    return document_ids


def write_candidate_shards(
    parts: Sequence[CandidatePart], resolver: IdResolver, has_escaped_ids: bool, location: str, directory: str
) -> CandidateShards:
    """Resolve, deduplicate and validate the candidates. Errors cite `location`."""
    query_ranges = pair_shards.split_queries(len(resolver.query_ids), sum(part.row_count for part in parts))
    is_document_level = any(part.is_document_level for part in parts)
    resolver_ref = ray.put(resolver)

    def resolve_parts(group: list[CandidatePart]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        pairs = ray.get(resolver_ref).resolve_pairs(
            read_parts(group), has_escaped_ids=has_escaped_ids, is_document_level=is_document_level
        )
        unknown_ids = pairs.filter(pc.field("document") < 0)["document_id"]
        if len(unknown_ids) > 0:
            raise UserError(f"{location}: the candidate '{unknown_ids[0].as_py()}' is not in the corpus")
        shard_indices = pair_shards.find_shard_indices(pairs["query"].to_numpy(), query_ranges)
        yield pairs.select(_CANDIDATE_SCHEMA.names), shard_indices

    def write_shard(shard_index: int, pairs: pa.Table) -> tuple[PairShard, int]:
        pairs = deduplicate_pairs(pairs)
        candidate_counts = np.bincount(pairs["query"].to_numpy(), minlength=1)
        if candidate_counts.max() > MAX_CANDIDATES_PER_QUERY:
            query_id = ray.get(resolver_ref).query_ids[candidate_counts.argmax()]
            raise UserError(
                f"{location}: the query '{query_id}' has {candidate_counts.max():,} candidates; "
                f"the limit is {MAX_CANDIDATES_PER_QUERY:,}"
            )
        url = f"{directory}/candidates-{shard_index}.arrow"
        return PairShard.write(url, pairs, query_ranges[shard_index]), pairs["score"].null_count

    results = parallel.map_partitions(
        resolve_parts, group_parts(parts), _CANDIDATE_SCHEMA, write_shard, len(query_ranges)
    )
    shards = [shard for shard, _ in results]
    if len(resolver.query_ids) > 0 and not any(shard.row_count for shard in shards):
        raise UserError(f"{location} has no candidates for any selected query, such as '{resolver.query_ids[0]}'")
    return CandidateShards(shards, has_scores=not any(null_count for _, null_count in results))


def _list_document_ids(parts: list[CandidatePart], query_ids: pa.Array) -> pa.Array:
    pairs = read_parts(parts)
    return pc.unique(pairs["document"].filter(pc.is_in(pairs["query"], query_ids)))
