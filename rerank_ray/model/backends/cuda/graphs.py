"""Replay a model's kernels as CUDA graphs. For a small batch, launching them takes longer than running them."""

from collections.abc import Sequence
from typing import Any

import torch

from rerank_ray.model.backends.base import Forward
from rerank_ray.model.backends.cuda.buckets import Bucket, choose_bucket, pad_batch
from rerank_ray.model.batching import Batch


class GraphedForward:
    """`forward`, with one graph per bucket for batches of up to `max_tokens`. It is not thread-safe.

    If it is called with parameters, their backward pass is captured too, and must run before the next call. They must
    stay at the same address.
    """

    def __init__(self, forward: Forward, max_tokens: int) -> None:
        self._forward = forward
        self._max_tokens = max_tokens
        self._pool: _GraphPool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedForward, (self._forward, self._max_tokens)  # a graph cannot be pickled

    def __call__(self, batch: Batch, *parameters: torch.Tensor) -> torch.Tensor:
        if len(batch.ids) > self._max_tokens or not batch.lengths.all():  # empty sequences are filled on the host
            return self._forward(batch, *parameters)
        bucket = choose_bucket(batch.lengths)
        padded_batch = pad_batch(batch, bucket)
        # A larger bucket cannot reuse the blocks of smaller ones, so a pool that was kept would grow to their sum.
        if self._pool is None or bucket.token_count > self._pool.token_capacity:
            self._pool = _GraphPool(bucket.token_count, parameters)
        if bucket not in self._pool.graphs:
            self._pool.graphs[bucket] = _Graph(self._forward, padded_batch, parameters, self._pool)
        return _Replay.apply(self._pool.graphs[bucket], padded_batch, *parameters)[: len(batch.lengths)]


class _GraphPool:
    """Graphs that share their memory, since only one runs at a time."""

    def __init__(self, token_capacity: int, parameters: Sequence[torch.Tensor]) -> None:
        self.token_capacity = token_capacity
        self.graphs: dict[Bucket, _Graph] = {}
        self.gradients = [torch.empty_like(parameter) for parameter in parameters]
        self.handle = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()

    def capture(self, graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
        # Other threads may pin memory meanwhile, which the default error mode forbids.
        return torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local")


class _Graph:
    """The passes of one bucket, and the buffers that they read and write."""

    def __init__(self, forward: Forward, batch: Batch, parameters: Sequence[torch.Tensor], pool: _GraphPool) -> None:
        self.batch = batch
        self.gradients = pool.gradients
        self.forward_graph = torch.cuda.CUDAGraph()
        # New leaves, since autograd would synchronize the originals with the stream on which they were first used.
        leaves = [parameter.detach().requires_grad_() for parameter in parameters]

        # Kernels are compiled and workspaces allocated in a first run. It must not advance dropout's generator, or a
        # resumed run, which captures at other steps, would draw other masks.
        pool.stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([batch.ids.device], enabled=bool(leaves)), torch.cuda.stream(pool.stream):
            output = forward(batch, *leaves)
            self.output_gradient = torch.zeros_like(output)
            if leaves:
                torch.autograd.grad(output, leaves, self.output_gradient)

        with pool.capture(self.forward_graph):
            output = forward(batch, *leaves)
        self.output = output.detach()
        if leaves:
            self.backward_graph = torch.cuda.CUDAGraph()
            with pool.capture(self.backward_graph):
                gradients = torch.autograd.grad(output, leaves, self.output_gradient)
                for buffer, gradient in zip(self.gradients, gradients, strict=True):
                    buffer.copy_(gradient)


class _Replay(torch.autograd.Function):
    """Its results are copies, since the next replay overwrites the graph's buffers."""

    @staticmethod
    def forward(context: Any, graph: _Graph, batch: Batch, *parameters: torch.Tensor) -> torch.Tensor:
        for buffer, tensor in zip(graph.batch.tensors, batch.tensors, strict=True):
            buffer.copy_(tensor)
        graph.forward_graph.replay()
        context.graph = graph
        return graph.output.clone()

    @staticmethod
    def backward(context: Any, output_gradient: torch.Tensor) -> Any:
        graph = context.graph
        del context.graph  # a loss that the caller keeps must not keep a replaced pool alive
        graph.output_gradient.copy_(output_gradient)
        graph.backward_graph.replay()
        return None, None, *(gradient.clone() for gradient in graph.gradients)
