"""The innermost loop of x @ weight.T on a CPU: the dot products of a few rows of x with four rows of the weight.

Both operands are read as they lie, so nothing is packed. Each dot product is summed in one vector register, whose lanes
are added at the end. Numba's vectoriser does that for only a few sums at once, so this writes LLVM's instructions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .._common.numba_launch import FLOAT32, array_at
from .._common.numba_utils import CONVERTS_FLOAT16, jit_inline, load
from ..conv.cpu.microkernel import LANES, call_intrinsic, multiply_add

# Rows of the weight and of x in a block. Its sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
OUTPUTS, MAX_ROWS = 4, 6 if LANES == 16 else 3

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def _sum_lanes(builder: Any, vectors: list[Any]) -> Any:
    """Return the sums [4] of four vectors. The first two rounds stay within 128 bits, where shuffles are cheapest."""

    def add(left: Any, right: Any, lanes: list[int], offset: int) -> Any:
        picks = (ir.VectorType(_INT32, len(lanes))([lane + shift for lane in lanes]) for shift in (0, offset))
        return builder.fadd(*(builder.shuffle_vector(left, right, pick) for pick in picks))

    def in_each_four(*lanes: int) -> list[int]:
        return [start + lane for start in range(0, LANES, 4) for lane in lanes]

    pairs = [add(vectors[at], vectors[at + 1], in_each_four(0, LANES, 1, LANES + 1), 2) for at in (0, 2)]
    total = add(pairs[0], pairs[1], in_each_four(0, 1, LANES, LANES + 1), 2)
    while (half := total.type.count // 2) >= OUTPUTS:
        total = add(total, total, list(range(half)), half)
    return total


def _emit_block(builder: Any, rows: int, item: Any, arguments: Any) -> None:
    x, x_stride, weights, vectors, out, out_stride, ahead = arguments

    def pointer(address: Any, index: Any, kind: Any, count: int) -> Any:
        start = builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])
        return builder.bitcast(start, ir.VectorType(kind, count).as_pointer())

    sums = [[cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(OUTPUTS)] for _ in range(rows)]
    with cgutils.for_range(builder, vectors) as loop:
        k = builder.mul(loop.index, _INT64(LANES))
        # Prefetching lines that are already on their way would halve the speed, hence the branch.
        with builder.if_then(builder.icmp_signed("!=", ahead, _INT64(0))):
            step = OUTPUTS * LANES * (4 if item is _FLOAT else 2)
            for offset in range(0, step, 64):
                line = builder.add(builder.mul(loop.index, _INT64(step)), builder.add(ahead, _INT64(offset)))
                operands = builder.inttoptr(line, _FLOAT.as_pointer()), *map(_INT32, (0, 3, 1))
                call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), *operands)
        starts = (builder.add(builder.mul(_INT64(row), x_stride), k) for row in range(rows))
        values = [builder.load(pointer(x, start, _FLOAT, LANES), align=4) for start in starts]
        for index, address in enumerate(cgutils.unpack_tuple(builder, weights)):
            weight = builder.load(pointer(address, k, item, LANES), align=2)
            weight = weight if item is _FLOAT else builder.fpext(weight, _VECTOR)
            for value, totals in zip(values, sums, strict=True):
                builder.store(multiply_add(builder, value, weight, builder.load(totals[index])), totals[index])
    for row, totals in enumerate(sums):
        target = pointer(out, builder.mul(_INT64(row), out_stride), _FLOAT, OUTPUTS)
        total = _sum_lanes(builder, [builder.load(each) for each in totals])
        builder.store(builder.fadd(builder.load(target, align=4), total), target, align=4)


@intrinsic
def _whole_vectors(
    typing_context: Any, like: Any, rows: Any, x: Any, x_stride: Any, weights: Any, vectors: Any, out: Any,
    out_stride: Any, ahead: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        for count in range(1, MAX_ROWS + 1) if like == types.float32 or CONVERTS_FLOAT16 else ():
            with builder.if_then(builder.icmp_signed("==", arguments[1], _INT64(count))):
                _emit_block(builder, count, _FLOAT if like == types.float32 else ir.HalfType(), arguments[2:])
        return context.get_dummy_value()

    return types.void(like, *[types.int64] * 3, types.UniTuple(types.int64, OUTPUTS), *[types.int64] * 4), emit


@jit_inline
def add_dot_products(
    like: Any, rows: int, x: int, x_stride: int, weights: tuple[int, ...], size: int, out: int, out_stride: int,
    ahead: int,
) -> None:  # fmt: skip
    """Compute out[rows, OUTPUTS] += x[rows, size] @ weight.T, given addresses, and strides in floats.

    `weights` has the address of each row of the weight, whose items have the type of `like`. That may be float16 only
    if CONVERTS_FLOAT16. Unless the address `ahead` is 0, as many bytes as those rows have are prefetched from there.
    """
    _whole_vectors(like, rows, x, x_stride, weights, size // LANES, out, out_stride, ahead)
    for row in range(rows if size % LANES else 0):
        values, sums = array_at(x, row, x_stride, FLOAT32), array_at(out, row, out_stride, FLOAT32)
        for index in range(OUTPUTS):
            weight = array_at(weights[index], 0, size, like)
            for k in range(size - size % LANES, size):
                sums[index] += values[np.uint64(k)] * load(weight, k)
