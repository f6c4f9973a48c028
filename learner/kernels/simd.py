"""A SIMD vector of 16 float32 lanes as a Numba type. Numba's loops neither accumulate in registers nor know bfloat16.

Kernels view a tensor as a matrix of 32-bit words. A word of a float32 array is one element, and a word of an int32
array is two bfloat16 elements. `load` and `store` index columns in elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from learner.kernels import LANES

Matrix = np.ndarray
WORD = ir.IntType(32)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(WORD, LANES)
_HALF_WORDS = ir.VectorType(ir.IntType(16), LANES)


class _Vector(types.Type):
    pass


VECTOR = _Vector("Vector")
register_model(_Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOATS))


def is_packed_bfloat16(array: Any) -> bool:
    return array.dtype == types.int32


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, **flags)


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, WORD(0))
    return builder.shuffle_vector(vector, vector, WORDS(None))


def _to_float_vectors(context: Any, builder: Any, numba_types: Any, values: Any) -> list[Any]:
    """Broadcast each scalar in `values` to a vector."""
    return [
        value
        if numba_type == VECTOR
        else emit_broadcast(builder, context.cast(builder, value, numba_type, types.float32))
        for numba_type, value in zip(numba_types, values, strict=True)
    ]


def _get_pointer(
    context: Any, builder: Any, numba_type: Any, array: Any, row: Any, offset: Any, pointee_type: Any
) -> Any:
    """A pointer to `pointee_type`, `offset` bytes into `row`."""
    array_struct = context.make_array(numba_type)(context, builder, array)
    start = builder.mul(row, builder.extract_value(array_struct.strides, 0))
    data = builder.bitcast(array_struct.data, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(data, [builder.add(start, offset)]), pointee_type.as_pointer())


def _get_element_pointer(context: Any, builder: Any, numba_type: Any, array: Any, row: Any, column: Any) -> Any:
    item_size, pointee_type = (2, _HALF_WORDS) if is_packed_bfloat16(numba_type) else (4, FLOATS)
    return _get_pointer(
        context, builder, numba_type, array, row, builder.mul(column, column.type(item_size)), pointee_type
    )


def _round_to_bfloat16(builder: Any, vector: Any) -> Any:
    """Words whose upper 16 bits are the nearest bfloat16 values."""
    return builder.add(builder.bitcast(vector, WORDS), WORDS(0x8000))


@intrinsic
def elements_per_word(_: Any, array: Any) -> Any:
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, 1 + is_packed_bfloat16(array))


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        loaded = builder.load(_get_element_pointer(context, builder, array, *values), align=2)
        return (
            builder.bitcast(builder.shl(builder.zext(loaded, WORDS), WORDS(16)), FLOATS)
            if is_packed_bfloat16(array)
            else loaded
        )

    return VECTOR(array, types.intp, types.intp), generate_code


def emit_store(context: Any, builder: Any, numba_type: Any, array: Any, row: Any, column: Any, vector: Any) -> None:
    if is_packed_bfloat16(numba_type):
        vector = builder.trunc(builder.lshr(_round_to_bfloat16(builder, vector), WORDS(16)), _HALF_WORDS)
    builder.store(vector, _get_element_pointer(context, builder, numba_type, array, row, column), align=2)


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        emit_store(context, builder, array, *values)

    return types.void(array, types.intp, types.intp, VECTOR), generate_code


@intrinsic
def store_rows(_: Any, array: Any, row: Any, column: Any, first: Any, second: Any) -> Any:
    """Store `first` and `second` in the even `row` and the next, packed down the columns as `matmul` reads them."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        matrix, row, column, first, second = values
        if is_packed_bfloat16(array):
            low_halves = builder.lshr(_round_to_bfloat16(builder, first), WORDS(16))
            packed = builder.or_(low_halves, builder.and_(_round_to_bfloat16(builder, second), WORDS(-0x10000)))
            rows = [(builder.lshr(row, row.type(1)), packed)]
        else:
            rows = [(row, first), (builder.add(row, row.type(1)), second)]
        offset = builder.mul(column, column.type(4))
        for row_index, value in rows:
            builder.store(value, _get_pointer(context, builder, array, matrix, row_index, offset, value.type), align=4)

    return types.void(array, types.intp, types.intp, VECTOR, VECTOR), generate_code


@intrinsic
def where_bits(_: Any, bits: Any, masks: Any, column: Any, vector: Any, otherwise: Any) -> Any:
    """`vector` in the lanes whose word of `masks[0]` has a bit in common with `bits`, and `otherwise` elsewhere."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        offset = builder.mul(values[2], values[2].type(4))
        mask_words = builder.load(
            _get_pointer(context, builder, masks, values[1], offset.type(0), offset, WORDS), align=4
        )
        overlaps = builder.icmp_unsigned(
            "!=", builder.and_(mask_words, emit_broadcast(builder, values[0])), WORDS(None)
        )
        return builder.select(overlaps, *_to_float_vectors(context, builder, signature.args[3:], values[3:]))

    return VECTOR(types.int32, masks, types.intp, vector, otherwise), generate_code


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return VECTOR(types.float32), lambda _, builder, __, values: emit_broadcast(builder, values[0])


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        zero = ir.FloatType()(0)
        return emit_call(builder, "llvm.vector.reduce.fadd.v16f32", zero.type, zero, *values, fastmath=["reassoc"])

    return types.float32(VECTOR), generate_code


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit_call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), *values)

    return types.float32(VECTOR), generate_code


@intrinsic
def power_of_two(_: Any, vector: Any) -> Any:
    """2 ** x for integers x from -127, which returns 0, to 127."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # Adding 1.5 * 2**23 moves the integer into the lowest mantissa bits.
        biased = builder.bitcast(builder.fadd(values[0], FLOATS(1.5 * 2**23 + 127)), WORDS)
        return builder.bitcast(builder.shl(biased, WORDS(23)), FLOATS)

    return VECTOR(VECTOR), generate_code


def _overload_binary(function: Any, operation: Callable[[Any, Any, Any], Any]) -> None:
    """Overload the binary `function` for vectors."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return operation(builder, *_to_float_vectors(context, builder, signature.args, values))

        return VECTOR(left, right), generate_code

    overload(function)(
        lambda left, right: (lambda left, right: apply(left, right)) if VECTOR in (left, right) else None
    )


_CONTRACT_FLAGS = {"flags": ["contract"]}
for _function in (operator.add, operator.iadd):
    _overload_binary(_function, lambda builder, left, right: builder.fadd(left, right, **_CONTRACT_FLAGS))
_overload_binary(operator.sub, lambda builder, left, right: builder.fsub(left, right, **_CONTRACT_FLAGS))
_overload_binary(operator.mul, lambda builder, left, right: builder.fmul(left, right, **_CONTRACT_FLAGS))
_overload_binary(operator.truediv, lambda builder, left, right: builder.fdiv(left, right))
# Both propagate a NaN in their first argument.
_overload_binary(max, lambda builder, left, right: builder.select(builder.fcmp_ordered(">", right, left), right, left))
_overload_binary(min, lambda builder, left, right: builder.select(builder.fcmp_ordered("<", right, left), right, left))
