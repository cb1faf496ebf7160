"""The order in which training reads the stored examples."""

import dataclasses
import itertools
import random
import weakref

import pytest

from rerank_ray.train.dataset import Shard
from tests.train.shards import write_tokenized_dataset

ROW_COUNT = 103
BATCH_SIZE = 10
STEPS_PER_EPOCH = 11
EPOCH_COUNT = 3
SEED = 7


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, make_tiny_model):
    return write_tokenized_dataset(tmp_path_factory.mktemp("shards"), make_tiny_model(), [1] * ROW_COUNT, shard_count=5)


@pytest.fixture(scope="module")
def rows_by_step(dataset):
    batches = itertools.islice(dataset.iter_batches(BATCH_SIZE, SEED, first_step=0), EPOCH_COUNT * STEPS_PER_EPOCH)
    return [batch.query_hashes.tolist() for batch in batches]


@pytest.fixture(scope="module")
def rows_by_epoch(rows_by_step):
    return [list(itertools.chain(*steps)) for steps in itertools.batched(rows_by_step, STEPS_PER_EPOCH, strict=True)]


def test_each_epoch_has_every_row_once(rows_by_epoch):
    for rows in rows_by_epoch:
        assert sorted(rows) == list(range(ROW_COUNT))


def test_each_epoch_has_a_different_order(rows_by_epoch):
    assert len({tuple(rows) for rows in rows_by_epoch}) == EPOCH_COUNT


def test_iteration_resumes_from_any_step(dataset, rows_by_step):
    random_steps = random.Random(0).sample(range(len(rows_by_step)), 10)
    for first_step in [STEPS_PER_EPOCH, *random_steps]:
        batch = next(dataset.iter_batches(BATCH_SIZE, SEED, first_step))
        assert batch.query_hashes.tolist() == rows_by_step[first_step]


def test_only_one_shard_is_in_memory_at_a_time(tmp_path, make_tiny_model, monkeypatch):
    dataset = write_tokenized_dataset(tmp_path, make_tiny_model(), [1] * 200, shard_count=20)
    shard_references = []
    read_examples = Shard.read_examples

    def read_and_track(shard):
        examples = read_examples(shard)
        shard_references.append(weakref.ref(examples))
        return examples

    monkeypatch.setattr(Shard, "read_examples", read_and_track)
    for _ in itertools.islice(dataset.iter_batches(batch_size=7, seed=0, first_step=0), 60):
        assert sum(reference() is not None for reference in shard_references) == 1
    assert len(shard_references) > 40


def test_generated_rows_come_first_and_only_once(dataset):
    *training_shards, generated_shard = dataset.training_shards
    dataset = dataclasses.replace(dataset, training_shards=training_shards, generated_shards=[generated_shard])
    steps = [batch.query_hashes.tolist() for batch in itertools.islice(dataset.iter_batches(BATCH_SIZE, SEED, 0), 30)]
    generated_rows = generated_shard.read_examples().query_hashes.tolist()
    generated_step_count = dataset.count_generated_steps(BATCH_SIZE)

    assert sorted(itertools.chain(*steps[:generated_step_count])) == generated_rows
    assert set(generated_rows).isdisjoint(itertools.chain(*steps[generated_step_count:]))
    for first_step, rows in enumerate(steps):
        assert next(dataset.iter_batches(BATCH_SIZE, SEED, first_step)).query_hashes.tolist() == rows
