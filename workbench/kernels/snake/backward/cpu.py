"""The backward pass in Numba: the method of `gpu.py`, on tiles that stay in the cache."""

from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ..._common.numba_utils import flat, in_parallel, jit, store, summing
from ..._common.validation import Config
from ..cpu import Layout, dot, every_other, locate, phase_and_sine, widen, window
from ..reference import COSINE

C0, C1, C2, C3, C4 = map(f32, COSINE)


@jit
def _through_snake(h: Any, u: Any, half_turns: Any, gain: Any) -> tuple[Any, Any, Any]:
    """From the activated sample's gradient h: that of u, and the terms of dα and dβ but for their constant factors."""
    r, q, sine_over_r = phase_and_sine(u, half_turns)
    scaled = h * (r * sine_over_r)
    wave = scaled * (C0 + q * (C1 + q * (C2 + q * (C3 + q * C4))))  # h sin(αu) cos(αu)
    return h + f32(2 * np.pi) * half_turns * gain * wave, wave * u, scaled * (r * sine_over_r)


@summing
def _samples(h: np.ndarray, u: np.ndarray, half_turns: Any, gain: Any) -> tuple[Any, Any]:
    """Turn h into the gradient of u, and sum the terms."""
    for_alpha, for_beta = f32(0), f32(0)
    for i in range(len(h)):
        h[i], a, b = _through_snake(h[i], u[i], half_turns, gain)
        for_alpha, for_beta = for_alpha + a, for_beta + b
    return for_alpha, for_beta


@jit
def _store_sums(
    sums: np.ndarray, index: int, for_alpha: Any, for_beta: Any, half_turns: Any, gain: Any, beta: Any, log: bool
) -> None:
    sums[index] = 2 * gain * for_alpha * (np.pi * half_turns if log else 1)
    sums[len(sums) // 2 + index] = -gain * for_beta * (np.exp(np.float64(beta)) if log else 1) * gain


@jit
def _plain(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray, alpha: np.ndarray, beta: np.ndarray,
) -> None:  # fmt: skip
    (channels, length), h, u = layout[:2], np.empty(tile, f32), np.empty(tile, f32)
    for index in range(first, last):
        row, out, start, half_turns, gain = locate(index, tile, layout, x, dx, alpha, beta, log)
        count, number = len(out), index // -(-length // tile)
        widen(row[start : start + count], u)
        widen(grad[number * length + start :][:count], h)
        for_alpha, for_beta = _samples(h[:count], u, half_turns, gain)
        _store_sums(sums, index, for_alpha, for_beta, half_turns, gain, beta[number % channels], log)
        for i in range(count):
            store(out, i, h[i])


@summing
def _pairs(
    x: np.ndarray, g: np.ndarray, odd: np.ndarray, even: np.ndarray, first: int, last: int,
    taps: tuple[Any, ...], half_turns: Any, gain: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """The same for the upsampled signal. In one loop, the filters' loads overlap with the sine's arithmetic."""
    x, g, odd, even = x[first:], g[first:], odd[first:], even[first:]
    (up_odd, up_even, down_odd, down_even), for_alpha, for_beta = taps, f32(0), f32(0)
    for i in range(last - first):
        u, v, h, k = dot(x, i, up_odd), dot(x, i, up_even), dot(g, i, down_odd), dot(g, i, down_even)
        odd[i], a, b = _through_snake(h, u, half_turns, gain)
        even[i], c, d = _through_snake(k, v, half_turns, gain)
        for_alpha, for_beta = for_alpha + (a + c), for_beta + (b + d)
    return for_alpha, for_beta


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray,
    alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    (channels, length), room, up = layout[:2], tile + 48, up + up
    for_x, for_g, odd, even = np.zeros(room, f32), np.zeros(room, f32), np.empty(room, f32), np.empty(room, f32)
    taps = every_other(up, 10, -2), every_other(up, 11, -2), every_other(down, 10, -2), every_other(down, 11, -2)
    up_odd, up_even = every_other(up, 0, 2), every_other(up, 1, 2)
    for index in range(first, last):
        row, out, start, half_turns, gain = locate(index, tile, layout, x, dx, alpha, beta, log)
        count, left, number = len(out), length - start, index // -(-length // tile)
        inputs = window(row, start, count, count + 5, for_x)
        g = window(grad[number * length :][:length], start, count, count + 5, for_g)
        if start == 0:  # outside its row, the gradient is zero
            for_g[:5] = 0
        if left < count + 5:
            for_g[left + 5 : count + 10] = 0

        # odd[i] and even[i] are for samples 2p − 1 and 2p, p = start + i − 2. A neighbour's pairs are in its own sums.
        own = 2 if start else 3
        _pairs(inputs, g, odd, even, 0, own, taps, half_turns, gain)
        for_alpha, for_beta = _pairs(inputs, g, odd, even, own, count + 2, taps, half_turns, gain)
        _pairs(inputs, g, odd, even, count + 2, count + 5, taps, half_turns, gain)

        # The first and last activated samples get what their copies got.
        if start == 0:
            h = g[5] * down[:6].sum() + g[6] * down[:4].sum() + g[7] * down[:2].sum()
            even[2], a, b = _through_snake(h, dot(inputs, 2, taps[1]), half_turns, gain)
            for_alpha, for_beta = for_alpha + a, for_beta + b
            odd[:3] = even[:2] = 0
        if left < count + 3:
            h = g[left + 2] * down[10:].sum() + g[left + 3] * down[8:].sum() + g[left + 4] * down[6:].sum()
            odd[left + 2], a, b = _through_snake(h, dot(inputs, left + 2, taps[0]), half_turns, gain)
            if left == count:
                for_alpha, for_beta = for_alpha + a, for_beta + b
            odd[left + 3 : count + 5] = even[left + 2 : count + 5] = 0
        _store_sums(sums, index, for_alpha, for_beta, half_turns, gain, beta[number % channels], log)

        # So do the first and last samples of x.
        for i in range(count):
            store(out, i, dot(odd, i, up_odd) + dot(even, i, up_even))
        for i in (0, count - 1):
            if start + i == 0 or i == left - 1:
                store(out, i, _with_its_copies(odd[i:], even[i:], up, start + i == 0, i == left - 1))


@jit
def _with_its_copies(odd: np.ndarray, even: np.ndarray, up: np.ndarray, first: bool, last: bool) -> Any:
    """The gradient of an edge sample of x. Its copies meet the other taps of the same parity."""
    total = f32(0)
    for j in range(6):
        for k in range(0 if last else j, 6 if first else j + 1):
            total += up[2 * k] * odd[j] + up[2 * k + 1] * even[j]
    return total


def fill(grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Tensor:
    """Write dx, and return the shares of dα and dβ: [2, batch, channels, parts]. All tensors are contiguous."""
    batch, channels, length = x.shape
    tile = hints["tile"]
    sums = x.new_empty((2, batch, channels, -(-length // tile)), dtype=torch.float32)
    layout, kernel = (
        (channels, length, *(channels * length, length) * 2),
        _plain if len(parameters) == 2 else _polyphase,
    )
    arrays = map(flat, (grad, x, dx, sums, *(parameter.float() for parameter in parameters)))
    in_parallel(kernel, sums.numel() // 2, x.numel(), tile, layout, log_scale, *arrays)
    return sums
