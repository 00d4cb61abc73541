"""The TVM pass. TVM is an optional extra, so it is imported only when the pass is made."""

import importlib
import math
from typing import Any

from .. import runtime
from ..kernels.linear import is_gemv

_LIBRARIES = {"cuda": "cublas", "rocm": "hipblas"}


def _rows(left: Any, right: Any) -> int | None:
    """Return the number of rows that multiply each right-hand matrix, or None if it is symbolic."""
    sizes = list(left.ty.shape.values)[:-1]
    sizes = sizes if right.ty.ndim <= 2 else sizes[-1:]
    return math.prod(size.value for size in sizes) if all(hasattr(size, "value") for size in sizes) else None


def _excluding_gemv(pattern: Any) -> tuple[Any, ...]:
    """Restrict a BLAS pattern to matmuls with many rows. We go by shapes, not by names such as "decode"."""

    def check(match: Any) -> bool:
        left, right = match.annotated_expr["lhs"], match.annotated_expr["rhs"]
        known = left.ty.shape is not None and right.ty.shape is not None
        return known and not is_gemv(_rows(left, right)) and bool(pattern.check(match))

    return pattern.name, pattern.pattern, pattern.annotation_patterns, check, pattern.attrs_getter


def BLASDispatch(target: Any, *, codegen: str | None = None) -> Any:
    """Return a Relax module pass that offloads each matmul, with its bias and activation, to cuBLAS or hipBLAS.

    `target` is a TVM target of the kind "cuda" or "rocm", or that name. GEMVs (one or two rows) are left for TVM to
    generate. `codegen="torch"` partitions in the same way, but has PyTorch's BLAS compute each part.
    """
    try:
        tvm = importlib.import_module("tvm")
        relax = importlib.import_module("tvm.relax")
    except ImportError as error:
        raise ImportError(f'BLASDispatch needs TVM ({runtime.describe(error)}); pip install ".[tvm]"') from error
    kind = target.kind.name if isinstance(target, tvm.target.Target) else target
    if not isinstance(kind, str) or kind not in _LIBRARIES:
        raise ValueError(f"BLASDispatch serves the targets {list(_LIBRARIES)}, got {kind!r}")
    if codegen not in (None, "torch"):
        raise ValueError(f"codegen must be None, for the vendor's library, or 'torch', got {codegen!r}")
    library = _LIBRARIES[kind]
    if codegen is None and tvm.get_global_func(f"relax.ext.{library}", allow_missing=True) is None:
        remedy = f"build it with USE_{library.upper()}=ON, or pass codegen='torch'"
        raise RuntimeError(f"this TVM has no {library} code generator; {remedy}")
    importlib.import_module(f"tvm.relax.backend.{kind}.{library}")  # which registers its patterns
    patterns = importlib.import_module("tvm.relax.backend.pattern_registry").get_patterns_with_prefix(library)

    def transform(module: Any, context: object) -> Any:
        wanted = [_excluding_gemv(pattern) for pattern in patterns]
        module = relax.transform.FuseOpsByPattern(wanted, bind_constants=False, annotate_codegen=True)(module)
        if codegen:
            module = importlib.import_module(".relax_codegen", __package__).reassign_partitions(module, library)
        return relax.transform.RunCodegen()(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="BLASDispatch")
