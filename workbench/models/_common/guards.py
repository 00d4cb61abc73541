"""Notices any change to a module that could change its graph. Values in tensors cannot, and are not looked at."""

import functools
import operator
import weakref
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

DEPTH = 4  # how far containers and records are followed


def is_hooked(module: nn.Module) -> bool:
    """The older weight norm is a hook too, but one that the capture follows."""
    state = vars(module)
    ahead = [hook for hook in state["_forward_pre_hooks"].values() if type(hook) is not WeightNorm]
    return bool(ahead or state["_forward_hooks"] or "forward" in state or state.get("_compiled_call_impl"))


def weight_norms(module: nn.Module) -> list[WeightNorm]:
    return [hook for hook in module._forward_pre_hooks.values() if type(hook) is WeightNorm]


def is_record(value: object) -> bool:
    """An object that just holds attributes, such as a config."""
    return type(getattr(value, "__dict__", None)) is dict and not (callable(value) or isinstance(value, ModuleType))


class _Matching:
    """Equal to whatever passes a test."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self.test = test

    def __eq__(self, other: object) -> bool:
        return self.test(other)


_ANYTHING = _Matching(lambda other: True)


def _saved(value: Any, records: dict[int, Any], depth: int) -> Any:
    """Equal to `value` until that is changed. The records in it go into `records`, each with its saved attributes."""
    if isinstance(value, Tensor):
        reference = weakref.ref(value)
        return _Matching(lambda other: reference() is other)
    if isinstance(value, np.ndarray):
        return _Matching(functools.partial(np.array_equal, value.copy()))
    if isinstance(value, set):
        return set(value)
    if depth and isinstance(value, dict):
        return {key: _saved(item, records, depth - 1) for key, item in dict.items(value)}
    for kind in (list, tuple, deque):
        if depth and isinstance(value, kind):
            return kind(_saved(item, records, depth - 1) for item in value)
    if depth and is_record(value) and id(value) not in records:
        records[id(value)] = None  # it may hold itself
        records[id(value)] = (value, _saved(vars(value), records, depth))
    return value


def _state_of(module: nn.Module, records: dict[int, Any]) -> dict[str, Any]:
    """Weight norm replaces its weight on every call. Parameters and buffers are compared elsewhere, and faster."""
    stores = {key: dict.fromkeys(vars(module)[key], _ANYTHING) for key in ("_parameters", "_buffers")}
    others = {key: _saved(value, records, DEPTH) for key, value in vars(module).items() if key not in stores}
    return others | stores | {hook.name: _ANYTHING for hook in weight_norms(module)}


class Snapshot:
    """It is checked on every call, so each comparison is one of whole lists, which runs in C.

    It does not hold the root itself, so it does not keep a deleted model alive.
    """

    def __init__(self, root: nn.Module) -> None:
        _, *self._modules = modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        classes = {cls for module in modules for cls in type(module).__mro__[:-1]} - {nn.Module}
        records: dict[int, Any] = {}
        self._states = [_state_of(module, records) for module in modules]
        self._others = [*(record for record, _ in records.values()), *classes]
        self._states += [state for _, state in records.values()] + [dict(vars(cls)) for cls in classes]
        stores = [store for module in modules for store in (module._parameters, module._buffers)]
        places = [(store, name) for store in stores for name in store]
        self._stores, self._names = [store for store, _ in places], [name for _, name in places]
        self._tensors: list[Any] = [store[name] for store, name in places]

    def holds(self, root: nn.Module) -> bool:
        try:
            return (
                self._states == list(map(vars, (root, *self._modules, *self._others)))
                and self._classes == list(map(type, self._modules))
                and all(map(operator.is_, self._tensors, map(operator.getitem, self._stores, self._names)))
            )
        except (RuntimeError, ValueError, KeyError):  # gone, or now an array that cannot be compared
            return False
