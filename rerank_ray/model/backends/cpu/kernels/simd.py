"""A SIMD vector of 32 floats or integers for Numba kernels. LLVM maps it to the registers that the CPU has.

Numba's auto-vectorizer works through memory, which is too slow for the accumulators of a matrix product.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

VECTOR_WIDTH = 32
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
INTEGER_VECTOR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)

# These values exist only in compiled code, so they have no Python class.
type Pointer = Any
type SimdValue = Any

type Operand = Vector | float | list[int]
type CodeGenerator = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value | None]
type IntrinsicDefinition = tuple[Signature, CodeGenerator]


class SimdType(types.Type):
    """The Numba type of a vector of float32 or int32."""

    def __init__(self, is_float: bool) -> None:
        self.is_float = is_float
        super().__init__("float_vector" if is_float else "integer_vector")


register_model(SimdType)(
    lambda manager, simd_type: models.PrimitiveModel(manager, simd_type, get_llvm_vector_type(simd_type))
)


def get_llvm_vector_type(numba_type: types.Type) -> ir.VectorType:
    """Return the LLVM type of a `SimdType`, or of a vector of the scalar `numba_type`."""
    is_float = numba_type.is_float if isinstance(numba_type, SimdType) else isinstance(numba_type, types.Float)
    return FLOAT_VECTOR if is_float else INTEGER_VECTOR


def _make_binary_operator(float_instruction: str, integer_instruction: str) -> Callable[[Vector, Operand], Vector]:
    def emit_instruction(self: Vector, other: Operand) -> Vector:
        name, flags = (float_instruction, ["contract"]) if self.is_float else (integer_instruction, [])
        return Vector(self.builder, getattr(self.builder, name)(self.value, self.coerce(other).value, flags=flags))

    return emit_instruction


class Vector:
    """An LLVM vector whose operators emit instructions, for use in a `simd_function`. Integers wrap at 32 bits."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.is_float = value.type.element == FLOAT_VECTOR.element

    @classmethod
    def from_scalar(cls, builder: ir.IRBuilder, scalar: ir.Value, width: int = VECTOR_WIDTH) -> Vector:
        """Broadcast `scalar` to `width` lanes."""
        vector = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, ir.IntType(32)(0))
        zero_indices = ir.VectorType(INTEGER_VECTOR.element, width)(None)
        return cls(builder, builder.shuffle_vector(vector, vector, zero_indices))

    __add__ = _make_binary_operator("fadd", "add")
    __sub__ = _make_binary_operator("fsub", "sub")
    __mul__ = _make_binary_operator("fmul", "mul")
    __truediv__ = _make_binary_operator("fdiv", "sdiv")
    __and__ = _make_binary_operator("", "and_")
    __or__ = _make_binary_operator("", "or_")
    __xor__ = _make_binary_operator("", "xor")
    __lshift__ = _make_binary_operator("", "shl")
    __rshift__ = _make_binary_operator("", "lshr")

    def coerce(self, operand: Operand) -> Vector:
        """Convert a scalar or a list of 32 scalars to a constant of this vector's type. A vector is returned as is."""
        if isinstance(operand, Vector):
            return operand
        return Vector(self.builder, self.value.type(operand if isinstance(operand, list) else [operand] * VECTOR_WIDTH))

    def select_if_less(self, limit: Operand, if_true: Operand, if_false: Operand) -> Vector:
        """Return `if_true` in the lanes that are less than `limit`, else `if_false`. NaN compares as false."""
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        mask = compare("<", self.value, self.coerce(limit).value)
        return Vector(self.builder, self.builder.select(mask, self.coerce(if_true).value, self.coerce(if_false).value))

    def shuffle_lanes(self, lane_indices: list[int]) -> Vector:
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, INTEGER_VECTOR(lane_indices)))

    def bitcast(self) -> Vector:
        """Reinterpret floats as integers, or integers as floats."""
        return Vector(self.builder, self.builder.bitcast(self.value, INTEGER_VECTOR if self.is_float else FLOAT_VECTOR))

    def to_float(self) -> Vector:
        return Vector(self.builder, self.builder.sitofp(self.value, FLOAT_VECTOR))


def _trace_function(function: Callable[..., Vector], argument_types: Sequence[types.Type]) -> IntrinsicDefinition:
    """Return the signature and the code generator of `function`. Scalar arguments are broadcast to vectors."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        def to_vector(value: ir.Value, numba_type: types.Type) -> Vector:
            if isinstance(numba_type, SimdType):
                return Vector(builder, value)
            lane_type = types.float32 if isinstance(numba_type, types.Float) else types.int32
            return Vector.from_scalar(builder, context.cast(builder, value, numba_type, lane_type))

        return function(*map(to_vector, arguments, signature.args, strict=True)).value

    # The return type is known only by running `function`, so run it in a module that is then discarded.
    probe_type = ir.FunctionType(ir.VoidType(), list(map(get_llvm_vector_type, argument_types)))
    probe = ir.Function(ir.Module(), probe_type, "probe")
    probe_builder = ir.IRBuilder(probe.append_basic_block())
    result = function(*(Vector(probe_builder, value) for value in probe.args))
    return SimdType(result.is_float)(*argument_types), generate_code


def simd_function(function: Callable[..., Vector]) -> Callable[..., SimdValue]:
    """Make a function of one to three `Vector`s callable from kernels.

    Its Python code runs at compile time; only the instructions that it emits remain.
    """
    definitions = (
        lambda _, first: _trace_function(function, (first,)),
        lambda _, first, second: _trace_function(function, (first, second)),
        lambda _, first, second, third: _trace_function(function, (first, second, third)),
    )
    return intrinsic(definitions[function.__code__.co_argcount - 1])


def _register_operator(operation: Callable[..., Vector]) -> None:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, generate_operation = _trace_function(operation, signature.args)
        return generate_operation(context, builder, signature, arguments)

    type_callable(operation)(lambda _: lambda left, right: left if isinstance(left, SimdType) else None)
    for right_type in (SimdType, types.Number):
        lower_builtin(operation, SimdType, right_type)(generate_code)


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _register_operator(_operation)


def emit_address(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, pointee_type: ir.Type) -> ir.Value:
    """Return `pointer + offset`, cast to a pointer to `pointee_type`."""
    return builder.bitcast(builder.gep(pointer, [offset]), pointee_type.as_pointer())


@intrinsic
def offset_pointer(_: object, pointer: types.CPointer, offset: types.Integer) -> IntrinsicDefinition:
    """Return `pointer` advanced by `offset` elements."""
    signature = pointer(pointer, types.int64)
    return signature, lambda context, builder, _, arguments: builder.gep(arguments[0], [arguments[1]])


@intrinsic
def load_vector(_: object, pointer: types.CPointer, offset: types.Integer) -> IntrinsicDefinition:
    vector_type = get_llvm_vector_type(pointer.dtype)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(emit_address(builder, arguments[0], arguments[1], vector_type), align=4)

    return SimdType(vector_type == FLOAT_VECTOR)(pointer, types.int64), generate_code


@intrinsic
def store_vector(_: object, pointer: types.CPointer, offset: types.Integer, vector: SimdType) -> IntrinsicDefinition:
    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        address = emit_address(builder, arguments[0], arguments[1], get_llvm_vector_type(vector))
        builder.store(arguments[2], address, align=4)

    return types.void(pointer, types.int64, vector), generate_code


def _make_truncating_store(bit_count: int) -> Callable[[Pointer, int, SimdValue], None]:
    """Return an intrinsic that stores the low `bit_count` bits of each of 32 integers contiguously."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        truncated = builder.trunc(arguments[2], ir.VectorType(ir.IntType(bit_count), VECTOR_WIDTH))
        builder.store(truncated, emit_address(builder, arguments[0], arguments[1], truncated.type), align=4)

    return intrinsic(lambda _, pointer, offset, vector: (types.void(pointer, types.int64, vector), generate_code))


store_low_16_bits = _make_truncating_store(16)
store_low_8_bits = _make_truncating_store(8)


@intrinsic
def get_first_lane(_: object, vector: SimdType) -> IntrinsicDefinition:
    signature = (types.float32 if vector.is_float else types.int32)(vector)
    return signature, lambda context, builder, _, arguments: builder.extract_element(arguments[0], cgutils.int32_t(0))


@intrinsic
def allocate_stack_tile(_: object, like: types.CPointer) -> IntrinsicDefinition:
    """Allocate 32 vectors on the stack, and return a pointer of the same type as `like`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        tile = cgutils.alloca_once(builder, ir.ArrayType(FLOAT_VECTOR, VECTOR_WIDTH))
        return builder.bitcast(tile, arguments[0].type)

    return like(like), generate_code


def emit_prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))])


@intrinsic
def prefetch_vector(_: object, pointer: types.CPointer, offset: types.Integer) -> IntrinsicDefinition:
    """Prefetch the two cache lines of a vector. An out-of-bounds address is safe."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        base, vector_offset = arguments
        for line_offset in (0, VECTOR_WIDTH // 2):
            emit_prefetch(builder, builder.gep(base, [builder.add(vector_offset, vector_offset.type(line_offset))]))

    return types.void(pointer, types.int64), generate_code
