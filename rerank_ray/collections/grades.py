"""Conversion of a collection's labels, which are numbers or words, to relevance grades."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rerank_ray.collections.layout import MAX_LISTED_NAMES, Layout
from rerank_ray.errors import UserError
from rerank_ray.formats.value_conversion import map_distinct, normalize_label
from rerank_ray.formats.yaml_format import format_yaml_value

_UNKNOWN_GRADE = math.inf


class UnknownLabelError(UserError):
    """Some labels need an entry in the setting `labels`."""

    labels: list[str]


def parse_grades(
    labels: pa.ChunkedArray,
    grade_by_label: Mapping[object, int | None],
    url: str,
    line_numbers: pa.ChunkedArray | None = None,
    allow_fractions: bool = False,
) -> np.ndarray:
    """Return each label's grade, or NaN if `grade_by_label` maps it to None. Raise UnknownLabelError if it has none."""
    overrides = {
        normalize_label(label): math.nan if grade is None else grade for label, grade in grade_by_label.items()
    }

    def parse_grade(label: str) -> float:
        normalized = normalize_label(label)
        if normalized in overrides:
            return overrides[normalized]
        if isinstance(normalized, float) and (allow_fractions or normalized.is_integer()):
            return overrides.get(math.floor(normalized + 0.5), normalized)  # the advice lists rounded grades
        return _UNKNOWN_GRADE

    labels = labels.fill_null("")
    grades = map_distinct(labels, parse_grade)
    is_unknown = grades == _UNKNOWN_GRADE
    if not is_unknown.any():
        return grades

    location = url if line_numbers is None else f"{url}, line {line_numbers[int(is_unknown.argmax())]}"
    unknown_labels = pc.unique(labels.filter(is_unknown)).to_pylist()
    # The known words are listed too, since their default grades need not suit the user's scale.
    words = [label for label in pc.unique(labels).to_pylist() if label.isalpha()]
    listed_labels = list(dict.fromkeys([*unknown_labels, *words, *map(str, grade_by_label)]))[:MAX_LISTED_NAMES]
    error = UnknownLabelError(
        f"{location}: a grade must be a whole number, got {unknown_labels[0][:100]!r}. {_format_advice(listed_labels)}"
    )
    error.labels = listed_labels
    raise error


def check_irrelevant_grade(tables: Mapping[str, pa.Table], layout: Layout) -> None:
    """Raise UserError if pairs or lists have several grades and all are relevant, as on a scale from 1 to 5."""
    has_lists = any(task.table_kind == "lists" for task in layout.read_tasks)
    grades = sorted(pc.unique(tables["qrels" if has_lists else "pairs"]["score"]).to_pylist())
    if len(grades) > 1 and grades[0] > 0 and not layout.settings.labels:
        labels = [f"{grade:g}" for grade in grades[:MAX_LISTED_NAMES]]
        raise UserError(
            f"{layout.location}: the lowest grade is {labels[0]}, so every pair would be relevant. "
            + _format_advice(labels)
        )


def _format_advice(labels: Iterable[str]) -> str:
    entries = ", ".join(f"{format_yaml_value(label)}: GRADE" for label in labels)
    return (
        f"Set `labels: {{{entries}}}`, where each GRADE is 0 for irrelevant, 1 or more for relevant, "
        "or null to drop those rows."
    )
