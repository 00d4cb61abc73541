"""The Workaround type, helpers for reversible changes, and the registry of active workarounds."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..patch import Patch
from .machine import Machine, runtime_started

SDNEXT = "vladmandic/sdnext"
COMFY = "patientx/ComfyUI-Zluda"
FORK = "lshqqytiger/ZLUDA"

GetMachine = Callable[[], Machine]  # lazy, because finding out can need a child process


def torch_internals() -> Any:
    """Import and return `torch_internals`.

    This is lazy, as some workarounds must be applied before torch is imported.
    """
    from ..kernels._common import torch_internals

    return torch_internals


class NotNeeded(Exception):
    """Raised when a workaround is not needed, or cannot be applied. The message says why."""


class ReadTime(NamedTuple):
    """Describes when a setting is read. It is read only once, so a workaround that comes later has no effect."""

    when: str
    evidence: str
    passed: Callable[[], bool]


def _gpu_used() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    return any(cuda.max_memory_reserved(index) for index in range(cuda.device_count()))


def at_import(module: str) -> ReadTime:
    return ReadTime(f"when {module} is imported", "it has been", lambda: module in sys.modules)


def at_first(use: str) -> ReadTime:
    """Return the ReadTime of a setting that is read when the operation named `use` first runs on the GPU.

    Any use of the GPU counts as that first use, as PyTorch does not report which operations have run.
    """
    return ReadTime(f"at the first {use} on the GPU", "that may have run", _gpu_used)


AT_START = ReadTime("when the GPU's runtime starts", "it has started", runtime_started)


@dataclass(frozen=True)
class Workaround:
    name: str
    reason: str
    source: str
    _change: Callable[[Patch, GetMachine], None] = field(repr=False)
    _read_time: ReadTime | None = field(repr=False)


ALL: dict[str, Workaround] = {}


def workaround(reason: str, source: str, read: ReadTime | None = None) -> Callable[[Any], Workaround]:
    """Return a decorator that registers a function `(patch, get_machine)` as the workaround of that name."""

    def register(change: Any) -> Workaround:
        ALL[change.__name__] = Workaround(change.__name__, reason, source, change, read)
        return ALL[change.__name__]

    return register


_ABSENT = object()
# for each attribute: the value that each patch replaced, oldest first
_previous_values: dict[tuple[int, str], dict[Patch, object]] = {}


def replace(patch: Patch, owner: object, name: str, value: object) -> None:
    """Set an attribute reversibly. Patches may be undone in any order, and an inherited attribute is deleted again."""
    previous, before = _previous_values.setdefault((id(owner), name), {}), vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    previous[patch] = before

    def undo() -> None:
        later = list(previous)[list(previous).index(patch) + 1 :]
        before = previous.pop(patch)
        if later:  # the later patch will restore it
            previous[later[0]] = before
        elif before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    patch._record(name, undo)


@dataclass
class Applied:
    patch: Patch
    references: int = 0


# Workarounds are reference-counted, so that overlapping patches can be undone in any order.
active: dict[str, Applied] = {}
lock = threading.RLock()


def acquire(fix: Workaround, get_machine: GetMachine) -> None:
    if fix.name not in active:
        patch = Patch()
        try:
            fix._change(patch, get_machine)
        except BaseException:
            patch.undo()
            raise
        active[fix.name] = Applied(patch)
    active[fix.name].references += 1


def release(name: str) -> None:
    with lock:
        active[name].references -= 1
        if not active[name].references:
            active.pop(name).patch.undo()
