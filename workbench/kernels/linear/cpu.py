"""GEMV in Numba, with a fused epilogue.

A few rows of x stay in the L1 cache while the weight streams past them once, four of its rows at a time. A decode step
makes dozens of these calls, so tensors are passed as addresses, which costs far less than making arrays of them.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import (
    CONVERTS_FLOAT16,
    address_of,
    array_at,
    example_of,
    jit,
    jit_reduction,
    load,
    parallel_for,
    prefetch,
    store,
)
from .._common.validation import Config
from . import reference

_OUTPUTS = 4
_FLOAT32, _FLOAT16 = example_of(torch.float32), example_of(torch.float16)


@jit_reduction
def _one_row(w0: np.ndarray, w1: np.ndarray, w2: np.ndarray, w3: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    a = b = c = d = f32(0)
    for k in range(len(x)):
        v = x[k]
        a, b, c, d = a + load(w0, k) * v, b + load(w1, k) * v, c + load(w2, k) * v, d + load(w3, k) * v
    out[0], out[1], out[2], out[3] = a, b, c, d


@jit_reduction
def _three_rows(
    w0: np.ndarray, w1: np.ndarray, w2: np.ndarray, w3: np.ndarray, x0: np.ndarray, x1: np.ndarray, x2: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Twelve sums fill AVX2's registers, and each weight is loaded once for three of them."""
    a0 = b0 = c0 = d0 = a1 = b1 = c1 = d1 = a2 = b2 = c2 = d2 = f32(0)
    for k in range(len(x0)):
        u, v, w = x0[k], x1[k], x2[k]
        a, b, c, d = load(w0, k), load(w1, k), load(w2, k), load(w3, k)
        a0, a1, a2 = a0 + a * u, a1 + a * v, a2 + a * w
        b0, b1, b2 = b0 + b * u, b1 + b * v, b2 + b * w
        c0, c1, c2 = c0 + c * u, c1 + c * v, c2 + c * w
        d0, d1, d2 = d0 + d * u, d1 + d * v, d2 + d * w
    for index, total in enumerate((a0, b0, c0, d0, a1, b1, c1, d1, a2, b2, c2, d2)):
        out[index] = total


@jit
def _activation(y: Any, kind: int) -> Any:
    """`kind` is an index into reference.ACTIVATIONS."""
    if kind == 1:
        return f32(0) if y < 0 else y
    if kind == 2:
        return f32(0.5) * y * (f32(1) + math.erf(y * f32(0.7071067811865476)))
    if kind == 3:  # (1 + tanh u) / 2 = sigmoid 2u
        return y / (f32(1) + math.exp(f32(-1.5957691216057308) * (y + f32(0.044715) * y * y * y)))
    return y / (f32(1) + math.exp(-y)) if kind == 4 else y


@jit
def _gemv(
    first: int, last: int, rows: int, inputs: int, outputs: int, kind: int, weight_type: np.ndarray,
    x_at: int, w_at: int, bias_at: int, residual_at: int, y_at: int,
) -> None:  # fmt: skip
    """An address of 0 means that there is no such tensor. Rows past the last repeat it, and are not stored."""
    sums, y = np.empty(cdiv(rows, 3) * 3 * _OUTPUTS, f32), array_at(y_at, 0, rows * outputs, _FLOAT32)
    bias, residual = array_at(bias_at, 0, outputs, _FLOAT32), array_at(residual_at, 0, rows * outputs, _FLOAT32)
    block_bytes = _OUTPUTS * inputs * weight_type.itemsize
    for n in range(first * _OUTPUTS, last * _OUTPUTS, _OUTPUTS):
        w0 = array_at(w_at, n, inputs, weight_type)
        w1 = array_at(w_at, min(n + 1, outputs - 1), inputs, weight_type)
        w2 = array_at(w_at, min(n + 2, outputs - 1), inputs, weight_type)
        w3 = array_at(w_at, min(n + 3, outputs - 1), inputs, weight_type)
        for row in range(0, rows, 3):
            for offset in range(row // 3 * 64, block_bytes, cdiv(rows, 3) * 64):  # or memory would idle as we multiply
                prefetch(w_at + (n // _OUTPUTS + 1) * block_bytes + offset)
            x0, out = array_at(x_at, row, inputs, _FLOAT32), sums[row * _OUTPUTS :]
            if row + 1 == rows:
                _one_row(w0, w1, w2, w3, x0, out)
            else:
                x1, x2 = (
                    array_at(x_at, row + 1, inputs, _FLOAT32),
                    array_at(x_at, min(row + 2, rows - 1), inputs, _FLOAT32),
                )
                _three_rows(w0, w1, w2, w3, x0, x1, x2, out)
        for row in range(rows):
            for column in range(n, min(n + _OUTPUTS, outputs)):
                value = _activation(sums[row * _OUTPUTS + column - n] + (bias[column] if bias_at else f32(0)), kind)
                y[row * outputs + column] = value + (residual[row * outputs + column] if residual_at else f32(0))


_KINDS = {name: index for index, name in enumerate(reference.ACTIVATIONS)}


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool = False,
) -> None:  # fmt: skip
    """All tensors are contiguous. A weight in half precision is widened as it is read."""
    (outputs, inputs), out = weight.shape, y
    if norm:
        x = torch.layer_norm(x, (inputs,), *norm, reference.EPSILON)
    if (dtype := x.dtype) != torch.float32:
        x, weight, out = x.float(), weight.to(dtype), torch.empty_like(y, dtype=torch.float32)
        residual = residual if residual is None else residual.float()
    if bias is not None and not bias.dtype == dtype == torch.float32:
        bias = bias.to(dtype).float()
    rows = y.numel() // outputs
    sizes = rows, inputs, outputs, _KINDS[activation], example_of(weight.dtype)
    addresses = map(address_of, (x, weight, bias, residual, out))
    parallel_for(
        "linear", _gemv, cdiv(outputs, _OUTPUTS), outputs * inputs * cdiv(rows, 3), *sizes, *addresses, openmp=True
    )
    if out is not y:
        y.copy_(out)


@jit
def _narrow(first: int, last: int, size: int, source_at: int, target_at: int, inexact: np.ndarray) -> None:
    for row in range(first, last if not inexact[0] else first):
        source, target, differs = (
            array_at(source_at, row, size, _FLOAT32),
            array_at(target_at, row, size, _FLOAT16),
            False,
        )
        for k in range(size):
            store(target, k, source[k])
            differs |= load(target, k) != source[k]
        if differs:
            inexact[0] = True
            return


def narrow_exactly(weight: Tensor, half: Tensor) -> bool:
    """Copies a float32 matrix to float16. False if that would change a value, or if this CPU is slow to widen it."""
    inexact, addresses = np.full(1, not CONVERTS_FLOAT16), map(address_of, (weight, half))
    parallel_for("narrow", _narrow, len(weight), weight.numel(), weight.shape[1], *addresses, inexact, openmp=True)
    return not inexact[0]
