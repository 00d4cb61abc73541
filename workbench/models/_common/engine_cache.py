"""Caches the engine that a fast path builds for a module, and rebuilds it when its guards fail.

Copies and pickles of the module do not include its cache.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import nn

from ...kernels._common import torch_internals
from ...runtime import Unsupported
from .guards import StrictGuards
from .reads import Reads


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
        self.reads: list[Reads] = []  # more guards, which an engine adds as it traces
        self.plan: Any = None  # for running the module in parts
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()  # others that hold engines, to be cleared too
        self._consecutive_rebuilds, self._keeps_changing = 0, ""

    def clear(self) -> None:
        with self.lock:
            self.entries, self.reads, self.plan = {}, [], None
            for each in list(self.dependants):
                each.clear()

    def is_stale(self, module: nn.Module) -> bool:
        return not all(self._holds(entry, module) for entry in self.entries.values())

    def _holds(self, entry: _Entry, module: nn.Module, storage_is_checked: bool = False) -> bool:
        return entry.guards.check(module, storage_is_checked) and all(map(Reads.hold, self.reads))

    def _what_changed(self, module: nn.Module) -> str:
        names = [name for reads in self.reads for name in reads.changed()]
        names += [entry.guards.changed(module) for entry in self.entries.values()]
        return names[0] if names else "its device or type"

    def run(
        self, module: nn.Module, key: Hashable, build: Callable[[], Any], call: Callable[[Any], Any], *,
        speculate: Callable[[Any], object] | None = None, max_rebuilds: float = math.inf,
    ) -> Any:  # fmt: skip
        """Return `call(engine)`, building the engine first if there is none for `key` or the module has changed.

        If `speculate(engine)` is true, the call is launched before the guards are checked, so that the check overlaps
        with the GPU's work. If they fail, its result is discarded. If `build` raises Unsupported, that is cached too.
        """
        result = None
        if entry := self.entries.get(key):
            if speculate and entry.engine is not None and speculate(entry.engine) and entry.guards.storage_unchanged():
                with contextlib.suppress(RuntimeError, Unsupported):  # unless a change caused it, it recurs below
                    result = entry.run(call)
            if self._holds(entry, module, storage_is_checked=result is not None):
                self._consecutive_rebuilds = 0
                return entry.run(call) if result is None else result
        entry = result = None  # free the old engine before building the new one
        with self.lock:  # another thread may have rebuilt it while this one waited, so check again
            if not self.entries or self.is_stale(module):
                if self._consecutive_rebuilds == max_rebuilds:
                    self._keeps_changing = self._what_changed(module)
                self.entries, self.reads = {}, []
                self._consecutive_rebuilds += 1
            if self._consecutive_rebuilds > max_rebuilds:
                advice = "pass what varies as a tensor argument, and call accelerate again"
                raise Unsupported(f"{self._keeps_changing} changes before every call; {advice}")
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


class _Caches(weakref.WeakKeyDictionary[nn.Module, EngineCache]):
    """In a copy or a pickle, it becomes an empty tuple."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def __deepcopy__(self, memo: object) -> Any:
        return ()


def engine_cache(module: nn.Module) -> EngineCache:
    """Only the module leads to its cache: through its swapped class, or else through one of its own dicts.

    Guards hold submodules, which may refer back to the module. In a global table, that cycle would never be freed.
    """
    store = getattr(type(module), "_engine_caches", None)
    if store is None and type(store := (hidden := torch_internals.hidden_state(module)).get("caches")) is not _Caches:
        store = hidden["caches"] = _Caches()
    return store.get(module) or store.setdefault(module, EngineCache())
