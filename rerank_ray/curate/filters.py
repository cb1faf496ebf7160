"""Steps 1 to 5: normalize the text of each pair, and record the first filter that rejects it."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.arrays import replace_column
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.partitions import SIDES, group_by_source
from rerank_ray.curate.rejects import RowCounts
from rerank_ray.curate.settings import Rules
from rerank_ray.formats.settings import MAX_TEXT_CHARACTERS
from rerank_ray.formats.value_conversion import TEXT
from rerank_ray.text.normalization import TextStatistics, normalize_texts


def apply_source_filters(
    rows: pa.Table, context: CurationContext, origin: Literal["files", "mined"]
) -> tuple[pa.Table, RowCounts]:
    """Apply each source's filters to its rows, and count the rows as read from `origin`."""
    counts = RowCounts()
    tables = []
    for source_index, source_rows in group_by_source(rows):
        counts.read[source_index, origin] = len(source_rows)
        rules = context.rules[source_index]
        if origin == "mined":
            # Mined text is already normalized. A second pass would remove the tags that the first one unescaped.
            rules = dataclasses.replace(rules, strip_markup=False)
        filtered_rows, query, passage = _apply_filters(source_rows, rules)
        tables.append(filtered_rows)
        for key, row_mask in (
            ("changed", query.is_changed | passage.is_changed),
            ("markup_removed", query.has_removed_markup | passage.has_removed_markup),
            ("markup_kept", query.has_kept_markup | passage.has_kept_markup),
        ):
            counts.cleaned[source_index, key] = int(row_mask.sum())
    return pa.concat_tables(tables), counts


def _apply_filters(rows: pa.Table, rules: Rules) -> tuple[pa.Table, TextStatistics, TextStatistics]:
    """Return all `rows` with normalized text and length columns, and the statistics of the queries and the passages.

    A null `reason` becomes the first failed filter.
    """
    profiles = {}
    for side in SIDES:
        texts, profiles[side] = normalize_texts(
            rows[side], rules.script or "latin", rules.strip_markup, rules.strip_ambiguous_markup
        )
        rows = replace_column(rows, side, texts)
        rows = rows.append_column(f"{side}_length", pa.array(profiles[side].character_count))
    reasons, failure_masks = zip(*_evaluate_filters(profiles["query"], profiles["passage"], rules), strict=True)
    failures = np.array(failure_masks)  # [filters, rows]
    first_failures = pa.array(failures.argmax(axis=0), mask=~failures.any(axis=0))
    rows = replace_column(rows, "reason", pc.coalesce(rows["reason"], pa.array(reasons, TEXT).take(first_failures)))
    return rows, profiles["query"], profiles["passage"]


def _evaluate_filters(query: TextStatistics, passage: TextStatistics, rules: Rules) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the reject reason and the mask of failing rows for each enabled filter, in order of precedence."""
    shorter_length = np.minimum(query.character_count, passage.character_count)
    longer_length = np.maximum(query.character_count, passage.character_count)
    yield "empty", shorter_length == 0
    yield "no_text", (query.letter_count + query.digit_count == 0) | (passage.letter_count + passage.digit_count == 0)
    if rules.script:
        # A side is often just a product name or an error code, so by default one side in the script is enough.
        yield (
            "language",
            (query.script_letter_count + passage.script_letter_count == 0)
            & (query.letter_count + passage.letter_count > 0),
        )
        if rules.min_script_share:
            for side in (query, passage):
                letter_counts = (
                    side.letter_count if rules.script == "latin" else side.script_letter_count + side.latin_letter_count
                )
                min_script_letters = rules.min_script_share * np.maximum(letter_counts, 1)
                yield "language", (side.letter_count > 0) & (side.script_letter_count < min_script_letters)
    yield "too_short", (query.character_count < rules.min_query) | (passage.character_count < rules.min_passage)
    yield "too_long", longer_length > min(rules.max_characters or MAX_TEXT_CHARACTERS, MAX_TEXT_CHARACTERS)
    if rules.max_length_ratio:
        yield "length_ratio", longer_length > rules.max_length_ratio * shorter_length
    if rules.drop_urls:
        yield "url", query.has_url + passage.has_url > 0
    if rules.drop_digits_only:
        yield "digits_only", (query.letter_count == 0) | (passage.letter_count == 0)
    if rules.max_word:
        yield "long_word", np.maximum(query.longest_word_length, passage.longest_word_length) > rules.max_word
