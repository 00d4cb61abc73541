"""A 1-D convolution with a fused epilogue, on channels-last signals."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .._common.layout import channels_last
from .._common.torch_modes import fall_back_if, is_recorded, why_no_custom_kernel
from .._common.validation import Config, check_backend, check_config, check_tensor, dense_and_aligned
from ..snake.reference import coefficients
from . import op, reference
from .weights import Geometry


def _integer(name: str, value: Any, least: int) -> int:
    """A module's own attributes, such as `conv.stride`, are tuples of one."""
    number: Any = value[0] if isinstance(value, tuple | list) and len(value) == 1 else value
    if isinstance(number, bool) or not isinstance(number, Integral | torch.SymInt) or number < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(number)


def _padding(padding: Any, geometry: Geometry, width: int) -> tuple[int, int]:
    if isinstance(padding, str):
        total = geometry.dilation * (width - 1) + 1 - geometry.stride
        named = {"valid": (0, 0), "same": (total // 2, total - total // 2)}
        named["causal"] = (0, total) if geometry.transposed else (total, 0)
        if padding not in named:
            raise ValueError(f"padding must be an integer, a pair of them, or one of {list(named)}, got {padding!r}")
        if total < 0 and padding != "valid":
            raise ValueError(f"padding={padding!r} needs a filter that spans at least the stride, {geometry.stride}")
        return named[padding]
    left, right = padding if isinstance(padding, tuple | list) and len(padding) == 2 else (padding, padding)
    return _integer("padding", left, 0), _integer("padding", right, 0)


def _output_shape(x: Tensor, weight: Tensor, geometry: Geometry, padding: int, output_padding: int) -> tuple[int, ...]:
    inputs, outputs = geometry.channels(weight.shape)
    if weight.shape[0] % geometry.groups or inputs != x.shape[1]:
        layout = "[C, N / groups, K]" if geometry.transposed else "[N, C / groups, K]"
        given = f"C = {x.shape[1]} and groups = {geometry.groups}"
        raise ValueError(f"weight must have shape {layout}, with {given}, got {list(weight.shape)}")
    if output_padding and not (geometry.transposed and output_padding < max(geometry.stride, geometry.dilation)):
        raise ValueError("output_padding needs transposed=True, and must be smaller than the stride or the dilation")
    length = geometry.output_length(x.shape[2], weight.shape[2], padding, output_padding)
    if length < 1 or x.shape[2] < 1:
        raise ValueError(f"x is too short: {x.shape[2]} samples give no output with this filter and padding")
    return x.shape[0], outputs, length


def _check_epilogue(
    x: Tensor, shape: tuple[int, ...], activation: str | None, numbers: dict[str, object], **tensors: Tensor | None
) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(name, tensor)
            shapes = {"bias": [shape[1:2]], "residual": [shape]}.get(name, [shape[1:2], (1, shape[1], 1)])
            if name != "weight" and tuple(tensor.shape) not in shapes:
                wanted = " or ".join(str(list(each)) for each in shapes)
                raise ValueError(f"{name} must have shape {wanted}, got {list(tensor.shape)}")
            if tensor.device != x.device:
                raise ValueError(f"{name} is on {tensor.device}, and x is on {x.device}")
    for name, number in numbers.items():
        if not isinstance(number, Real):
            raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    if activation not in list(reference.ACTIVATIONS):
        raise ValueError(f"activation must be one of {list(reference.ACTIVATIONS)}, got {activation!r}")
    if (activation == "snake") != (tensors["alpha"] is not None) or (
        activation != "snake" and tensors["beta"] is not None
    ):
        raise ValueError("activation='snake' needs alpha, and no other activation takes alpha or beta")


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int | tuple[int, int] | str = 0,
    dilation: int = 1, groups: int = 1, *, transposed: bool = False, output_padding: int = 0,
    residual: Tensor | None = None, scale: float = 1.0, activation: str | None = None, alpha: Tensor | None = None,
    beta: Tensor | None = None, negative_slope: float = 0.01, backend: str | None = None, config: Config | None = None,
) -> Tensor:  # fmt: skip
    """activation(scale · (convolution + bias + residual)), for x [B, C, T] and a weight in PyTorch's layout.

    The first seven arguments are those of `F.conv1d`. `padding` may also be (left, right) or "causal". `activation` is
    None, "snake" (with `alpha`, and perhaps `beta`), "relu", "leaky_relu", "elu", "silu" or "tanh". The kernels return
    a channels-last tensor, and take one without a copy.

    >>> conv1d(torch.tensor([[[1.0, 2.0, -9.0]]]), torch.ones(1, 1, 2), padding="causal", activation="relu")
    tensor([[[1., 3., 0.]]])
    """
    for name, tensor in (("x", x), ("weight", weight)):
        check_tensor(name, tensor)
    if x.ndim != 3 or weight.ndim != 3 or not weight.numel():
        raise ValueError(f"x must be [B, C, T] and weight [N, C / groups, K], got {[*x.shape]} and {[*weight.shape]}")
    sizes = _integer("stride", stride, 1), _integer("dilation", dilation, 1), _integer("groups", groups, 1)
    geometry, extra = Geometry(*sizes, bool(transposed)), _integer("output_padding", output_padding, 0)
    left, right = sides = _padding(padding, geometry, weight.shape[2])
    shape = _output_shape(x, weight, geometry, left + right, extra)
    tensors = {"weight": weight, "bias": bias, "residual": residual, "alpha": alpha, "beta": beta}
    _check_epilogue(x, shape, activation, {"scale": scale, "negative_slope": negative_slope}, **tensors)
    check_backend(backend)
    settings = check_config(config, op.CONFIG_SPACE)

    def run(chosen: str) -> Tensor:
        if chosen == "torch" or not len(x):
            return reference.conv1d(
                x, weight, bias, geometry, sides, extra, residual, scale, activation, alpha, beta, negative_slope
            )
        epilogue = op.Epilogue(factor=scale, activation=activation, slope=negative_slope)
        if bias is not None:
            epilogue = epilogue._replace(bias=dense_and_aligned(bias.float())[None])
        if residual is not None:
            epilogue = epilogue._replace(residuals=(channels_last(residual),))
        if alpha is not None:
            frequency, gain = coefficients(alpha, alpha if beta is None else beta, log_scale=False)
            epilogue = epilogue._replace(alpha=frequency, gain=gain)
        packed, window = op.pack(weight, geometry, x.dtype, chosen), (0, left) if transposed else (left, 0)
        return op.convolve(channels_last(x), packed, *window, shape[2], epilogue, chosen, settings, fall_back=False)[0]

    reason = None
    if is_recorded([x, *tensors.values()]):
        reason = "autograd or a compiler"
    elif not geometry.has_kernel(weight.shape):
        reason = "groups that are neither dense nor depthwise"
    elif residual is not None and residual.dtype != x.dtype:
        reason = "a residual of another type"
    elif max(x.shape[2] + left + right, shape[2]) > op.MAX_LENGTH:
        reason = "a length of 2³¹ or so"
    backend = fall_back_if(why_no_custom_kernel(x) or reason, backend)
    return runtime.run_on_backend(backend, x.device, x.dtype, run)
