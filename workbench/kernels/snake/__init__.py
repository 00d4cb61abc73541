"""The Snake activations of vocoders and codecs: the public functions, and their checks."""

import torch
from torch import Tensor

from .._common.validation import Config, check_backend, check_config, check_tensor
from . import op
from .reference import TAPS


def _check_parameter(x: Tensor, name: str, value: Tensor, shapes: tuple[tuple[int, ...], ...], why: str) -> None:
    """`shapes` are those of a vector, and of the three-dimensional form that models store."""
    check_tensor(name, value)
    if value.shape != shapes[0 if value.ndim == 1 else 1]:
        raise ValueError(f"{name} must have shape {[*shapes[0]]} or {[*shapes[1]]} ({why}), got {list(value.shape)}")
    if value.device != x.device:
        raise ValueError(f"{name} must be on x's device, {x.device}, got {value.device}")


def _check(x: Tensor, alpha: Tensor, beta: Tensor, log_scale: bool, backend: str | None) -> None:
    check_tensor("x", x)
    if x.ndim != 3:
        raise ValueError(f"x must have shape [batch, channels, time], got {list(x.shape)}")
    for name, value in (("alpha", alpha), ("beta", beta)):
        _check_parameter(x, name, value, ((x.shape[1],), (1, x.shape[1], 1)), "one value for each channel of x")
    if not isinstance(log_scale, bool):
        raise TypeError(f"log_scale must be True or False, got {log_scale!r}")
    check_backend(backend)


def _overlaps_itself(x: Tensor) -> bool:
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return x.numel() > 0
        span += (size - 1) * stride
    return False


def snake(
    x: Tensor,
    alpha: Tensor,
    beta: Tensor | None = None,
    *,
    log_scale: bool,
    inplace: bool = False,
    backend: str | None = None,
    config: Config | None = None,
) -> Tensor:
    """x + sin²(αx) / (β + 1e-9), for x [B, C, T] and α, β [C] or [1, C, 1]. The result has x's type.

    `beta=None` means that β is α. With `log_scale`, the tensors hold the logarithms of α and β.
    `backend` is "triton", "numba", "torch", or None for the fastest that works. `config` holds block sizes.

    >>> snake(torch.tensor([[[0.0, 1.0, 2.0]]]), torch.ones(1), log_scale=False)
    tensor([[[0.0000, 1.7081, 2.8268]]])
    """
    beta = alpha if beta is None else beta
    _check(x, alpha, beta, log_scale, backend)
    config = check_config(config, op.CONFIG_SPACE)
    if not inplace:
        return op.call(x, (alpha, beta), log_scale, x.dtype, backend, config)
    if not torch.compiler.is_compiling() and _overlaps_itself(x):
        raise ValueError("x must not overlap itself when inplace=True, as an expanded or unfolded view does")
    return op.call_in_place(x, (alpha, beta), log_scale, backend, config)


def alias_free_snake(
    x: Tensor,
    alpha: Tensor,
    beta: Tensor | None = None,
    *,
    log_scale: bool,
    up: Tensor | None = None,
    down: Tensor | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> Tensor:
    """`snake` at twice the sample rate, as in BigVGAN's Activation1d: upsample, Snake, downsample.

    `up` and `down` are filters of shape [12] or [1, 1, 12], and default to `kaiser_sinc(0.25, 0.3, 12)`.
    They pass a constant unchanged:

    >>> alias_free_snake(torch.ones(1, 1, 3), torch.zeros(1), log_scale=True)
    tensor([[[1.7081, 1.7081, 1.7081]]])
    """
    beta = alpha if beta is None else beta
    _check(x, alpha, beta, log_scale, backend)
    for name, taps in (("up", up), ("down", down)):
        if taps is not None:
            _check_parameter(x, name, taps, ((TAPS,), (1, 1, TAPS)), "the filter's taps")
    return op.call(x, (alpha, beta, up, down), log_scale, x.dtype, backend, check_config(config, op.CONFIG_SPACE))
