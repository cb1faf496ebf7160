"""Operations on NumPy arrays and Arrow tables that several packages need."""

import numpy as np
import pyarrow as pa


def compute_offsets(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Return the start of each segment, followed by the total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def expand_spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` over all spans."""
    offsets = compute_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def combine_indices(major_indices: np.ndarray, minor_indices: np.ndarray) -> np.ndarray:
    """Return one int64 key per pair of indices, which sorts as the pair does. A minor index must fit 32 bits."""
    return (major_indices << 32) + minor_indices


def rank_within_groups(group_ids: np.ndarray, *sort_keys: np.ndarray) -> np.ndarray:
    """Return each row's 0-based rank in its group. The last of `sort_keys` is the primary key."""
    order = np.lexsort((*sort_keys, group_ids))
    sorted_ids = group_ids[order]
    indices = np.arange(len(order))
    is_group_start = np.ones(len(order), bool)
    is_group_start[1:] = sorted_ids[1:] != sorted_ids[:-1]
    group_starts = np.maximum.accumulate(np.where(is_group_start, indices, 0))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = indices - group_starts
    return ranks


def standardize_within_groups(group_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each value's float64 z-score in its group, by the population standard deviation; 0 in a constant group.

    `group_indices` are non-negative, in any order.
    """
    group_sizes = np.bincount(group_indices)
    # Shifting by a member of the group makes a constant group exactly 0, which subtracting a rounded mean would not.
    group_members = np.zeros(len(group_sizes))
    group_members[group_indices] = values
    deviations = values - group_members[group_indices]

    def compute_group_means(row_values: np.ndarray) -> np.ndarray:
        return np.bincount(group_indices, row_values)[group_indices] / group_sizes[group_indices]

    deviations -= compute_group_means(deviations)
    standard_deviations = np.sqrt(compute_group_means(deviations**2))
    return np.divide(deviations, standard_deviations, out=np.zeros_like(deviations), where=standard_deviations != 0)


def replace_column(table: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)
