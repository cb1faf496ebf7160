"""The backend interface, implemented with plain torch operators that run on any device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rerank_ray.errors import UserError
from rerank_ray.model.attention import RelativePositions, attend_causal_padded, attend_padded
from rerank_ray.model.batching import Batch, batch_by_token_budget
from rerank_ray.model.tokenization import Tokens

Forward = Callable[..., torch.Tensor]  # takes a Batch, then any flat parameters; returns one row per sequence
QUANTIZED_PRECISIONS = {"int8": "CPUs", "fp8": "NVIDIA GPUs with compute capability 8.9 or higher"}
PADDED_DECODER_BATCH_TOKENS = 8192


class Backend:
    batch_tokens = 65_536  # of one scoring batch
    tokenizer_thread_count = 1  # chunks that are tokenized ahead of the model
    loss_read_interval = 1  # training steps whose losses are copied to the host at once

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def choose_dtype(self, *, integers: bool) -> torch.dtype:
        """Return the dtype for `precision: auto`. With `integers`, it may be int16."""
        return torch.float32

    def supports_quantization(self, precision: str) -> bool:
        return False

    def check_precision(self, precision: str) -> None:
        if precision in QUANTIZED_PRECISIONS and not self.supports_quantization(precision):
            raise UserError(f"precision {precision} is for {QUANTIZED_PRECISIONS[precision]}, not for {self.device}")

    def quantize_model(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Convert the float32 linear layers, except the head's, to the precision that this backend supports."""
        raise NotImplementedError

    def prepare_scoring(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Replace layers with faster ones. Afterwards `model` cannot be trained or moved."""

    def prepare_training(self, model: nn.Module, dtype: torch.dtype, *, sharded: bool) -> None:
        """Replace layers with faster ones. If `sharded`, a layer's weights exist only during its `forward`."""

    def get_generator(self) -> torch.Generator:
        """Return the random number generator that dropout uses."""
        return torch.default_generator

    def get_micro_batch_tokens(self, config: Any) -> int:
        """Return the default of `train.micro_batch_tokens`."""
        return 4096

    def capture_scoring(self, scorer: Any, dtype: torch.dtype) -> Forward:
        """Return a function that equals `scorer` and may replay recorded kernels."""
        return scorer

    def make_training_capture(self, scorer: Any, dtype: torch.dtype) -> Callable[[Forward], Forward] | None:
        """Return a decorator that records a forward and a backward pass over flat parameters, or None."""
        return None

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: Batch,
        dropout: float,
        window: int | None = None,
        exact: bool = True,
    ) -> torch.Tensor:
        """Attend within each sequence. Inputs are [tokens, heads, size]; the result is [tokens, heads * size].

        `window` is the maximum distance between a query and a key. Without it, `query` may hold only the first token
        of each sequence. Unless `exact`, float32 inputs may be multiplied in bf16.
        """
        return attend_padded(query, key, value, batch, dropout, window)

    def attend_causal(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: Batch,
        query_lengths: np.ndarray,
        dropout: float,
        exact: bool = True,
    ) -> torch.Tensor:
        """Like `attend`, but no query sees a later key, and consecutive query heads may share a key and value head.

        `query` holds the last `query_lengths` tokens of each sequence.
        """
        return attend_causal_padded(query, key, value, batch, query_lengths, dropout)

    def attend_relative(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        batch: Batch,
        positions: RelativePositions,
        dropout: float,
        exact: bool = True,
    ) -> torch.Tensor:
        """Like `attend`, with the terms of `positions` added to the scores."""
        return attend_padded(query, key, value, batch, dropout, None, positions)

    def rotate(self, values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Apply rotary positions to [tokens, heads, size]. The first half of `sin` is negated."""
        return torch.addcmul(values * cos, values.roll(values.shape[-1] // 2, -1), sin).to(values.dtype)

    def make_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Return the row indices of each scoring batch. They must not depend on the core count, or scores would."""
        return batch_by_token_budget(lengths, self.batch_tokens)

    def make_prefix_batches(self, tokens: Tokens) -> list[np.ndarray]:
        """Like `make_batches`, for a model that computes a prefix once for all the sequences of a batch."""
        return batch_by_token_budget(tokens.lengths, PADDED_DECODER_BATCH_TOKENS)  # attention pads, so sort by length

    def run_batches(self, forward: Forward, chunks: Iterable[Sequence[Batch]]) -> np.ndarray:
        """Return the concatenated outputs of `forward`, without gradients. The batches are on the host."""
        with torch.no_grad():
            return torch.cat([forward(batch.to(self.device)) for chunk in chunks for batch in chunk]).cpu().numpy()
