"""Hashes of whole texts. They are stored as the keys of teacher scores, so they must not change."""

import numpy as np
import pyarrow as pa
import xxhash


def hash_texts(texts: pa.Array | pa.ChunkedArray, seed: int = 0) -> np.ndarray:
    """Return the 64-bit XXH3 hash of each text."""
    encoded_texts = texts.cast(pa.large_binary()).to_pylist()
    return np.array([xxhash.xxh3_64_intdigest(text, seed) for text in encoded_texts], np.uint64)
