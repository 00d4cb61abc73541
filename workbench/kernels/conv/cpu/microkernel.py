"""The innermost loops of a matrix product, which keep a block of the result in vector registers.

Numba's vectoriser cannot do that from a Python loop, so this writes LLVM's instructions itself. Operands are addresses,
and strides count 32-bit words. A word is a float, or else a pair of bfloat16 that are neighbours in the sum.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..._common.numba_utils import CPU_FEATURES

IS_TUNED = "+avx2" in CPU_FEATURES and "+fma" in CPU_FEATURES
# Floats per vector, and vectors per block row. A block fills 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
LANES, VECTORS = (16, 4) if "+avx512f" in CPU_FEATURES else (8, 2)
ROWS, PANEL = 6, LANES * VECTORS
HAS_PAIRS = {"+avx512f", "+avx512bw", "+avx512bf16"} <= {*CPU_FEATURES}  # a dot product of bfloat16 pairs

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _WORDS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)


def call_intrinsic(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _at(builder: Any, address: Any, row: Any, stride: Any, column: Any, kind: Any = _VECTOR) -> Any:
    """Return a pointer to one word of a matrix, or to the vector that starts there."""
    row, stride, column = (_INT64(each) if isinstance(each, int) else each for each in (row, stride, column))
    start = builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [builder.mul(row, stride)])
    return builder.bitcast(builder.gep(start, [column]), kind.as_pointer())


def multiply_add(builder: Any, a: Any, b: Any, total: Any, paired: bool = False) -> Any:
    if paired:
        pairs = (builder.bitcast(each, _WORDS) for each in (a, b))
        return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, *pairs)
    return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, a, b, total)


def _emit_block(builder: Any, vectors: int, paired: bool, arguments: Any) -> None:
    x, x_stride, w, depth, out, out_stride, add, ahead, ahead_step = arguments
    width, places = vectors * LANES, [(row, index) for row in range(ROWS) for index in range(vectors)]
    sums = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in places}
    with cgutils.for_range(builder, depth) as loop:
        line = _at(builder, ahead, loop.index, ahead_step, 0, _FLOAT)
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(2), _INT32(1))
        weights = [builder.load(_at(builder, w, loop.index, width, at), align=4) for at in range(0, width, LANES)]
        for row in range(ROWS):
            value = builder.load(_at(builder, x, row, x_stride, loop.index, _FLOAT), align=2)
            first_lane = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
            broadcast = builder.shuffle_vector(first_lane, _VECTOR(ir.Undefined), _WORDS(None))
            for index, weight in enumerate(weights):
                total = sums[row, index]
                builder.store(multiply_add(builder, weight, broadcast, builder.load(total), paired), total)
    with builder.if_else(cgutils.is_true(builder, add)) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for row, index in places:
                    target, total = _at(builder, out, row, out_stride, index * LANES), builder.load(sums[row, index])
                    total = builder.fadd(builder.load(target, align=4), total) if adds else total
                    builder.store(total, target, align=4)


@intrinsic
def multiply_block(
    typing_context: Any, vectors: Any, paired: Any, x: Any, x_stride: Any, w: Any, depth: Any, out: Any,
    out_stride: Any, add: Any, ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    """Store x[ROWS, depth] @ w[depth, vectors · LANES] in `out`, or `add` it. `paired` says that the words are pairs.

    It also prefetches `depth` words, `ahead_step` apart, from the address `ahead` on.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for count, pairs in itertools.product(range(1, VECTORS + 1), range(1 + HAS_PAIRS)):
            has_width = builder.icmp_signed("==", arguments[0], _INT64(count))
            with builder.if_then(builder.and_(has_width, builder.icmp_signed("==", arguments[1], _INT64(pairs)))):
                _emit_block(builder, count, bool(pairs), arguments[2:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 11), emit


def constant_product(matrix: Sequence[Sequence[float]]) -> Any:
    """Return `f(x, x_stride, out, out_stride, columns)`, for use in a kernel, which stores `matrix` @ x in `out`.

    `columns` must be a multiple of LANES.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, x_stride, out, out_stride, columns = arguments
        with cgutils.for_range_slice(builder, _INT64(0), columns, _INT64(LANES)) as (column, _):
            rows = [builder.load(_at(builder, x, j, x_stride, column), align=4) for j in range(len(matrix[0]))]
            for i, factors in enumerate(matrix):
                total = _VECTOR([-0.0] * LANES)
                for factor, row in sorted(zip(factors, rows, strict=True), key=lambda term: abs(term[0])):
                    total = multiply_add(builder, _VECTOR([factor] * LANES), row, total) if factor else total
                builder.store(total, _at(builder, out, i, out_stride, column), align=4)
        return context.get_dummy_value()

    @intrinsic
    def product(typing_context: Any, x: Any, x_stride: Any, out: Any, out_stride: Any, columns: Any) -> Any:
        return types.void(*[types.int64] * 5), emit

    return product
