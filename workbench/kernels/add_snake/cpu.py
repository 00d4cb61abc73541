"""The join in Numba. A tile is a stretch of time with all its channels, taken as one flat array, so that every loop is
long however few the channels are. The next sample of a channel is then `channels` items on.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common.numba_utils import flat, in_parallel, jit, load, store
from ..snake.cpu import activate, every_other, parameters_of
from . import TERMS, Join

Arrays = tuple[np.ndarray, ...]


@jit
def _dot(signal: np.ndarray, i: int, channels: int, taps: tuple[Any, ...]) -> Any:
    """Unsigned indices spare Numba's test for a negative one, which would keep the loop from being vectorised."""
    total = signal[i] * taps[0]
    for j in range(1, 6):
        total += signal[np.uint64(i + j * channels)] * taps[j]
    return total


@jit
def _add(source: np.ndarray, start: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(source)):
        total[i] = load(source, i) + start[i]


@jit
def _add_more(source: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(source)):
        total[i] += load(source, i)


@jit
def _narrow(values: np.ndarray, factor: Any, out: np.ndarray) -> None:
    for i in range(len(out)):
        store(out, i, values[i] * factor)


@jit
def _repeat(source: np.ndarray, row: int, target: np.ndarray, first: int, last: int, channels: int) -> None:
    for each in range(first, last):
        old, new = source[row * channels :], target[each * channels :]
        for channel in range(channels):
            new[channel] = old[channel]


@jit
def _phase(x: np.ndarray, channels: int, taps: Any, half_turns: np.ndarray, gain: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = activate(_dot(x, i, channels, taps), half_turns[i], gain[i])


@jit
def _decimate(odd: np.ndarray, even: np.ndarray, channels: int, down: np.ndarray, out: np.ndarray) -> None:
    down_odd, down_even = every_other(down, 0, 2), every_other(down, 1, 2)
    for i in range(len(out)):
        store(out, i, _dot(odd, i, channels, down_odd) + _dot(even, i, channels, down_even))


@jit
def _join(
    first: int, last: int, sizes: tuple[int, ...], log: bool, keep_sum: bool, terms: Arrays, y: np.ndarray,
    total: np.ndarray, bias: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    tile, channels, room, length, count_of_terms, parameters, divisor = sizes
    size = (tile + 10) * channels  # the rows of one array would not be vectorised, as they might overlap
    biases, half_turns, gain = np.empty(size, f32), np.empty(size, f32), np.empty(size, f32)
    x, odd, even = np.empty(size, f32), np.empty(size, f32), np.empty(size, f32)
    for channel in range(channels):
        biases[channel] = bias[channel]
        half_turns[channel], gain[channel] = parameters_of(alpha, beta, channel, log)
    for each in (biases, half_turns, gain):
        _repeat(each, 0, each, 1, tile + 10, channels)

    for index in range(first, last):
        batch, part = divmod(index, -(-room // tile))
        start, origin = part * tile, (batch * room + part * tile) * channels
        left = length - start
        count = max(min(tile, left), 0)
        end = origin + count * channels
        y[end : origin + min(tile, room - start) * channels] = 0
        total[end : origin + min(tile, room - start) * channels] = 0
        if count == 0:
            continue

        # Row i of x is sample start + i − 5, with the edge samples repeated.
        low, high = (max(5 - start, 0), min(count + 10, left + 5)) if parameters == 4 else (5, count + 5)
        span = slice(origin + (low - 5) * channels, origin + (high - 5) * channels)
        _add(terms[0][span], biases, x[low * channels :])
        for term in range(1, count_of_terms):
            _add_more(terms[term][span], x[low * channels :])
        own, out = x[5 * channels :], y[origin:end]
        if keep_sum or parameters == 0:
            _narrow(own, f32(1 / divisor), total[origin:end])
        if parameters == 2:
            for i in range(len(out)):
                store(out, i, activate(own[i], half_turns[i], gain[i]))
        elif parameters == 4:
            _repeat(x, low, x, 0, low, channels)
            _repeat(x, high - 1, x, high, count + 10, channels)
            _phase(x, channels, every_other(up, 10, -2), half_turns, gain, odd[: (count + 5) * channels])
            _phase(x, channels, every_other(up, 11, -2), half_turns, gain, even[: (count + 5) * channels])
            if start == 0:
                _repeat(even, 2, odd, 0, 3, channels)
                _repeat(even, 2, even, 0, 2, channels)
            _repeat(odd, left + 2, odd, left + 3, count + 5, channels)
            _repeat(odd, left + 2, even, left + 2, count + 5, channels)
            _decimate(odd, even, channels, down, out)


def fill(work: Join, y: Tensor, total: Tensor) -> None:
    batch, channels, _, room = y.shape
    tile, length = max(4096 // channels, 32), work.rate * int(work.frames) + work.offset
    terms = [flat(term) for term in work.terms]
    bias = sum((flat(bias.float()) for bias in work.biases), np.zeros(channels, f32))
    alpha, beta, up, down = [*(flat(parameter.float()) for parameter in work.parameters), *[bias] * 4][:4]
    sizes = (tile, channels, room, length, len(terms), len(work.parameters), work.divisor)
    arguments = (tuple((terms * TERMS)[:TERMS]), flat(y), flat(total), bias, alpha, beta, 2 * up, down)
    in_parallel(_join, batch * -(-room // tile), y.numel(), sizes, work.log_scale, total is not y, *arguments)
