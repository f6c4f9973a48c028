"""The GEMM microkernel: matrix multiplication in blocks that fill the vector registers.

The inner dimension is counted in words, which run along the rows of the left operand and the columns of the right.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from learner.kernels import LANES
from learner.kernels.launch import inner_function
from learner.kernels.simd import FLOATS, WORD, WORDS, Matrix, emit_broadcast, emit_call, emit_store, is_packed_bfloat16

CPU_FEATURES = set((config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
# A block's row count, and its maximum number of vectors per row.
BLOCK_ROWS, MAX_BLOCK_VECTORS = (8, 3) if "+avx512f" in CPU_FEATURES else (6, 1)


def _emit_multiply_add(builder: Any, is_bfloat16: bool, accumulator: Any, left: Any, right: Any) -> Any:
    if is_bfloat16 and "+avx512bf16" in CPU_FEATURES:
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, accumulator, left, right)
    factors = [(left, right)]
    if is_bfloat16:
        factors = [(builder.shl(left, WORDS(16)), builder.shl(right, WORDS(16)))]
        factors.append((builder.and_(left, WORDS(-0x10000)), builder.and_(right, WORDS(-0x10000))))
    for operands in factors:
        floats = (builder.bitcast(operand, FLOATS) for operand in operands)
        accumulator = emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, *floats, accumulator)
    return accumulator


def _emit_block(context: Any, builder: Any, argument_types: Any, values: Any, vector_count: int) -> None:
    """Emit `BLOCK_ROWS` x `vector_count` register accumulators. Rows past `row_end` repeat the last row."""
    out, terms, row, row_end, column, output_offset, prefetch_offset, prefetch_stride = values
    index_type = row.type
    last_row = builder.sub(row_end, index_type(1))
    rows = [builder.add(row, index_type(delta)) for delta in range(BLOCK_ROWS)]
    rows = [builder.select(builder.icmp_signed("<", index, last_row), index, last_row) for index in rows]
    columns = [builder.add(column, index_type(delta * LANES)) for delta in range(vector_count)]
    accumulators = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in columns] for _ in rows]

    def get_pointer(array_type: Any, array: Any, index: list[Any], pointee_type: Any) -> Any:
        return builder.bitcast(
            cgutils.get_item_pointer(context, builder, array_type, array, index), pointee_type.as_pointer()
        )

    for term_types, term in zip(argument_types[1], cgutils.unpack_tuple(builder, terms), strict=True):
        operands = zip(term_types, cgutils.unpack_tuple(builder, term), strict=True)
        left, right = (
            (array_type, context.make_array(array_type)(context, builder, value)) for array_type, value in operands
        )
        with cgutils.for_range(builder, builder.extract_value(right[1].shape, 0)) as loop:
            prefetch_address = builder.add(prefetch_offset, builder.mul(prefetch_stride, loop.index))
            prefetch_address = builder.gep(get_pointer(*right, [index_type(0)] * 2, ir.IntType(8)), [prefetch_address])
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), prefetch_address, WORD(0), WORD(2), WORD(1))
            right_vectors = [
                builder.load(get_pointer(*right, [loop.index, start], WORDS), align=4) for start in columns
            ]
            for row_index, row_accumulators in zip(rows, accumulators, strict=True):
                word = emit_broadcast(builder, builder.load(get_pointer(*left, [row_index, loop.index], WORD)))
                for vector, accumulator in zip(right_vectors, row_accumulators, strict=True):
                    total = builder.load(accumulator)
                    total = _emit_multiply_add(builder, is_packed_bfloat16(left[0]), total, word, vector)
                    builder.store(total, accumulator)
    for row_index, row_accumulators in zip(rows, accumulators, strict=True):
        for start, accumulator in zip(columns, row_accumulators, strict=True):
            output_column = builder.add(start, output_offset)
            emit_store(context, builder, argument_types[0], out, row_index, output_column, builder.load(accumulator))


@intrinsic
def compute_block(
    _: Any,
    out: Any,
    terms: Any,
    row: Any,
    row_end: Any,
    column: Any,
    output_offset: Any,
    prefetch_offset: Any,
    prefetch_stride: Any,
    vector_count: Any,
) -> Any:
    """Store one block of the sum of left @ right over `terms` at out[row, column + output_offset].

    It prefetches from `prefetch_offset` bytes past the start of each right operand, and advances by `prefetch_stride`
    bytes per word of the inner dimension.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for count in range(1, MAX_BLOCK_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", values[-1], values[-1].type(count))):
                _emit_block(context, builder, signature.args, values[:-1], count)

    return types.void(out, terms, *[types.intp] * 7), generate_code


@inner_function
def matmul(out: Matrix, left: Matrix, right: Matrix, row_count: int, column_count: int) -> None:
    """out[:row_count, :column_count] = left[:row_count] @ right[:, :column_count]. `LANES` divides `column_count`."""
    column = 0
    while column < column_count:
        vector_count = (column_count - column) // LANES
        # 4 is split as 2 + 2, because a block of 1 vector would stall on the multiply-add latency.
        vector_count = min(2 if vector_count == 4 else vector_count, MAX_BLOCK_VECTORS)
        for row in range(0, row_count, BLOCK_ROWS):
            compute_block(out, ((left, right),), row, row_count, column, 0, 0, 0, vector_count)
        column += vector_count * LANES
