import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rerank_ray.model.batching import batch_by_token_budget, batch_evenly, partition_micro_batches

LENGTHS = st.lists(st.integers(1, 50), min_size=1, max_size=40).map(np.array)
TOKEN_BUDGETS = st.integers(1, 100)


def assert_valid_batches(batches, lengths, token_budget):
    """Each row occurs exactly once, and only a batch of a single row may exceed `token_budget`."""
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(len(batch) < 2 or lengths[batch].sum() <= token_budget for batch in batches)


@given(LENGTHS, TOKEN_BUDGETS)
def test_batches_contain_each_row_once_within_the_token_budget(lengths, token_budget):
    assert_valid_batches(batch_by_token_budget(lengths, token_budget), lengths, token_budget)


@given(LENGTHS, st.integers(1, 4), TOKEN_BUDGETS)
def test_workers_receive_equal_numbers_of_valid_micro_batches(lengths, worker_count, token_budget):
    batches_by_worker = partition_micro_batches(lengths, worker_count, token_budget)
    assert len({len(batches) for batches in batches_by_worker}) == 1
    assert_valid_batches([batch for batches in batches_by_worker for batch in batches], lengths, token_budget)


@given(LENGTHS, TOKEN_BUDGETS)
def test_even_batches_are_sorted_by_length_and_near_the_token_budget(lengths, token_budget):
    for count_multiple in (1, 2):
        batches = batch_evenly(lengths, token_budget, count_multiple)
        assert np.concatenate(batches).tolist() == np.argsort(-lengths, kind="stable").tolist()
        assert all(0 < lengths[batch].sum() <= token_budget + lengths.max() for batch in batches)
