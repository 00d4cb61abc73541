"""Polyphase FIR filters in Numba, of any length, with one compilation.

A filter is a table of offsets into a flat signal, and their weights. Output i is Σₖ weights[k] signal[i + offsets[k]].
The taps are taken six at a time, which stay in registers. A kernel fuses the first six or twelve into its own loop, and
`other_taps` sums the rest beforehand. Consecutive samples of a channel are `step` items apart, so the same code serves
both layouts.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32

from .._common import cdiv
from .._common.numba_utils import jit, load, store

Filter = tuple[np.ndarray, np.ndarray]


@jit
def load_as_float32(source: np.ndarray, buffer: np.ndarray) -> None:
    for i in range(len(source)):
        buffer[i] = load(source, i)


@jit
def copy_sample(buffer: np.ndarray, source: int, target: int, step: int) -> None:
    for channel in range(step):
        buffer[np.uint64(target + channel)] = buffer[np.uint64(source + channel)]


@jit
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


@jit
def upsampling_phases(taps: np.ndarray, gain: int, first: int, ratio: int, step: int) -> Filter:
    """Return a filter for each phase p, as rows. Its output j is gain · Σᵢ taps[first + p + ratio (j − i)] signal[i].

    A row is filled up with zeros at the offset of its last tap, so that they cannot spread a NaN any further.
    """
    shape = ratio, cdiv(len(taps), 6 * ratio) * 6
    offsets, weights = np.empty(shape, np.uint64), np.empty(shape, f32)
    for phase in range(ratio):
        m = first + phase
        last = (len(taps) - 1 - m % ratio) // ratio
        for j in range(shape[1]):
            offsets[phase, j] = (m // ratio - min(j, last)) * step
            weights[phase, j] = gain * taps[m % ratio + ratio * j] if j <= last else 0
    return offsets, weights


@jit
def position(n: int, ratio: int, step: int, size: int) -> int:
    """Return where upsampled sample n is, in a buffer that holds each phase in `size` items of its own."""
    return n % ratio * size + n // ratio * step


@jit
def downsampling_filter(taps: np.ndarray, gain: int, ratio: int, step: int, size: int) -> Filter:
    """Return the filter whose output t is gain · Σₖ taps[k] u[ratio · t + k], for u stored as `position` says."""
    count = cdiv(len(taps), 12) * 12
    offsets, weights = np.empty(count, np.uint64), np.empty(count, f32)
    for k in range(count):
        offsets[k] = position(min(k, len(taps) - 1), ratio, step, size)
        weights[k] = gain * taps[k] if k < len(taps) else 0
    return offsets, weights


@jit
def six_taps(offsets: np.ndarray, weights: np.ndarray, k: int) -> tuple[Any, Any]:
    """Return the taps from k on as tuples, which stay in registers. An array might alias the output and be reloaded."""
    at = offsets[k], offsets[k + 1], offsets[k + 2], offsets[k + 3], offsets[k + 4], offsets[k + 5]
    return at, (weights[k], weights[k + 1], weights[k + 2], weights[k + 3], weights[k + 4], weights[k + 5])


@jit
def dot(signal: np.ndarray, i: int, taps: tuple[Any, Any]) -> Any:
    """Return output i of six taps. Unsigned indices skip Numba's check for negative ones, which stops vectorisation."""
    offsets, weights = taps
    total = signal[np.uint64(i) + offsets[0]] * weights[0]
    for k in range(1, 6):
        total += signal[np.uint64(i) + offsets[k]] * weights[k]
    return total


@jit
def other_taps(
    signal: np.ndarray, offsets: np.ndarray, weights: np.ndarray, first: int, count: int, out: np.ndarray
) -> bool:
    """Write `count` outputs of the taps from `first` on, and return whether there are any such taps."""
    for k in range(first, len(offsets), 6):
        taps = six_taps(offsets, weights, k)
        for i in range(count):
            out[i] = dot(signal, i, taps) + (out[i] if k > first else f32(0))
    return first < len(offsets)


@jit
def decimate(upsampled: np.ndarray, table: Filter, partial: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, in its own type, with the outputs of a `downsampling_filter`."""
    offsets, weights = table
    longer = other_taps(upsampled, offsets, weights, 12, len(out), partial)
    first, second = six_taps(offsets, weights, 0), six_taps(offsets, weights, 6)
    for i in range(len(out)):
        store(out, i, dot(upsampled, i, first) + dot(upsampled, i, second) + (partial[i] if longer else f32(0)))
