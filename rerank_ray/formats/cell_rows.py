"""Selection of the data rows of a CSV file or a worksheet, and detection of rows whose cells may have shifted."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rerank_ray.formats.csv_reader import CellRecord

MIN_USUAL_ROW_SHARE = 0.9  # a cell count this frequent is the file's convention, not damage

CellRow = tuple[int, list[str]]  # the line number and the cells


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The ways in which a valid CSV row may differ from the header in its number of cells."""

    trailing_cell_count: int = 0  # blank cells after the last column, as when every line ends in a separator
    omits_empty_cells: bool = False  # the file leaves out empty cells at the end of a row
    min_cell_count: int = 0  # up to the last required column


def detect_row_format(rows: Sequence[CellRow], column_count: int, min_cell_count: int) -> RowFormat:
    """Return the format that `rows`, a sample of the data rows, follow."""
    if not rows:
        return RowFormat(min_cell_count=min_cell_count)
    cell_count, row_count = Counter(len(cells) for _, cells in rows).most_common(1)[0]
    is_uniform = row_count >= MIN_USUAL_ROW_SHARE * len(rows)

    def count_short_rows(records: Iterable[CellRecord]) -> int:
        short_counts = range(max(min_cell_count, 2), column_count)  # a single cell is a remark or a fragment
        return sum(isinstance(cells, list) and len(cells) in short_counts for _, cells in records)

    # One short row is no evidence: the sample may end inside a broken row.
    has_unbroken_short_rows = count_short_rows(_reject_broken_rows(rows, column_count)) > 1
    return RowFormat(
        trailing_cell_count=max(cell_count - column_count, 0) if is_uniform else 0,
        omits_empty_cells=has_unbroken_short_rows or count_short_rows(rows) >= MIN_USUAL_ROW_SHARE * len(rows),
        min_cell_count=min_cell_count,
    )


def skip_header(
    records: Iterable[CellRecord], header: list[str], header_line: int, first_line: int
) -> Iterator[CellRecord]:
    """Yield the non-blank records from `first_line` on, without the header. A row above the header is malformed."""
    for record in records:
        line_number, cells = record
        if line_number <= header_line:
            if first_line <= line_number < header_line:
                yield line_number, f"the row is above the header, which is on line {header_line}"
        elif header_line and cells == header:
            yield line_number, "the header is repeated"
        elif (cells and cells[0].strip()) or isinstance(cells, str) or any(map(str.strip, cells)):
            yield record


def pad_sheet_rows(records: Iterable[CellRecord], column_count: int) -> Iterator[CellRecord]:
    """A worksheet stores each cell's position, so neither a short row nor a note beside the table shifts a cell."""
    for line_number, cells in records:
        yield line_number, cells if isinstance(cells, str) else _pad_cells(cells, column_count)


def check_csv_rows(
    records: Iterable[CellRecord], column_count: int, separator: str, row_format: RowFormat
) -> Iterator[CellRecord]:
    """Pad valid short rows, and replace a row with an error message if its cell count shows that it is damaged."""
    if not row_format.omits_empty_cells:
        records = _reject_broken_rows(records, column_count)
    max_cell_count = column_count + row_format.trailing_cell_count
    for record in records:
        line_number, cells = record
        if isinstance(cells, str) or len(cells) == column_count:
            yield record
        # Even a blank extra cell is an error: an unquoted separator shifts an empty last cell into it.
        elif row_format.min_cell_count <= len(cells) <= max_cell_count and not "".join(cells[column_count:]).strip():
            yield line_number, _pad_cells(cells, column_count)
        else:
            yield line_number, f"{len(cells)} cells in a table of {column_count} columns: {separator.join(cells)[:200]}"


def _reject_broken_rows(records: Iterable[CellRecord], column_count: int) -> Iterator[CellRecord]:
    """Replace consecutive short rows with error messages if they would form one complete row."""
    short_rows: list[CellRow] = []
    separator_count = 0  # in `short_rows`
    for record in records:
        line_number, cells = record
        if len(cells) >= column_count or isinstance(cells, str):
            if short_rows:
                yield from short_rows
                short_rows, separator_count = [], 0
            yield record
            continue
        if separator_count + len(cells) > column_count:
            yield from short_rows
            short_rows, separator_count = [], 0
        short_rows.append((line_number, cells))
        separator_count += len(cells) - 1
        if separator_count == column_count - 1:
            cause = f"a line break outside quotes splits one row into lines {short_rows[0][0]} to {line_number}"
            yield from ((number, f"{cause}: {' | '.join(part)[:200]}") for number, part in short_rows)
            short_rows, separator_count = [], 0
    yield from short_rows


def _pad_cells(cells: list[str], column_count: int) -> list[str]:
    return cells + [""] * (column_count - len(cells))
