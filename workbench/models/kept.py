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

    def current(self, wanted: object, build: Callable[[], Any]) -> Any:
        if self.signature != wanted:
            self.signature = self.engine = None  # the old one's memory goes first
            self.engine, self.signature = build(), wanted
        return self.engine


_kept: weakref.WeakKeyDictionary[nn.Module, Kept] = weakref.WeakKeyDictionary()


def kept(module: nn.Module) -> Kept:
    return _kept.get(module) or _kept.setdefault(module, Kept())


def release(*modules: nn.Module) -> None:
    for module in modules:
        with kept(module).lock:
            kept(module).signature = kept(module).engine = None
