"""Parse CSV and JSON Lines with Arrow's readers, for as long as a file has one regular record on each line.

Arrow repairs or rejects an irregular line differently from `csv_reader` and `json_reader`, and reports no line numbers.
So a pattern admits only blocks on which the readers agree, and those two continue from the first other block.
"""

import codecs
import functools
import json
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from rerank_ray.formats import line_reader
from rerank_ray.formats.value_conversion import TEXT, convert_values

_ARROW_BLOCK_BYTES = 32 << 20  # more than a block of this module, so that Arrow does not split one
MAX_COLUMN_COUNT = 100  # the pattern grows with it
_JSON_SCALAR = r'(?:"(?:[^"\\\r\n]|\\[^\r\n])*"|[\w.+-]+)'
_JSON_VALUE = rf"(?:{_JSON_SCALAR}|\[(?: *{_JSON_SCALAR} *,?)*\])"


class IrregularBlockError(Exception):
    """The rest of the file needs the line-by-line reader."""


def iter_csv_tables(
    url: str, encoding: str, separator: str, header: Sequence[str], has_header: bool
) -> Iterator[pa.Table]:
    """Yield the leading regular lines after the header, with a TEXT column for each cell position."""
    if not separator.isascii() or separator in ' "' or len(header) > MAX_COLUMN_COUNT:
        raise IrregularBlockError
    separator_pattern = _escape_bytes(separator)
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^" \r\n{separator_pattern}][^\r\n{separator_pattern}]*|)'
    names = [str(index) for index in range(len(header))]
    read_block = functools.partial(
        pyarrow.csv.read_csv,
        read_options=pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_ARROW_BLOCK_BYTES),
        parse_options=pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT)),
    )
    line_pattern = separator_pattern.join([cell] * len(header))
    for block_index, table in enumerate(_iter_tables(url, encoding, line_pattern, read_block)):
        if has_header and block_index == 0:
            table = table[1:]
        is_blank = [pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)) for column in table.columns]
        is_header = [pc.equal(column, name) for column, name in zip(table.columns, header, strict=True)]
        if any(pc.any(functools.reduce(pc.and_, masks)).as_py() for masks in (is_blank, is_header)):
            raise IrregularBlockError
        yield table


def iter_json_tables(url: str, encoding: str, keys: Sequence[str], selected_keys: Sequence[str]) -> Iterator[pa.Table]:
    """Yield `selected_keys` as TEXT, for the leading lines that are flat objects with no key other than `keys`."""
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=_ARROW_BLOCK_BYTES)
    read_block = functools.partial(pyarrow.json.read_json, read_options=options)
    for table in _iter_tables(url, encoding, _make_json_pattern(keys), read_block):
        columns = {
            key: _convert_json_column(table[key]) if key in table.column_names else pa.nulls(len(table), TEXT)
            for key in selected_keys
        }
        if any(column is None for column in columns.values()):
            raise IrregularBlockError
        yield pa.table(columns)


def count_json_characters(url: str, encoding: str, keys: Sequence[str], max_count: int) -> int:
    """Return the file's length, or at least `max_count`, if the lines so far are flat objects with only `keys`."""
    count = 0
    for block in _iter_matching_blocks(url, encoding, _make_json_pattern(keys)):
        count += pc.utf8_length(pa.array([block], pa.large_binary()).view(TEXT))[0].as_py()
        if count >= max_count:
            break
    return count


def _make_json_pattern(keys: Sequence[str]) -> str:
    if len(keys) > MAX_COLUMN_COUNT:
        raise IrregularBlockError
    spellings = {json.dumps(key, ensure_ascii=ensure_ascii) for key in keys for ensure_ascii in (True, False)}
    return rf"\{{(?: *(?:{'|'.join(map(_escape_bytes, sorted(spellings)))}) *: *{_JSON_VALUE} *,?)+\}}"


def _escape_bytes(text: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogatepass"))


def _iter_tables(
    url: str, encoding: str, line_pattern: str, read_block: Callable[[pa.BufferReader], pa.Table]
) -> Iterator[pa.Table]:
    for block in _iter_matching_blocks(url, encoding, line_pattern):
        try:
            table = read_block(pa.BufferReader(block))
            table.validate(full=True)
        except pa.ArrowInvalid:
            raise IrregularBlockError from None
        yield table


def _iter_matching_blocks(url: str, encoding: str, line_pattern: str) -> Iterator[bytes]:
    if codecs.lookup(encoding).name != "utf-8":
        raise IrregularBlockError
    for block in _iter_blocks(url):
        blocks = pa.array([block], pa.large_binary())
        is_regular = pc.match_substring_regex(blocks, rf"\A(?:{line_pattern}\r?\n)*\z")[0].as_py()
        if not is_regular or block.startswith(codecs.BOM_UTF8):  # Arrow would skip it
            raise IrregularBlockError
        yield block


def _iter_blocks(url: str) -> Iterator[bytes]:
    """Yield whole lines, each with a line feed."""
    read_size = line_reader.MAX_LINE_CHARACTERS // 4  # so that no line of a block is over that limit
    with line_reader.open_bytes(url) as file:
        remainder = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while data := file.read(read_size):
            lines, line_feed, remainder = (remainder + data).rpartition(b"\n")
            if len(remainder) > read_size:
                raise IrregularBlockError
            if line_feed:
                yield lines + line_feed
    if remainder:
        yield remainder.removesuffix(b"\n") + b"\n"


def _convert_json_column(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray | None:
    """Return None for a list, for texts that Arrow took for timestamps, and for integers that it may have changed."""
    if column.type in (pa.string(), pa.null(), pa.int64(), pa.bool_()):
        return column.cast(TEXT)
    if column.type != pa.float64() or (pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
        return None
    encoded = column.combine_chunks().dictionary_encode()
    texts, _ = convert_values(encoded.dictionary.to_pylist(), "scalar")
    if "-0" in texts.to_pylist():  # it may have been the integer, which has no sign
        return None
    return texts.take(encoded.indices)
