"""Launches Numba kernels that take nothing but integers, so that a sequence of them can be recorded and replayed.

Such a kernel is `kernel(first, last, arguments)`: a range of tiles, and an int64 array of sizes and tensors' addresses.

A vocoder's kernels are too short to be launched from Python on each thread. So each takes a job, which is one
NumPy record. OpenMP calls its machine code directly, and the threads share out the job's tasks with `next_task`.
"""

import ctypes
import functools
import struct
from contextvars import ContextVar
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from .numba_utils import FREED, SAMPLES_PER_TASK, STORAGE, jit, jit_inline, parallel_for, repeatable
from .torch_internals import linked_libraries, openmp_parallel, profiler_range

FLOAT32, FLOAT16, INT64, BOOL = np.float32(0), np.int16(0), np.int64(0), np.uint8(0)  # for `array_at`
JOB_FIELDS = ("tasks", "counters", "shares", "thread_number")
_COUNTER_STRIDE = 16  # so that no two threads' counters share a cache line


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
def fetch_and_add(typing_context: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_value_type(types.CPointer(types.int64)))
        return builder.atomic_rmw("add", pointer, arguments[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _call(typing_context: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.inttoptr(arguments[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), emit


@jit
def next_task(job: Any) -> int:
    """Claim a task, or return −1 if none is left.

    Each thread has a share of consecutive tasks, and then steals from the others. So it gets the same stretch of a
    signal in layer after layer, and finds that stretch in its own cache.
    """
    own = _call(job.thread_number) if job.thread_number else 0
    for i in range(own, own + job.shares):
        share = i % job.shares
        task = share * job.tasks // job.shares + fetch_and_add(job.counters + 8 * _COUNTER_STRIDE * share, 1)
        if task < (share + 1) * job.tasks // job.shares:
            return task
    return -1


@functools.cache
def _thread_number() -> int | None:
    return ctypes.cast(linked_libraries().omp_get_thread_num, ctypes.c_void_p).value


@functools.cache
def _on_openmp_threads(kernel: Any, job_type: np.dtype, dtypes: tuple[torch.dtype, ...]) -> Any:
    """Compile a kernel, and return a function `(address of a job, threads, 0)` that runs it on PyTorch's threads.

    OpenMP passes the job alone. The other arguments only select a compilation, and their values are never used.
    """
    arguments = job_type, *(np.dtype(STORAGE[dtype]) for dtype in dtypes)
    compiled = kernel.get_compile_result(types.void(*map(numba.from_dtype, arguments)))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return functools.partial(prototype(("GOMP_parallel", linked_libraries())), types.CompileResultWAP(compiled).address)


@repeatable
def _run_on_our_threads(name: str, kernel: Any, job: np.ndarray, tasks: int, work: int, *dtypes: torch.dtype) -> None:
    counters = (ctypes.c_int64 * _COUNTER_STRIDE)()
    struct.pack_into("=4q", job.data, 0, tasks, ctypes.addressof(counters), 1, 0)
    likes = [np.dtype(STORAGE[dtype]).type(0) for dtype in dtypes]
    parallel_for(name, lambda first, last: kernel(job[0], *likes), min(torch.get_num_threads(), tasks), work)


@repeatable
def _start(name: str, parallel: Any, address: int, threads: int, counters: Any, zeros: list[int], job: object) -> None:
    """Run a job, which is passed to keep it alive. This is all that a recording repeats, so it is short."""
    counters[::_COUNTER_STRIDE] = zeros
    with profiler_range(f"workbench::{name}"):
        parallel(address, threads, 0)
    if not counters[0]:
        raise MemoryError(f"no thread could allocate the buffers of {name}")


def run_job(name: str, kernel: Any, job: np.ndarray, tasks: int, work: int, *dtypes: torch.dtype) -> None:
    """Call `kernel(job[0], *a scalar of each dtype)` on every thread, or on this one if there is little `work`.

    The record starts with the int64 `JOB_FIELDS`, which are set here. OpenMP drops a kernel's exception, so a kernel
    must allocate all its memory before it claims a task.
    """
    if (threads := torch.get_num_threads()) == 1 or not openmp_parallel():
        return _run_on_our_threads(name, kernel, job, tasks, work, *dtypes)
    threads = threads if work >= SAMPLES_PER_TASK else 1
    counters = (ctypes.c_int64 * (threads * _COUNTER_STRIDE))()
    struct.pack_into("=4q", job.data, 0, tasks, ctypes.addressof(counters), threads, _thread_number())
    parallel = _on_openmp_threads(kernel, job.dtype, dtypes)
    return _start(name, parallel, job.ctypes.data, threads, counters, [0] * threads, job)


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


@jit_inline
def scratch(size: int) -> np.ndarray:
    """Return `size` uninitialised floats that start on a cache line."""
    spare = np.empty(size + 16, np.float32)
    return spare[-np.int64(spare.ctypes.data) % 64 // 4 :][:size]


@jit_inline
def address(array: np.ndarray) -> Any:
    return np.int64(array.ctypes.data)


@jit_inline
def itemsize_of(like: Any) -> int:
    return array_at(0, 0, 0, like).itemsize


@jit_inline
def copy(like: Any, source_at: int, target_at: int, size: int) -> None:
    source, target = array_at(source_at, 0, size, like), array_at(target_at, 0, size, like)
    for i in range(size):
        target[i] = source[i]
