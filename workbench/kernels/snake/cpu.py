"""The Snake activations in Numba: the polyphase method of `gpu.py`, on tiles that stay in the cache.

Each loop runs over plain slices from index 0, which is what lets LLVM vectorise it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import flat_view, jit, load, parallel_for, store
from .._common.validation import Config
from .reference import EPSILON, SINE

S0, S1, S2, S3, S4 = map(f32, SINE)
Layout = tuple[int, int, int, int, int, int]  # channels, length, then the batch and channel strides of x and of y


@jit
def reduced_sine(u: Any, alpha_over_pi: Any) -> tuple[Any, Any, Any]:
    """Return r, r² and sin(πr) / r, where πr = αu modulo π, by range reduction and a polynomial."""
    half_turns = u * alpha_over_pi
    r = half_turns - np.rint(half_turns)
    q = r * r
    q = f32(0.25) if q > f32(0.25) else q  # a fused multiply-add can leave the range once half_turns passes 2²³
    return r, q, S0 + q * (S1 + q * (S2 + q * (S3 + q * S4)))


@jit
def activate(u: Any, alpha_over_pi: Any, gain: Any) -> Any:
    _, q, sine_over_r = reduced_sine(u, alpha_over_pi)
    return u + (gain * q) * (sine_over_r * sine_over_r)


@jit
def channel_parameters(alpha: np.ndarray, beta: np.ndarray, channel: int, log: bool) -> tuple[Any, Any]:
    """Return one channel's α / π and 1 / (β + ε)."""
    a, b = np.float64(alpha[channel]), np.float64(beta[channel])
    if log:
        a, b = np.exp(a), np.exp(b)
    return f32(a / np.pi), f32(1 / (b + EPSILON))


@jit
def locate_tile(
    index: int, tile: int, layout: Layout, x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, log: bool
) -> tuple[np.ndarray, np.ndarray, int, Any, Any]:
    """Return tile `index`'s row of x, its slice of y, its first sample, α / π and 1 / (β + ε)."""
    channels, length, x_batch, x_channel, y_batch, y_channel = layout
    row, part = divmod(index, cdiv(length, tile))
    batch, channel = divmod(row, channels)
    source, target = x[batch * x_batch + channel * x_channel :], y[batch * y_batch + channel * y_channel :]
    start, (alpha_over_pi, gain) = part * tile, channel_parameters(alpha, beta, channel, log)
    return source[:length], target[start : min(start + tile, length)], start, alpha_over_pi, gain


@jit
def load_as_float32(source: np.ndarray, buffer: np.ndarray) -> None:
    for i in range(len(source)):
        buffer[i] = load(source, i)


@jit
def _plain(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray,
) -> None:  # fmt: skip
    inputs = np.empty(tile, f32)  # a copy, because x may be y, and LLVM does not vectorise a loop whose arrays overlap
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, y, alpha, beta, log)
        load_as_float32(row[start : start + len(out)], inputs)
        for i in range(len(out)):
            store(out, i, activate(inputs[i], alpha_over_pi, gain))


@jit
def polyphase_taps(taps: np.ndarray, at: int, step: int) -> tuple[Any, ...]:
    """Return six taps, `step` apart. A tuple stays in registers; an array might alias the output and be reloaded."""
    return taps[at], taps[at + step], taps[at + 2 * step], taps[at + 3 * step], taps[at + 4 * step], taps[at + 5 * step]


@jit
def dot(signal: np.ndarray, i: int, taps: tuple[Any, ...]) -> Any:
    total = signal[i] * taps[0]
    for j in range(1, 6):
        total += signal[i + j] * taps[j]
    return total


@jit
def load_with_halo(row: np.ndarray, start: int, count: int, pairs: int, buffer: np.ndarray) -> np.ndarray:
    """Return the tile with a halo of 5 samples on each side, replicate-padded: item i is sample start + i − 5.

    Only the first count + 10 items are valid. For float32 away from the edges, it is a view and not a copy.
    """
    remaining = len(row) - start
    if row.itemsize == 4 and start > 0 and pairs <= remaining:
        return row[start - 5 : start + pairs].view(f32)
    low, high = max(5 - start, 0), min(count + 10, remaining + 5)
    load_as_float32(row[start - 5 + low : start - 5 + high], buffer[low:])
    buffer[:low] = buffer[low]
    buffer[high : count + 10] = buffer[high - 1]
    return buffer


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    buffer, odd, even = np.zeros(tile + 48, f32), np.empty(tile + 32, f32), np.empty(tile + 32, f32)
    up_odd, up_even = polyphase_taps(up + up, 10, -2), polyphase_taps(up + up, 11, -2)  # with the gain of 2
    down_odd, down_even = polyphase_taps(down, 0, 2), polyphase_taps(down, 1, 2)
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, y, alpha, beta, log)
        count, remaining = len(out), len(row) - start
        pairs = (count + 5 + 31) // 32 * 32  # count + 5 are needed, but whole vectors cost less than a scalar tail
        inputs = load_with_halo(row, start, count, pairs, buffer)

        # odd[i] and even[i] are activated samples 2p − 1 and 2p, for p = start + i − 2.
        for i in range(pairs):
            u, v = dot(inputs, i, up_odd), dot(inputs, i, up_even)
            odd[i], even[i] = activate(u, alpha_over_pi, gain), activate(v, alpha_over_pi, gain)

        # The downsampling filter pads by replicating the edges of the activated signal, not those of x.
        if start == 0:
            odd[:3] = even[:2] = even[2]
        if remaining < count + 3:
            odd[remaining + 3 : count + 5] = even[remaining + 2 : count + 5] = odd[remaining + 2]

        for i in range(count):
            store(out, i, dot(odd, i, down_odd) + dot(even, i, down_even))


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, config: Config) -> Callable[..., None]:
    """Return a function `(x, y, *parameters)` that computes y, for any tensors with the same layout as these."""
    batch, channels, length = x.shape
    tile = config["tile"]
    tiles, layout = batch * channels * cdiv(length, tile), (channels, length, *x.stride()[:2], *y.stride()[:2])
    name, kernel = ("snake", _plain) if len(parameters) == 2 else ("alias_free_snake", _polyphase)

    def launch(x: Tensor, y: Tensor, *parameters: Tensor) -> None:
        arrays = map(flat_view, (x, y, *(parameter.float() for parameter in parameters)))
        parallel_for(name, kernel, tiles, x.numel(), tile, layout, log_scale, *arrays)

    return launch
