import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.text.normalization import normalize_texts
from tests.text.strategies import TEXTS

TEXT_LISTS = st.lists(TEXTS, max_size=5)


def normalize_text(text):
    normalized, _ = normalize_texts([text])
    (result,) = normalized.to_pylist()
    return result


def normalize_sliced_array(texts):
    """Pass an array with a nonzero offset, which the kernel must respect."""
    return normalize_texts(pa.array(["sliced off", *texts]).slice(1), "cyrillic")


def normalize_in_python(text):
    visible = "".join(char for char in text if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf"))
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def test_whitespace_is_collapsed():
    assert normalize_text("  ёж \t й\u00a0łąka\r\n") == "ёж й łąka"


def test_decomposed_letters_are_composed():
    assert normalize_text("и\u0306од") == "йод"


def test_control_characters_are_removed():
    assert normalize_text("\ufeffa\x00b\u00adc") == "abc"


def test_ansi_color_codes_are_removed():
    assert normalize_text("\x1b[1;32mgreen\x1b[0m") == "green"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("plain text", 0), ("R&D", 0), ("", 0), ("a\nb", 1), ("a  b", 1), ("a ", 1), ("и\u0306", 1), ("<p>a</p>", 1)],
)
def test_changed_texts_are_flagged(text, expected):
    _, statistics = normalize_texts([text])
    assert statistics.is_changed.tolist() == [expected]


@given(TEXT_LISTS)
def test_changed_flag_matches_python_reference(texts):
    _, statistics = normalize_sliced_array(texts)
    assert statistics.is_changed.tolist() == [normalize_in_python(text) != text for text in texts]


@given(TEXT_LISTS)
def test_normalized_texts_match_python_reference(texts):
    normalized, _ = normalize_sliced_array(texts)
    assert normalized.to_pylist() == [normalize_in_python(text) for text in texts]


@given(TEXT_LISTS)
def test_character_count_is_normalized_length(texts):
    _, statistics = normalize_sliced_array(texts)
    assert statistics.character_count.tolist() == [len(normalize_in_python(text)) for text in texts]


@given(TEXT_LISTS)
def test_script_letter_count_matches_unicode_names(texts):
    _, statistics = normalize_sliced_array(texts)
    expected = [sum("CYRILLIC" in unicodedata.name(char) for char in normalize_in_python(text)) for text in texts]
    assert statistics.script_letter_count.tolist() == expected
