"""The linear layer in Numba, with an optional LayerNorm before it and a fused epilogue.

A few rows of x stay in the L1 cache while the weight streams past them, four of its rows at a time. With more rows, a
tile's part of the weight stays in the L2 cache, and streams past each group of them. That is a little slower than the
convolution's GEMM, but needs no packed weight, which would have to be made again for each call.
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import FLOAT16, FLOAT32, address, array_at, copy, itemsize_of, launch, scratch
from .._common.numba_utils import CONVERTS_FLOAT16, CPU_FEATURES, jit, jit_inline, jit_reduction, load, prefetch, store
from .._common.validation import Config
from ..conv.cpu.epilogue import gelu
from ..conv.cpu.microkernel import LANES
from .dot_products import MAX_ROWS, OUTPUTS, add_dot_products
from .reference import ACTIVATIONS, EPSILON

# Whether the kernel is faster than PyTorch's BLAS at any number of rows. MKL uses AVX-512 only on Intel's CPUs, so on a
# Zen 5 it is half as fast. Only AMD's CPUs have SSE4a.
BEATS_BLAS = {"+avx512f", "+sse4a"} <= {*CPU_FEATURES} and torch.backends.mkl.is_available()
_TILE_ROWS = 192
_MANY_ROWS = 65  # from here on, the time goes to arithmetic and not to reading the weight
_BLOCK_K = 512  # inputs per pass, so that a group of rows of x fits the L1 cache
_AHEAD = 8192  # how many bytes ahead the weight is prefetched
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


@jit_inline
def _add(source_at: int, target_at: int, size: int) -> None:
    source, target = array_at(source_at, 0, size, FLOAT32), array_at(target_at, 0, size, FLOAT32)
    for i in range(size):
        target[i] += source[i]


@register_jitable
def _tile_outputs(rows: int) -> int:
    """Return a tile's width. Many rows need wide tiles to reuse x, and few need narrow ones to fill the threads."""
    return 16 * min(cdiv(rows, 3), 8)


@jit_inline
def _prefetch_lines(at: int, stride: int, count: int) -> None:
    for index in range(count):
        prefetch(at + index * stride)


@jit
def _products(
    like: Any, x_at: int, rows: int, inputs: int, w_at: int, outputs: int, sums_at: int, pitch: int, copy_at: int
) -> None:
    """Add x @ weight.T to the sums [rows, pitch]. The weight's items have the type of `like`.

    Unless `copy_at` is 0, each block of the weight is read from a copy there. A block that runs past the weight's last
    row repeats that row.
    """
    groups, size, last = cdiv(rows, MAX_ROWS), itemsize_of(like), outputs - 1
    block_k = _BLOCK_K if groups > 1 or copy_at else max(inputs, 1)
    for k in range(0, inputs, block_k):
        at, stride, depth = w_at + k * size, inputs * size, min(block_k, inputs - k)
        next_block = at + depth * size if k + depth < inputs else w_at + outputs * stride
        if copy_at:
            for n in range(outputs):
                copy(like, at + n * stride, copy_at + n * _BLOCK_K * size, depth)
            at, stride = copy_at, _BLOCK_K * size
        for group in range(groups):
            row = group * rows // groups
            count, x = (group + 1) * rows // groups - row, x_at + 4 * (row * inputs + k)
            # The first group prefetches the rows that follow, unless they are so long that the CPU does it in time.
            streams = not (group or copy_at) and (stride < 4096 or groups > 1)
            for n in range(0, outputs, OUTPUTS):
                ahead = w_at + n * stride + OUTPUTS * k * size + max(_AHEAD, OUTPUTS * stride)
                if rows >= _MANY_ROWS:  # fetch the next rows of x and the next block of the weight, a little at a time
                    _prefetch_lines(x + 4 * count * inputs + 64 * n // OUTPUTS, 4 * inputs, MAX_ROWS)
                    _prefetch_lines(next_block + n * inputs * size + 64 * group, inputs * size, OUTPUTS)
                weights = (
                    at + n * stride, at + min(n + 1, last) * stride,
                    at + min(n + 2, last) * stride, at + min(n + 3, last) * stride,
                )  # fmt: skip
                out = sums_at + 4 * (row * pitch + n)
                add_dot_products(like, count, x, inputs, weights, depth, out, pitch, ahead if streams else 0)


@jit
def _activate(values: np.ndarray, kind: int) -> None:
    """Apply in place the activation whose index in reference.ACTIVATIONS is `kind`."""
    if kind == 1:
        for i in range(len(values)):
            values[i] = f32(0) if values[i] < 0 else values[i]
    elif kind == 2:
        for i in range(len(values)):
            values[i] = f32(0) if values[i] < f32(-13) else gelu(values[i])  # `gelu` never underflows to 0
    elif kind:
        for i, y in enumerate(values):  # for the tanh form of GELU, (1 + tanh u) / 2 = sigmoid 2u
            u = y if kind == 4 else f32(1.5957691216057308) * (y + f32(0.044715) * y * y * y)
            values[i] = y / (f32(1) + math.exp(-u))


@jit
def gemv_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    """Compute a range of tiles of the result. It may overwrite the residual."""
    rows, inputs, outputs, kind, half, x_at, w_at, bias_at, residual_at, y_at = arguments[:10]
    pitch, size = _tile_outputs(rows), 2 if half else 4
    # A vector that spans two cache lines loads slowly, and transformers maps weights from a file at any offset.
    copies = rows >= _MANY_ROWS and (w_at | inputs * size) % (4 * LANES) != 0
    room, across = pitch * min(rows, _TILE_ROWS), cdiv(outputs, pitch)
    buffer = scratch(room + copies * pitch * _BLOCK_K)
    sums_at, copy_at = address(buffer), address(buffer) + 4 * room if copies else 0
    for tile in range(first, last):
        top, left = tile // across * _TILE_ROWS, tile % across * pitch
        height, width = min(_TILE_ROWS, rows - top), min(pitch, outputs - left)
        x, w = x_at + 4 * top * inputs, w_at + size * left * inputs
        sums = buffer[: height * pitch]
        sums[:] = 0
        if half:
            _products(FLOAT16, x, height, inputs, w, width, sums_at, pitch, copy_at)
        else:
            _products(FLOAT32, x, height, inputs, w, width, sums_at, pitch, copy_at)
        for row in range(height if bias_at else 0):
            _add(bias_at + 4 * left, sums_at + 4 * row * pitch, width)
        _activate(sums, kind)
        for row in range(height):
            own, offset = sums_at + 4 * row * pitch, 4 * ((top + row) * outputs + left)
            if residual_at:
                _add(residual_at + offset, own, width)
            copy(FLOAT32, own, y_at + offset, width)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool,
) -> None:  # fmt: skip
    """Write the layer's result to y. All tensors are contiguous.

    The kernels take float32, and also a weight in float16, so other types are converted.
    """
    (outputs, inputs), dtype, rows = weight.shape, x.dtype, y.numel() // len(weight)
    weight = weight if dtype == torch.float32 else weight.to(dtype)
    half, x, out = weight.dtype == torch.float16 and CONVERTS_FLOAT16, x.float(), y.float()
    if norm:
        x, original = torch.empty_like(x), x
        launch("layer_norm", layer_norm_kernel, rows, x.numel(), inputs, original, *map(Tensor.float, norm), x)
    bias, residual = (each if each is None else each.to(dtype).float() for each in (bias, residual))
    sizes = rows, inputs, outputs, _KINDS[activation], half
    tensors = x, weight if half else weight.float(), bias, residual, out
    tiles = cdiv(rows, _TILE_ROWS) * cdiv(outputs, _tile_outputs(rows))
    launch("linear", gemv_kernel, tiles, weight.numel() * cdiv(rows, 3), *sizes, *tensors)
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
