"""What in PyTorch must see a kernel call. A kernel is a black box to all of it."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import runtime

_ORDINARY = (Tensor, torch.nn.Parameter)


def _exporting() -> bool:
    """Not `torch.compiler.is_exporting()`: in torch 2.11 and before, that is true under torch.compile too."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")  # torch 2.7's strict export sets the flag too late
    tracer = getattr(getattr(dynamo, "tls", None), "current_tx", None)
    return torch.compiler._is_exporting_flag or getattr(tracer, "export", False)


# This is torch.compiler.assume_constant_result, without the seconds that importing the compiler takes.
vars(_exporting)["_dynamo_marked_constant"] = True


def needs_plain_operators(x: Tensor) -> str | None:
    """What is going on that only PyTorch's own operators can serve, if anything."""
    if torch.compiler.is_compiling():
        if _exporting():
            return "torch.export, whose result must run without this package"
        return "torch.func" if torch._C._are_functorch_transforms_active() else None
    if torch._C._get_tracing_state():
        return "torch.jit.trace, whose result must run without this package"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode differentiation"
    return None if type(x) in _ORDINARY else f"the tensor subclass {type(x).__name__}"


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
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return any(t is not None and type(t) not in _ORDINARY for t in tensors)


def watched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether one of those, or autograd, must see it."""
    return intercepted(tensors) or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors))


def batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap, as it does for a vectorised Jacobian."""
    return torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad)
