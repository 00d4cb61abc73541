"""Guards on what a model's code reads beside its own attributes: global variables, closures, and other objects.

A trace function sees each line before it runs. The global variables that the line names are guarded, and so is every
attribute that has been named so far, on every object that can be reached from those variables or from the model.
That is more than the code reads, and never less. Code that reads what no guard can describe is reported instead.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import io
import operator
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from numbers import Number
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, CHILDREN, PARAMETERS, without_function_modes
from .bytecode import Line, lines_of
from .guards import StrictGuards

_MISSING = object()
_IMMUTABLE = (type(None), str, bytes, Number, enum.Enum, range, torch.dtype, torch.device, np.dtype)
_WRAPPERS = (MethodType, functools.partial, property, staticmethod, classmethod)  # all their fields are read
# Nothing that runs inside these is followed. They compute from their arguments, or they only log.
_IMPORTING = ("importlib", "_frozen_importlib")
_LIBRARIES = ("numpy", "scipy", "numba", "triton", "logging", "warnings", "_py_warnings", "inspect", "re", *_IMPORTING)
_HOLD_DATA = ("os", "collections", "pathlib", "queue", "configparser", "threading")  # in the standard library
_OURS = ("workbench.models", "workbench.kernels", "workbench.runtime")
_PURE_EXTENSIONS = (
    *("torch", *_LIBRARIES, "builtins", "sys", "math", "cmath", "itertools"),
    *("_operator", "_functools", "_collections", "_bisect", "_heapq", "_warnings", "_abc", "_thread"),
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all", "initial_seed", "set_rng_state", "fork_rng")
# The settings of PyTorch that a graph does not depend on, unless the model asks for them
_QUERIES = (torch.is_inference_mode_enabled, torch.is_grad_enabled, torch.get_num_threads, torch.get_default_device)

_MEMOISED = type(functools.cache(bool))


class Obstacle(enum.Enum):
    """Why no graph can stand for a line."""

    EFFECT = "it has an effect that the trace would repeat, so it must not run"
    HOST = "it must run in every call, so not even a CUDA graph can stand for it"
    HIDDEN = "the tracer does not see its operations"


Report = Callable[[str, Obstacle], object]  # it takes a reason, and may raise


class _Guard(NamedTuple):
    name: str
    key: object  # in `_Watcher.written` if the code may have changed the value
    restore: Callable[[Any], object]


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_followed(module: object) -> bool:
    """Whether the code and the classes of this Python module are the model's, as opposed to its platform's."""
    name, package = str(module), _package(module)
    if package == "torch":
        return name.startswith("torch.nn.modules.") and name != "torch.nn.modules.module"
    platform = package in sys.stdlib_module_names and package not in _HOLD_DATA
    return not (platform or package in _LIBRARIES or name.startswith(_OURS))


def _is_installed(value: CodeType | ModuleType) -> bool:
    return "site-packages" in repr(value)


def _own_attributes(value: Any) -> Mapping[str, Any]:
    try:
        return vars(value) if type(value).__dictoffset__ or issubclass(type(value), threading.local) else {}
    except TypeError:  # as for a TypeVar
        return {}


def _results_in(memoised: Any) -> dict[int, Any]:
    """The keys and the results in a `functools.cache`, which has no public way to list them."""
    held = [each for each in gc.get_referents(memoised) if each is not vars(memoised)]
    return {id(item): item for each in held for item in (each.values() if type(each) is dict else [each])}


def _peek(owner: Any, name: str) -> Any:
    """An attribute, without running any code."""
    if issubclass(kind := type(owner), type):
        places = [vars(cls) for cls in owner.__mro__]
    else:
        own = _own_attributes(owner)
        places = [own] if name in own else [own.get(CHILDREN, {}), *map(vars, kind.__mro__)]
    found = next((place[name] for place in places if name in place), _MISSING)
    return getattr(owner, name, _MISSING) if type(found) is MemberDescriptorType else found


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _refill_array(array: np.ndarray, content: bytes) -> None:
    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is _MISSING else owner.update({name: value})
    else:
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)


class Reads:
    """The guards from one call. `queries` grows whenever the code asks for one of PyTorch's settings."""

    def __init__(self) -> None:
        self.queries: list[Callable[[], object]] = []
        self.is_importing = False  # a module that the code imports may run operations of its own
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._guards: list[_Guard] = []

    def add(self, name: str, reader: Callable[[], Any], key: object = None, restore: Any = None) -> Any:
        """Guards that `reader()` keeps its value, and returns that."""
        self._values.append(value := reader())
        self._readers.append(reader)
        self._guards.append(_Guard(name, key, restore))
        return value

    def hold(self) -> bool:
        try:
            values = list(map(operator.call, self._readers))
            return values == self._values and all(map(operator.is_, map(type, values), map(type, self._values)))
        except (RuntimeError, ValueError, TypeError):  # a value is now an array, which == cannot compare
            return False

    def _failing(self) -> list[int]:
        def holds(index: int) -> bool:
            with contextlib.suppress(RuntimeError, ValueError, TypeError):
                return [value := self._readers[index]()] == [old := self._values[index]] and type(value) is type(old)
            return False

        return [index for index in range(len(self._guards)) if not holds(index)]

    def changed(self) -> list[str]:
        """The names of the values that have changed."""
        return [self._guards[index].name for index in self._failing()]

    def __len__(self) -> int:
        return len(self._guards)

    def _drop(self, indices: list[int]) -> None:
        for index in reversed(indices):
            del self._readers[index], self._values[index], self._guards[index]

    def forget_changed(self) -> None:
        self._drop(self._failing())

    def drop_libraries(self) -> None:
        """Drops the guards on installed code, for a caller that has no time for them. Most layers then have none."""
        fixed = (ModuleType, CodeType, type, BuiltinFunctionType)
        self._drop([
            index for index, value in enumerate(self._values)
            if issubclass(type(value), fixed) or (type(value) is FunctionType and _is_installed(value.__code__))
        ])  # fmt: skip

    @property
    def has_data(self) -> bool:
        """As opposed to functions only."""
        return not all(map(callable, self._values))

    @contextlib.contextmanager
    def watching(self, model: Any, report: Report | None = None, undone: list[str] | None = None) -> Iterator[None]:
        """Encloses a call of the model, or of its clone. What the `StrictGuards` of a module cover is left to them.

        With `undone`, the call's writes to what it has read are taken back, and their names are added to that list.
        """
        covered = StrictGuards(model).covered if isinstance(model, nn.Module) else set()
        watcher, previous = _Watcher(self, model, covered, report or (lambda *_: None)), sys.gettrace()
        collects = gc.isenabled()
        gc.disable()  # a collection runs callbacks and finalisers, which would pass for the model's code
        sys.settrace(watcher.on_call)
        try:
            yield
        finally:
            sys.settrace(previous)
            if collects:
                gc.enable()
            for index in self._failing() if undone is not None else ():
                if (guard := self._guards[index]).key in watcher.written:  # or else another thread has changed it
                    guard.restore(self._values[index])
                    undone.append(guard.name)  # type: ignore[union-attr]
            watcher.follow_memoised()
            vars(watcher).clear()  # it refers to itself, and would keep the model until the next garbage collection


class _Watcher:
    def __init__(self, reads: Reads, model: object, covered: Container[int], report: Report) -> None:
        self.written: set[object] = set()  # the names that the code assigns, and the ids of objects that it may mutate
        self._reads, self._covered, self._report = reads, covered, report
        self._seen: dict[int, Any] = {id(sys.modules): None}
        self._variables: set[tuple[int, str]] = set()
        self._used: set[str | CodeType] = {"forward", "__call__", "__wrapped__", CHILDREN, PARAMETERS, BUFFERS}
        self._waiting: defaultdict[str | CodeType, list[tuple[Any, ...]]] = defaultdict(list)  # calls, by their key
        self._todo: list[tuple[Any, ...]] = [(self._reach, model, "the model")]
        self._memoised: list[Any] = []
        self._skipping = False
        self._work()

    # Following references

    def _work(self) -> None:
        while self._todo:
            function, *arguments = self._todo.pop()
            function(*arguments)

    def _once_used(self, key: str | CodeType, *call: Any) -> None:
        (self._todo if key in self._used else self._waiting[key]).append(call)

    def _use(self, key: str | CodeType) -> None:
        self._used.add(key)
        self._todo += self._waiting.pop(key, ())

    def _variable(self, owner: Any, name: str, guarded: bool = True) -> Any:
        """An attribute of an object or a class, or a variable in a dict of globals."""
        if issubclass(type(owner), type) or type(owner) is dict:
            reader: Any = functools.partial((owner if type(owner) is dict else vars(owner)).get, name, _MISSING)
        else:
            reader = functools.partial(getattr, owner, name, _MISSING)
        if guarded and (id(owner), name) not in self._variables:
            self._variables.add((id(owner), name))
            self._reads.add(name, reader, name, functools.partial(_assign, owner, name))
        return reader()

    def _attribute(self, owner: Any, name: str) -> None:
        value = self._variable(owner, name, guarded := id(owner) not in self._covered)
        if guarded or not isinstance(value, Tensor):
            self._reach(value, name)

    def _attribute_names(self, value: Any) -> list[str]:
        kind = type(value)
        names = list(_own_attributes(value))
        if not issubclass(kind, type | ModuleType | FunctionType):
            classes = [cls for cls in kind.__mro__ if "__slots__" in vars(cls)]
            names += [name for cls in classes for name, each in vars(cls).items() if type(each) is MemberDescriptorType]
        ignored = BUILTIN_ATTRIBUTES if id(value) in self._covered else ()
        return [name for name in names if type(name) is str and name not in ignored and name != "__builtins__"]

    def follow_memoised(self) -> None:
        """After the call, which may have added to them. A function such as `get_config` returns the same object."""
        for function in self._memoised:
            results = _results_in(function)
            self._reads.add(function.__name__, lambda f=function, kept=results: kept.keys() <= _results_in(f).keys())
            self._todo += [(self._reach, each, function.__name__) for each in results.values()]
            self._work()

    def _closure(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            reader = functools.partial(getattr, cell, "cell_contents")
            with contextlib.suppress(ValueError):  # the cell is empty
                self._reach(
                    self._reads.add(name, reader, name, functools.partial(setattr, cell, "cell_contents")), name
                )
        if _is_followed(function.__module__):
            code = [] if _is_installed(function.__code__) else ["__code__"]  # a notebook's autoreload replaces it
            for name in (*code, "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._reach(self._variable(function, name), f"a default argument of {function.__name__}")

    def _reach(self, value: Any, name: str) -> None:
        """Guards what can change inside a value, and goes on to what it refers to."""
        if issubclass(kind := type(value), _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)], referred = value, []
        if issubclass(kind, Tensor):  # a CUDA graph holds its address, or the value of a scalar on the CPU
            with contextlib.suppress(RuntimeError), without_function_modes():
                self._reads.add(name, value.tolist if value.is_cpu and not value.ndim else value.data_ptr)
            return
        if issubclass(kind, np.ndarray):
            self._reads.add(name, value.tobytes, id(value), functools.partial(_refill_array, value))
        elif issubclass(kind, dict | list | set | deque | bytearray):
            items: Any = functools.partial(list, dict.items(value) if isinstance(value, dict) else value)
            referred = self._reads.add(name, items, id(value), functools.partial(_refill, value))
            if isinstance(value, set):  # a registry of classes, which are only tested for being in it
                referred = [each for each in referred if not isinstance(each, type)]
        elif kind is MappingProxyType or kind is weakref.ref:
            referred = gc.get_referents(value) if kind is MappingProxyType else [value()]
        elif kind is _MEMOISED and not _is_installed(getattr(value.__wrapped__, "__code__", sys)):
            self._memoised.append(value)
        elif issubclass(kind, tuple | frozenset):
            referred = list(value)
        elif issubclass(kind, ctypes._SimpleCData | ctypes.Array):  # as multiprocessing shares a value
            self._reads.add(name, functools.partial(bytes, value))
        elif kind is ContextVar:
            referred = [self._reads.add(name, functools.partial(value.get, _MISSING))]
        elif issubclass(kind, _WRAPPERS):
            fields = ("__func__", "__self__", "func", "args", "keywords", "fget")
            referred = [each for field in fields if (each := _peek(value, field)) is not _MISSING]
        elif kind is BuiltinFunctionType:
            referred = [value.__self__]
        elif kind is FunctionType:
            self._once_used(value.__code__, self._closure, value)
        elif issubclass(kind, nn.Module) and id(value) in self._covered:
            referred = list(vars(value)[CHILDREN].values())
            for parameter in vars(value)[PARAMETERS].values():
                for attribute in _own_attributes(parameter):
                    self._once_used(attribute, self._attribute, vars(parameter), attribute)
        self._todo += [(self._reach, each, name) for each in referred]

        if issubclass(kind, type):
            self._todo += [(self._reach, base, name) for base in value.__bases__]
            has_data = _is_followed(value.__module__)
        elif issubclass(kind, ModuleType):
            has_data = _is_followed(value.__name__)
        else:
            self._todo.append((self._reach, kind, name))
            has_data = issubclass(kind, nn.Module) or _package(kind.__module__) not in (
                "torch",
                "dataclasses",
                *_LIBRARIES,
            )
        if _package(kind.__module__) in ("numpy", "scipy") and not issubclass(kind, type | np.ufunc):
            self._todo += [(self._attribute, value, each) for each in _own_attributes(value)]  # their code is not seen
        elif has_data:
            owner = vars(value) if issubclass(kind, ModuleType) else value
            for attribute in self._attribute_names(value):
                self._once_used(attribute, self._attribute, owner, attribute)

    # Following the code

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._skipping:
            return None
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name in ("__torch_function__", "__torch_dispatch__", "__del__") or _package(module) in _LIBRARIES:
            if code.co_name == "rvs":
                self._report("draws random numbers outside PyTorch, with scipy.stats", Obstacle.EFFECT)
            self._skipping, frame.f_trace_lines = True, False
            self._reads.is_importing = _package(module) in _IMPORTING
            return self._until_return
        if code.co_name in _SEEDING and module in ("torch.random", "torch.cuda.random"):
            self._report("seeds or restores the random number generator", Obstacle.EFFECT)
        followed = _is_followed(module)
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
            first, *others = path.names
            if not path.is_global:
                values = [local.get(first, _MISSING)]
            elif first in frame.f_globals:
                values = [self._variable(frame.f_globals, first)]
            else:
                values = [frame.f_builtins.get(first)]
            is_shared = path.is_global  # as opposed to a value that this call has made
            for name in others:
                if (owner := values[-1]) is _MISSING or issubclass(type(owner), (Tensor, str, int, float)):
                    break
                if issubclass(type(owner), ModuleType):
                    values.append(self._variable(vars(owner), name))
                    is_shared = True
                    continue
                self._use_value(owner, ".".join(path.names[: len(values)]), is_shared, line)
                self._guard_shadowing(owner, name)
                values.append(_peek(owner, name))
                is_shared = False  # if it is, it has been reached by now
            if path.key is not None and is_shared and type(values[-1]) is dict:  # its other items may change
                self._use_value(self._variable(values[-1], path.key), path.key, True, line)
                self.written |= {path.key} if line.mutates else set()
            else:
                self._use_value(values[-1], ".".join(path.names[: len(values)]), is_shared, line)
            if path.offset >= resumes_at:
                for value in values:
                    self._check(value, ".".join(path.names))
                if (others or path.is_global) and path.key is None and path.is_false(values[-1]):
                    resumes_at = path.if_false
        if line.reflects and "globals" in frame.f_code.co_names:
            for name in list(frame.f_globals):
                self._todo += [(self._attribute, frame.f_globals, name)] * (name[:1] != "_")
            self._work()

    def _use_value(self, value: Any, name: str, is_shared: bool, line: Line) -> None:
        if is_shared:
            self._reach(value, name)
        if line.mutates:
            self.written.add(id(value))
        if line.reflects and id(value) in self._seen and (id(value), "*") not in self._variables:
            self._variables.add((id(value), "*"))
            is_module = issubclass(type(value), ModuleType)
            if not is_module or (_is_followed(value.__name__) and not _is_installed(value)):
                for owner in (value, *type(value).__mro__):
                    if owner is value or _is_followed(owner.__module__):
                        if id(owner) not in self._covered:  # it may gain one
                            self._reads.add(f"the attributes of {name}", lambda of=owner: len(_own_attributes(of)))
                        names = [each for each in self._attribute_names(owner) if each[:2] != "__"]
                        self._todo += [(self._attribute, vars(owner) if is_module else owner, each) for each in names]
        self._work()

    def _guard_shadowing(self, owner: Any, name: str) -> None:
        """An attribute that the object lacks, or takes from its class, may be given to it later."""
        kind, own = type(owner), _own_attributes(owner)
        is_open = id(owner) in self._seen and id(owner) not in self._covered and kind.__dictoffset__
        if is_open and name not in own and _is_followed(_peek(owner, "__module__")):
            self._variable(owner if issubclass(kind, type) else own, name)

    def _check(self, value: Any, name: str) -> None:
        kind = type(value)
        owner = value.__self__ if kind in (MethodType, BuiltinFunctionType) else value
        if issubclass(type(owner), _GENERATORS) or (kind is FunctionType and _package(value.__module__) == "secrets"):
            self._report(f"draws random numbers outside PyTorch, with {name}", Obstacle.EFFECT)
        elif issubclass(kind, torch.Generator) and id(value) in self._seen:
            self._report(f"draws from a generator of its own, {name}", Obstacle.EFFECT)
        elif value is print or (id(owner) in self._seen and issubclass(type(owner), Iterator | io.IOBase)):
            self._report(f"uses {name}, which a graph would not repeat", Obstacle.EFFECT)
        elif kind.__name__ in ("ScriptFunction", "ScriptMethod"):
            self._report(f"calls {name}, which is compiled with TorchScript", Obstacle.HIDDEN)
        elif kind is BuiltinFunctionType or kind is FunctionType:
            if value in _QUERIES:
                self._reads.queries.append(value)
            elif kind is BuiltinFunctionType and _package(value.__module__ or "builtins") not in _PURE_EXTENSIONS:
                self._report(f"calls {name}, whose result no guard can follow", Obstacle.HOST)
