"""Which back end runs, and why; and the log of Triton compilations.

Triton reads TRITON_INTERPRET when it is first imported, so no module imports it until `why_not` has been asked.
"""

import atexit
import functools
import importlib
import logging
import os
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

BACKENDS = ("triton", "numba", "torch")
KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_FASTEST = {"cuda": "triton", "cpu": "numba"}

Result = TypeVar("Result")

_said: set[str] = set()
_failed: dict[tuple[str, torch.device], str] = {}


class BackendError(RuntimeError):
    """A back end cannot run here."""


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def under_zluda(device: torch.device) -> bool:
    return device.type == "cuda" and "ZLUDA" in torch.cuda.get_device_name(device)


def say_once(message: str) -> None:
    """Warn of a fallback, the first time that it happens."""
    if not torch.compiler.is_compiling() and message not in _said:
        _said.add(message)
        warnings.warn(f"workbench: {message}", RuntimeWarning, stacklevel=2)


def describe(error: BaseException) -> str:
    """An exception in one line."""
    if isinstance(error, BackendError):  # already a reason in plain words
        return str(error)
    lines = str(error).strip().splitlines()
    lines = [line for line in lines if "CUDA error" in line or "HIP error" in line][:1] or lines  # the rest is advice
    kind = type(error).__name__
    return f"{kind}: {lines[-1].strip().removeprefix(f'{kind}: ')}" if lines else kind


def private_api_changed(error: BaseException) -> str:
    """The reason to give when a private part of PyTorch is not as we expect."""
    return f"torch {torch.__version__} has changed a private API that this needs ({describe(error)})"


def _give_triton_a_cache() -> None:
    """Triton cannot compile without a folder to write to. Lend it one for this process if its own is read-only."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        os.environ["TRITON_CACHE_DIR"] = lent = tempfile.mkdtemp(prefix="workbench-triton-")
        atexit.register(shutil.rmtree, lent, ignore_errors=True)


@functools.cache
def import_problem(package: str) -> str | None:
    """Import "triton" or "numba"; return why that failed, if it did."""
    try:
        importlib.import_module(package)
        if package == "triton":
            _give_triton_a_cache()
    except Exception as error:  # a mismatched build can raise anything
        return f"{package} cannot be imported ({describe(error)})"
    return None


@functools.cache
def interpreting() -> bool:
    """Whether Triton was imported as an interpreter, which runs kernels on the CPU, far too slowly to time."""
    return import_problem("triton") is None and not isinstance(
        importlib.import_module("triton.language.standard").cdiv, importlib.import_module("triton").JITFunction
    )


def why_not(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """Why `backend` cannot serve a tensor of this device and type, or None if it can."""
    if backend == "torch":
        return None
    if dtype not in KERNEL_TYPES:
        return f"it computes in float32, and x is {dtype}"
    if problem := import_problem(backend) or _failed.get((backend, device)):
        return problem
    if _FASTEST.get(device.type) == backend or (backend == "triton" and device.type == "cpu" and interpreting()):
        return None
    needs = "a GPU (or TRITON_INTERPRET=1, set before Triton is imported)" if backend == "triton" else "the CPU"
    return f"it needs {needs}, and x is on {device}"


def why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the fastest back end of this device cannot serve, or None if it can."""
    fastest = _FASTEST.get(device.type)
    if fastest is None:
        return f"there is no kernel for {device.type} tensors"
    if fastest == "triton" and interpreting():
        return "TRITON_INTERPRET is set, and the interpreter is slower"
    return why_not(fastest, device, dtype)


def choose(backend: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The back end to use: the one named, or else the fastest that works."""
    if backend is not None:
        if problem := why_not(backend, device, dtype):
            raise BackendError(f"backend={backend!r} cannot run: {problem}")
        return backend
    if (problem := why_no_kernel(device, dtype)) is None:
        return _FASTEST[device.type]
    if dtype in KERNEL_TYPES and device.type != "meta":  # float64 and meta tensors ask for the reference
        say_once(f"using plain PyTorch on {device}: {problem}")
    return "torch"


def on_backend(backend: str | None, device: torch.device, dtype: torch.dtype, run: Callable[[str], Result]) -> Result:
    """`run` on the back end that `choose` gives. One that cannot build or load its kernel is not chosen again."""
    chosen = choose(backend, device, dtype)
    try:
        return run(chosen)
    except BackendError as error:
        if backend is not None or chosen == "torch":
            raise
        _failed[chosen, device] = str(error)
    return run(choose(None, device, dtype))


@dataclass(frozen=True)
class Compilation:
    """One Triton compilation. A short one came from Triton's cache on disk."""

    kernel: str
    target: str
    settings: Mapping[str, object]
    seconds: float

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"compiled {self.kernel} for {self.target} in {self.seconds:.2f} s ({settings})"


compilations: deque[Compilation] = deque(maxlen=1000)


def log_compilation(entry: Compilation) -> None:
    compilations.append(entry)
    logging.getLogger("workbench.compile").info("%s", entry)
