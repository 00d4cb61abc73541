"""The Snake activations in Numba: the polyphase method of `gpu.py`, on tiles that stay in the cache.

Each loop runs over plain slices from index 0, which is what lets LLVM vectorise it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common.numba_utils import flat, in_parallel, jit, load, store
from .._common.validation import Config
from .reference import EPSILON, SINE

S0, S1, S2, S3, S4 = map(f32, SINE)
Layout = tuple[int, int, int, int, int, int]  # channels, length, then the batch and channel strides of x and of y


@jit
def phase_and_sine(u: Any, half_turns: Any) -> tuple[Any, Any, Any]:
    """r, r² and sin(πr) / r, where πr is αu but for whole half turns: sin² has period π."""
    turns = u * half_turns
    r = turns - np.rint(turns)
    q = r * r
    q = f32(0.25) if q > f32(0.25) else q  # a fused multiply-add can leave the range once turns passes 2²³
    return r, q, S0 + q * (S1 + q * (S2 + q * (S3 + q * S4)))


@jit
def activate(u: Any, half_turns: Any, gain: Any) -> Any:
    _, q, sine_over_r = phase_and_sine(u, half_turns)
    return u + (gain * q) * (sine_over_r * sine_over_r)


@jit
def parameters_of(alpha: np.ndarray, beta: np.ndarray, channel: int, log: bool) -> tuple[Any, Any]:
    """α / π and 1 / (β + ε)."""
    a, b = np.float64(alpha[channel]), np.float64(beta[channel])
    if log:
        a, b = np.exp(a), np.exp(b)
    return f32(a / np.pi), f32(1 / (b + EPSILON))


@jit
def locate(
    index: int, tile: int, layout: Layout, x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, log: bool
) -> tuple[np.ndarray, np.ndarray, int, Any, Any]:
    """For one tile: its row of x, its part of y, where it starts, α / π and 1 / (β + ε)."""
    channels, length, x_batch, x_channel, y_batch, y_channel = layout
    row, part = divmod(index, -(-length // tile))
    batch, channel = divmod(row, channels)
    source, target = x[batch * x_batch + channel * x_channel :], y[batch * y_batch + channel * y_channel :]
    start, (half_turns, gain) = part * tile, parameters_of(alpha, beta, channel, log)
    return source[:length], target[start : min(start + tile, length)], start, half_turns, gain


@jit
def widen(source: np.ndarray, buffer: np.ndarray) -> None:
    for i in range(len(source)):
        buffer[i] = load(source, i)


@jit
def _plain(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray,
) -> None:  # fmt: skip
    inputs = np.empty(tile, f32)  # in place, x is y, and a loop over both would not be vectorised
    for index in range(first, last):
        row, out, start, half_turns, gain = locate(index, tile, layout, x, y, alpha, beta, log)
        widen(row[start : start + len(out)], inputs)
        for i in range(len(out)):
            store(out, i, activate(inputs[i], half_turns, gain))


@jit
def every_other(taps: np.ndarray, at: int, step: int) -> tuple[Any, ...]:
    """Every other tap, as a tuple, which the compiler knows that no store can change."""
    return taps[at], taps[at + step], taps[at + 2 * step], taps[at + 3 * step], taps[at + 4 * step], taps[at + 5 * step]


@jit
def dot(signal: np.ndarray, i: int, taps: tuple[Any, ...]) -> Any:
    total = signal[i] * taps[0]
    for j in range(1, 6):
        total += signal[i + j] * taps[j]
    return total


@jit
def window(row: np.ndarray, start: int, count: int, pairs: int, buffer: np.ndarray) -> np.ndarray:
    """Item i is sample start + i − 5, with the row's edge samples repeated. The first count + 10 are right."""
    left = len(row) - start
    if row.itemsize == 4 and start > 0 and pairs <= left:
        return row[start - 5 : start + pairs].view(f32)
    low, high = max(5 - start, 0), min(count + 10, left + 5)
    widen(row[start - 5 + low : start - 5 + high], buffer[low:])
    buffer[:low] = buffer[low]
    buffer[high : count + 10] = buffer[high - 1]
    return buffer


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    buffer, odd, even = np.zeros(tile + 48, f32), np.empty(tile + 32, f32), np.empty(tile + 32, f32)
    up_odd, up_even = every_other(up + up, 10, -2), every_other(up + up, 11, -2)  # with the gain of 2
    down_odd, down_even = every_other(down, 0, 2), every_other(down, 1, 2)
    for index in range(first, last):
        row, out, start, half_turns, gain = locate(index, tile, layout, x, y, alpha, beta, log)
        count, left = len(out), len(row) - start
        pairs = (count + 5 + 31) // 32 * 32  # count + 5 are needed, but whole vectors cost less than a scalar tail
        inputs = window(row, start, count, pairs, buffer)

        # odd[i] and even[i] are activated samples 2p − 1 and 2p, for p = start + i − 2.
        for i in range(pairs):
            u, v = dot(inputs, i, up_odd), dot(inputs, i, up_even)
            odd[i], even[i] = activate(u, half_turns, gain), activate(v, half_turns, gain)

        # The second filter repeats the edge samples of the activated signal, not of the input.
        if start == 0:
            odd[:3] = even[:2] = even[2]
        if left < count + 3:
            odd[left + 3 : count + 5] = even[left + 2 : count + 5] = odd[left + 2]

        for i in range(count):
            store(out, i, dot(odd, i, down_odd) + dot(even, i, down_even))


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Callable[..., None]:
    """A function `(x, y, *parameters)` that fills y, for any tensors laid out as these are."""
    batch, channels, length = x.shape
    tile = hints["tile"]
    tiles, layout = batch * channels * -(-length // tile), (channels, length, *x.stride()[:2], *y.stride()[:2])
    kernel = _plain if len(parameters) == 2 else _polyphase

    def launch(x: Tensor, y: Tensor, *parameters: Tensor) -> None:
        arrays = map(flat, (x, y, *(parameter.float() for parameter in parameters)))
        in_parallel(kernel, tiles, x.numel(), tile, layout, log_scale, *arrays)

    return launch
