"""Opening and writing Parquet files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rerank_ray.formats.file_discovery import get_compression
from rerank_ray.formats.line_reader import open_bytes
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.storage import filesystem

MAX_ROW_GROUP_ROWS = 131_072
TARGET_ROW_GROUP_BYTES = 48 << 20
_DICTIONARY_ENCODED_COLUMNS = ("source", "reason", "file", "label", "query-id")  # their values repeat


@contextmanager
def open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    if filesystem.is_local(url) and not get_compression(url):
        with filesystem.translate_read_errors(url), pq.ParquetFile(url, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    else:
        with open_bytes(url) as stream:
            yield pq.ParquetFile(pa.BufferReader(stream.read()) if get_compression(url) else stream)


def iter_column_names(fields: pa.Schema | pa.StructType) -> Iterator[str]:
    """Yield each column's name, followed by `outer.inner` for each field of a struct or of a list of structs."""
    for field in fields:
        yield field.name
        value_type = getattr(field.type, "value_type", field.type)
        if pa.types.is_struct(value_type):
            yield from (f"{field.name}.{path}" for path in iter_column_names(value_type))


def is_string_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)


def can_cast_to_text(column: pa.Array) -> bool:
    """Return whether an Arrow cast of `column` gives valid text."""
    if is_string_type(column.type):
        # Parquet does not check that its strings are UTF-8, and the text kernels assume that they are.
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)


def write_parquet(url: str, table: pa.Table) -> None:
    write_parquet_tables(url, table.schema, [table])


def write_parquet_tables(url: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write `tables` to one file. TEXT columns are stored as `string`, which every reader supports."""
    fields = [field.with_type(pa.string()) if field.type == TEXT else field for field in schema]
    dictionary_columns = [name for name in schema.names if name in _DICTIONARY_ENCODED_COLUMNS]
    with filesystem.open_atomic(url) as file:
        writer = pq.ParquetWriter(file, pa.schema(fields), use_dictionary=dictionary_columns, write_statistics=False)
        for table in tables:
            group_size = int(np.clip(len(table) * TARGET_ROW_GROUP_BYTES / max(table.nbytes, 1), 1, MAX_ROW_GROUP_ROWS))
            for offset in range(0, len(table), group_size):
                writer.write_table(table.slice(offset, group_size).cast(writer.schema))
        writer.close()
