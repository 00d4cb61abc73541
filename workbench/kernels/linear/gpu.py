"""The matrix-vector product in Triton.

Each weight is used once, so the time is that of reading them. A program takes a few rows of the weight for one row of
x, and asks for all of them before it computes anything, so that it waits for memory once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch, can_start_early, lanes_a_warp
from .._common.triton_utils import wait_for_inputs
from .._common.validation import Config
from . import reference

EPSILON = tl.constexpr(reference.EPSILON)
_MOST_CHUNKS = 8  # in flight at once; more would not fit in registers


@triton.jit
def _activated(y: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """`kind` is a place in ACTIVATIONS."""
    if kind == 1:
        y = tl.where(y < 0, 0.0, y)
    elif kind == 2:
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif kind == 3:  # (1 + tanh u) / 2 = sigmoid 2u
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif kind == 4:
        y = y / (1 + tl.exp(-y))
    return y


@triton.jit
def _normalised(
    xs: tl.tuple, GAIN: tl.tensor, SHIFT: tl.tensor, k: tl.tensor,
    K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """LayerNorm of a whole row. Every program does it again, which costs less than a launch."""
    total = xs[0]
    for i in tl.static_range(1, CHUNKS):
        total += xs[i]
    mean = tl.sum(total) / K
    squares = tl.zeros(total.shape, tl.float32)
    for i in tl.static_range(CHUNKS):
        centred = tl.where(k + i * CHUNK < K, xs[i] - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares) / K + EPSILON)
    result = ()
    for i in tl.static_range(CHUNKS):
        gain = tl.load(GAIN + k + i * CHUNK, mask=k + i * CHUNK < K, other=0).to(tl.float32)
        shift = tl.load(SHIFT + k + i * CHUNK, mask=k + i * CHUNK < K, other=0).to(tl.float32)
        result += ((xs[i] - mean) * scale * gain + shift,)
    return result


@triton.jit
def linear_kernel(
    X: tl.tensor, W: tl.tensor, GAIN: tl.tensor, SHIFT: tl.tensor, BIAS: tl.tensor, RESIDUAL: tl.tensor, Y: tl.tensor,
    rows: tl.int32, outputs: tl.int32, biased: tl.int32, activation: tl.int32, adds: tl.int32,
    K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr, OUTPUTS: tl.constexpr, NORM: tl.constexpr,
    EARLY: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs take the same weights for different rows, so all but the first find them in the cache.

    `biased` and `adds` are 1 if there is a bias or a residual, and else 0.
    """
    row = (tl.program_id(0) % rows).to(tl.int64)
    n = (tl.program_id(0) // rows).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    dtype: tl.constexpr = X.dtype.element_ty
    W += tl.minimum(n, outputs - 1)[:, None] * K
    bias = tl.load(BIAS + n, mask=n < outputs * biased, other=0).to(dtype)
    residual = tl.zeros([OUTPUTS], dtype)

    sums = tl.zeros([OUTPUTS, CHUNK], tl.float32)
    for start in range(0, K, CHUNKS * CHUNK):
        k = start + tl.arange(0, CHUNK)[None, :]
        weights = ()
        xs = ()
        for i in tl.static_range(CHUNKS):
            weights += (tl.load(W + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
        wait_for_inputs(EARLY)
        residual = tl.load(RESIDUAL + row * outputs + n, mask=n < outputs * adds, other=0)
        for i in tl.static_range(CHUNKS):
            xs += (tl.load(X + row * K + k + i * CHUNK, mask=k + i * CHUNK < K, other=0).to(tl.float32),)
        if NORM:
            xs = _normalised(xs, GAIN, SHIFT, k, K, CHUNKS, CHUNK)
        for i in tl.static_range(CHUNKS):
            sums += weights[i].to(dtype).to(tl.float32) * xs[i]

    y = _activated(tl.sum(sums, 1) + bias.to(tl.float32), activation) + residual.to(tl.float32)
    tl.store(Y + row * outputs + n, y, mask=n < outputs)


def plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, hints: Config, early: bool = False,
) -> Launch:  # fmt: skip
    """All tensors are contiguous."""
    outputs, inputs = weight.shape
    rows, chunk = y.numel() // outputs, 8 * hints["warps"] * lanes_a_warp(x.device)
    chunks = -(-inputs // chunk)
    passes = -(-chunks // _MOST_CHUNKS)
    if norm and passes > 1:  # the row must be whole in registers
        x, norm = torch.layer_norm(x, (inputs,), *norm, reference.EPSILON), None
    early = early and can_start_early(x.device)
    wide = (x, weight, *(norm or (x, x)))
    tensors = (*wide, weight if bias is None else bias, y if residual is None else residual, y)
    kind = list(reference.ACTIVATIONS).index(activation)
    integers = (rows, outputs, int(bias is not None), kind, int(residual is not None))
    constants = (inputs, -(-chunks // passes), chunk, hints["outputs"], norm is not None, early)
    aligned = () if any(tensor.data_ptr() % 16 for tensor in wide) else (0, 1, 2, 3)
    programs = rows * -(-outputs // hints["outputs"])
    return Launch(linear_kernel, programs, tensors, integers, constants, hints["warps"], aligned, early)
