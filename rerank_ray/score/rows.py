"""Copy a table's rows to scratch shards that the workers can read, then write each row with its score."""

import bisect
import collections
import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.settings import MAX_TEXT_CHARACTERS
from rerank_ray.formats.tables import TableFragment
from rerank_ray.formats.value_conversion import TEXT, cast_to_text
from rerank_ray.inference.worker_pool import predict_scores
from rerank_ray.model.protocols import LoadedModel
from rerank_ray.storage import filesystem


class InputShard(NamedTuple):
    url: str
    row_count: int
    schema: pa.Schema
    columns_by_role: dict[str, str]  # the names of the query and the passage column
    read_error: str | None  # describes the first malformed row


class OutputPart(NamedTuple):
    """The input rows of one output file."""

    shard: InputShard
    row_range: range
    schema: pa.Schema  # to which the rows are cast
    url: str

    def read_rows(self) -> pa.Table:
        return filesystem.read_arrow(self.shard.url).slice(self.row_range.start, len(self.row_range))


def write_input_shards(fragment: TableFragment, columns_by_role: dict[str, str], url_prefix: str) -> list[InputShard]:
    """Write one Arrow file, with every input column, for each batch of rows in `fragment`."""
    shards = []
    for batch_index, batch in enumerate(
        fragment.read_batches(dict.fromkeys(columns_by_role.values(), "scalar"), include_other_columns=True)
    ):
        table = pa.table(batch.columns)
        url = f"{url_prefix}-{batch_index}.arrow"
        filesystem.write_arrow(url, table)
        read_error = None
        if batch.errors:
            row_index, message = next(iter(batch.errors.items()))
            read_error = f"{fragment.table.url}, line {batch.line_numbers[row_index]}: {message}"
        shards.append(InputShard(url, len(table), table.schema, columns_by_role, read_error))
    return shards


def limit_rows(shards: list[InputShard], max_rows: int) -> list[InputShard]:
    """Return the shards that hold the first `max_rows` rows, with the last one's `row_count` reduced to fit."""
    limited_shards = []
    remaining_count = max_rows
    for shard in shards:
        if remaining_count <= 0:
            break
        limited_shards.append(shard._replace(row_count=min(shard.row_count, remaining_count)))
        remaining_count -= shard.row_count
    return limited_shards


def split_shards(shards: list[InputShard], split_offsets: list[int]) -> list[tuple[InputShard, range]]:
    """Split the shards at `split_offsets`, which are sorted indices into their concatenated rows.

    Each returned range is relative to its shard.
    """
    row_ranges = []
    shard_start = 0
    for shard in shards:
        shard_stop = shard_start + shard.row_count
        first_index = bisect.bisect_right(split_offsets, shard_start)
        stop_index = bisect.bisect_left(split_offsets, shard_stop)
        boundaries = [shard_start, *split_offsets[first_index:stop_index], shard_stop]
        for start, stop in itertools.pairwise(boundaries):
            row_ranges.append((shard, range(start - shard_start, stop - shard_start)))
        shard_start = shard_stop
    return row_ranges


def merge_schemas(schemas: list[pa.Schema]) -> pa.Schema:
    """Return a schema with every column of `schemas`. A column whose types cannot be unified becomes text."""
    schemas_by_column = collections.defaultdict(list)
    for schema in schemas:
        for field in schema:
            schemas_by_column[field.name].append(pa.schema([field.with_nullable(True)]))
    fields = []
    for name, column_schemas in schemas_by_column.items():
        try:
            fields.append(pa.unify_schemas(column_schemas, promote_options="permissive")[0])
        except pa.ArrowException:
            fields.append(pa.field(name, TEXT))
    return pa.schema(fields)


def score_rows(part: OutputPart, model: LoadedModel) -> int:
    """Write the rows of `part` with their scores. Return the number of null scores."""
    table = part.read_rows()
    queries, passages, is_valid = select_valid_pairs(table, part.shard.columns_by_role)
    scores = np.full(len(table), np.nan, np.float32)
    if is_valid.any():
        scores[is_valid] = predict_scores(model, queries, passages)
    return write_scored_rows(part, table, scores)


def select_valid_pairs(table: pa.Table, columns_by_role: dict[str, str]) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """Return the queries and passages of the rows where neither is missing, empty or too long, and those rows' mask."""
    queries = cast_to_text(table[columns_by_role["query"]])
    passages = cast_to_text(table[columns_by_role["passage"]])
    lengths = np.array([pc.utf8_length(texts).fill_null(0).to_numpy() for texts in (queries, passages)])
    is_valid = ((lengths > 0) & (lengths <= MAX_TEXT_CHARACTERS)).all(axis=0)
    return queries.filter(is_valid), passages.filter(is_valid), is_valid


def write_scored_rows(part: OutputPart, table: pa.Table, scores: np.ndarray) -> int:
    """Write `table`, the rows of `part`, with `scores`. NaN becomes null; return how many there are."""
    schema = part.schema
    columns = {}
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(len(table))
        output_name = field.name
        if output_name == "score":  # keep the input's scores, under a name that no other column has
            while output_name in schema.names:
                output_name = f"input_{output_name}"
        columns[output_name] = cast_to_text(column) if field.type == TEXT else column.cast(field.type)
    columns["score"] = pa.array(scores, from_pandas=True)
    write_parquet(part.url, pa.table(columns))
    return columns["score"].null_count
