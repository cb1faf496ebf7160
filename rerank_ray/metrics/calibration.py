"""The calibration error of probabilities, and the decisions that a threshold makes about entire queries."""

from collections.abc import Mapping

import numpy as np

BIN_COUNT = 10


def sum_errors_by_bin(probabilities: np.ndarray, is_positive: np.ndarray) -> dict[int, float]:
    """Return the signed error in each of `BIN_COUNT` bins of equal width. Those of separate rows can be added."""
    bin_indices = np.minimum((probabilities * BIN_COUNT).astype(int), BIN_COUNT - 1)
    return dict(enumerate(np.bincount(bin_indices, probabilities - is_positive).tolist()))


def compute_calibration_error(errors_by_bin: Mapping[int, float], row_count: int) -> float:
    """Return the expected calibration error (ECE)."""
    return sum(map(abs, errors_by_bin.values())) / row_count


def find_answers(query_indices: np.ndarray, is_accepted: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """For each query that has a positive, return whether it has an accepted row."""
    return np.isin(np.unique(query_indices[is_positive]), query_indices[is_accepted])


def find_abstentions(query_indices: np.ndarray, is_accepted: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """For each query that has a negative, return whether it has no accepted row once the positives are removed."""
    return np.isin(np.unique(query_indices[~is_positive]), query_indices[is_accepted & ~is_positive], invert=True)
