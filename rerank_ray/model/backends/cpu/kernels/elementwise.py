"""Dropout, rotary positions and layer norm, each in one pass over memory where torch needs several."""

import math
from typing import NamedTuple, Protocol

import torch

from rerank_ray.model.backends.cpu.kernels.openmp import pad_to_vector_width, parallel_kernel, shared_range
from rerank_ray.model.backends.cpu.kernels.simd import (
    VECTOR_WIDTH,
    Pointer,
    get_first_lane,
    load_vector,
    offset_pointer,
    store_vector,
)
from rerank_ray.model.backends.cpu.kernels.simd_math import broadcast, compute_dropout_factors, reduce_sum

ELEMENTS_PER_TASK = 1 << 15
TOKENS_PER_TASK = 64


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that a resumed or recomputed pass gets the same dropout masks."""
    return int(torch.randint(1 << 31, ()))


class _DropoutJob(NamedTuple):
    output: torch.Tensor
    values: torch.Tensor
    element_count: int
    rate: float
    seed: int


class _DropoutContext(Protocol):
    rate: float
    seed: int


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(context: _DropoutContext, values: torch.Tensor, rate: float, seed: int) -> torch.Tensor:
        context.rate = float(rate)
        context.seed = seed
        flat_values = pad_to_vector_width(values.flatten())
        output = torch.empty_like(flat_values)
        _apply_dropout(_DropoutJob(output, flat_values, len(flat_values), context.rate, seed))
        # Detached, since autograd would not let the caller modify a view in place.
        return output[: values.numel()].view(values.shape).to(values.dtype).detach()

    @staticmethod
    def backward(context: _DropoutContext, output_gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return Dropout.apply(output_gradient, context.rate, context.seed), None, None


@parallel_kernel
def _apply_dropout(job_pointer: Pointer) -> None:
    job = job_pointer[0]
    for task_start in shared_range(job_pointer, job.element_count, ELEMENTS_PER_TASK):
        for offset in range(task_start, min(task_start + ELEMENTS_PER_TASK, job.element_count), VECTOR_WIDTH):
            value = load_vector(job.values, offset)
            store_vector(job.output, offset, value * compute_dropout_factors(job.seed * 0x9E3779B1 + offset, job.rate))


class _RotationJob(NamedTuple):
    output: torch.Tensor
    values: torch.Tensor
    token_stride: int
    token_count: int
    head_count: int
    head_size: int
    cos: torch.Tensor
    sin: torch.Tensor


class _RotationContext(Protocol):
    cos: torch.Tensor
    sin: torch.Tensor


class Rotation(torch.autograd.Function):
    """Rotary positions for [tokens, heads, head_size].

    `head_size` must be a multiple of 64, and `cos` and `sin` must be contiguous float32.
    """

    @staticmethod
    def forward(context: _RotationContext, values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        context.cos, context.sin = cos, sin
        rows = pad_to_vector_width(values.flatten(1))
        output = rows.new_empty(values.shape)
        token_count, head_count, head_size = values.shape
        _apply_rotation(_RotationJob(output, rows, rows.stride(0), token_count, head_count, head_size, cos, sin))
        return output

    @staticmethod
    def backward(context: _RotationContext, output_gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return Rotation.apply(output_gradient, context.cos, -context.sin), None, None


@parallel_kernel
def _apply_rotation(job_pointer: Pointer) -> None:
    job = job_pointer[0]
    half_size = job.head_size // 2
    for task_start in shared_range(job_pointer, job.token_count, TOKENS_PER_TASK):
        for token in range(task_start, min(task_start + TOKENS_PER_TASK, job.token_count)):
            values = offset_pointer(job.values, token * job.token_stride)
            output = offset_pointer(job.output, token * job.head_count * job.head_size)
            for column in range(0, half_size, VECTOR_WIDTH):
                cos = load_vector(job.cos, token * job.head_size + column)
                sin = load_vector(job.sin, token * job.head_size + half_size + column)
                for offset in range(column, job.head_count * job.head_size, job.head_size):
                    first_half = load_vector(values, offset)
                    second_half = load_vector(values, offset + half_size)
                    store_vector(output, offset, first_half * cos - second_half * sin)
                    store_vector(output, offset + half_size, second_half * cos + first_half * sin)


class _LayerNormJob(NamedTuple):
    output: torch.Tensor
    values: torch.Tensor
    residual: torch.Tensor
    has_residual: bool
    token_count: int
    hidden_size: int
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float


def apply_layer_norm(
    values: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, bias: torch.Tensor, eps: float
) -> torch.Tensor:
    """Normalize contiguous float32 rows whose length is a multiple of 32, without gradients.

    `residual` is first added to `values` in place.
    """
    output = torch.empty_like(values)
    hidden_size = values.shape[-1]
    job = _LayerNormJob(
        output=output,
        values=values,
        residual=values if residual is None else residual,
        has_residual=residual is not None,
        token_count=values.numel() // hidden_size,
        hidden_size=hidden_size,
        weight=weight,
        bias=bias,
        eps=eps,
    )
    _normalize_rows(job)
    return output


@parallel_kernel
def _normalize_rows(job_pointer: Pointer) -> None:
    job = job_pointer[0]
    for task_start in shared_range(job_pointer, job.token_count, TOKENS_PER_TASK):
        for token in range(task_start, min(task_start + TOKENS_PER_TASK, job.token_count)):
            values = offset_pointer(job.values, token * job.hidden_size)
            value_sum = broadcast(0.0)
            square_sum = broadcast(0.0)
            for column in range(0, job.hidden_size, VECTOR_WIDTH):
                if job.has_residual:
                    updated = load_vector(values, column) + load_vector(job.residual, token * job.hidden_size + column)
                    store_vector(values, column, updated)
                value_sum = value_sum + load_vector(values, column)
            mean = reduce_sum(value_sum) * (1 / job.hidden_size)
            for column in range(0, job.hidden_size, VECTOR_WIDTH):
                square_sum = square_sum + (load_vector(values, column) - mean) * (load_vector(values, column) - mean)
            inverse_std = 1 / math.sqrt(get_first_lane(reduce_sum(square_sum)) / job.hidden_size + job.eps)
            for column in range(0, job.hidden_size, VECTOR_WIDTH):
                normalized = (load_vector(values, column) - mean) * inverse_std
                store_vector(
                    job.output,
                    token * job.hidden_size + column,
                    normalized * load_vector(job.weight, column) + load_vector(job.bias, column),
                )
