"""The channels-last alias-free Snake in Numba.

A tile is a range of time steps with all their channels, treated as one flat array so that the loops vectorise even with
few channels. Consecutive samples of one channel are `channels` items apart.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.layout import empty_channels_last
from ..._common.numba_utils import flat_view, jit, parallel_for, store
from ..cpu import activate, channel_parameters, load_as_float32, polyphase_taps


@jit
def _dot(signal: np.ndarray, i: int, channels: int, taps: tuple[Any, ...]) -> Any:
    """Return the dot product of six taps with consecutive samples of one channel, from item i on.

    Unsigned indices skip Numba's negative-index check, which would prevent vectorisation.
    """
    total = signal[i] * taps[0]
    for j in range(1, 6):
        total += signal[np.uint64(i + j * channels)] * taps[j]
    return total


@jit
def _replicate_row(source: np.ndarray, row: int, target: np.ndarray, first: int, last: int, channels: int) -> None:
    for each in range(first, last):
        old, new = source[row * channels :], target[each * channels :]
        for channel in range(channels):
            new[channel] = old[channel]


@jit
def _upsample_and_activate(
    x: np.ndarray, channels: int, taps: Any, alpha_over_pi: np.ndarray, gain: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        out[i] = activate(_dot(x, i, channels, taps), alpha_over_pi[i], gain[i])


@jit
def _decimate(odd: np.ndarray, even: np.ndarray, channels: int, down: np.ndarray, out: np.ndarray) -> None:
    down_odd, down_even = polyphase_taps(down, 0, 2), polyphase_taps(down, 1, 2)
    for i in range(len(out)):
        store(out, i, _dot(odd, i, channels, down_odd) + _dot(even, i, channels, down_even))


@jit
def _alias_free(
    first: int, last: int, tile: int, channels: int, length: int, log: bool,
    source: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    size = (tile + 10) * channels  # separate buffers: rows of one 2-D array might alias, which prevents vectorisation
    alpha_over_pi, gain = np.empty(size, f32), np.empty(size, f32)
    x, odd, even = np.empty(size, f32), np.empty(size, f32), np.empty(size, f32)
    for channel in range(channels):
        alpha_over_pi[channel], gain[channel] = channel_parameters(alpha, beta, channel, log)
    for each in (alpha_over_pi, gain):
        _replicate_row(each, 0, each, 1, tile + 10, channels)

    for index in range(first, last):
        batch, part = divmod(index, cdiv(length, tile))
        start, offset = part * tile, (batch * length + part * tile) * channels
        remaining = length - start
        count = min(tile, remaining)

        # Row i of x is sample start + i − 5, with the edge samples repeated.
        low, high = max(5 - start, 0), min(count + 10, remaining + 5)
        load_as_float32(source[offset + (low - 5) * channels : offset + (high - 5) * channels], x[low * channels :])
        _replicate_row(x, low, x, 0, low, channels)
        _replicate_row(x, high - 1, x, high, count + 10, channels)
        needed = (count + 5) * channels
        _upsample_and_activate(x, channels, polyphase_taps(up, 10, -2), alpha_over_pi, gain, odd[:needed])
        _upsample_and_activate(x, channels, polyphase_taps(up, 11, -2), alpha_over_pi, gain, even[:needed])
        if start == 0:
            _replicate_row(even, 2, odd, 0, 3, channels)
            _replicate_row(even, 2, even, 0, 2, channels)
        _replicate_row(odd, remaining + 2, odd, remaining + 3, count + 5, channels)
        _replicate_row(odd, remaining + 2, even, remaining + 2, count + 5, channels)
        _decimate(odd, even, channels, down, y[offset : offset + count * channels])


def run(x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, lengths: None, to_tf32: bool) -> Tensor:
    assert (lengths, to_tf32) == (None, False), "only the Triton kernel masks rows and rounds to TF32"
    y = empty_channels_last(x.shape, x)
    batch, channels, length = x.shape
    tile, (alpha, beta, up, down) = max(4096 // channels, 32), (flat_view(each.float()) for each in parameters)
    arguments = (tile, channels, length, log_scale, flat_view(x), flat_view(y), alpha, beta, 2 * up, down)
    parallel_for("alias_free_snake", _alias_free, batch * cdiv(length, tile), x.numel(), *arguments, openmp=True)
    return y
