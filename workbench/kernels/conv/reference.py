"""The convolution and its epilogue in plain PyTorch: the specification that the kernels are tested against."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common import cdiv
from .._common.layout import channels_last, round_to_tf32
from ..snake.reference import snake
from .weights import Geometry, PackedWeight

if TYPE_CHECKING:
    from .op import Epilogue

ACTIVATIONS = (None, "snake", "relu", "leaky_relu", "elu", "silu", "tanh", "gelu")  # the kernels keep this order

# eʳ − 1 = r · Σ EXPM1[k] rᵏ for |r| ≤ ln(2) / 2, to a relative error of 2e-8: the Taylor series, for the kernels.
EXPM1 = (1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, padding: tuple[int, int], output_padding: int,
    residual: Tensor | None, scale: float, activation: str | None,
    alpha: Tensor | None, beta: Tensor | None, negative_slope: float,
) -> Tensor:  # fmt: skip
    """Return activation(scale · (convolution + bias + residual)), computed in float32 or wider and rounded once."""
    wide, (left, right) = torch.promote_types(x.dtype, torch.float32), padding
    stride, dilation, groups, transposed = geometry
    signal, taps = x.to(wide), weight.to(x.dtype).to(wide)
    with nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        if transposed:  # its padding crops the output
            y = F.conv_transpose1d(signal, taps, None, stride, 0, 0, groups, dilation)
            y = F.pad(y, (0, output_padding))
            y = y[..., left : y.shape[2] - right]
        else:
            y = F.conv1d(F.pad(signal, padding), taps, None, stride, 0, dilation, groups)
        y = y if bias is None else y + bias.to(wide)[:, None]
        y = y if residual is None else y + residual.to(wide)
        y = y if scale == 1 else y * scale
        if alpha is not None:
            y = snake(y, alpha, alpha if beta is None else beta, log_scale=False)
        elif activation:
            y = activate(y, activation, negative_slope)
    return y.to(x.dtype)


def activate(y: Tensor, activation: str, slope: float) -> Tensor:
    return F.leaky_relu(y, slope) if activation == "leaky_relu" else getattr(F, activation)(y)


def product(x: Tensor, weight: PackedWeight, left: int, crop: int, length: int) -> Tensor:
    """Return outputs `crop` to `crop + length` of the formula in `weights.py`, for a weight packed for Triton.

    This runs as a 2-D convolution, with the `interleave` interleaved signals as the rows of the image.
    """
    matrix, inputs, outputs, taps, step, dilation, phases, lines, *_ = weight
    span = (cdiv(length + crop, phases * lines) - 1) * step + (taps - 1) * dilation + lines
    padding = left if lines == 1 and left == span - left - x.shape[2] >= 0 else 0  # cuDNN pads both sides alike
    rows = x.mT[:, max(-left, 0) : max(span - left, 0)]
    if not padding and rows.shape[1] < span:
        before = min(max(left, 0), span)
        rows = F.pad(rows, (0, 0, before, span - before - rows.shape[1]))
    image = rows.mT[:, :, None] if lines == 1 else rows.unflatten(1, (-1, lines)).permute(0, 3, 2, 1)
    if weight.remainders:  # only a linear layer has them, and a convolution might round to TF32
        return channels_last(F.linear(rows, torch.add(*matrix[:, 0].chunk(2))).mT)
    if weight.depthwise:  # PyTorch needs each group's output channels to be consecutive
        matrix = matrix.view(taps, phases, outputs).permute(2, 1, 0).reshape(-1, 1, 1, taps).to(x.dtype)
    elif not weight.library:
        matrix = matrix[:, None].permute(0, 3, 1, 2)
    groups = inputs if weight.depthwise else 1
    with torch.autocast(x.device.type, enabled=False):
        y = F.conv2d(image, matrix, None, (1, step // lines), (0, padding), (1, dilation // lines), groups)
    y = y.unflatten(1, (outputs, phases)).transpose(1, 2) if weight.depthwise else y.unflatten(1, (phases, outputs))
    return channels_last(y.permute(0, 4, 1, 3, 2).reshape(len(x), -1, outputs)[:, crop : crop + length].mT)


def pointwise(x: Tensor, epilogue: "Epilogue", y: Tensor, kept: Tensor) -> None:
    """Write the epilogue of x to `y` and `kept`. `lengths` is ignored, as outputs past a clip's end are arbitrary."""
    bias, scale, shift, alpha, gain = (each if each is None else each[..., None] for each in epilogue.vectors[:5])
    v = x.float() if bias is None else x + bias
    if epilogue.norm_epsilon is not None:
        v = F.layer_norm(v.mT, v.shape[1:2], eps=epilogue.norm_epsilon).mT
    v = v if scale is None else v * scale
    v = v if shift is None else v + shift
    v = v if epilogue.gate is None else v * epilogue.gate[:, None]
    for residual in epilogue.residuals:
        v = v + residual
    v = v if epilogue.factor == 1 else v * epilogue.factor
    if epilogue.keep_input:
        kept.copy_(v)
    if alpha is not None and gain is not None:
        v = v + gain * torch.sin(alpha * v).square()
    elif epilogue.activation:
        v = activate(v, epilogue.activation, epilogue.slope)
    y.copy_(round_to_tf32(v) if epilogue.to_tf32 and y.dtype == torch.float32 else v)
