"""A sample of each column's values, and the kind of data that the sample shows."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property

from rerank_ray.formats.json_reader import get_field
from rerank_ray.formats.layouts import JUDGMENT_VALUES
from rerank_ray.formats.parquet import open_parquet
from rerank_ray.formats.tables import CELL_FORMATS, TableSource, read_records
from rerank_ray.formats.value_conversion import convert_value, normalize_label, normalize_word, parse_list_literal
from rerank_ray.text.character_ranges import KANA_AND_HAN, THAI_AND_LAO

SAMPLE_ROW_COUNT = 1000
MAX_SAMPLE_LIST_ITEMS = 20
MAX_SAMPLE_CHARACTERS = 1000  # per value
MAX_DISTINCT_LABELS = 11  # grades from 0 to 10
MAX_LABEL_CHARACTERS = 25
MAX_PHRASE_CHARACTERS = 50  # a label such as `does not answer the question`
_PARQUET_BATCH_ROWS = 100

_UNSPACED_LETTER = f"[{THAI_AND_LAO}{KANA_AND_HAN}]"
_IDENTIFIER_PATTERN = re.compile(
    r"[!-~]*[\d/_@][!-~]*"  # an id, a URL or a path
    r"|[^\W\d]*[-_#]?\d[\d\W]*"  # a number or a date, after an optional prefix
    r"|(\S+ ){0,4}\S+\.(?i:pdf|docx?|xlsx?|pptx?|txt|md|html?|rst|csv|json)(#\S*)?"  # a file name
)
_PROSE_PATTERN = re.compile(rf"\S\s+\S+\s+\S|(?:{_UNSPACED_LETTER}.*?){{5}}")
_QUERY_LANGUAGE_PATTERN = re.compile(r"\s*(SELECT|ASK|PREFIX|MATCH|WITH)\b|\s*select\b.*\bfrom\b|\s*\{", re.S)


@dataclasses.dataclass(frozen=True)
class ColumnProfile:
    rows: list[list[str]]  # the non-blank values of each sampled row
    is_list: bool  # at least one cell is a list of several values
    is_readable: bool  # false if most cells are objects without a text

    @cached_property
    def values(self) -> list[str]:
        return [value for row in self.rows for value in row]

    @cached_property
    def is_checkbox(self) -> bool:
        """Whether some rows have the same short mark, such as `x` or 1, and the others are blank."""
        return len(self.labels) == 1 and self.is_categorical and not self.is_list and not all(self.rows)

    @cached_property
    def label_values(self) -> list[str]:
        """`values`, with the blanks of a checkbox, where a blank is a label too."""
        return ["".join(row) for row in self.rows] if self.is_checkbox else self.values

    @cached_property
    def labels(self) -> set[float | str]:
        """The distinct values, normalized as labels."""
        return {normalize_label(value) for value in set(self.values)}

    @cached_property
    def numbers(self) -> list[float]:
        """The distinct numbers, or none unless they are most of the distinct values."""
        numbers = [label for label in self.labels if isinstance(label, float)]
        return numbers if len(numbers) > len(self.labels) / 2 else []

    @cached_property
    def mean_length(self) -> float:
        return sum(map(len, self.values)) / max(len(self.values), 1)

    @cached_property
    def is_identifier(self) -> bool:
        """Whether the values are ids, file names, URLs, dates or numbers."""
        return self._compute_fraction(_IDENTIFIER_PATTERN.fullmatch) > 0.9

    @cached_property
    def is_text(self) -> bool:
        return bool(self.values) and not (self.is_identifier or self.numbers or self.has_judgments)

    @cached_property
    def is_prose(self) -> bool:
        """Whether most values have several words, unlike categories and people's names."""
        return self.is_text and self._compute_fraction(_PROSE_PATTERN.search) > 0.5

    @cached_property
    def is_query_language(self) -> bool:
        return self._compute_fraction(_QUERY_LANGUAGE_PATTERN.match) > 0.5

    @cached_property
    def has_questions(self) -> bool:
        return self._compute_fraction(lambda value: value.endswith(("?", "？"))) > 0.5

    @cached_property
    def is_continuous(self) -> bool:
        return any(not number.is_integer() for number in self.numbers)

    @cached_property
    def is_categorical(self) -> bool:
        """Whether the column has few distinct values, which are short or often repeated."""
        max_length = MAX_PHRASE_CHARACTERS if self.is_repetitive else MAX_LABEL_CHARACTERS
        return 0 < self.mean_length <= max_length and len(self.labels) <= MAX_DISTINCT_LABELS

    @cached_property
    def is_repetitive(self) -> bool:
        return len(self.values) >= 5 * len(self.labels)

    @cached_property
    def has_judgments(self) -> bool:
        """Whether the values are words such as `relevant` or `entailment`."""
        judgments = JUDGMENT_VALUES.split()
        return self.is_categorical and self._compute_fraction(lambda value: normalize_word(value) in judgments) > 0.5

    @cached_property
    def has_grades(self) -> bool:
        """Whether the values are booleans, small numbers or single letters."""
        if self.is_continuous:
            return all(-1 <= number <= 5 for number in self.numbers)
        if not self.is_categorical:
            return False
        if len(self.labels) == 1:
            # In a file that is sorted by label, the sample has only one.
            return len(self.rows) >= SAMPLE_ROW_COUNT and self.labels <= {0, 1}
        has_repeats = len(self.labels) < len(self.values)
        if self.numbers:
            return self.labels <= {0, 1} or (has_repeats and all(abs(number) <= 10 for number in self.numbers))
        return has_repeats and self.mean_length == 1

    def varies_within(self, queries: ColumnProfile) -> bool:
        """Return whether the column differs between the rows of many queries, as labels do."""
        values_by_query = defaultdict(set)
        for query, row in zip(queries.rows, self.rows, strict=True):
            values_by_query[tuple(query)].update(row or ([""] if self.is_checkbox else []))
        varying_count = sum(len(values) > 1 for values in values_by_query.values())
        return varying_count > len(values_by_query) / 4

    def _compute_fraction(self, predicate: Callable[[str], object]) -> float:
        return sum(1 for value in self.values if predicate(value)) / max(len(self.values), 1)


def profile_columns(table: TableSource) -> dict[str, ColumnProfile]:
    """Return the profile of each column, from the first rows of `table`."""
    rows: dict[str, list[list[str]]] = {column: [] for column in table.column_names}
    list_columns = set()
    error_counts = dict.fromkeys(rows, 0)
    for record in _sample_records(table):
        for column, column_rows in rows.items():
            cell = get_field(record, column)
            try:
                values = _convert_cell(cell, has_list_literals=table.format in CELL_FORMATS)
            except ValueError:
                values = []
                error_counts[column] += 1
            if len(values) > 1:
                list_columns.add(column)
            column_rows.append(values)
    return {
        column: ColumnProfile(
            rows=column_rows,
            is_list=column in list_columns,
            is_readable=error_counts[column] <= sum(map(bool, column_rows)),
        )
        for column, column_rows in rows.items()
    }


def _convert_cell(cell: object, has_list_literals: bool) -> list[str]:
    if has_list_literals:
        with suppress(ValueError):
            cell = parse_list_literal(cell)
    if isinstance(cell, list):
        cell = cell[:MAX_SAMPLE_LIST_ITEMS]
    stripped = (value[:MAX_SAMPLE_CHARACTERS].strip() for value in convert_value(cell, "list") or () if value)
    return [value for value in stripped if value]


def _sample_records(table: TableSource) -> Iterator[dict[str, object]]:
    if table.format == "parquet":
        yield from _sample_parquet_records(table.url)
        return
    records = (content for _, content in read_records(table) if not isinstance(content, str))
    if table.format in CELL_FORMATS:
        for cells in itertools.islice(records, SAMPLE_ROW_COUNT):
            # Of columns with the same name, the readers use the first.
            yield dict(reversed(list(zip(table.column_names, cells, strict=False))))
        return

    # A field may first appear anywhere in a JSON file, so each one gets a sample that starts at its first record.
    unseen_fields = {column for column in table.column_names if "." not in column}
    remaining_count = SAMPLE_ROW_COUNT
    for record in records:
        assert isinstance(record, dict)
        if not unseen_fields.isdisjoint(record):
            unseen_fields -= record.keys()
            remaining_count = SAMPLE_ROW_COUNT
        if remaining_count:
            remaining_count -= 1
            yield record
        elif not unseen_fields:
            return


def _sample_parquet_records(url: str) -> Iterator[dict[str, object]]:
    with open_parquet(url) as file:
        batches = file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
        for batch in itertools.islice(batches, math.ceil(SAMPLE_ROW_COUNT / _PARQUET_BATCH_ROWS)):
            with suppress(UnicodeError):  # the reader reports such rows as malformed
                yield from batch.to_pylist()
