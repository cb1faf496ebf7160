"""The code point ranges of each script, and the script of each language."""

# Both ends of a range are inclusive.
SCRIPT_RANGES = {
    "latin": [(0x41, 0x24F), (0x1E00, 0x1EFF), (0xFF21, 0xFF5A)],
    "cyrillic": [(0x400, 0x52F)],
    "greek": [(0x370, 0x3FF), (0x1F00, 0x1FFF)],
    "hebrew": [(0x590, 0x5FF)],
    "arabic": [(0x600, 0x6FF), (0x750, 0x77F), (0xFB50, 0xFDFF), (0xFE70, 0xFEFF)],
    "devanagari": [(0x900, 0x97F)],
    "thai": [(0xE00, 0xE7F)],
    "hangul": [(0x1100, 0x11FF), (0x3130, 0x318F), (0xAC00, 0xD7AF)],
    "han": [(0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x323AF)],  # with Japanese kana
}

_LANGUAGES_BY_SCRIPT = {
    "latin": "en pl cs da de es et fi fr hr hu id it lt lv nl pt ro sk sl sv tr vi",
    "cyrillic": "ru be bg kk mk uk",
    "greek": "el",
    "hebrew": "he",
    "arabic": "ar fa ur",
    "devanagari": "hi",
    "thai": "th",
    "hangul": "ko",
    "han": "zh ja",
}
SCRIPT_BY_LANGUAGE = {
    language: script for script, languages in _LANGUAGES_BY_SCRIPT.items() for language in languages.split()
}
