"""The result of a check."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..cards import TritonKernel
from ..display import Displayed
from .expected import Expected

EXCERPT_SAMPLES = 1 << 16
_MAP_SIZE = (64, 400)


class Excerpt(NamedTuple):
    """Holds part of the row with the largest error, to plot and to play."""

    row: list[int]
    start: int
    exact: np.ndarray
    found: np.ndarray
    allowed: np.ndarray
    wrong: np.ndarray | None  # the whole output as rows × samples, shrunk: True where anything is wrong
    size: tuple[int, int]  # the output's rows and samples before shrinking

    @classmethod
    def around_largest_error(cls, found: Tensor, expected: Expected, error: Tensor, wrong: Tensor | None) -> Self:
        length, shrunk = found.shape[-1], None
        if wrong is not None:
            error, rows = error.masked_fill(~wrong, 0), wrong.reshape(1, -1, length).half()
            pooled = [min(sizes) for sizes in zip(rows.shape[1:], _MAP_SIZE, strict=True)]
            shrunk = torch.nn.functional.adaptive_max_pool2d(rows, pooled)[0].bool().cpu().numpy()
        row = tuple(int(i) for i in np.unravel_index(int(error.amax(-1).argmax()), found.shape[:-1]))
        start = max(min(int(error[row].argmax()) - EXCERPT_SAMPLES // 2, length - EXCERPT_SAMPLES), 0)
        tensors: list[Any] = [expected.exact, found, expected.allowed]
        parts = (each[row][start : start + EXCERPT_SAMPLES].cpu().double().numpy().copy() for each in tensors)
        return cls(list(row), start, *parts, shrunk, (found.numel() // length, length))  # type: ignore[call-arg]


@dataclass(repr=False)
class InputCheck:
    """Holds the result of checking one tuple of arguments."""

    label: str
    problems: list[str] = field(default_factory=list)
    error: float = 0.0  # the largest absolute error of any output
    relative_error: float = 0.0  # the error's norm divided by the exact result's norm
    eager_error: float = 0.0
    where: str = ""
    interpreted: bool = False
    kernels: list[TritonKernel] = field(default_factory=list)
    excerpt: Excerpt | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def sentences(self) -> list[str]:
        if self.problems:  # capitalise each, unless it starts with a name from the user's code
            return [
                re.sub(r"^(the |it |out of |output \d|an |eager )", lambda word: word[0].capitalize(), f"{each}.")
                for each in self.problems
            ]
        if not self.error:
            return ["Equal to its reference."]
        return [f"Within {self.error:.1e} of float64. Eager's own error is {self.eager_error:.1e}."]

    def __repr__(self) -> str:
        return " ".join(self.sentences())


@dataclass(repr=False)
class Check(Displayed):
    """Holds the result of checking one config on every input. It is truthy if the check passed."""

    name: str
    config: dict[str, Any]
    inputs: dict[str, InputCheck]
    rate: float

    @property
    def ok(self) -> bool:
        return all(each.ok for each in self.inputs.values())

    def __bool__(self) -> bool:
        return self.ok

    @property
    def worst(self) -> InputCheck:
        """Return a failing input, preferably one with wrong values to show, or else the one with the largest error."""
        return max(self.inputs.values(), key=lambda each: (not each.ok, bool(each.where), each.ok and each.error))

    @property
    def error(self) -> float:
        return float(np.max([each.error for each in self.inputs.values()]))

    @property
    def where(self) -> str:
        return self.worst.where

    @property
    def reason(self) -> str:
        """Return why the check failed, or "" if it passed."""
        return "" if self.ok else self._named(self.worst, repr(self.worst))

    @property
    def kernels(self) -> list[TritonKernel]:
        """Return every kernel that any input launched. Triton compiles one for each dtype and alignment."""
        found: dict[int, TritonKernel] = {}
        for kernel in (kernel for each in self.inputs.values() for kernel in each.kernels):
            found.setdefault(id(kernel.asm), kernel)
        return list(found.values())

    @property
    def interpreted(self) -> bool:
        return any(each.interpreted for each in self.inputs.values())

    def _named(self, each: InputCheck, text: str) -> str:
        return f"{each.label}: {text}" if len(self.inputs) > 1 else text

    def verdict(self) -> list[str]:
        how = ", in Triton's interpreter" * self.interpreted
        head = f"{self.name} {'passes' if self.ok else 'FAILS'}{f' with {self.config}' * bool(self.config)}{how}."
        return [head, *(self._named(each, text) for each in self.inputs.values() for text in each.sentences())]

    def lines(self) -> list[str]:
        users: dict[str, dict[str, None]] = {}  # the inputs that each kernel's figures are true of
        for label, each in self.inputs.items():
            for kernel in each.kernels:
                users.setdefault(repr(kernel), {})[label] = None
        named = [f"{'; '.join(labels)}: " * (len(labels) < len(self.inputs)) + text for text, labels in users.items()]
        return [*self.verdict(), *named]
