"""CSV and TSV parsing in which a stray quote invalidates at most its own line."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from rerank_ray.formats.column_mapping import LABEL_PATTERN
from rerank_ray.formats.line_reader import LINE_TOO_LONG_MESSAGE, MAX_LINE_CHARACTERS

# The first one wins a tie. The comma is last because it is the most likely to be part of a text or a number.
SEPARATORS = "\t;|,"
# The number of the record's first line, and its cells or an error message.
CellRecord = tuple[int, list[str] | str]
_AMBIGUOUS_QUOTES_MESSAGE = (
    "a quote on line {} closes only on line {}, but each of these lines resembles a row (remove the unmatched quotes, "
    "or, if they enclose one cell, save the table as .xlsx)"
)


def parse_records(lines: Iterable[str | None], separator: str, column_count: int = 0) -> Iterator[CellRecord]:
    """Yield the records in `lines`. After a quoting error, parsing resumes at the record's second line.

    `column_count` is 0 if unknown. Otherwise it distinguishes CSV quoting from quotes that are part of the text.
    """
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    numbered_lines = enumerate(lines, 1)
    retry_lines: deque[tuple[int, str | None]] = deque()
    record_lines: list[tuple[int, str | None]] = []  # consumed by the parser for the current record

    def feed_lines() -> Iterator[str]:
        while numbered_line := (retry_lines.popleft() if retry_lines else next(numbered_lines, None)):
            record_lines.append(numbered_line)
            _, line = numbered_line
            if line is None:
                raise csv.Error
            yield line

    def make_parser() -> Iterator[list[str]]:
        return csv.reader(feed_lines(), delimiter=separator, strict=True, skipinitialspace=separator != " ")

    parser = make_parser()
    has_multiline_cells = False
    while True:
        record_lines.clear()
        try:
            cells = next(parser)
            if len(record_lines) > 1 and column_count:
                unquoted_rows = [_split_without_quoting(line, separator) for _, line in record_lines]
                if _has_merged_rows(cells, unquoted_rows, separator, column_count):
                    raise csv.Error
                # In a file that quotes line breaks, two lines that resemble rows are probably a coincidence.
                is_trusted = has_multiline_cells and len(record_lines) == 2
                if not is_trusted and _may_have_merged_rows(cells, unquoted_rows, separator, column_count):
                    message = _AMBIGUOUS_QUOTES_MESSAGE.format(record_lines[0][0], record_lines[-1][0])
                    for line_number, line in record_lines:
                        if line and line.strip():
                            yield line_number, f"{message}: {line[:200].strip()}"
                    continue
                has_multiline_cells = True
            yield record_lines[0][0], cells
        except StopIteration:
            return
        except csv.Error:
            line_number, line = record_lines[0]
            retry_lines.extendleft(reversed(record_lines[1:]))
            parser = make_parser()
            yield line_number, _parse_misquoted_line(line, separator, column_count)


def _split_without_quoting(line: str | None, separator: str) -> list[str]:
    return (line or "").rstrip("\n").split(separator)


def _parse_misquoted_line(line: str | None, separator: str, column_count: int) -> list[str] | str:
    """Return the cells of `line` with its quotes as plain text, or an error message if their count is wrong."""
    if line is None:
        return LINE_TOO_LONG_MESSAGE
    cells = _split_without_quoting(line, separator)
    if column_count and len(cells) != column_count:
        return f"a quote is out of place: {line[:200].strip()}"
    return cells


def _has_merged_rows(cells: list[str], unquoted_rows: list[list[str]], separator: str, column_count: int) -> bool:
    """Return whether a multi-line record is really several rows between two unrelated quotes."""
    if len(cells) > column_count:
        return True
    rows = [row for row in unquoted_rows if any(row)]
    if len(rows) < 2 or any(len(row) != column_count for row in rows):
        return False
    # Ordinary text has commas, so unless the separator is a tab, each line must also end in a label.
    return separator == "\t" or all(re.fullmatch(LABEL_PATTERN, row[-1].strip(), re.I) for row in rows)


def _may_have_merged_rows(cells: list[str], unquoted_rows: list[list[str]], separator: str, column_count: int) -> bool:
    """Return whether a multi-line record reads equally well as one row per line."""
    if any('"' in cell and "\n" in cell for cell in cells):
        return False  # the quotes inside the cell are escaped, so those around it are deliberate
    lines = [separator.join(row) for row in unquoted_rows if any(row)]
    return len(lines) > 1 and all(_resembles_row(line, separator, column_count) for line in lines)


def _resembles_row(line: str, separator: str, column_count: int) -> bool:
    """Return whether `line` has one separator between each two columns, not counting those that are punctuation."""
    escaped_separator = re.escape(separator)
    # Punctuation is followed by a space, or is inside brackets, as in `f(a,b)`.
    line = re.sub(rf"{escaped_separator} |\([^()]*\)|\[[^][]*]", " ", line)
    # A separator at the end of the line or inside a number may be punctuation too, so one must be neither.
    has_plain_separator = re.search(rf"\D{escaped_separator}.|{escaped_separator}\D", line)
    return line.count(separator) == column_count - 1 and bool(has_plain_separator)
