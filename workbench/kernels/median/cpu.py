"""The median filter in Numba: a sorting network that LLVM vectorises along the row, or a sliding sorted window."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import int32 as i32
from torch import Tensor

from .._common.numba_utils import bits_of, flat, float_of, in_parallel, jit, load, store
from .._common.validation import Config
from .reference import NANS, WIDEST_NETWORK


@jit
def _key(value: Any) -> Any:
    bits = bits_of(value)
    return i32(i32(bits ^ (i32(bits >> 31) & 0x7FFFFFFF)) - NANS)


@jit
def _value(key: Any) -> Any:
    bits = i32(key + NANS)
    return float_of(i32(bits ^ (i32(bits >> 31) & 0x7FFFFFFF)))


@intrinsic
def _median(typing_context: Any, keys: Any, at: Any, window: Any) -> Any:
    """The median of the keys from `at` on, by an insertion network. LLVM drops the comparisons that it does not need.

    `window` is a tuple as long as the window. That makes the width part of a type, so each is compiled and cached.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(context.make_array(keys)(context, builder, arguments[0]).data, [arguments[1]])
        ordered: list[Any] = []
        for i in range(len(window)):
            rising = builder.load(builder.gep(start, [context.get_constant(types.intp, i)]))
            for j, held in enumerate(ordered):
                less = builder.icmp_signed("<", held, rising)
                ordered[j], rising = builder.select(less, held, rising), builder.select(less, rising, held)
            ordered.append(rising)
        return ordered[len(window) // 2]

    return types.int32(keys, types.intp, window), emit


@jit
def _prepare(index: int, tile: int, length: int, half: int, x: np.ndarray, y: np.ndarray, keys: np.ndarray) -> Any:
    """Put the keys of one tile and its margins into `keys`, and return the tile's part of y."""
    row, part = divmod(index, -(-length // tile))
    start, stop = part * tile, min(part * tile + tile, length)
    low, high, origin = max(start - half, 0), min(stop + half, length), start - half
    source, target = x[row * length + low : row * length + high], keys[low - origin :]
    for i in range(len(source)):
        target[i] = _key(load(source, i))
    for t in range(origin, 0):
        keys[t - origin] = keys[-t - origin]
    for t in range(length, stop + half):
        keys[t - origin] = keys[2 * (length - 1) - t - origin]
    return y[row * length + start : row * length + stop]


@jit
def _by_network(
    first: int, last: int, tile: int, length: int, x: np.ndarray, y: np.ndarray, window: tuple[int, ...]
) -> None:
    keys = np.empty(tile + len(window), i32)
    for index in range(first, last):
        out = _prepare(index, tile, length, len(window) // 2, x, y, keys)
        for i in range(len(out)):
            store(out, i, _value(_median(keys, i, window)))


@jit
def _by_sliding(first: int, last: int, tile: int, length: int, x: np.ndarray, y: np.ndarray, width: int) -> None:
    keys, ordered = np.zeros(tile + width, i32), np.full(width + 1, 2**31 - 1, i32)
    spare = ordered.copy()
    for index in range(first, last):
        out = _prepare(index, tile, length, width // 2, x, y, keys)
        ordered[:width] = 2**31 - 1
        for i in range(len(out) + width - 1):
            # Close up over the key that leaves, then clamp the one that comes between each pair of neighbours.
            leaving, coming = keys[i - width] if i >= width else i32(2**31 - 1), keys[i]
            spare[0] = -(2**31)
            for j in range(width):
                spare[j + 1] = ordered[j] if ordered[j] < leaving else ordered[j + 1]
            for j in range(width):
                ordered[j] = min(max(spare[j], coming), spare[j + 1])
            if i >= width - 1:
                store(out, i - width + 1, _value(ordered[width // 2]))


def fill(x: Tensor, y: Tensor, width: int, hints: Config) -> None:
    """x and y are contiguous."""
    length, tile = x.shape[-1], hints["tile"]
    kernel, window = (_by_network, (0,) * width) if width <= WIDEST_NETWORK else (_by_sliding, width)
    in_parallel(kernel, x.numel() // length * -(-length // tile), x.numel(), tile, length, flat(x), flat(y), window)
