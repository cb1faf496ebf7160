"""Conversion of cell values to text columns and to numbers."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.formats.layouts import NO_VALUES, PASSAGE_TEXT_FIELDS, YES_VALUES
from rerank_ray.formats.line_reader import UNDECODABLE_PATTERN

# How a column is read:
#   scalar: one string per row.
#   list: a list of strings per row. In CSV and .xlsx files, a cell may contain a list literal.
#   verbatim_list: like `list`, but without parsing literals, for columns whose text is seldom meant as one.
#   nullable_list: like `list`, but a missing value is null and not an empty list.
#   raw: the file's own type.
Shape = Literal["scalar", "list", "verbatim_list", "nullable_list", "raw"]

TEXT = pa.large_string()
NUMBER_PATTERN = r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
YES_NO_LABELS = dict.fromkeys(YES_VALUES.split(), 1.0) | dict.fromkeys(NO_VALUES.split(), 0.0)

_LIST_SHAPES = ("list", "verbatim_list", "nullable_list")
_LIST_LITERAL_PATTERN = re.compile(r"""\[(['"].*['"]|\[*\{['"].*}]*|[-+\d.eE,\s]*)]|\{'text': .*}""", re.S)
# A string or a number. Group 2 is set if the next item follows without a comma, as in a printed NumPy array.
_LIST_ITEM_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.]++)(\s+(?=['"\d+-]))?""", re.S)
_MISSING_COMMA_PATTERN = re.compile(r"""['"]\s+['"]|^\[[^'",]*]$""")
_BOOLEAN_WORDS = {"true": 1.0, "false": 0.0, "истина": 1.0, "ложь": 0.0, "prawda": 1.0, "fałsz": 0.0}


def convert_values(
    values: Sequence[object], shape: Shape, parse_list_literals: bool = False
) -> tuple[pa.Array, dict[int, str]]:
    """Return `values` as a column, and an error message by row index for each value that had to be left null.

    Values of any type become text, because 1, 1.0 and "1" all occur in real files. `parse_list_literals` is for
    formats that can store a list only as text.
    """
    is_list = shape in _LIST_SHAPES
    if not is_list:
        try:
            return pa.array(values, None if shape == "raw" else TEXT), {}
        except pa.ArrowException, UnicodeError, OverflowError:
            pass  # fall back to converting value by value

    converted_values: list[list[str | None] | str | None] = []
    errors = {}
    for row_index, value in enumerate(values):
        try:
            if parse_list_literals and shape in ("list", "nullable_list"):
                value = parse_list_literal(value)
            converted_values.append(convert_value(value, shape))
        except ValueError as error:
            converted_values.append(None)
            errors[row_index] = str(error)
    return pa.array(converted_values, pa.large_list(TEXT) if is_list else TEXT), errors


def convert_value(value: object, shape: Shape) -> list[str | None] | str | None:
    if shape == "raw" and isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if shape in _LIST_SHAPES:
        if isinstance(value, dict):
            value = _unwrap_passage(value)
        if isinstance(value, list) and not _is_conversation(value):
            return [_convert_scalar(item) for item in value]
        if value in (None, ""):
            return None if shape == "nullable_list" else []
        return [_convert_scalar(value)]
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return _convert_scalar(value)


def parse_list_literal(value: object) -> object:
    """Parse a list, or SQuAD's `answers` dict, that pandas wrote into a cell. Return any other value unchanged."""
    if not (isinstance(value, str) and _LIST_LITERAL_PATTERN.fullmatch(value)):
        return value
    if _MISSING_COMMA_PATTERN.search(value):  # Python would concatenate adjacent strings
        value = _LIST_ITEM_PATTERN.sub(lambda match: f"{match[1]}," if match[2] else match[1], value)
    try:
        literal = ast.literal_eval(value)
    except ValueError, SyntaxError, RecursionError, MemoryError:
        raise ValueError("it looks like a list but cannot be read as one") from None
    return literal["text"] if isinstance(literal, dict) else literal


def _convert_scalar(value: object) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, list) and _is_conversation(value):
        contents = [message["content"] for message in value if message["role"] != "system"]
        value = contents[0] if len(contents) == 1 else contents
    if isinstance(value, dict):
        value = _unwrap_passage(value)
    if isinstance(value, list | dict):
        raise ValueError(f"a {type(value).__name__} stands where one value should")
    if isinstance(value, float):
        return None if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, str) and UNDECODABLE_PATTERN.search(value):
        raise ValueError("it holds bytes that are not text in this encoding")
    if value is None:
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_conversation(items: list[object]) -> bool:
    return bool(items) and all(isinstance(item, dict) and "role" in item and "content" in item for item in items)


def _unwrap_passage(fields: dict[str, object]) -> object:
    """Return the text of a passage object, after its title. Return `fields` if it has no text field."""
    text = next((fields[name] for name in PASSAGE_TEXT_FIELDS if name in fields), fields)
    title = fields.get("title")
    if isinstance(text, list) and isinstance(title, list):  # the datasets library stores one list per field
        return [_unwrap_passage({"title": title, "text": text}) for title, text in zip(title, text, strict=True)]
    return f"{title} {text}" if title and text and isinstance(text, str) else text


def cast_to_text(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column of any type as text. Nulls stay null, and nested values become JSON."""
    if pa.types.is_nested(column.type):
        return pa.array([convert_value(value, "raw") for value in column.to_pylist()], TEXT)
    column = column.cast(TEXT)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def parse_number(text: str | None) -> float:
    """Return the number in `text`, or NaN. A decimal comma and words for true and false are accepted."""
    text = unicodedata.normalize("NFKC", text or "").strip().casefold().replace("−", "-")
    if re.fullmatch(NUMBER_PATTERN, text):
        return float(text.replace(",", "."))
    return _BOOLEAN_WORDS.get(text, math.nan)


def normalize_word(text: str) -> str:
    """Return `text` in lower case, without spaces, underscores and dashes."""
    return re.sub(r"[\s_\ufeff-]+", "", text.casefold())


def normalize_label(label: object) -> float | str:
    """Normalize a label: 1, 1.0, "1", true and yes become equal, as do `Not entailment` and `not_entailment`."""
    number = parse_number(str(label))
    if math.isfinite(number):
        return number
    word = normalize_word(str(label))
    return YES_NO_LABELS.get(word, word or str(label).strip())


def map_distinct(
    column: pa.Array | pa.ChunkedArray, function: Callable[..., object], dtype: npt.DTypeLike = np.float64
) -> np.ndarray:
    """Return `function(value)` for each row of `column`, calling it once per distinct value."""
    distinct_values = pc.unique(column)
    value_indices = pc.index_in(column, distinct_values).to_numpy(zero_copy_only=False)
    results = np.array([function(value) for value in distinct_values.to_pylist()], dtype)
    return results[value_indices]
