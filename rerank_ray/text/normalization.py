"""Normalize texts and, in the same pass, compute the statistics that the filters need."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.text import markup, unicode
from rerank_ray.text.unicode import (
    CONTROL,
    DIGIT,
    HAN,
    LATIN,
    LETTER,
    MARK,
    SPACE,
    THAI,
    TextColumn,
    decode_code_point,
    get_character_class,
    kernel,
)

_ANSI_COLOR_PATTERN = r"\x1b\[[0-9;]*m"


class TextStatistics(NamedTuple):
    """Each field has one integer per text. `_normalize_kernel` writes all but the last two, in this order."""

    character_count: np.ndarray
    letter_count: np.ndarray
    latin_letter_count: np.ndarray
    script_letter_count: np.ndarray  # letters of the `script` passed to `normalize_texts`
    digit_count: np.ndarray
    longest_word_length: np.ndarray  # characters of scripts written without spaces do not form words
    has_url: np.ndarray
    needs_slow_path: np.ndarray  # may contain markup, ANSI color codes or decomposed letters
    is_changed: np.ndarray
    has_removed_markup: np.ndarray
    has_kept_markup: np.ndarray  # ambiguous markup, which `strip_ambiguous_markup` would remove


def normalize_texts(
    column: TextColumn, script: str = "latin", strip_markup: bool = True, strip_ambiguous_markup: bool = False
) -> tuple[pa.LargeStringArray, TextStatistics]:
    """Collapse whitespace, compose letters (NFC), and remove control characters and, with `strip_markup`, HTML.

    Tags and entities that may be the subject of a text are removed only if `strip_ambiguous_markup` is also set.
    """
    texts, statistics = _run_normalize_kernel(column, script)
    needs_slow_path = TextStatistics(*statistics.T).needs_slow_path > 0
    if needs_slow_path.any():
        slow_texts, slow_statistics = _normalize_slow_path(
            unicode.as_texts(column).filter(needs_slow_path), script, strip_markup, strip_ambiguous_markup
        )
        texts = pc.replace_with_mask(texts, pa.array(needs_slow_path), slow_texts)
        statistics[needs_slow_path] = slow_statistics
    return texts, TextStatistics(*statistics.T)


def _normalize_slow_path(
    raw_texts: pa.Array, script: str, strip_markup: bool, strip_ambiguous_markup: bool
) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Add the steps that the kernel lacks: removal of ANSI color codes and markup, and NFC."""
    texts, _ = _run_normalize_kernel(pc.replace_substring_regex(raw_texts, _ANSI_COLOR_PATTERN, ""), script)
    strings = texts.to_pylist()
    has_removed_markup, has_kept_markup = np.zeros((2, len(strings)), bool)
    if strip_markup:
        for index, text in enumerate(strings):
            stripped_text = markup.strip_all_markup(text)
            if stripped_text != text:
                strings[index] = stripped_text if strip_ambiguous_markup else markup.strip_unambiguous_markup(text)
                has_kept_markup[index] = strings[index] == text
                has_removed_markup[index] = strings[index] != text
    texts, statistics = _run_normalize_kernel([unicodedata.normalize("NFC", text) for text in strings], script)
    fields = TextStatistics(*statistics.T)  # views of `statistics`
    fields.is_changed[:] = pc.not_equal(texts, raw_texts).to_numpy(zero_copy_only=False)
    fields.has_removed_markup[:] = has_removed_markup
    fields.has_kept_markup[:] = has_kept_markup
    return texts, statistics


def _run_normalize_kernel(column: TextColumn, script: str) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Collapse whitespace and remove control characters. Return the texts and their [texts, fields] statistics."""
    data, offsets = unicode.get_utf8_buffers(column)
    output_data = np.empty(offsets[-1] - offsets[0], np.uint8)
    output_offsets = np.zeros(len(offsets), np.int64)
    statistics = np.zeros((len(offsets) - 1, len(TextStatistics._fields)), np.int32)
    script_class = unicode.CLASS_BY_SCRIPT[script]
    _normalize_kernel(data, offsets, unicode.get_class_table(), script_class, output_data, output_offsets, statistics)
    return unicode.wrap_utf8_buffers(output_data, output_offsets), statistics


@kernel
def _normalize_kernel(
    data: np.ndarray,
    offsets: np.ndarray,
    class_table: np.ndarray,
    script_class: int,
    output_data: np.ndarray,
    output_offsets: np.ndarray,
    statistics: np.ndarray,
) -> None:
    output_offset = 0
    for row in range(len(offsets) - 1):
        character_count = letter_count = latin_letter_count = script_letter_count = digit_count = 0
        word_length = longest_word_length = 0
        has_url = needs_slow_path = is_changed = 0
        recent_characters = 0  # the last three, one byte each: lowercase ASCII, or 0 for any other character
        has_pending_space = False
        offset, end_offset = offsets[row], offsets[row + 1]
        while offset < end_offset:
            code_point, width = decode_code_point(data, offset)
            offset += width
            character_class = get_character_class(class_table, code_point)
            if character_class in (SPACE, CONTROL):
                needs_slow_path |= code_point == 0x1B  # ESC
                is_changed |= code_point != 0x20
                has_pending_space |= character_class == SPACE and character_count > 0
                continue
            if has_pending_space:
                output_data[np.uint64(output_offset)] = 0x20
                output_offset += 1
                character_count += 1
                word_length = 0
                recent_characters = 0
                has_pending_space = False
            # Most characters have at most two bytes, so copy the first and the last byte without a loop.
            first_byte, last_byte = data[np.uint64(offset - width)], data[np.uint64(offset - 1)]
            output_data[np.uint64(output_offset)] = first_byte
            output_data[np.uint64(output_offset + width - 1)] = last_byte
            for byte_index in range(1, width - 1):
                output_data[np.uint64(output_offset + byte_index)] = data[np.uint64(offset - width + byte_index)]
            output_offset += width
            character_count += 1
            word_length = 0 if character_class in (HAN, THAI) else word_length + 1
            longest_word_length = max(longest_word_length, word_length)
            if character_class >= LETTER:
                letter_count += 1
                latin_letter_count += character_class == LATIN
                script_letter_count += character_class == script_class
            else:
                digit_count += character_class == DIGIT
                needs_slow_path |= character_class == MARK or code_point == 0x3C or code_point == 0x26  # < and &
                # A URL is "/" after ":/", or "." after "www".
                has_url |= (code_point == 0x2F and recent_characters & 0xFFFF == 0x3A2F) or (
                    code_point == 0x2E and recent_characters == 0x777777
                )
            recent_characters = ((recent_characters << 8) | (code_point | 0x20 if code_point < 0x80 else 0)) & 0xFFFFFF
        output_offsets[row + 1] = output_offset
        is_changed |= output_offset - output_offsets[row] != end_offset - offsets[row]
        row_statistics = (
            character_count,
            letter_count,
            latin_letter_count,
            script_letter_count,
            digit_count,
            longest_word_length,
            has_url,
            needs_slow_path,
            is_changed,
        )
        for field_index, value in enumerate(row_statistics):
            statistics[row, field_index] = value
