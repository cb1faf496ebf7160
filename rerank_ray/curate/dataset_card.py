"""Render the dataset's README.md."""

import re

import yaml

from rerank_ray.console.tables import format_markdown_table
from rerank_ray.curate.context import CurationContext
from rerank_ray.curate.settings import SPLITS
from rerank_ray.curate.statistics import DatasetStatistics
from rerank_ray.curate.summary import CurateSummary, build_source_table, format_cleaning_and_mining
from rerank_ray.formats.column_mapping import describe_columns
from rerank_ray.formats.dataset_card import make_card_config

NON_COMMERCIAL_PATTERN = re.compile(r"\bNC\b|non.?commercial|research", re.I)


def render_dataset_card(context: CurationContext, summary: CurateSummary, statistics: DatasetStatistics) -> str:
    groups = summary["groups"]
    label_rows = [
        [split, summary["positives"][split], row_count - summary["positives"][split]]
        for split, row_count in summary["splits"].items()
    ]
    column_rows = [
        [name, *describe_columns(columns["roles"], columns["unused"])]
        for name, source in summary["sources"].items()
        for columns in source.get("columns", [])
    ]
    length_rows = [[side, *lengths.values()] for side, lengths in summary["lengths"].items()]
    example_rows = [
        [context.source_names[source_index], label, example.query, example.passage]
        for (source_index, label), example in sorted(statistics.examples.items())
    ]
    blocks = [
        _render_front_matter(context, summary),
        "# Reranker training pairs",
        f"{summary['kept']:,} rows of `query`, `passage`, `label` and `source`, curated by rerank_ray.",
        "## Sources and splits",
        format_markdown_table(*build_source_table(summary)),
        f"Splits take whole groups. There are {groups['count']:,}; the largest has {groups['largest']:,} rows.",
        "## Input columns",
        format_markdown_table(["source", "roles", "unused"], column_rows),
        "## Labels",
        format_markdown_table(["split", "positive", "negative"], label_rows),
        "## Length in characters",
        format_markdown_table(["side", "min", "median", "mean", "95%", "max"], length_rows),
        "## Funnel",
        f"{summary['read']:,} rows were read, of which {summary['mined']:,} are mined negatives.",
        _render_funnel(summary),
        *format_cleaning_and_mining(summary),
        "## Examples",
        format_markdown_table(["source", "label", "query", "passage"], example_rows),
        "## Licences",
        _render_licences(context),
    ]
    return "\n\n".join(blocks) + "\n"


def _render_front_matter(context: CurationContext, summary: CurateSummary) -> str:
    data_files = [{"split": split, "path": f"{split}/*.parquet"} for split in SPLITS if summary["splits"][split]]
    metadata = {
        "task_categories": ["text-ranking"],
        "configs": [make_card_config("default", data_files, context.directories.fingerprint)],
    }
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---"


def _render_funnel(summary: CurateSummary) -> str:
    rows = []
    remaining_count = summary["read"]
    for reason, dropped_count in summary["dropped"].items():
        remaining_count -= dropped_count
        rows.append([reason, dropped_count, remaining_count])
    return format_markdown_table(["reason", "dropped", "left"], rows)


def _render_licences(context: CurationContext) -> str:
    licences = [
        (name, source.licence or "not stated")
        for name, source in zip(context.source_names, context.sources, strict=True)
    ]
    non_commercial = ", ".join(name for name, licence in licences if NON_COMMERCIAL_PATTERN.search(licence))
    if non_commercial:
        notice = (
            f"**Non-commercial: {non_commercial}.** Their terms may extend to this dataset and to models trained on it."
        )
    else:
        notice = "No source is stated to be non-commercial."
    return f"{notice}\n\n{format_markdown_table(['source', 'licence'], licences)}"
