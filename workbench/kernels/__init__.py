"""The kernels: one folder an operation, with what they share beside them."""

import functools
import importlib
from typing import Any

from .. import runtime


@functools.cache
def kernels(package: str, backend: str) -> Any:
    """An operation's module for "triton" or "numba". Neither is imported before it is chosen."""
    try:
        return importlib.import_module(".gpu" if backend == "triton" else ".cpu", package)
    except (ImportError, AttributeError) as error:
        raise runtime.BackendError(f"this {backend} cannot load our kernels ({runtime.describe(error)})") from error
