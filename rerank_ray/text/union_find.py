"""Connected components of rows. Edges are [2, edges] arrays of row indices."""

from collections.abc import Iterable

import numpy as np

from rerank_ray.text.unicode import kernel


def build_equal_key_edges(keys: np.ndarray) -> np.ndarray:
    """Return edges that chain the rows of each key. `keys` must be 64-bit hashes."""
    # Most keys are unique, and a bitmap rules out nearly all of those much faster than sorting does.
    bitmap = np.zeros(1 << (len(keys) // 2).bit_length(), np.uint64)
    may_repeat = np.empty(len(keys), bool)
    _mark_repeated_keys(np.require(keys, np.uint64, ["C", "W"]), bitmap, may_repeat)
    rows = np.flatnonzero(may_repeat)
    rows = rows[np.argsort(keys[rows])]
    sorted_keys = keys[rows]
    equal_indices = np.flatnonzero(sorted_keys[1:] == sorted_keys[:-1])
    return np.stack([rows[equal_indices], rows[equal_indices + 1]])


def find_component_roots(row_count: int, edge_batches: Iterable[np.ndarray]) -> np.ndarray:
    """Return, for each row, the lowest row index in its connected component."""
    parents = np.arange(row_count)
    for edges in edge_batches:
        _union_edges(parents, np.array(edges, np.int64, order="C"))
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents


def build_spanning_edges(roots: np.ndarray) -> np.ndarray:
    """Return a minimal set of edges that gives the components of `roots`."""
    rows = np.flatnonzero(roots != np.arange(len(roots)))
    return np.stack([rows, roots[rows]])


@kernel
def _mark_repeated_keys(keys: np.ndarray, bitmap: np.ndarray, may_repeat: np.ndarray) -> None:
    """Set `may_repeat` for every key that repeats. A collision in `bitmap` gives a false positive.

    A key has two bits in one word: its first occurrence sets the low one, and its second the one 32 bits higher.
    """
    mask = np.uint64(len(bitmap) - 1)
    for key in keys:
        word_index = (key >> np.uint64(24)) & mask
        bit = np.uint64(1) << (key >> np.uint64(59))
        bitmap[word_index] |= bit | ((bitmap[word_index] & bit) << np.uint64(32))
    for row, key in enumerate(keys):
        word = bitmap[(key >> np.uint64(24)) & mask]
        may_repeat[row] = (word >> (np.uint64(32) + (key >> np.uint64(59)))) & np.uint64(1)


@kernel
def find_root(parents: np.ndarray, row: int) -> int:
    """Return the root of `row`, with path halving."""
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


@kernel
def union_rows(parents: np.ndarray, first_row: int, second_row: int) -> None:
    """Merge the components of two rows under the lower of their roots."""
    first_root, second_root = find_root(parents, first_row), find_root(parents, second_row)
    parents[max(first_root, second_root)] = min(first_root, second_root)


@kernel
def _union_edges(parents: np.ndarray, edges: np.ndarray) -> None:
    for edge_index in range(edges.shape[1]):
        union_rows(parents, edges[0, edge_index], edges[1, edge_index])
