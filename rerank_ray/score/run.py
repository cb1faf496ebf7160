"""Run the score stage on Ray: copy the input to scratch shards, then score them on a worker pool."""

import functools

import pyarrow as pa

from rerank_ray.errors import UserError
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.tables import TableFragment
from rerank_ray.inference.endpoints.spec import EndpointSpec
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.worker_pool import InferenceTask, compute_task_offsets, run_inference
from rerank_ray.runtime import parallel
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.score.endpoint_scoring import score_parts
from rerank_ray.score.rows import (
    InputShard,
    OutputPart,
    limit_rows,
    merge_schemas,
    score_rows,
    split_shards,
    write_input_shards,
)
from rerank_ray.score.settings import ScoreSettings
from rerank_ray.score.summary import ScoreSummary
from rerank_ray.storage.output_directory import StageDirectories


def score_table(
    fragments: list[tuple[TableFragment, dict[str, str]]],
    model: ModelSpec | EndpointSpec,
    settings: ScoreSettings,
    directories: StageDirectories,
) -> tuple[list[str], ScoreSummary]:
    """Write `scores/`. Return the files and the summary."""
    shards = _read_input(fragments, directories.scratch_directory)
    if settings.max_rows:
        shards = limit_rows(shards, settings.max_rows)
    schema = merge_schemas([shard.schema for shard in shards])
    row_count = sum(shard.row_count for shard in shards)

    row_ranges = split_shards(shards, compute_task_offsets(row_count))
    files = [_format_output_path(file_index) for file_index in range(len(row_ranges) or 1)]
    urls = [f"{directories.staging_directory}/{path}" for path in files]
    summary = ScoreSummary(
        rows=row_count, unscored=0, cut_short=0, uses_trained=settings.model.name == "trained", seconds=0
    )
    parts = [
        OutputPart(shard, row_range, schema, url) for (shard, row_range), url in zip(row_ranges, urls, strict=False)
    ]
    if not parts:
        empty_schema = pa.schema({"query": pa.string(), "passage": pa.string(), "score": pa.float32()})
        write_parquet(urls[0], empty_schema.empty_table())
    elif isinstance(model, EndpointSpec):
        summary["unscored"], summary["endpoint_cost"] = score_parts(model, parts, directories.scratch_directory)
    else:
        inference_tasks = [InferenceTask(functools.partial(score_rows, part), len(part.row_range)) for part in parts]
        worker_request = WorkerRequest("score.workers", settings.workers)
        for result in run_inference(model, inference_tasks, "scoring", "pairs", worker_request):
            summary["unscored"] += result.value
            summary["cut_short"] += result.truncated_count
            summary["seconds"] += result.elapsed_seconds
    return files, summary


def _read_input(fragments: list[tuple[TableFragment, dict[str, str]]], scratch_directory: str) -> list[InputShard]:
    task_arguments = [
        (fragment, columns_by_role, f"{scratch_directory}/{index}")
        for index, (fragment, columns_by_role) in enumerate(fragments)
    ]
    shards_by_task = parallel.map_items(lambda arguments: write_input_shards(*arguments), task_arguments, "reading")
    shards = [shard for task_shards in shards_by_task for shard in task_shards]
    # The output must have every input row, so a malformed row stops the run before any inference.
    for shard in shards:
        if shard.read_error:
            raise UserError(shard.read_error)
    return shards


def _format_output_path(file_index: int) -> str:
    return f"scores/part-{file_index:06}.parquet"
