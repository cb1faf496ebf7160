"""The summary of the citations stage. Manifests store its keys."""

from typing import TypedDict


class CitationSummary(TypedDict):
    table: dict[str, int]  # counts in the source table, by description
    sets: dict[str, dict[str, int]]  # by output directory: counts of queries, documents and each strategy's candidates


def format_counts(counts: dict[str, int]) -> str:
    """Join the non-zero counts, as in "1,200 papers, 3 self-citations"."""
    return ", ".join(f"{count:,} {description}" for description, count in counts.items() if count)
