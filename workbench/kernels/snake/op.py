"""Runs a checked Snake call: straight on a kernel where nothing is watching, else as a PyTorch operator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import kernels
from .._common.launch_cache import Shortcut
from .._common.torch_modes import batched, intercepted, needs_plain_operators, plain_under, watched
from .._common.validation import Config, powers_of_two
from . import backward, reference

HINTS = {
    "block": powers_of_two(256, 16384),  # Triton: outputs per program
    "run": powers_of_two(4, 32),  # Triton: outputs a thread computes at once
    "warps": powers_of_two(1, 8),  # Triton: warps per program
    "tile": powers_of_two(32, 65536),  # Numba: outputs per pass
}


def default_hints(alias_free: bool, dtype: torch.dtype) -> dict[str, int]:
    """Within 5% of the best in the H100's sweeps, with small blocks so that short inputs fill the card too."""
    if not alias_free:
        return {"block": 1024, "run": 16, "warps": 2, "tile": 4096}
    if dtype == torch.float32:  # bound by memory, which short runs use best
        return {"block": 512, "run": 8, "warps": 1, "tile": 4096}
    return {"block": 2048, "run": 16, "warps": 1, "tile": 4096}  # bound by arithmetic, which long runs save


def _new_filter(device: torch.device) -> Tensor:
    return torch.tensor(reference.BIGVGAN_FILTER, dtype=torch.float32, device=device)


default_filter = functools.cache(_new_filter)


def _bind(backend: str, x: Tensor, y: Tensor, parameters: Sequence[Tensor], log_scale: bool, hints: Config) -> Any:
    hints = {**default_hints(len(parameters) == 4, x.dtype), **hints}
    return kernels(str(__package__), backend).bind(x, y, tuple(parameters), log_scale, hints)


def _specified(x: Tensor, parameters: Sequence[Any], log_scale: bool, dtype: torch.dtype) -> Tensor:
    alpha, beta, *filters = parameters
    function = reference.alias_free_snake if filters else reference.snake
    return function(x, alpha, beta, log_scale, *filters).to(dtype)


def _new_output(x: Tensor, alias_free: bool, dtype: torch.dtype) -> Tensor:
    """Laid out as eager PyTorch would: a convolution's result is contiguous, and a pointwise one follows its input."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format if alias_free else None)


def _fill(y: Tensor, x: Tensor, parameters: Sequence[Any], log_scale: bool, backend: str | None, hints: Config) -> None:
    """Write the result into `y`, which may be `x`. Autograd sees nothing of it."""
    device = x.device

    def fill(chosen: str) -> None:
        if chosen == "torch" or x.numel() == 0:
            y.copy_(_specified(x, parameters, log_scale, y.dtype))
            return
        # The kernels follow any strides between rows, but a row itself must be dense.
        long_rows = x.shape[2] > 1
        source = x.contiguous() if long_rows and x.stride(2) != 1 else x.resolve_neg()
        target = y.new_empty(y.shape) if long_rows and y.stride(2) != 1 else y
        dense = _for_a_kernel(parameters, device)
        _bind(chosen, source, target, dense, log_scale, hints)(source, target, *dense)
        if target is not y:
            y.copy_(target)

    runtime.on_backend(backend, device, x.dtype, fill)


def _dense(parameter: Tensor) -> Tensor:
    return (parameter.float() if parameter.dtype == torch.float64 else parameter).contiguous()


def _for_a_kernel(parameters: Sequence[Tensor | None], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(default_filter(device) if p is None else _dense(p) for p in parameters)


def _named(hints: list[int]) -> dict[str, int]:
    return {key: value for key, value in zip(HINTS, hints, strict=True) if value}


def _forward(
    x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, dtype: torch.dtype, backend: str | None, hints: list[int],
) -> Tensor:  # fmt: skip
    """`hints` has a value for each key of HINTS, or 0 for the default."""
    y = _new_output(x, alias_free, dtype)
    _fill(y, x, (alpha, beta, up, down) if alias_free else (alpha, beta), log_scale, backend, _named(hints))
    return y


operator = torch.library.custom_op("workbench::snake", _forward, mutates_args=())


@operator.register_fake
def _shape_only(x: Tensor, *rest: Any) -> Tensor:
    alias_free, _, dtype = rest[4:7]
    return _new_output(x, alias_free, dtype)


def _gradients(
    grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, backend: str | None, hints: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, and those of α and β as one float32 tensor [2, C]."""
    parameters = _for_a_kernel((alpha, beta, up, down) if alias_free else (alpha, beta), x.device)
    return backward.gradients(grad, x, parameters, log_scale, backend, _named(hints))


backward_operator = torch.library.custom_op("workbench::snake_backward", _gradients, mutates_args=())


@backward_operator.register_fake
def _shapes_of_gradients(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.alias_free, ctx.log_scale, _, ctx.backend, ctx.hints = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if torch.is_grad_enabled() or needed[3] or needed[4]:
        return _through_the_reference(ctx, grad)
    _, alpha, beta, *_ = saved = ctx.saved_tensors
    function: Any = backward_operator if intercepted((grad, *saved)) or batched(grad) else _gradients
    of_x, sums = function(grad, *saved, ctx.alias_free, ctx.log_scale, ctx.backend, ctx.hints)
    of_alpha, of_beta = sums[0].view_as(alpha).clone(), sums[1].view_as(beta).clone()  # a caller may write to one
    return of_x, of_alpha, of_beta, *[None] * 7


def _through_the_reference(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For higher derivatives, and for filters that are trained: recompute the reference and differentiate that."""
    higher, needed = torch.is_grad_enabled(), ctx.needs_input_grad
    with torch.enable_grad():
        # A view of each input keeps their gradients apart when β is α, or when x was computed from α.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        x, *parameters = inputs
        y = _specified(x, parameters if ctx.alias_free else parameters[:2], ctx.log_scale, grad.dtype)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
        grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=higher, allow_unused=True))
    return tuple(next(grads) if need else None for need in needed)


operator.register_autograd(_backward, setup_context=_save_inputs)


class Snake(torch.autograd.Function):
    """The operator for where autograd alone is watching. It costs the host much less."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_inputs(ctx, inputs, y := _forward(*inputs))
        return y

    backward = staticmethod(_backward)


def call(
    x: Tensor, parameters: tuple[Any, ...], log_scale: bool, dtype: torch.dtype, backend: str | None, hints: Config
) -> Tensor:
    """`parameters` is (α, β), or (α, β, up, down) for the alias-free form, where a filter may be None."""
    alias_free = len(parameters) == 4
    backend = plain_under(needs_plain_operators(x), backend)
    if backend == "torch" or (
        not torch.compiler.is_compiling() and runtime.choose(backend, x.device, x.dtype) == "torch"
    ):
        return _specified(x, parameters, log_scale, dtype)
    if watched((x, *parameters)):
        if torch.compiler.is_compiling():  # `default_filter` would be cached in the memory of the compiler's CUDA graph
            parameters = tuple([_new_filter(x.device) if p is None else p for p in parameters])
        padded = parameters if alias_free else (*parameters, None, None)
        function: Any = operator if intercepted((x, *parameters)) else Snake.apply
        return function(x, *padded, alias_free, log_scale, dtype, backend, [hints.get(key, 0) for key in HINTS])
    y = _new_output(x, alias_free, dtype)
    _fill(y, x, parameters, log_scale, backend, hints)
    return y


def shortcut(x: Tensor, y: Tensor, parameters: Sequence[Tensor], log_scale: bool, hints: Config) -> Shortcut | None:
    """After `call` has given y: a cheap way to repeat it. None unless it was one launch and nothing more."""
    if watched((x, *parameters)) or (x.is_cuda and x.get_device() != torch.cuda.current_device()):
        return None
    ready = all(p is _dense(p) and p.device == x.device for p in parameters)
    if not ready or x.stride(2) != 1 or y.stride(2) != 1 or x.is_neg():
        return None
    if (backend := runtime.choose(None, x.device, x.dtype)) == "torch":
        return None
    return Shortcut(_bind(backend, x, y, parameters, log_scale, hints), x, y, parameters)


def call_in_place(
    x: Tensor, parameters: tuple[Any, ...], log_scale: bool, backend: str | None, hints: Config
) -> Tensor:
    """Plain Snake, into x. Wherever PyTorch has rules for writing to a tensor, its `copy_` applies them."""
    if needs_plain_operators(x) or watched((x, *parameters)):
        return x.copy_(call(x.clone(), parameters, log_scale, x.dtype, backend, hints))
    if x.is_neg() or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return x.copy_(call(x, parameters, log_scale, x.dtype, backend, hints))
    _fill(x, x, parameters, log_scale, backend, hints)
    torch.autograd.graph.increment_version(x)
    return x
