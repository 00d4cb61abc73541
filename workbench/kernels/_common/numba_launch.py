"""Launches Numba kernels that take nothing but integers, so that a sequence of them can be recorded and replayed.

Such a kernel is `kernel(first, last, arguments)`: a range of tiles, and an int64 array of sizes and tensors' addresses.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .numba_utils import FREED, parallel_for

FLOAT32, FLOAT16, INT64, BOOL = np.float32(0), np.int16(0), np.int64(0), np.uint8(0)  # for `array_at`


class Call(NamedTuple):
    kernel: Any
    tiles: int
    work: int  # about how many values it reads
    arguments: list[int]
    tensors: tuple[object, ...]  # kept alive here, so that the addresses stay valid


recording: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def _as_integer(value: Tensor | int | None) -> int:
    """Return a tensor's address, an integer unchanged, or 0 for None."""
    if not isinstance(value, Tensor):
        return value or 0
    if value.untyped_storage().nbytes() < value.nbytes:
        raise ValueError(FREED)
    return value.data_ptr()


def launch(name: str, kernel: Any, tiles: int, work: int, *arguments: Tensor | int | None) -> None:
    """Run a kernel over all its tiles, and record the call if a `CpuGraph` is recording.

    Tensors must be contiguous. None becomes the address 0.
    """
    integers = list(map(_as_integer, arguments))
    parallel_for(name, kernel, tiles, work, np.array(integers, np.int64), openmp=True)
    if (calls := recording.get()) is not None:
        calls.append(Call(kernel, tiles, work, integers, arguments))


@intrinsic
def array_at(typing_context: Any, address: Any, row: Any, size: Any, like: Any) -> Any:
    """Return one row of the matrix at `address`, whose rows have `size` items. It works only inside a kernel.

    It replaces `numba.carray`, whose function call would keep LLVM from optimising the loops around it.
    """
    pointer, array = types.CPointer(like), types.Array(like, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, row, size, _ = arguments
        start = builder.gep(builder.inttoptr(address, context.get_value_type(pointer)), [builder.mul(row, size)])
        view, step = context.make_array(array)(context, builder), context.get_constant(types.intp, like.bitwidth // 8)
        context.populate_array(view, data=start, shape=[size], strides=[step], itemsize=step, meminfo=None)
        return view._getvalue()

    return array(types.int64, types.int64, types.int64, like), emit
