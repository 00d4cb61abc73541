"""Compiles, caches and launches Triton kernels.

Triton's own `kernel[grid](...)` inspects every argument on every call, and recompiles when an integer is 1 or a
multiple of 16. Here a compiled variant depends only on dtypes and constexprs, and a launch is a dictionary lookup.

A kernel takes its pointers first, then its scalars (annotated tl.int32, tl.int64 or tl.float32), then its constexprs.
The last two must be NUM_THREADS (per program) and USE_PTX (whether inline PTX is allowed), which are filled in here.
A scalar that is annotated tl.tensor is a tensor descriptor or None, and the constexprs must determine its type.
"""

import contextlib
import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ... import runtime
from .triton_internals import GPUTarget, active_driver, architecture_of, compile_kernel, raw_launcher

_TYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
_DTYPE, _ADDRESS = operator.attrgetter("dtype"), torch.Tensor.data_ptr
_loaded: dict[tuple[object, ...], "_LoadedKernel"] = {}
_failures: dict[tuple[object, ...], tuple[type[Exception], str]] = {}  # so that a failed kernel is not compiled again
observers: list[Callable[["Launch", Any], None]] = []  # called with each GPU launch and its compiled kernel


@functools.cache
def _device_target(device: int) -> GPUTarget:
    try:
        with torch.cuda.device(device):
            return active_driver().get_current_target()
    except Exception as error:  # Triton builds and loads a C module for its driver
        raise runtime.BackendError(f"Triton could not build its driver ({runtime.describe(error)})") from error


def warp_size(device: torch.device) -> int:
    """Return the threads per warp, for a kernel whose buffers or grid depend on NUM_THREADS.

    We ask Triton's target and not torch, because under ZLUDA torch reports 32 on cards that have 64.
    """
    return _device_target(device.index).warp_size if device.type == "cuda" and not runtime.interpreting() else 32


class Card(NamedTuple):
    architecture: str  # such as "sm_90" or "gfx1100"
    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use


@functools.cache
def card_of(device: torch.device) -> Card:
    """Return the card as Triton sees it. Under ZLUDA that is the real card, and not the one that torch reports."""
    if device.type != "cuda" or runtime.interpreting():
        return Card("sm_90", 1, 1 << 16)
    index = torch.cuda.current_device() if device.index is None else device.index
    target, properties = _device_target(index), active_driver().utils.get_device_properties(index)
    architecture = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Card(architecture, properties["multiprocessor_count"], properties["max_shared_mem"])


@functools.cache
def supports_pdl(device: torch.device) -> bool:
    """Return whether the card has programmatic dependent launch (PDL), which overlaps consecutive kernels."""
    if device.type != "cuda" or torch.version.hip or runtime.under_zluda(device) or runtime.interpreting():
        return False
    versions = [tuple(map(int, text.split(".")[:2])) for text in (triton.__version__, torch.version.cuda or "0")]
    return versions[0] >= (3, 6) and versions[1] >= (12, 3) and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def placeholder(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return an empty tensor to pass in place of an absent argument. The kernel never reads it."""
    return torch.empty(0, dtype=dtype, device=device)


@triton.jit
def empty_kernel(x_ptr: tl.tensor, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr) -> None:
    pass


def _record_failure(key: tuple[object, ...], device: torch.device, verb: str, error: Exception) -> Exception:
    """Remember that a kernel has failed, and return the error to raise.

    If even an empty kernel fails, as it does with no C compiler, the error blames the whole back end.
    """
    function: Any = key[0]
    kind = runtime.BackendError
    if function is not empty_kernel.fn:
        with contextlib.suppress(runtime.BackendError):
            nothing = placeholder(device, torch.float32)
            Launch(empty_kernel, 1, (nothing,), (), (), 1).load().launch(1, (), nothing)
            kind = runtime.KernelError
    message = f"Triton could not {verb} {function.__name__} ({runtime.describe(error)})"
    _failures[key] = kind, message
    _loaded.pop(key, None)
    return kind(message)


class Launch(NamedTuple):
    """One call of a kernel, ready to run."""

    kernel: Any
    grid: int
    tensors: tuple[torch.Tensor, ...]
    scalars: tuple[Any, ...]
    constants: tuple[int, ...]
    warps: int
    aligned: tuple[int, ...] = ()  # indices of the tensors that are 16-byte aligned
    use_pdl: bool = False  # if set, the kernel must call `pdl_wait`
    stages: int = 1  # the number of software pipelining stages
    max_registers: int = 0  # for each thread, if fewer would let another program run beside it. NVIDIA only

    def compile(self, target: GPUTarget, *, use_ptx: bool = True) -> Any:
        """Compile for any target, present or not, and log it. Only the dtypes of the tensors matter."""
        if self.kernel.arg_names[-2:] != ["NUM_THREADS", "USE_PTX"]:
            raise TypeError(f"{self.kernel.__name__} must end with the constexprs NUM_THREADS and USE_PTX")
        values = (*self.constants, self.warps * target.warp_size, use_ptx and target.backend == "cuda")
        types = ["*" + _TYPE_NAMES[tensor.dtype] for tensor in self.tensors]
        # From Triton 3.10, fused multiply-adds must be requested. Without them, Snake does a third more work.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        options |= {"launch_pdl": True} if self.use_pdl else {}
        options |= {"maxnreg": self.max_registers} if self.max_registers else {}
        began = time.perf_counter()
        compiled, constants = compile_kernel(self.kernel, types, self.scalars, values, self.aligned, target, options)
        settings = f"type={types[0][1:]}, warps={self.warps}"
        settings += "".join(f", {name.lower()}={value}" for name, value in constants.items())
        where = architecture_of(compiled)
        seconds = time.perf_counter() - began  # short if it came from Triton's cache on disk
        runtime.log_compilation(f"compiled {self.kernel.__name__} for {where} in {seconds:.2f} s ({settings})")
        return compiled

    def _load(self, device: int) -> Any:
        if runtime.interpreting():
            return None
        target = _device_target(device)
        with torch.cuda.device(device):
            compiled = self.compile(target, use_ptx=not runtime.under_zluda(torch.device("cuda", device)))
            compiled[1, 1, 1]  # builds Triton's launcher, which needs a C compiler, and loads the binary
        return compiled

    def load(self) -> "_LoadedKernel":
        """Return the compiled kernel, loaded on the tensors' device. It is compiled on first use."""
        device = self.tensors[0].get_device()
        key = (
            self.kernel.fn,
            device,
            self.constants,
            self.warps,
            self.stages,
            self.max_registers,
            self.aligned,
            *map(_DTYPE, self.tensors),
        )
        if (loaded := _loaded.get(key)) is None:
            if failure := _failures.get(key):
                raise failure[0](failure[1])
            try:
                compiled = self._load(device)
            except runtime.BackendError:
                raise
            except Exception as error:
                raise _record_failure(key, self.tensors[0].device, "build", error) from error
            loaded = _loaded[key] = _LoadedKernel(self, compiled, device, key)
        return loaded

    def bind(self) -> Callable[..., None]:
        """Return a function that repeats this launch on tensors of the same layout, in their current stream."""
        loaded = self.load()
        for observer in observers if loaded.compiled else ():
            observer(self, loaded.compiled)
        return functools.partial(loaded.launch, self.grid, self.scalars)

    def run(self) -> None:
        self.bind()(*self.tensors)


class _LoadedKernel:
    """A compiled kernel that is loaded on one device. In Triton's interpreter, `compiled` is None."""

    def __init__(self, example: Launch, compiled: Any, device: int, key: tuple[object, ...]) -> None:
        self.compiled, self._kernel, self._device = compiled, example.kernel, device
        self._on_failure = functools.partial(_record_failure, key, example.tensors[0].device, "launch")
        self._constants = (*example.constants, example.warps * 32, False)
        try:
            self._launcher: Any = compiled and raw_launcher(compiled, device)
        except AttributeError as error:
            message = f"Triton {triton.__version__} has changed how a kernel is launched ({runtime.describe(error)})"
            raise runtime.BackendError(message) from error

    def launch(self, grid: int, scalars: tuple[float, ...], *tensors: torch.Tensor) -> None:
        if self.compiled is None:
            return self._kernel[(grid,)](*tensors, *scalars, *self._constants)
        try:
            if torch.cuda.current_device() == self._device:
                return self._launcher(grid, *map(_ADDRESS, tensors), *scalars, *self._constants)
            with torch.cuda.device(self._device):
                return self._launcher(grid, *map(_ADDRESS, tensors), *scalars, *self._constants)
        except (RuntimeError, TypeError) as error:  # another build's launcher may take other arguments
            raise self._on_failure(error) from error
