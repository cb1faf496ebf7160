"""Lookup tables of code point properties, and access to Arrow's UTF-8 buffers, for the Numba kernels."""

import functools
import unicodedata

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray import numba_cache
from rerank_ray.text.languages import SCRIPT_RANGES

type TextColumn = pa.Array | pa.ChunkedArray | list[str]

TABLE_SIZE = 0x32400  # past the last Han character; higher code points are classed as SYMBOL
# Character classes. The kernels rely on the order: digits and letters are >= DIGIT, and letters are >= LETTER.
SYMBOL, SPACE, CONTROL, MARK, DIGIT, LETTER = range(6)
CLASS_BY_SCRIPT = {script: LETTER + 1 + index for index, script in enumerate(SCRIPT_RANGES)}
LATIN = CLASS_BY_SCRIPT["latin"]
HAN = CLASS_BY_SCRIPT["han"]
THAI = CLASS_BY_SCRIPT["thai"]
JOINERS = (0x200C, 0x200D)  # invisible, but Persian spelling and emoji need them

kernel = numba_cache.njit()
inline = numba.njit(inline="always")


@functools.cache
def get_class_table() -> np.ndarray:
    """Return the character class of each code point below `TABLE_SIZE`."""
    categories = np.array([unicodedata.category(chr(code_point)) for code_point in range(TABLE_SIZE)])
    major_categories = categories.astype("U1")
    class_table = np.full(TABLE_SIZE, SYMBOL, np.uint8)
    class_table[major_categories == "Z"] = SPACE
    class_table[(categories == "Cc") | (categories == "Cf")] = CONTROL
    class_table[major_categories == "M"] = MARK
    class_table[major_categories == "N"] = DIGIT
    class_table[major_categories == "L"] = LETTER
    for script, ranges in SCRIPT_RANGES.items():
        for first, last in ranges:
            block = class_table[first : last + 1]
            block[block == LETTER] = CLASS_BY_SCRIPT[script]
    class_table[[*range(0x09, 0x0E), *range(0x1C, 0x20), 0x85]] = SPACE  # control characters that are whitespace
    class_table[0xFFFD] = CONTROL  # the replacement character
    class_table[list(JOINERS)] = MARK
    return class_table


@functools.cache
def get_lowercase_table() -> np.ndarray:
    """Return the lowercase form of each code point below `TABLE_SIZE`.

    The mapping is Arrow's, so that the kernels and `utf8_lower` agree on which texts are equal.
    """
    code_points = np.arange(TABLE_SIZE, dtype=np.uint32)
    code_points[0xD800:0xE000] = 0  # surrogates cannot be decoded
    lowercase_text = pc.utf8_lower(pa.scalar(code_points.tobytes().decode("utf-32-le"))).as_py()
    return np.frombuffer(lowercase_text.encode("utf-32-le"), np.uint32)


def as_texts(column: TextColumn) -> pa.LargeStringArray:
    """Return `column` as one array, with "" for null. The 64-bit offsets allow more than 2 GB of text."""
    if isinstance(column, list):
        column = pa.array(column, pa.large_string())
    column = column.cast(pa.large_string())
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.fill_null("") if column.null_count else column


def get_utf8_buffers(column: TextColumn) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes and the offsets of `column`.

    Both are always read-only, because Numba would compile each kernel a second time for writable arrays.
    """
    texts = as_texts(column)
    _, offset_buffer, data_buffer = texts.buffers()
    data = np.frombuffer(data_buffer or b"", np.uint8)
    if len(texts) > 0:
        offsets = np.frombuffer(offset_buffer, np.int64, count=len(texts) + 1, offset=texts.offset * 8)
    else:
        offsets = np.zeros(1, np.int64)
    data.flags.writeable = False
    offsets.flags.writeable = False
    return data, offsets


def wrap_utf8_buffers(data: np.ndarray, offsets: np.ndarray) -> pa.LargeStringArray:
    """Return a string array over `data` and `offsets`, without copying them."""
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


@inline
def decode_code_point(data: np.ndarray, offset: int) -> tuple[int, int]:
    """Return the code point that starts at `data[offset]` and its width in bytes."""
    # Unsigned indices skip Numba's check for negative indices.
    lead_byte = np.int64(data[np.uint64(offset)])
    if lead_byte < 0x80:
        return lead_byte, 1  # type: ignore[return-value]
    if lead_byte < 0xE0:
        return ((lead_byte & 0x1F) << 6) | (data[np.uint64(offset + 1)] & 0x3F), 2
    width = 3 if lead_byte < 0xF0 else 4
    code_point = ((lead_byte & (0x7F >> width)) << 6) | (data[np.uint64(offset + 1)] & 0x3F)
    for byte_index in range(2, width):
        code_point = (code_point << 6) | (data[np.uint64(offset + byte_index)] & 0x3F)
    return code_point, width


@inline
def get_character_class(class_table: np.ndarray, code_point: int) -> int:
    return class_table[np.uint64(code_point)] if code_point < TABLE_SIZE else SYMBOL
