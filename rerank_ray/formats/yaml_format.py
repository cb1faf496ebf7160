"""Formatting of values as recipe text, for `init` and for advice in error messages."""

import json
import re


def format_yaml_value(value: object) -> str:
    """Return `value` in YAML flow style. A string is quoted if YAML or OmegaConf's `${...}` could reinterpret it."""
    if isinstance(value, dict):
        entries = [f"{format_yaml_value(key)}: {format_yaml_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_yaml_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"(?i)(?!(null|true|false|yes|no|on|off|y|n)$)[^\W\d][\w./-]*", value):
        return value
    return json.dumps(escape_interpolations(value), ensure_ascii=False)


def escape_interpolations(text: str) -> str:
    """Escape each `${`, so that OmegaConf reads `text` literally."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
