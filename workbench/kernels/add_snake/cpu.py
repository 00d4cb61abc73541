"""Fused add and Snake in Numba.

A tile is a range of time steps with all their channels, treated as one flat array so that the loops vectorise even with
few channels. Consecutive samples of one channel are `channels` items apart.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import flat_view, jit, load, parallel_for, store
from ..snake.cpu import activate, channel_parameters, polyphase_taps
from . import MAX_TERMS, AddSnakeArgs

Arrays = tuple[np.ndarray, ...]


@jit
def _dot(signal: np.ndarray, i: int, channels: int, taps: tuple[Any, ...]) -> Any:
    """Unsigned indices skip Numba's negative-index check, which would prevent vectorisation."""
    total = signal[i] * taps[0]
    for j in range(1, 6):
        total += signal[np.uint64(i + j * channels)] * taps[j]
    return total


@jit
def _add(source: np.ndarray, start: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(source)):
        total[i] = load(source, i) + start[i]


@jit
def _accumulate(source: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(source)):
        total[i] += load(source, i)


@jit
def _store_scaled(values: np.ndarray, factor: Any, out: np.ndarray) -> None:
    for i in range(len(out)):
        store(out, i, values[i] * factor)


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
def _add_snake(
    first: int, last: int, sizes: tuple[int, ...], log: bool, keep_sum: bool, terms: Arrays, y: np.ndarray,
    total: np.ndarray, bias: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    tile, channels, padded_len, length, num_terms, num_parameters, divisor = sizes
    size = (tile + 10) * channels  # separate buffers: rows of one 2-D array might alias, which prevents vectorisation
    biases, alpha_over_pi, gain = np.empty(size, f32), np.empty(size, f32), np.empty(size, f32)
    x, odd, even = np.empty(size, f32), np.empty(size, f32), np.empty(size, f32)
    for channel in range(channels):
        biases[channel] = bias[channel]
        alpha_over_pi[channel], gain[channel] = channel_parameters(alpha, beta, channel, log)
    for each in (biases, alpha_over_pi, gain):
        _replicate_row(each, 0, each, 1, tile + 10, channels)

    for index in range(first, last):
        batch, part = divmod(index, cdiv(padded_len, tile))
        start, offset = part * tile, (batch * padded_len + part * tile) * channels
        remaining = length - start
        count = max(min(tile, remaining), 0)
        end = offset + count * channels
        y[end : offset + min(tile, padded_len - start) * channels] = 0
        total[end : offset + min(tile, padded_len - start) * channels] = 0
        if count == 0:
            continue

        # Row i of x is sample start + i − 5, with the edge samples repeated.
        low, high = (max(5 - start, 0), min(count + 10, remaining + 5)) if num_parameters == 4 else (5, count + 5)
        span = slice(offset + (low - 5) * channels, offset + (high - 5) * channels)
        _add(terms[0][span], biases, x[low * channels :])
        for term in range(1, num_terms):
            _accumulate(terms[term][span], x[low * channels :])
        own, out = x[5 * channels :], y[offset:end]
        if keep_sum or num_parameters == 0:
            _store_scaled(own, f32(1 / divisor), total[offset:end])
        if num_parameters == 2:
            for i in range(len(out)):
                store(out, i, activate(own[i], alpha_over_pi[i], gain[i]))
        elif num_parameters == 4:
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
            _decimate(odd, even, channels, down, out)


def run(args: AddSnakeArgs, y: Tensor, total: Tensor) -> None:
    batch, channels, _, padded_len = y.shape
    tile, length = max(4096 // channels, 32), args.rate * int(args.frames) + args.offset
    terms = [flat_view(term) for term in args.terms]
    bias = sum((flat_view(bias.float()) for bias in args.biases), np.zeros(channels, f32))
    alpha, beta, up, down = [*(flat_view(parameter.float()) for parameter in args.parameters), *[bias] * 4][:4]
    sizes = (tile, channels, padded_len, length, len(terms), len(args.parameters), args.divisor)
    tiles, all_terms = batch * cdiv(padded_len, tile), tuple((terms * MAX_TERMS)[:MAX_TERMS])
    arrays = (all_terms, flat_view(y), flat_view(total), bias, alpha, beta, 2 * up, down)
    parallel_for("fused_add_snake", _add_snake, tiles, y.numel(), sizes, args.log_scale, total is not y, *arrays)
