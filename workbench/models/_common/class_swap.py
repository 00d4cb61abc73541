"""How a module's behaviour is changed: it moves to a subclass of the same name, and back.

It keeps its identity, attributes and `forward`. So DataParallel's replicas use their own weights, TorchScript still
finds the original source, and a pickle can name the original class.
"""

import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...patch import Patch

Path = tuple[str, ...]


def stock_class(module: nn.Module) -> type:
    """The module's class before we accelerated it."""
    return vars(type(module)).get("_stock_class", type(module))


def twin_of(module: nn.Module, replace: Callable[[Path, Tensor], Tensor | None], path: Path = ()) -> nn.Module:
    """A stock copy to experiment on, with each parameter and buffer replaced. It works where deepcopy does not."""
    twin: nn.Module = object.__new__(stock_class(module))
    vars(twin).update({k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()})
    for store in (twin._parameters, twin._buffers):
        store.update({name: replace((*path, name), t) for name, t in store.items() if t is not None})  # type: ignore[misc]
    for name, child in module._modules.items():
        twin._modules[name] = child if child is None else twin_of(child, replace, (*path, name))
    return twin


def stand_in(ours: Any, current: type) -> type:
    """Make a subclass pass for its base, for modules that are now of the class `current`."""
    (stock,) = ours.__bases__

    def reduce(self: Any, protocol: object) -> tuple[Any, ...]:
        """A pickle or a copy is the stock module."""
        if type(self) is not ours:
            return super(ours, self).__reduce_ex__(protocol)
        return copyreg._reconstructor, (stock, object, None), self.__getstate__()  # type: ignore[attr-defined]

    ours._stock_class, ours._class_before, ours._undone, ours.__reduce_ex__ = stock, current, False, reduce
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(ours, name, getattr(stock, name))
    return ours


def _retire(ours: Any, module: Any) -> None:
    """Undo one move. A later one stays in force, and passes over this one when its own turn comes."""
    ours._undone = True
    while vars(type(module)).get("_undone"):
        module.__class__ = type(module)._class_before


def move(module: nn.Module, ours: type, name: str, patch: Patch) -> None:
    patch._record(name, functools.partial(_retire, ours, module))
    module.__class__ = ours
