"""Holds all that we keep for one module in one object, and puts a module's fast path in place.

A fast path is installed by swapping the module's `__class__` for a subclass of the same name, which holds only code.
Setting `forward` on the instance would be simpler, but DataParallel's replicas would then call the original's weights,
and pickles would refer to this package. Copies and pickles of a module get neither that class nor the state.
"""

import contextlib
import copyreg
import functools
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ..graph.guards.modules import StrictGuards
from ..graph.guards.reads import Reads
from ..graph.module_state import original_class, replacement_of
from ..graph.program import observer
from ..graph.tracing import Activation
from ..kernels._common.torch_internals import HIDDEN_STATE
from ..kernels._common.validation import Config
from ..patch import Patch
from ..reasons import Declined, Reason, decline, warn_of


class GraphOptions(NamedTuple):
    """Holds the arguments of `accelerate` that concern a traced graph."""

    config: Config
    frozen: bool


class _Entry(NamedTuple):
    """Pairs an engine with its guards. It is replaced as a whole, so no thread sees a mismatched pair."""

    key: Hashable
    guards: StrictGuards
    engine: Any
    declined: Reason | None = None  # why there is no engine

    def run(self, call: Callable[[Any], Any]) -> Any:
        if self.declined:
            raise Declined(self.declined)
        return call(self.engine)


class ModuleState:
    """Holds a module's engine with its guards, or why it has none. It keeps neither the module nor the patch alive.

    A stock module also gets one when it is streamed, or when it decodes for `align`. Fast paths may subclass it.
    """

    activation: Activation | None = None  # set for a fused Snake
    options: GraphOptions | None = None  # set for a traced network

    def __init__(self, module: nn.Module, name: str = "", patch: Patch | None = None) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.name = name
        self.patch: Callable[[], Patch | None] = weakref.ref(patch) if patch else lambda: None
        self.lock = threading.RLock()
        self.reads: list[Reads] = []  # more guards, which an engine adds as it traces
        self.plans: dict[Hashable, Any] = {}  # the streaming Plans, by method and kind of input
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()  # the streaming Plans that `clear` must also clear
        self._entry: _Entry | None = None
        self._consecutive_rebuilds, self._keeps_changing = 0, ""
        self._swapped_class: type | None = None
        self._previous: ModuleState | None = None  # the state from an earlier patch, which an undo restores
        self._is_undone = False

    # Installing and undoing

    def install(self, cls: type, *, listed: bool = True) -> None:
        """Give the module this state and a class from `fast_path_class`, and tell the patch how to undo that."""
        module, patch = self.module(), self.patch()
        assert patch is not None
        state_of(module).clear()
        undo = functools.partial(_undo, weakref.ref(module), weakref.ref(self))
        patch._record(self.name if listed else None, undo)
        self._swapped_class, self._previous = cls, state_of(module)
        _put_in_force(module, self)

    # The engine

    @property
    def engine(self) -> Any:
        """The engine that was built last, if any. Its guards may have failed since."""
        return entry.engine if (entry := self._entry) else None

    def clear(self) -> None:
        """Free the engine, and all else that holds copies of the weights."""
        with self.lock:
            self._entry, self.reads, self.plans = None, [], {}
            for each in list(self.dependants):
                each.clear()

    def is_stale(self, guarded: nn.Module) -> bool:
        return (entry := self._entry) is not None and not self._holds(entry, guarded)

    def _holds(self, entry: _Entry, guarded: nn.Module) -> bool:
        return entry.guards.check(guarded) and all(map(Reads.hold, self.reads))

    def _what_changed(self, guarded: nn.Module) -> str:
        names = [name for reads in self.reads for name in reads.changed()]
        return names[0] if names else self._entry.guards.changed(guarded) if self._entry else "its device or type"

    def run(
        self, guarded: nn.Module, key: Hashable, build: Callable[[], Any], call: Callable[[Any], Any], *,
        speculate: Callable[[Any, StrictGuards], object] | None = None, max_rebuilds: float = math.inf,
    ) -> Any:  # fmt: skip
        """Return `call(engine)`. First build the engine, if it is for another `key` or `guarded` has changed.

        If `speculate(engine, guards)` is true, the call is launched before the guards are checked, to overlap that
        with the GPU's work. If the guards fail, the result is discarded. If `build` declines, the reason is cached.
        """
        result = None
        if (entry := self._entry) and entry.key == key:
            if speculate and not entry.declined and speculate(entry.engine, entry.guards):
                with contextlib.suppress(RuntimeError, Declined):  # a genuine error recurs in the run below
                    result = entry.run(call)
            if self._holds(entry, guarded):
                self._consecutive_rebuilds = 0
                return entry.run(call) if result is None else result
        entry = result = None  # free the old engine before building the new one
        with self.lock:  # another thread may have rebuilt it while this one waited, so check again
            if not self._entry or self.is_stale(guarded):
                if self._consecutive_rebuilds == max_rebuilds:
                    self._keeps_changing = self._what_changed(guarded)
                self._entry, self.reads = None, []
                self._consecutive_rebuilds += 1
            if self._consecutive_rebuilds > max_rebuilds:
                raise decline("keeps_changing", self._keeps_changing)
            if not self._entry or self._entry.key != key:
                self._entry, guards = None, StrictGuards(guarded)
                try:
                    self._entry = _Entry(key, guards, build())
                except Declined as declined:
                    self._entry = _Entry(key, guards, None, declined.reason)
            entry = self._entry
        return entry.run(call)


class _States(weakref.WeakKeyDictionary[nn.Module, ModuleState]):
    """Maps a module to its state, out of sight of its guards. Only the module's shallow copies share this table."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Put an empty OrderedDict, which `weights_only` loading allows, into a pickle of the module instead."""
        return OrderedDict, ()

    def __deepcopy__(self, memo: object) -> Any:
        return OrderedDict()


def _states(module: nn.Module) -> _States:
    hidden = vars(vars(module)[HIDDEN_STATE])
    if type(hidden.get("states")) is not _States:
        hidden["states"] = _States()
    return hidden["states"]


def installed_state(module: nn.Module) -> Any:
    """Return the state of the module's fast path, or None. A DataParallel replica gets its source module's state."""
    if not (states := vars(vars(module)[HIDDEN_STATE]).get("states")):
        return None
    if (own := states.get(module)) and type(module) is own._swapped_class:
        return own
    return next((state for state in list(states.values()) if type(module) is state._swapped_class), None)


def state_of(module: nn.Module) -> ModuleState:
    """Return the module's own state, which is created if need be."""
    states = _states(module)
    return states.get(module) or states.setdefault(module, ModuleState(module))


def activation_of(module: nn.Module) -> Activation | None:
    return state.activation if (state := installed_state(module)) else None


def _undo(changed: weakref.ref[nn.Module], installed: weakref.ref[ModuleState]) -> None:
    """Undo one `install`. Patches can be undone in any order: undoing a later one skips those already undone."""
    if (module := changed()) is None:
        return
    if undone := installed():
        undone._is_undone = True
        undone.clear()
    _put_in_force(module, state_of(module))


def _put_in_force(module: nn.Module, state: ModuleState) -> None:
    """Give the module this state and its class, or those of the latest state before it that has not been undone."""
    while state._is_undone and state._previous:
        state = state._previous
    _states(module)[module] = state
    # If a parametrization or FSDP has swapped the class since, its class is left in place.
    base, wanted = original_class(module), state._swapped_class
    module.__class__ = wanted if wanted and wanted.__base__ is base else base
    # Some versions of torch.compile check a submodule's class again only after a write to its `__dict__`.
    vars(module)["_swapped"] = None
    del vars(module)["_swapped"]


@contextlib.contextmanager
def beneath_replacements(model: nn.Module) -> Iterator[None]:
    """Take the model's replacements off for a block, and put them back on top of what the block has installed."""

    def put_back(module: nn.Module, state: ModuleState) -> None:
        state._previous = state_of(module)
        _put_in_force(module, state)

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            while replacement_of(module) and (below := (state := state_of(module))._previous):
                undo.callback(put_back, module, state)
                _put_in_force(module, below)
        yield


@contextlib.contextmanager
def original_classes(model: nn.Module) -> Iterator[None]:
    """Make the model run its own code for a block, with no fast path and no replacement."""
    with contextlib.ExitStack() as undo:
        for module in [each for each in model.modules() if type(each) is not original_class(each)]:
            undo.callback(setattr, module, "__class__", type(module))
            module.__class__ = original_class(module)
        yield


def subclass_for(module: nn.Module, methods: Mapping[str, Any]) -> Any:
    """Return a subclass of the module's original class, with its name, in which these methods are replaced."""
    base = original_class(module)

    class Fast(base):  # type: ignore[misc, valid-type]
        _original_class = base

        def __reduce_ex__(self, protocol: Any) -> Any:
            """Give a pickle or a copy the original class."""
            if type(self) is not Fast:
                return super().__reduce_ex__(protocol)
            return copyreg._reconstructor, (base, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def deepcopy(self: nn.Module, memo: object) -> Any:
        """Do the same for a class that copies itself, as a parametrized one does."""
        copy = base.__deepcopy__(self, memo)  # type: ignore[attr-defined]
        copy.__class__ = base if type(copy) is Fast else type(copy)
        return copy

    if hasattr(base, "__deepcopy__"):
        methods = {"__deepcopy__": deepcopy, **methods}
    names = {name: getattr(base, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")}
    for name, value in {**names, **methods}.items():
        setattr(Fast, name, value)
    return Fast


def _trying_first(cls: Any, name: str, fast_path: Callable[..., Any], fallback: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiling = torch.compiler.is_compiling()
        # Parametrizations and FSDP swap the class too, and may bring this one back after an undo.
        if type(self) is cls and (compiling or installed_state(self)):
            try:
                if not compiling and (watching := observer.get()):
                    with watching.fast_path(self):
                        return fast_path(self, *args, **kwargs)
                return fast_path(self, *args, **kwargs)
            except Declined as declined:
                if not compiling:
                    warn_of(declined.reason, fallback)
        if name == "__call__":
            return super(cls, self).__call__(*args, **kwargs)
        return getattr(cls._original_class, name)(self, *args, **kwargs)

    return method if name == "__call__" else functools.wraps(getattr(cls._original_class, name))(method)


def fast_path_class(module: nn.Module, fast_paths: Mapping[str, Callable[..., Any]], fallback: str) -> Any:
    """Return a class for `module`, in which each named method first tries its `fast_path(module, *args, **kwargs)`.

    If that raises Declined, the method runs as it did before, and a warning may give `fallback` and the reason.
    """
    cls = subclass_for(module, {})
    for name, fast_path in fast_paths.items():
        setattr(cls, name, _trying_first(cls, name, fast_path, fallback))
    return cls
