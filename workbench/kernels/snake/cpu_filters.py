"""Polyphase FIR filters in Numba, of any length, with one compilation.

Output i of a filter is Σₖ weight(k) signal[i + offset(k)], on a flat signal. The taps are taken six at a time, which
stay in registers. A kernel fuses the first six or twelve into its own loop, and `other_taps` sums the rest beforehand.
Consecutive samples of a channel are `step` items apart, so the same code serves both layouts.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from .._common.numba_utils import jit, jit_inline, load, store


class Filter(NamedTuple):
    """Says that tap k has the weight gain · taps[first + stride · k], and the offset base + position(k, *layout)."""

    length: int
    taps: np.ndarray
    gain: int
    first: int
    stride: int
    base: int
    layout: tuple[int, int, int]


@jit_inline
def load_as_float32(source: np.ndarray, buffer: np.ndarray) -> None:
    for i in range(len(source)):
        buffer[i] = load(source, i)


@jit_inline
def copy_sample(buffer: np.ndarray, source: int, target: int, step: int) -> None:
    for channel in range(step):
        buffer[np.uint64(target + channel)] = buffer[np.uint64(source + channel)]


@jit_inline
def load_with_halo(
    row: np.ndarray, first: int, count: int, step: int, replicate: bool, buffer: np.ndarray
) -> np.ndarray:
    """Return `count` samples from `first` on, as float32. Beyond its ends, the row repeats its edge sample or is zero.

    Another 32 items may be read after them. For float32 away from the edges, the result is a view and not a copy.
    """
    length = len(row) // step
    if row.itemsize == 4 and first >= 0 and (first + count) * step + 32 <= len(row):
        return row[first * step :].view(f32)
    low, high = max(-first, 0), min(count, length - first)
    load_as_float32(row[(first + low) * step : (first + high) * step], buffer[low * step :])
    if replicate:
        for i in range(low):
            copy_sample(buffer, low * step, i * step, step)
        for i in range(high, count):
            copy_sample(buffer, (high - 1) * step, i * step, step)
    else:
        buffer[: low * step] = 0
        buffer[high * step : count * step] = 0
    return buffer


@jit_inline
def position(n: int, ratio: int, step: int, size: int) -> int:
    """Return where sample n is, in a buffer that holds each of 1, 2 or 4 phases in `size` items of its own."""
    return (n & (ratio - 1)) * size + (n >> (ratio >> 1)) * step


@jit_inline
def upsampling_phase(taps: np.ndarray, length: int, gain: int, m: int, ratio: int, step: int) -> Filter:
    """Return the filter whose output j is gain · Σᵢ taps[m + ratio (j − i)] signal[i]. There are `length` taps."""
    first, shift = m & (ratio - 1), ratio >> 1
    return Filter(((length - 1 - first) >> shift) + 1, taps, gain, first, ratio, (m >> shift) * step, (1, -step, 0))


@jit_inline
def downsampling_filter(taps: np.ndarray, length: int, gain: int, ratio: int, step: int, size: int) -> Filter:
    """Return the filter whose output t is gain · Σₖ taps[k] u[ratio · t + k], for u stored as `position` says."""
    return Filter(length, taps, gain, 0, 1, 0, (ratio, step, size))


@jit_inline
def _tap(fir: Filter, k: int) -> tuple[Any, Any]:
    """Return a tap's offset and weight. Past the end, it is zero at the last tap's offset, to spread no NaN."""
    last = min(k, fir.length - 1)
    weight = f32(fir.gain) * fir.taps[np.uint64(fir.first + fir.stride * last)]
    return np.uint64(fir.base + position(last, *fir.layout)), weight if k == last else f32(0)


@jit_inline
def six_taps(fir: Filter, k: int) -> Any:
    """Return the taps from k on as a tuple, which stays in registers. An array might alias the output."""
    return _tap(fir, k), _tap(fir, k + 1), _tap(fir, k + 2), _tap(fir, k + 3), _tap(fir, k + 4), _tap(fir, k + 5)


@jit_inline
def dot(signal: np.ndarray, i: int, taps: Any) -> Any:
    """Return output i of six taps. Unsigned indices skip Numba's check for negative ones, which stops vectorisation."""
    total = signal[np.uint64(i) + taps[0][0]] * taps[0][1]
    for offset, weight in taps[1:]:
        total += signal[np.uint64(i) + offset] * weight
    return total


@jit
def _sum_taps(signal: np.ndarray, fir: Filter, first: int, out: np.ndarray) -> None:
    out[:] = 0
    for k in range(first, fir.length, 6):
        taps = six_taps(fir, k)
        for i in range(len(out)):
            out[i] += dot(signal, i, taps)


@jit_inline
def other_taps(signal: np.ndarray, fir: Filter, first: int, count: int, out: np.ndarray) -> bool:
    """Write `count` outputs of the taps from `first` on, if there are such taps, and return whether there are."""
    if first < fir.length:
        _sum_taps(signal, fir, first, out[:count])
    return first < fir.length


@jit_inline
def decimate(upsampled: np.ndarray, fir: Filter, partial: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, in its own type, with the outputs of a `downsampling_filter`."""
    longer = other_taps(upsampled, fir, 12, len(out), partial)
    first, second = six_taps(fir, 0), six_taps(fir, 6)
    for i in range(len(out)):
        y = dot(upsampled, i, first) + dot(upsampled, i, second)
        store(out, i, y + partial[i] if longer else y)
