"""Text tables for the console and for model and dataset cards."""

import html
import re
from collections.abc import Sequence

from tabulate import tabulate


def format_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table that is aligned for a terminal and is also valid Markdown."""
    cells = [[_format_cell(value) for value in row] for row in rows]
    alignments = None
    if rows:
        alignments = ["left" if isinstance(value, str) else "right" for value in rows[0]]
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True, colalign=alignments)


def format_markdown_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table for a card. String cells are escaped, so that the user's text is not rendered as markup."""
    escaped_rows = [[_escape_markdown(value) if isinstance(value, str) else value for value in row] for row in rows]
    return format_table(headers, escaped_rows)


def _format_cell(value: object) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)


def _escape_markdown(text: str) -> str:
    single_line = " ".join(text.split())
    return re.sub(r"([\\`*\[\]|~$]|\b_|_\b)", r"\\\1", html.escape(single_line, quote=False))
