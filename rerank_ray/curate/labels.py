"""Convert a source's labels, in any spelling, to numbers from 0 to 1."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rerank_ray.curate.settings import SourceSettings
from rerank_ray.formats.column_profile import MAX_DISTINCT_LABELS
from rerank_ray.formats.value_conversion import map_distinct, normalize_label
from rerank_ray.settings import REQUIRED

NLI = {"entailment": 1.0, "neutral": 1.0, "contradiction": 0.0, "notentailment": 0.0}
UNKNOWN_LABEL = math.nan
IGNORED_LABEL = math.inf
MAX_UNKNOWN_PER_POSITIVE = 0.1


def read_labels(column: pa.Array, source: SourceSettings, class_names: Sequence[str] = ()) -> np.ndarray:
    """Return each label's value: UNKNOWN_LABEL if unrecognized, IGNORED_LABEL if `source.labels` maps it to null."""
    overrides = normalize_label_map(source)
    defaults = {} if source.kind == "graded" else NLI
    label_values = defaults | overrides
    class_name_by_index = {normalize_label(index): normalize_label(name) for index, name in enumerate(class_names)}

    def parse_label(label: str | None) -> float:
        normalized = normalize_label(label or "")
        if normalized not in overrides:
            normalized = class_name_by_index.get(normalized, normalized)
        value = label_values.get(normalized, UNKNOWN_LABEL)
        # NLI datasets disagree on whether 0 is entailment, so their numbers need class names or `source.labels`.
        if math.isnan(value) and source.kind != "nli" and isinstance(normalized, float):
            value = normalized if source.kind == "graded" or 0 <= normalized <= 1 else UNKNOWN_LABEL
        if source.threshold is not None and math.isfinite(value):
            return float(value >= source.threshold)
        return value

    return map_distinct(column, parse_label, np.float32)


def normalize_label_map(source: SourceSettings) -> dict[float | str, float]:
    """Return `source.labels` with normalized keys, and IGNORED_LABEL in place of null."""
    return {normalize_label(label): IGNORED_LABEL if value is None else value for label, value in source.labels.items()}


def find_unmapped_labels(values: Sequence[str], source: SourceSettings, class_names: Sequence[str] = ()) -> list[str]:
    """Return the unknown labels among `values`, or none if they are rare enough to be typos."""
    if source.kind == "lists":  # any number is a grade
        label_map = normalize_label_map(source)
        numbers = [label_map.get(label, label) for label in map(normalize_label, values)]
        labels = np.array([UNKNOWN_LABEL if isinstance(number, str) else number for number in numbers])
    else:
        labels = read_labels(pa.array(values, pa.string()), source, class_names)
    unknown_values = [value for value, label in zip(values, labels, strict=True) if math.isnan(label)]
    # Most rows are often negatives, so they would hide the loss of every positive.
    positive_count = int(np.count_nonzero(np.isfinite(labels) & (labels > 0)))
    is_rare = len(unknown_values) <= max(positive_count * MAX_UNKNOWN_PER_POSITIVE, min(positive_count, 1))
    return [] if is_rare else sorted(set(unknown_values))


def has_only_positive_grades(values: Sequence[str]) -> bool:
    """Return whether `values` are whole grades on a scale that starts at 1, so that a list would have no negative."""
    labels = set(map(normalize_label, values))
    is_positive = all(isinstance(label, float) and label >= 1 and label.is_integer() for label in labels)
    return is_positive and 1 < len(labels) <= MAX_DISTINCT_LABELS


def infer_label_settings(values: Sequence[str], kind: str) -> dict[str, object]:
    """Return the settings that a source of kind `pairs` or `lists` needs for the labels in `values`."""
    distinct_values = sorted(set(values))
    label_counts = Counter(map(normalize_label, values))
    labels = label_counts.keys()
    if kind == "pairs":
        if labels & (NLI.keys() - {"neutral"}):
            return {"kind": "nli"}
        grades = sorted(label for label in labels if isinstance(label, float))
        if len(grades) > 2 and grades[-1] > 2 * grades[-2] > 0 and label_counts[grades[-1]] == 1:
            del label_counts[grades.pop()]  # a typo or a row of totals
        if len(grades) > len(labels) / 2 and (max(grades) > 1 or (min(grades) < 0 and len(grades) > 3)):
            return {"kind": "graded", "threshold": (min(grades) + max(grades)) / 2}
    is_unknown = len(labels) <= MAX_DISTINCT_LABELS and find_unmapped_labels(values, SourceSettings(kind=kind))
    if is_unknown or (kind == "lists" and has_only_positive_grades(values)):
        return {"labels": dict.fromkeys(distinct_values, REQUIRED)}
    return {}
