"""Rows that contain a query's entire passage list, in any of `layouts.LIST_LAYOUTS`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rerank_ray.formats.column_mapping import QUERY, Content, Role, make_role
from rerank_ray.formats.layouts import get_layout_aliases
from rerank_ray.formats.value_conversion import normalize_label


def _make_list_role(role_name: str, content: Content | None, other_aliases: str = "") -> Role:
    return make_role(f"{get_layout_aliases(role_name)} {other_aliases}", shape="list", content=content)


POSITIVES = _make_list_role("positives", "positives", "answer passage document")
NEGATIVES = _make_list_role("negatives", "negatives")
_QUERY = dataclasses.replace(QUERY, aliases=(*QUERY.aliases, *get_layout_aliases("query").split()))
_PASSAGES = _make_list_role("passages", "passages", "positive answer passage document")
_LABELS = _make_list_role("labels", "labels")
_SCORES = _make_list_role("scores", "numbers")
_RIGHT_INDICES = make_role(get_layout_aliases("right"), shape="nullable_list", content="numbers")
# A form is one acceptable set of roles. Of those that match equally well, the first is used.
FORMS: list[dict[str, Role]] = [
    {
        "query": _QUERY,
        "positives": POSITIVES,
        "negatives": NEGATIVES,
        "scores": _make_list_role("scores", "numbers", "labels label").as_optional(),
        "positive_scores": _make_list_role("positive_scores", "numbers").as_optional(),
        "negative_scores": _make_list_role("negative_scores", "numbers").as_optional(),
    },
    {"query": _QUERY, "passages": _PASSAGES, "labels": _LABELS, "scores": _SCORES.as_optional()},
    {"query": _QUERY, "passages": _PASSAGES, "right": _RIGHT_INDICES},
    {"query": _QUERY, "passages": _PASSAGES, "scores": _SCORES},
]


def get_negatives(row: Mapping[str, Any]) -> list[str | None]:
    """Return the passages of the roles `negatives`, `negatives 2` and so on."""
    return [text for role_name in row if role_name.split()[0] == "negatives" for text in row[role_name] or []]


def parse_list_row(
    row: Mapping[str, Any], label_values: Mapping[float | str, float] | None = None
) -> list[tuple[str | None, float, float]]:
    """Return (passage, label in [0, 1], score) for each passage. Raise ValueError if `row` is malformed.

    Without scores, the labels or grades serve as scores. Without labels, the top-scored passage is the positive.
    `label_values` maps normalized labels to numbers.
    """
    scores = _parse_numbers(row, "scores")
    if "passages" not in row:
        passages, labels, scores = _merge_positives_and_negatives(row, scores)
    else:
        passages = row["passages"] or []
        if "right" in row:
            labels = _convert_indices_to_labels(row, len(passages))
        else:
            labels = _parse_numbers(row, "labels", label_values)

    if not passages:
        raise ValueError("the list is empty")
    if len(scores or labels) != len(passages) or len(labels) not in (0, len(passages)):
        raise ValueError(f"{len(passages)} passages have {len(labels)} labels and {len(scores or labels)} scores")
    scores = scores or labels
    if not labels or _express_only_order(labels):
        values = labels or scores
        labels = [float(value == max(values) > min(values)) for value in values]
    clipped_labels = [min(max(label, 0), 1) for label in labels]
    return list(zip(passages, clipped_labels, scores, strict=True))


def _express_only_order(labels: list[float]) -> bool:
    """Return whether `labels` are logits or negated ranks, in which 0 is not the boundary of relevance."""
    are_logits = not all(0 <= label <= 1 or label.is_integer() for label in labels)
    # With only 0 and one negative grade, the latter marks spam or an unjudged passage.
    return are_logits or max(labels) < 0 or (max(labels) == 0 and len(set(labels)) > 2)


def _convert_indices_to_labels(row: Mapping[str, Any], passage_count: int) -> list[float]:
    indices = _parse_numbers(row, "right")
    if not indices or not set(indices) <= set(range(passage_count)):
        raise ValueError(
            f"the answers must be 0-based indices into {passage_count} passages, not {row['right']!r:.100}"
        )
    return [float(index in indices) for index in range(passage_count)]


def _merge_positives_and_negatives(
    row: Mapping[str, Any], scores: list[float]
) -> tuple[list[str | None], list[float], list[float]]:
    """Return the passages, labels and scores of a row with separate columns for positives and negatives."""
    positives = row["positives"] or []
    negatives = get_negatives(row)
    labels = [1.0] * len(positives) + [0.0] * len(negatives)

    positive_scores = _parse_numbers(row, "positive_scores")
    negative_scores = _parse_numbers(row, "negative_scores")
    if positive_scores or negative_scores:
        if len(positive_scores) != len(positives) or len(negative_scores) != len(negatives):
            raise ValueError("the positives' and negatives' scores are not one for each")
        scores = positive_scores + negative_scores
    elif len(scores) == len(negatives) and len(positives) == 1:
        # The scores are the positive's margins over the negatives.
        scores = [0.0, *(-margin for margin in scores)]
    return positives + negatives, labels, scores


def _parse_numbers(
    row: Mapping[str, Any], role_name: str, label_values: Mapping[float | str, float] | None = None
) -> list[float]:
    values = row.get(role_name) or []
    numbers = []
    for label in map(normalize_label, values):
        number = label_values.get(label, label) if label_values else label
        if isinstance(number, str) or abs(number) >= 1e30:
            raise ValueError(f"{role_name} must be numbers, not {values!r:.100}")
        numbers.append(float(number))
    return numbers
