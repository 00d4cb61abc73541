"""Notices any change to a module that could change its graph. Values in tensors cannot, and are not looked at."""

import operator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm


def is_hooked(module: nn.Module) -> bool:
    """The older weight norm is a hook too, but one that the capture follows."""
    state = vars(module)
    ahead = [hook for hook in state["_forward_pre_hooks"].values() if type(hook) is not WeightNorm]
    return bool(ahead or state["_forward_hooks"] or "forward" in state or state.get("_compiled_call_impl"))


class _AnyTensor:
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor)

    __hash__ = None  # type: ignore[assignment]


def _saved(value: Any, objects: dict[int, Any], depth: int = 4) -> Any:
    """Equal to `value` until that is changed. Other objects in it, such as a config, are added to `objects`."""
    if isinstance(value, Tensor):
        return _AnyTensor()
    if depth and isinstance(value, dict):
        return {key: _saved(item, objects, depth - 1) for key, item in dict.items(value)}
    if depth and isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_saved(item, objects, depth - 1) for item in value)
    if isinstance(value, set):
        return set(value)
    if type(getattr(value, "__dict__", None)) is dict and not callable(value):
        objects[id(value)] = value
    return value


class Snapshot:
    """It is checked on every call, so each comparison is one of whole lists, which runs in C.

    It does not hold the root, which may so be a weak key to it.
    """

    def __init__(self, root: nn.Module) -> None:
        _, *self._modules = modules = list(root.modules())
        self._classes = list(map(type, self._modules))
        classes = {cls for module in modules for cls in type(module).__mro__[:-1]} - {nn.Module}
        objects: dict[int, Any] = {}
        self._states = [_saved(vars(module), objects) for module in modules]
        self._others = [*objects.values(), *classes]
        self._states += [_saved(dict(vars(each)), {}) for each in self._others]
        stores = [store for module in modules for store in (module._parameters, module._buffers)]
        places = [(store, name) for store in stores for name, tensor in store.items() if tensor is not None]
        self._stores, self._names = [store for store, _ in places], [name for _, name in places]
        self.tensors: list[Any] = [store[name] for store, name in places]

    def holds(self, root: nn.Module) -> bool:
        try:
            return (
                self._states == list(map(vars, (root, *self._modules, *self._others)))
                and self._classes == list(map(type, self._modules))
                and all(map(operator.is_, self.tensors, map(operator.getitem, self._stores, self._names)))
            )
        except (RuntimeError, ValueError, KeyError):  # gone, or now an array that cannot be compared
            return False
