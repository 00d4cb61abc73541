"""Lists and copies the tensors among a kernel's arguments, including the weights of a module that is one of them."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...graph.module_state import IsolatedClone, is_scripted
from ...kernels._common.torch_internals import HOOKS, flatten, leaves_of, weight_norm_hooks
from .expected import is_inexact


class Argument(NamedTuple):
    position: int  # of the argument that is or holds the tensor
    path: str  # such as ".conv.weight" for a module's tensor, and otherwise ""
    tensor: Tensor


def _is_module(value: object) -> bool:
    """Return whether it is a module that can be cloned. A TorchScript module cannot, so it is passed on as it is."""
    return isinstance(value, nn.Module) and not is_scripted(value)


def has_modules(args: tuple[Any, ...]) -> bool:
    return any(map(_is_module, leaves_of(args)))


def _arguments(args: tuple[Any, ...]) -> list[Argument]:
    found = []
    for index, arg in enumerate(args):
        for leaf in leaves_of(arg):
            if isinstance(leaf, Tensor):
                found.append(Argument(index, "", leaf))
            elif _is_module(leaf):  # transformers leaves some buffers on the meta device, and never reads them
                named = [*leaf.named_parameters(), *(each for each in leaf.named_buffers() if not each[1].is_meta)]
                found += [Argument(index, f".{name}", tensor) for name, tensor in named]
    return found


def tensors_of(args: tuple[Any, ...]) -> list[Tensor]:
    """Return the tensors among the arguments, with each module's parameters and buffers in its place."""
    return [each.tensor for each in _arguments(args)]


def names_of(reference: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """Return a name for each of `tensors_of(args)`, from the reference's parameters."""
    names = []
    with contextlib.suppress(TypeError, ValueError):  # built-in functions have no signature
        parameters = inspect.signature(reference).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {index}" for index in range(len(names), len(args))]
    return [names[each.position] + each.path for each in _arguments(args)]


def differentiated(args: tuple[Any, ...]) -> list[int]:
    """Return the places in `tensors_of(args)` of the tensors whose gradients are checked.

    They are those that require grad. If no tensor outside a module does, all of those count.
    """
    found = _arguments(args)
    marked = any(each.tensor.requires_grad for each in found if not each.path)
    return [
        place
        for place, (_, path, tensor) in enumerate(found)
        if (tensor.requires_grad if marked or path else is_inexact(tensor))
    ]


def _compute_weights_when_read(module: nn.Module) -> None:
    """Replace the hooks of the older weight norm by properties, like those of the newer one.

    A kernel reads `module.weight` without calling the module, so the hook would not run, and the weight would be stale.
    """
    for hook in weight_norm_hooks(module):
        for hooks in (each for each in vars(module).values() if isinstance(each, dict)):
            for key in [key for key, value in hooks.items() if value is hook]:
                del hooks[key]
        vars(module).pop(hook.name, None)
        module.__class__ = type(type(module).__name__, (type(module),), {hook.name: property(hook.compute_weight)})


def copies(args: tuple[Any, ...], copy: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    """Return the arguments with each tensor replaced by `copy(tensor)`, and each module by a clone that holds copies.

    What is passed twice is copied once.
    """
    made: dict[int, Any] = {}

    def clone(module: nn.Module) -> nn.Module:
        result = IsolatedClone(module, lambda name, tensor: once(tensor)).module
        for part in result.modules():
            _compute_weights_when_read(part)
        for key in HOOKS:  # a kernel stands in for `forward`, so the reference must not run what is around that
            vars(result)[key].clear()
        return result

    def once(value: Any) -> Any:
        if id(value) not in made:
            is_tensor = isinstance(value, Tensor) and not value.is_meta
            made[id(value)] = copy(value) if is_tensor else clone(value) if _is_module(value) else value
        return made[id(value)]

    leaves, rebuild = flatten(args)
    return rebuild(list(map(once, leaves)))
