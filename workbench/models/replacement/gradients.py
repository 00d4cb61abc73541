"""Keeps the backward pass through a user's function right, or else makes it fail with a message."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ...kernels._common.torch_internals import current_autograd_node, map_tensors, tensors_in

_MODULE = "workbench.module"  # a key in the metadata of an autograd node


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def in_checkpoint(function: str, up_to: CodeType | None = None) -> bool:
    """Return whether this function of `torch.utils.checkpoint` is among the callers, short of the code `up_to`."""
    for frame in _callers():
        if frame.f_code is up_to:
            break
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
    return False


class _Undifferentiable(torch.autograd.Function):
    """Makes a backward pass fail here. It would otherwise leave out a kernel's part of the gradient, in silence."""

    @staticmethod
    def forward(context: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        context.name = name
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            f"the function that replaces {context.name} has no gradient, or runs a kernel that autograd cannot see. "
            "Put the kernel in a torch.autograd.Function, or under torch.no_grad() if its result is a constant"
        )


class Watch(torch.overrides.TorchFunctionMode):
    """Watches one call of a user's function that autograd records."""

    def __init__(self, module: nn.Module, arguments: object) -> None:
        super().__init__()
        self._module = module
        self.sources = [each for each in (*tensors_in(arguments), *module.parameters()) if each.requires_grad]
        self._earlier = {each.grad_fn for each in self.sources}
        self._hides_work = False  # whether a tensor went to NumPy or Triton outside an autograd.Function
        self._in_own_code = self._checkpoints_module = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() and not self._in_own_code and not torch.compiler.is_compiling():
            if func is Tensor.data_ptr:  # our own kernels ask for addresses too, and they have gradients
                is_exposed = any(each.f_globals.get("__name__", "").startswith("triton.") for each in _callers())
            else:
                is_exposed = func is Tensor.numpy or func is Tensor.__array__
            self._hides_work |= is_exposed and args[0].is_floating_point()
        return func(*args, **(kwargs or {}))

    def own_code(self, call: Callable[[], Any], up_to: CodeType) -> Any:
        """Run the module's own code, which the function has called. `up_to` is the code that called the function."""
        self._checkpoints_module |= torch.is_grad_enabled() and in_checkpoint("checkpoint", up_to)
        before, self._in_own_code = self._in_own_code, True
        try:
            return call()
        finally:
            self._in_own_code = before

    def finish(self, result: Any) -> Any:
        """Return the function's result, whose backward pass raises if its gradient would be incomplete."""
        if self._hides_work or not any(each.requires_grad for each in tensors_in(result)):
            name, apply = type(self._module).__name__, _Undifferentiable.apply
            return map_tensors(lambda y: apply(name, y, *self.sources) if y.is_floating_point() else y, result)
        nodes, seen = list[Any](each.grad_fn for each in tensors_in(result)), set(self._earlier)
        while nodes:  # mark the nodes whose backward pass may call the module again
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [each for each, _ in node.next_functions]
                if self._checkpoints_module or isinstance(node, BackwardCFunction):
                    node.metadata[_MODULE] = self._module, self._checkpoints_module
        return result


def in_backward_of(module: nn.Module) -> bool:
    """Return whether this call of the module comes from the backward pass of the function that replaces it.

    A checkpoint around the module may recompute it at the same moment, and that call needs the function again.
    """
    if torch.compiler.is_compiling() or (node := current_autograd_node()) is None:
        return False
    owner, checkpoints_module = node.metadata.get(_MODULE, (None, False))
    return owner is module and (checkpoints_module or not in_checkpoint("recompute_fn"))
