"""The median filter in Numba: a sorting network that LLVM vectorises along the row, or a sliding sorted window."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from numpy import int32 as i32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import bits_to_float, flat_view, float_to_bits, jit, load, parallel_for, store
from .._common.validation import Config
from .reference import MAX_NETWORK_WIDTH, NAN_OFFSET


@jit
def _key(value: Any) -> Any:
    bits = float_to_bits(value)
    return i32(i32(bits ^ (i32(bits >> 31) & 0x7FFFFFFF)) - NAN_OFFSET)


@jit
def _value(key: Any) -> Any:
    bits = i32(key + NAN_OFFSET)
    return bits_to_float(i32(bits ^ (i32(bits >> 31) & 0x7FFFFFFF)))


@intrinsic
def _median(typing_context: Any, keys: Any, at: Any, window: Any) -> Any:
    """Return the median of keys[at : at + width], by an insertion sorting network. LLVM drops unused comparisons.

    `window` is a dummy tuple of length `width`. This puts the width in the type, so each width is compiled and cached.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.gep(context.make_array(keys)(context, builder, arguments[0]).data, [arguments[1]])
        ordered: list[Any] = []
        for i in range(len(window)):
            carry = builder.load(builder.gep(start, [context.get_constant(types.intp, i)]))
            for j, held in enumerate(ordered):
                less = builder.icmp_signed("<", held, carry)
                ordered[j], carry = builder.select(less, held, carry), builder.select(less, carry, held)
            ordered.append(carry)
        return ordered[len(window) // 2]

    return types.int32(keys, types.intp, window), emit


@jit
def _load_tile_keys(
    index: int, tile: int, length: int, half: int, x: np.ndarray, y: np.ndarray, keys: np.ndarray
) -> Any:
    """Fill `keys` with one tile and its reflect-padded halo, and return the tile's slice of y."""
    row, part = divmod(index, cdiv(length, tile))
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
def _network_kernel(
    first: int, last: int, tile: int, length: int, x: np.ndarray, y: np.ndarray, window: tuple[int, ...]
) -> None:
    keys = np.empty(tile + len(window), i32)
    for index in range(first, last):
        out = _load_tile_keys(index, tile, length, len(window) // 2, x, y, keys)
        for i in range(len(out)):
            store(out, i, _value(_median(keys, i, window)))


@jit
def _sliding_kernel(first: int, last: int, tile: int, length: int, x: np.ndarray, y: np.ndarray, width: int) -> None:
    keys, ordered = np.zeros(tile + width, i32), np.full(width + 1, 2**31 - 1, i32)
    spare = ordered.copy()
    for index in range(first, last):
        out = _load_tile_keys(index, tile, length, width // 2, x, y, keys)
        ordered[:width] = 2**31 - 1
        for i in range(len(out) + width - 1):
            # Remove the leaving key from the sorted window, then insert the entering one. Both loops are branch-free.
            leaving, entering = keys[i - width] if i >= width else i32(2**31 - 1), keys[i]
            spare[0] = -(2**31)
            for j in range(width):
                spare[j + 1] = ordered[j] if ordered[j] < leaving else ordered[j + 1]
            for j in range(width):
                ordered[j] = min(max(spare[j], entering), spare[j + 1])
            if i >= width - 1:
                store(out, i - width + 1, _value(ordered[width // 2]))


def run(x: Tensor, width: int, config: Config) -> Tensor:
    x = x.resolve_neg().contiguous()
    y = torch.empty_like(x)
    length, samples, tile = x.shape[-1], x.numel(), config["tile"]
    kernel, window = (_network_kernel, (0,) * width) if width <= MAX_NETWORK_WIDTH else (_sliding_kernel, width)
    tiles = samples // length * cdiv(length, tile)
    parallel_for("median_filter", kernel, tiles, samples, tile, length, flat_view(x), flat_view(y), window)
    return y
