"""Run the curation steps in order, on Ray."""

import dataclasses
import functools
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray

from rerank_ray.arrays import replace_column
from rerank_ray.collections.layout import Layout
from rerank_ray.collections.loader import read_evaluation_queries
from rerank_ray.console import progress
from rerank_ray.curate import sources
from rerank_ray.curate.clicks.aggregation import AggregatedLog, PairFile, aggregate_log, read_pair_file
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.corpus_candidates import retrieve_corpus_candidates
from rerank_ray.curate.dataset_card import render_dataset_card
from rerank_ray.curate.dataset_writer import ROWS_PER_SHARD, write_shard
from rerank_ray.curate.dedup_keys import build_partition
from rerank_ray.curate.dedup_shuffle import find_duplicate_rows
from rerank_ray.curate.list_writer import ListFile, ListFileTask, plan_list_files, summarize_list_files, write_list_file
from rerank_ray.curate.negative_mining import MiningTask, index_split, mine_negatives, plan_mining_tasks
from rerank_ray.curate.partitions import Partition, assign_row_offsets, batch_partitions, group_by_source
from rerank_ray.curate.read_planning import batch_small_files, choose_read_options
from rerank_ray.curate.rejects import RowCounts
from rerank_ray.curate.settings import LIST_KINDS
from rerank_ray.curate.sources import SourceReadTask
from rerank_ray.curate.split_assignment import GroupStatistics, append_mined_status, assign_splits, balance_classes
from rerank_ray.curate.statistics import DatasetStatistics, build_summary, get_top_unknown_labels
from rerank_ray.curate.summary import GroupSummary
from rerank_ray.curate.teacher_filter import find_false_negatives
from rerank_ray.errors import UserError
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.score_cache import TeacherCost
from rerank_ray.runtime import parallel, resources
from rerank_ray.storage import filesystem
from rerank_ray.storage.output_directory import StageResult
from rerank_ray.text.normalization import normalize_texts

MAX_REPORTED_QUERY_LENGTH = 200


@dataclasses.dataclass(frozen=True)
class MiningResources:
    """`corpora` and `teachers` are keyed by source index."""

    corpora: Mapping[int, Layout]
    teachers: Mapping[int, ModelSpec | EndpointSpec]
    score_cache_directory: str


class _DeferredBatch(NamedTuple):
    """Rows of a source with `query_side`, kept in scratch until that source's mean lengths are known."""

    url: str
    source_index: int
    length_difference: int  # total query length minus total passage length


def run_curation(
    read_tasks: list[SourceReadTask],
    context: CurationContext,
    evaluation_sets: list[Layout],
    mining_resources: MiningResources,
) -> StageResult:
    cpu_count = resources.get_max_cpu_count()
    evaluation_queries_ref = parallel.submit_task(_read_evaluation_query_forms, evaluation_sets)
    # Resolved here, so that its errors are raised first and no task holds a CPU while waiting for it.
    ray.get(evaluation_queries_ref)
    logs = _aggregate_logs(read_tasks, context, mining_resources.corpora, cpu_count)
    partitions, counts = _run_first_pass(
        [task for task in read_tasks if task.log_index is None],
        [file for log in logs.values() for file in log.pair_files],
        context,
        evaluation_queries_ref,
        cpu_count,
    )
    for log in logs.values():
        counts += log.counts
    _check_labels_recognized(counts, context)

    statistics = DatasetStatistics()
    groups = GroupSummary(count=0, largest=0, largest_query="")
    teacher_costs: dict[str, TeacherCost] = {}
    list_summary = None
    if partitions:
        dedup_result = find_duplicate_rows(partitions, context, cpu_count)
        counts += dedup_result.counts
        split_status_ref, query_clusters_ref, group_statistics_ref = parallel.submit_task(
            assign_splits, partitions, dedup_result.duplicate_indices, dedup_result.query_edges, context, num_returns=3
        )
        groups = _summarize_groups(ray.get(group_statistics_ref), partitions)

        mined_partitions, mining_counts = _run_mining(
            partitions, split_status_ref, query_clusters_ref, context, mining_resources.corpora
        )
        counts += mining_counts
        partitions = partitions + mined_partitions
        row_status_ref = parallel.submit_task(append_mined_status, split_status_ref, mined_partitions)
        false_negative_indices, teacher_costs = _run_teachers(partitions, row_status_ref, context, mining_resources)
        row_status_ref = parallel.submit_task(
            balance_classes, partitions, row_status_ref, false_negative_indices, context
        )
        parallel.wait_until_ready(row_status_ref)

        if context.get_kind_mask(*LIST_KINDS).any():
            list_files = _write_lists(partitions, row_status_ref, context)
            list_summary = summarize_list_files(list_files)
            counts.output_files += [file.relative_path for file in list_files]
        for shard_counts, shard_statistics in _write_shards(partitions, row_status_ref, context):
            counts += shard_counts
            statistics += shard_statistics

    summary = build_summary(context, counts, statistics, groups)
    for source_index, name in enumerate(context.source_names):
        summary["sources"][name]["columns"] = sources.summarize_columns(read_tasks, source_index)
        if source_index in logs:
            summary["sources"][name]["clicks"] = logs[source_index].summary
        if notes := _read_late_key_notes(read_tasks, context, source_index):
            summary["sources"][name]["late_keys"] = notes
    if teacher_costs:
        summary["teachers"] = teacher_costs
    if list_summary is not None:
        summary["lists"] = list_summary
    filesystem.write_json(f"{context.directories.staging_directory}/dataset/stats.json", summary)
    filesystem.write_text(
        f"{context.directories.staging_directory}/dataset/README.md", render_dataset_card(context, summary, statistics)
    )
    return StageResult([*counts.output_files, "dataset/stats.json", "dataset/README.md"], dict(summary))


def _read_evaluation_query_forms(evaluation_sets: list[Layout]) -> pa.Array:
    """Return the evaluation queries with and without their ambiguous markup, because a source may have either form."""
    queries = read_evaluation_queries(evaluation_sets)
    stripped_queries, statistics = normalize_texts(queries, strip_ambiguous_markup=True)
    return pa.concat_arrays([queries, stripped_queries.filter(statistics.has_removed_markup > 0)])


def _read_sources(read_tasks: list[SourceReadTask], context: CurationContext, cpu_count: int) -> ray.data.Dataset:
    def save_notes(task: SourceReadTask, source_index: int, notes: list[str]) -> None:
        filesystem.write_json(_get_notes_url(context, source_index, task), notes)

    def read_batch(tasks: list[SourceReadTask]) -> Iterator[pa.Table]:
        for task in tasks:
            yield from sources.read(task, functools.partial(save_notes, task))

    batches = batch_small_files(read_tasks, cpu_count)
    return parallel.read_tables(read_batch, batches, **choose_read_options(batches, cpu_count))


def _aggregate_logs(
    read_tasks: list[SourceReadTask], context: CurationContext, corpora: Mapping[int, Layout], cpu_count: int
) -> dict[int, AggregatedLog]:
    """Return the graded pairs of each source of kind `clicks`, by source index."""
    logs = {}
    for source_index in range(len(context.sources)):
        if log_tasks := [task for task in read_tasks if task.log_index == source_index]:
            impressions = _read_sources(log_tasks, context, cpu_count)
            logs[source_index] = aggregate_log(impressions, source_index, corpora.get(source_index), context, cpu_count)
    return logs


def _run_first_pass(
    read_tasks: list[SourceReadTask],
    pair_files: list[PairFile],
    context: CurationContext,
    evaluation_queries_ref: ray.ObjectRef,
    cpu_count: int,
) -> tuple[list[Partition], RowCounts]:
    """Read and filter the sources' files and the logs' pairs into partitions."""
    deferred_sources = [index for index, source in enumerate(context.sources) if source.query_side]

    def process_rows(rows: pa.Table) -> tuple[Partition, RowCounts]:
        return build_partition(rows, context, ray.get(evaluation_queries_ref))

    def process_or_defer_rows(rows: pa.Table) -> tuple[list[tuple[Partition, RowCounts]], list[_DeferredBatch]]:
        deferred = []
        if deferred_sources:
            is_deferred = pc.is_in(rows["source"], pa.array(deferred_sources, pa.int32()))
            deferred = _write_deferred_batches(rows.filter(is_deferred), context)
            rows = rows.filter(pc.invert(is_deferred))
        processed = [process_rows(rows)] if len(rows) else []
        return processed, deferred

    results: list[tuple[Partition, RowCounts]] = []
    deferred_batches: list[_DeferredBatch] = []
    with progress.ProgressReporter("reading and cleaning", None, "rows") as reporter:
        if read_tasks:
            dataset = _read_sources(read_tasks, context, cpu_count)
            for processed, deferred in parallel.map_blocks(dataset, process_or_defer_rows):
                results += processed
                deferred_batches += deferred
                reporter.advance(sum(batch_counts.read.total() for _, batch_counts in processed))
        datasets = [parallel.read_tables(read_pair_file, pair_files)] if pair_files else []
        if deferred_batches:
            datasets.append(parallel.read_tables(_read_deferred_batch, _decide_side_swaps(deferred_batches, context)))
        for dataset in datasets:
            for partition, batch_counts in parallel.map_blocks(dataset, process_rows):
                results.append((partition, batch_counts))
                reporter.advance(batch_counts.read.total())
    return _merge_partition_results(results, first_offset=0)


def _get_notes_url(context: CurationContext, source_index: int, task: SourceReadTask) -> str:
    return f"{context.directories.scratch_directory}/late-keys-{source_index}-{task.file_index}.json"


def _read_late_key_notes(read_tasks: list[SourceReadTask], context: CurationContext, source_index: int) -> list[str]:
    urls = [_get_notes_url(context, source_index, task) for task in read_tasks if task.piece.table.is_sampled]
    return [note for url in urls if filesystem.exists(url) for note in filesystem.read_json(url)]


def _write_deferred_batches(rows: pa.Table, context: CurationContext) -> list[_DeferredBatch]:
    batches = []
    for source_index, source_rows in group_by_source(rows):
        url = f"{context.directories.scratch_directory}/{uuid.uuid4().hex}"
        filesystem.write_arrow(url, source_rows)
        query_length = pc.sum(pc.utf8_length(source_rows["query"])).as_py() or 0
        passage_length = pc.sum(pc.utf8_length(source_rows["passage"])).as_py() or 0
        batches.append(_DeferredBatch(url, source_index, query_length - passage_length))
    return batches


def _decide_side_swaps(batches: list[_DeferredBatch], context: CurationContext) -> list[tuple[str, bool]]:
    """Return each batch's URL, and whether its source must swap query and passage to satisfy `query_side`."""
    length_differences: Counter[int] = Counter()
    for batch in batches:
        length_differences[batch.source_index] += batch.length_difference
    swap_by_source = {
        source_index: difference < 0 if context.sources[source_index].query_side == "longer" else difference > 0
        for source_index, difference in length_differences.items()
    }
    return [(batch.url, swap_by_source[batch.source_index]) for batch in batches]


def _read_deferred_batch(url_and_swap: tuple[str, bool]) -> Iterator[pa.Table]:
    url, swap_sides = url_and_swap
    rows = filesystem.read_arrow(url)
    if swap_sides:
        queries, passages = rows["query"], rows["passage"]
        rows = replace_column(rows, "query", passages)
        rows = replace_column(rows, "passage", queries)
    yield rows


def _merge_partition_results(
    results: list[tuple[Partition, RowCounts]], first_offset: int
) -> tuple[list[Partition], RowCounts]:
    total_counts = RowCounts()
    for _, counts in results:
        total_counts += counts
    return assign_row_offsets([partition for partition, _ in results], first_offset), total_counts


def _check_labels_recognized(counts: RowCounts, context: CurationContext) -> None:
    """Raise UserError if every well-formed row of a source has an unknown label."""
    for source_index, (name, source) in enumerate(zip(context.source_names, context.sources, strict=True)):
        unknown_count = counts.dropped[source_index, "unknown_label"]
        well_formed_count = counts.read[source_index, "files"] - counts.dropped[source_index, "malformed"]
        if unknown_count and unknown_count == well_formed_count:
            labels = ", ".join(map(repr, get_top_unknown_labels(counts, source_index)))
            raise UserError(
                f"source {name} ({source.location}): none of its labels is known. Found: {labels}. Map them to "
                "numbers, as in `labels: {0: 1, 1: 1, 2: 0}`, or for scores use `kind: graded` with a `threshold`."
            )


def _summarize_groups(statistics: GroupStatistics, partitions: list[Partition]) -> GroupSummary:
    row_index = statistics.largest_group_root
    partition = next(partition for partition in reversed(partitions) if partition.row_offset <= row_index)
    return GroupSummary(
        count=statistics.group_count,
        largest=statistics.largest_group_size,
        largest_query=ray.get(parallel.submit_task(_read_truncated_query, partition, row_index)),
    )


def _read_truncated_query(partition: Partition, row_index: int) -> str:
    return partition.read_text()["query"][row_index - partition.row_offset].as_py()[:MAX_REPORTED_QUERY_LENGTH]


def _run_mining(
    partitions: list[Partition],
    row_status_ref: ray.ObjectRef,
    query_clusters_ref: ray.ObjectRef,
    context: CurationContext,
    corpora: Mapping[int, Layout],
) -> tuple[list[Partition], RowCounts]:
    """Return the partitions of mined negatives, whose row indices follow those of `partitions`."""
    corpus_candidates = {}
    for source_index, layout in corpora.items():
        if not context.sources[source_index].mined:
            continue
        candidates = retrieve_corpus_candidates(source_index, layout, partitions, row_status_ref, context)
        if candidates is not None:
            corpus_candidates[source_index] = candidates

    mining_tasks = []
    if any(source.mined for source in context.sources):
        mining_tasks = ray.get(parallel.submit_task(plan_mining_tasks, partitions, row_status_ref, context))
    index_arguments = (partitions, row_status_ref, query_clusters_ref, context, list(corpus_candidates))
    index_refs = {
        split_index: parallel.submit_task(index_split, split_index, *index_arguments)
        for split_index in {task.split_index for task in mining_tasks}
    }
    for index_ref in index_refs.values():
        parallel.wait_until_ready(index_ref)

    def run_task(task: MiningTask) -> tuple[Partition, RowCounts]:
        split, row_status, query_clusters = ray.get([index_refs[task.split_index], row_status_ref, query_clusters_ref])
        return mine_negatives(task, split, partitions, row_status, query_clusters, context, corpus_candidates)

    results = parallel.map_items(run_task, mining_tasks, "mining negatives")
    return _merge_partition_results(results, first_offset=partitions[-1].end_offset)


def _run_teachers(
    partitions: list[Partition],
    row_status_ref: ray.ObjectRef,
    context: CurationContext,
    mining_resources: MiningResources,
) -> tuple[np.ndarray, dict[str, TeacherCost]]:
    """Return the global indices of all false negatives, and each teacher's cost by source name."""
    false_negative_indices = [np.empty(0, np.int64)]
    costs = {}
    for source_index, teacher in mining_resources.teachers.items():
        row_indices, cost = find_false_negatives(
            source_index, teacher, partitions, ray.get(row_status_ref), context, mining_resources.score_cache_directory
        )
        false_negative_indices.append(row_indices)
        costs[context.source_names[source_index]] = cost
    return np.concatenate(false_negative_indices), costs


def _write_lists(
    partitions: list[Partition], row_status_ref: ray.ObjectRef, context: CurationContext
) -> list[ListFile]:
    def run_task(task: ListFileTask) -> ListFile | None:
        return write_list_file(task, partitions, ray.get(row_status_ref), context)

    file_tasks = ray.get(parallel.submit_task(plan_list_files, partitions, row_status_ref, context))
    return [file for file in parallel.map_items(run_task, file_tasks, "lists") if file is not None]


def _write_shards(
    partitions: list[Partition], row_status_ref: ray.ObjectRef, context: CurationContext
) -> list[tuple[RowCounts, DatasetStatistics]]:
    def run_task(shard: tuple[int, list[Partition]]) -> tuple[RowCounts, DatasetStatistics]:
        shard_index, shard_partitions = shard
        return write_shard(shard_index, shard_partitions, ray.get(row_status_ref), context)

    shards = list(enumerate(batch_partitions(partitions, ROWS_PER_SHARD)))
    return parallel.map_items(run_task, shards, "writing")
