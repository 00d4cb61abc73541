"""The backward pass in Numba: the method of `gpu.py`, on tiles that stay in the cache."""

from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_utils import flat_view, jit, jit_reduction, parallel_for, store
from ..._common.validation import Config
from ..cpu import Layout, dot, load_as_float32, load_with_halo, locate_tile, polyphase_taps, reduced_sine
from ..reference import COSINE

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
def _polyphase_tile(
    x: np.ndarray, g: np.ndarray, odd: np.ndarray, even: np.ndarray, first: int, last: int,
    taps: tuple[Any, ...], alpha_over_pi: Any, gain: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """Write dL/du of the upsampled signal to `odd` and `even`, and return the summed terms of dα and dβ.

    One fused loop overlaps the filters' loads with the sine's arithmetic.
    """
    x, g, odd, even = x[first:], g[first:], odd[first:], even[first:]
    (up_odd, up_even, down_odd, down_even), alpha_sum, beta_sum = taps, f32(0), f32(0)
    for i in range(last - first):
        u, v, h, k = dot(x, i, up_odd), dot(x, i, up_even), dot(g, i, down_odd), dot(g, i, down_even)
        odd[i], a, b = _snake_backward(h, u, alpha_over_pi, gain)
        even[i], c, d = _snake_backward(k, v, alpha_over_pi, gain)
        alpha_sum, beta_sum = alpha_sum + (a + c), beta_sum + (b + d)
    return alpha_sum, beta_sum


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray,
    alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    (channels, length), size, up = layout[:2], tile + 48, up + up
    x_buffer, grad_buffer = np.zeros(size, f32), np.zeros(size, f32)
    odd, even = np.empty(size, f32), np.empty(size, f32)
    down_odd, down_even = polyphase_taps(down, 10, -2), polyphase_taps(down, 11, -2)
    taps = polyphase_taps(up, 10, -2), polyphase_taps(up, 11, -2), down_odd, down_even
    up_odd, up_even = polyphase_taps(up, 0, 2), polyphase_taps(up, 1, 2)
    for index in range(first, last):
        row, out, start, alpha_over_pi, gain = locate_tile(index, tile, layout, x, dx, alpha, beta, log)
        count, remaining, row_index = len(out), length - start, index // cdiv(length, tile)
        inputs = load_with_halo(row, start, count, count + 5, x_buffer)
        g = load_with_halo(grad[row_index * length :][:length], start, count, count + 5, grad_buffer)
        if start == 0:  # outside its row, the gradient is zero
            grad_buffer[:5] = 0
        if remaining < count + 5:
            grad_buffer[remaining + 5 : count + 10] = 0

        # odd[i] and even[i] belong to upsampled samples 2p − 1 and 2p, for p = start + i − 2. Pairs in the halo are
        # left out of the sums, because the neighbouring tile counts them.
        first_owned = 2 if start else 3
        _polyphase_tile(inputs, g, odd, even, 0, first_owned, taps, alpha_over_pi, gain)
        alpha_sum, beta_sum = _polyphase_tile(inputs, g, odd, even, first_owned, count + 2, taps, alpha_over_pi, gain)
        _polyphase_tile(inputs, g, odd, even, count + 2, count + 5, taps, alpha_over_pi, gain)

        # Adjoint of replicate padding: an edge sample also receives the gradients of its copies.
        if start == 0:
            h = g[5] * down[:6].sum() + g[6] * down[:4].sum() + g[7] * down[:2].sum()
            even[2], a, b = _snake_backward(h, dot(inputs, 2, taps[1]), alpha_over_pi, gain)
            alpha_sum, beta_sum = alpha_sum + a, beta_sum + b
            odd[:3] = even[:2] = 0
        if remaining < count + 3:
            tail = g[remaining + 2 :]
            h = tail[0] * down[10:].sum() + tail[1] * down[8:].sum() + tail[2] * down[6:].sum()
            odd[remaining + 2], a, b = _snake_backward(h, dot(inputs, remaining + 2, taps[0]), alpha_over_pi, gain)
            if remaining == count:
                alpha_sum, beta_sum = alpha_sum + a, beta_sum + b
            odd[remaining + 3 : count + 5] = even[remaining + 2 : count + 5] = 0
        _store_partial_sums(sums, index, alpha_sum, beta_sum, alpha_over_pi, gain, beta[row_index % channels], log)

        # Decimate, then apply the same correction to the first and last samples of x.
        for i in range(count):
            store(out, i, dot(odd, i, up_odd) + dot(even, i, up_even))
        for i in (0, count - 1):
            if start + i == 0 or i == remaining - 1:
                store(out, i, _edge_gradient(odd[i:], even[i:], up, start + i == 0, i == remaining - 1))


@jit
def _edge_gradient(odd: np.ndarray, even: np.ndarray, up: np.ndarray, first: bool, last: bool) -> Any:
    """Return the gradient of the first or last sample of x, including that of its copies in the padding."""
    total = f32(0)
    for j in range(6):
        for k in range(0 if last else j, 6 if first else j + 1):
            total += up[2 * k] * odd[j] + up[2 * k + 1] * even[j]
    return total


def run(grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, config: Config) -> Tensor:
    """Write dx, and return partial sums of dα and dβ as [2, batch, channels, tiles]. All tensors are contiguous."""
    batch, channels, length = x.shape
    tile = config["tile"]
    sums = x.new_empty((2, batch, channels, cdiv(length, tile)), dtype=torch.float32)
    layout = (channels, length, *(channels * length, length) * 2)
    name, kernel = ("snake_backward", _plain) if len(parameters) == 2 else ("alias_free_snake_backward", _polyphase)
    arrays = map(flat_view, (grad, x, dx, sums, *(parameter.float() for parameter in parameters)))
    parallel_for(name, kernel, sums.numel() // 2, x.numel(), tile, layout, log_scale, *arrays)
    return sums
