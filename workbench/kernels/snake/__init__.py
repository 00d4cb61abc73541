"""The Snake activations of vocoders and codecs: the public functions, and their checks."""

import torch
from torch import Tensor

from .._common.validation import Config, check_choice, check_operand, check_tensor
from . import op
from .variant import CAUSAL, RATIOS, TAPS, Variant


def _check(x: Tensor, alpha: Tensor, beta: Tensor, log_scale: bool) -> None:
    check_tensor("x", x)
    if x.ndim != 3:
        raise ValueError(f"x must have shape [batch, channels, time], got {list(x.shape)}")
    channels = x.shape[1]
    note = " (one value for each channel of x)"
    check_operand("alpha", alpha, x, (channels,), (1, channels, 1), note=note)
    check_operand("beta", beta, x, (channels,), (1, channels, 1), note=note)
    if not isinstance(log_scale, bool):
        raise TypeError(f"log_scale must be True or False, got {log_scale!r}")


def _check_filter(name: str, taps: Tensor, x: Tensor) -> None:
    check_tensor(name, taps)
    if (count := taps.numel()) % 2 or not TAPS[0] <= count <= TAPS[-1]:
        raise ValueError(f"{name} must have an even number of taps from {TAPS[0]} to {TAPS[-1]}, got {count}")
    check_operand(name, taps, x, (count,), (1, 1, count), note=" (one filter, for all channels)")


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
    """Return x + sin²(αx) / (β + 1e-9), for x [B, C, T] and α, β [C] or [1, C, 1]. The result has x's type.

    `beta=None` means that β is α. With `log_scale`, the tensors hold the logarithms of α and β.
    `backend` is "triton", "numba", "torch", or None for the fastest that works. `config` holds block sizes.

    >>> snake(torch.tensor([[[0.0, 1.0, 2.0]]]), torch.ones(1), log_scale=False)
    tensor([[[0.0000, 1.7081, 2.8268]]])
    """
    beta = alpha if beta is None else beta
    _check(x, alpha, beta, log_scale)
    config = op.KERNEL.check(backend, config)
    if not inplace:
        return op.call(x, (alpha, beta), Variant(log_scale), x.dtype, backend, config)
    if not torch.compiler.is_compiling() and _overlaps_itself(x):
        raise ValueError("x must not overlap itself when inplace=True, as an expanded or unfolded view does")
    return op.call_in_place(x, (alpha, beta), Variant(log_scale), backend, config)


def alias_free_snake(
    x: Tensor,
    alpha: Tensor,
    beta: Tensor | None = None,
    *,
    log_scale: bool,
    up: Tensor | None = None,
    down: Tensor | None = None,
    ratio: int = 2,
    causal: bool | str = False,
    backend: str | None = None,
    config: Config | None = None,
) -> Tensor:
    """Return `snake` applied at `ratio` times the sample rate, as in BigVGAN: upsample, Snake, downsample.

    `ratio` is 2 or 4. `up` and `down` are filters of shape [taps] or [1, 1, taps], each with an even number of taps
    from 4 to 32. They default to `kaiser_sinc(0.5 / ratio, 0.6 / ratio, 6 * ratio)`, and are centred. With
    `causal=True` no output depends on a later input. With `causal="down"`, only the second filter is causal.

    The default filters pass a constant signal unchanged:

    >>> alias_free_snake(torch.ones(1, 1, 3), torch.zeros(1), log_scale=True)
    tensor([[[1.7081, 1.7081, 1.7081]]])
    """
    beta = alpha if beta is None else beta
    _check(x, alpha, beta, log_scale)
    for name, taps in (("up", up), ("down", down)):
        if taps is not None:
            _check_filter(name, taps, x)
    check_choice("ratio", ratio, RATIOS)
    check_choice("causal", causal, CAUSAL)
    variant = Variant(log_scale, int(ratio), causal if isinstance(causal, str) else bool(causal))
    return op.call(x, (alpha, beta, up, down), variant, x.dtype, backend, op.KERNEL.check(backend, config))
