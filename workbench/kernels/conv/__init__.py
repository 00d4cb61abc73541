"""A 1-D convolution with a fused epilogue, on channels-last signals."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import Kernel
from .._common.layout import channels_last
from .._common.torch_modes import is_recorded, needs_custom_op, why_no_custom_kernel
from .._common.validation import Config, check_choice, check_operand, check_tensor, dense_and_aligned
from ..snake.reference import coefficients
from . import op, reference
from .backward import Convolution, Settings
from .weights import Geometry

_INTEGERS = (int, Integral, torch.SymInt)  # `int` comes first, as the abstract class is slow to check


def _integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an integer of at least `minimum`. It may be a tuple of one, as `conv.stride` is."""
    number: Any = value[0] if isinstance(value, (tuple, list)) and len(value) == 1 else value
    if isinstance(number, bool) or not isinstance(number, _INTEGERS) or number < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(number)


def _padding(padding: Any, geometry: Geometry, width: int) -> tuple[int, int]:
    """Return the (left, right) padding that a number, a pair or a name stands for."""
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
    """Check that the weight and the geometry suit x, and return the output's shape [B, N, T]."""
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


def _check_activation(activation: str | None, alpha: Tensor | None, beta: Tensor | None, **numbers: object) -> None:
    for name, number in numbers.items():
        if not isinstance(number, (float, Real)):
            raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    check_choice("activation", activation, reference.ACTIVATIONS)
    if (activation == "snake") != (alpha is not None) or (activation != "snake" and beta is not None):
        raise ValueError("activation='snake' needs alpha, and no other activation takes alpha or beta")


def _launch(
    backend: str, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, padding: tuple[int, int],
    output_padding: int, residual: Tensor | None, scale: float, activation: str | None, alpha: Tensor | None,
    beta: Tensor | None, negative_slope: float, config: Config, keep_input: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Pack the weight, build the epilogue, and launch. The arguments are those of `reference.conv1d`."""
    epilogue = op.Epilogue(factor=scale, activation=activation, slope=negative_slope, keep_input=keep_input)
    if bias is not None:
        epilogue = epilogue._replace(bias=dense_and_aligned(bias.float())[None])
    if residual is not None:
        epilogue = epilogue._replace(residuals=(channels_last(residual),))
    if alpha is not None:
        frequency, gain = coefficients(alpha, alpha if beta is None else beta, log_scale=False)
        epilogue = epilogue._replace(alpha=frequency, gain=gain)
    left, start = (0, padding[0]) if geometry.transposed else (padding[0], 0)
    length = geometry.output_length(x.shape[2], weight.shape[2], sum(padding), output_padding)
    packed = op.pack(weight, geometry, x.dtype, backend, rows=len(x) * (x.shape[2] if geometry.transposed else length))
    return op.convolve(channels_last(x), packed, left, start, length, epilogue, backend, config, fall_back=False)


KERNEL = Kernel(
    __name__, reference.conv1d, lambda *args, **options: _launch(*args, **options)[0], config_space=op.CONFIG_SPACE
)


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int | tuple[int, int] | str = 0,
    dilation: int = 1, groups: int = 1, *, transposed: bool = False, output_padding: int = 0,
    residual: Tensor | None = None, scale: float = 1.0, activation: str | None = None, alpha: Tensor | None = None,
    beta: Tensor | None = None, negative_slope: float = 0.01, backend: str | None = None, config: Config | None = None,
) -> Tensor:  # fmt: skip
    """Return activation(scale · (convolution + bias + residual)), for x [B, C, T] and a weight in PyTorch's layout.

    The first seven arguments are those of `F.conv1d`. `padding` may also be (left, right) or "causal". `activation` is
    None, "snake" (with `alpha`, and perhaps `beta`), "relu", "leaky_relu", "elu", "silu" or "tanh". The kernels return
    a channels-last tensor, and take one without a copy. It is differentiable.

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
    per_channel = shape[1:2], (1, shape[1], 1)
    for name, operand, shapes in (
        ("weight", weight, [weight.shape]),
        ("bias", bias, per_channel[:1]),
        ("residual", residual, [shape]),
        ("alpha", alpha, per_channel),
        ("beta", beta, per_channel),
    ):
        if operand is not None:
            check_operand(name, operand, x, *shapes)
    _check_activation(activation, alpha, beta, scale=scale, negative_slope=negative_slope)

    problem = None
    if not geometry.has_kernel(weight.shape):
        problem = "groups that are neither dense nor depthwise"
    elif residual is not None and residual.dtype != x.dtype:
        problem = "a residual of another type"
    elif max(x.shape[2] + left + right, shape[2]) > op.MAX_LENGTH:
        problem = "a length of 2³¹ or so"
    tensors, how = (
        (x, weight, bias, residual, alpha, beta),
        Settings(geometry, sides, extra, scale, activation, negative_slope, "", {}),
    )
    if problem or not is_recorded(tensors) or needs_custom_op(tensors) or why_no_custom_kernel(x):
        return KERNEL(*how.arguments(tensors), backend=backend, config=config, problem=problem)
    checked = KERNEL.check(backend, config)

    def differentiably(chosen: str) -> Tensor:
        if chosen == "torch" or not x.numel():
            return reference.conv1d(*how.arguments(tensors))
        return Convolution.apply(_launch, how._replace(backend=chosen, config=checked), *tensors)

    return runtime.run_on_backend(backend, x.device, x.dtype, differentiably)
