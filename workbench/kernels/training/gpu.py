"""Launches the Triton kernels of a trained convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch, card_of, placeholder
from ..conv.tiling import load_width
from . import kernel
from .layer import Activation, Epilogue, Layer, Results, Weight, empty_image, in_2d
from .tiling import product_tiling, weight_gradient_tiling

_NO_ACTIVATION = Activation()
_WARPS_AT_ONCE = 12  # on a multiprocessor. A weight gradient's sum is split into enough shares to reach that
_MIN_STEPS = 4  # of a share's loop, or storing its result would take longer


def reciprocal(divisor: int) -> int:
    """Return a multiplier and a shift that divide any number below 2³¹ (Granlund and Montgomery), in one integer."""
    shift = (divisor - 1).bit_length()
    return cdiv(1 << (31 + shift), divisor) << 8 | shift


def _precision(is_exact: bool, dtype: torch.dtype) -> int:
    if runtime.interpreting():  # the interpreter's `dot` has no bfloat16
        return kernel.WIDENED.value
    return (kernel.NATIVE if dtype != torch.float32 else kernel.THREE_TF32 if is_exact else kernel.TF32).value


def _operands(x: Tensor, shape: Sequence[int], epilogue: Epilogue, tiles: int) -> tuple[Results, Any, Any, Any]:
    """Return the results, and the first tensors, scalars and constants of a kernel that has an epilogue."""
    bias, first, second, factor, activation, keep_input, saved, has_sums = epilogue
    slope, alpha, beta, log_scale = activation or _NO_ACTIVATION
    y, floats = empty_image(shape, x), placeholder(x.device, torch.float32)
    kept = empty_image(shape, x) if keep_input else None
    is_snake, is_backward = alpha is not None, saved is not None or has_sums
    sums = floats.new_empty(1 + 2 * is_snake, tiles, shape[1]) if has_sums or (is_backward and is_snake) else floats
    images = [y if each is None else each for each in (saved if is_backward else kept, first, second)]
    tensors = x, y, *images, *[floats if each is None else each for each in (bias, alpha, beta)], sums
    present = [int(each is not None) for each in (bias, first, second)]
    is_leaky = activation is not None and not is_snake
    scalars = *present, float(factor), int(is_leaky), float(slope), int(keep_input), int(has_sums)
    return Results(y, kept, *sums), tensors, scalars, (is_snake, log_scale, is_backward)


def pointwise(x: Tensor, epilogue: Epilogue) -> Results:
    channels, width = x.shape[1], load_width(x.shape[1], x.dtype)
    block_n = 128 if not channels % 128 else 32 if channels > 8 else 8 if channels > 1 else 1
    tiles = cdiv(rows := x.numel() // channels, block_m := 4096 // block_n)
    results, tensors, scalars, constants = _operands(x, x.shape, epilogue, tiles)
    scalars, constants = (*scalars, rows, channels // width), (*constants, width, block_m, block_n)
    grid = tiles * cdiv(channels, block_n)
    Launch(kernel.epilogue_kernel, grid, tensors, scalars, constants, 8, (0, 1, 2, 3, 4)).run()
    return results


def convolve(x: Tensor, weight: Weight, layer: Layer, epilogue: Epilogue) -> Results:
    stride, padding, dilation, transposed, _, groups = layer.in_2d()
    matrix, shape = weight.flipped if transposed else weight.direct, layer.output_shape(x.shape, weight.direct.shape)
    assert matrix is not None
    (total, channels, *taps), (height, width) = in_2d(matrix).shape, (1, *shape[2:])[-2:]
    stride, phases = ((1, 1), stride) if transposed else (stride, (1, 1))
    if transposed:
        padding = tuple(d * (k - 1) - p for d, k, p in zip(dilation, taps, padding, strict=True))
    tiling = product_tiling(matrix.shape, layer, shape, x.dtype)
    outputs, apart = total // groups, phases[1] if tiling.fold == 1 else 1
    rows = len(x) * cdiv(height, phases[0]) * cdiv(width, apart * tiling.fold)
    tiles, vector = cdiv(rows, tiling.block_m) * phases[0] * apart, load_width(outputs, x.dtype)
    results, tensors, scalars, constants = _operands(x, shape, epilogue, tiles * tiling.fold)
    scalars += len(x), groups, outputs // vector, *in_2d(x).shape[2:], height, width
    scalars += *taps, *stride, *phases, *padding, *dilation
    constants += vector, *tiling[:4], channels, _precision(weight.is_exact, x.dtype)
    grid = tiles * groups * cdiv(tiling.fold * outputs, tiling.block_n)
    options = tiling.warps, (0, 1, 2, 3, 4, 9), False, tiling.stages
    Launch(kernel.product_kernel, grid, (*tensors, matrix), scalars, constants, *options).run()
    return results


def weight_gradient(x: Tensor, grad: Tensor, weight: Weight, layer: Layer) -> Tensor:
    """Return the shares of the gradient, for a layer that is not transposed."""
    (stride, padding, dilation, _, _, groups), shape = layer.in_2d(), weight.direct.shape
    fold = (tiling := weight_gradient_tiling(shape, layer, grad.shape, x.dtype)).fold
    outputs, taps, (height, width) = shape[0] // groups, (1, *shape[2:])[-2:], in_2d(grad).shape[2:]
    rows, depth = len(x) * height * cdiv(width, fold), taps[0] * (taps[1] + (fold - 1) * stride[1]) * shape[1]
    tiles = groups * cdiv(fold * outputs, tiling.block_n) * cdiv(depth, tiling.block_k)
    programs = _WARPS_AT_ONCE // tiling.warps * card_of(x.device).multiprocessors
    steps = max(cdiv(rows, tiling.block_m * max(programs // tiles, 1)), _MIN_STEPS)
    shares, vector = cdiv(rows, tiling.block_m * steps), load_width(outputs, x.dtype)
    partial = x.new_empty((shares * fold, shape[0], *shape[2:], shape[1]), dtype=torch.float32)
    scalars = rows, steps, groups, outputs // vector, reciprocal(height), reciprocal(cdiv(width, fold))
    sizes = *in_2d(x).shape[2:], height, width, *taps, *stride, *padding, *dilation
    constants = vector, *tiling[:4], shape[1], _precision(weight.is_exact, x.dtype)
    options = tiling.warps, (0, 1, 2), False, tiling.stages
    Launch(
        kernel.weight_gradient_kernel, shares * tiles, (x, grad, partial), scalars + sizes, constants, *options
    ).run()
    return partial.movedim(-1, 2)
