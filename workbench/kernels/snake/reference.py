"""The Snake activations in plain PyTorch: the specification that the kernels are tested against."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.validation import dense_and_aligned
from .filters import design_filter

EPSILON = 1e-9
TAPS = 12
BIGVGAN_FILTER = tuple(design_filter(0.25, 0.3, TAPS))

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


def upsample(x: Tensor, taps: Tensor) -> Tensor:
    """Upsample [B, C, T] to [B, C, 2T]: insert zeros, low-pass filter, and scale by 2. Padding replicates the edges."""
    channels, pad = x.shape[1], taps.numel() // 2 - 1
    padded = F.pad(x, (pad, pad), mode="replicate")
    doubled = F.conv_transpose1d(padded, 2 * taps.reshape(1, 1, -1).expand(channels, 1, -1), stride=2, groups=channels)
    return doubled[..., 3 * pad : doubled.shape[-1] - 3 * pad]


def downsample(x: Tensor, taps: Tensor) -> Tensor:
    """Downsample [B, C, 2T] to [B, C, T]: low-pass filter, and keep every other sample.

    Padding replicates the edges.
    """
    channels, pad = x.shape[1], taps.numel() // 2 - 1
    padded = F.pad(x, (pad, pad + 1), mode="replicate")
    return F.conv1d(padded, taps.reshape(1, 1, -1).expand(channels, 1, -1), stride=2, groups=channels)


def alias_free_snake(
    x: Tensor, alpha: Tensor, beta: Tensor, log_scale: bool, up: Tensor | None = None, down: Tensor | None = None
) -> Tensor:
    """Apply `snake` to x [B, C, T] at twice the sample rate, between two filters of an even number of taps."""
    if x.numel() == 0:
        return snake(x, alpha, beta, log_scale)
    x = x.to(_compute_dtype(x)).resolve_neg()  # F.pad refuses a lazily negated view
    up = x.new_tensor(BIGVGAN_FILTER) if up is None else up.to(x.dtype)
    down = x.new_tensor(BIGVGAN_FILTER) if down is None else down.to(x.dtype)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        return downsample(snake(upsample(x, up), alpha, beta, log_scale), down)
