"""Detects the PyTorch modes that must see a kernel call: autograd, compilers, dispatch modes and `torch.func`.

A raw kernel launch is invisible to all of them. Depending on the mode, the call then goes through a custom op, an
autograd.Function, or the plain PyTorch reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .torch_internals import active_transform, has_dispatch_mode, is_exporting, is_legacy_batched

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)  # TorchScript is being removed


def why_no_custom_kernel(x: Tensor) -> str | None:
    """Return the name of an active mode that supports only PyTorch's built-in operators, or None."""
    if torch.compiler.is_compiling():
        return "torch.export, whose result must run without this package" if is_exporting() else active_transform()
    if _is_tracing():
        return "torch.jit.trace, whose result must run without this package"
    return active_transform() or (None if type(x) in PLAIN_TENSORS else f"the tensor subclass {type(x).__name__}")


def fall_back_if(reason: str | None, backend: str | None) -> str | None:
    """Return "torch", with a warning, if there is a `reason` that no kernel may run. Otherwise return `backend`.

    If the user named a kernel's back end, the reason is raised as an error.
    """
    if reason is None or backend == "torch":
        return backend
    if backend is not None:
        raise runtime.BackendError(f"backend={backend!r} cannot run under {reason}; leave backend as None")
    runtime.warn_once(f"using plain PyTorch under {reason}")
    return "torch"


def needs_custom_op(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether a compiler, a dispatch mode or a tensor subclass must see the call as a custom op."""
    if torch.compiler.is_compiling() or has_dispatch_mode():
        return True
    for tensor in tensors:  # noqa: SIM110 (every kernel call comes here, and a generator takes twice as long)
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            return True
    return False


def is_recorded(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether anything records the call: autograd, a compiler, a dispatch mode or a tensor subclass."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return needs_custom_op(tensors)


def is_vmapped(grad: Tensor) -> bool:
    """Return whether a backward pass runs under vmap, as it does for a vectorised Jacobian."""
    return active_transform() is not None or is_legacy_batched(grad)


def gradients_by_autograd(
    function: Callable[..., Any], tensors: Sequence[Tensor | None], needed: Sequence[bool], grad: Any
) -> list[Tensor | None]:
    """In a backward pass, compute a function again, and let autograd find the gradients of the `needed` tensors.

    This serves higher derivatives. A view of each tensor keeps their gradients apart if one was computed from another,
    and keeps their hooks from running twice.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        views: list[Any] = [each if each is None else each.view_as(each) for each in tensors]
        wanted = [each for each, need in zip(views, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(function(*views), wanted, grad, create_graph=create_graph, allow_unused=True))
    return [next(grads) if need else None for need in needed]
