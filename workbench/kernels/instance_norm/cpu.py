"""Sums of a signal and of its square over blocks of time, in Numba."""

import numpy as np
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import flat_view, jit, load, parallel_for
from . import BLOCK


@jit
def _partial_sums(first: int, last: int, length: int, channels: int, x: np.ndarray, partial: np.ndarray) -> None:
    total, squares = np.empty(channels), np.empty(channels)
    for index in range(first, last):
        clip, block = divmod(index, cdiv(length, BLOCK))
        total[:] = squares[:] = 0
        for t in range(block * BLOCK, min((block + 1) * BLOCK, length)):
            start = (clip * length + t) * channels
            for c in range(channels):
                value = np.float64(load(x, np.uint64(start + c)))
                total[c] += value
                squares[c] += value * value
        for c in range(channels):
            partial[2 * index * channels + c], partial[(2 * index + 1) * channels + c] = total[c], squares[c]


def statistics(
    x: Tensor, epsilon: float, partial: Tensor, negated_mean: Tensor, inverse_deviation: Tensor, lengths: None
) -> None:
    assert lengths is None, "only the Triton kernel masks rows"
    batch, channels, length = x.shape
    arguments = length, channels, flat_view(x), flat_view(partial)
    parallel_for("instance_norm", _partial_sums, batch * partial.shape[1], x.numel(), *arguments, openmp=True)
    mean, mean_square = (partial.sum(1) / length).unbind(1)
    negated_mean.copy_(-mean)
    inverse_deviation.copy_(((mean_square - mean * mean).clamp_min(0) + epsilon).rsqrt())
