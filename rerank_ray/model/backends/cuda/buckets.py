"""Pad a packed batch to one of a few shapes, since a CUDA graph replays one shape only.

The padding is filler sequences. Attention stays within a sequence, so they change no real output.
"""

from typing import NamedTuple

import numpy as np
import torch

from rerank_ray.arrays import compute_offsets
from rerank_ray.model.batching import Batch
from rerank_ray.model.tokenization import Tokens


class Bucket(NamedTuple):
    token_count: int
    sequence_count: int
    max_length: int


def choose_bucket(lengths: np.ndarray) -> Bucket:
    """Return a shape that holds sequences of `lengths`, with at least one filler sequence."""
    longest = int(lengths.max())
    max_length = _round_up(longest, min_step=256, steps_per_octave=1)
    # A longer filler could exceed the model's position embeddings.
    max_filler_length = max(longest, 8)
    sequence_count = len(lengths) + len(lengths) // 8
    while True:
        sequence_count = _round_up(sequence_count + 1, min_step=8, steps_per_octave=4)
        filler_count = sequence_count - len(lengths)
        token_count = _round_up(int(lengths.sum()) + filler_count, min_step=128, steps_per_octave=8)
        if token_count - lengths.sum() <= filler_count * max_filler_length:
            return Bucket(token_count, sequence_count, max_length)


def pad_batch(batch: Batch, bucket: Bucket) -> Batch:
    """Append filler sequences of nearly equal length. Every token is in a sequence, so attention writes every row."""
    filler_count = bucket.sequence_count - len(batch.lengths)
    filler_tokens = bucket.token_count - len(batch.ids)
    filler_lengths = np.diff(np.arange(filler_count + 1) * filler_tokens // filler_count)
    zeros = np.zeros(filler_tokens, np.int32)
    filler = Batch.from_tokens(Tokens(zeros, zeros, compute_offsets(filler_lengths)), batch.ids.device)
    return Batch(
        ids=torch.cat([batch.ids, filler.ids]),
        types=torch.cat([batch.types, filler.types]),
        positions=torch.cat([batch.positions, filler.positions]),
        offsets=torch.cat([batch.offsets[:-1], filler.offsets + len(batch.ids)]),
        lengths=np.concatenate([batch.lengths, filler_lengths]),
        max_length=bucket.max_length,
    )


def _round_up(value: int, min_step: int, steps_per_octave: int) -> int:
    """Round up to a grid with `steps_per_octave` points between two powers of two, at least `min_step` apart."""
    step = max((1 << value.bit_length() - 1) // steps_per_octave, min_step)
    return -(-value // step) * step
