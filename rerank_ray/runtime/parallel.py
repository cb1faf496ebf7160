"""Run plain functions on Ray. Work items and small results pass through the driver; bulk data stays on the workers."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle

from rerank_ray.console import progress
from rerank_ray.runtime import ray_internals
from rerank_ray.storage import shared_paths

MAX_BLOCK_BYTES = 32 << 20
# With these options, `map_batches` passes each block unsplit and uncopied.
BLOCK_BATCH_OPTIONS = {"batch_size": None, "batch_format": "pyarrow", "zero_copy_batch": True}


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection while importing torch or loading a model.

    Both create many long-lived objects, and scanning them takes a fifth of the time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def pack_values(*values: object) -> pa.Table:
    """Return a block with one pickled value per row."""
    return pa.table({"value": pa.array([cloudpickle.dumps(value) for value in values], pa.large_binary())})


def unpack_values(block: pa.Table) -> list[Any]:
    if len(block) == 0:
        return []
    return [cloudpickle.loads(value) for value in block["value"].to_pylist()]


def create_dataset(items: Sequence[object]) -> ray.data.Dataset:
    """Return a dataset with one block, and therefore one task, per item."""
    # `from_arrow` would run a task for each block's metadata.
    rows = [{"value": cloudpickle.dumps(item)} for item in items]
    dataset = ray.data.from_items(rows, override_num_blocks=max(len(rows), 1))
    ray_internals.configure_dataset(dataset, MAX_BLOCK_BYTES)
    return dataset


def read_tables[Item](
    read_function: Callable[[Item], Iterator[pa.Table]], items: Sequence[Item], **map_options: object
) -> ray.data.Dataset:
    """Return a dataset of the non-empty tables that `read_function` yields for each item."""
    check_shared_paths = shared_paths.make_shared_path_check()

    def read_item(block: pa.Table) -> Iterator[pa.Table]:
        check_shared_paths()
        for item in unpack_values(block):
            for table in read_function(item):
                if len(table) > 0:
                    yield table

    dataset = create_dataset(items)
    if not map_options:
        # Fused with the next operator, these tasks put little in the object store, so backpressure only idles cores.
        ray_internals.disable_backpressure(dataset)
    return dataset.map_batches(read_item, **BLOCK_BATCH_OPTIONS, **map_options)


def map_blocks[Value](dataset: ray.data.Dataset, function: Callable[[pa.Table], Value]) -> Iterator[Value]:
    """Apply `function` to each non-empty block, and return the results in no fixed order."""
    check_shared_paths = shared_paths.make_shared_path_check()

    def process_block(block: pa.Table) -> pa.Table:
        check_shared_paths()
        if len(block) == 0:
            return pack_values()
        return pack_values(function(block))

    return iter_results(dataset.map_batches(process_block, **BLOCK_BATCH_OPTIONS))


def map_groups[Value](
    dataset: ray.data.Dataset, key_column: str, function: Callable[[pa.Table], Value]
) -> Iterator[Value]:
    """Apply `function` to each group of rows with the same `key_column`, and return the results in no fixed order."""
    check_shared_paths = shared_paths.make_shared_path_check()

    def process_group(group: pa.Table) -> pa.Table:
        check_shared_paths()
        return pack_values(function(group))

    return iter_results(dataset.groupby(key_column).map_groups(process_group, batch_format="pyarrow"))


def iter_results(dataset: ray.data.Dataset) -> Iterator[Any]:
    """Execute a dataset whose blocks come from `pack_values`, and yield the values as they arrive."""
    # Prefetching would hold back each block until the next one is ready.
    for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from unpack_values(block)


def map_items[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], label: str, unit: str = "parts"
) -> list[Value]:
    """Apply `function` to each item, and return the results in order. `label` and `unit` go in the progress line."""
    if not items:
        return []

    def process_item(indexed_item: tuple[int, Item]) -> Iterator[pa.Table]:
        index, item = indexed_item
        yield pack_values((index, function(item)))

    results_by_index = {}
    with progress.ProgressReporter(label, len(items), unit) as reporter:
        for index, result in iter_results(read_tables(process_item, list(enumerate(items)))):
            results_by_index[index] = result
            reporter.advance(1)
    return [results_by_index[index] for index in range(len(items))]


def submit_task(function: Callable[..., object], *arguments: object, num_returns: int = 1) -> Any:
    """Run `function` as one Ray task, for a step over keys whose result should not pass through the driver.

    Returns an ObjectRef, or a list of them if `num_returns` is greater than 1.
    """
    remote_function = _run_task.options(num_returns=num_returns, name=function.__name__)
    return remote_function.remote(shared_paths.make_shared_path_check(), function, *arguments)


def iter_task_results[Value](
    function: Callable[..., Value], items: Sequence[object], *shared_arguments: object
) -> Iterator[tuple[int, Value]]:
    """Run `function(item, *shared_arguments)` in a task for each item. Yield each item's index and result when ready.

    Unlike a dataset's function, a task receives an ObjectRef among `shared_arguments` as its value, without a copy.
    """
    index_by_ref = {submit_task(function, item, *shared_arguments): index for index, item in enumerate(items)}
    while index_by_ref:
        (ready_ref,), _ = ray.wait(list(index_by_ref))
        yield index_by_ref.pop(ready_ref), ray.get(ready_ref)


def map_in_tasks[Value](
    function: Callable[..., Value], items: Sequence[object], *shared_arguments: object, label: str | None = None
) -> list[Value]:
    """Return the results of `iter_task_results` in order. With `label` and several items, report the progress."""
    results_by_index = {}
    is_reported = label and len(items) > 1
    with progress.ProgressReporter(label or "", len(items), "parts") if is_reported else nullcontext() as reporter:
        for index, result in iter_task_results(function, items, *shared_arguments):
            results_by_index[index] = result
            if reporter:
                reporter.advance(1)
    return [results_by_index[index] for index in range(len(items))]


def map_partitions[Item, Value](
    read_function: Callable[[Item], Iterator[tuple[pa.Table, np.ndarray]]],
    items: Sequence[Item],
    schema: pa.Schema,
    function: Callable[[int, pa.Table], Value],
    partition_count: int,
) -> list[Value]:
    """Shuffle rows, and return `function` of each partition's index and rows, even if it has none.

    `read_function` yields tables of `schema`, each with its rows' partition indices.
    """

    def read_item(item: Item) -> Iterator[pa.Table]:
        for table, partition_indices in read_function(item):
            yield table.append_column("partition", pa.array(partition_indices, pa.int32()))

    def process_group(rows: pa.Table) -> tuple[int, Value]:
        index = rows["partition"][0].as_py()
        return index, function(index, rows.select(schema.names))

    def process_partition(index: int, partition_items: Sequence[Item]) -> Value:
        tables = [table for item in partition_items for table, _ in read_function(item)]
        return function(index, pa.concat_tables([schema.empty_table(), *tables]))

    if partition_count == 1 and len(items) == 1:  # a shuffle has a fixed cost of about a second
        return map_in_tasks(process_partition, [0], items)
    results = dict(map_groups(read_tables(read_item, items), "partition", process_group)) if items else {}
    empty_indices = [index for index in range(partition_count) if index not in results]
    results.update(zip(empty_indices, map_in_tasks(process_partition, empty_indices, []), strict=True))
    return [results[index] for index in range(partition_count)]


def wait_until_ready(object_ref: ray.ObjectRef) -> ray.ObjectRef:
    """Wait for `object_ref` without fetching it, and return it.

    Call this before starting tasks that read it: a task that blocks on it makes Ray start another worker process.
    """
    ray.wait([object_ref], fetch_local=False)
    return object_ref


@ray.remote
def _run_task(check_shared_paths: Callable[[], None], function: Callable[..., object], *arguments: object) -> object:
    check_shared_paths()
    return function(*arguments)
