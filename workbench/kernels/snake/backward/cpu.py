"""The backward pass in Numba: the method of `gpu.py`, on tiles that stay in the cache."""

from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from ...hints import Config
from ...host import flat, in_parallel, jit, store, summing
from ..cpu import Layout, dot, every_other, locate, phase_and_sine, widen, window
from ..reference import COSINE

C0, C1, C2, C3, C4 = map(f32, COSINE)


@jit
def _terms(h: Any, u: Any, half_turns: Any) -> tuple[Any, Any]:
    """h sin(αu) cos(αu), and h sin²(αu)."""
    r, q, sine_over_r = phase_and_sine(u, half_turns)
    scaled = h * (r * sine_over_r)
    return scaled * (C0 + q * (C1 + q * (C2 + q * (C3 + q * C4)))), scaled * (r * sine_over_r)


@summing
def _through_snake(h: np.ndarray, u: np.ndarray, half_turns: Any, gain: Any) -> tuple[Any, Any]:
    """Turn h into the gradient of u. Returns the sums for dα and dβ, but for their constant factors."""
    steepness, for_alpha, for_beta = f32(2 * np.pi) * half_turns * gain, f32(0), f32(0)
    for i in range(len(h)):
        wave, square = _terms(h[i], u[i], half_turns)
        h[i] += steepness * wave
        for_alpha += wave * u[i]
        for_beta += square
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
        for_alpha, for_beta = _through_snake(h[:count], u, half_turns, gain)
        _store_sums(sums, index, for_alpha, for_beta, half_turns, gain, beta[number % channels], log)
        for i in range(count):
            store(out, i, h[i])


@jit
def _interpolate(signal: np.ndarray, taps: np.ndarray, pairs: int, odd: np.ndarray, even: np.ndarray) -> None:
    for_odd, for_even = every_other(taps, 10, -2), every_other(taps, 11, -2)
    for i in range(pairs):
        odd[i], even[i] = dot(signal, i, for_odd), dot(signal, i, for_even)


@jit
def _polyphase(
    first: int, last: int, tile: int, layout: Layout, log: bool,
    grad: np.ndarray, x: np.ndarray, dx: np.ndarray, sums: np.ndarray,
    alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    (channels, length), room, up = layout[:2], tile + 48, up + up
    buffer, u_odd, u_even = np.zeros(room, f32), np.empty(room, f32), np.empty(room, f32)
    odd, even = np.empty(room, f32), np.empty(room, f32)
    up_odd, up_even = every_other(up, 0, 2), every_other(up, 1, 2)
    for index in range(first, last):
        row, out, start, half_turns, gain = locate(index, tile, layout, x, dx, alpha, beta, log)
        count, left, number = len(out), length - start, index // -(-length // tile)
        pairs = (count + 5 + 31) // 32 * 32

        # Item i of each array is sample 2p − 1 or 2p, for p = start + i − 2. Outside its row, the gradient is zero.
        _interpolate(window(row, start, count, pairs, buffer), up, pairs, u_odd, u_even)
        g = window(grad[number * length :][:length], start, count, pairs, buffer)
        if start == 0:
            buffer[:5] = 0
        if left < count + 5:
            buffer[left + 5 : count + 10] = 0
        _interpolate(g, down, pairs, odd, even)

        # The first and last activated samples get what their copies got.
        if start == 0:
            even[2] += odd[0] + even[0] + odd[1] + even[1] + odd[2]
            odd[:3] = even[:2] = 0
        if left < count + 3:
            odd[left + 2] += _spilled(g[left + 2 :], down)
            odd[left + 3 : count + 5] = even[left + 2 : count + 5] = 0

        # The tile's own samples count in its sums. The five on each side are its neighbours'.
        for_alpha, for_beta = f32(0), f32(0)
        for h, u, own in ((odd, u_odd, 3), (even, u_even, 2)):
            _through_snake(h[:own], u, half_turns, gain)
            _through_snake(h[own + count : count + 5], u[own + count :], half_turns, gain)
            a, b = _through_snake(h[own : own + count], u[own:], half_turns, gain)
            for_alpha, for_beta = for_alpha + a, for_beta + b
        _store_sums(sums, index, for_alpha, for_beta, half_turns, gain, beta[number % channels], log)

        # So do the first and last samples of x.
        for i in range(count):
            store(out, i, dot(odd, i, up_odd) + dot(even, i, up_even))
        for i in (0, count - 1):
            if start + i == 0 or i == left - 1:
                store(out, i, _with_its_copies(odd[i:], even[i:], up, start + i == 0, i == left - 1))


@jit
def _spilled(g: np.ndarray, down: np.ndarray) -> Any:
    """What the last three outputs, whose gradients are g, pass to the copies of the last activated sample."""
    return g[0] * down[11] + g[1] * down[9:12].sum() + g[2] * down[7:12].sum()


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
