"""How a module's behaviour is changed: it moves to a subclass of the same name, and back.

It keeps its identity, attributes and `forward`. So DataParallel's replicas use their own weights, TorchScript still
finds the original source, and a pickle can name the original class.
"""

import copyreg
import functools
from typing import Any

from torch import nn

from ..patch import Patch


def stock_class(module: nn.Module) -> type:
    """The module's class before we accelerated it."""
    return vars(type(module)).get("_stock_class", type(module))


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
