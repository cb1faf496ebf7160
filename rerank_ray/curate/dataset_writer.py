"""The last pass: write each split's Parquet files, and collect statistics of the kept rows."""

import numpy as np
import pyarrow as pa

from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.partitions import SIDES, Partition
from rerank_ray.curate.rejects import RowCounts, write_rejected_rows
from rerank_ray.curate.settings import SPLITS
from rerank_ray.curate.split_assignment import REJECT_REASON_BY_STATUS
from rerank_ray.curate.statistics import DatasetStatistics, ExampleRow
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT

ROWS_PER_SHARD = 200_000
MAX_EXAMPLE_LENGTH = 300


def write_shard(
    shard_index: int, partitions: list[Partition], row_status: np.ndarray, context: CurationContext
) -> tuple[RowCounts, DatasetStatistics]:
    """Write the kept rows of `partitions` to one file per split, and the newly dropped rows to `rejected/`."""
    rows = pa.concat_tables(partition.read_text() for partition in partitions)
    key_columns = ["source", "positive", "pair", "query_length", "passage_length"]
    keys = pa.concat_tables(partition.read_keys(key_columns) for partition in partitions)
    source_indices = keys["source"].to_numpy()
    classes = keys["positive"].to_numpy()
    pair_hashes = keys["pair"].to_numpy()
    local_status = np.concatenate([partition.slice_rows(row_status) for partition in partitions])

    counts = RowCounts()
    for status, reason in REJECT_REASON_BY_STATUS.items():
        row_mask = local_status == status
        if row_mask.any():
            reasons = pa.repeat(pa.scalar(reason, TEXT), int(row_mask.sum()))
            counts += write_rejected_rows(rows.filter(row_mask).append_column("reason", reasons), context)

    statistics = DatasetStatistics()
    for split_index, split in enumerate(SPLITS):
        row_mask = local_status == split_index
        if not row_mask.any():
            continue
        source_names = pa.array(context.source_names, TEXT).take(source_indices[row_mask])
        split_rows = rows.select(["query", "passage", "label"]).filter(row_mask).append_column("source", source_names)
        relative_path = f"dataset/{split}/part-{shard_index:05}.parquet"
        write_parquet(f"{context.directories.staging_directory}/{relative_path}", split_rows)
        counts.output_files.append(relative_path)

        strata = 2 * source_indices[row_mask] + classes[row_mask]
        for stratum in np.unique(strata).tolist():
            source_index, label = divmod(stratum, 2)
            stratum_indices = np.flatnonzero(strata == stratum)
            statistics.row_counts[source_index, split_index, label] = len(stratum_indices)
            if split == "train":
                example = _select_example(split_rows, pair_hashes[row_mask], stratum_indices)
                statistics.examples[source_index, label] = example

    is_kept = local_status < len(SPLITS)
    for side in SIDES:
        lengths, frequencies = np.unique(keys[f"{side}_length"].to_numpy()[is_kept], return_counts=True)
        statistics.length_counts[side].update(dict(zip(lengths.tolist(), frequencies.tolist(), strict=True)))
    return counts, statistics


def _select_example(rows: pa.Table, pair_hashes: np.ndarray, candidate_indices: np.ndarray) -> ExampleRow:
    index = candidate_indices[pair_hashes[candidate_indices].argmin()]
    (row,) = rows.slice(index, 1).to_pylist()
    return ExampleRow(int(pair_hashes[index]), row["query"][:MAX_EXAMPLE_LENGTH], row["passage"][:MAX_EXAMPLE_LENGTH])
