"""Tokenized examples in stored shards, and their order in training. An example is a list of pairs, or one pair."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rerank_ray.arrays import compute_offsets, expand_spans
from rerank_ray.model.tokenization import Tokens
from rerank_ray.storage import filesystem

FIRST_STAGE_COLUMN = "first_stage"  # in a shard, beside the columns of `Examples`


@dataclasses.dataclass(frozen=True)
class Examples:
    """Every field except `pair_offsets` has one entry per pair. An unknown label or teacher score is NaN."""

    tokens: Tokens
    labels: np.ndarray
    teacher_scores: np.ndarray
    query_hashes: np.ndarray
    pair_offsets: np.ndarray  # example i has the pairs from pair_offsets[i] up to pair_offsets[i + 1]

    def __len__(self) -> int:
        return len(self.pair_offsets) - 1

    @property
    def pair_count(self) -> int:
        return len(self.labels)

    @property
    def token_counts(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.diff(self.tokens.offsets[self.pair_offsets])

    def get_pair_indices(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the indices of the pairs in the examples at `row_indices`."""
        return expand_spans(self.pair_offsets[row_indices], self._get_list_sizes(row_indices))

    def take(self, row_indices: np.ndarray) -> Examples:
        pair_indices = self.get_pair_indices(row_indices)
        return Examples(
            tokens=self.tokens.take(pair_indices),
            labels=self.labels[pair_indices],
            teacher_scores=self.teacher_scores[pair_indices],
            query_hashes=self.query_hashes[pair_indices],
            pair_offsets=compute_offsets(self._get_list_sizes(row_indices)),
        )

    def to_table(self) -> pa.Table:
        is_first_pair = np.zeros(self.pair_count, np.uint8)
        is_first_pair[self.pair_offsets[:-1]] = 1
        columns = {
            "labels": self.labels,
            "teacher": self.teacher_scores,
            "queries": self.query_hashes,
            "first": is_first_pair,
        }
        return pa.table(self.tokens.to_columns() | columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> Examples:
        return cls(
            tokens=Tokens.from_columns(table),
            labels=table["labels"].to_numpy(),
            teacher_scores=table["teacher"].to_numpy(),
            query_hashes=table["queries"].to_numpy(),
            pair_offsets=np.append(np.flatnonzero(table["first"].to_numpy()), len(table)),
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[Examples]) -> Examples:
        if len(chunks) == 1:
            return chunks[0]
        return cls.from_table(pa.concat_tables(chunk.to_table() for chunk in chunks))

    def _get_list_sizes(self, row_indices: np.ndarray) -> np.ndarray:
        return self.pair_offsets[row_indices + 1] - self.pair_offsets[row_indices]


class Shard(NamedTuple):
    url: str
    example_count: int

    def read_examples(self) -> Examples:
        return Examples.from_table(filesystem.read_arrow(self.url))


@dataclasses.dataclass(frozen=True)
class TokenizedDataset:
    """The shards of one phase. The counts cover the training shards only."""

    training_shards: list[Shard]
    validation_shards: list[Shard]
    used_token_ids: np.ndarray  # in either split
    positive_count: float  # the sum of the labels, which may be fractional
    negative_count: float
    pair_count: int
    truncated_count: int  # of pairs
    probe_pairs: list[tuple[str, str]]  # a few pairs on which to compare the exported model with the trained one
    # Seen once, before the first epoch. Training ends on real queries, which are what the model will be asked.
    generated_shards: list[Shard] = dataclasses.field(default_factory=list)

    def count_steps_per_epoch(self, batch_size: int) -> int:
        return _count_steps(self.training_shards, batch_size)

    def count_generated_steps(self, batch_size: int) -> int:
        return _count_steps(self.generated_shards, batch_size)

    def iter_batches(self, batch_size: int, seed: int, first_step: int) -> Iterator[Examples]:
        """Yield each step's examples, from `first_step` on and indefinitely. Only one shard is open at a time."""
        generated_step_count = self.count_generated_steps(batch_size)
        if first_step < generated_step_count:
            yield from _iter_epoch(self.generated_shards, batch_size, seed, 0, first_step)
        first_epoch, finished_step_count = divmod(
            max(first_step - generated_step_count, 0), self.count_steps_per_epoch(batch_size)
        )
        for epoch in itertools.count(first_epoch):
            yield from _iter_epoch(self.training_shards, batch_size, seed, epoch, finished_step_count)
            finished_step_count = 0


def _count_steps(shards: list[Shard], batch_size: int) -> int:
    return math.ceil(sum(shard.example_count for shard in shards) / batch_size)


def _iter_epoch(
    shards: list[Shard], batch_size: int, seed: int, epoch: int, finished_step_count: int
) -> Iterator[Examples]:
    """Shards are a random partition of the data; each epoch shuffles them, and the examples within each."""
    skip_count = finished_step_count * batch_size
    batch_chunks: list[Examples] = []
    for shard_index in np.random.default_rng([seed, epoch]).permutation(len(shards)):
        shard = shards[shard_index]
        if skip_count >= shard.example_count:
            skip_count -= shard.example_count
            continue
        row_order = np.random.default_rng([seed, epoch, shard_index + 1]).permutation(shard.example_count)
        row_indices = row_order[skip_count:]
        skip_count = 0
        examples = shard.read_examples()
        while len(row_indices) > 0:
            missing_count = batch_size - sum(len(chunk) for chunk in batch_chunks)
            batch_chunks.append(examples.take(row_indices[:missing_count]))
            if len(row_indices) >= missing_count:
                yield Examples.concatenate(batch_chunks)
                batch_chunks = []
            row_indices = row_indices[missing_count:]
    if batch_chunks:
        yield Examples.concatenate(batch_chunks)
