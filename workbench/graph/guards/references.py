"""Finds the values that a call may have read, and guards them.

Once the code names an attribute, that attribute is guarded on every object reachable from the model or from the
variables that the code has used. This guards more than the code reads, but needs no access to the interpreter's stack.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from contextvars import ContextVar
from numbers import Number
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...kernels._common.torch_internals import BUFFERS, BUILTIN_ATTRIBUTES, CHILDREN, PARAMETERS, without_function_modes
from ..module_state import refill, replacement_of
from .reads import Reads, is_installed

MISSING = object()
_IMMUTABLE = (type(None), str, bytes, Number, enum.Enum, range, torch.dtype, torch.device, np.dtype)
_WRAPPERS = (MethodType, functools.partial, property, staticmethod, classmethod)  # all their fields count as read
IMPORTING = ("importlib", "_frozen_importlib")
# We do not follow calls into these packages: their results depend only on their arguments, or they only log.
LIBRARIES = ("numpy", "scipy", "numba", "triton", "logging", "warnings", "_py_warnings", "inspect", "re", *IMPORTING)
_HOLD_DATA = ("os", "collections", "pathlib", "queue", "configparser", "threading")  # stdlib modules that we do follow
_OURS = ("workbench.graph", "workbench.models", "workbench.kernels", "workbench.runtime", "workbench.reasons")
_MEMOISED = type(functools.cache(bool))


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_followed(module: object) -> bool:
    """Return whether we follow this Python module's code and classes, which we do unless it is a known library."""
    name, package = str(module), package_of(module)
    if package == "torch":
        return name.startswith("torch.nn.modules.") and name != "torch.nn.modules.module"
    platform = package in sys.stdlib_module_names and package not in _HOLD_DATA
    return not (platform or package in LIBRARIES or name.startswith(_OURS))


def _own_attributes(value: Any) -> Mapping[str, Any]:
    try:
        return vars(value) if type(value).__dictoffset__ or issubclass(type(value), threading.local) else {}
    except TypeError:  # as for a TypeVar
        return {}


def _results_in(memoised: Any) -> dict[int, Any]:
    """Return the keys and the results in a `functools.cache`, which has no public way to list them."""
    held = [each for each in gc.get_referents(memoised) if each is not vars(memoised)]
    return {id(item): item for each in held for item in (each.values() if type(each) is dict else [each])}


def peek(owner: Any, name: str) -> Any:
    """Return an attribute, or MISSING, without running any code."""
    if issubclass(kind := type(owner), type):
        places = [vars(cls) for cls in owner.__mro__]
    else:
        own = _own_attributes(owner)
        places = [own] if name in own else [own.get(CHILDREN, {}), *map(vars, kind.__mro__)]
    found = next((place[name] for place in places if name in place), MISSING)
    return getattr(owner, name, MISSING) if type(found) is MemberDescriptorType else found


def _refill_array(array: np.ndarray, content: bytes) -> None:
    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is MISSING else owner.update({name: value})
    else:
        delattr(owner, name) if value is MISSING else setattr(owner, name, value)


def _still_holds(memoised: Any, results: dict[int, Any]) -> bool:
    return results.keys() <= _results_in(memoised).keys()


def _count_attributes(value: Any) -> int:
    return len(_own_attributes(value))


class References:
    """Follows the objects that the traced code can reach, and adds a guard to `reads` for each value that it may read.

    The attributes of the objects whose ids are `covered` are left to other guards.
    """

    def __init__(self, reads: Reads, model: object, covered: Container[int]) -> None:
        self._reads, self._covered = reads, covered
        self.written: set[object] = set()  # the names that the code assigns, and the ids of objects that it may mutate
        self._seen: dict[int, Any] = {id(sys.modules): None}
        self._variables: set[tuple[int, str]] = set()
        self._used: set[str | CodeType] = {"forward", "__call__", "__wrapped__", CHILDREN, PARAMETERS, BUFFERS}
        self._waiting: defaultdict[str | CodeType, list[tuple[Any, ...]]] = defaultdict(list)  # deferred calls, by key
        self._todo: list[tuple[Any, ...]] = [(self._reach, model, "the model")]
        self._memoised: list[Any] = []
        self._work()

    def _work(self) -> None:
        while self._todo:
            function, *arguments = self._todo.pop()
            function(*arguments)

    def _once_used(self, key: str | CodeType, *call: Any) -> None:
        """Queue `call`, a function and its arguments, until the model uses `key`: a name, or a code object."""
        (self._todo if key in self._used else self._waiting[key]).append(call)

    def _use(self, key: str | CodeType) -> None:
        self._used.add(key)
        self._todo += self._waiting.pop(key, ())

    def _variable(self, owner: Any, name: str, guarded: bool = True) -> Any:
        """Guard and return an attribute of an object or a class, or a variable in a dict of globals."""
        if issubclass(type(owner), type) or type(owner) is dict:
            reader: Any = functools.partial((owner if type(owner) is dict else vars(owner)).get, name, MISSING)
        else:
            reader = functools.partial(getattr, owner, name, MISSING)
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
        """Guard the results of `functools.cache` functions. Call it after the traced call, which may add results."""
        for function in self._memoised:
            results = _results_in(function)
            self._reads.add(function.__name__, functools.partial(_still_holds, function, results))
            self._todo += [(self._reach, each, function.__name__) for each in results.values()]
            self._work()

    def _closure(self, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            reader = functools.partial(getattr, cell, "cell_contents")
            with contextlib.suppress(ValueError):  # the cell is empty
                value = self._reads.add(name, reader, name, functools.partial(setattr, cell, "cell_contents"))
                self._reach(value, name)
        if is_followed(function.__module__):
            code = [] if is_installed(function.__code__) else ["__code__"]  # a notebook's autoreload replaces it
            for name in (*code, "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._reach(self._variable(function, name), f"a default argument of {function.__name__}")

    def _reach(self, value: Any, name: str) -> None:
        """Guard what can change inside a value, and go on to what it refers to."""
        if issubclass(kind := type(value), _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)], referred = value, []
        if issubclass(kind, Tensor):
            with contextlib.suppress(RuntimeError), without_function_modes():
                self._reads.add_tensor(name, value)
                self._reads.tensors[id(value)] = value
            return
        if issubclass(kind, np.ndarray):
            self._reads.add(name, value.tobytes, id(value), functools.partial(_refill_array, value))
        elif issubclass(kind, dict | list | set | deque | bytearray):
            items: Any = functools.partial(list, dict.items(value) if isinstance(value, dict) else value)
            referred = self._reads.add(name, items, id(value), functools.partial(refill, value))
            if isinstance(value, set):  # classes in a set are only tested for membership, so do not follow them
                referred = [each for each in referred if not isinstance(each, type)]
        elif kind is MappingProxyType or kind is weakref.ref:
            referred = gc.get_referents(value) if kind is MappingProxyType else [value()]
        elif kind is _MEMOISED:
            self._reads.tensors |= {key: each for key, each in _results_in(value).items() if type(each) is Tensor}
            self._memoised += [] if is_installed(getattr(value.__wrapped__, "__code__", sys)) else [value]
        elif issubclass(kind, tuple | frozenset):
            referred = list(value)
        elif issubclass(kind, ctypes._SimpleCData | ctypes.Array):  # multiprocessing shares values in these types
            self._reads.add(name, functools.partial(bytes, value))
        elif kind is ContextVar:
            referred = [self._reads.add(name, functools.partial(value.get, MISSING))]
        elif issubclass(kind, _WRAPPERS):
            fields = ("__func__", "__self__", "func", "args", "keywords", "fget")
            referred = [each for field in fields if (each := peek(value, field)) is not MISSING]
        elif kind is BuiltinFunctionType:
            referred = [value.__self__]
        elif kind is FunctionType:
            self._once_used(value.__code__, self._closure, value)
        elif issubclass(kind, nn.Module) and id(value) in self._covered:
            referred = [*vars(value)[CHILDREN].values(), getattr(replacement_of(value), "fn", None)]
            for parameter in vars(value)[PARAMETERS].values():
                for attribute in _own_attributes(parameter):
                    self._once_used(attribute, self._attribute, vars(parameter), attribute)
        self._todo += [(self._reach, each, name) for each in referred]

        if issubclass(kind, type):
            self._todo += [(self._reach, base, name) for base in value.__bases__]
            has_data = is_followed(value.__module__)
        elif issubclass(kind, ModuleType):
            has_data = is_followed(value.__name__)
        else:
            self._todo.append((self._reach, kind, name))
            is_machinery = package_of(kind.__module__) in ("torch", "dataclasses", *LIBRARIES)
            has_data = issubclass(kind, nn.Module) or not is_machinery
        if package_of(kind.__module__) in ("numpy", "scipy") and not issubclass(kind, type | np.ufunc):
            # We do not follow NumPy or SciPy code, so assume that it reads every attribute of its own objects.
            self._todo += [(self._attribute, value, each) for each in _own_attributes(value)]
        elif has_data:
            owner = vars(value) if issubclass(kind, ModuleType) else value
            for attribute in self._attribute_names(value):
                self._once_used(attribute, self._attribute, owner, attribute)

    def follow_all_attributes(self, value: Any, name: str) -> None:
        """Guard every attribute of the value, for code that computes the name of the attribute that it reads."""
        is_module = issubclass(type(value), ModuleType)
        if id(value) not in self._seen or (id(value), "*") in self._variables:
            return
        self._variables.add((id(value), "*"))
        if is_module and (is_installed(value) or not is_followed(value.__name__)):
            return
        for owner in (value, *[cls for cls in type(value).__mro__ if is_followed(cls.__module__)]):
            if id(owner) not in self._covered:  # guard against new attributes too
                self._reads.add(f"the attributes of {name}", functools.partial(_count_attributes, owner))
            names = [each for each in self._attribute_names(owner) if each[:2] != "__"]
            self._todo += [(self._attribute, vars(owner) if is_module else owner, each) for each in names]

    def _guard_shadowing(self, owner: Any, name: str) -> None:
        """Guard against the object gaining its own attribute `name`, which it lacks or inherits from its class."""
        kind, own = type(owner), _own_attributes(owner)
        is_open = id(owner) in self._seen and id(owner) not in self._covered and kind.__dictoffset__
        if is_open and name not in own and is_followed(peek(owner, "__module__")):
            self._variable(owner if issubclass(kind, type) else own, name)
