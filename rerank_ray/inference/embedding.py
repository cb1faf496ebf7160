"""Embed texts into Arrow files, with one worker pool for all requests."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import compute_offsets
from rerank_ray.inference.model_spec import ModelSpec
from rerank_ray.inference.worker_pool import InferenceTask, partition_rows, run_inference
from rerank_ray.model.protocols import LoadedModel, TextEmbedder
from rerank_ray.runtime.worker_request import WorkerRequest
from rerank_ray.storage import filesystem
from rerank_ray.storage.sharded_column import ShardedColumn


class EmbeddingResult(NamedTuple):
    vectors: ShardedColumn  # reads the column `vector` instead of `text`
    elapsed_seconds: float
    truncated_count: int


def embed_texts(
    model: ModelSpec,
    requests: Mapping[tuple[str, str], tuple[ShardedColumn, np.ndarray]],
    scratch_directory: str,
    progress_label: str,
    worker_request: WorkerRequest,
) -> dict[tuple[str, str], EmbeddingResult]:
    """Embed the given rows of each request's texts. Vector `i` of a result belongs to the request's `rows[i]`.

    A request's key is a name and a side, `query` or `passage`.
    """
    inference_tasks: list[InferenceTask[None]] = []
    shard_urls = []
    task_slices = {}
    for (name, side), (texts, rows) in requests.items():
        first_task_index = len(inference_tasks)
        for task_rows in partition_rows(rows):
            url = f"{scratch_directory}/vectors-{len(inference_tasks)}.arrow"
            shard_urls.append(url)
            embed_shard = functools.partial(_write_vector_shard, texts.select_shards(task_rows), task_rows, side, url)
            inference_tasks.append(InferenceTask(embed_shard, len(task_rows)))
        task_slices[name, side] = slice(first_task_index, len(inference_tasks))

    task_results = run_inference(model, inference_tasks, progress_label, "texts", worker_request)

    results = {}
    for key, task_slice in task_slices.items():
        shard_offsets = compute_offsets([task.item_count for task in inference_tasks[task_slice]])
        results[key] = EmbeddingResult(
            vectors=ShardedColumn(shard_urls[task_slice], shard_offsets, "vector"),
            elapsed_seconds=sum(result.elapsed_seconds for result in task_results[task_slice]),
            truncated_count=sum(result.truncated_count for result in task_results[task_slice]),
        )
    return results


def to_matrix(vectors: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert fixed-size lists to a matrix with one row per vector."""
    if isinstance(vectors, pa.ChunkedArray):
        vectors = vectors.combine_chunks()
    return vectors.flatten().to_numpy().reshape(len(vectors), -1)


def read_vectors(vectors: ShardedColumn, rows: np.ndarray) -> np.ndarray:
    return to_matrix(vectors.take(rows))


def _write_vector_shard(texts: ShardedColumn, rows: np.ndarray, side: str, url: str, model: LoadedModel) -> None:
    assert isinstance(model, TextEmbedder)
    vectors = model.embed(texts.take(rows).to_pylist(), side)
    vector_column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    filesystem.write_arrow(url, pa.table({"vector": vector_column}))
