"""The kernels: one folder an operation, with what they share beside them."""

import functools
import importlib
from typing import Any


@functools.cache
def kernels(package: str, backend: str) -> Any:
    """An operation's module for "triton" or "numba". Neither is imported before it is chosen."""
    return importlib.import_module(".gpu" if backend == "triton" else ".cpu", package)
