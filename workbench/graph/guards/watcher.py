"""Follows a call of a model line by line, with a trace function, to find what its code reads.

Each line is inspected before it runs. A line that no guard can cover is reported, and the report may stop it.
"""

import contextlib
import enum
import gc
import io
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...reasons import Reason
from .bytecode import Line, Path, lines_of
from .modules import StrictGuards
from .reads import Reads
from .references import IMPORTING, LIBRARIES, MISSING, References, is_followed, package_of, peek

_PURE_EXTENSIONS = (
    *("torch", *LIBRARIES, "builtins", "sys", "math", "cmath", "itertools"),
    *("_operator", "_functools", "_collections", "_bisect", "_heapq", "_warnings", "_abc", "_thread"),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all", "initial_seed", "set_rng_state", "fork_rng")
# Getters for PyTorch settings. A graph depends on one of these settings only if the model reads it.
_QUERIES = (torch.is_inference_mode_enabled, torch.is_grad_enabled, torch.get_num_threads, torch.get_default_device)


class Obstacle(enum.Enum):
    """Says why a line of the model's code cannot be recorded in a graph."""

    EFFECT = "it has an effect that the trace would repeat, so it must not run"
    HOST = "it must run in every call, so not even a CUDA graph can stand for it"
    HIDDEN = "the tracer does not see its operations"


Report = Callable[[Reason, Obstacle], object]  # a callback, which may raise to stop the line from running


@contextlib.contextmanager
def watching(model: Any, reads: Reads, report: Report | None = None, undone: list[str] | None = None) -> Iterator[None]:
    """Watch a call of the model or of its clone inside the block, and add guards on what it reads to `reads`.

    Values that the module's `StrictGuards` cover get no guard here. If `undone` is given, the call's writes to guarded
    values are reverted, and their names are appended to that list.
    """
    watcher = _Watcher(reads, model, report or (lambda *_: None))
    previous, collects = sys.gettrace(), gc.isenabled()
    gc.disable()  # a collection runs callbacks and finalisers, which would be mistaken for the model's code
    sys.settrace(watcher.on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
        if collects:
            gc.enable()
        if undone is not None:
            undone += reads.undo(watcher.written)
        watcher.follow_memoised()
        vars(watcher).clear()  # it refers to itself, and would keep the model until the next garbage collection


class _Watcher(References):
    def __init__(self, reads: Reads, model: object, report: Report) -> None:
        super().__init__(reads, model, StrictGuards(model).covered if isinstance(model, nn.Module) else ())
        self._report, self._skipping = report, False

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._skipping:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name in ("__torch_function__", "__torch_dispatch__", "__del__") or package_of(module) in LIBRARIES:
            if code.co_name == "rvs":
                self._report(Reason("foreign_random", ("scipy.stats",)), Obstacle.EFFECT)
            self._skipping, frame.f_trace_lines = True, False
            self._reads.is_importing = package_of(module) in IMPORTING
            return self._until_return
        if code.co_name in _SEEDING and module in ("torch.random", "torch.cuda.random"):
            self._report(Reason("seeds"), Obstacle.EFFECT)
        self._reads.capture_checks += code.co_name == "is_current_stream_capturing"
        followed = is_followed(module)
        if code not in self._used:
            self._use(code)
            if followed:
                self._use(code.co_name)  # Python looks up methods such as __getitem__ without naming them
            self._work()
        return self._on_line if followed else None

    def _until_return(self, frame: FrameType, event: str, argument: object) -> Any:
        self._skipping = event != "return"
        self._reads.is_importing &= self._skipping
        return self._until_return

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and (line := lines_of(frame.f_code).get(frame.f_lineno)):
            self._before(frame, line)
        return self._on_line

    def _before(self, frame: FrameType, line: Line) -> None:
        self.written |= line.stored
        for name in line.attributes - self._used:
            self._use(name)
        for name in line.imports:
            for full_name in (name, f"{frame.f_globals.get('__package__')}.{name}".rstrip(".")):
                self._reach(sys.modules.get(full_name), name)
        self._work()
        local, resumes_at = frame.f_locals, 0
        for path in line.paths:
            values = self._follow(path, line, frame, local)
            if path.offset >= resumes_at:
                for value in values:
                    self._check(value, ".".join(path.names))
                # Skip paths that a false condition short-circuits. A bare local is exempt, as the line may reassign it.
                if (path.is_global or len(path.names) > 1) and path.key is None and path.is_false(values[-1]):
                    resumes_at = path.if_false
        if line.reflects and "globals" in frame.f_code.co_names:
            for name in list(frame.f_globals):
                self._todo += [(self._attribute, frame.f_globals, name)] * (name[:1] != "_")
            self._work()

    def _follow(self, path: Path, line: Line, frame: FrameType, local: Mapping[str, Any]) -> list[Any]:
        """Guard a path. Return the values of its variable and of each attribute that is readable without a call."""
        first, *others = path.names
        if not path.is_global:
            values = [local.get(first, MISSING)]
        elif first in frame.f_globals:
            values = [self._variable(frame.f_globals, first)]
        else:
            values = [frame.f_builtins.get(first)]
        is_shared = path.is_global  # whether the value outlives this call, unlike one that the call created
        for name in others:
            if (owner := values[-1]) is MISSING or issubclass(type(owner), (Tensor, str, int, float)):
                break
            if issubclass(type(owner), ModuleType):
                values.append(self._variable(vars(owner), name))
                is_shared = True
                continue
            self._use_value(owner, ".".join(path.names[: len(values)]), is_shared, line)
            self._guard_shadowing(owner, name)
            values.append(peek(owner, name))
            is_shared = False  # a shared attribute has already been reached through its owner
        if path.key is not None and is_shared and type(values[-1]) is dict:  # guard only this item of the dict
            self._use_value(self._variable(values[-1], path.key), path.key, True, line)
            self.written |= {path.key} if line.mutates else set()
        else:
            self._use_value(values[-1], ".".join(path.names[: len(values)]), is_shared, line)
        return values

    def _use_value(self, value: Any, name: str, is_shared: bool, line: Line) -> None:
        if is_shared:
            self._reach(value, name)
        if line.mutates:
            self.written.add(id(value))
        if line.reflects:
            self.follow_all_attributes(value, name)
        self._work()

    def _check(self, value: Any, name: str) -> None:
        """Report a value whose use no graph can repeat."""
        kind = type(value)
        owner = value.__self__ if kind in (MethodType, BuiltinFunctionType) else value
        if issubclass(type(owner), _GENERATORS) or (kind is FunctionType and package_of(value.__module__) == "secrets"):
            self._report(Reason("foreign_random", (name,)), Obstacle.EFFECT)
        elif issubclass(kind, torch.Generator) and id(value) in self._seen:
            self._report(Reason("own_generator", (name,)), Obstacle.EFFECT)
        elif value is print or (id(owner) in self._seen and issubclass(type(owner), Iterator | io.IOBase)):
            self._report(Reason("input_output", (name,)), Obstacle.EFFECT)
        elif kind.__name__ in ("ScriptFunction", "ScriptMethod"):
            self._report(Reason("torchscript", (name,)), Obstacle.HIDDEN)
        elif kind is BuiltinFunctionType or kind is FunctionType:
            if value in _QUERIES:
                self._reads.queries.append(value)
            elif kind is BuiltinFunctionType and package_of(value.__module__ or "builtins") not in _PURE_EXTENSIONS:
                self._report(Reason("unknown_call", (name,)), Obstacle.HOST)
