"""Recognises Snake activations by their structure, whatever their classes are called."""

import enum
import inspect
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...graph.guards.modules import Guards, check_not_hooked
from ...graph.module_state import Path, is_scripted
from ...kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, CHILDREN, PARAMETERS
from ...kernels.snake.variant import TAPS
from ...reasons import decline

_WRAPPER_CHILDREN = {"upsample", "act", "downsample"}
_FILTER_SHAPES = {shape for taps in TAPS for shape in ((taps,), (1, 1, taps))}


def _has_alpha(module: object) -> bool:
    return isinstance(module, nn.Module) and isinstance(getattr(module, "alpha", None), Tensor)


def is_candidate(module: nn.Module) -> bool:
    return _has_alpha(module) or all(name in getattr(module, CHILDREN) for name in _WRAPPER_CHILDREN)


def _tensors(module: nn.Module) -> dict[Path, Tensor]:
    """Return every parameter and buffer, by its path. A shared one appears under each name."""
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {tuple(name.split(".")): tensor for name, tensor in named}


def _is_plain(value: object) -> bool:
    """Return whether the value is simple enough for guards to compare, under Dynamo too."""
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    simple = (type(None), str, bytes, Number, enum.Enum, type, torch.dtype, torch.device)
    return isinstance(value, simple) or inspect.isfunction(value) or inspect.isbuiltin(value)


def _check_guardable(module: nn.Module) -> None:
    if is_scripted(module):
        raise decline("scripted_snake")
    check_not_hooked(module, "it or a child", backward=True)
    for key, value in vars(module).items():
        if key not in BUILTIN_ATTRIBUTES and not _is_plain(value):
            raise decline("unguarded_attribute", repr(key), type(value).__name__)


@dataclass(frozen=True)
class Structure:
    """Says where a Snake activation keeps its tensors. A "wrapper" has the children upsample, act and downsample."""

    guards: Guards
    paths: tuple[Path, ...]  # the paths of α and β (which may be α), then in a wrapper those of the two filters
    shapes: tuple[tuple[int, ...], ...]
    # for each path: the index of the module that owns the tensor, and its name there
    owners: tuple[tuple[int, str], ...]

    @property
    def kernel(self) -> str:
        return "snake" if len(self.paths) == 2 else "alias_free_snake"

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Return the module's structure, or decline if it holds anything that a Snake activation would not."""
        if getattr(module, "fused", False) is True:  # running NVIDIA's kernel on our CPU probe would crash CUDA
            raise decline("nvidia_snake")
        parts = dict(module.named_modules(remove_duplicate=False))
        for part in parts.values():
            _check_guardable(part)
        tensors, wrapper = _tensors(module), not _has_alpha(module)
        if wrapper and not _has_alpha(module.act):
            raise decline("other_activation", type(module.act).__name__)
        if others := set(getattr(module, CHILDREN)) - (_WRAPPER_CHILDREN if wrapper else set()):
            raise decline("extra_parts", "children", ", ".join(sorted(others)))

        prefix = ("act",) if wrapper else ()
        paths = [(*prefix, "alpha"), (*prefix, "beta" if (*prefix, "beta") in tensors else "alpha")]
        if paths[0] not in tensors:
            raise decline("computed_alpha")
        channels = tensors[paths[0]].numel()
        if any(tensors[path].shape not in ((channels,), (1, channels, 1)) for path in paths):
            raise decline("alpha_shape")
        for side in ("upsample", "downsample") if wrapper else ():
            filters = [path for path in tensors if path[0] == side]
            if len(filters) != 1 or tensors[filters[0]].shape not in _FILTER_SHAPES:
                raise decline("other_filter", side)
            paths += filters
        if others := {".".join(path) for path in tensors if path not in paths}:
            raise decline("extra_parts", "tensors", ", ".join(sorted(others)))
        shapes = tuple(tuple(tensors[path].shape) for path in paths)
        owners = tuple((list(parts).index(".".join(path[:-1])), path[-1]) for path in paths)
        return cls(Guards(module), tuple(paths), shapes, owners)

    def tensors(self, root: Any, compiling: bool = False) -> list[Tensor] | None:
        """Return the current tensors at `paths`, or None if the module has been edited or hooked."""
        modules, found = self.guards.check(root, compiling), []
        if modules is None:
            return None
        for index, name in self.owners:
            tensor = getattr(modules[index], PARAMETERS).get(name)  # much faster than nn.Module's __getattr__
            if tensor is None:
                tensor = getattr(modules[index], BUFFERS).get(name)
            if tensor is None and (tensor := getattr(modules[index], name, None)) is None:  # as in DataParallel
                return None
            found.append(tensor)
        return found
