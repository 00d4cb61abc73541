"""The kernels, a folder each. `reference.py` is plain PyTorch, `gpu.py` is Triton, and `cpu.py` is Numba."""

import functools
import importlib
from typing import Any

from .. import runtime


@functools.cache
def load_backend(package: str, backend: str) -> Any:
    """Import an operation's `gpu` or `cpu` module on first use, because Triton or Numba may not be installed."""
    try:
        return importlib.import_module({"triton": ".gpu", "numba": ".cpu"}[backend], package)
    except (ImportError, AttributeError) as error:
        raise runtime.BackendError(f"this {backend} cannot load our kernels ({runtime.describe(error)})") from error
