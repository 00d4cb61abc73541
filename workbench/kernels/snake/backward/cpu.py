"""The backward pass in Numba: the method of `gpu.py`, on tiles that stay in the cache."""

import functools
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_utils import flat_view, jit, jit_inline, jit_reduction, load, parallel_for, store
from ..._common.validation import Config
from ..cpu import Layout, locate_tile, reduced_sine, settings_of, unpack
from ..cpu_filters import (
    Filter,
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
from ..reference import COSINE
from ..variant import Variant

C0, C1, C2, C3, C4 = map(f32, COSINE)


@jit
def _snake_backward(h: Any, u: Any, alpha_over_pi: Any, gain: Any) -> tuple[Any, Any, Any]:
    """Return dL/du, and this sample's terms of dα and dβ without their constant factors, from h = dL/d snake(u)."""
    r, q, sine_over_r = reduced_sine(u, alpha_over_pi)
    scaled = h * (r * sine_over_r)
    h_sin_cos = scaled * (C0 + q * (C1 + q * (C2 + q * (C3 + q * C4))))  # h sin(αu) cos(αu)
    return h + f32(2 * np.pi) * alpha_over_pi * gain * h_sin_cos, h_sin_cos * u, scaled * (r * sine_over_r)


@jit_reduction
def _plain_tile(h: np.ndarray, u: np.ndarray, alpha_over_pi: Any, gain: Any) -> tuple[Any, Any]:
    """Overwrite h with dL/du, and return the summed terms of dα and dβ."""
    alpha_sum, beta_sum = f32(0), f32(0)
    for i in range(len(h)):
        h[i], a, b = _snake_backward(h[i], u[i], alpha_over_pi, gain)
        alpha_sum, beta_sum = alpha_sum + a, beta_sum + b
    return alpha_sum, beta_sum


@jit
def _store_partial_sums(
    sums: np.ndarray, index: int, alpha_sum: Any, beta_sum: Any, alpha_over_pi: Any, gain: Any, beta: Any, log: bool
) -> None:
    sums[index] = 2 * gain * alpha_sum * (np.pi * alpha_over_pi if log else 1)
    sums[len(sums) // 2 + index] = -gain * beta_sum * (np.exp(np.float64(beta)) if log else 1) * gain


@jit
def _plain(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray, alpha: np.ndarray, beta: np.ndarray,
) -> None:  # fmt: skip
    (channels, length), h, u = layout[:2], np.empty(tile, f32), np.empty(tile, f32)
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, dx, alpha, beta, log)
        count, row_index = len(out), index // cdiv(length, tile)
        load_as_float32(row[start : start + count], u)
        load_as_float32(grad[row_index * length + start :][:count], h)
        alpha_sum, beta_sum = _plain_tile(h[:count], u, alpha_over_pi, gain)
        _store_partial_sums(sums, index, alpha_sum, beta_sum, alpha_over_pi, gain, beta[row_index % channels], log)
        for i in range(count):
            store(out, i, h[i])


@jit_inline
def _phase(x: np.ndarray, g: np.ndarray, up: Filter, down: Filter, items: int, rest: np.ndarray) -> Any:
    """Return what `_sample` needs for one phase: the first six taps of each filter, and the sums of the others."""
    u_longer, h_longer = other_taps(x, up, 6, items, rest), other_taps(g, down, 6, items, rest[items:])
    return six_taps(up, 0), six_taps(down, 0), u_longer, h_longer


@jit_inline
def _sample(x: np.ndarray, g: np.ndarray, i: int, phase: Any, rest: np.ndarray, items: int) -> tuple[Any, Any]:
    """Return dL/d snake(u) and u, at item i of a phase."""
    up, down, u_longer, h_longer = phase
    u, h = dot(x, i, up), dot(g, i, down)
    return h + rest[np.uint64(items + i)] if h_longer else h, u + rest[np.uint64(i)] if u_longer else u


@functools.partial(jit_reduction, forceinline=True)
def _two_phases(
    x: np.ndarray, g: np.ndarray, phases: Any, rests: Any, du: np.ndarray, dv: np.ndarray, owned: tuple[int, int],
    count: int, alpha_over_pi: Any, gain: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """Write dL/du of two phases, and return the terms of dα and dβ, summed over `count` items from `owned` on.

    One fused loop overlaps the filters' loads with the sine's arithmetic.
    """
    alpha_sum, beta_sum, zero = f32(0), f32(0), f32(0)
    for i in range(len(du)):
        (h, u), (k, v) = _sample(x, g, i, phases[0], rests[0], len(du)), _sample(x, g, i, phases[1], rests[1], len(du))
        du[i], a, b = _snake_backward(h, u, alpha_over_pi, gain)
        dv[i], c, d = _snake_backward(k, v, alpha_over_pi, gain)
        has_u, has_v = np.uint32(i - owned[0]) < np.uint32(count), np.uint32(i - owned[1]) < np.uint32(count)
        alpha_sum += (a if has_u else zero) + (c if has_v else zero)
        beta_sum += (b if has_u else zero) + (d if has_v else zero)
    return alpha_sum, beta_sum


@jit_inline
def _upsampled_sample(x: np.ndarray, fir: Filter) -> Any:
    total = f32(0)
    for k in range(0, fir.length, 6):
        total += dot(x, 0, six_taps(fir, k))
    return total


@jit_inline
def _gradient_of_padding(grad: np.ndarray, down: np.ndarray, ratio: int, shift: int, at_end: bool) -> Any:
    """Return the gradient of the copies of the first or last activated sample, which pad the downsampling filter."""
    total, length = f32(0), len(grad)
    for i in range(min(length, cdiv(len(down), ratio))):
        t = length - 1 - i if at_end else i
        for k in range(shift + ratio * (i + 1), len(down)) if at_end else range(shift - ratio * i):
            total += down[k] * load(grad, t)
    return total


@jit_inline
def _edge_gradient(du: np.ndarray, up: np.ndarray, ratio: int, size: int, first: bool, last: bool) -> Any:
    """Return the gradient of the first or last sample of x, including that of its copies in the padding."""
    total = f32(0)
    for n in range(len(up)):
        for k in range(n % ratio if last else n, len(up) if first else n + 1, ratio):
            total += up[k] * du[position(n, ratio, 1, size)]
    return f32(ratio) * total


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool, geometry: Any,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray,
    alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    ratio, up_taps, down_taps, up_shift, down_shift, replicate, before, after = unpack(geometry)
    (channels, length), size, span = layout[:2], tile + 80, (up_taps - 1) // ratio
    x_buffer, grad_buffer, du = np.zeros(size, f32), np.zeros(size, f32), np.empty(ratio * size, f32)
    rests = np.empty(2 * size, f32), np.empty(2 * size, f32)

    def filters(n: int) -> tuple[Filter, Filter]:
        """Return the filters that give u and dL/d snake(u) at sample n of du, and at the later ones of its phase."""
        u_fir = upsampling_phase(up, up_taps, ratio, ratio * span + n, ratio, 1)
        return u_fir, upsampling_phase(down, down_taps, 1, ratio * after - up_shift + down_shift + n, ratio, 1)

    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, dx, alpha, beta, log)
        count, remaining, row_index = len(out), length - start, index // cdiv(length, tile)
        grad_row, samples = grad[row_index * length :][:length], count + span
        inputs = load_with_halo(row, start - span, span + samples, 1, replicate, x_buffer)
        g = load_with_halo(grad_row, start - after, after + count + before + 1, 1, 0, grad_buffer)

        # Sample n of du belongs to upsampled sample ratio · start − up_shift + n. Those in the halo are left out of the
        # sums, because the neighbouring tile counts them.
        alpha_sum, beta_sum, items = f32(0), f32(0), cdiv(samples, 32) * 32
        for p in range(0, ratio, 2):
            phases = (
                _phase(inputs, g, *filters(p), items, rests[0]),
                _phase(inputs, g, *filters(p + 1), items, rests[1]),
            )
            targets = du[p * size :][:items], du[(p + 1) * size :][:items]
            owned = cdiv(up_shift - p, ratio), cdiv(up_shift - p - 1, ratio)
            a, b = _two_phases(inputs, g, phases, rests, *targets, owned, count, alpha_over_pi, gain)
            alpha_sum, beta_sum = alpha_sum + a, beta_sum + b

        # The adjoint of replicate padding: an edge sample receives the gradients of its copies, which then have none.
        low, high = up_shift - ratio * start, up_shift + ratio * remaining - 1
        for at_end, n in ((False, low), (True, high)):
            if 0 <= n < ratio * samples:
                h = _gradient_of_padding(grad_row, down[:down_taps], ratio, down_shift, at_end)
                slope, a, b = _snake_backward(h, _upsampled_sample(inputs, filters(n)[0]), alpha_over_pi, gain)
                du[position(n, ratio, 1, size)] += slope
                if not at_end or remaining == count:
                    alpha_sum, beta_sum = alpha_sum + a, beta_sum + b
                for copy in range(n + 1, ratio * samples) if at_end else range(n):
                    du[position(copy, ratio, 1, size)] = 0
        _store_partial_sums(sums, index, alpha_sum, beta_sum, alpha_over_pi, gain, beta[row_index % channels], log)

        # Decimate, then apply the same correction to the first and last samples of x.
        decimate(du, downsampling_filter(up, up_taps, ratio, ratio, 1, size), rests[0], out)
        for i in (0, count - 1):
            if replicate and (start + i == 0 or i == remaining - 1):
                store(out, i, _edge_gradient(du[i:], up[:up_taps], ratio, size, start + i == 0, i == remaining - 1))


def run(
    grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config
) -> Tensor:
    """Write dx, and return partial sums of dα and dβ as [2, batch, channels, tiles]. All tensors are contiguous."""
    batch, channels, length = x.shape
    tile = config["tile"]
    sums = x.new_empty((2, batch, channels, cdiv(length, tile)), dtype=torch.float32)
    layout = (channels, length, *(channels * length, length) * 2)
    name, kernel = ("snake_backward", _plain) if len(parameters) == 2 else ("alias_free_snake_backward", _polyphase)
    arrays = map(flat_view, (grad, x, dx, sums, *(parameter.float() for parameter in parameters)))
    parallel_for(name, kernel, sums.numel() // 2, x.numel(), tile, layout, *settings_of(variant, parameters), *arrays)
    return sums
