"""Chooses between our kernels and the library's for each product of a layer, and the tiles of ours.

The rules come from a sweep on an H100, over the layers of three generators and three kinds of discriminator. cuDNN is
faster where a layer is wide. Ours win with groups or few channels, where the epilogue's pass over memory counts too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import runtime
from ..conv.tiling import has_tensor_cores
from .layer import Layer

_MAX_TAPS = 512


class Tiling(NamedTuple):
    block_m: int  # rows of the im2col matrix
    block_n: int  # output channels × fold
    block_k: int  # taps × input channels
    fold: int
    warps: int
    stages: int
    max_registers: int = 0
    part_n: int = 32
    at_once: int = 2
    ahead: int = 1


def needs_float32(weight: Sequence[int], multiply_adds: int) -> bool:
    """Return whether a layer is so thin or so small that cuDNN may give it full float32, though TF32 is allowed."""
    return min(weight[:2]) < 8 or multiply_adds < 2e8


def _has_kernel(weight: Sequence[int], layer: Layer, device: torch.device, dtype: torch.dtype, is_exact: bool) -> bool:
    suits_type = dtype != torch.float32 or runtime.convolutions_allow_tf32() or (is_exact and runtime.interpreting())
    is_depthwise = layer.groups > 1 and weight[1] == 1
    is_plain = min(max(layer.stride), max(layer.dilation)) == 1 and math.prod(weight[2:]) <= _MAX_TAPS
    return (has_tensor_cores(device) or runtime.interpreting()) and suits_type and is_plain and not is_depthwise


def owns_product(weight: Sequence[int], layer: Layer, device: torch.device, dtype: torch.dtype, is_exact: bool) -> bool:
    """Return whether our kernel computes this layer's result. The answer holds for its input's gradient too."""
    narrow, wide = sorted(weight[:2])
    is_faster = dtype == torch.float32 or layer.groups > 1 or narrow <= 32 or (wide <= 128 and not narrow % 64)
    return is_faster and _has_kernel(weight, layer, device, dtype, is_exact)


def owns_weight_gradient(
    weight: Sequence[int], layer: Layer, device: torch.device, dtype: torch.dtype, is_exact: bool
) -> bool:
    is_faster = dtype == torch.float32 or layer.groups > 1 or min(weight[:2]) <= 32 or max(weight[:2]) <= 64
    return is_faster and _has_kernel(weight, layer, device, dtype, is_exact)


def _fold(outputs: int, columns: int, weight: Sequence[int], layer: Layer, width: int) -> int:
    """Return how many outputs along W share a row, for at most this many columns."""
    fold = 1
    while 2 * fold * outputs <= columns and 8 * fold <= width and (outputs < 8 or 2 * fold < weight[-1] + 2):
        fold *= 2
    has_whole_phases = not (layer.transposed and fold % layer.stride[-1])
    return fold if layer.dilation[-1] == 1 and weight[-1] > 1 and has_whole_phases else 1


def _columns(count: int) -> int:
    return min(max(16, 1 << (count - 1).bit_length()), 128)


def product_tiling(weight: Sequence[int], layer: Layer, shape: Sequence[int], dtype: torch.dtype) -> Tiling:
    """Return the tiling for a result of this shape. `weight` is the flipped one if the layer is transposed."""
    outputs, is_half = weight[0] // layer.groups, dtype.itemsize == 2
    if (depth := math.prod(weight[1:])) <= 32:  # the loop has one step, and the epilogue takes the time
        return Tiling(128, min(_columns(outputs), 32), 16 if depth <= 16 else 32, 1, 4, 1)
    columns = 128 if weight[-1] > 16 else 16 if outputs < 8 else 64
    is_slower_folded = layer.transposed and not is_half and columns == 64
    fold = 1 if is_slower_folded else _fold(outputs, columns, weight, layer, shape[-1])
    block_n = _columns(fold * outputs)
    block_m, block_k = 128 if is_half else 64, 64 if is_half and block_n >= 64 else 32
    regs = {128: 128, 64: 168}.get(block_n, 0) * is_half
    return Tiling(block_m, block_n, block_k, fold, 8 if block_m * block_n > 8192 else 4, 3, regs, 16 if regs else 32)


def weight_gradient_tiling(weight: Sequence[int], layer: Layer, shape: Sequence[int], dtype: torch.dtype) -> Tiling:
    """Return the tiling for a result's gradient of this shape.

    In TF32 the loop is not pipelined: Triton would transpose the input as it loads it, four bytes at a time.
    """
    outputs, is_half = weight[0] // layer.groups, dtype.itemsize == 2
    if math.prod(weight[1:]) <= 32:
        return Tiling(64, _columns(outputs), 32, 1, 2 if outputs <= 32 else 4, 3, at_once=6 if outputs <= 32 else 3)
    columns = 4 if outputs == 1 else 128 if is_half else 64 if outputs <= 16 else 32
    block_n = _columns((fold := _fold(outputs, columns, weight, layer, shape[-1])) * outputs)
    block_m = 64 if is_half else 32
    return Tiling(
        block_m,
        block_n,
        128,
        fold,
        8 if block_n > 32 << is_half else 4,
        3 if is_half else 1,
        at_once=1 if block_n > 64 else 3,
    )
