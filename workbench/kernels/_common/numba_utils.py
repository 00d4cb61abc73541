"""Compilation, half-precision loads and stores, and a thread pool, which all the Numba kernels share."""

import functools
import hashlib
import operator
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, overload, register_jitable

from . import cdiv
from .torch_internals import openmp_parallel, profiler_range

register_jitable(cdiv)


def _target_features() -> list[str]:
    """Return the CPU features that Numba compiles for. Its environment variables can turn some of the host's off.

    A feature counts only if it is surely on, because LLVM aborts on a float16 conversion that the target lacks.
    """
    given = numba.config.CPU_FEATURES
    features = (codegen.get_host_cpu_features() if given is None else given).split(",")
    if {"-avx", "-sse4.2", "-sse4.1", "-ssse3", "-sse3"} & set(features):  # every feature that we use needs these
        return []
    return [each for each in features if each.startswith("+") and f"-{each[1:]}" not in features]


# Numba has no half-precision type on the CPU, so we pass the raw bits: int16 for float16, and uint16 for bfloat16.
STORAGE = {torch.float32: "=f4", torch.float16: "=i2", torch.bfloat16: "=u2", torch.float64: "=f8"}
CPU_FEATURES = _target_features()
CONVERTS_FLOAT16 = "+f16c" in CPU_FEATURES or platform.machine().lower() in ("arm64", "aarch64")  # in one instruction
FREED = "a tensor's storage has been freed, as sharding and offloading do between calls"
SAMPLES_PER_TASK = 1 << 17  # about 0.1 ms of work, which is what waking a thread costs


@functools.cache
def _digest_of_sources() -> bytes:
    """Return a hash of every file from which a kernel can inline a helper or a constant."""
    files = sorted(Path(__file__).parent.parent.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


class _CheckedCache:
    """Wraps Numba's on-disk cache, so that each entry stores its own key and is checked against it on load.

    Numba's cache index has no lock. Two processes that compile at once can give the same file number to two signatures,
    and one signature would then load the other's machine code.

    We add a hash of all kernel sources, as Numba's key covers only the target CPU and the kernel's own file.
    """

    def __init__(self, files: Any) -> None:
        files._source_stamp = files._source_stamp, _digest_of_sources()
        self._save, self._load, self.flush, self._source = files.save, files.load, files.flush, files._source_stamp

    def save(self, key: object, code: object) -> None:
        self._save(key, ((key, self._source), code))

    def load(self, key: object) -> object:
        try:
            found = self._load(key)
        except Exception:  # an older release's index may name a class that is gone
            self.flush()
            return None
        return found[1] if found and found[0] == (key, self._source) else None


def jit(function: Callable[..., Any], *fastmath_flags: str, **options: bool) -> Any:
    """Compile like `numba.njit`, with a disk cache and fused multiply-adds.

    NaN and infinity keep their IEEE meaning.
    """
    flags = {"contract", *fastmath_flags}
    compiler = functools.partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy", **options)
    try:
        compiled = compiler(cache=True)(function)
        compiled._cache._cache_file = _CheckedCache(compiled._cache._cache_file)
    except (RuntimeError, AttributeError):  # no writable cache folder, or Numba's cache internals have changed
        return compiler()(function)
    return compiled


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile like `jit`, but always inline the function, so that its caller's constants are folded into it."""
    return jit(function, forceinline=True)


def jit_reduction(function: Callable[..., Any], **options: bool) -> Any:
    """Compile like `jit`, but let LLVM reassociate sums, so that they vectorise. Results are still deterministic."""
    return jit(function, "reassoc", **options)


@intrinsic
def borrowed(typing_context: Any, array: Any) -> Any:
    """Return an array that the Python caller keeps alive, as one whose views cost no atomic reference counts."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), emit


def flat_view(tensor: torch.Tensor) -> np.ndarray:
    """Return a 1-D NumPy view of all the memory that a tensor spans, so that one compilation serves every layout.

    We avoid `Tensor.numpy()`, because it makes the tensor's storage permanently non-resizable, which breaks FSDP.
    """
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        strides = tensor.stride()
        span = 1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    if (tensor.storage_offset() + span) * tensor.itemsize > tensor.untyped_storage().nbytes():
        raise ValueError(FREED)
    memory = {"version": 3, "data": (tensor.data_ptr(), False), "shape": (span,), "typestr": STORAGE[tensor.dtype]}
    return np.asarray(SimpleNamespace(__array_interface__=memory, keeps_alive=tensor))


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start to load a cache line. Any address is allowed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [ir.FloatType().as_pointer(), word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], kind.args[0]), word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


@intrinsic
def _widen_float16(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), emit


@intrinsic
def bits_to_float(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), emit


@intrinsic
def float_to_bits(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.int32))

    return types.int32(types.float32), emit


def _load_float32(array: np.ndarray, index: int) -> Any:
    return array[index]


def _load_bfloat16(array: np.ndarray, index: int) -> Any:
    return bits_to_float(np.int32(array[index] << 16))


def _load_float16_natively(array: np.ndarray, index: int) -> Any:
    return _widen_float16(array[index])


def _load_float16(array: np.ndarray, index: int) -> Any:
    bits = np.int32(array[index])
    size = np.int32(bits & 0x7FFF)
    normal = np.int32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))  # the exponent's bias: 15 to 127
    value = np.float32(size) * np.float32(2.0**-24) if size < 0x400 else bits_to_float(normal)
    return -value if bits < 0 else value


def _store_float32(array: np.ndarray, index: int, value: Any) -> None:
    array[index] = value


def _store_bfloat16(array: np.ndarray, index: int, value: Any) -> None:
    bits = float_to_bits(value)
    array[index] = np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else 0x7FC0  # ties to even


def _store_float16(array: np.ndarray, index: int, value: Any) -> None:
    size = abs(value)
    bits = float_to_bits(size)
    normal = np.int32(bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # ties to even
    tiny = float_to_bits(size + np.float32(0.5))  # floats near 0.5 are 2⁻²⁴ apart, as subnormal halves are
    rounded = tiny if size < np.float32(2.0**-14) else min(np.int32(normal), np.int32(0x7C00))
    array[index] = (rounded & 0x7FFF) | ((float_to_bits(value) >> 16) & 0x8000) if value == value else 0x7E00


def load(array: np.ndarray, index: Any) -> Any:
    """Return `array[index]` of a `flat_view` array, as float32. It works only inside a kernel."""
    raise TypeError("load works only inside a Numba kernel")


def store(array: np.ndarray, index: int, value: Any) -> None:
    """Round a float32 into `array[index]` of a `flat_view` array. It works only inside a kernel."""
    raise TypeError("store works only inside a Numba kernel")


# `load` and `store` must be inlined early. Otherwise some loops vectorise only once the kernel comes from the cache.
_INLINE = {"forceinline": True}


@overload(load, jit_options=_INLINE)
def _load_for(array: np.ndarray, index: int) -> Any:
    half = _load_float16_natively if CONVERTS_FLOAT16 else _load_float16
    return {types.float32: _load_float32, types.int16: half, types.uint16: _load_bfloat16}[array.dtype]


@overload(store, jit_options=_INLINE)
def _store_for(array: np.ndarray, index: int, value: Any) -> Any:
    return {types.float32: _store_float32, types.int16: _store_float16, types.uint16: _store_bfloat16}[array.dtype]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's thread pool.

    A forked child needs its own, as it inherits the pool but none of its threads.
    """
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="workbench")


launches: ContextVar[list[Callable[[], object]] | None] = ContextVar("launches", default=None)


def _without_owner(value: Any) -> Any:
    """Return a `flat_view` that does not keep its tensor alive, so that a recording can use that memory again."""
    is_view = isinstance(value, np.ndarray) and isinstance(value.base, SimpleNamespace)
    return np.asarray(SimpleNamespace(__array_interface__=value.__array_interface__)) if is_view else value


def repeatable(launch: Callable[..., None]) -> Callable[..., None]:
    """Make a function that launches a kernel add each of its calls to `launches`, if that is set."""

    @functools.wraps(launch)
    def recorded(*args: Any, **kwargs: Any) -> None:
        if (calls := launches.get()) is None:
            return launch(*args, **kwargs)
        calls.append(call := functools.partial(launch, *map(_without_owner, args), **kwargs))
        token = launches.set(None)  # it may launch through another such function
        try:
            return call()
        finally:
            launches.reset(token)

    return recorded


@repeatable
def parallel_for(
    name: str, kernel: Callable[..., None], tiles: int, samples: int, *arguments: object, openmp: bool = False
) -> None:
    """Split `tiles` into ranges, and call `kernel(first, last, *arguments)` on `torch.get_num_threads()` threads.

    `samples` estimates the total work. `torch.profiler` shows the call as workbench::`name`.

    PyTorch's OpenMP threads spin after each operator, and would compete with our pool for the cores. So a kernel that
    runs between operators passes `openmp` to run on those threads. Like PyTorch's operators, it then must not run in a
    forked child unless that child uses a single thread.
    """
    with profiler_range(f"workbench::{name}"):
        threads = torch.get_num_threads()
        tasks = min(tiles, samples // SAMPLES_PER_TASK, 12 * threads)
        if threads == 1 or tasks < 2:
            return kernel(0, tiles, *arguments)
        queue = iter(range(tasks))  # shared by all threads, so one that starts late takes fewer tasks

        def work() -> None:
            for task in queue:
                kernel(task * tiles // tasks, (task + 1) * tiles // tasks, *arguments)

        if openmp and (parallel := openmp_parallel()):
            return _on_openmp_threads(parallel, work, threads)
        return _on_our_threads(work, min(threads, tasks))


def _on_openmp_threads(parallel: Callable[..., None], work: Callable[[], None], threads: int) -> None:
    errors: list[BaseException] = []

    def guarded() -> None:
        try:
            work()
        except BaseException as error:  # an exception cannot propagate through the C callback
            errors.append(error)

    parallel(guarded, threads)
    if errors:
        raise errors[0]


def _on_our_threads(work: Callable[[], None], threads: int) -> None:
    """Call `work` on this thread and on `threads` − 1 threads of our pool.

    We avoid Numba's `prange`: its OpenMP layer aborts in a forked DataLoader worker, and its workqueue layer aborts
    when two threads call it at once.
    """
    try:
        futures = [_pool(os.getpid()).submit(work) for _ in range(threads - 1)]
    except RuntimeError:  # the interpreter is shutting down, and starts no more work
        futures = []
    work()
    for future in futures:
        if not future.cancel():
            future.result()
