"""A clone to trace, so that tracing changes nothing in the model, and so that side effects can be noticed."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import BUILTIN_ATTRIBUTES
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...runtime import Unsupported
from .._common.class_swap import clone_module
from .._common.guards import MAX_DEPTH, StrictGuards, is_config_object

COMPILED = "is compiled; accelerate the uncompiled model instead"
_IDLE_HOOKS = "transformers.utils.output_capturing"  # they stay behind once a call has asked for hidden states


class SideEffect(Unsupported):
    """The call does something that a replay of its graph would not. A cache that fills once does so only once."""


def check_traceable(module: nn.Module) -> None:
    """Hooks must run once for each call, and a replaced `forward` is bound to the model, not to its clone."""
    for name, part in module.named_modules():
        hooks = [hook for hook in torch_internals.hooks_of(part) if getattr(hook, "__module__", "") != _IDLE_HOOKS]
        if len(hooks) > len(torch_internals.weight_norm_hooks(part)) or "forward" in vars(part):
            remedy = "load the model on one device, with no offloading" if hasattr(part, "_hf_hook") else "remove that"
            raise Unsupported(f"{name or 'it'} has a hook or a replaced forward; {remedy}")
        if torch_internals.is_compiled(part):
            raise Unsupported(f"{name or 'it'} {COMPILED}")


def why_not_ordinary(tensor: Tensor) -> str | None:
    """What keeps a graph from holding this tensor, if anything does."""
    if type(tensor) not in PLAIN_TENSORS:
        return f"is a {type(tensor).__name__}"
    if tensor.is_meta:
        return "is on the meta device"
    if tensor.layout != torch.strided or tensor.is_quantized:
        return "is quantised" if tensor.is_quantized else "is sparse"
    return "has had its memory freed" if tensor.numel() and not tensor.untyped_storage().nbytes() else None


def _same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or (
        first.shape == second.shape and bool(((first == second) | (first != first)).all())
    )


class Clone:
    """Shares the model's parameters. Its buffers and other attributes are copies."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the model's tensor: it, and the clone's
        self.unusable: dict[int, str] = {}  # by a tensor's id: its name and why. That matters only if it is read
        self._names: dict[int, str] = {}
        self.module: nn.Module = clone_module(model, lambda path, tensor: self._tensor(tensor, ".".join(path)))
        self._counterparts = {model.get_submodule(path): part for path, part in self.module.named_modules()}
        for path, part in self.module.named_modules():
            recomputed = {hook.name for hook in torch_internals.weight_norm_hooks(part)}
            for key in vars(part).keys() - BUILTIN_ATTRIBUTES - recomputed:
                vars(part)[key] = self._attribute(vars(part)[key], f"{path}.{key}".lstrip("."))

    def _tensor(self, tensor: Tensor, name: str) -> Tensor:
        if problem := why_not_ordinary(tensor):
            self.unusable[id(tensor)] = f"{name}, which {problem}"
            return tensor
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
            self._names[id(tensor)] = name
        return self.tensors[id(tensor)][1]

    def _attribute(self, value: Any, name: str, depth: int = MAX_DEPTH) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, nn.Module):  # a submodule that is also kept in a plain list
            return self._counterparts.get(value, value)
        if depth and type(value) is tuple:
            return tuple(self._attribute(item, name, depth - 1) for item in value)
        if not depth or not (isinstance(value, dict | list | deque | set | np.ndarray) or is_config_object(value)):
            return value
        try:
            clone = copy.copy(value)
        except Exception:  # the guards still detect a write to it
            return value
        if clone is not value:
            if isinstance(value, dict | list | deque):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    clone[key] = self._attribute(item, name, depth - 1)
            if is_config_object(clone):
                vars(clone).update({key: self._attribute(item, name, depth - 1) for key, item in vars(value).items()})
        return clone

    def what_changed(self, guards: StrictGuards) -> str | None:
        """The name of something that has changed in the clone since these guards were made."""
        if not guards.check(self.module):
            return guards.changed(self.module)
        changed = (key for key, (real, own) in self.tensors.items() if real is not own and not _same_values(real, own))
        return next(map(self._names.get, changed), None)
