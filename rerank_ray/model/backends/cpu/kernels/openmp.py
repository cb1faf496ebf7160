"""Run a kernel on torch's OpenMP threads.

They busy-wait for a while after each torch operation, so a separate thread pool would compete with them for the cores.
"""

import array
import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model
from torch.nn import functional

from rerank_ray.model.backends.cpu.kernels.numba_internals import IternextResult, hold_compiler_lock, implement_iternext
from rerank_ray.model.backends.cpu.kernels.simd import VECTOR_WIDTH, IntrinsicDefinition, Pointer
from rerank_ray.model.torch_internals import GOMP_PARALLEL
from rerank_ray.numba_cache import cfunc

# Decorates functions that only kernels call.
inline_function = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)

_POINTER_TYPES = {
    torch.float32: types.CPointer(types.float32),
    torch.int32: types.CPointer(types.int32),
    torch.uint32: types.CPointer(types.uint32),
    torch.int64: types.CPointer(types.int64),
}
_NUMBA_TYPES = _POINTER_TYPES | {int: types.int64, bool: types.int64, float: types.float64}
HAS_OPENMP = GOMP_PARALLEL is not None  # without it, kernels run on one thread

# Two int64 counters, shared by all threads, precede a kernel's arguments in memory.
_THREAD_COUNTER_OFFSET = -2
_RANGE_COUNTER_OFFSET = -1


def get_thread_count() -> int:
    return torch.get_num_threads() if GOMP_PARALLEL else 1


def pad_to_vector_width(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as kernels read it: float32, with contiguous rows zero-padded to a multiple of 32."""
    if padding := -tensor.shape[-1] % VECTOR_WIDTH:
        tensor = functional.pad(tensor, (0, padding))
    return (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).float()


def parallel_kernel(function: Callable[[Pointer], None]) -> Callable[[NamedTuple], None]:
    """Return a launcher that takes a NamedTuple of scalars and CPU tensors, and runs `function` on every thread.

    `function` receives a pointer to that tuple, in which each tensor is a pointer to its first element. Bounds are not
    checked. It divides the work among the threads with `shared_range`.
    """

    @functools.cache
    @hold_compiler_lock  # so that a second thread loads from the disk cache what the first one compiled
    def compile_kernel(
        job_class: type, field_types: tuple[torch.dtype | type, ...]
    ) -> tuple[Callable[[ctypes.c_void_p], None], struct.Struct]:
        job_type = types.NamedTuple([_NUMBA_TYPES[field_type] for field_type in field_types], job_class)
        layout = struct.Struct("16x" + "".join("d" if field_type is float else "q" for field_type in field_types))
        return cfunc(types.void(types.CPointer(job_type)))(function).ctypes, layout

    def launch_kernel(job: NamedTuple) -> None:
        field_types = tuple([getattr(field, "dtype", field.__class__) for field in job])
        entry_point, layout = compile_kernel(job.__class__, field_types)
        field_values = [field.data_ptr() if isinstance(field, torch.Tensor) else field for field in job]
        buffer = array.array("q", layout.pack(*field_values))
        job_pointer = ctypes.c_void_p(buffer.buffer_info()[0] + 16)  # after the two counters
        if GOMP_PARALLEL and (thread_count := get_thread_count()) > 1:
            GOMP_PARALLEL(entry_point, job_pointer, thread_count, 0)
        else:
            entry_point(job_pointer)

    return launch_kernel


def _emit_fetch_add(builder: ir.IRBuilder, job_pointer: ir.Value, counter_offset: int, increment: ir.Value) -> ir.Value:
    """Atomically add `increment` to a shared counter, which starts at 0, and return its previous value."""
    counter = builder.gep(builder.bitcast(job_pointer, increment.type.as_pointer()), [increment.type(counter_offset)])
    return builder.atomic_rmw("add", counter, increment, "monotonic")


@intrinsic
def acquire_thread_index(_: object, job_pointer: types.CPointer) -> IntrinsicDefinition:
    """Return a unique index for the calling thread, which selects its scratch memory. Call it once per thread."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return _emit_fetch_add(builder, arguments[0], _THREAD_COUNTER_OFFSET, cgutils.intp_t(1))

    return types.int64(job_pointer), generate_code


class _SharedRangeType(types.SimpleIteratorType):
    pass


register_model(_SharedRangeType)(
    lambda manager, range_type: models.StructModel(
        manager, range_type, [("job_pointer", types.voidptr), ("stop", types.int64), ("step", types.int64)]
    )
)


@intrinsic
def shared_range(
    _: object, job_pointer: types.CPointer, stop: types.Integer, step: types.Integer
) -> IntrinsicDefinition:
    """Like `range(0, stop, step)`, but each value is yielded to only one thread: the first to request it."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return cgutils.make_anonymous_struct(
            builder, [builder.bitcast(arguments[0], cgutils.voidptr_t), *arguments[1:]]
        )

    return _SharedRangeType("shared_range", types.int64)(job_pointer, types.int64, types.int64), generate_code


@lower_builtin("iternext", _SharedRangeType)
@implement_iternext
def _advance_shared_range(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Sequence[ir.Value],
    result: IternextResult,
) -> None:
    job_pointer, stop, step = cgutils.unpack_tuple(builder, arguments[0], 3)
    value = _emit_fetch_add(builder, job_pointer, _RANGE_COUNTER_OFFSET, step)
    result.set_valid(builder.icmp_signed("<", value, stop))
    result.yield_(value)
