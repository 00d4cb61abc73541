"""The backward pass in Numba: the method of `gpu.py`, on tiles that stay in the cache."""

from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_utils import flat_view, jit, jit_reduction, load, parallel_for, store
from ..._common.validation import Config
from ..cpu import Layout, locate_tile, reduced_sine, settings_of
from ..cpu_filters import (
    decimate,
    dot,
    downsampling_filter,
    load_as_float32,
    load_with_halo,
    other_taps,
    position,
    six_taps,
    upsampling_phases,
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


@jit_reduction
def _one_phase(
    x: np.ndarray, g: np.ndarray, up: Any, down: Any, u_rest: np.ndarray, h_rest: np.ndarray, longer: bool,
    du: np.ndarray, first: int, last: int, alpha_over_pi: Any, gain: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """Write dL/du of one phase, and return the terms of dα and dβ, summed from `first` to `last`.

    One fused loop overlaps the filters' loads with the sine's arithmetic.
    """
    alpha_sum, beta_sum = f32(0), f32(0)
    for i in range(len(du)):
        u, h = dot(x, i, up) + (u_rest[i] if longer else f32(0)), dot(g, i, down) + (h_rest[i] if longer else f32(0))
        du[i], a, b = _snake_backward(h, u, alpha_over_pi, gain)
        counted = np.uint32(i - first) < np.uint32(last - first)
        alpha_sum, beta_sum = alpha_sum + (a if counted else f32(0)), beta_sum + (b if counted else f32(0))
    return alpha_sum, beta_sum


@jit
def _upsampled_sample(x: np.ndarray, phases: Any, n: int) -> Any:
    (offsets, weights), total = phases, f32(0)
    for k in range(0, offsets.shape[1], 6):
        total += dot(x, n // len(offsets), six_taps(offsets[n % len(offsets)], weights[n % len(offsets)], k))
    return total


@jit
def _gradient_of_padding(grad: np.ndarray, down: np.ndarray, ratio: int, shift: int, at_end: bool) -> Any:
    """Return the gradient of the copies of the first or last activated sample, which pad the downsampling filter."""
    total, length = f32(0), len(grad)
    for i in range(min(length, cdiv(len(down), ratio))):
        t = length - 1 - i if at_end else i
        for k in range(shift + ratio * (i + 1), len(down)) if at_end else range(shift - ratio * i):
            total += down[k] * load(grad, t)
    return total


@jit
def _edge_gradient(du: np.ndarray, up: np.ndarray, ratio: int, size: int, first: bool, last: bool) -> Any:
    """Return the gradient of the first or last sample of x, including that of its copies in the padding."""
    total = f32(0)
    for n in range(len(up)):
        for k in range(n % ratio if last else n, len(up) if first else n + 1, ratio):
            total += up[k] * du[position(n, ratio, 1, size)]
    return f32(ratio) * total


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool, geometry: Any, halo: Any,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray,
    alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    (ratio, up_taps, _, up_shift, down_shift, replicate), (channels, length) = geometry, layout[:2]
    size, span = tile + 80, (up_taps - 1) // ratio
    x_buffer, grad_buffer, du = np.zeros(size, f32), np.zeros(size, f32), np.empty(ratio * size, f32)
    u_rest, h_rest, partial = np.zeros(size, f32), np.zeros(size, f32), np.empty(size, f32)
    u_offsets, u_weights = phases = upsampling_phases(up, ratio, ratio * span, ratio, 1)
    h_offsets, h_weights = upsampling_phases(down, 1, ratio * halo[1] - up_shift + down_shift, ratio, 1)
    adjoint = downsampling_filter(up, ratio, ratio, 1, size)
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, dx, alpha, beta, log)
        count, remaining, row_index = len(out), length - start, index // cdiv(length, tile)
        grad_row, samples = grad[row_index * length :][:length], count + span
        inputs = load_with_halo(row, start - span, span + samples, 1, replicate, x_buffer)
        g = load_with_halo(grad_row, start - halo[1], halo[1] + count + halo[0] + 1, 1, False, grad_buffer)

        # Sample n of du belongs to upsampled sample ratio · start − up_shift + n. Those in the halo are left out of the
        # sums, because the neighbouring tile counts them.
        alpha_sum, beta_sum, items = f32(0), f32(0), cdiv(samples, 32) * 32
        for p in range(ratio):
            longer = other_taps(inputs, u_offsets[p], u_weights[p], 6, items, u_rest)
            longer |= other_taps(g, h_offsets[p], h_weights[p], 6, items, h_rest)
            taps = six_taps(u_offsets[p], u_weights[p], 0), six_taps(h_offsets[p], h_weights[p], 0)
            own, target = cdiv(up_shift - p, ratio), du[p * size : p * size + items]
            a, b = _one_phase(inputs, g, *taps, u_rest, h_rest, longer, target, own, own + count, alpha_over_pi, gain)
            alpha_sum, beta_sum = alpha_sum + a, beta_sum + b

        # The adjoint of replicate padding: an edge sample receives the gradients of its copies, which then have none.
        low, high = up_shift - ratio * start, up_shift + ratio * remaining - 1
        for at_end, n in ((False, low), (True, high)):
            if 0 <= n < ratio * samples:
                h = _gradient_of_padding(grad_row, down, ratio, down_shift, at_end)
                slope, a, b = _snake_backward(h, _upsampled_sample(inputs, phases, n), alpha_over_pi, gain)
                du[position(n, ratio, 1, size)] += slope
                if not at_end or remaining == count:
                    alpha_sum, beta_sum = alpha_sum + a, beta_sum + b
                for copy in range(n + 1, ratio * samples) if at_end else range(n):
                    du[position(copy, ratio, 1, size)] = 0
        _store_partial_sums(sums, index, alpha_sum, beta_sum, alpha_over_pi, gain, beta[row_index % channels], log)

        # Decimate, then apply the same correction to the first and last samples of x.
        decimate(du, adjoint, partial, out)
        for i in (0, count - 1):
            if replicate and (start + i == 0 or i == remaining - 1):
                store(out, i, _edge_gradient(du[i:], up, ratio, size, start + i == 0, i == remaining - 1))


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
