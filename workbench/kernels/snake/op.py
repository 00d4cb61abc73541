"""Dispatches a validated Snake call: to a raw kernel launch, an autograd.Function, a custom op, or the reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import Kernel
from .._common.torch_internals import guard_and_allocator
from .._common.torch_modes import (
    fall_back_if,
    gradients_by_autograd,
    is_recorded,
    is_vmapped,
    needs_custom_op,
    why_no_custom_kernel,
)
from .._common.validation import Config, powers_of_two
from . import backward, reference
from .variant import CAUSAL, Geometry, Variant

CONFIG_SPACE = {
    "block": powers_of_two(256, 16384),  # Triton: outputs per program
    "run": powers_of_two(4, 32),  # Triton: outputs a thread computes at once
    "warps": powers_of_two(1, 8),  # Triton: warps per program
    "tile": powers_of_two(32, 65536),  # Numba: outputs per pass
}


def default_config(geometry: Geometry | None, dtype: torch.dtype) -> dict[str, int]:
    """Return a config within 5% of the best in the H100's sweeps. Plain Snake has no `geometry`.

    Its small blocks let short inputs fill the card.
    """
    if geometry is None:
        return {"block": 1024, "run": 16, "warps": 2, "tile": 4096}
    flops = flops_per_output(geometry)
    if dtype == torch.float32 and flops <= 60:
        return {"block": 512, "run": 8, "warps": 1, "tile": 4096}  # memory-bound: short runs give the best occupancy
    block = 1024 if dtype == torch.float32 and flops <= 90 else 2048
    return {"block": block, "run": 16, "warps": 1, "tile": 4096}  # compute-bound: long runs recompute less halo


def flops_per_output(geometry: Geometry | None) -> int:
    """Return the FLOPs per output sample: 5 for each Snake, and a multiply-add for each tap of the two filters."""
    return 5 if geometry is None else 5 * geometry.ratio + 2 * (geometry.up_taps + geometry.down_taps)


def _new_filter(device: torch.device, ratio: int) -> Tensor:
    return torch.tensor(reference.DEFAULT_FILTERS[ratio], dtype=torch.float32, device=device)


default_filter = functools.cache(_new_filter)


def _bind(backend: str, x: Tensor, y: Tensor, parameters: Sequence[Tensor], variant: Variant, config: Config) -> Any:
    config = {**default_config(variant.geometry(parameters), x.dtype), **config}
    return KERNEL.module(backend).bind(x, y, tuple(parameters), variant, config)


def _reference(x: Tensor, parameters: Sequence[Any], variant: Variant, dtype: torch.dtype) -> Tensor:
    alpha, beta, *filters = parameters
    if not filters:
        return reference.snake(x, alpha, beta, variant.log_scale).to(dtype)
    up, down = filters
    return reference.alias_free_snake(x, alpha, beta, variant.log_scale, up, down, variant.ratio, variant.causal).to(
        dtype
    )


def _new_output(x: Tensor, alias_free: bool, dtype: torch.dtype) -> Tensor:
    """Allocate the result in eager PyTorch's layout: contiguous if alias-free, and otherwise like x."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format if alias_free else None)


def _reference_into(x: Tensor, y: Tensor, parameters: Sequence[Any], variant: Variant) -> None:
    y.copy_(_reference(x, parameters, variant, y.dtype))


def _has_dense_rows(x: Tensor) -> bool:
    return x.is_contiguous() or x.stride(2) == 1 or x.shape[2] <= 1


def _launch(backend: str, x: Tensor, y: Tensor, parameters: Sequence[Any], variant: Variant, config: Config) -> None:
    """Write the result into `y`, which may be `x`. This is invisible to autograd."""
    # The kernels follow any strides between rows, but a row itself must be dense.
    source = x.resolve_neg() if _has_dense_rows(x) else x.contiguous()
    target = y if _has_dense_rows(y) else y.new_empty(y.shape)
    dense = kernel_parameters(parameters, x.device, variant.ratio)
    _bind(backend, source, target, dense, variant, config)(source, target, *dense)
    if target is not y:
        y.copy_(target)


KERNEL = Kernel(str(__package__), _reference_into, _launch, config_space=CONFIG_SPACE)


def _as_kernel_input(parameter: Tensor) -> Tensor:
    return (parameter.float() if parameter.dtype == torch.float64 else parameter).contiguous()


def kernel_parameters(parameters: Sequence[Tensor | None], device: torch.device, ratio: int) -> tuple[Tensor, ...]:
    return tuple([default_filter(device, ratio) if p is None else _as_kernel_input(p) for p in parameters])


def _config_from_list(config: list[int]) -> dict[str, int]:
    return {key: value for key, value in zip(CONFIG_SPACE, config, strict=True) if value}


def _forward(
    x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, dtype: torch.dtype, backend: str | None, config: list[int],
    ratio: int = 2, causal: int = 0,
) -> Tensor:  # fmt: skip
    """Run the forward kernel, as the custom op does.

    A custom op cannot take a dict, so `config` has a value for each key of CONFIG_SPACE, with 0 for the default.
    `causal` is an index into CAUSAL.
    """
    y = _new_output(x, alias_free, dtype)
    parameters = (alpha, beta, up, down) if alias_free else (alpha, beta)
    KERNEL.run(backend, x, y, parameters, Variant(log_scale, ratio, CAUSAL[causal]), config=_config_from_list(config))
    return y


def geometry_of_call(args: Sequence[Any]) -> Geometry | None:
    """Return the geometry of a call of the custom op, from whose `args` PyTorch drops the trailing defaults."""
    ratio, causal = list(args[10:]) + [2, 0][len(args) - 10 :]
    return Variant(args[6], ratio, CAUSAL[causal]).geometry(args[1 : 5 if args[5] else 3])


operator = torch.library.custom_op("workbench::snake", _forward, mutates_args=())


@operator.register_fake
def _fake_forward(x: Tensor, *rest: Any) -> Tensor:
    alias_free, _, dtype = rest[4:7]
    return _new_output(x, alias_free, dtype)


def _gradients(
    grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor, up: Tensor | None, down: Tensor | None,
    alias_free: bool, log_scale: bool, backend: str | None, config: list[int], ratio: int = 2, causal: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the gradient of x, and those of α and β as one float32 tensor [2, C]."""
    parameters = kernel_parameters((alpha, beta, up, down) if alias_free else (alpha, beta), x.device, ratio)
    variant = Variant(log_scale, ratio, CAUSAL[causal])
    return backward.gradients(grad, x, parameters, variant, backend, _config_from_list(config))


backward_operator = torch.library.custom_op("workbench::snake_backward", _gradients, mutates_args=())


@backward_operator.register_fake
def _fake_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float32)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.alias_free, ctx.log_scale, _, ctx.backend, ctx.config, ctx.ratio, ctx.causal = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if torch.is_grad_enabled() or needed[3] or needed[4]:
        return _backward_by_autograd(ctx, grad)
    _, alpha, beta, *_ = saved = ctx.saved_tensors
    function: Any = backward_operator if needs_custom_op((grad, *saved)) or is_vmapped(grad) else _gradients
    dx, sums = function(grad, *saved, ctx.alias_free, ctx.log_scale, ctx.backend, ctx.config, ctx.ratio, ctx.causal)
    # Clone both, as they share one buffer and a caller may modify either in place.
    d_alpha, d_beta = sums[0].view_as(alpha).clone(), sums[1].view_as(beta).clone()
    return dx, d_alpha, d_beta, *[None] * (len(needed) - 3)


def _backward_by_autograd(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Recompute the reference and let autograd differentiate it, for higher derivatives and trainable filters."""
    variant, needed = Variant(ctx.log_scale, ctx.ratio, CAUSAL[ctx.causal]), ctx.needs_input_grad

    def snake(x: Tensor, *parameters: Tensor) -> Tensor:
        return _reference(x, parameters if ctx.alias_free else parameters[:2], variant, grad.dtype)

    return *gradients_by_autograd(snake, ctx.saved_tensors, needed[:5], grad), *[None] * (len(needed) - 5)


operator.register_autograd(_backward, setup_context=_save_inputs)


class Snake(torch.autograd.Function):
    """The kernel as an autograd.Function, for calls that only autograd records. It costs less than the custom op."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_inputs(ctx, inputs, y := _forward(*inputs))
        return y

    backward = staticmethod(_backward)


def call(
    x: Tensor, parameters: tuple[Any, ...], variant: Variant, dtype: torch.dtype, backend: str | None, config: Config
) -> Tensor:
    """Return the Snake of x [B, C, T] in `dtype`, by the cheapest route that PyTorch's active modes allow.

    `parameters` is (α, β), or (α, β, up, down) for the alias-free form, where a filter may be None.
    """
    alias_free = len(parameters) == 4
    backend = fall_back_if(why_no_custom_kernel(x), backend)
    if backend == "torch" or (
        not torch.compiler.is_compiling() and runtime.select_backend(backend, x.device, x.dtype) == "torch"
    ):
        return _reference(x, parameters, variant, dtype)
    if is_recorded((x, *parameters)):
        if torch.compiler.is_compiling():  # the cached `default_filter` must not live in a CUDA graph's memory pool
            parameters = tuple([_new_filter(x.device, variant.ratio) if p is None else p for p in parameters])
        padded = parameters if alias_free else (*parameters, None, None)
        function: Any = operator if needs_custom_op((x, *parameters)) else Snake.apply
        sizes, causal = [config.get(key, 0) for key in CONFIG_SPACE], CAUSAL.index(variant.causal)
        return function(x, *padded, alias_free, variant.log_scale, dtype, backend, sizes, variant.ratio, causal)
    y = _new_output(x, alias_free, dtype)
    KERNEL.run(backend, x, y, parameters, variant, config=config)
    return y


class CachedLaunch:
    """Repeats a kernel launch without repeating the Python checks that led to it.

    On short inputs a vocoder is bound by the host. Reading each tensor's shape, dtype and device in Python costs as
    much as the launch itself, so we use torch.compile's tensor guard, which checks them all in one C++ call.

    It is built from one untraced call on the current device, with input `x` and output `y`.
    `launch(x, y, *parameters)` runs the same kernel on other tensors of the same layout.
    """

    def __init__(self, launch: Callable[..., None], x: Tensor, y: Tensor, parameters: Sequence[Tensor]) -> None:
        self.launch, self.device_type = launch, x.device.type
        self.current_device = torch.cuda.current_device if x.is_cuda else lambda: -1
        self.skip = int(parameters[0] is parameters[1])  # the guard rejects duplicate tensors, so skip α when β is α
        self.guard = guard_and_allocator((x, *parameters[self.skip :]), y)
        self.state = self._state(x)

    def _state(self, x: Tensor) -> tuple[object, ...]:
        """Return the state that the tensor guard does not cover."""
        autocast = torch.get_autocast_dtype(self.device_type)
        return torch.is_grad_enabled(), autocast, x.data_ptr() % 16, self.current_device()

    def __call__(self, x: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """Return the result, or None if this call does not match the cached one."""
        if self.guard is None or (self.skip and parameters[0] is not parameters[1]):
            return None
        matches, allocate = self.guard
        if not matches(x, *parameters[self.skip :]) or self._state(x) != self.state:
            return None
        y = allocate()
        self.launch(x, y, *parameters)
        return y


def cached_launch(
    x: Tensor, y: Tensor, parameters: Sequence[Tensor], variant: Variant, config: Config
) -> CachedLaunch | None:
    """Return a cheap way to repeat the `call` that returned y, or None if that call was not a single raw launch."""
    if is_recorded((x, *parameters)) or (x.is_cuda and x.get_device() != torch.cuda.current_device()):
        return None
    ready = all(p is _as_kernel_input(p) and p.device == x.device for p in parameters)
    if not ready or x.stride(2) != 1 or y.stride(2) != 1 or x.is_neg():
        return None
    if (backend := runtime.select_backend(None, x.device, x.dtype)) == "torch":
        return None
    try:
        return CachedLaunch(_bind(backend, x, y, parameters, variant, config), x, y, parameters)
    except runtime.KernelError:  # `call` has fallen back
        return None


def call_in_place(
    x: Tensor, parameters: tuple[Any, ...], variant: Variant, backend: str | None, config: Config
) -> Tensor:
    """Apply plain Snake in place. Where PyTorch restricts or tracks in-place writes, `copy_` applies its rules."""
    if why_no_custom_kernel(x) or is_recorded((x, *parameters)):
        return x.copy_(call(x.clone(), parameters, variant, x.dtype, backend, config))
    if x.is_neg() or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return x.copy_(call(x, parameters, variant, x.dtype, backend, config))
    KERNEL.run(backend, x, x, parameters, variant, config=config)
    torch.autograd.graph.increment_version(x)
    return x
