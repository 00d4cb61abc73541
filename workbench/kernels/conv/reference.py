"""The convolution and its epilogue in plain PyTorch: the specification that the kernels are tested against."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from ..snake.reference import snake
from .weights import Geometry

ACTIVATIONS = (None, "snake", "relu", "leaky_relu", "elu", "silu", "tanh")  # the kernels number them in this order

# eʳ − 1 = r · Σ EXPM1[k] rᵏ for |r| ≤ ln(2) / 2, to a relative error of 2e-8: the Taylor series, for the kernels.
EXPM1 = (1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, padding: tuple[int, int], output_padding: int,
    residual: Tensor | None, scale: float, activation: str | None,
    alpha: Tensor | None, beta: Tensor | None, negative_slope: float,
) -> Tensor:  # fmt: skip
    """activation(scale · (convolution + bias + residual)), computed in float32 or wider and rounded once."""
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
        elif activation == "leaky_relu":
            y = F.leaky_relu(y, negative_slope)
        elif activation:
            y = getattr(F, activation)(y)
    return y.to(x.dtype)
