"""Guards detect that a module has changed since a fast path was built for it, as torch.compile's guards do.

They cover classes, hooks and attributes. They do not cover the values in tensors: writes through `.data` do not bump
`Tensor._version`, so we cannot detect them, and every fast path reads or checksums the current weights instead.
"""

import contextlib
import functools
import operator
import weakref
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import chain
from types import ModuleType
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common import torch_internals
from ...kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, CHILDREN, HOOKS, PARAMETERS
from ...kernels._common.torch_modes import PLAIN_TENSORS
from ...runtime import Unsupported
from .class_swap import original_class

MAX_DEPTH = 4  # how far nested containers and config objects are followed
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_STATE = operator.attrgetter("__dict__")
_CHANGED = (KeyError, AttributeError, RuntimeError, ValueError)  # deleted, or now an array that == cannot compare


def check_not_hooked(module: nn.Module, name: str, *, backward: bool = False, ignoring: Container[str] = ()) -> None:
    """Raise Unsupported if calling the module runs more than its class's `forward`, or the older weight norm.

    A hook or a `__call__` does not count if it is defined in one of the Python modules in `ignoring`.
    """
    call, extras = original_class(module).__call__, torch_internals.hooks_of(module, backward=backward)
    extras = [each for each in [*extras, call] if each is not nn.Module.__call__]
    extras = [each for each in extras if not ignoring or getattr(each, "__module__", "") not in ignoring]
    if len(extras) > len(torch_internals.weight_norm_hooks(module)) or "forward" in vars(module):
        raise Unsupported(f"{name or 'it'} has a hook or a replaced forward")


def is_config_object(value: object) -> bool:
    """Whether it is an object that only holds attributes, such as a config."""
    return type(getattr(value, "__dict__", None)) is dict and not (callable(value) or isinstance(value, ModuleType))


class _Matcher:
    """Compares equal to whatever passes a test."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, other: object) -> bool:
        return self.test(other)


def _snapshot(value: Any, configs: dict[int, Any], depth: int = MAX_DEPTH) -> Any:
    """An object that equals `value` until that is mutated. Config objects go into `configs`, with their snapshots."""
    if isinstance(value, Tensor):
        reference = weakref.ref(value)
        return _Matcher(lambda other: reference() is other)
    if isinstance(value, np.ndarray):
        return _Matcher(functools.partial(np.array_equal, value.copy()))
    if isinstance(value, set):
        return set(value)
    if depth and isinstance(value, dict):
        return {key: _snapshot(item, configs, depth - 1) for key, item in dict.items(value)}
    for kind in (list, tuple, deque):
        if depth and isinstance(value, kind):
            return kind(_snapshot(item, configs, depth - 1) for item in value)
    if depth and is_config_object(value) and id(value) not in configs:
        configs[id(value)] = None  # it may refer to itself
        configs[id(value)] = (value, _snapshot(vars(value), configs, depth))
    return value


@dataclass(frozen=True)
class _ModuleGuard:
    parent: int  # an index into Guards.modules
    name: str
    cls: type
    keys: tuple[str, ...]  # hooks and instance attributes
    values: tuple[Any, ...]
    class_keys: tuple[str, ...]  # methods and class attributes, which the instance must not shadow
    class_values: tuple[Any, ...]
    read: Callable[[dict[str, Any]], tuple[Any, ...]] = field(compare=False)
    read_class: Callable[[type], tuple[Any, ...]] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, parent: int, name: str) -> Self:
        state, original = vars(module), original_class(module)
        recomputed = {hook.name for hook in torch_internals.weight_norm_hooks(module)}
        keys = (*HOOKS, *sorted(state.keys() - BUILTIN_ATTRIBUTES - recomputed))
        defined = {key for base in original.__mro__ if base not in nn.Module.__mro__ for key in vars(base)}
        own = sorted(key for key in defined if not (hasattr(nn.Module, key) or key[:2] == "__"))
        class_keys = ("__call__", "__init__", *(key for key in ("forward", *own) if key not in state))
        read, read_class = operator.itemgetter(*keys), operator.attrgetter(*class_keys)
        values = tuple(_snapshot(value, {}) for value in read(state))
        return cls(parent, name, original, keys, values, class_keys, read_class(original), read, read_class)

    def holds_while_compiling(self, module: nn.Module) -> bool:
        """The same comparisons as in `Guards.check`, in a form that Dynamo can trace."""
        return (
            tuple([getattr(module, key) for key in self.keys]) == self.values
            and tuple([getattr(self.cls, key) for key in self.class_keys]) == self.class_values
            and not any([key in module.__dict__ for key in self.class_keys])  # noqa: C419
        )


class Guards:
    """Guards on a module and all its descendants.

    They find submodules by name, so they also hold for a copy or a DataParallel replica.
    """

    def __init__(self, root: nn.Module) -> None:
        named = dict(root.named_modules(remove_duplicate=False))
        index = {path: at for at, path in enumerate(named)}
        places = [(module, *path.rpartition(".")[::2]) for path, module in named.items()]
        self.modules = [_ModuleGuard.of(module, index[parent], name) for module, parent, name in places]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guards) and self.modules == other.modules

    def check(self, root: Any, compiling: bool = False) -> list[Any] | None:
        """The modules, in the order of `named_modules`, or None if anything has changed."""
        modules: list[Any] = []
        try:
            for guard in self.modules:
                module = getattr(modules[guard.parent], CHILDREN)[guard.name] if modules else root
                if modules and type(module) is not guard.cls and original_class(module) is not guard.cls:
                    return None
                if compiling:
                    if not guard.holds_while_compiling(module):
                        return None
                elif (
                    guard.values != guard.read(state := module.__dict__)
                    or guard.class_values != guard.read_class(guard.cls)
                    or not state.keys().isdisjoint(guard.class_keys)
                ):
                    return None
                modules.append(module)
            return modules
        except _CHANGED:
            return None


def _snapshot_of_state(module: nn.Module, configs: dict[int, Any]) -> dict[str, Any]:
    """It shares PyTorch's own dicts with the module, as `==` passes over an identical object at once."""
    state = vars(module)
    recomputed = dict.fromkeys((hook.name for hook in torch_internals.weight_norm_hooks(module)), mock.ANY)
    own = state.keys() - BUILTIN_ATTRIBUTES - recomputed.keys()
    return state | {key: _snapshot(state[key], configs) for key in own} | recomputed


class StrictGuards:
    """The same guards for an engine, which stores tensors or addresses. They do not keep the root alive.

    They also fix the training mode, the set of attributes, the contents of config objects, and the identity, address
    and layout of every tensor. A model has hundreds of modules, and a short call takes less than a millisecond, so the
    check has no loop in Python.
    """

    def __init__(self, root: nn.Module) -> None:
        configs: dict[int, Any] = {}
        modules = list(root.modules())
        self._descendants, self._types = modules[1:], list(map(type, modules[1:]))
        self._states = [_snapshot_of_state(module, configs) for module in modules]
        classes = {cls for module in modules for cls in type(module).__mro__} - {*nn.Module.__mro__}
        self._configs = [*(config for config, _ in configs.values()), *classes]
        self._config_states = [state for _, state in configs.values()] + [dict(vars(cls)) for cls in classes]
        self._call = nn.Module.__call__
        self.covered = {*map(id, modules), *map(id, self._configs)}  # the objects whose attributes are guarded here
        stores = [vars(module)[key] for module in modules for key in (PARAMETERS, BUFFERS, CHILDREN, *HOOKS)]
        self._empty, self._stores = [store for store in stores if not store], list(filter(None, stores))
        self._views = [store.values() for store in self._stores]
        self._names, self._members = list(chain.from_iterable(self._stores)), list(chain.from_iterable(self._views))
        self._tensors = [t for t in self._members if type(t) in PLAIN_TENSORS and t.layout == torch.strided]
        self._addresses, self._layout = list(map(Tensor.data_ptr, self._tensors)), self._tensor_layout()

    def _tensor_layout(self) -> object:
        return list(map(_SHAPE_AND_DTYPE, self._tensors)), list(map(Tensor.stride, self._tensors))

    def storage_unchanged(self) -> bool:
        """A cheap part of the check: every tensor is at its old address, so an old engine is safe to run."""
        return list(map(Tensor.data_ptr, self._tensors)) == self._addresses

    def check(self, root: nn.Module, storage_is_checked: bool = False) -> bool:
        try:
            return (
                not any(self._empty)
                and self._names == list(chain.from_iterable(self._stores))
                and all(map(operator.is_, chain.from_iterable(self._views), self._members))
                and self._types == list(map(type, self._descendants))
                and self._states == [vars(root), *map(_STATE, self._descendants)]
                and self._call is nn.Module.__call__
                and self._config_states == list(map(vars, self._configs))
                and (storage_is_checked or self.storage_unchanged())
                and self._tensor_layout() == self._layout
            )
        except _CHANGED:
            return False

    def changed(self, root: nn.Module) -> str:
        """After a check has failed: the path of an attribute that has changed, or else "a layer, tensor or config"."""
        paths = {module: path for path, module in root.named_modules()}
        for module, before in zip([root, *self._descendants], self._states, strict=True):
            for key in sorted(vars(module).keys() | before.keys()):
                with contextlib.suppress(*_CHANGED):
                    if [before[key]] == [vars(module)[key]]:
                        continue
                return f"{paths.get(module, '')}.{key}".lstrip(".")
        return "a layer, tensor or config"
