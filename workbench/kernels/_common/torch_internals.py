"""The private parts of PyTorch that the fast paths call, where there is no public way. Checked on torch 2.7 to 2.16.

Any release may drop one, so each is looked up when it is used. If it is gone, its function warns once, and either does
the same work more slowly or gives the answer under which no fast path runs.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as nn_module
from torch.nn.utils import parametrize

from ... import runtime


def _warn(consequence: str, error: Exception) -> None:
    runtime.say_once(f"{consequence}: {runtime.private_api_changed(error)}")


def is_exporting() -> bool:
    """Dynamo must run this and not trace it: up to torch 2.11, it takes `is_exporting()` for true under compile too."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")  # torch 2.7's strict export sets the flag too late
    tracer = getattr(getattr(dynamo, "tls", None), "current_tx", None)
    return torch.compiler.is_exporting() or getattr(tracer, "export", False)


# This is torch.compiler.assume_constant_result, without the seconds that importing the compiler takes.
vars(is_exporting)["_dynamo_marked_constant"] = True


def active_transform() -> str | None:
    """The function transform that is running, if any. The caller warns, as it does for every such reason."""
    try:
        if torch._C._are_functorch_transforms_active():
            return "torch.func"
        return "forward-mode differentiation" if forward_ad._current_level >= 0 else None
    except AttributeError:
        return "a version of torch that does not tell whether torch.func or forward-mode differentiation is active"


def has_dispatch_mode() -> bool:
    try:
        return torch._C._len_torch_dispatch_stack() > 0
    except AttributeError as error:
        _warn("the kernels run as PyTorch operators, which costs more for each call", error)
        return True


def is_legacy_batched(tensor: Tensor) -> bool:
    """Whether it comes from the older vmap, which `torch.autograd.grad(is_grads_batched=True)` uses."""
    try:
        return torch._C._functorch.is_legacy_batchedtensor(tensor)
    except AttributeError as error:
        _warn("the backward kernel runs as a PyTorch operator, which costs more for each call", error)
        return True


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Raises BackendError if there is a mode and it cannot be suspended."""
    if not has_dispatch_mode():
        return contextlib.nullcontext()
    try:
        return torch.utils._python_dispatch._disable_current_modes()
    except AttributeError as error:
        raise runtime.BackendError(runtime.private_api_changed(error)) from error


def global_hook(*, backward: bool = False) -> str | None:
    """Why every module must be called in the ordinary way, if that is so."""
    try:
        hooked: object = nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks
        hooked = hooked or (backward and (nn_module._global_backward_hooks or nn_module._global_backward_pre_hooks))
    except AttributeError as error:
        return runtime.private_api_changed(error)
    return "there is a hook on all modules" if hooked else None


def parametrization_cache() -> str | None:
    """Why a parametrized weight may not be what its parameters give now, if that is so."""
    try:
        return "parametrizations are being cached" if parametrize._cache_enabled else None
    except AttributeError as error:
        return runtime.private_api_changed(error)


def addmm_activation(bias: Tensor, left: Tensor, right: Tensor, *, gelu: bool) -> Tensor:
    """ReLU or the tanh form of GELU of `bias + left @ right`, in the epilogue of cuBLASLt's GEMM."""
    try:
        fused = torch._addmm_activation
    except AttributeError as error:
        _warn("linear applies its activation in a second kernel", error)
        y = torch.addmm(bias, left, right)
        return torch.nn.functional.gelu(y, approximate="tanh") if gelu else y.relu()
    return fused(bias, left, right, use_gelu=gelu)


def weight_norm(direction: Tensor, magnitude: Tensor, axis: int) -> Tensor:
    try:
        return torch._weight_norm(direction, magnitude, axis)
    except AttributeError as error:
        _warn("weight norm takes several kernels", error)
        return direction * (magnitude / torch.norm_except_dim(direction, 2, axis))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few launches, however many tensors there are."""
    try:
        torch._foreach_copy_(targets, sources)
    except AttributeError as error:
        _warn("weights are cast one by one", error)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def guard_and_allocator(inputs: Sequence[Tensor], y: Tensor) -> tuple[Callable[..., bool], Callable[[], Tensor]] | None:
    """What torch.compile uses to repeat a call: a test that later inputs are like these, and a maker of outputs like y.

    The test checks class, shape, strides, type, device and requires_grad; that autocast, inference mode, tracing and
    torch.func are as they are now; and that forward-mode differentiation and dispatch modes are off.
    """
    sizes, strides = [list(t.shape) for t in inputs], [list(t.stride()) for t in inputs]
    try:
        guards: Any = torch._C._dynamo.guards
        check = guards.TensorGuards(*inputs, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        empty, modes = getattr(guards, f"_empty_strided_{y.device.type}"), torch._C._len_torch_dispatch_stack
    except (AttributeError, TypeError) as error:
        _warn("repeated calls are checked in Python, which is slower on short inputs", error)
        return None

    def is_alike(*given: Tensor) -> bool:
        return check(*given) and forward_ad._current_level < 0 and not modes()

    return is_alike, functools.partial(empty, tuple(y.shape), y.stride(), y.dtype)
