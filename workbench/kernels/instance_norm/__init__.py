"""The statistics of an instance norm, on a channels-last signal. The convolution's epilogue applies them."""

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend
from .._common import cdiv
from .._common.torch_utils import zero_past_end

BLOCK = 256  # time steps for each partial sum


def _in_pytorch(x: Tensor, epsilon: float, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = x.shape[2] if lengths is None else lengths[:, :1]
    mean = zero_past_end(x, lengths).sum(2, dtype=torch.float32) / count
    variance = zero_past_end(x - mean[..., None], lengths).square().sum(2) / count
    return -mean.contiguous(), (variance.contiguous() + epsilon).rsqrt()


def statistics(x: Tensor, epsilon: float, backend: str, **options: Tensor) -> tuple[Tensor, Tensor]:
    """−mean and 1 / √(variance + ε) over time, each float32 [B, C].

    The sums are float64, so the variance survives the subtraction even where the mean is large. Triton's kernel has
    the option `lengths`, as the convolution's epilogue does.
    """
    batch, channels, length = x.shape
    partial = x.new_empty((batch, cdiv(length, BLOCK), 2, channels), dtype=torch.float64)
    negated_mean, inverse_deviation = (x.new_empty((batch, channels), dtype=torch.float32) for _ in range(2))
    try:
        load_backend(__name__, backend).statistics(x, epsilon, partial, negated_mean, inverse_deviation, **options)
    except runtime.KernelError as error:
        runtime.warn_kernel_fallback(error)
        return _in_pytorch(x, epsilon, **options)
    return negated_mean, inverse_deviation
