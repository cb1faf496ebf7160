"""The CUDA backend: FlashAttention, fused layers, and CUDA graphs where kernel launches would dominate."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rerank_ray.errors import UserError
from rerank_ray.model import torch_internals
from rerank_ray.model.architectures.layers import GPU_KERNEL_ARCHITECTURES
from rerank_ray.model.backends.base import Backend, Forward
from rerank_ray.model.backends.cuda.graphs import GraphedForward
from rerank_ray.model.batching import Batch, batch_evenly
from rerank_ray.model.cross_encoder import Scorer

MAX_SCORING_GRAPH_TOKENS = 16_384  # above this, the GPU is slower than the launches
GRAPH_MEMORY_FRACTION = 1 / 8
GRAPH_BYTES_PER_PARAMETER = 8  # four 16-bit copies of the gradient


class CudaBackend(Backend):
    tokenizer_thread_count = 3
    loss_read_interval = 16  # each copy stalls the GPU

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        properties = torch.cuda.get_device_properties(device)
        self._memory_bytes = properties.total_memory
        self._capability = (properties.major, properties.minor)
        self._has_flash_attention = torch.backends.cuda.is_flash_attention_available() and properties.major >= 8
        self._scoring_lock = threading.Lock()

    @functools.cached_property
    def _has_triton(self) -> bool:
        """Whether a Triton kernel runs and gives torch's result. Triton needs a C compiler and a writable cache."""
        if self._capability < (8, 0):
            return False
        try:
            from rerank_ray.model.backends.cuda.kernels import AddNorm

            values = torch.arange(128.0, device=self.device).view(2, 64)
            with torch.cuda.device(self.device):
                _, normalized = AddNorm.apply(values, None, torch.ones_like(values[0]), None, 1e-5)
            torch.testing.assert_close(normalized, functional.layer_norm(values, (64,)), atol=1e-3, rtol=0)
        except Exception as error:
            warnings.warn(f"Triton cannot run, so slower torch kernels are used: {error}", stacklevel=1)
            return False
        return True

    def choose_dtype(self, *, integers: bool) -> torch.dtype:
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32

    def supports_quantization(self, precision: str) -> bool:
        return precision == "fp8" and self._capability >= (8, 9)

    def quantize_model(self, model: nn.Module, dtype: torch.dtype) -> None:
        if not self._has_triton:
            raise UserError("precision fp8 needs Triton, which needs a C compiler and Python's headers")
        from rerank_ray.model.backends.cuda import fp8

        with torch.cuda.device(self.device):
            fp8.quantize_model(model)

    def prepare_scoring(self, model: nn.Module, dtype: torch.dtype) -> None:
        if self._has_triton and dtype != torch.float32:
            from rerank_ray.model.backends.cuda import layers

            layers.fuse_for_scoring(model)

    def prepare_training(self, model: nn.Module, dtype: torch.dtype, *, sharded: bool) -> None:
        if self._has_triton and dtype != torch.float32 and not sharded:
            from rerank_ray.model.backends.cuda import layers

            layers.fuse_elementwise_layers(model)

    def get_generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index or 0]

    def get_micro_batch_tokens(self, config: Any) -> int:
        """Fill about a third of the GPU: each pass has a fixed host cost, so there should be few."""
        # The other architectures pad, and may store attention weights.
        limit = 65_536 if config.model_type in GPU_KERNEL_ARCHITECTURES else 16_384
        return int(np.clip(self._memory_bytes / 3 / _estimate_activation_bytes_per_token(config), 2048, limit))

    def capture_scoring(self, scorer: Scorer, dtype: torch.dtype) -> Forward:
        return GraphedForward(scorer, MAX_SCORING_GRAPH_TOKENS) if self._can_capture(scorer, dtype) else scorer

    def make_training_capture(self, scorer: Scorer, dtype: torch.dtype) -> Callable[[Forward], Forward] | None:
        # A graph's memory is reserved beside that of the larger micro-batches, which run without one.
        gradient_bytes = GRAPH_BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in scorer.parameters())
        activation_bytes = GRAPH_MEMORY_FRACTION * self._memory_bytes - gradient_bytes
        if activation_bytes <= 0 or dtype == torch.float32 or not scorer.is_packed:
            return None
        if not self._can_capture(scorer, dtype):
            return lambda forward: forward  # flat parameters alone still save host time
        max_tokens = int(activation_bytes / _estimate_activation_bytes_per_token(scorer.model.config))
        return functools.partial(GraphedForward, max_tokens=max_tokens)

    def _can_capture(self, scorer: Scorer, dtype: torch.dtype) -> bool:
        """Padded attention and dynamic rotary scaling read values from the device, which a graph cannot record."""
        config = scorer.model.config
        if not scorer.is_packed or config.model_type not in GPU_KERNEL_ARCHITECTURES:
            return False
        if config.model_type == "modernbert":
            rope_types = {config.rope_parameters[layer_type]["rope_type"] for layer_type in config.layer_types}
            if rope_types != {"default"}:
                return False
        return self._supports_flash_attention(dtype, config.hidden_size // config.num_attention_heads)

    def _supports_flash_attention(self, dtype: torch.dtype, head_size: int) -> bool:
        return self._has_flash_attention and dtype != torch.float32 and head_size % 8 == 0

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
        if not self._supports_flash_attention(key.dtype, key.shape[-1]):
            return super().attend(query, key, value, batch, dropout, window)
        query_offsets, max_query_length = batch.offsets, batch.max_length
        if len(query) != len(key):
            query_offsets = torch.arange(len(query) + 1, dtype=torch.int32, device=key.device)
            max_query_length = 1
        attended = torch_internals.apply_flash_attention(
            query, key, value, (query_offsets, batch.offsets), (max_query_length, batch.max_length), dropout, window
        )
        return attended.flatten(1)

    def rotate(self, values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        if not self._has_triton:
            return super().rotate(values, cos, sin)
        from rerank_ray.model.backends.cuda.kernels import Rotation

        return Rotation.apply(values, cos, sin)

    def make_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        return batch_evenly(lengths, self.batch_tokens)  # a small remainder would cost a graph capture

    def run_batches(self, forward: Forward, chunks: Iterable[Sequence[Batch]]) -> np.ndarray:
        # Graphs reuse their buffers, so callers take turns. Each then tokenizes while another has the GPU.
        # A graph that is captured in inference mode cannot be replayed outside it.
        with self._scoring_lock, torch.cuda.device(self.device), torch.inference_mode(False):
            return super().run_batches(forward, chunks)


def _estimate_activation_bytes_per_token(config: Any) -> int:
    return 40 * getattr(config, "num_hidden_layers", 24) * getattr(config, "hidden_size", 1024)
