"""Caches the engine that a fast path builds for a module, and rebuilds it when its guards fail.

The cache is stored beside the module and not in it, so that copies and pickles do not include it.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from ...runtime import Unsupported
from .guards import StrictGuards

Undo = Callable[[], None]


class _Entry(NamedTuple):
    guards: StrictGuards
    engine: Any  # or None, if it could not be built
    reason: tuple[object, ...] = ()

    def run(self, call: Callable[[Any], Any]) -> Any:
        if self.engine is None:
            raise Unsupported(*self.reason)
        return call(self.engine)


class EngineCache:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: dict[Any, _Entry] = {}
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()  # others that hold engines, to be cleared too
        self._consecutive_rebuilds = 0

    def clear(self) -> None:
        with self.lock:
            self.entries = {}
            for each in list(self.dependants):
                each.clear()

    def is_stale(self, module: nn.Module) -> bool:
        return not all(entry.guards.check(module) for entry in self.entries.values())

    def run(
        self, module: nn.Module, key: Hashable, build: Callable[[], Any], call: Callable[[Any], Any], *,
        speculate: Callable[[Any], Undo | None] | None = None, max_rebuilds: float = math.inf,
    ) -> Any:  # fmt: skip
        """Return `call(engine)`, building the engine first if there is none for `key` or the module has changed.

        If `speculate(engine)` returns a function, the call is launched before the guards are checked, so that the check
        overlaps with the GPU's work. If they fail, its result is discarded, and that function undoes its side effects.
        If `build` raises Unsupported, that is cached too.
        """
        result = None
        if entry := self.entries.get(key):
            undo = speculate(entry.engine) if speculate and entry.engine is not None else None
            if undo and entry.guards.storage_unchanged():
                with contextlib.suppress(RuntimeError, Unsupported):  # unless a change caused it, it recurs below
                    result = entry.run(call)
            if entry.guards.check(module):
                self._consecutive_rebuilds = 0
                return entry.run(call) if result is None else result
            if undo:
                undo()
        entry = result = None  # free the old engine before building the new one
        with self.lock:  # another thread may have rebuilt it while this one waited, so check again
            if not self.entries or self.is_stale(module):
                self.entries = {}
                self._consecutive_rebuilds += 1
            if self._consecutive_rebuilds > max_rebuilds:
                raise Unsupported("it is edited or moved before every call")
            if key not in self.entries:
                self.entries = {}
                self.entries = {key: _build_entry(module, build)}
            entry = self.entries[key]
        return entry.run(call)


def _build_entry(module: nn.Module, build: Callable[[], Any]) -> _Entry:
    guards = StrictGuards(module)
    try:
        return _Entry(guards, build())
    except Unsupported as reason:
        return _Entry(guards, None, reason.args)  # not the exception, whose traceback would keep the module alive


_caches: weakref.WeakKeyDictionary[nn.Module, EngineCache] = weakref.WeakKeyDictionary()


def engine_cache(module: nn.Module) -> EngineCache:
    """An accelerated module's cache is stored on its swapped class.

    Guards hold submodules, which may refer back to the module. In a global table, that cycle would never be freed.
    """
    store = getattr(type(module), "_engine_caches", _caches)
    return store.get(module) or store.setdefault(module, EngineCache())
