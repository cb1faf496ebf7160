"""The counts of rows whose text normalization changed, and their description in the summary and the dataset card."""

from typing import TypedDict


class CleaningSummary(TypedDict):
    """Counts of the rows read from files, including those that a later step drops."""

    changed: int
    markup_removed: int  # a subset of `changed`
    markup_kept: int  # rows with ambiguous markup


def format_cleaning_summary(source_name: str, summary: CleaningSummary) -> list[str]:
    lines = []
    if summary["changed"]:
        lines.append(
            f"{source_name}: cleaning changed {summary['changed']:,} rows, and removed HTML from "
            f"{summary['markup_removed']:,} of them."
        )
    if summary["markup_kept"]:
        lines.append(
            f"{source_name}: {summary['markup_kept']:,} rows keep HTML tags or entities that may be their subject. "
            "To remove them, set `steps: {strip_ambiguous_markup: true}` on the source."
        )
    return lines
