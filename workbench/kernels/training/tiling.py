"""Chooses between our kernels and the library's for each product of a layer, and the tiles of ours.

The rules come from a sweep on an H100, over the layers of three generators and three kinds of discriminator. Where TF32
is allowed, ours take Scaled operands, and serve layers of any width. In half precision, cuDNN is faster where a layer
is wide. But it has no fast kernel for some dilated layers, and took 47 ms for one of DAC's, so those are always ours.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import runtime
from ..conv.tiling import has_tensor_cores
from .layer import Epilogue, Layer

_MAX_TAPS = 512  # even in a folded row. The kernel's division by the taps along W is exact only up to 1024
_MIN_VALUES = 66 * 128 * 128  # a large tile for half of an H100's multiprocessors. A smaller result gets smaller tiles


class Tiling(NamedTuple):
    block_m: int  # rows of the im2col matrix
    block_n: int  # output channels × fold
    block_k: int  # taps × input channels
    fold: int
    warps: int
    stages: int
    max_registers: int = 0


def needs_float32(weight: Sequence[int], multiply_adds: int) -> bool:
    """Return whether a layer is so thin or so small that cuDNN may give it full float32, though TF32 is allowed."""
    return min(weight[:2]) < 8 or multiply_adds < 2e8


def _has_kernel(weight: Sequence[int], layer: Layer, device: torch.device) -> bool:
    is_depthwise = layer.groups > 1 and weight[1] == 1
    is_plain = min(max(layer.stride), max(layer.dilation)) == 1 and math.prod(weight[2:]) <= _MAX_TAPS
    return (has_tensor_cores(device) or runtime.interpreting()) and is_plain and not is_depthwise


def suits_scaling(weight: Sequence[int], layer: Layer, device: torch.device) -> bool:
    """Return whether a float32 layer that needs only TF32's accuracy gets Scaled operands, and so our kernels."""
    return runtime.convolutions_allow_tf32() and _has_kernel(weight, layer, device)


def _is_faster(layer: Layer, dtype: torch.dtype, is_exact: bool, shape_suits_ours: bool) -> bool:
    if dtype == torch.float32:
        return is_exact and (runtime.convolutions_allow_tf32() or runtime.interpreting())
    return shape_suits_ours or layer.groups > 1 or max(layer.dilation) > 1


def owns_product(weight: Sequence[int], layer: Layer, device: torch.device, dtype: torch.dtype, is_exact: bool) -> bool:
    """Return whether our kernel computes this layer's result from plain operands, and its input's gradient too."""
    is_narrow = min(weight[:2]) <= 32 or min(weight[:2]) in (64, 128, 256)
    is_strided = max(layer.stride) > 1
    return _has_kernel(weight, layer, device) and _is_faster(layer, dtype, is_exact, is_narrow or is_strided)


def owns_weight_gradient(
    weight: Sequence[int], layer: Layer, device: torch.device, dtype: torch.dtype, is_exact: bool
) -> bool:
    is_narrow = min(weight[:2]) <= 32 or max(weight[:2]) <= 64
    return _has_kernel(weight, layer, device) and _is_faster(layer, dtype, is_exact, is_narrow)


def _fold(columns: int, weight: Sequence[int], layer: Layer, width: int) -> int:
    """Return how many outputs along W share a row, for at most this many columns."""
    fold, outputs = 1, weight[0] // layer.groups
    while 2 * fold * outputs <= columns and 8 * fold <= width and (outputs < 8 or 2 * fold < weight[-1] + 2):
        if math.prod(weight[2:-1]) * (weight[-1] + (2 * fold - 1) * layer.stride[-1]) > _MAX_TAPS:
            break
        fold *= 2
    has_whole_phases = not (layer.transposed and fold % layer.stride[-1])
    has_reuse = weight[-1] > (5 if _is_shallow(weight) else 1) and weight[1] < 256
    return fold if layer.dilation[-1] == 1 and has_reuse and has_whole_phases else 1


def _is_shallow(weight: Sequence[int]) -> bool:
    """Return whether a product's loop has one step, as with one input channel. The epilogue then takes the time."""
    return math.prod(weight[1:]) <= 32


def _columns(count: int) -> int:
    return min(max(16, 1 << (count - 1).bit_length()), 128)


def product_tiling(
    weight: Sequence[int], layer: Layer, y: Tensor, dtype: torch.dtype, epilogue: Epilogue, architecture: str
) -> Tiling:
    """Return the tiling for a result y, from operands of this type. `weight` is flipped if the layer is transposed."""
    outputs, is_half, is_hopper = weight[0] // layer.groups, dtype.itemsize == 2, architecture == "sm_90"
    if _is_shallow(weight):
        fold, block_k = _fold(64, weight, layer, y.shape[-1]), 16 if math.prod(weight[1:]) <= 16 else 32
        warps = 4 if is_hopper or fold == 1 else 8  # other cards hold the operands in registers too
        return Tiling(128, min(_columns(fold * outputs), 32 * fold), block_k, fold, warps, 1)
    fold = _fold(128 if weight[-1] > 16 else 16 if outputs < 8 else 64, weight, layer, y.shape[-1])
    if (block_n := _columns(fold * outputs)) == 16:
        return Tiling(64, 16, 64, fold, 4, 3)
    block_m = 64 if not is_half or (block_n == 128 and y.numel() < _MIN_VALUES) else 128
    tiling = Tiling(block_m, block_n, 64 if is_half and block_n >= 64 else 32, fold, 4, 3)
    if not is_hopper:
        return tiling._replace(warps=8 if block_m * block_n > 8192 else 4)
    if y.dtype == dtype or block_m == 64:
        return tiling
    # A float32 result's epilogue takes many registers. A limit leaves room for more programs, which hide its loads.
    if epilogue.has_snake and epilogue.saved is not None:
        tiling = tiling._replace(warps=8) if block_n == 128 else tiling._replace(block_m=64)
        return tiling._replace(max_registers=128)
    return tiling._replace(max_registers=168) if block_n <= 64 else tiling


def weight_gradient_tiling(weight: Sequence[int], layer: Layer, shape: Sequence[int], dtype: torch.dtype) -> Tiling:
    """Return the tiling for a result's gradient of this shape.

    In float32 the loop is not pipelined: Triton would transpose the input as it loads it, four bytes at a time.
    """
    outputs, is_half = weight[0] // layer.groups, dtype.itemsize == 2
    if _is_shallow(weight):
        block_n = _columns((fold := _fold(64, weight, layer, shape[-1])) * outputs)
        return Tiling(64, block_n, 32, fold, 2 if block_n <= 32 else 4, 3)
    if is_half:
        columns = 4 if outputs == 1 else 128 if outputs > 32 or weight[-1] > 16 else 64
    else:
        columns = 4 if outputs == 1 else 64 if outputs <= 16 else 32
    block_n = _columns((fold := _fold(columns, weight, layer, shape[-1])) * outputs)
    return Tiling(32 << is_half, block_n, 128, fold, 8 if block_n > 32 << is_half else 4, 3 if is_half else 1)
