"""What in PyTorch must see a kernel call. A kernel is a black box to all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import runtime
from .torch_internals import active_transform, has_dispatch_mode, is_exporting, is_legacy_batched

_ORDINARY = (Tensor, torch.nn.Parameter)
_is_tracing = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)  # TorchScript is being removed


def needs_plain_operators(x: Tensor) -> str | None:
    """What is going on that only PyTorch's own operators can serve, if anything."""
    if torch.compiler.is_compiling():
        return "torch.export, whose result must run without this package" if is_exporting() else active_transform()
    if _is_tracing():
        return "torch.jit.trace, whose result must run without this package"
    return active_transform() or (None if type(x) in _ORDINARY else f"the tensor subclass {type(x).__name__}")


def plain_under(reason: str | None, backend: str | None) -> str | None:
    """`backend`, or "torch" if there is a reason that no kernel may run."""
    if reason is None or backend == "torch":
        return backend
    if backend is not None:
        raise runtime.BackendError(f"backend={backend!r} cannot run under {reason}; leave backend as None")
    runtime.say_once(f"using plain PyTorch under {reason}")
    return "torch"


def intercepted(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a compiler, a dispatch mode or a tensor subclass must see the call, which then has to be an operator."""
    if torch.compiler.is_compiling() or has_dispatch_mode():
        return True
    return any(t is not None and type(t) not in _ORDINARY for t in tensors)


def watched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether one of those, or autograd, must see it."""
    return intercepted(tensors) or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))


def batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap, as it does for a vectorised Jacobian."""
    return active_transform() is not None or is_legacy_batched(grad)
