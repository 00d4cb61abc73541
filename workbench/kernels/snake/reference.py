"""The Snake activations in plain PyTorch: the specification that the kernels are tested against."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.validation import dense_and_aligned
from .filters import design_filter

EPSILON = 1e-9
DEFAULT_FILTERS = {ratio: tuple(design_filter(0.5 / ratio, 0.6 / ratio, 6 * ratio)) for ratio in (2, 4)}  # BigVGAN's

# sin(πr) = r · Σ SINE[k] r²ᵏ for |r| ≤ ½, to a relative error of 6e-9: a minimax fit, for the kernels.
SINE = (3.141592637, -5.167709684, 2.550069718, -0.598242069, 0.07756025821)
COSINE = (0.9999999535, -4.934792859, 4.058411914, -1.331880162, 0.2196967995)  # cos(πr) likewise, to within 5e-8


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def snake(x: Tensor, alpha: Tensor, beta: Tensor, log_scale: bool) -> Tensor:
    """Return x + sin²(αx) / (β + ε) in float32 or wider, for x [B, C, T] and C values each of α and β."""
    x = x.to(_compute_dtype(x))
    alpha, beta = alpha.to(x.dtype).reshape(-1, 1), beta.to(x.dtype).reshape(-1, 1)
    if log_scale:
        alpha, beta = alpha.exp(), beta.exp()
    return x + torch.sin(alpha * x).square() / (beta + EPSILON)


def coefficients(alpha: Tensor, beta: Tensor, log_scale: bool) -> tuple[Tensor, Tensor]:
    """Return α and the gain 1 / (β + ε), each as float32 [1, C], as a convolution's epilogue takes them."""
    alpha, beta = (dense_and_aligned(each.float().reshape(1, -1)) for each in (alpha, beta))
    if log_scale:
        alpha, beta = alpha.exp(), beta.exp()
    return alpha, (beta + EPSILON).reciprocal()


def upsample_padding(taps: int, ratio: int, causal: bool | str) -> tuple[int, int, int]:
    """Return the padding before and after the input, and how many samples are cropped from the result's start."""
    if causal is True:
        left = (taps - 1) // ratio
        return left, 0, ratio * left
    each_side = taps // ratio - 1
    return each_side, each_side, ratio * each_side + (taps - ratio) // 2


def downsample_padding(taps: int, causal: bool | str) -> tuple[int, int]:
    """Return the padding before and after the input."""
    return (taps - 1, 0) if causal else (taps // 2 - 1, taps // 2)


def upsample(x: Tensor, taps: Tensor, ratio: int = 2, causal: bool | str = False) -> Tensor:
    """Upsample [B, C, T] to [B, C, ratio · T]: insert zeros, low-pass filter, and scale by `ratio`."""
    (_, channels, length), (left, right, cropped) = x.shape, upsample_padding(taps.numel(), ratio, causal)
    padded, weight = F.pad(x, (left, right), mode="replicate"), ratio * taps.reshape(1, 1, -1).expand(channels, 1, -1)
    return F.conv_transpose1d(padded, weight, stride=ratio, groups=channels)[..., cropped : cropped + ratio * length]


def downsample(x: Tensor, taps: Tensor, ratio: int = 2, causal: bool | str = False) -> Tensor:
    """Downsample [B, C, ratio · T] to [B, C, T]: low-pass filter, and keep one sample in `ratio`."""
    channels, padded = x.shape[1], F.pad(x, downsample_padding(taps.numel(), causal), mode="replicate")
    return F.conv1d(padded, taps.reshape(1, 1, -1).expand(channels, 1, -1), stride=ratio, groups=channels)


def alias_free_snake(
    x: Tensor, alpha: Tensor, beta: Tensor, log_scale: bool, up: Tensor | None = None, down: Tensor | None = None,
    ratio: int = 2, causal: bool | str = False,
) -> Tensor:  # fmt: skip
    """Apply `snake` to x [B, C, T] at `ratio` times the sample rate, between two filters of an even number of taps."""
    if x.numel() == 0:
        return snake(x, alpha, beta, log_scale)
    x = x.to(_compute_dtype(x)).resolve_neg()  # F.pad refuses a lazily negated view
    up = x.new_tensor(DEFAULT_FILTERS[ratio]) if up is None else up.to(x.dtype)
    down = x.new_tensor(DEFAULT_FILTERS[ratio]) if down is None else down.to(x.dtype)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        return downsample(snake(upsample(x, up, ratio, causal), alpha, beta, log_scale), down, ratio, causal)
