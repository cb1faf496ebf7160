"""Read a table of papers into scratch shards with a fixed schema."""

import calendar
import datetime
import functools
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.arrays import compute_offsets
from rerank_ray.formats.column_mapping import make_role
from rerank_ray.formats.settings import MAX_TEXT_CHARACTERS
from rerank_ray.formats.tables import TableFragment
from rerank_ray.formats.value_conversion import TEXT, map_distinct
from rerank_ray.storage import filesystem
from rerank_ray.text.hashing import hash_texts
from rerank_ray.text.normalization import normalize_texts
from rerank_ray.text.unicode import as_texts

PAPER_ROLES = {
    "id": make_role("id _id paper-id doi"),
    "title": make_role("title"),
    "abstract": make_role("abstract text"),
    "date": make_role("date published publication-date year"),
    "references": make_role("references refs cites", shape="list"),
    "subjects": make_role("subjects subject categories fields", required=False, shape="list"),
}
UNDATED = 1 << 30  # greater than the ordinal of any date


class PaperShard(NamedTuple):
    url: str
    paper_count: int
    dropped_count: int  # rows that were malformed or had no id


def write_paper_shards(
    fragment: TableFragment, columns_by_role: dict[str, str], list_separator: str, url_prefix: str
) -> list[PaperShard]:
    """Write one Arrow file for each batch of rows in `fragment`."""
    shapes = {column: PAPER_ROLES[role_name].shape for role_name, column in columns_by_role.items()}
    shards = []
    for batch_index, batch in enumerate(fragment.read_batches(shapes)):
        inputs = {role_name: batch.columns[column] for role_name, column in columns_by_role.items()}
        titles, title_statistics = normalize_texts(inputs["title"], strip_ambiguous_markup=True)
        abstracts, abstract_statistics = normalize_texts(inputs["abstract"], strip_ambiguous_markup=True)
        total_lengths = title_statistics.character_count + abstract_statistics.character_count
        first_days, last_days = map_distinct(inputs["date"], parse_date_range, np.int64).reshape(-1, 2).T
        columns = {
            "id": pc.utf8_trim_whitespace(as_texts(inputs["id"])),
            "title": titles,
            "text": abstracts,
            "has_text": ((abstract_statistics.character_count > 0) & (total_lengths < MAX_TEXT_CHARACTERS)).astype(
                np.uint8
            ),
            "content": hash_texts(abstracts) + np.uint64(3) * hash_texts(titles),
            "first_day": first_days,
            "last_day": last_days,
        }
        for role_name in ("references", "subjects"):
            lists = inputs.get(role_name, pa.array([[]] * len(batch.line_numbers), pa.large_list(TEXT)))
            if fragment.table.format == "csv":
                lists = pc.split_pattern(pc.binary_join(lists, pa.scalar(list_separator, TEXT)), list_separator)
            columns[role_name] = _trim_list_values(lists)

        is_valid = np.array(pc.not_equal(columns["id"], ""))
        is_valid[list(batch.errors)] = False
        url = f"{url_prefix}-{batch_index}.arrow"
        filesystem.write_arrow(url, pa.table(columns).filter(is_valid))
        shards.append(PaperShard(url, int(is_valid.sum()), int((~is_valid).sum())))
    return shards


def _trim_list_values(lists: pa.Array) -> pa.LargeListArray:
    """Trim whitespace from each value, and drop the values that are then empty."""
    values = pc.utf8_trim_whitespace(as_texts(lists.flatten()))
    is_nonempty = pc.not_equal(values, "").to_numpy(zero_copy_only=False)
    lengths = np.bincount(pc.list_parent_indices(lists).to_numpy()[is_nonempty], minlength=len(lists))
    return pa.LargeListArray.from_arrays(compute_offsets(lengths), values.filter(is_nonempty))


@functools.cache
def parse_date_range(date: str | None) -> tuple[int, int]:
    """Return the ordinals of the first and the last day that `date` may denote.

    Of an ambiguous date such as 01/02/2020, only the year is used. Without a year, the range is -UNDATED to UNDATED.
    """
    text = (date or "").strip()
    if match := re.match(r"([12]\d{3})(?:[-/.]?(0[1-9]|1[0-2])(?:[-/.]?(\d\d))?)?(?!\d)", text):
        year, month, day = match.groups()
    elif match := re.search(r"\b[12]\d{3}\b", text):
        year, month, day = match.group(), None, None
    else:
        return -UNDATED, UNDATED
    days_in_month = calendar.monthrange(int(year), int(month or 12))[1]
    if day and 1 <= int(day) <= days_in_month:
        first_day = last_day = int(day)
    else:
        first_day, last_day = 1, days_in_month
    return (
        datetime.date(int(year), int(month or 1), first_day).toordinal(),
        datetime.date(int(year), int(month or 12), last_day).toordinal(),
    )
