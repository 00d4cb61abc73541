"""The statistics of an instance norm, on a channels-last signal. The convolution's epilogue applies them."""

import torch
from torch import Tensor

from .. import Kernel
from .._common import cdiv
from .._common.layout import zero_past_end

BLOCK = 256  # time steps for each partial sum


def _reference(x: Tensor, epsilon: float, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    count = x.shape[2] if lengths is None else lengths[:, :1]
    mean = zero_past_end(x, lengths).sum(2, dtype=torch.float32) / count
    variance = zero_past_end(x - mean[..., None], lengths).square().sum(2) / count
    return -mean.contiguous(), (variance.contiguous() + epsilon).rsqrt()


def _launch(backend: str, x: Tensor, epsilon: float, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, channels, length = x.shape
    partial = x.new_empty((batch, cdiv(length, BLOCK), 2, channels), dtype=torch.float64)
    negated_mean, inverse_deviation = (x.new_empty((batch, channels), dtype=torch.float32) for _ in range(2))
    KERNEL.module(backend).statistics(x, epsilon, partial, negated_mean, inverse_deviation, lengths=lengths)
    return negated_mean, inverse_deviation


KERNEL = Kernel(__name__, _reference, _launch)


def statistics(x: Tensor, epsilon: float, backend: str, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return −mean and 1 / √(variance + ε) of x [B, C, T] over time, each as float32 [B, C].

    The sums are float64, so E[x²] − mean² stays accurate even where the mean is large. Only the Triton kernel supports
    `lengths`, which has the same meaning as in the convolution's `Epilogue`.
    """
    return KERNEL.run_in_graph(backend, x, epsilon, lengths)
