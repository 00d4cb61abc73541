"""Describes the user's code that a function runs, so that we can tell when a notebook's cell has redefined it."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .launches import LIBRARIES

_CONSTANTS = (bool, int, float, complex, str, bytes, type(None))
_WRAPPED = ("fn", "py_func", "__wrapped__", "_init_fn")  # where Triton, Numba, functools and custom ops keep a function


def _attributes(value: object) -> Any:
    return getattr(value, "__dict__", {})


def _inner(value: Any) -> Any:
    """Return the function or the class that a decorator, a partial or a method wraps, or None."""
    if isinstance(value, functools.partial):
        return value.func
    if isinstance(value, MethodType) and isinstance(value.__self__, type):  # such as an autograd Function's `apply`
        return value.__self__
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__
    if isinstance(value, type | ModuleType):
        return None
    wrapped = (_attributes(value)[key] for key in _WRAPPED if key in _attributes(value))
    return next(wrapped, None if isinstance(value, FunctionType) or not callable(value) else type(value))


def _chain(value: Any) -> list[Any]:
    """Return the value, and then each thing that it wraps in turn."""
    chain = [value]
    while (inner := _inner(chain[-1])) is not None and all(inner is not each for each in chain):
        chain.append(inner)
    return chain


def _is_users(value: Any) -> bool:
    """Return whether it is a function, a class or a module that is defined outside the installed libraries."""
    if isinstance(value, FunctionType):
        return not value.__code__.co_filename.startswith((*LIBRARIES, "<frozen"))
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, ModuleType):
        return False
    return module.__name__ == "__main__" or not (_attributes(module).get("__file__") or LIBRARIES[0]).startswith(
        LIBRARIES
    )


def _constant(value: Any) -> str:
    """Return the text of a value that cannot change in place, or "" for any other."""
    if isinstance(value, tuple | frozenset):
        return str(list(map(_constant, value if isinstance(value, tuple) else sorted(value, key=repr))))
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, value.co_varnames, _constant(value.co_consts)))
    return repr(value) if isinstance(value, _CONSTANTS) or type(value).__name__ in ("constexpr", "dtype") else ""


def _text(value: Any) -> str:
    """Return a text that changes when the value's own definition does. Comments and line numbers do not count."""
    parts: list[object] = [_constant(value)]
    for each in _chain(value):
        if isinstance(each, functools.partial):
            parts.append(_constant((each.args, *each.keywords.items())))
        elif isinstance(each, FunctionType) and _is_users(each):
            parts.append(_constant((each.__code__, each.__defaults__, *(each.__kwdefaults__ or {}).items())))
        elif isinstance(each, type) and _is_users(each):
            parts += [(name, _text(member)) for name, member in _members(each)]
        elif type(each).__name__ == "Autotuner":
            parts += map(str, each.configs)
        parts.append(_attributes(each).get("targetoptions"))  # Numba's
    return repr([part for part in parts if part])


def _members(cls: type) -> list[tuple[str, Any]]:
    owners = [each for each in cls.__mro__ if _is_users(each)]
    return [item for each in owners for item in vars(each).items() if isinstance(_chain(item[1])[-1], FunctionType)]


@functools.lru_cache(1024)
def _names(code: CodeType) -> dict[str, set[str]]:
    """Return the names that the code and the functions inside it use, by instruction."""
    found: dict[str, set[str]] = {}
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, str):
            found.setdefault(instruction.opname, set()).add(instruction.argval)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        for opname, names in _names(inner).items():
            found.setdefault(opname, set()).update(names)
    return found


def _used_by(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the global and the enclosing variables that a function or a class reads. Its counters are left out."""
    for each in filter(_is_users, _chain(value)):
        if isinstance(each, type):
            for _, member in _members(each):
                yield from _used_by(member)
        elif isinstance(each, FunctionType):
            names = _names(each.__code__)
            read = {name: each.__globals__.get(name) for name in sorted(names.get("LOAD_GLOBAL", ()))}
            for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                read[name] = cell.cell_contents if cell != type(cell)() else None  # it may be empty
            for name, used in read.items():
                if isinstance(used, ModuleType) and _is_users(used):
                    attributes = names.get("LOAD_ATTR", set()) | names.get("LOAD_METHOD", set())
                    yield from ((f"{name}.{key}", vars(used)[key]) for key in sorted(attributes & vars(used).keys()))
                elif name not in names.get("STORE_GLOBAL", set()) | names.get("STORE_DEREF", set()):
                    yield name, used


def definitions(**functions: Any) -> dict[str, str]:
    """Return a text for each of these functions, and for each function, kernel, class and constant that they use.

    Libraries are not followed, and tensors and other data are left out.
    """
    found: dict[str, str] = {}
    waiting, seen = list(functions.items()), set[tuple[str, int]]()
    for name, value in waiting:
        if (name, id(value)) not in seen:
            seen.add((name, id(value)))
            found[name] = found.get(name, "") + _text(value)
            waiting += _used_by(value)
    return found


def superseded(*functions: Any) -> list[str]:
    """Return the names of those functions that have since been defined again, with different code."""
    names = []
    for held in filter(_is_users, (_chain(each)[-1] for each in functions)):
        namespace = held.__globals__ if isinstance(held, FunctionType) else vars(sys.modules[held.__module__])
        latest = _chain(namespace.get(held.__qualname__))[-1]
        if getattr(latest, "__qualname__", None) == held.__qualname__ and _text(latest) != _text(held):
            names.append(held.__qualname__)
    return names
