"""Dispatches a validated Snake call: to a raw kernel launch, an autograd.Function, a custom op, or the reference."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend
from .._common.launch_cache import CachedLaunch
from .._common.torch_modes import fall_back_if, is_recorded, is_vmapped, needs_custom_op, why_no_custom_kernel
from .._common.validation import Config, powers_of_two
from . import backward, reference

CONFIG_SPACE = {
    "block": powers_of_two(256, 16384),  # Triton: outputs per program
    "run": powers_of_two(4, 32),  # Triton: outputs a thread computes at once
    "warps": powers_of_two(1, 8),  # Triton: warps per program
    "tile": powers_of_two(32, 65536),  # Numba: outputs per pass
}


def default_config(alias_free: bool, dtype: torch.dtype) -> dict[str, int]:
    """Within 5% of the best in the H100's sweeps, with small blocks so that short inputs fill the card too."""
    if not alias_free:
        return {"block": 1024, "run": 16, "warps": 2, "tile": 4096}
    if dtype == torch.float32:  # memory-bound: short runs give the best occupancy
        return {"block": 512, "run": 8, "warps": 1, "tile": 4096}
    return {"block": 2048, "run": 16, "warps": 1, "tile": 4096}  # compute-bound: long runs recompute less halo


def flops_per_output(alias_free: bool) -> int:
    """A Snake counts as five. The alias-free form has two, and 24 multiply-adds."""
    return 58 if alias_free else 5


def _new_filter(device: torch.device) -> Tensor:
    return torch.tensor(reference.BIGVGAN_FILTER, dtype=torch.float32, device=device)


default_filter = functools.cache(_new_filter)


def _bind(backend: str, x: Tensor, y: Tensor, parameters: Sequence[Tensor], log_scale: bool, config: Config) -> Any:
    config = {**default_config(len(parameters) == 4, x.dtype), **config}
    return load_backend(str(__package__), backend).bind(x, y, tuple(parameters), log_scale, config)


def _reference(x: Tensor, parameters: Sequence[Any], log_scale: bool, dtype: torch.dtype) -> Tensor:
    alpha, beta, *filters = parameters
    function = reference.alias_free_snake if filters else reference.snake
    return function(x, alpha, beta, log_scale, *filters).to(dtype)


def _new_output(x: Tensor, alias_free: bool, dtype: torch.dtype) -> Tensor:
    """With eager PyTorch's layout: a convolution's result is contiguous, and a pointwise op's follows its input."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format if alias_free else None)


def _compute_into(
    y: Tensor, x: Tensor, parameters: Sequence[Any], log_scale: bool, backend: str | None, config: Config
) -> None:
    """Write the result into `y`, which may be `x`. This is invisible to autograd."""
    device = x.device

    def run(chosen: str) -> None:
        if chosen == "torch" or x.numel() == 0:
            y.copy_(_reference(x, parameters, log_scale, y.dtype))
            return
        # The kernels follow any strides between rows, but a row itself must be dense.
        long_rows = x.shape[2] > 1
        source = x.contiguous() if long_rows and x.stride(2) != 1 else x.resolve_neg()
        target = y.new_empty(y.shape) if long_rows and y.stride(2) != 1 else y
        dense = _kernel_parameters(parameters, device)
        _bind(chosen, source, target, dense, log_scale, config)(source, target, *dense)
        if target is not y:
            y.copy_(target)

    runtime.run_on_backend(backend, device, x.dtype, run)


def _as_kernel_input(parameter: Tensor) -> Tensor:
    return (parameter.float() if parameter.dtype == torch.float64 else parameter).contiguous()


def _kernel_parameters(parameters: Sequence[Tensor | None], device: torch.device) -> tuple[Tensor, ...]:
    return tuple(default_filter(device) if p is None else _as_kernel_input(p) for p in parameters)


def _config_from_list(config: list[int]) -> dict[str, int]:
    return {key: value for key, value in zip(CONFIG_SPACE, config, strict=True) if value}


def _forward(
    x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, dtype: torch.dtype, backend: str | None, config: list[int],
) -> Tensor:  # fmt: skip
    """A custom op cannot take a dict, so `config` has a value for each key of CONFIG_SPACE, with 0 for the default."""
    y = _new_output(x, alias_free, dtype)
    parameters = (alpha, beta, up, down) if alias_free else (alpha, beta)
    _compute_into(y, x, parameters, log_scale, backend, _config_from_list(config))
    return y


operator = torch.library.custom_op("workbench::snake", _forward, mutates_args=())


@operator.register_fake
def _fake_forward(x: Tensor, *rest: Any) -> Tensor:
    alias_free, _, dtype = rest[4:7]
    return _new_output(x, alias_free, dtype)


def _gradients(
    grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, backend: str | None, config: list[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The gradient of x, and those of α and β as one float32 tensor [2, C]."""
    parameters = _kernel_parameters((alpha, beta, up, down) if alias_free else (alpha, beta), x.device)
    return backward.gradients(grad, x, parameters, log_scale, backend, _config_from_list(config))


backward_operator = torch.library.custom_op("workbench::snake_backward", _gradients, mutates_args=())


@backward_operator.register_fake
def _fake_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.alias_free, ctx.log_scale, _, ctx.backend, ctx.config = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if torch.is_grad_enabled() or needed[3] or needed[4]:
        return _backward_by_autograd(ctx, grad)
    _, alpha, beta, *_ = saved = ctx.saved_tensors
    function: Any = backward_operator if needs_custom_op((grad, *saved)) or is_vmapped(grad) else _gradients
    dx, sums = function(grad, *saved, ctx.alias_free, ctx.log_scale, ctx.backend, ctx.config)
    # cloned, as a caller may modify one in place
    d_alpha, d_beta = sums[0].view_as(alpha).clone(), sums[1].view_as(beta).clone()
    return dx, d_alpha, d_beta, *[None] * 7


def _backward_by_autograd(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For higher derivatives and trainable filters: recompute the reference, and let autograd differentiate it."""
    create_graph, needed = torch.is_grad_enabled(), ctx.needs_input_grad
    with torch.enable_grad():
        # A view of each input keeps their gradients apart when β is α, or when x was computed from α.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        x, *parameters = inputs
        y = _reference(x, parameters if ctx.alias_free else parameters[:2], ctx.log_scale, grad.dtype)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
        grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph, allow_unused=True))
    return tuple(next(grads) if need else None for need in needed)


operator.register_autograd(_backward, setup_context=_save_inputs)


class Snake(torch.autograd.Function):
    """Used when only autograd records the call. Its host overhead is much lower than the custom op's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_inputs(ctx, inputs, y := _forward(*inputs))
        return y

    backward = staticmethod(_backward)


def call(
    x: Tensor, parameters: tuple[Any, ...], log_scale: bool, dtype: torch.dtype, backend: str | None, config: Config
) -> Tensor:
    """`parameters` is (α, β), or (α, β, up, down) for the alias-free form, where a filter may be None."""
    alias_free = len(parameters) == 4
    backend = fall_back_if(why_no_custom_kernel(x), backend)
    if backend == "torch" or (
        not torch.compiler.is_compiling() and runtime.select_backend(backend, x.device, x.dtype) == "torch"
    ):
        return _reference(x, parameters, log_scale, dtype)
    if is_recorded((x, *parameters)):
        if torch.compiler.is_compiling():  # `default_filter` would be cached in the memory of the compiler's CUDA graph
            parameters = tuple([_new_filter(x.device) if p is None else p for p in parameters])
        padded = parameters if alias_free else (*parameters, None, None)
        function: Any = operator if needs_custom_op((x, *parameters)) else Snake.apply
        return function(x, *padded, alias_free, log_scale, dtype, backend, [config.get(key, 0) for key in CONFIG_SPACE])
    y = _new_output(x, alias_free, dtype)
    _compute_into(y, x, parameters, log_scale, backend, config)
    return y


def cached_launch(
    x: Tensor, y: Tensor, parameters: Sequence[Tensor], log_scale: bool, config: Config
) -> CachedLaunch | None:
    """After `call` has returned y: a cheap way to repeat that call, or None if it needed more than one launch."""
    if is_recorded((x, *parameters)) or (x.is_cuda and x.get_device() != torch.cuda.current_device()):
        return None
    ready = all(p is _as_kernel_input(p) and p.device == x.device for p in parameters)
    if not ready or x.stride(2) != 1 or y.stride(2) != 1 or x.is_neg():
        return None
    if (backend := runtime.select_backend(None, x.device, x.dtype)) == "torch":
        return None
    try:
        return CachedLaunch(_bind(backend, x, y, parameters, log_scale, config), x, y, parameters)
    except runtime.KernelError:  # `call` has fallen back
        return None


def call_in_place(
    x: Tensor, parameters: tuple[Any, ...], log_scale: bool, backend: str | None, config: Config
) -> Tensor:
    """Plain Snake in place. Where PyTorch restricts or tracks in-place writes, `copy_` applies its rules for us."""
    if why_no_custom_kernel(x) or is_recorded((x, *parameters)):
        return x.copy_(call(x.clone(), parameters, log_scale, x.dtype, backend, config))
    if x.is_neg() or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return x.copy_(call(x, parameters, log_scale, x.dtype, backend, config))
    _compute_into(x, x, parameters, log_scale, backend, config)
    torch.autograd.graph.increment_version(x)
    return x
