"""The innermost loop of a matrix product, which keeps a block of the result in vector registers.

Numba's vectoriser cannot do that from a Python loop, so this writes LLVM's instructions itself.
"""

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

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _emit_block(builder: Any, vectors: int, arguments: Any) -> None:
    x, x_stride, w, depth, out, out_stride, ahead = arguments
    x, w, out, ahead = (builder.inttoptr(address, _FLOAT.as_pointer()) for address in (x, w, out, ahead))

    def function(name: str, result: Any, *operands: Any) -> Any:
        return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, operands), name)

    def item(base: Any, row: Any, stride: Any, column: Any) -> Any:
        return builder.gep(base, [builder.add(builder.mul(row, stride), column)])

    def vector(base: Any, row: Any, stride: Any, index: int) -> Any:
        return builder.bitcast(item(base, row, stride, _INT64(index * LANES)), _VECTOR.as_pointer())

    multiply_add = function(f"llvm.fmuladd.v{LANES}f32", _VECTOR, *[_VECTOR] * 3)
    prefetch = function("llvm.prefetch.p0", ir.VoidType(), _FLOAT.as_pointer(), *[_INT32] * 3)
    sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(vectors)] for _ in range(ROWS)]
    with cgutils.for_range(builder, depth) as loop:
        builder.call(prefetch, [item(ahead, loop.index, _INT64(16), _INT64(0)), _INT32(0), _INT32(2), _INT32(1)])
        weights = [builder.load(vector(w, loop.index, _INT64(PANEL), v), align=4) for v in range(vectors)]
        for row, totals in enumerate(sums):
            value = builder.load(item(x, _INT64(row), x_stride, loop.index))
            first_lane = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
            broadcast = builder.shuffle_vector(first_lane, _VECTOR(ir.Undefined), ir.VectorType(_INT32, LANES)(None))
            for total, weight in zip(totals, weights, strict=True):
                builder.store(builder.call(multiply_add, [broadcast, weight, builder.load(total)]), total)
    for row, totals in enumerate(sums):
        for index, total in enumerate(totals):
            target = vector(out, _INT64(row), out_stride, index)
            builder.store(builder.fadd(builder.load(target, align=4), builder.load(total)), target, align=4)


@intrinsic
def accumulate_block(
    typing_context: Any, vectors: Any, x: Any, x_stride: Any, w: Any, depth: Any, out: Any, out_stride: Any, ahead: Any
) -> Any:
    """Compute out[ROWS, vectors · LANES] += x[ROWS, depth] @ w[depth, PANEL], given addresses, and strides in floats.

    It also prefetches `depth` cache lines, from the address `ahead` on.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for count in range(1, VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], _INT64(count))):
                _emit_block(builder, count, arguments[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 8), emit
