"""Detection of the columns of a JSON file. Those of JSON Lines come from a sample; see `role_binding` for the rest."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rerank_ray.errors import UserError
from rerank_ray.formats import json_reader, regular_blocks
from rerank_ray.formats.line_reader import read_lines
from rerank_ray.formats.tables import TableSource, read_records
from rerank_ray.formats.value_conversion import normalize_word
from rerank_ray.storage import filesystem

MAX_SAMPLE_CHARACTERS = 16_000_000
NESTED_FIELD_SAMPLE_RECORDS = 1000


def detect_json_columns(table: TableSource, expected_columns: Iterable[str]) -> TableSource:
    """Return `table` with its columns. The sample is extended until it has all of `expected_columns`."""
    with filesystem.translate_read_errors(table.url):
        file_version = filesystem.get_filesystem(table.url).ukey(table.url)
    return _detect_columns(table, frozenset(map(normalize_word, expected_columns)), file_version)


@functools.lru_cache(maxsize=4096)
def _detect_columns(table: TableSource, expected_columns: frozenset[str], file_version: str) -> TableSource:
    """`file_version` is only a part of the cache key."""
    column_names: dict[str, None] = {}  # an ordered set
    missing_columns = set(expected_columns)
    is_sampled = False

    def read_sample_lines() -> Iterator[str | None]:
        nonlocal is_sampled
        character_count = 0
        for line in read_lines(table.url, table.encoding):
            if character_count >= MAX_SAMPLE_CHARACTERS and not missing_columns:
                is_sampled = True
                return
            character_count += len(line or "")
            yield line

    records = read_records(table) if table.format == "json" else json_reader.parse_lines(read_sample_lines())
    first_problem = None
    for record_index, (line_number, record) in enumerate(records):
        if record_index == 0:
            first_problem = f"line {line_number}: {record or 'the record is empty'}"
        if record_index == NESTED_FIELD_SAMPLE_RECORDS and table.format == "jsonl" and not missing_columns:
            with suppress(regular_blocks.IrregularBlockError):  # a pattern shows faster that no other key follows
                count = regular_blocks.count_json_characters(
                    table.url, table.encoding, list(column_names), MAX_SAMPLE_CHARACTERS
                )
                is_sampled = count >= MAX_SAMPLE_CHARACTERS
                break
        if isinstance(record, dict) and (
            record_index < NESTED_FIELD_SAMPLE_RECORDS or not record.keys() <= column_names.keys()
        ):
            new_columns = [path for path in json_reader.iter_field_paths(record) if path not in column_names]
            column_names |= dict.fromkeys(new_columns)
            missing_columns.difference_update(map(normalize_word, new_columns))
    if first_problem is None:
        return dataclasses.replace(table, format="empty")
    if not column_names:
        raise UserError(f"{table.url}, {first_problem}")
    return dataclasses.replace(table, column_names=tuple(column_names), is_sampled=is_sampled)
