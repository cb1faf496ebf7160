"""Groups of linked rows, split sizes and class balance."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.curate.split_assignment import split_groups
from tests.curate.helpers import write_pair_source
from tests.support.data import generate_sentence, run_curate

GROUP_COUNT = 500


@pytest.fixture(scope="module")
def linked_input(tmp_path_factory):
    """Groups whose rows are linked by a duplicate query, a near-duplicate query or a reversed pair."""
    rng = random.Random(0)
    rows = []
    group_by_query = {}
    for group_index in range(GROUP_COUNT):
        query, passage = generate_sentence(rng, 15), generate_sentence(rng)
        group_rows = [(variant, generate_sentence(rng), 1) for variant in (query, query.upper() + "!", query + " же")]
        group_rows.append((query, passage, 0))
        if group_index % 6 == 3:
            group_rows.append((passage, query, 0))
        group_by_query |= {row_query: group_index for row_query, _, _ in group_rows}
        rows += group_rows
    sources = {"a": write_pair_source(tmp_path_factory.mktemp("linked_input") / "a.jsonl", rows)}
    return SimpleNamespace(sources=sources, row_count=len(rows), group_by_query=group_by_query)


@pytest.fixture(scope="module")
def linked_run(cluster, tmp_path_factory, linked_input):
    summary, kept_rows, _ = run_curate(tmp_path_factory.mktemp("linked"), linked_input.sources)
    return SimpleNamespace(summary=summary, kept_rows=kept_rows)


def test_linked_rows_share_a_split(linked_input, linked_run):
    group_splits = {(linked_input.group_by_query[row["query"]], row["split"]) for row in linked_run.kept_rows}
    assert len(group_splits) == GROUP_COUNT


def test_summary_reports_group_count_and_largest_size(linked_run):
    assert linked_run.summary["groups"]["count"] == GROUP_COUNT
    assert linked_run.summary["groups"]["largest"] == 5


def test_split_sizes_match_the_default_fractions(linked_input, linked_run):
    fractions = [size / linked_input.row_count for size in linked_run.summary["splits"].values()]
    assert fractions == pytest.approx([0.8, 0.1, 0.1], abs=0.01)


def test_max_class_ratio_holds_in_every_split(cluster, tmp_path, linked_input):
    summary, _, _ = run_curate(tmp_path, linked_input.sources, steps={"max_class_ratio": 2})
    for split, row_count in summary["splits"].items():
        positive_count = summary["positives"][split]
        assert positive_count == 2 * (row_count - positive_count)


@given(
    small_sizes=st.lists(st.integers(1, 4), min_size=300, max_size=400),
    outlier_size=st.integers(1, 501),
    source_count=st.integers(1, 20),
)
def test_split_groups_is_within_one_percentage_point(small_sizes, outlier_size, source_count):
    rng = np.random.default_rng(0)
    group_sizes = np.array([*small_sizes, outlier_size], np.float64)
    group_sources = np.append(rng.integers(source_count, size=len(small_sizes)), 0)
    split_fractions = np.tile([0.8, 0.1, 0.1], (source_count, 1))
    splits = split_groups(group_sizes, rng.permutation(len(group_sizes)), group_sources, split_fractions)
    assert np.bincount(splits, group_sizes) / group_sizes.sum() == pytest.approx(split_fractions[0], abs=0.01)


def test_held_out_splits_are_not_biased_by_group_size(cluster, tmp_path):
    rng = random.Random(0)
    rows = []
    for group_size in [1, 8] * 1000:
        query = generate_sentence(rng)
        rows += [(query, generate_sentence(rng), 1) for _ in range(group_size)]
    _, kept_rows, _ = run_curate(tmp_path, {"a": write_pair_source(tmp_path / "a.jsonl", rows)})
    for split in ("val", "test"):
        queries = [row["query"] for row in kept_rows if row["split"] == split]
        assert len(queries) / len(set(queries)) == pytest.approx(4.5, abs=0.8)
