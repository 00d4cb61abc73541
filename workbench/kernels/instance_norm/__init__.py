"""The statistics of an instance norm, on a channels-last signal. The convolution's epilogue applies them."""

import torch
from torch import Tensor

from .. import load_backend
from .._common import cdiv

BLOCK = 256  # time steps for each partial sum


def statistics(x: Tensor, epsilon: float, backend: str, **options: Tensor) -> tuple[Tensor, Tensor]:
    """−mean and 1 / √(variance + ε) over time, each float32 [B, C].

    The sums are float64, so the variance survives the subtraction even where the mean is large. Triton's kernel has
    the option `lengths`, as the convolution's epilogue does.
    """
    batch, channels, length = x.shape
    partial = x.new_empty((batch, cdiv(length, BLOCK), 2, channels), dtype=torch.float64)
    negated_mean, inverse_deviation = (x.new_empty((batch, channels), dtype=torch.float32) for _ in range(2))
    load_backend(__name__, backend).statistics(x, epsilon, partial, negated_mean, inverse_deviation, **options)
    return negated_mean, inverse_deviation
