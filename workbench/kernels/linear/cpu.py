"""GEMV in Numba, with an optional LayerNorm before it and a fused epilogue.

A few rows of x stay in the L1 cache while the weight streams past them once, four of its rows at a time.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import FLOAT16, FLOAT32, array_at, launch
from .._common.numba_utils import CONVERTS_FLOAT16, jit, jit_reduction, load, prefetch, store
from .._common.validation import Config
from .reference import ACTIVATIONS, EPSILON

_OUTPUTS = 4
_KINDS = {name: index for index, name in enumerate(ACTIVATIONS)}


@jit_reduction
def layer_norm_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    size, x_at, gain_at, shift_at, y_at = arguments[:5]
    gain, shift = array_at(gain_at, 0, size, FLOAT32), array_at(shift_at, 0, size, FLOAT32)
    for row in range(first, last):
        x, y, total, squares = array_at(x_at, row, size, FLOAT32), array_at(y_at, row, size, FLOAT32), f32(0), f32(0)
        for k in range(size):
            total += x[k]
        mean = total / f32(size)
        for k in range(size):
            squares += (x[k] - mean) * (x[k] - mean)
        scale = f32(1 / math.sqrt(squares / size + EPSILON))
        for k in range(size):
            y[k] = (x[k] - mean) * scale * gain[k] + shift[k]


@jit_reduction
def _one_row(w: tuple[np.ndarray, ...], x: np.ndarray) -> tuple[Any, ...]:
    a = b = c = d = f32(0)
    for k in range(len(x)):
        v = x[k]
        a, b, c, d = a + load(w[0], k) * v, b + load(w[1], k) * v, c + load(w[2], k) * v, d + load(w[3], k) * v
    return a, b, c, d


@jit_reduction
def _three_rows(w: tuple[np.ndarray, ...], x0: np.ndarray, x1: np.ndarray, x2: np.ndarray) -> tuple[Any, ...]:
    """Return the products of three rows of x with four rows of the weight.

    The twelve sums fill AVX2's registers, and each loaded weight is used in three of them.
    """
    a0 = b0 = c0 = d0 = a1 = b1 = c1 = d1 = a2 = b2 = c2 = d2 = f32(0)
    for k in range(len(x0)):
        u, v, t = x0[k], x1[k], x2[k]
        a, b, c, d = load(w[0], k), load(w[1], k), load(w[2], k), load(w[3], k)
        a0, a1, a2 = a0 + a * u, a1 + a * v, a2 + a * t
        b0, b1, b2 = b0 + b * u, b1 + b * v, b2 + b * t
        c0, c1, c2 = c0 + c * u, c1 + c * v, c2 + c * t
        d0, d1, d2 = d0 + d * u, d1 + d * v, d2 + d * t
    return (a0, b0, c0, d0), (a1, b1, c1, d1), (a2, b2, c2, d2)


@jit
def _products(
    first: int, last: int, rows: int, inputs: int, outputs: int, at: tuple[int, ...], like: Any, size: int
) -> None:
    """Compute blocks `first` to `last` of x @ weight.T. The weight's items have the type of `like`, and `size` bytes.

    A block that runs past the last row repeats that row, and so stores the same values twice.
    """
    (x_at, w_at, y_at), block_bytes, passes = at, _OUTPUTS * inputs * size, cdiv(rows, 3)
    # Prefetch the next block if a weight row is under 4 KB or is read more than twice. Otherwise the CPU does it.
    prefetched = block_bytes if inputs * size < 4096 or passes > 2 else 0
    for block in range(first, last):
        n0 = block * _OUTPUTS
        n1, n2, n3 = min(n0 + 1, outputs - 1), min(n0 + 2, outputs - 1), min(n0 + 3, outputs - 1)
        w = (
            array_at(w_at, n0, inputs, like), array_at(w_at, n1, inputs, like),
            array_at(w_at, n2, inputs, like), array_at(w_at, n3, inputs, like),
        )  # fmt: skip
        for part in range(passes):
            for offset in range(part * 64, prefetched, passes * 64):
                prefetch(w_at + (block + 1) * block_bytes + offset)
            r0 = 3 * part
            x, y = array_at(x_at, r0, inputs, FLOAT32), array_at(y_at, r0, outputs, FLOAT32)
            if r0 + 1 == rows:
                y[n0], y[n1], y[n2], y[n3] = _one_row(w, x)
            else:
                r2 = min(r0 + 2, rows - 1)
                sums = _three_rows(w, x, array_at(x_at, r0 + 1, inputs, FLOAT32), array_at(x_at, r2, inputs, FLOAT32))
                y1, y2 = array_at(y_at, r0 + 1, outputs, FLOAT32), array_at(y_at, r2, outputs, FLOAT32)
                y[n0], y[n1], y[n2], y[n3] = sums[0]
                y1[n0], y1[n1], y1[n2], y1[n3] = sums[1]
                y2[n0], y2[n1], y2[n2], y2[n3] = sums[2]


@jit
def _activation(y: Any, kind: int) -> Any:
    """Apply the activation whose index in reference.ACTIVATIONS is `kind`."""
    if kind == 1:
        return f32(0) if y < 0 else y
    if kind == 2:
        return f32(0.5) * y * (f32(1) + math.erf(y * f32(0.7071067811865476)))
    if kind == 3:  # (1 + tanh u) / 2 = sigmoid 2u
        return y / (f32(1) + math.exp(f32(-1.5957691216057308) * (y + f32(0.044715) * y * y * y)))
    return y / (f32(1) + math.exp(-y)) if kind == 4 else y


@jit
def gemv_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    rows, inputs, outputs, kind, half, x_at, w_at, bias_at, residual_at, y_at = arguments[:10]
    if half:
        _products(first, last, rows, inputs, outputs, (x_at, w_at, y_at), FLOAT16, np.int64(2))
    else:
        _products(first, last, rows, inputs, outputs, (x_at, w_at, y_at), FLOAT32, np.int64(4))
    bias = array_at(bias_at, 0, outputs, FLOAT32)
    for row in range(rows if kind or bias_at or residual_at else 0):
        y, residual = array_at(y_at, row, outputs, FLOAT32), array_at(residual_at, row, outputs, FLOAT32)
        for n in range(first * _OUTPUTS, min(last * _OUTPUTS, outputs)):
            y[n] = _activation(y[n] + (bias[n] if bias_at else f32(0)), kind) + (residual[n] if residual_at else f32(0))


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool,
) -> None:  # fmt: skip
    """Write the layer's result to y. All tensors are contiguous.

    The kernels take float32, and also a weight in float16, so other types are converted.
    """
    (outputs, inputs), dtype, rows = weight.shape, x.dtype, y.numel() // len(weight)
    weight = weight if dtype == torch.float32 else weight.to(dtype)
    half, x, out = weight.dtype == torch.float16, x.float(), y.float()
    if norm:
        x, original = torch.empty_like(x), x
        launch("layer_norm", layer_norm_kernel, rows, x.numel(), inputs, original, *map(Tensor.float, norm), x)
    bias, residual = (each if each is None else each.to(dtype).float() for each in (bias, residual))
    sizes = rows, inputs, outputs, _KINDS[activation], half
    tensors = x, weight if half else weight.float(), bias, residual, out
    launch("linear", gemv_kernel, cdiv(outputs, _OUTPUTS), weight.numel() * cdiv(rows, 3), *sizes, *tensors)
    if out is not y:
        y.copy_(out)


@jit
def _narrow_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    size, source_at, target_at, inexact_at = arguments
    inexact = array_at(inexact_at, 0, 1, FLOAT32)
    for row in range(first, last):
        if inexact[0]:
            return
        source = array_at(source_at, row, size, FLOAT32)
        target = array_at(target_at, row, size, FLOAT16)
        differs = False
        for k in range(size):
            store(target, k, source[k])
            differs |= load(target, k) != source[k]
        if differs:
            inexact[0] = 1


def narrow_exactly(weight: Tensor, half: Tensor) -> bool:
    """Copy a float32 matrix to float16. Return False if that changes a value, or if this CPU widens float16 slowly."""
    inexact = weight.new_full((1,), not CONVERTS_FLOAT16)
    launch("narrow", _narrow_kernel, len(weight), weight.numel(), weight.shape[1], weight, half, inexact)
    return not inexact.item()
