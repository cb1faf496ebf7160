"""A table file of any format, and the fragments in which workers read it.

Row-level error messages, from here and from the readers, are output: curate writes them to the `detail` column of
rejected rows.
"""

import dataclasses
import itertools
import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rerank_ray.errors import UserError
from rerank_ray.formats import cell_rows, csv_reader, json_reader, regular_blocks, xlsx_reader
from rerank_ray.formats.cell_rows import RowFormat
from rerank_ray.formats.csv_reader import CellRecord
from rerank_ray.formats.json_reader import JsonRecord
from rerank_ray.formats.line_reader import read_lines
from rerank_ray.formats.parquet import can_cast_to_text, is_string_type, open_parquet
from rerank_ray.formats.role_binding import RoleBinding
from rerank_ray.formats.value_conversion import TEXT, Shape, convert_values

MAX_BATCH_ROWS = 65_536
MAX_BATCH_CHARACTERS = 16 << 20
MAX_FRAGMENT_BYTES = 48 << 20
CELL_FORMATS = ("csv", "xlsx")  # a record is a list of text cells
_SIZE_SAMPLING_INTERVAL = 64  # records

Record = CellRecord | JsonRecord


@dataclasses.dataclass(frozen=True)
class TableSource:
    """A table file, and the detected options for reading it."""

    url: str
    format: str  # parquet, jsonl, json, csv, xlsx or empty
    column_names: tuple[str, ...]  # a nested field is `outer.inner`
    encoding: str = "utf-8"
    separator: str = ","
    header_line: int = 0  # 1-based; 0 if there is no header
    sheet: str = ""
    first_line: int = 0  # of the data rows above the header; 0 if there are none
    row_format: RowFormat = dataclasses.field(default_factory=RowFormat)
    is_sampled: bool = False  # if true, `column_names` has only the keys of the first records

    @property
    def has_names(self) -> bool:
        """False if the column names are positions."""
        return self.format not in CELL_FORMATS or self.column_names != tuple(map(str, range(len(self.column_names))))

    def get_fragments(self) -> list[TableFragment]:
        """Return the units of parallel reading. Only Parquet is seekable, so any other file is one fragment."""
        if self.format == "empty":
            return []
        if self.format != "parquet":
            return [TableFragment(self)]

        with open_parquet(self.url) as file:
            row_groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        fragments = []
        start = 0
        row_offset = 0
        while start < len(row_groups):
            stop = start + 1
            byte_count = row_groups[start].total_byte_size
            while stop < len(row_groups) and byte_count + row_groups[stop].total_byte_size <= MAX_FRAGMENT_BYTES:
                byte_count += row_groups[stop].total_byte_size
                stop += 1
            fragments.append(TableFragment(self, range(start, stop), row_offset))
            row_offset += sum(row_group.num_rows for row_group in row_groups[start:stop])
            start = stop
        return fragments

    def read_class_names(self) -> dict[str, list[str]]:
        """Return the class names of each `ClassLabel` column, if the datasets library wrote the file."""
        if self.format != "parquet":
            return {}
        with open_parquet(self.url) as file:
            metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        return {
            column: feature["names"]
            for column, feature in features.items()
            if isinstance(feature, dict) and "names" in feature
        }


class RowBatch(NamedTuple):
    columns: dict[str, pa.Array]
    line_numbers: np.ndarray  # 1-based; record numbers if the format has no lines
    errors: dict[int, str]  # the message for each malformed row, by its index in this batch


@dataclasses.dataclass(frozen=True)
class TableFragment:
    """A range of row groups of a Parquet file, or an entire file of another format."""

    table: TableSource
    row_groups: range = range(0)
    row_offset: int = 0

    @property
    def url(self) -> str:
        return self.table.url

    def read_batches(
        self, shape_by_column: Mapping[str, Shape], include_other_columns: bool = False
    ) -> Iterator[RowBatch]:
        """Yield the requested columns. With `include_other_columns`, yield all others too, in the shape `raw`."""
        if self.table.format == "parquet":
            yield from self._read_parquet_batches(shape_by_column, include_other_columns)
            return
        if include_other_columns:
            records_left = read_records(self.table)
        else:
            records_left = yield from _read_regular_batches(self.table, shape_by_column)
        for records in _batch_records(records_left):
            yield _convert_records(records, self.table, shape_by_column, include_other_columns)

    def read_bound_batches(self, bindings: Sequence[RoleBinding]) -> Iterator[RowBatch]:
        """Yield the columns of `bindings`, which are told of each key that the table's sample lacked."""

        def get_shapes() -> dict[str, Shape]:
            return {column: shape for binding in bindings for column, shape in binding.get_shapes().items()}

        if not self.table.is_sampled:
            yield from self.read_batches(get_shapes())
            return
        records_left = yield from _read_regular_batches(self.table, get_shapes())
        known_keys = set(self.table.column_names)
        for records in _batch_records(records_left):
            for line_number, record in records:
                if isinstance(record, dict) and not known_keys.issuperset(record):
                    for binding, key in itertools.product(bindings, (key for key in record if key not in known_keys)):
                        binding.add_late_key(key, f"{self.url}, line {line_number}")
                    known_keys.update(record)
            yield _convert_records(records, self.table, get_shapes(), include_other_columns=False)

    def read_strict(self, binding: RoleBinding) -> Iterator[pa.Table]:
        """Yield tables with one column per role, plus `line`. Raise UserError at the first malformed row."""
        for batch in self.read_bound_batches([binding]):
            if batch.errors:
                row_index, message = next(iter(batch.errors.items()))
                raise UserError(f"{self.url}, line {batch.line_numbers[row_index]}: {message}")
            columns = {role_name: batch.columns[column] for role_name, column in binding.column_by_role.items()}
            yield pa.table(columns | {"line": batch.line_numbers})

    def _read_parquet_batches(
        self, shape_by_column: Mapping[str, Shape], include_other_columns: bool
    ) -> Iterator[RowBatch]:
        with open_parquet(self.url) as file:
            file_columns = file.schema_arrow.names
            if include_other_columns:
                shape_by_column = _add_raw_columns(shape_by_column, file_columns)
            outer_names = {name: name if name in file_columns else name.partition(".")[0] for name in shape_by_column}

            row_groups = [file.metadata.row_group(index) for index in self.row_groups]
            byte_count = sum(row_group.total_byte_size for row_group in row_groups)
            row_count = sum(row_group.num_rows for row_group in row_groups)
            bytes_per_row = byte_count / max(row_count, 1)
            batch_size = int(np.clip(2 * MAX_BATCH_CHARACTERS / max(bytes_per_row, 1), 1, MAX_BATCH_ROWS))

            columns_to_read = sorted(set(outer_names.values()))
            first_row_number = self.row_offset + 1
            for batch in file.iter_batches(batch_size, self.row_groups, columns_to_read, use_threads=False):
                columns = {}
                errors: dict[int, str] = {}
                for name, shape in shape_by_column.items():
                    columns[name], column_errors = _convert_parquet_column(batch, outer_names[name], name, shape)
                    errors |= {row_index: f"{name}: {message}" for row_index, message in column_errors.items()}
                yield RowBatch(columns, np.arange(first_row_number, first_row_number + len(batch)), errors)
                first_row_number += len(batch)


def _read_regular_batches(
    table: TableSource, shape_by_column: Mapping[str, Shape]
) -> Generator[RowBatch, None, Iterator[Record]]:
    """Yield the leading rows that Arrow's readers can parse, and return the other records."""
    line_count = 0
    try:
        for rows in filter(len, _iter_regular_tables(table, shape_by_column)):
            first_line = (line_count or table.header_line) + 1
            line_count = first_line + len(rows) - 1
            columns = {name: rows[name].combine_chunks() for name in shape_by_column}
            yield RowBatch(columns, np.arange(first_line, line_count + 1), {})
    except regular_blocks.IrregularBlockError:
        return read_records(table, line_count)
    return iter(())


def _iter_regular_tables(table: TableSource, shape_by_column: Mapping[str, Shape]) -> Iterator[pa.Table]:
    is_flat = set(shape_by_column.values()) == {"scalar"}
    if is_flat and table.format == "jsonl" and not any("." in name for name in shape_by_column):
        return regular_blocks.iter_json_tables(table.url, table.encoding, table.column_names, list(shape_by_column))
    if is_flat and table.format == "csv" and table.header_line <= 1 and not table.first_line:
        cell_tables = regular_blocks.iter_csv_tables(
            table.url, table.encoding, table.separator, table.column_names, has_header=table.header_line == 1
        )
        index_by_column = _index_cell_columns(table.column_names)
        return (pa.table({name: cells[index_by_column[name]] for name in shape_by_column}) for cells in cell_tables)
    raise regular_blocks.IrregularBlockError


def read_records(table: TableSource, skipped_line_count: int = 0) -> Iterator[Record]:
    """Yield the data records of a table of any format except Parquet. The skipped lines must be whole records."""
    # Blank lines in place of the skipped ones keep the line numbers.
    lines = itertools.chain(
        itertools.repeat("\n", skipped_line_count),
        itertools.islice(read_lines(table.url, table.encoding), skipped_line_count, None),
    )
    if table.format == "json":
        return json_reader.read_document_records(table.url, table.encoding)
    if table.format == "jsonl":
        return json_reader.parse_lines(lines)

    header = list(table.column_names)
    first_line = table.first_line or table.header_line
    if table.format == "xlsx":
        rows = cell_rows.skip_header(
            xlsx_reader.read_records(table.url, table.sheet), header, table.header_line, first_line
        )
        return cell_rows.pad_sheet_rows(rows, len(header))
    records = csv_reader.parse_records(lines, table.separator, len(header))
    rows = cell_rows.skip_header(records, header, table.header_line, first_line)
    return cell_rows.check_csv_rows(rows, len(header), table.separator, table.row_format)


def _batch_records(records: Iterator[Record]) -> Iterator[list[Record]]:
    """Group `records` into batches. A sampled size is accurate enough to bound the memory for long documents."""
    batch: list[Record] = []
    character_count = 0
    while chunk := list(itertools.islice(records, _SIZE_SAMPLING_INTERVAL)):
        batch += chunk
        character_count += len(repr(chunk[0])) * len(chunk)
        if len(batch) >= MAX_BATCH_ROWS or character_count >= MAX_BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch


def _convert_records(
    records: Sequence[Record], table: TableSource, shape_by_column: Mapping[str, Shape], include_other_columns: bool
) -> RowBatch:
    has_cells = table.format in CELL_FORMATS
    errors = {row_index: content for row_index, (_, content) in enumerate(records) if isinstance(content, str)}
    null_row: list[None] | dict[str, object] = [None] * len(table.column_names) if has_cells else {}
    rows: list[Any] = [null_row if isinstance(content, str) else content for _, content in records]

    cell_index_by_column = _index_cell_columns(table.column_names) if has_cells else {}
    if include_other_columns:
        all_columns = cell_index_by_column if has_cells else dict.fromkeys(name for row in rows for name in row)
        shape_by_column = _add_raw_columns(shape_by_column, all_columns)

    columns = {}
    for name, shape in shape_by_column.items():
        if shape == "verbatim_list" and name.strip().lower() == "answers":
            shape = "list"  # pandas saves SQuAD's answers as a literal
        values = _extract_values(rows, cell_index_by_column.get(name, name))
        columns[name], column_errors = convert_values(values, shape, parse_list_literals=has_cells)
        errors |= {row_index: f"{name}: {message}" for row_index, message in column_errors.items()}
    # A message may quote undecodable bytes, which Arrow cannot store.
    errors = {row_index: message.encode(errors="replace").decode() for row_index, message in errors.items()}
    return RowBatch(columns, np.array([line_number for line_number, _ in records]), errors)


def _index_cell_columns(column_names: Sequence[str]) -> dict[str, int]:
    """Return each column's index. A repeated name gets its index as a suffix."""
    index_by_column = {}
    for index, name in enumerate(column_names):
        is_first_occurrence = column_names.index(name) == index
        index_by_column[name if is_first_occurrence else f"{name}_{index}"] = index
    return index_by_column


def _convert_parquet_column(
    batch: pa.RecordBatch, outer_name: str, name: str, shape: Shape
) -> tuple[pa.Array, dict[int, str]]:
    """Return the column `name`, which is `outer_name` or one of its fields, and its errors by row index."""
    column = batch[outer_name]
    if shape == "raw" and name == outer_name:
        return column, {}
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if shape == "scalar" and can_cast_to_text(column):
        return column.cast(TEXT), {}
    if is_string_type(column.type):
        column = column.cast(pa.large_binary())  # `to_pylist` fails on invalid UTF-8
    rows = [{outer_name: value} for value in column.to_pylist()]
    return convert_values(_extract_values(rows, name), shape)


def _add_raw_columns(shape_by_column: Mapping[str, Shape], all_columns: Iterable[str]) -> dict[str, Shape]:
    return {name: shape_by_column.get(name, "raw") for name in (*all_columns, *shape_by_column)}


def _extract_values(rows: Sequence[Any], key: int | str) -> list[object]:
    """Return one column of `rows`. `key` is a cell index, a field name or `outer.inner`."""
    if isinstance(key, int):
        return [row[key] for row in rows]
    if "." not in key:
        return [row.get(key) for row in rows]
    return [json_reader.get_field(row, key) for row in rows]
