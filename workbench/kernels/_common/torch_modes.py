"""Detects the PyTorch modes that must see a kernel call: autograd, compilers, dispatch modes and `torch.func`.

A raw kernel launch is invisible to all of them. Depending on the mode, the call then goes through a custom op, an
autograd.Function, or the plain PyTorch reference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import runtime
from .torch_internals import active_transform, has_dispatch_mode, is_exporting, is_legacy_batched

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)  # TorchScript is being removed


def why_no_custom_kernel(x: Tensor) -> str | None:
    """The active mode that supports only PyTorch's built-in operators, if there is one."""
    if torch.compiler.is_compiling():
        return "torch.export, whose result must run without this package" if is_exporting() else active_transform()
    if _is_tracing():
        return "torch.jit.trace, whose result must run without this package"
    return active_transform() or (None if type(x) in PLAIN_TENSORS else f"the tensor subclass {type(x).__name__}")


def fall_back_if(reason: str | None, backend: str | None) -> str | None:
    """Returns "torch" if there is a `reason` that no kernel may run, and else `backend`."""
    if reason is None or backend == "torch":
        return backend
    if backend is not None:
        raise runtime.BackendError(f"backend={backend!r} cannot run under {reason}; leave backend as None")
    runtime.warn_once(f"using plain PyTorch under {reason}")
    return "torch"


def needs_custom_op(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass must see the call, which needs a custom op."""
    if torch.compiler.is_compiling() or has_dispatch_mode():
        return True
    return any(t is not None and type(t) not in PLAIN_TENSORS for t in tensors)


def is_recorded(tensors: Sequence[Tensor | None]) -> bool:
    """Whether anything records the call: autograd, a compiler, a dispatch mode or a tensor subclass."""
    return needs_custom_op(tensors) or (
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    )


def is_vmapped(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap, as it does for a vectorised Jacobian."""
    return active_transform() is not None or is_legacy_batched(grad)
