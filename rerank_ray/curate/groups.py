"""Hashes of the values in a source's `group` column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.formats.tables import CELL_FORMATS
from rerank_ray.text import minhash
from rerank_ray.text.unicode import as_texts


class GroupHasher:
    """Hashes the consecutive batches of one file. A merged cell has its value only in its first row."""

    def __init__(self, file_format: str) -> None:
        self._fills_blank_cells = file_format in CELL_FORMATS
        self._last_hash = np.zeros(1, np.uint64)  # a merged cell may continue in the next batch

    def hash_batch(self, column: pa.Array) -> np.ndarray:
        """Return the hash of each row's group, or 0 if it has none."""
        groups = pc.utf8_trim_whitespace(as_texts(column))
        has_group = pc.not_equal(groups, "").to_numpy(zero_copy_only=False)
        hashes = minhash.compute_sketch(groups, 0).lowercase_hash
        if not self._fills_blank_cells:
            return np.where(has_group, hashes, 0)
        given_hashes = np.concatenate([self._last_hash, hashes[has_group]])
        self._last_hash = given_hashes[-1:]
        return given_hashes[np.cumsum(has_group)]
