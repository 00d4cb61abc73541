"""What a kernel must return: the reference's result in float64, and the error that is allowed around it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels._common.torch_internals import map_tensors

Tolerance = float | Callable[[Tensor], float] | None
MARGIN = 3  # times eager's own error
# Of the output's peak. Eager's error can be nothing, and another order of summation or a hardware sine is not wrong.
_LEAST_ERROR, _LEAST_ERROR_FLOAT64 = 4e-6, 1e-12
_MOST_RMS = 0.25  # of the output's. However large eager's error is, silence must not pass
_NARROWING = {Tensor.float, Tensor.half, Tensor.bfloat16}


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _wide_type(value: Any) -> Any:
    if not isinstance(value, torch.dtype):
        return value
    return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value


def widen(tensor: Tensor) -> Tensor:
    """An Apple GPU has no float64, so its tensors move to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).to(_wide_type(tensor.dtype))


class InFloat64(TorchFunctionMode):
    """Wide arguments are not enough: a reference may use a module's weights, make tensors, or call `.float()`."""

    def __enter__(self) -> Any:
        self._default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)  # for `0.1 * torch.arange(n)`, which has no float to widen
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        torch.set_default_dtype(self._default)
        super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: _wide_type(value) for key, value in (kwargs or {}).items()}
        args, kwargs = map_tensors(widen, (tuple(map(_wide_type, args)), kwargs))
        if func in _NARROWING:
            return args[0].double()
        result = func(*args, **kwargs)
        return widen(result) if isinstance(result, Tensor) else result


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor)) / max(tensor.numel(), 1) ** 0.5


class Expected:
    """One output. An element passes if it is within `allowed` of `exact`, and all together must be within `rms`."""

    def __init__(self, name: str, eager: Tensor, exact: Tensor, tolerance: Tolerance) -> None:
        self.name, self.dtype, self.shape, self.device = name, eager.dtype, eager.shape, eager.device
        self.rms, self.eager_error, self.scale = float("inf"), 0.0, 0.0
        self.eager_is_lost = False
        self.allowed: Tensor | None = None  # None for integers, which are compared with eager's
        if not is_inexact(eager) or not eager.numel():
            self.exact, self._steps = eager, 0 if callable(tolerance) else int(tolerance or 0)
            return
        # Where the shape depends on the values, as after a threshold, float64 may give another.
        self.exact = exact = widen(exact if exact.shape == eager.shape else eager)
        if exact.isnan().all():
            raise ValueError(f"the reference gives NaN throughout {name}, so there is nothing to check against")
        size, error = (each.abs().nan_to_num_(0, 0, 0) for each in (exact, widen(eager) - exact))
        self.eager_error, self.scale, info = float(error.max()), _rms(size), torch.finfo(eager.dtype)
        if tolerance is None:
            least = _LEAST_ERROR_FLOAT64 if info.bits == 64 else _LEAST_ERROR
            absolute: Any = max(MARGIN * self.eager_error, least * float(size.max()))
            self.rms = max(MARGIN * _rms(error), least * float(size.max())) + info.eps / 2 * self.scale
            # Unless the output is short, or is zero but for rounding, as terms that cancel are.
            most = _MOST_RMS * self.scale + info.smallest_normal * info.eps
            if exact.numel() >= 32 and most < self.rms < 100 * self.scale:
                self.rms, self.eager_is_lost = most, True
            if exact.ndim > 1 and exact.shape[-1] >= 32 and size.any():  # a loud row must not excuse a quiet one
                peaks = size.amax(-1, keepdim=True).clamp_(min=1e-3 * float(size.max()))
                share = max(MARGIN * float((error.amax(-1, keepdim=True) / peaks).max()), least)
                absolute = (share * peaks).clamp_(max=absolute)
        else:
            absolute = tolerance(exact) if callable(tolerance) else tolerance
        # The rounding to the output's type is always allowed.
        self.allowed = size.clamp_(min=info.smallest_normal).mul_(info.eps / 2).add_(absolute)

    def compare(self, found: Tensor) -> tuple[Tensor, Tensor | None]:
        """The absolute error, and which elements are wrong, if any are."""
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
