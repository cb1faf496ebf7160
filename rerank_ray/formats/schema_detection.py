"""Detection of a file's format, separator, sheet and header, and of the column for each role."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rerank_ray.errors import UserError
from rerank_ray.formats import cell_rows, csv_reader, json_reader, xlsx_reader
from rerank_ray.formats.cell_rows import CellRow
from rerank_ray.formats.column_mapping import LABEL_PATTERN, Role, apply_column_overrides, match_columns
from rerank_ray.formats.file_discovery import FORMAT_BY_EXTENSION, UNSUPPORTED_EXTENSIONS, get_extension
from rerank_ray.formats.json_columns import detect_json_columns
from rerank_ray.formats.line_reader import read_first_lines
from rerank_ray.formats.parquet import iter_column_names, open_parquet
from rerank_ray.formats.settings import TableOptions
from rerank_ray.formats.tables import CELL_FORMATS, TableFragment, TableSource
from rerank_ray.formats.text_encoding import get_codec_name
from rerank_ray.settings import format_suggestion

HEADER_SEARCH_ROWS = 50
_SENTENCE_PATTERN = re.compile(r".{41,}|.*[?？。]", re.S)


class MissingColumnError(UserError):
    """A required role has no column."""

    table: TableSource  # with the columns that were detected


class _Candidate(NamedTuple):
    """One way to read a file (a separator or a sheet), and the first rows that it gives."""

    table: TableSource
    rows: list[CellRow]  # line number and cells, without blank or malformed rows


class _RowStructure(NamedTuple):
    """The outcome of reading a candidate without a recognized header."""

    consistency: float  # the fraction of rows that have the most common cell count; 0 if that count is 1
    table: TableSource
    rows: list[CellRow]  # from the first row that has that cell count on


def open_table(url: str, roles: Mapping[str, Role], options: TableOptions) -> tuple[TableSource, dict[str, str]]:
    """Return the table at `url`, and the column of each role that has one.

    Raise MissingColumnError, which lists the table's columns, if a required role has none.
    """
    extension = get_extension(url)
    if extension in UNSUPPORTED_EXTENSIONS:
        raise UserError(f"{url}: .{extension} files are not supported. Save the table as .xlsx or CSV.")
    file_format = FORMAT_BY_EXTENSION.get(extension, "csv")
    codec_name = get_codec_name(url, options.encoding)

    if file_format == "xlsx":
        candidates = _read_sheet_candidates(url, options)
    elif file_format == "parquet":
        with open_parquet(url) as file:
            table = TableSource(url, file_format, tuple(iter_column_names(file.schema_arrow)))
    else:
        first_lines = read_first_lines(url, codec_name)
        if not any(line is None or line.strip() for line in first_lines):
            return TableSource(url, "empty", ()), {}
        if file_format == "csv":
            candidates = _parse_separator_candidates(url, first_lines, options.separator, codec_name)
        else:
            is_document = json_reader.is_single_document(first_lines, has_jsonl_extension=file_format == "jsonl")
            table = TableSource(url, "json" if is_document else "jsonl", (), codec_name)
            table = detect_json_columns(table, map(str, options.list_named_columns()))

    try:
        if file_format in CELL_FORMATS:
            table, roles = _detect_header(candidates, roles, options)
        column_by_role = match_columns(roles, table.column_names)
    except UserError as error:
        raise UserError(f"{url}: {error}") from None
    if table.format == "csv":
        required_columns = [column for role_name, column in column_by_role.items() if roles[role_name].required]
        table = _set_row_format(table, candidates, required_columns)
    for role_name, role in roles.items():
        if role.required and role_name not in column_by_role and table.format != "empty":
            expected = repr(role.aliases[0]) if len(role.aliases) == 1 else f"for {role_name}"
            raise make_missing_column_error(table, role_name, expected)
    return table, column_by_role


def open_with_first_matching_form(
    url: str, forms: Sequence[Mapping[str, Role]], options: TableOptions, error_form_index: int = 0
) -> tuple[int, TableSource, dict[str, str]]:
    """Return the index of the first form (set of roles) that the table matches, and the result of `open_table`.

    If no form matches, raise the MissingColumnError of `forms[error_form_index]`.
    """
    errors = []
    for form_index, roles in enumerate(forms):
        try:
            table, column_by_role = open_table(url, roles, options)
        except MissingColumnError as error:
            errors.append(error)
        else:
            return form_index, table, column_by_role
    raise errors[error_form_index]


def open_fragments(
    urls: Iterable[str], roles: Mapping[str, Role], options: TableOptions
) -> list[tuple[TableFragment, dict[str, str]]]:
    """Return the fragments of all `urls`, each with its file's column for each role."""
    tables = [open_table(url, apply_column_overrides(roles, options.columns), options) for url in urls]
    return [(fragment, column_by_role) for table, column_by_role in tables for fragment in table.get_fragments()]


def make_missing_column_error(table: TableSource, role_name: str, expected: str) -> MissingColumnError:
    actual = ", ".join(repr(column[:40]) for column in table.column_names[:40])
    position_hint = ", or its position from 0 if there is no header" if table.format in CELL_FORMATS else ""
    error = MissingColumnError(
        f"{table.url} has no column {expected}. Found: {actual}. "
        f"Set its name in `columns: {{{role_name}: ...}}`{position_hint}."
    )
    error.table = table
    return error


def _take_first_rows(records: Iterable[csv_reader.CellRecord]) -> list[CellRow]:
    return [
        (line_number, cells)
        for line_number, cells in itertools.islice(records, HEADER_SEARCH_ROWS)
        if isinstance(cells, list) and any(map(str.strip, cells))
    ]


def _parse_separator_candidates(
    url: str, first_lines: list[str | None], explicit_separator: str | None, encoding: str
) -> list[_Candidate]:
    candidates = []
    for separator in explicit_separator or csv_reader.SEPARATORS:
        rows = _take_first_rows(csv_reader.parse_records(first_lines, separator))
        candidates.append(_Candidate(TableSource(url, "csv", (), encoding, separator), rows))
    return candidates


def _read_sheet_candidates(url: str, options: TableOptions) -> list[_Candidate]:
    candidates = []
    with xlsx_reader.open_workbook(url) as workbook:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if options.sheet:
            if options.sheet not in sheets:
                raise UserError(f"{url} has no sheet '{options.sheet}'; {format_suggestion(options.sheet, sheets)}")
            sheets = {options.sheet: sheets[options.sheet]}
        for sheet_name, sheet in sheets.items():
            if rows := _take_first_rows(xlsx_reader.read_sheet_rows(sheet)):
                candidates.append(_Candidate(TableSource(url, "xlsx", (), sheet=sheet_name), rows))
    return candidates or [_Candidate(TableSource(url, "empty", ()), [])]


def _detect_header(
    candidates: list[_Candidate], roles: Mapping[str, Role], options: TableOptions
) -> tuple[TableSource, Mapping[str, Role]]:
    """Return the table with its separator or sheet and its header, and the roles to match against its columns.

    The columns of a table without a header are named "0", "1" and so on.
    """
    required_roles = {role_name: role for role_name, role in roles.items() if role.required}
    is_positional = options.header is False or any(isinstance(column, int) for column in options.list_named_columns())
    if not is_positional and (tables := _find_tables_with_header(candidates, roles, set(required_roles))):
        _check_single_sheet(tables)
        return tables[0], roles

    structures = map(_measure_row_structure, candidates)
    _, table, rows = max(structures, key=lambda structure: structure.consistency)
    if not is_positional:  # a spreadsheet pads a title with blank cells
        rows = list(itertools.dropwhile(lambda row: not any(map(str.strip, row[1][1:])), rows)) or rows
    line_number, cells = rows[0] if rows else (0, [])
    positions = tuple(str(index) for index in range(len(cells)))
    columns = [[row[index].strip() for _, row in rows if index < len(row)] for index in range(len(cells))]
    if is_positional or (options.header is None and _starts_with_data_row(columns, roles)):
        if not options.columns:
            roles = _assign_positions(required_roles, columns, check_values=options.header is None) or roles
        _check_single_sheet([candidate.table for candidate in candidates])
        header_line = line_number if options.header else 0
        return dataclasses.replace(table, column_names=positions, header_line=header_line), roles
    return dataclasses.replace(table, column_names=tuple(cells), header_line=line_number), roles


def _find_tables_with_header(
    candidates: list[_Candidate], roles: Mapping[str, Role], required_role_names: set[str]
) -> list[TableSource]:
    """Return every sheet, or every separator, that gives a row with a column name for each required role.

    Separators are ordered by the header's line.
    """
    tables: list[TableSource] = []
    for candidate in candidates:
        table, rows = candidate
        # The header need not be the first row, because a title may precede it.
        for row_index, (line_number, cells) in enumerate(rows):
            if required_role_names <= match_columns(roles, cells).keys():
                if table.sheet or row_index == 0 or not _is_inside_cell(line_number, candidate, candidates):
                    first_line = _find_data_above_header(rows[: row_index + 1])
                    tables.append(
                        dataclasses.replace(
                            table, column_names=tuple(cells), header_line=line_number, first_line=first_line
                        )
                    )
                break
    return sorted(tables, key=lambda table: 0 if table.sheet else table.header_line)


def _is_inside_cell(line_number: int, candidate: _Candidate, candidates: list[_Candidate]) -> bool:
    """Return whether the line is part of a regular row under a separator that fits the file better."""
    best_structure = max(map(_measure_row_structure, candidates), key=lambda structure: structure.consistency)
    if best_structure.consistency <= _measure_row_structure(candidate).consistency:
        return False
    cell_counts = [len(cells) for first_line, cells in best_structure.rows if first_line <= line_number]
    return bool(cell_counts) and cell_counts[-1] == cell_counts[0]


def _find_data_above_header(rows: list[CellRow]) -> int:
    """Return the first line of the rows that adjoin the header, `rows[-1]`, and fill its columns, or else 0.

    A single such row, such as `Exported,2024`, counts as a title.
    """
    header_line, header = rows[-1]
    column_count = sum(1 for cell in header if cell.strip())
    line_numbers = [header_line]
    for line_number, cells in reversed(rows[:-1]):
        last_line = line_number + sum(cell.count("\n") for cell in cells)
        if last_line + 1 < line_numbers[-1] or sum(1 for cell in cells if cell.strip()) < max(column_count, 2):
            break
        line_numbers.append(line_number)
    return line_numbers[-1] if len(line_numbers) > 2 else 0


def _measure_row_structure(candidate: _Candidate) -> _RowStructure:
    table, rows = candidate
    cell_counts = [len(cells) for _, cells in rows] or [0]
    column_count = max(cell_counts, key=lambda cell_count: (cell_counts.count(cell_count), cell_count))
    consistency = cell_counts.count(column_count) / len(cell_counts) if column_count > 1 else 0.0
    for row_index, (_, cells) in enumerate(rows):
        if len(cells) == column_count or (table.sheet and len(cells) > column_count):
            return _RowStructure(consistency, table, rows[row_index:])
    return _RowStructure(consistency, table, [])


def _starts_with_data_row(columns: list[list[str]], roles: Mapping[str, Role]) -> bool:
    """Return whether the first row is data. Columns of labels or ids decide; without any, a sentence is not a name."""
    patterns = [LABEL_PATTERN, *(role.value_pattern for role in roles.values() if role.value_pattern)]
    has_named_column = has_unnamed_column = False
    for column_index, values in enumerate(columns):
        pattern = next((pattern for pattern in patterns if _has_matching_values(values, pattern)), None)
        if pattern is None:
            continue
        if re.fullmatch(pattern, values[0], re.I):
            return True
        has_named_column |= bool(values[0])
        has_unnamed_column |= not values[0] and column_index > 0  # pandas writes no name above its index
    first_cells = [values[0] for values in columns]
    if has_named_column or match_columns(roles, first_cells):
        return False
    return has_unnamed_column or any(map(_SENTENCE_PATTERN.fullmatch, first_cells))


def _assign_positions(roles: Mapping[str, Role], columns: list[list[str]], check_values: bool) -> dict[str, Role]:
    """Give `roles` the non-empty columns in order. Return {} unless their count, and if checked their values, fit."""
    indices = [index for index, values in enumerate(columns) if any(values) or len(columns) == len(roles)]
    if len(indices) != len(roles):
        return {}
    matches = [
        _has_matching_values(columns[index], role.value_pattern)
        for role, index in zip(roles.values(), indices, strict=True)
        if role.value_pattern
    ]
    if check_values and not (matches and all(matches)):
        return {}
    return {
        role_name: dataclasses.replace(role, aliases=(str(index),))
        for (role_name, role), index in zip(roles.items(), indices, strict=True)
    }


def _has_matching_values(values: list[str], pattern: str) -> bool:
    """Return whether at least half of the non-blank `values` match `pattern`."""
    matches = [bool(re.fullmatch(pattern, value, re.I)) for value in values if value]
    return 2 * sum(matches) >= len(matches) > 0


def _set_row_format(table: TableSource, candidates: list[_Candidate], required_columns: list[str]) -> TableSource:
    rows = next(rows for candidate_table, rows in candidates if candidate_table.separator == table.separator)
    data_rows = [(line_number, cells) for line_number, cells in rows if line_number > table.header_line]
    # If neither a header nor a role says which columns are optional, none is.
    min_cell_count = max(
        (table.column_names.index(column) + 1 for column in required_columns),
        default=0 if table.header_line else len(table.column_names),
    )
    row_format = cell_rows.detect_row_format(data_rows, len(table.column_names), min_cell_count)
    return dataclasses.replace(table, row_format=row_format)


def _check_single_sheet(tables: list[TableSource]) -> None:
    if len(tables) > 1 and tables[0].sheet:
        sheet_names = ", ".join(repr(table.sheet) for table in tables)
        raise UserError(
            f"the sheets {sheet_names} could each be the table. Set `sheet`; to read several, add one source per sheet."
        )
