"""The Snake activations in Numba: the polyphase method of `gpu.py`, on tiles that stay in the cache.

Each loop runs over plain slices from index 0, which is what lets LLVM vectorise it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import borrowed, flat_view, jit, jit_inline, parallel_for, store
from .._common.validation import Config
from .cpu_filters import (
    copy_sample,
    decimate,
    dot,
    downsampling_filter,
    load_as_float32,
    load_with_halo,
    other_taps,
    position,
    six_taps,
    upsampling_phase,
)
from .reference import EPSILON, SINE
from .variant import Variant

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


@jit_inline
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


def _item(values: Any, i: int) -> Any:
    """Return item i of an array, or a scalar as it is."""
    return values[i] if isinstance(values, np.ndarray) else values


@overload(_item, jit_options={"forceinline": True}, strict=False)
def _item_of(values: Any, i: int) -> Any:
    return (lambda values, i: values[i]) if isinstance(values, types.Array) else (lambda values, i: values)


_BIGVGAN = (2, 12, 12, 5, 5, 1, 5, 5)


def unpack(geometry: Any) -> Any:
    """Return the fields of a Geometry and then its halo. None stands for BigVGAN's, which compile to constants."""
    return _BIGVGAN if geometry is None else geometry


@overload(unpack, jit_options={"forceinline": True}, strict=False)
def _unpack(geometry: Any) -> Any:
    return (lambda geometry: _BIGVGAN) if isinstance(geometry, types.NoneType) else (lambda geometry: geometry)


@jit_inline
def tile_buffers(tile: int, step: int, geometry: Any) -> np.ndarray:
    """Return the memory that `alias_free_tile` needs: for the input, two sums of taps, and each phase."""
    buffers = np.empty((3 + unpack(geometry)[0], (tile + 48) * step + 32), f32)
    buffers[0] = 0
    return buffers


@jit_inline
def alias_free_tile(
    row: np.ndarray, start: int, out: np.ndarray, step: int, geometry: Any, up: np.ndarray, down: np.ndarray,
    buffers: np.ndarray, alpha_over_pi: Any, gain: Any,
) -> None:  # fmt: skip
    """Fill `out` with the row's outputs from sample `start` on. α / π and the gain are scalars, or one per item."""
    ratio, up_taps, down_taps, up_shift, down_shift, replicate, before, after = unpack(geometry)
    buffer, u_rest, v_rest, activated = buffers[0], buffers[1], buffers[2], buffers[3:].reshape(-1)
    size, count, remaining = len(buffer), len(out) // step, len(row) // step - start
    x = load_with_halo(row, start - before, before + count + after + 1, step, replicate, buffer)

    # Sample n of `activated` is upsampled sample ratio · start − down_shift + n. Two phases share a loop.
    samples = count + (down_taps - 1) // ratio  # of each phase
    items = cdiv(samples * step, 32) * 32  # whole vectors cost less than a scalar tail
    for phase in range(0, ratio, 2):
        m = ratio * before + up_shift - down_shift + phase
        u_fir = upsampling_phase(up, up_taps, ratio, m, ratio, step)
        v_fir = upsampling_phase(up, up_taps, ratio, m + 1, ratio, step)
        u_longer, v_longer = other_taps(x, u_fir, 6, items, u_rest), other_taps(x, v_fir, 6, items, v_rest)
        u_taps, v_taps = six_taps(u_fir, 0), six_taps(v_fir, 0)
        u_out, v_out = activated[phase * size :], activated[(phase + 1) * size :]
        for i in range(items):
            u, v, a, g = dot(x, i, u_taps), dot(x, i, v_taps), _item(alpha_over_pi, i), _item(gain, i)
            u, v = u + u_rest[i] if u_longer else u, v + v_rest[i] if v_longer else v
            u_out[i], v_out[i] = activate(u, a, g), activate(v, a, g)

    # The downsampling filter pads by replicating the edges of the activated signal, not those of x.
    first, last = down_shift - ratio * start, down_shift + ratio * remaining - 1
    for n in range(first):
        copy_sample(activated, position(first, ratio, step, size), position(n, ratio, step, size), step)
    for n in range(last + 1, ratio * samples):
        copy_sample(activated, position(last, ratio, step, size), position(n, ratio, step, size), step)
    decimate(activated, downsampling_filter(down, down_taps, 1, ratio, step, size), u_rest, out)


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool, geometry: Any,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    x, y, up, down = borrowed(x), borrowed(y), borrowed(up), borrowed(down)
    buffers = tile_buffers(tile, 1, geometry)
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, y, alpha, beta, log)
        alias_free_tile(row, start, out, 1, geometry, up, down, buffers, alpha_over_pi, gain)


def settings_of(variant: Variant, parameters: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Return the arguments that describe the variant to a kernel. They are plain tuples, which Numba types fastest."""
    if not (geometry := variant.geometry(parameters)):
        return (variant.log_scale,)
    fields = (*map(int, geometry), *geometry.halo)
    return variant.log_scale, None if fields == _BIGVGAN else fields


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config) -> Callable[..., None]:
    """Return a function `(x, y, *parameters)` that computes y, for any tensors with the same layout as these."""
    batch, channels, length = x.shape
    tile, settings = config["tile"], settings_of(variant, parameters)
    tiles, layout = batch * channels * cdiv(length, tile), (channels, length, *x.stride()[:2], *y.stride()[:2])
    name, kernel = ("snake", _plain) if len(parameters) == 2 else ("alias_free_snake", _polyphase)

    def launch(x: Tensor, y: Tensor, *parameters: Tensor) -> None:
        arrays = map(flat_view, (x, y, *(parameter.float() for parameter in parameters)))
        parallel_for(name, kernel, tiles, x.numel(), tile, layout, *settings, *arrays)

    return launch
