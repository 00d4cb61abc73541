"""Wraps a plain function as a module, so that it can be profiled like one."""

from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)),
    ]


def _variables(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the global and the enclosing variables that a function names."""
    if not isinstance(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    return found | {name: cell.cell_contents for name, cell in cells if cell != CellType()}  # a cell may be empty


def _holds_state(value: Any) -> bool:
    """Return whether it is a list or a tuple of modules or schedulers, as of a model's discriminators."""
    return type(value) in (list, tuple) and all(hasattr(item, "state_dict") for item in value)


class Function(nn.Module):
    """Calls a function. Its submodules are the modules that the function names, and those among its arguments.

    A clone of it calls the function with the clone's submodules in their place.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self._function = function
        self._names: dict[int, str] = {}  # by the id of each original module
        given = {f"argument {index}": value for index, value in enumerate(args)} | dict(kwargs)
        named = _variables(function) | given
        named |= {
            f"{name}[{at}]": item
            for name, value in named.items()
            if _holds_state(value)
            for at, item in enumerate(value)
        }
        self._variables = lambda: named.values()
        for name, value in named.items():
            if isinstance(value, nn.Module) and id(value) not in self._names:
                self._names[id(value)] = name = name + "_" * hasattr(self, name)
                self.add_module(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # not `forward`, or `accelerate` would trace the function
        def own(value: Any) -> Any:
            if _holds_state(value) and any(own(item) is not item for item in value):
                return type(value)(map(own, value))
            return self.get_submodule(self._names[id(value)]) if id(value) in self._names else value

        function: Any = self._function
        if swapped := {name: own(value) for name, value in _variables(function).items() if own(value) is not value}:
            code, original = function.__code__, function
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            closure = tuple(CellType(swapped[name]) if name in swapped else cell for name, cell in cells)
            function = FunctionType(code, function.__globals__ | swapped, None, function.__defaults__, closure)
            function.__kwdefaults__ = original.__kwdefaults__
        return function(*map(own, args), **{key: own(value) for key, value in kwargs.items()})
