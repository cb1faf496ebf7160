"""Runs and qrels as lines of fields: TREC's formats, and the shorter ones of MS MARCO, Tevatron and ColBERT."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.errors import UserError
from rerank_ray.formats.line_reader import LINE_TOO_LONG_MESSAGE, UNDECODABLE_PATTERN, read_lines
from rerank_ray.formats.text_encoding import Encoding
from rerank_ray.formats.value_conversion import NUMBER_PATTERN, TEXT, parse_number
from rerank_ray.storage import filesystem

FileType = Literal["run", "qrels"]

# The fields of a line, in order of preference. A file may name them in a header line.
_LINE_FORMATS = {
    "run": (
        "query Q0 document rank score tag",
        "query Q0 document rank score",
        "query document rank score",
        "query document rank-or-score",
        "query document rank",
        "query document score",
    ),
    "qrels": ("query 0 document integer-grade", "query document integer-grade", "query document"),
}
_VALUE_FIELDS = ("score", "rank-or-score", "rank", "integer-grade")  # the first one that a format has is read
_PATTERN_BY_FIELD = {"0": rf"Q0|{NUMBER_PATTERN}"} | dict.fromkeys(_VALUE_FIELDS, NUMBER_PATTERN)
PAIR_SCHEMA = pa.schema({"query": TEXT, "document": TEXT, "score": pa.float64()})
LINES_PER_TABLE = 500_000
_ESCAPED_WHITESPACE_PATTERN = re.compile("%(?:20|09|0A|C2%A0)")


class LineFormat(NamedTuple):
    field_names: list[str]
    separator: str | None  # None is any whitespace
    has_header: bool = False


def detect_line_format(url: str, file_type: FileType, encoding: Encoding) -> LineFormat | None:
    """Return the format that the first lines of `url` have, or None if they have none of those of `file_type`."""
    first_lines = [line or "" for _, line in itertools.islice(_read_data_lines(url, encoding), 2)] or [""]
    header = " ".join(first_lines[0].split())
    has_header = header in _LINE_FORMATS[file_type]
    data_lines = first_lines[-1:] if has_header else first_lines
    line = data_lines[0]
    for format_text in [header] if has_header else _LINE_FORMATS[file_type]:
        field_names = format_text.split()
        # Ids may contain spaces if tabs separate them. Only TREC's long formats mix both as separators.
        separators: list[str | None] = ["\t"] if "\t" in line else []
        if len(field_names) > 3 or not re.search(r'[\t,;|"]', line):
            separators.append(None)
        for separator in separators:
            # One line in a short format may be a title, such as "Export 2024".
            sample_lines = data_lines if len(field_names) < 4 else [line]
            if all(_matches_format(_split_fields(text, separator), field_names) for text in sample_lines):
                return LineFormat(field_names, separator, has_header)
    return None


def _matches_format(fields: list[str], field_names: list[str]) -> bool:
    if field_names[-1] == "tag":  # it may contain spaces
        fields = fields[: len(field_names)]
    if len(fields) != len(field_names) or fields[0].startswith(("{", "[", '"')):
        return False
    if len(fields) == 2:  # there is no number that would distinguish data from a header
        return any(re.search(r"\d", field) for field in fields)
    named_fields = zip(field_names, fields, strict=True)
    return all(re.fullmatch(_PATTERN_BY_FIELD.get(name, ".+"), field) for name, field in named_fields)


def _split_fields(line: str, separator: str | None) -> list[str]:
    return [field.strip() for field in line.strip().split(separator)] if separator else line.split()


def _read_data_lines(url: str, encoding: Encoding) -> Iterator[tuple[int, str | None]]:
    for line_number, line in enumerate(read_lines(url, encoding), 1):
        if line is None or not (line.isspace() or line.startswith("#")):
            yield line_number, line


def read_file(url: str, file_type: FileType, encoding: Encoding = "utf-8") -> pa.Table:
    return pa.concat_tables([PAIR_SCHEMA.empty_table(), *iter_tables(url, file_type, encoding)])


def iter_tables(url: str, file_type: FileType, encoding: Encoding = "utf-8") -> Iterator[pa.Table]:
    """Yield the columns `query`, `document` and `score`. As in trec_eval, a rank beside a score is ignored.

    A rank alone becomes a negative score. A judgment without a grade has the grade 1.
    """
    default_format = LineFormat(_LINE_FORMATS[file_type][0].split(), None)
    line_format = detect_line_format(url, file_type, encoding) or default_format
    tables: Iterable[pa.Table] = _parse_tables(url, encoding, line_format, file_type)
    value_name = _find_value_field(line_format.field_names)
    are_ranks = value_name == "rank"
    if value_name == "rank-or-score":  # a part of the file could suggest the opposite of the whole
        tables = list(tables)
        run = pa.concat_tables([PAIR_SCHEMA.empty_table(), *tables])
        are_ranks = _are_ranks(run["query"].combine_chunks(), run["score"].to_numpy(), url)
    for table in tables:
        yield table.set_column(2, "score", pc.negate(table["score"])) if are_ranks else table


def _parse_tables(url: str, encoding: Encoding, line_format: LineFormat, file_type: FileType) -> Iterator[pa.Table]:
    lines = itertools.islice(_read_data_lines(url, encoding), int(line_format.has_header), None)
    while len(table := _parse_lines(itertools.islice(lines, LINES_PER_TABLE), line_format, file_type, url)):
        yield table


def _find_value_field(field_names: list[str]) -> str | None:
    return next((name for name in _VALUE_FIELDS if name in field_names), None)


def _parse_lines(
    lines: Iterable[tuple[int, str | None]], line_format: LineFormat, file_type: FileType, url: str
) -> pa.Table:
    field_names, separator, _ = line_format
    document_index = field_names.index("document")
    value_name = _find_value_field(field_names)
    value_index = field_names.index(value_name) if value_name else None
    is_trec_run = "Q0" in field_names  # its tag is optional, and may contain spaces

    query_ids, document_ids, values = [], [], []
    for line_number, line in lines:
        fields = _split_fields(line or "", separator)
        value = math.nan
        if len(fields) == len(field_names) or (is_trec_run and len(fields) >= 5):
            value = 1.0 if value_index is None else parse_number(fields[value_index])
        is_valid = value.is_integer() if file_type == "qrels" else not math.isnan(value)
        if not is_valid or UNDECODABLE_PATTERN.search(line or ""):
            excerpt = (line or LINE_TOO_LONG_MESSAGE)[:100]
            raise UserError(f"{url}, line {line_number}: expected `{' '.join(field_names)}`, found {excerpt!r}")
        query_ids.append(fields[0])
        document_ids.append(fields[document_index])
        values.append(value)

    return pa.table([query_ids, document_ids, values], schema=PAIR_SCHEMA)


def _are_ranks(queries: pa.Array, values: np.ndarray, url: str) -> bool:
    """Return whether `values` are ranks and not scores. Raise UserError if they and the line order disagree."""
    query_codes = queries.dictionary_encode().indices.to_numpy()
    line_order = np.argsort(query_codes, kind="stable")
    is_same_query = np.diff(query_codes[line_order]) == 0
    steps = np.diff(values[line_order])[is_same_query]
    is_ascending = bool((steps > 0).any() and (steps >= 0).all())
    is_descending = bool((steps < 0).any() and (steps <= 0).all())

    are_positions = bool((values >= 0).all() and (values == np.round(values)).all())
    sorted_values = values[np.lexsort((values, query_codes))]
    first_values = sorted_values[np.concatenate([[True], ~is_same_query])]
    count_from_one = (first_values <= 1).all() and (np.diff(sorted_values)[is_same_query] == 1).all()

    if is_ascending and are_positions:
        return True
    if are_positions and count_from_one and not is_descending:
        return True
    if not is_ascending and (not are_positions or (is_descending and not count_from_one)):
        return False
    raise UserError(
        f"{url}: its third field may be a rank or a score. Add the first line `query document rank` "
        "if the lowest value is the best, or `query document score` if the highest is."
    )


def write_run(
    url: str,
    query_ids: pa.Array | pa.ChunkedArray,
    document_ids: pa.Array | pa.ChunkedArray,
    ranks: pa.Array | pa.ChunkedArray,
    scores: pa.Array | pa.ChunkedArray,
    tag: str,
) -> None:
    """Write a run file. Each score has the fewest digits that round-trip."""
    lines = pc.binary_join_element_wise(
        _escape_ids(query_ids),
        pa.scalar("Q0", TEXT),
        _escape_ids(document_ids),
        ranks.cast(TEXT),
        scores.cast(TEXT),
        pa.scalar(f"{tag}\n", TEXT),
        pa.scalar(" ", TEXT),  # the separator
    )
    filesystem.write_text(url, "".join(lines.to_pylist()))


def _escape_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if not pc.any(pc.match_substring_regex(ids, r"[\s\pZ\pC]")).as_py():
        return ids
    return pa.array(map(escape_id, ids.to_pylist()), TEXT)


def escape_id(record_id: str) -> str:
    """Percent-encode whitespace, which the format cannot represent within an id."""
    return re.sub(r"\s", lambda match: quote(match[0]), record_id)


def unescape_id(record_id: str) -> str:
    return _ESCAPED_WHITESPACE_PATTERN.sub(lambda match: unquote(match[0]), record_id)
