"""Distribute the fragments of the sources' files over Ray tasks."""

from rerank_ray.curate.sources import SourceReadTask
from rerank_ray.storage import filesystem

LARGE_FILE_BYTES = 32 << 20
MAX_BATCH_BYTES = 8 << 20
MIN_BATCHES_PER_CPU = 2


def batch_small_files(read_tasks: list[SourceReadTask], cpu_count: int) -> list[list[SourceReadTask]]:
    """Group consecutive small files, since a task and its partition cost far more than a small file's rows."""
    max_file_count = len(read_tasks) // (MIN_BATCHES_PER_CPU * cpu_count)
    if max_file_count < 2:
        return [[task] for task in read_tasks]
    batches: list[list[SourceReadTask]] = []
    batch_bytes = 0
    # Partitions are sorted by their first row, so any other order would make the output depend on `cpu_count`.
    for task in sorted(read_tasks, key=lambda task: (task.file_index, task.piece.row_offset)):
        file_bytes = filesystem.get_file_size(task.piece.url) or MAX_BATCH_BYTES
        if not batches or batch_bytes + file_bytes > MAX_BATCH_BYTES or len(batches[-1]) == max_file_count:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(task)
        batch_bytes += file_bytes
    return batches


def choose_read_options(batches: list[list[SourceReadTask]], cpu_count: int) -> dict[str, float]:
    """Return the Ray options of the read tasks."""
    tables = (batch[0].piece.table for batch in batches)
    is_read_bound = len(batches) < MIN_BATCHES_PER_CPU * cpu_count and any(
        table.format != "parquet" and (filesystem.get_file_size(table.url) or 0) > LARGE_FILE_BYTES for table in tables
    )
    if is_read_bound and cpu_count > 1:
        # A different CPU request stops Ray Data from fusing the read with the rest, so one large file uses every core.
        return {"num_cpus": 0.99}
    return {}
