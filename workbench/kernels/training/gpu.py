"""Launches the Triton kernels of a trained convolution."""

from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch, card_of, placeholder
from ..conv.tiling import load_width
from . import kernel, scaling
from .layer import Activation, Epilogue, Layer, Operand, Results, Scaled, Weight, empty_image, in_2d
from .tiling import product_tiling, weight_gradient_tiling

_NO_ACTIVATION = Activation()
_PART_COLUMNS = 32  # that a product's epilogue takes at a time
# A weight gradient's sum is split until a multiprocessor has this many warps. The key is whether its loop is pipelined.
_WARPS_AT_ONCE = {False: 12, True: 8}
_PROGRAMS_AT_ONCE = 4  # on a multiprocessor, to scale an image
_MIN_STEPS = 4  # of a share's loop, or storing its result would take longer


def reciprocal(divisor: int) -> int:
    """Return a multiplier and a shift that divide any number below 2³¹ (Granlund and Montgomery), in one integer."""
    shift = (divisor - 1).bit_length()
    return cdiv(1 << (31 + shift), divisor) << 8 | shift


def scale(x: Tensor, peaks: Tensor | None = None) -> Scaled:
    width, programs = load_width(x.numel(), torch.float16), card_of(x.device).multiprocessors * _PROGRAMS_AT_ONCE
    grid, vectors = min(cdiv(x.numel(), scaling.BLOCK.value), programs), x.numel() // width
    if peaks is None:
        Launch(scaling.peaks_kernel, grid, (x, peaks := x.new_empty(grid)), (vectors,), (width,), 8, (0,)).run()
    values, peak = x.new_empty_strided(x.shape, x.stride(), dtype=torch.float16), x.new_empty(1)
    Launch(scaling.scale_kernel, grid, (x, values, peaks, peak), (vectors, len(peaks)), (width,), 8, (0, 1)).run()
    return Scaled(values, peak)


def _unpacked(x: Operand) -> tuple[Tensor, Tensor]:
    return x if isinstance(x, Scaled) else (x, placeholder(x.device, torch.float32))


def _chunk(channels: int, size: int) -> int:
    """Return the channels that a kernel is compiled for. All the multiples of `size` share one kernel."""
    return channels if channels % size else size


def _operands(x: Tensor, y: Tensor, epilogue: Epilogue, tiles: int, grid: int) -> tuple[Results, Any, Any, Any]:
    """Return the results, and the first tensors, scalars and constants of a kernel that has an epilogue."""
    bias, first, second, factor, activation, keep_input, saved, has_sums = epilogue
    slope, alpha, beta, log_scale = activation or _NO_ACTIVATION
    kept, floats = empty_image(y.shape, y) if keep_input else None, placeholder(x.device, torch.float32)
    is_snake, is_backward = epilogue.has_snake, saved is not None or has_sums
    sums = floats.new_empty(1 + 2 * is_snake, tiles, y.shape[1]) if has_sums or (is_backward and is_snake) else floats
    peaks = y.new_empty(grid) if y.dtype == torch.float32 else None
    images = [y if each is None else each for each in (saved if is_backward else kept, first, second)]
    tensors = x, y, *images, *[floats if each is None else each for each in (bias, alpha, beta, sums, peaks)]
    present = [int(each is not None) for each in (bias, first, second)]
    is_leaky = activation is not None and not is_snake
    scalars = *present, float(factor), int(is_leaky), float(slope), int(keep_input), int(has_sums)
    return Results(y, kept, *sums)._replace(peaks=peaks), tensors, scalars, (is_snake, log_scale, is_backward)


def pointwise(x: Tensor, epilogue: Epilogue) -> Results:
    channels, width = x.shape[1], load_width(x.shape[1], x.dtype)
    block_n = 128 if not channels % 128 else 32 if channels > 8 else 8 if channels > 1 else 1
    tiles = cdiv(rows := x.numel() // channels, block_m := 4096 // block_n)
    grid = tiles * cdiv(channels, block_n)
    results, tensors, scalars, constants = _operands(x, empty_image(x.shape, x), epilogue, tiles, grid)
    scalars, constants = (*scalars, rows, channels // width), (*constants, width, block_m, block_n)
    Launch(kernel.epilogue_kernel, grid, tensors, scalars, constants, 8, (0, 1, 2, 3, 4)).run()
    return results


def convolve(image: Operand, weight: Weight, layer: Layer, epilogue: Epilogue) -> Results:
    (x, peak), (stride, padding, dilation, transposed, _, groups) = _unpacked(image), layer.in_2d()
    matrix, shape = weight.flipped if transposed else weight.direct, layer.output_shape(x.shape, weight.direct.shape)
    assert matrix is not None
    (total, channels, *taps), (height, width) = in_2d(matrix).shape, (1, *shape[2:])[-2:]
    stride, phases = ((1, 1), stride) if transposed else (stride, (1, 1))
    if transposed:
        padding = tuple(d * (k - 1) - p for d, k, p in zip(dilation, taps, padding, strict=True))
    y = empty_image(shape, x if weight.peak is None else peak)
    tiling = product_tiling(matrix.shape, layer, y, x.dtype, epilogue, card_of(x.device).architecture)
    outputs, apart = total // groups, phases[1] if tiling.fold == 1 else 1
    rows = len(x) * cdiv(height, phases[0]) * cdiv(width, apart * tiling.fold)
    chunk = _chunk(channels, tiling.block_k)
    tiles, vector = cdiv(rows, tiling.block_m) * phases[0] * apart, load_width(outputs, y.dtype)
    grid = tiles * groups * cdiv(tiling.fold * outputs, tiling.block_n)
    results, tensors, scalars, constants = _operands(x, y, epilogue, tiles * tiling.fold, grid)
    tensors += matrix, peak, peak if weight.peak is None else weight.peak
    scalars += len(x), groups, outputs // vector, *in_2d(x).shape[2:], height, width
    scalars += *taps, *stride, *phases, *padding, *dilation, channels // chunk
    constants += vector, *tiling[:4], min(tiling.block_n, _PART_COLUMNS), chunk, runtime.interpreting()
    options = tiling.warps, (0, 1, 2, 3, 4, 10), False, tiling.stages, tiling.max_registers
    Launch(kernel.product_kernel, grid, tensors, scalars, constants, *options).run()
    return results


def weight_gradient(image: Operand, gradient: Operand, weight: Weight, layer: Layer) -> Tensor:
    """Return the gradient, for a layer that is not transposed."""
    (x, grad), peaks = zip(_unpacked(image), _unpacked(gradient), strict=True)
    (stride, padding, dilation, _, _, groups), shape = layer.in_2d(), weight.direct.shape
    fold = (tiling := weight_gradient_tiling(shape, layer, grad.shape, x.dtype)).fold
    outputs, taps, (height, width) = shape[0] // groups, (1, *shape[2:])[-2:], in_2d(grad).shape[2:]
    rows, depth = len(x) * height * cdiv(width, fold), taps[0] * (taps[1] + (fold - 1) * stride[1]) * shape[1]
    tiles = groups * cdiv(fold * outputs, tiling.block_n) * cdiv(depth, tiling.block_k)
    programs = _WARPS_AT_ONCE[tiling.stages > 1] // tiling.warps * card_of(x.device).multiprocessors
    steps = max(cdiv(rows, tiling.block_m * max(programs // tiles, 1)), _MIN_STEPS)
    shares, vector, chunk = cdiv(rows, tiling.block_m * steps), load_width(outputs, x.dtype), _chunk(shape[1], 8)
    partial = x.new_empty((shares * fold, shape[0], *shape[2:], shape[1]), dtype=torch.float32)
    scalars = rows, steps, groups, outputs // vector, reciprocal(height), reciprocal(cdiv(width, fold))
    sizes = *in_2d(x).shape[2:], height, width, *taps, *stride, *padding, *dilation, shape[1] // chunk
    scalars, constants = (*scalars, *sizes, int(isinstance(image, Scaled))), (vector, *tiling[:4], chunk)
    options = (*constants, runtime.interpreting()), tiling.warps, (0, 1, 2), False, tiling.stages
    Launch(kernel.weight_gradient_kernel, shares * tiles, (x, grad, partial, *peaks), scalars, *options).run()
    return (partial.sum(0) if len(partial) > 1 else partial[0]).movedim(-1, 1)
