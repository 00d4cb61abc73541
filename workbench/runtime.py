"""Back-end selection, fallback warnings, and the log of Triton compilations.

Triton reads TRITON_INTERPRET when it is first imported, so nothing imports it until a kernel needs it.
"""

import contextlib
import functools
import importlib
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

BACKENDS = ("triton", "numba", "torch")
KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
NO_GPU = "Triton finds no GPU here. Without one, a Triton kernel runs only when a KernelBenchmark launches it"
_FASTEST = {"cuda": "triton", "cpu": "numba"}

Result = TypeVar("Result")

_warned: set[str] = set()
_failed: dict[tuple[str, torch.device], str] = {}


class BackendError(RuntimeError):
    """A back end cannot be imported, or cannot build or launch any kernel here."""


class KernelError(BackendError):
    """One kernel cannot be built or launched at one config. The back end still runs the others."""


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """Return the device that was named. For None, return the GPU if there is one, and else the CPU."""
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)


def under_zluda(device: torch.device) -> bool:
    return device.type == "cuda" and "ZLUDA" in torch.cuda.get_device_name(device)


def autocast_state() -> tuple[object, ...]:
    """Return the autocast dtype of the CPU and of CUDA, with False where autocast is off."""
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def convolution_flags() -> Any:
    """Return the part of `torch.backends` that sets the precision of a float32 convolution on a GPU.

    With cuDNN turned off, PyTorch computes a convolution as a matmul, which has a flag of its own.
    """
    cudnn: Any = torch.backends.cudnn
    return getattr(cudnn, "conv", cudnn) if cudnn.enabled else torch.backends.cuda.matmul


def convolutions_allow_tf32() -> bool:
    """Return whether PyTorch's flags let a float32 convolution use TF32.

    Reading `fp32_precision` gives the value that is in force, which may be inherited from a wider setting.
    """
    flags = convolution_flags()
    return flags.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else flags.allow_tf32


def matmuls_allow_tf32() -> bool:
    """Return whether PyTorch's flags let a float32 matmul use TF32."""
    flags = torch.backends.cuda.matmul
    return flags.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else flags.allow_tf32


def warn_once(message: str) -> None:
    """Emit a RuntimeWarning, but only the first time that this message occurs in the process."""
    if not torch.compiler.is_compiling() and message not in _warned:
        _warned.add(message)
        warnings.warn(f"workbench: {message}", RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def warnings_not_counted() -> Iterator[None]:
    """Keep `warn_once` from remembering this block's warnings. Use it for a trial run whose warnings are hidden."""
    before = set(_warned)
    try:
        yield
    finally:
        _warned.intersection_update(before)


# To collect the errors of kernels that fall back, set this to a dict. Each error message becomes a key.
kernel_fallbacks: ContextVar[dict[str, None] | None] = ContextVar("kernel_fallbacks", default=None)


def warn_kernel_fallback(error: KernelError) -> None:
    """Warn once that a kernel has failed, and add its error to `kernel_fallbacks` if a caller collects them."""
    if (collected := kernel_fallbacks.get()) is not None:
        collected[str(error)] = None
    warn_once(f"{error}. Only this kernel falls back, and only at the configs that fail")


def finds_no_gpu(error: BaseException) -> bool:
    """Return whether this is what Triton raises when it is asked for a GPU, and there is none."""
    return isinstance(error, RuntimeError) and str(error).startswith("0 active drivers")


def name_of(function: object) -> str:
    """Return the name of a user's function, of the one inside a partial, or else of a callable object's class."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def check_function(label: str, function: object, arguments: str) -> None:
    """Raise unless it can be called. A bare Triton kernel cannot, as it needs a grid."""
    if (is_kernel := hasattr(function, "arg_names")) or not callable(function):
        hint = "; a Triton kernel needs a function that launches it" * is_kernel
        raise TypeError(f"{label} must be a function of {arguments}, got {type(function).__name__}{hint}")


def describe(error: BaseException) -> str:
    """Return a one-line description of an exception."""
    if isinstance(error, BackendError):  # already a reason in plain words
        return str(error)
    # PyTorch follows a compiler's error or a CUDA error with lines of generic advice.
    lines = str(error).partition("Set TORCHDYNAMO_VERBOSE")[0].strip().splitlines()
    lines = [line for line in lines if "CUDA error" in line or "HIP error" in line][:1] or lines
    kind = type(error).__name__
    return f"{kind}: {lines[-1].strip().removeprefix(f'{kind}: ')}" if lines else kind


@functools.cache
def import_problem(package: str) -> str | None:
    """Import "triton" or "numba", and return why that failed, or None if it did not."""
    try:
        importlib.import_module(package)
    except Exception as error:  # a mismatched build can raise anything
        return f"{package} cannot be imported ({describe(error)})"
    return None


@functools.cache
def interpreting() -> bool:
    """Return whether Triton was imported as an interpreter, which runs kernels on the CPU, far too slowly to time."""
    if import_problem("triton"):
        return False
    triton = importlib.import_module("triton")
    return not isinstance(triton.language.cdiv, triton.JITFunction)


def why_unavailable(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Return why `backend` cannot run on a tensor of this device and dtype, or None if it can."""
    if backend == "torch":
        return None
    if dtype not in KERNEL_TYPES:
        return f"it computes in float32, and x is {dtype}"
    if problem := import_problem(backend) or (_failed.get((backend, device)) if _failed else None):
        return problem
    if _FASTEST.get(device.type) == backend or (backend == "triton" and device.type == "cpu" and interpreting()):
        return None
    needs = "a GPU (or TRITON_INTERPRET=1, set before Triton is imported)" if backend == "triton" else "the CPU"
    return f"it needs {needs}, and x is on {device}"


def why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why this device's back end (Triton on a GPU, Numba on a CPU) cannot run, or None if it can."""
    fastest = _FASTEST.get(device.type)
    if fastest is None:
        return f"there is no kernel for {device.type} tensors"
    if fastest == "triton" and interpreting():
        return "TRITON_INTERPRET is set, and the interpreter is slower"
    return why_unavailable(fastest, device, dtype)


def has_float32_cpu_kernels(x: torch.Tensor) -> bool:
    """Return whether x suits the Numba kernels of Whisper's encoder and decoder, which take float32 only."""
    return x.is_cpu and x.dtype == torch.float32 and not why_no_kernel(x.device, x.dtype)


def select_backend(backend: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """Return the back end to use: the one named, or else the fastest that works."""
    if backend is not None:
        if problem := why_unavailable(backend, device, dtype):
            raise BackendError(f"backend={backend!r} cannot run: {problem}")
        return backend
    if (problem := why_no_kernel(device, dtype)) is None:
        return _FASTEST[device.type]
    # for float64 and meta tensors, the reference is the expected path
    if dtype in KERNEL_TYPES and device.type != "meta":
        warn_once(f"using plain PyTorch on {device}: {problem}")
    return "torch"


def run_on_backend(
    backend: str | None, device: torch.device, dtype: torch.dtype, run: Callable[[str], Result]
) -> Result:
    """Call `run(selected back end)`.

    If an automatically selected back end fails, the call is repeated in plain PyTorch. A KernelError affects no other
    call. Any other BackendError disables the back end on this device for the rest of the process.
    """
    chosen = select_backend(backend, device, dtype)
    try:
        return run(chosen)
    except BackendError as error:
        if backend is not None or chosen == "torch":
            raise
        if isinstance(error, KernelError):
            warn_kernel_fallback(error)
        else:
            _failed[chosen, device] = str(error)
            select_backend(None, device, dtype)  # called only for its warning
    return run("torch")


compilations: deque[str] = deque(maxlen=1000)  # the compile log, which the tuning panel shows


def log_compilation(message: str) -> None:
    compilations.append(message)
    logging.getLogger("workbench.compile").info("%s", message)
