"""Hypothesis strategies shared by the text tests."""

from hypothesis import strategies as st

# Several scripts, characters of one to four UTF-8 bytes, whitespace, control characters and a combining mark.
TEXTS = st.text("abcAB ёЁйЙłŁ中文😀12\t\n\u00a0\u200b\ufeff\x00\u0306.", max_size=30)
