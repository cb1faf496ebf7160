"""Ranges of scripts, for the character classes of regular expressions."""

KANA_AND_HAN = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces
THAI_AND_LAO = "\u0e00-\u0eff"  # likewise
HANGUL = "\uac00-\ud7af"
