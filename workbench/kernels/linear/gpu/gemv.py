"""GEMV (matrix-vector product) in Triton, with an optional LayerNorm prologue and a fused epilogue.

Each weight is used once, so the kernel is memory-bound. A program computes a few outputs for one row of x. It issues
all of its weight loads before any arithmetic, so it pays the memory latency only once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch, supports_pdl, warp_size
from ..._common.triton_utils import pdl_wait
from ..._common.validation import Config
from .. import reference

EPSILON = tl.constexpr(reference.EPSILON)
_MAX_CHUNKS = 8  # in flight at once; more would not fit in registers


@triton.jit
def activate(y: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """`kind` is an index into reference.ACTIVATIONS."""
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
def _layer_norm(
    xs: tl.tuple, gains: tl.tuple, shifts: tl.tuple, k: tl.tensor,
    K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """LayerNorm of a whole row. Every program recomputes it, which is cheaper than a separate launch."""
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
        result += ((xs[i] - mean) * scale * gains[i].to(tl.float32) + shifts[i].to(tl.float32),)
    return result


@triton.jit
def gemv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, bias_ptr: tl.tensor,
    residual_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.int32, outputs: tl.int32, has_bias: tl.int32,
    activation: tl.int32, has_residual: tl.int32, K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
    OUTPUTS: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Neighbouring programs use the same weights for different rows of x, so all but the first hit the L2 cache."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    n = (tl.program_id(0) // rows).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    w_ptr += tl.minimum(n, outputs - 1)[:, None] * K
    bias = tl.load(bias_ptr + n, mask=n < outputs * has_bias, other=0).to(dtype)
    residual = tl.zeros([OUTPUTS], dtype)

    sums = tl.zeros([OUTPUTS, CHUNK], tl.float32)
    for start in range(0, K, CHUNKS * CHUNK):
        k = start + tl.arange(0, CHUNK)[None, :]
        weights = ()
        xs = ()
        gains = ()
        shifts = ()
        for i in tl.static_range(CHUNKS):
            weights += (tl.load(w_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
            if NORM:
                gains += (tl.load(norm_weight_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
                shifts += (tl.load(norm_bias_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
        pdl_wait(USE_PDL)
        residual = tl.load(residual_ptr + row * outputs + n, mask=n < outputs * has_residual, other=0)
        for i in tl.static_range(CHUNKS):
            xs += (tl.load(x_ptr + row * K + k + i * CHUNK, mask=k + i * CHUNK < K, other=0).to(tl.float32),)
        if NORM:
            xs = _layer_norm(xs, gains, shifts, k, K, CHUNKS, CHUNK)
        for i in tl.static_range(CHUNKS):
            sums += weights[i].to(dtype).to(tl.float32) * xs[i]

    y = activate(tl.sum(sums, 1) + bias.to(tl.float32), activation) + residual.to(tl.float32)
    tl.store(y_ptr + row * outputs + n, y, mask=n < outputs)


def make_launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool = False,
) -> Launch:  # fmt: skip
    """All tensors are contiguous."""
    outputs, inputs = weight.shape
    rows, chunk = y.numel() // outputs, 8 * config["warps"] * warp_size(x.device)
    chunks = cdiv(inputs, chunk)
    passes = cdiv(chunks, _MAX_CHUNKS)
    if norm and passes > 1:  # the fused LayerNorm needs the whole row in registers
        x, norm = torch.layer_norm(x, (inputs,), *norm, reference.EPSILON), None
    use_pdl = use_pdl and supports_pdl(x.device)
    vectorised = (x, weight, *(norm or (x, x)))
    tensors = (*vectorised, weight if bias is None else bias, y if residual is None else residual, y)
    kind = list(reference.ACTIVATIONS).index(activation)
    scalars = (rows, outputs, int(bias is not None), kind, int(residual is not None))
    constants = (inputs, cdiv(chunks, passes), chunk, config["outputs"], norm is not None, use_pdl)
    aligned = () if any(tensor.data_ptr() % 16 for tensor in vectorised) else (0, 1, 2, 3)
    grid = rows * cdiv(outputs, config["outputs"])
    return Launch(gemv_kernel, grid, tensors, scalars, constants, config["warps"], aligned, use_pdl)
