"""Makes `conv1d` differentiable. The input's gradient is the forward kernel's product with the adjoint weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import training
from .._common.layout import channels_last
from .._common.torch_modes import gradients_by_autograd, is_vmapped, needs_custom_op
from .._common.validation import Config
from ..training.layer import Activation, Epilogue, Layer, Results, Weight, empty_image
from . import op, reference
from .weights import Geometry


class Settings(NamedTuple):
    """Holds the arguments of `reference.conv1d` that are not tensors, and how the kernel runs."""

    geometry: Geometry
    padding: tuple[int, int]
    output_padding: int
    scale: float
    activation: str | None
    negative_slope: float
    backend: str
    config: Config

    def arguments(self, tensors: Any) -> tuple[Any, ...]:
        x, weight, bias, residual, alpha, beta = tensors
        return x, weight, bias, *self[:3], residual, self.scale, self.activation, alpha, beta, self.negative_slope

    @property
    def training_backend(self) -> str:
        return "triton" if self.backend == "triton" else "torch"


def _before_epilogue(grad: Tensor, saved: Tensor, alpha: Tensor | None, beta: Tensor | None, how: Settings) -> Results:
    """Return the product's gradient, and partial sums for the bias and Snake. `saved` is the activation's input."""
    activation = None
    if alpha is not None:
        activation = Activation(0.0, alpha.float().contiguous(), (alpha if beta is None else beta).float().contiguous())
    elif how.activation:
        with torch.enable_grad():
            y = reference.activate(wide := saved.detach().float().requires_grad_(), how.activation, how.negative_slope)
        grad = torch.autograd.grad(y, wide, grad.float())[0].to(grad.dtype)
    epilogue = Epilogue(factor=how.scale, activation=activation, saved=saved if activation else None, sums=True)
    return training.pointwise(channels_last(grad), epilogue, how.training_backend)


def _input_gradient(grad: Tensor, weight: Tensor, length: int, how: Settings) -> Tensor:
    geometry, (left, _), start = how.geometry, how.padding, 0
    if geometry.transposed:
        geometry = geometry._replace(transposed=False)
    elif geometry.stride > 1:
        geometry, left, start = geometry._replace(transposed=True), 0, left
    else:  # a transposed convolution would spread a dilated filter out with zeros
        weight, left = (
            (weight if geometry.groups > 1 else weight.transpose(0, 1)).flip(2),
            geometry.dilation * (weight.shape[2] - 1) - left,
        )
        left, start = max(left, 0), max(-left, 0)
    packed = op.pack(weight, geometry, grad.dtype, how.backend, rows=len(grad) * min(length, grad.shape[2]))
    return op.convolve(channels_last(grad), packed, left, start, length, op.Epilogue(), how.backend, how.config)[0]


def _weight_gradient(x: Tensor, grad: Tensor, shape: torch.Size, how: Settings) -> Tensor:
    (stride, dilation, groups, transposed), (left, _) = how.geometry, how.padding
    long, short = (grad, x) if transposed else (x, grad)
    right = (short.shape[2] - 1) * stride + dilation * (shape[2] - 1) + 1 - left - long.shape[2]
    if not 0 <= left - right < stride:  # the product pads both sides alike
        long, left = (
            F.pad(long, (left, 0))[..., : left + long.shape[2] + right] if right < 0 else F.pad(long, (left, right)),
            0,
        )
    layer, backend = Layer((stride,), (left,), (dilation,), False, (0,), groups), how.training_backend
    arrange = channels_last if backend == "triton" else Tensor.contiguous
    like = Weight(empty_image(shape, x) if backend == "triton" else x.new_empty(shape))
    return training.weight_gradient(arrange(long), arrange(short), like, layer, backend)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Callable[..., tuple[Tensor, Tensor]], how: Settings, *tensors: Any) -> Tensor:
        """`tensors` are x, the weight, the bias, the residual, α and β."""
        y, kept = launch(how.backend, *how.arguments(tensors), how.config, keep_input=bool(how.activation))
        ctx.how = how
        ctx.save_for_backward(*tensors, kept if how.activation else None)
        return y.detach()  # autograd forbids writing to a view that a Function returns

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        how, (*tensors, kept), needed = ctx.how, ctx.saved_tensors, ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or needs_custom_op([grad]) or is_vmapped(grad):
            return (
                None,
                None,
                *gradients_by_autograd(lambda *given: reference.conv1d(*how.arguments(given)), tensors, needed, grad),
            )
        x, weight, _, _, alpha, beta = tensors
        with torch.autocast(x.device.type, enabled=False):
            found = _before_epilogue(grad, kept, alpha, beta, how)
            dx = _input_gradient(found.y, weight, x.shape[2], how) if needed[0] else None
            dw = _weight_gradient(x, found.y, weight.shape, how) if needed[1] else None
        d_bias, d_alpha, d_beta = (each if each is None else each.sum(0) for each in found[2:5])
        if d_alpha is not None and d_beta is not None:
            d_alpha, d_beta = (
                ((d_alpha + d_beta).view_as(alpha), None)
                if beta is None
                else (d_alpha.view_as(alpha), d_beta.view_as(beta))
            )
        grads = dx, dw, d_bias, found.y, d_alpha, d_beta
        return None, None, *[each if need else None for each, need in zip(grads, needed, strict=True)]
