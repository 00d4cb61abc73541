"""Symbolic sizes: numbers that record the arithmetic done with them, so that a graph does not fix a length.

A comparison gives a real bool, and leaves a guard in the graph. So does anything else that needs the value itself.
They subclass torch's symbolic numbers only because its functions accept those. No part of its compiler is used.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..ir import Node, example


class NumberRecorder(Protocol):
    numbers: list["Symbolic"]

    def number(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return `function(*operands)` as a symbolic number."""

    def branch(self, function: Callable[..., Any], *operands: Any) -> bool:
        """Return `function(*operands)`, and add a guard that it stays the same."""

    def specialise(self, number: "Symbolic") -> Any:
        """Return its value, and add a guard that it stays the same."""


class Symbolic:
    def __init__(self, recorder: NumberRecorder, source: Node) -> None:
        self.recorder, self.source, self.value = recorder, source, example(source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This makes `isinstance(size, int)` true, as it is in a stock model."""
        return type(self.value)

    def __bool__(self) -> bool:
        return self.recorder.branch(bool, self)

    def __repr__(self) -> str:
        return repr(self.recorder.specialise(self))


def _method(how: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        return getattr(self.recorder, how)(function, *((*others, self) if reflected else (self, *others)))

    return method


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.recorder.specialise(self), *arguments)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    for _prefix in ("", "r"):
        setattr(Symbolic, f"__{_prefix}{_name}__", _method("number", getattr(operator, f"__{_name}__"), bool(_prefix)))
for _function in (operator.neg, operator.pos, abs, round, math.ceil, math.floor, math.trunc):
    setattr(Symbolic, f"__{_function.__name__}__", _method("number", _function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbolic, f"__{_name}__", _method("branch", getattr(operator, _name)))
for _reader in (int, float, hash, format, divmod, operator.index):
    setattr(Symbolic, f"__{_reader.__name__}__", _on_value(_reader))


class _Int(Symbolic, torch.SymInt):
    pass


class _Float(Symbolic, torch.SymFloat):
    pass


class _Retired:
    """Replaces a symbolic size that outlives its trace, as in einops' shape cache. It acts as a plain number."""

    value: Any
    __class__ = Symbolic.__dict__["__class__"]


def _on_values(name: str) -> Callable[..., Any]:
    def method(self: _Retired, *others: Any) -> Any:
        numbers = [each.value if type(each) is _Retired else each for each in others]
        floats = any(type(each) is float for each in numbers)
        return getattr(float(self.value) if floats else self.value, name)(*numbers)

    return method


for _name, _member in vars(Symbolic).items():
    if _name.startswith("__") and _name != "__init__" and callable(_member):
        setattr(_Retired, _name, _on_values(_name))


def symbolic(recorder: NumberRecorder, source: Node) -> Symbolic:
    recorder.numbers.append(number := (_Float if isinstance(example(source), float) else _Int)(recorder, source))
    return number


def retire(number: Symbolic) -> None:
    """Turn this one object into a _Retired, when its trace has ended."""
    del number.recorder, number.source
    vars(object)["__class__"].__set__(number, _Retired)  # a plain assignment would hit the `__class__` property


def value_of(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Symbolic) or type(leaf) is _Retired else leaf
