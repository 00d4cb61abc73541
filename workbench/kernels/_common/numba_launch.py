"""Launches Numba kernels that take nothing but integers, so that a sequence of them can be recorded and replayed.

Such a kernel is `kernel(first, last, arguments)`: a range of tiles, and an int64 array of sizes and tensors' addresses.

A vocoder's kernels are too short to be launched from Python on each thread. So each is `kernel(job)`, where the job is
one NumPy record. OpenMP calls its machine code directly, and the threads share out the job's tasks with `next_task`.
"""

import ctypes
import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .numba_utils import FREED, SAMPLES_PER_TASK, parallel_for
from .torch_internals import linked_libraries, openmp_parallel, profiler_range

FLOAT32, FLOAT16, INT64, BOOL = np.float32(0), np.int16(0), np.int64(0), np.uint8(0)  # for `array_at`


class Call(NamedTuple):
    kernel: Any
    tiles: int
    work: int  # about how many values it reads
    arguments: list[int]
    tensors: tuple[object, ...]  # kept alive here, so that the addresses stay valid


recording: ContextVar[list[Call] | None] = ContextVar("recording", default=None)


def as_integer(value: Tensor | int | None) -> int:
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
    integers = list(map(as_integer, arguments))
    parallel_for(name, kernel, tiles, work, np.array(integers, np.int64), openmp=True)
    if (calls := recording.get()) is not None:
        calls.append(Call(kernel, tiles, work, integers, arguments))


@intrinsic
def next_task(typing_context: Any, job: Any) -> Any:
    """Return the job's `claimed`, and increment it atomically."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        counter = cgutils.get_record_member(builder, arguments[0], job.offset("claimed"), word)
        return builder.atomic_rmw("add", counter, word(1), "monotonic")

    return types.int64(job), emit


@functools.cache
def _on_openmp_threads(kernel: Any, job_type: np.dtype) -> Any:
    """Compile a kernel, and return a function `(address of a job, threads, 0)` that runs it on PyTorch's threads."""
    compiled = kernel.get_compile_result(types.void(numba.from_dtype(job_type)))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return functools.partial(prototype(("GOMP_parallel", linked_libraries())), types.CompileResultWAP(compiled).address)


def run_job(name: str, kernel: Any, job: np.ndarray, work: int) -> None:
    """Call `kernel(job[0])` on every thread, or on this one if there is little `work`.

    The record's first two fields are `claimed`, which is 0, and `tasks`. OpenMP drops a kernel's exception, so a kernel
    must allocate all its memory before it claims a task.
    """
    threads, record = torch.get_num_threads(), job[0]
    if threads == 1 or work < SAMPLES_PER_TASK or not openmp_parallel():
        return parallel_for(name, lambda first, last: kernel(record), min(threads, record[1]), work)
    with profiler_range(f"workbench::{name}"):
        _on_openmp_threads(kernel, job.dtype)(job.ctypes.data, threads, 0)
    if record[0] < record[1]:
        raise MemoryError(f"no thread could allocate the buffers of {name}")
    return None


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
