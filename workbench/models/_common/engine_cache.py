"""What a fast path builds for a module. It is kept beside the module and not in it, so that no copy or pickle takes it
along, and it goes when the module does.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


@dataclasses.dataclass
class Kept:
    lock: Any = dataclasses.field(default_factory=threading.RLock)
    signature: Any = None
    engine: Any = None
    rebuilds: int = 0  # by the last calls in a row

    def current(self, wanted: object, build: Callable[[], Any]) -> Any:
        if self.signature != wanted:
            self.signature = self.engine = None  # the old one's memory goes first
            self.engine, self.signature = build(), wanted
        return self.engine


_kept: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()


def kept(module: nn.Module) -> Kept:
    """A stand-in class brings a `_kept` of its own if what it keeps can lead back to the module. Nothing global then
    holds that cycle, so the collector can free it.
    """
    store = vars(type(module)).get("_kept", _kept)
    return store.get(module) or store.setdefault(module, Kept())


def release(*modules: nn.Module) -> None:
    for module in modules:
        with kept(module).lock:
            kept(module).signature = kept(module).engine = None
