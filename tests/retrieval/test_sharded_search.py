"""Searching the shards of a corpus in parallel."""

import uuid

import numpy as np
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st

from rerank_ray.arrays import compute_offsets
from rerank_ray.retrieval import sharded_search
from rerank_ray.retrieval.exact import fill_heaps


@settings(derandomize=True, deadline=None)
@given(
    shard_sizes=st.lists(st.sampled_from([0, 1, 500, 20_000, 300_000]), min_size=1, max_size=40).filter(any),
    query_count=st.integers(1, 2_000_000),
    cpu_count=st.integers(1, 3200),
)
def test_plan_covers_each_shard_once(shard_sizes, query_count, cpu_count):
    plan = sharded_search.plan_search(compute_offsets(shard_sizes), query_count, 100, cpu_count)
    assert [index for shard_range in plan.shard_ranges for index in shard_range] == list(range(len(shard_sizes)))
    assert 1 <= plan.query_batch_count <= query_count
    assert query_count * 100 / plan.query_batch_count <= sharded_search.MAX_HITS_PER_TASK


@pytest.mark.parametrize("cpu_count", [1, 30], ids=["divided_corpus", "divided_queries"])
def test_hits_match_a_full_sort_and_each_shard_is_read_once(cluster, tmp_path, monkeypatch, cpu_count):
    monkeypatch.setattr(sharded_search, "MIN_DOCUMENTS_PER_TASK", 20)
    monkeypatch.setattr(sharded_search, "MIN_QUERIES_PER_TASK", 5)
    monkeypatch.setattr(sharded_search.resources, "get_max_cpu_count", lambda: cpu_count)
    rng = np.random.default_rng(0)
    # Multiples of 1/4 have exact products, and many ties.
    documents, queries = (rng.integers(-2, 3, (count, 4)).astype(np.float32) / 4 for count in (240, 20))
    id_ranks = rng.permutation(len(documents))
    shards = np.split(documents, 12)

    def read_shard(shard_index):
        (tmp_path / f"{shard_index}.{uuid.uuid4()}").touch()
        return shards[shard_index]

    hits_ref = sharded_search.search_in_parallel(
        prepare_queries=lambda indices: queries[indices],
        read_shard=read_shard,
        search_shards=fill_heaps,
        query_indices=np.arange(len(queries)),
        shard_offsets=compute_offsets([len(shard) for shard in shards]),
        id_ranks=id_ranks,
        depth=30,
        label="test",
    )
    expected = [np.lexsort((-id_ranks, -scores))[:30].tolist() for scores in queries @ documents.T]
    assert ray.get(hits_ref).documents.tolist() == expected
    assert sorted(int(path.stem) for path in tmp_path.iterdir()) == list(range(len(shards)))
