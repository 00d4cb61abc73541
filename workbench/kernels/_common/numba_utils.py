"""What Numba kernels share: compilation, half-precision storage and threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic, overload

# Numba has no half-precision type on the CPU, so the bits travel as integers, and the sign tells which format.
_STORAGE = {torch.float32: "=f4", torch.float16: "=i2", torch.bfloat16: "=u2"}
_SAMPLES_A_TASK = 1 << 17  # about 0.1 ms of work, which is what waking a thread costs


class _Labelled:
    """Numba's cache files, each with a label that says what it holds.

    Numba numbers them in an index that has no lock. Processes that compile at once can give one number to two
    signatures, and one would then get the other's code.
    """

    def __init__(self, files: Any) -> None:
        self._save, self._load, self.flush, self._source = files.save, files.load, files.flush, files._source_stamp

    def save(self, key: object, code: object) -> None:
        self._save(key, ((key, self._source), code))

    def load(self, key: object) -> object:
        found = self._load(key)
        return found[1] if found and found[0] == (key, self._source) else None


def jit(function: Callable[..., Any], *liberties: str) -> Any:
    """Compile on first use, and cache on disk if there is anywhere to write. NaN and infinity keep their meaning."""
    compiler = functools.partial(numba.njit, nogil=True, fastmath={"contract", *liberties}, error_model="numpy")
    try:
        compiled = compiler(cache=True)(function)
        compiled._cache._cache_file = _Labelled(compiled._cache._cache_file)
    except (RuntimeError, AttributeError):  # nowhere to write, or a Numba whose cache we cannot label
        return compiler()(function)
    return compiled


def summing(function: Callable[..., Any]) -> Any:
    """`jit`, free to keep one partial sum for each lane of a vector. The order is still the same on every run."""
    return jit(function, "reassoc")


def flat(tensor: torch.Tensor) -> np.ndarray:
    """All the memory that a tensor spans, as one array, without a copy. One layout means one compilation.

    Not through `.numpy()`, which forbids resizing the tensor's storage for ever after.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError("a tensor's storage has been freed, as sharding and offloading do between calls")
    memory = {"version": 3, "data": (tensor.data_ptr(), False), "shape": (span,), "typestr": _STORAGE[tensor.dtype]}
    return np.asarray(SimpleNamespace(__array_interface__=memory, keeps_alive=tensor))


@intrinsic
def float_of(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), emit


@intrinsic
def bits_of(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int32))

    return types.int32(types.float32), emit


def _load_float32(array: np.ndarray, at: int) -> Any:
    return array[at]


def _load_bfloat16(array: np.ndarray, at: int) -> Any:
    return float_of(np.int32(array[at] << 16))


def _load_float16(array: np.ndarray, at: int) -> Any:
    bits = np.int32(array[at])
    size = np.int32(bits & 0x7FFF)
    normal = np.int32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))  # the exponent's bias: 15 to 127
    value = np.float32(size) * np.float32(2.0**-24) if size < 0x400 else float_of(normal)
    return -value if bits < 0 else value


def _store_float32(array: np.ndarray, at: int, value: Any) -> None:
    array[at] = value


def _store_bfloat16(array: np.ndarray, at: int, value: Any) -> None:
    bits = bits_of(value)
    array[at] = np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0  # ties to even


def _store_float16(array: np.ndarray, at: int, value: Any) -> None:
    size = abs(value)
    bits = bits_of(size)
    normal = np.int32(bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # ties to even
    tiny = bits_of(size + np.float32(0.5))  # floats near 0.5 are 2⁻²⁴ apart, as subnormal halves are
    rounded = tiny if size < np.float32(2.0**-14) else min(np.int32(normal), np.int32(0x7C00))
    array[at] = (rounded & 0x7FFF) | ((bits_of(value) >> 16) & 0x8000) if value == value else 0x7E00


def load(array: np.ndarray, at: int) -> Any:
    """In a kernel: `array[at]` of a `flat` array, as float32."""
    raise TypeError("load works only inside a Numba kernel")


def store(array: np.ndarray, at: int, value: Any) -> None:
    """In a kernel: round a float32 into `array[at]` of a `flat` array."""
    raise TypeError("store works only inside a Numba kernel")


@overload(load)
def _load_for(array: np.ndarray, at: int) -> Any:
    return {types.float32: _load_float32, types.int16: _load_float16, types.uint16: _load_bfloat16}[array.dtype]


@overload(store)
def _store_for(array: np.ndarray, at: int, value: Any) -> Any:
    return {types.float32: _store_float32, types.int16: _store_float16, types.uint16: _store_bfloat16}[array.dtype]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, as a forked child inherits the pool but none of its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="workbench")


def in_parallel(kernel: Callable[..., None], tiles: int, samples: int, *arguments: object) -> None:
    """Call `kernel(first, last, *arguments)` over all tiles, on as many threads as PyTorch may use.

    Numba's own threads will not do: its OpenMP layer aborts in a forked DataLoader worker, and its fallback layer
    aborts when two threads call it at once.
    """
    threads = torch.get_num_threads()
    tasks = min(tiles, samples // _SAMPLES_A_TASK, 12 * threads)
    if threads == 1 or tasks < 2:
        return kernel(0, tiles, *arguments)
    waiting = iter(range(tasks))  # shared, so that a thread which starts late takes fewer

    def work() -> None:
        for task in waiting:
            kernel(task * tiles // tasks, (task + 1) * tiles // tasks, *arguments)

    try:
        helpers = [_pool(os.getpid()).submit(work) for _ in range(min(threads, tasks) - 1)]
    except RuntimeError:  # the interpreter is shutting down, and starts no more work
        helpers = []
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
