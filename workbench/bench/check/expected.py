"""What a kernel must return: the reference's result in float64, and the error that is allowed around it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels._common.torch_internals import map_tensors

Tolerance = float | Callable[[Tensor], float] | None
MARGIN = 3  # a kernel's error may be this many times eager's
# This share of the output's peak is always allowed. Eager's error can be zero, and a kernel that sums in another order
# or uses a hardware sine is not wrong.
_MIN_TOLERANCE, _MIN_TOLERANCE_FLOAT64 = 4e-6, 1e-12
_MAX_RMS_ERROR = 0.25  # the cap on the allowed error, as a share of the output's RMS, so that silence never passes
_NARROWING = {Tensor.float, Tensor.half, Tensor.bfloat16}


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide_type(value: Any) -> Any:
    if not isinstance(value, torch.dtype):
        return value
    return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value


def widen(tensor: Tensor) -> Tensor:
    """Return the tensor in float64 or complex128, or unchanged if it holds integers. MPS tensors move to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).to(_wide_type(tensor.dtype))


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype != _wide_type(value.dtype)


def _promoted(value: Any) -> Any:
    """Return an integer or Boolean tensor as float64, and any other value unchanged."""
    return value.double() if isinstance(value, Tensor) and not is_inexact(value) else value


def _as_tensor(value: Any) -> Any:
    """Return a Python float or complex number as a wide tensor, and any other value unchanged."""
    if not isinstance(value, float | complex):
        return value
    return torch.tensor(value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64, device="cpu")


def _recompute_wide(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], narrow: Tensor) -> Tensor:
    """Repeat a call whose result, `narrow`, took PyTorch's default dtype, as if that default were float64."""
    attempts = [(args, kwargs | {"dtype": _wide_type(narrow.dtype)})]  # a factory, such as torch.linspace(0, 1, n)
    # _as_tensor serves `0.1 * index` and `torch.where(mask, 0.1, 0.2)`; _promoted serves `index / 3` and `index.sin()`.
    for convert in (_as_tensor, _promoted):
        attempts.append((tuple(map(convert, args)), {key: convert(value) for key, value in kwargs.items()}))
    for wide_args, wide_kwargs in attempts:
        with contextlib.suppress(TypeError, RuntimeError, IndexError):  # the function refuses these arguments
            result = func(*wide_args, **wide_kwargs)
            if isinstance(result, Tensor) and not _is_narrow(result):  # an operator may also return NotImplemented
                return result
    return narrow


class InFloat64(TorchFunctionMode):
    """Makes every PyTorch function that this thread calls compute in float64.

    Float64 arguments are not enough: a reference may use a module's weights, make tensors, or call `.float()`. The
    default dtype is left alone, as all threads share it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: _wide_type(value) for key, value in (kwargs or {}).items()}
        args, kwargs = map_tensors(widen, (tuple(map(_wide_type, args)), kwargs))
        if func in _NARROWING:
            return args[0].double()
        result = func(*args, **kwargs)
        if _is_narrow(result):
            result = _recompute_wide(func, args, kwargs, result)
        return widen(result) if isinstance(result, Tensor) else result


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / max(tensor.numel(), 1) ** 0.5


class Expected:
    """Holds one expected output. Each element must be within `allowed` of `exact`, and the RMS error within `rms`."""

    def __init__(self, name: str, eager: Tensor, exact: Tensor, tolerance: Tolerance) -> None:
        self.name, self.dtype, self.shape, self.device = name, eager.dtype, eager.shape, eager.device
        self.rms, self.eager_error, self.scale = float("inf"), 0.0, 0.0
        self.eager_is_inaccurate = False
        self.allowed: Tensor | None = None  # None for integers, which are compared with the eager result
        if not is_inexact(eager) or not eager.numel():
            self.exact, self._steps = eager, 0 if callable(tolerance) else int(tolerance or 0)
            return
        # If the shape depends on the values, as after a threshold, float64 may give a different shape. Then use eager.
        self.exact = exact = widen(exact if exact.shape == eager.shape else eager)
        if exact.isnan().all():
            raise ValueError(f"the reference gives NaN throughout {name}, so there is nothing to check against")
        size, error = (each.abs().nan_to_num_(0, 0, 0) for each in (exact, widen(eager) - exact))
        self.eager_error, self.scale, info = float(error.max()), _rms(size), torch.finfo(eager.dtype)
        if tolerance is None:
            min_tolerance = _MIN_TOLERANCE_FLOAT64 if info.bits == 64 else _MIN_TOLERANCE
            absolute: Any = max(MARGIN * self.eager_error, min_tolerance * float(size.max()))
            self.rms = max(MARGIN * _rms(error), min_tolerance * float(size.max())) + info.eps / 2 * self.scale
            # The cap does not apply to a short output, or to one that is only the rounding error of terms that cancel.
            cap = _MAX_RMS_ERROR * self.scale + info.smallest_normal * info.eps
            if exact.numel() >= 32 and cap < self.rms < 100 * self.scale:
                self.rms, self.eager_is_inaccurate = cap, True
            if exact.ndim > 1 and exact.shape[-1] >= 32 and size.any():  # a loud row must not excuse a quiet one
                peaks = size.amax(-1, keepdim=True).clamp_(min=1e-3 * float(size.max()))
                share = max(MARGIN * float((error.amax(-1, keepdim=True) / peaks).max()), min_tolerance)
                absolute = (share * peaks).clamp_(max=absolute)
        else:
            absolute = tolerance(exact) if callable(tolerance) else tolerance
        # The rounding to the output's type is always allowed.
        self.allowed = size.clamp_(min=info.smallest_normal).mul_(info.eps / 2).add_(absolute)

    def compare(self, found: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the absolute error, and a mask of the wrong elements, or None if there are none."""
        if self.allowed is None:
            error = (widen(found * 1.0) - widen(self.exact * 1.0)).abs()
            wrong = (found.long() - self.exact.long()).abs() > self._steps if self._steps else found != self.exact
            return error, wrong if wrong.any() else None
        found = found.to(self.exact.device)
        error = torch.sub(self.exact, found)
        error = error.abs() if error.is_complex() else error.abs_()
        if (error <= self.allowed).all():
            return error, None
        # Infinities and NaNs are right where the reference has them, or where the output's type overflows.
        same = (found == self.exact.to(self.dtype)) | (found.isnan() & self.exact.isnan())
        error = error.masked_fill_(same & ~error.isfinite(), 0)
        wrong = ~(error <= self.allowed)
        return error, wrong if wrong.any() else None
