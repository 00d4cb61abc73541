"""What a workaround is, the changes that it can make, and which ones are in force."""

import functools
import os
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

Ask = Callable[[], Machine]  # asking can cost a process, so it is left to the few that need to know


class Needless(Exception):
    """There is nothing for a workaround to do here."""


class Moment(NamedTuple):
    """When a setting is read, once and for all."""

    when: str
    evidence: str
    passed: Callable[[], bool]


def _gpu_used() -> bool:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return False
    return any(cuda.max_memory_reserved(index) for index in range(cuda.device_count()))


def at_import(module: str) -> Moment:
    return Moment(f"when {module} is imported", "it has been", lambda: module in sys.modules)


def at_first(use: str) -> Moment:
    """PyTorch does not tell which operators have run, so any use of the GPU counts."""
    return Moment(f"at the first {use} on the GPU", "that may have run", _gpu_used)


AT_START = Moment("when the GPU's runtime starts", "it has started", runtime_started)


@dataclass(frozen=True)
class Workaround:
    name: str
    reason: str
    source: str
    _change: Callable[[Patch, Ask], None] = field(repr=False)
    _read: Moment | None = field(repr=False)


ALL: dict[str, Workaround] = {}


def workaround(reason: str, source: str, read: Moment | None = None) -> Callable[[Any], Workaround]:
    """Makes a function `(patch, ask)` into the workaround of its name."""

    def register(change: Any) -> Workaround:
        ALL[change.__name__] = Workaround(change.__name__, reason, source, change, read)
        return ALL[change.__name__]

    return register


def set_variable(patch: Patch, name: str, value: str | None) -> None:
    def put(value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    patch._record(name, functools.partial(put, os.environ.get(name)))
    put(value)


def default_variable(patch: Patch, name: str, value: str) -> None:
    if name in os.environ:
        raise Needless(f"{name} is set already, and stays as it is")
    set_variable(patch, name, value)


_ABSENT = object()
_covered: dict[tuple[int, str], dict[Patch, object]] = {}  # for each attribute: what each patch found there, in order


def replace(patch: Patch, owner: object, name: str, value: object) -> None:
    """Set an attribute. One that was inherited is deleted again, not copied."""
    found, before = _covered.setdefault((id(owner), name), {}), vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    found[patch] = before

    def undo() -> None:
        later = list(found)[list(found).index(patch) + 1 :]
        before = found.pop(patch)
        if later:  # that one will put it back
            found[later[0]] = before
        elif before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    patch._record(name, undo)


@dataclass
class Applied:
    patch: Patch
    holders: int = 0


# Two patches may hold one workaround, and be undone in either order. It is reverted when the last lets go.
active: dict[str, Applied] = {}
lock = threading.RLock()


def hold(unit: Workaround, ask: Ask) -> None:
    if unit.name not in active:
        patch = Patch()
        try:
            unit._change(patch, ask)
        except BaseException:
            patch.undo()
            raise
        active[unit.name] = Applied(patch)
    active[unit.name].holders += 1


def let_go(name: str) -> None:
    with lock:
        active[name].holders -= 1
        if not active[name].holders:
            active.pop(name).patch.undo()
