"""A trained convolution's products and epilogue on PyTorch's operators, and so on cuDNN or oneDNN.

It is the specification of the kernels, and it keeps the layout of its operands.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..snake import reference as snake
from ..snake.backward.reference import gradients as snake_gradients
from ..snake.variant import Variant
from .layer import Epilogue, Layer, Operand, Results, Scaled, Weight, in_2d


def _multiplier(peak: Tensor) -> Tensor:
    """Return the power of two by which a Scaled is multiplied. The limit keeps it finite."""
    mantissa = torch.frexp(peak := peak.clamp(min=2.0**-112)).mantissa
    return 2.0**15 * mantissa / peak


def scale(x: Tensor, peaks: Tensor | None = None) -> Scaled:
    peak = (x if peaks is None else peaks).abs().nan_to_num(0, 0).max()[None]
    return Scaled((x * _multiplier(peak)).masked_fill_(x == 0, -0.0).half(), peak)


def unscaled(x: Operand) -> Tensor:
    return x.values.float() / _multiplier(x.peak) if isinstance(x, Scaled) else x


def _direct(weight: Weight) -> Tensor:
    return weight.direct if weight.peak is None else unscaled(Scaled(weight.direct, weight.peak))


def product(x: Tensor, weight: Tensor, layer: Layer) -> Tensor:
    """Convolve in two dimensions, since PyTorch's 1-D convolution would make x contiguous."""
    y = torch.convolution(in_2d(x), in_2d(weight), None, *layer.in_2d())
    return y if x.ndim == 4 else y[:, :, 0]


def _with_canonical_strides(x: Tensor) -> Tensor:
    """Return a view of x in which, if x is channels-last, even an axis of size 1 has the stride of that layout.

    PyTorch infers a layout from all the strides. Without cuDNN, a weight gradient fails if the layouts seem to differ.
    """
    if x.is_contiguous():
        return x
    pixels = x.movedim(1, -1)
    return pixels.view(pixels.shape).movedim(-1, 1)  # `view` computes the strides afresh


def weight_gradient(x: Operand, grad: Operand, weight: Weight, layer: Layer) -> Tensor:
    operands = [_with_canonical_strides(in_2d(each)) for each in (unscaled(grad), unscaled(x), _direct(weight))]
    found = torch.ops.aten.convolution_backward.default(*operands, None, *layer.in_2d(), (False, True, False))[1]
    return found if len(x.shape) == 4 else found[:, :, 0]


def gradients(grad: Tensor, x: Any, weight: Weight, layer: Layer, wanted: tuple[bool, bool, bool]) -> list[Any]:
    """Return the gradients of the input and the weight, and the bias's one partial sum, or None for each not wanted.

    oneDNN reorders `grad` once for all three. If the weight's is not wanted, x may be only its shape.
    """
    x, bias = x if isinstance(x, Tensor) else grad.new_empty(x), grad.shape[1:2]
    dx, dw, db = torch.ops.aten.convolution_backward.default(grad, x, weight.direct, bias, *layer, wanted)
    return [dx, dw if wanted[1] else None, db[None].float() if wanted[2] else None]


def finish(y: Tensor, epilogue: Epilogue) -> Results:
    """Apply the epilogue, without its bias, to a tensor that may be overwritten."""
    _, first, second, factor, activation, keep_input, saved, has_sums = epilogue
    kept, snake_sums = None, []
    y = y if first is None else y.add_(first)
    if activation and saved is not None:
        slope, alpha, beta, log_scale = activation
        if alpha is None and saved.dtype != y.dtype:  # a Scaled's sign bit is clear only where the output was positive
            saved = (~saved.signbit()).to(y.dtype)
        if alpha is not None and beta is not None:
            dx, both = snake_gradients(saved, y, (alpha, beta), Variant(log_scale))
            y, snake_sums = y.copy_(dx), list(both[:, None])
        elif slope:
            torch.ops.aten.leaky_relu_backward.grad_input(y, saved, slope, True, grad_input=y)
        else:
            torch.ops.aten.threshold_backward.grad_input(y, saved, 0, grad_input=y)
    y = y if second is None else y.add_(second)
    y = y if factor == 1 else y.mul_(factor)
    if activation and saved is None:
        (slope, alpha, beta, log_scale), kept = activation, y if keep_input else None
        if alpha is not None and beta is not None:
            y = torch.empty_like(y).copy_(snake.snake(y, alpha, beta, log_scale))
        else:
            y = F.leaky_relu(y, slope, not keep_input) if slope else F.relu(y, not keep_input)
    sums = y.sum((0, *range(2, y.ndim)), dtype=torch.float32)[None] if has_sums else None
    return Results(y, kept, sums, *snake_sums)


def convolve(x: Operand, weight: Weight, layer: Layer, epilogue: Epilogue) -> Results:
    x = unscaled(x)
    bias = epilogue.bias if epilogue.bias is None else epilogue.bias.to(x.dtype)
    return finish(torch.convolution(x, _direct(weight), bias, *layer), epilogue)


def pointwise(x: Tensor, epilogue: Epilogue) -> Results:
    bias = epilogue.bias
    return finish(x.clone() if bias is None else x + bias.to(x.dtype).view(-1, *[1] * (x.ndim - 2)), epilogue)
