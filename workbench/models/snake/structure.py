"""Recognises Snake activations by their structure, whatever their classes are called."""

import copy
import enum
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...kernels.snake.reference import TAPS
from .._common.class_swap import Path, stock_class

OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WRAPPER_CHILDREN = {"upsample", "act", "downsample"}
_SCRIPTED = getattr(getattr(torch, "jit", None), "ScriptModule", ())  # TorchScript is being removed


class Unsure(Exception):
    """A module looks like a Snake activation, but is not certain to be one. The message says why."""


def _has_alpha(module: object) -> bool:
    return isinstance(module, nn.Module) and isinstance(getattr(module, "alpha", None), Tensor)


def is_candidate(module: nn.Module) -> bool:
    return _has_alpha(module) or all(name in module._modules for name in _WRAPPER_CHILDREN)


def _tensors(module: nn.Module) -> dict[Path, Tensor]:
    """Every parameter and buffer, by its path. A shared one appears under each name."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {tuple(name.split(".")): tensor for name, tensor in named}


def _is_plain(value: object) -> bool:
    """Whether comparing a copy of the value with == will reveal any later change."""
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    simple = (type(None), str, bytes, Number, enum.Enum, type, torch.dtype, torch.device)
    return isinstance(value, simple) or inspect.isfunction(value) or inspect.isbuiltin(value)


@dataclass(frozen=True)
class _Part:
    """A module of an activation, or the activation itself: all that decides what it computes, but for its tensors."""

    parent: int
    name: str
    cls: type
    keys: tuple[str, ...]  # its own attributes, and their values
    settings: tuple[Any, ...]
    inherited: tuple[str, ...]  # those of its class, `forward` among them, and their values
    defaults: tuple[Any, ...]
    read: Callable[[dict[str, Any]], tuple[Any, ...]] = field(compare=False)
    read_class: Callable[[type], tuple[Any, ...]] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, parent: int, name: str) -> Self:
        state, stock = vars(module), stock_class(module)
        if isinstance(module, _SCRIPTED):
            raise Unsure("it is compiled with TorchScript")
        if "forward" in state or any(state[hooks] for hooks in _HOOKS) or stock.__call__ is not nn.Module.__call__:
            raise Unsure("it or a child has a hook or a replaced forward, which a fused kernel would not call")
        own = [key for key in state if key not in OF_EVERY_MODULE]
        for key in own:
            if not _is_plain(state[key]):
                raise Unsure(f"its attribute {key!r} ({type(state[key]).__name__}) could change without our noticing")
        names = sorted(key for key in dir(stock) if not (hasattr(nn.Module, key) or key in state or key[:2] == "__"))
        keys, inherited = (*_HOOKS, *own), ("forward", "__call__", *names)
        read, read_class = operator.itemgetter(*keys), operator.attrgetter(*inherited)
        return cls(
            parent, name, stock, keys, copy.deepcopy(read(state)), inherited, read_class(stock), read, read_class
        )

    def is_as_it_was(self, module: nn.Module) -> bool:
        """What `Structure.tensors` checks, in a form that torch.compile can follow."""
        return (
            tuple([getattr(module, key) for key in self.keys]) == self.settings
            and tuple([getattr(self.cls, key) for key in self.inherited]) == self.defaults
            and not any([key in module.__dict__ for key in self.inherited])  # noqa: C419
        )


def _parts(root: nn.Module) -> dict[Path, _Part]:
    parts: dict[Path, _Part] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        path = tuple(name.split(".")) if name else ()
        parts[path] = _Part.of(module, list(parts).index(path[:-1]), path[-1]) if path else _Part.of(module, -1, "")
    return parts


@dataclass(frozen=True)
class Structure:
    """A module that holds what a Snake activation needs, and nothing more."""

    parts: tuple[_Part, ...]
    paths: tuple[Path, ...]  # to α and β (which may be α), then in a wrapper to the two filters
    shapes: tuple[tuple[int, ...], ...]
    holders: tuple[tuple[int, str], ...]  # for each path, the part that holds the tensor, and its name there

    @property
    def kernel(self) -> str:
        return "snake" if len(self.paths) == 2 else "alias_free_snake"

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Raises Unsure for a candidate that holds anything else."""
        if getattr(module, "fused", False) is True:  # running NVIDIA's kernel on our CPU probe would crash CUDA
            raise Unsure("it already runs a fused kernel of its own; build it with use_cuda_kernel=False")
        parts, tensors = _parts(module), _tensors(module)
        wrapper = not _has_alpha(module)
        if wrapper and not _has_alpha(module.act):
            raise Unsure(f"its activation, {type(module.act).__name__}, is not a Snake")
        if others := set(module._modules) - (_WRAPPER_CHILDREN if wrapper else set()):
            raise Unsure(f"it has children that a Snake activation lacks: {', '.join(sorted(others))}")

        home = ("act",) if wrapper else ()
        paths = [(*home, "alpha"), (*home, "beta" if (*home, "beta") in tensors else "alpha")]
        if paths[0] not in tensors:
            raise Unsure("its alpha is computed, not stored")
        channels = tensors[paths[0]].numel()
        if any(tensors[path].shape not in ((channels,), (1, channels, 1)) for path in paths):
            raise Unsure("its alpha and beta are not of shape [C] or [1, C, 1]")
        for side in ("upsample", "downsample") if wrapper else ():
            held = [path for path in tensors if path[0] == side]
            if len(held) != 1 or tensors[held[0]].shape not in ((TAPS,), (1, 1, TAPS)):
                raise Unsure(f"its {side} does not hold exactly one filter of {TAPS} taps")
            paths += held
        if others := {".".join(path) for path in tensors if path not in paths}:
            raise Unsure(f"it holds tensors that a Snake activation lacks: {', '.join(sorted(others))}")
        shapes = tuple(tuple(tensors[path].shape) for path in paths)
        holders = tuple((list(parts).index(path[:-1]), path[-1]) for path in paths)
        return cls(tuple(parts.values()), tuple(paths), shapes, holders)

    def tensors(self, root: Any, compiling: bool = False) -> list[Tensor] | None:
        """The tensors at `paths`, or None if the module has been edited or hooked since it had this structure.

        This runs on every call, and a short input waits for it: hence one flat loop, and comparisons done in C.
        """
        modules: list[Any] = []
        try:
            for part in self.parts:
                module = modules[part.parent]._modules[part.name] if modules else root
                if modules and type(module) is not part.cls and stock_class(module) is not part.cls:
                    return None
                state = module.__dict__
                if compiling:
                    if not part.is_as_it_was(module):
                        return None
                elif (
                    part.read(state) != part.settings
                    or part.read_class(part.cls) != part.defaults
                    or not state.keys().isdisjoint(part.inherited)
                ):
                    return None
                modules.append(module)
            found = []
            for index, name in self.holders:
                module = modules[index]
                tensor = module._parameters.get(name)
                if tensor is None:
                    tensor = module._buffers.get(name)
                if tensor is None and (tensor := getattr(module, name)) is None:  # DataParallel sets attributes
                    return None
                found.append(tensor)
        except (KeyError, AttributeError, RuntimeError):  # gone, or now a tensor that cannot be compared
            return None
        return found
