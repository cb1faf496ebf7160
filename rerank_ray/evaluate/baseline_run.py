"""Read a baseline's run file into the shards of a set."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.collections import candidate_loading
from rerank_ray.collections.candidate_loading import CandidatePart
from rerank_ray.collections.collection import Collection
from rerank_ray.collections.document_reader import get_document_id
from rerank_ray.errors import UserError
from rerank_ray.evaluate.candidates import CandidateSet
from rerank_ray.evaluate.settings import EvaluationSetSettings
from rerank_ray.formats import trec
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.runtime import parallel
from rerank_ray.storage import filesystem, pair_shards

_SCHEMA = pa.schema({"query": pa.int64(), "document_id": TEXT, "score": pa.float64(), "is_judged": pa.bool_()})


class _IdMapping(NamedTuple):
    """Maps the ids that a run has to those of a collection."""

    trec_query_ids: pa.Array  # by query index
    judged_trec_ids: pa.Array
    trec_ids: pa.Array  # of the judged documents, and of the others that may be written differently
    document_ids: pa.Array  # for each of `trec_ids`
    names_documents: bool  # whether the qrels judge documents, which a run may name by one of their passages

    def map_run(self, run: pa.Table) -> pa.Table:
        """Return the rows of the collection's queries, in `_SCHEMA`."""
        trec_ids = run["document"]
        if self.names_documents:
            trec_ids = pc.replace_substring_regex(trec_ids, r"#\d+$", "")
        columns = [
            pc.index_in(run["query"], self.trec_query_ids).cast(pa.int64()),
            pc.coalesce(self.document_ids.take(pc.index_in(trec_ids, self.trec_ids)), trec_ids),
            run["score"],
            pc.is_in(trec_ids, self.judged_trec_ids),
        ]
        return pa.table(columns, schema=_SCHEMA).drop_null()


def read_run_parts(run_url: str, scratch_directory: str) -> list[CandidatePart]:
    url_prefix = f"{scratch_directory}/baseline"
    return ray.get(parallel.submit_task(candidate_loading.write_run_parts, run_url, "utf-8", url_prefix, False))


def add_baseline_run(
    candidates: CandidateSet, parts: list[CandidatePart], run_url: str, set_name: str, settings: EvaluationSetSettings
) -> CandidateSet:
    """Return `candidates` with the run in `parts`, including its documents that are not candidates."""
    mapping = _make_id_mapping(candidates.collection)
    mapping_ref = ray.put(mapping)
    query_ranges = [shard.queries for shard in candidates.shards]
    urls = [f"{candidates.scratch_directory}/baseline-{index}.arrow" for index in range(len(query_ranges))]

    def map_parts(group: list[CandidatePart]) -> Iterator[tuple[pa.Table, np.ndarray]]:
        run = candidate_loading.read_parts(group)
        if settings.ignore_identical_ids:
            run = run.filter(pc.field("query") != pc.field("document"))
        run = ray.get(mapping_ref).map_run(run)
        yield run, pair_shards.find_shard_indices(run["query"].to_numpy(), query_ranges)

    def write_shard(shard_index: int, run: pa.Table) -> tuple[list[str], bool]:
        """Return an example of the document ids, and whether any is judged."""
        filesystem.write_arrow(urls[shard_index], run.drop_columns("is_judged"))
        return run["document_id"][:1].to_pylist(), bool(pc.any(run["is_judged"]).as_py())

    results = parallel.map_partitions(map_parts, candidate_loading.group_parts(parts), _SCHEMA, write_shard, len(urls))
    example_ids = [document_id for document_ids, _ in results for document_id in document_ids]
    if not example_ids:
        raise UserError(
            f"evaluate.baseline: {run_url} has none of the queries of the set {set_name}, "
            f"such as '{pc.min(mapping.trec_query_ids)}'"
        )
    if not any(has_judged for _, has_judged in results):
        raise UserError(
            f"evaluate.baseline: {run_url} names no judged document of the set {set_name}. "
            f"The run has ids such as '{example_ids[0]}', and the qrels such as '{pc.min(mapping.judged_trec_ids)}'."
        )
    return dataclasses.replace(candidates, baseline_urls=urls)


def _make_id_mapping(collection: Collection) -> _IdMapping:
    judged_id_by_trec_id = _map_trec_ids(pc.unique(collection.qrels["document_id"]).to_pylist(), collection)
    # The other documents get their ids in the corpus too, since a judge may add them to the qrels.
    id_by_trec_id = _map_trec_ids(_list_renamed_ids(collection), collection) | judged_id_by_trec_id
    return _IdMapping(
        trec_query_ids=pa.array(map(trec.escape_id, collection.queries["id"].to_pylist()), TEXT),
        judged_trec_ids=pa.array(list(judged_id_by_trec_id), TEXT),
        trec_ids=pa.array(list(id_by_trec_id), TEXT),
        document_ids=pa.array(list(id_by_trec_id.values()), TEXT),
        names_documents=collection.has_document_level_qrels,
    )


def _map_trec_ids(document_ids: Iterable[str], collection: Collection) -> dict[str, str]:
    """Return `document_ids` by the ids that a run may have for them. A file's path may lack its extension."""
    id_by_trec_id = {trec.escape_id(document_id): document_id for document_id in document_ids}
    if not collection.has_document_level_qrels:
        return id_by_trec_id
    return {trec_id.rpartition(".")[0]: path for trec_id, path in id_by_trec_id.items()} | id_by_trec_id


def _list_renamed_ids(collection: Collection) -> list[str]:
    """Return the corpus's ids, in the form that qrels use, that may be written differently in a run."""
    ids = collection.document_ids
    if collection.has_document_level_qrels:
        return [get_document_id(passage_id) for passage_id in ids.to_pylist()]
    return ids.filter(pc.match_substring_regex(ids, r"[\s\pZ\pC]")).to_pylist()
