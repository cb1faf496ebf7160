"""Count the rows that a task reads and drops, and write the dropped rows to `rejected/`."""

import dataclasses
import uuid
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.curate.context import CurationContext
from rerank_ray.formats.parquet import write_parquet
from rerank_ray.formats.value_conversion import TEXT

REJECTED_SCHEMA = pa.schema(
    {
        "query": TEXT,
        "passage": TEXT,
        "label": pa.float32(),
        "source": TEXT,
        "reason": TEXT,
        "detail": TEXT,
        "file": TEXT,
        "line": pa.int64(),
        "kept_query": TEXT,
        "kept_passage": TEXT,
        "kept_source": TEXT,
    }
)
MAX_UNKNOWN_LABELS_PER_BATCH = 50


@dataclasses.dataclass
class RowCounts:
    """The counters of one or more tasks, and the output files that those tasks wrote."""

    # Keyed by (source index, origin), where the origin is "files" or "mined".
    read: Counter[tuple[int, str]] = dataclasses.field(default_factory=Counter)
    # Keyed by (source index, reject reason).
    dropped: Counter[tuple[int, str]] = dataclasses.field(default_factory=Counter)
    # Keyed by (source index, label).
    unknown_labels: Counter[tuple[int, str]] = dataclasses.field(default_factory=Counter)
    # Keyed by (source index, a key of `CleaningSummary`).
    cleaned: Counter[tuple[int, str]] = dataclasses.field(default_factory=Counter)
    # Both are keyed by source index.
    requested_negatives: Counter[int] = dataclasses.field(default_factory=Counter)
    queries_without_negatives: Counter[int] = dataclasses.field(default_factory=Counter)
    output_files: list[str] = dataclasses.field(default_factory=list)

    def __iadd__(self, other: RowCounts) -> RowCounts:
        self.read += other.read
        self.dropped += other.dropped
        self.unknown_labels += other.unknown_labels
        self.cleaned += other.cleaned
        self.requested_negatives += other.requested_negatives
        self.queries_without_negatives += other.queries_without_negatives
        self.output_files += other.output_files
        return self


def write_rejected_rows(rows: pa.Table, context: CurationContext) -> RowCounts:
    """Write `rows`, each of which has a `reason`, to a new file, and return their counts."""
    if not len(rows):
        return RowCounts()
    columns = {name: rows[name] for name in REJECTED_SCHEMA.names if name in rows.column_names}
    dictionaries = {"source": context.source_names, "kept_source": context.source_names, "file": context.redacted_urls}
    for name, dictionary in dictionaries.items():
        if name in columns:
            columns[name] = pa.array(dictionary, TEXT).take(columns[name])
    columns = {field.name: columns.get(field.name, pa.nulls(len(rows), field.type)) for field in REJECTED_SCHEMA}
    # The name is random, so that a retried task cannot corrupt a finished file.
    relative_path = f"rejected/{uuid.uuid4().hex[:12]}.parquet"
    write_parquet(f"{context.directories.staging_directory}/{relative_path}", pa.table(columns, schema=REJECTED_SCHEMA))

    counts = RowCounts(dropped=_count_values_by_source(rows, "reason"), output_files=[relative_path])
    if "detail" in rows.column_names:
        label_counts = _count_values_by_source(rows.filter(pc.equal(rows["reason"], "unknown_label")), "detail")
        counts.unknown_labels.update(dict(label_counts.most_common(MAX_UNKNOWN_LABELS_PER_BATCH)))
    return counts


def _count_values_by_source(rows: pa.Table, column: str) -> Counter[tuple[int, str]]:
    group_columns = ["source", column]
    groups = rows.select(group_columns).group_by(group_columns, use_threads=False).aggregate([([], "count_all")])
    return Counter({(group["source"], group[column] or ""): group["count_all"] for group in groups.to_pylist()})
