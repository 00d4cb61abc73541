"""Checks each memory access of an interpreted Triton launch: for its bounds, and for a race between programs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from .torch_internals import storages_in

# For each of the interpreter's memory operations: a verb for messages, and the positions of its pointers and its mask
_ACCESSES = {
    "create_masked_load": ("loads", 0, 1),
    "create_masked_store": ("stores", 0, 2),
    "create_atomic_rmw": ("updates", 1, 3),
    "create_atomic_cas": ("updates", 0, None),
}


class _Span(NamedTuple):
    name: str
    start: int
    end: int


class Fault(NamedTuple):
    """Holds a message, and how many elements out of bounds it reports. Of two faults, the farther is the greater."""

    distance: int
    message: str


class Sanitizer:
    """Watches the memory accesses of one launch. `current_line()` quotes the line of the kernel that is running."""

    def __init__(self, arguments: Mapping[str, Any], current_line: Callable[[], str]) -> None:
        self._spans = [
            _Span(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            for name, value in arguments.items()
            for storage in storages_in(getattr(value, "base", value))  # a tensor descriptor has a base
        ]
        self._current_line, self._programs = current_line, dict[object, int]()
        # For each (storage, element size), this holds the program that last stored each element, or 0 if none has.
        self._writers: dict[tuple[int, int], np.ndarray] = {}
        self._out_of_bounds: dict[object, Fault] = {}  # the farthest for each line, verb and side
        self._race, self._has_atomics = "", False

    def methods(self) -> dict[str, Callable[..., Any]]:
        """Return checked replacements for the interpreter's loads, stores and atomics."""
        originals = {name: getattr(interpreter_builder, name) for name in _ACCESSES}
        return {
            name: functools.partial(self._access, original, inspect.signature(original), *_ACCESSES[name])
            for name, original in originals.items()
        }

    def faults(self) -> dict[object, Fault]:
        """Return each fault that was found.

        A launch with atomics is never reported for a race, as atomics can make a lock or a flag that orders its
        programs.
        """
        return self._out_of_bounds | ({"race": Fault(0, self._race)} if self._race and not self._has_atomics else {})

    def _access(
        self, original: Callable[..., Any], signature: inspect.Signature, verb: str, pointers_at: int,
        mask_at: int | None, *given: Any, **keywords: Any,
    ) -> Any:  # fmt: skip
        """Check one access, and carry it out.

        Lanes that point outside every tensor argument are reported and masked off.
        """
        args = list(signature.bind(*given, **keywords).args if keywords else given)
        pointers = args[pointers_at].data.astype(np.int64)
        size = max(args[pointers_at].get_element_ty().primitive_bitwidth // 8, 1)
        active = outside = np.ones(pointers.shape, bool) if mask_at is None else np.array(args[mask_at].data, bool)
        self._has_atomics |= verb == "updates"
        for span in self._spans:
            if (inside := outside & (pointers >= span.start) & (pointers + size <= span.end)).any():
                self._track(verb, span, size, (pointers[inside] - span.start) // size)
                outside = outside & ~inside
        if outside.any():
            self._report(verb, pointers[outside], size)
            if mask_at is None:
                raise IndexError("an atomic compare-and-swap is out of bounds")
            args[mask_at] = TensorHandle(active & ~outside, tl.int1)
        return original(*args)

    def _track(self, verb: str, span: _Span, size: int, elements: np.ndarray) -> None:
        program = self._programs.setdefault(interpreter_builder.grid_idx, len(self._programs) + 1)
        writers = self._writers.get((span.start, size))
        if verb == "stores":
            if writers is None:
                writers = self._writers[span.start, size] = np.zeros((span.end - span.start) // size, np.int32)
            writers[elements] = program
        elif writers is not None and not self._race and not np.isin(writers[elements], (0, program)).all():
            self._race = (
                f"it has a race: {self._current_line()}, loads elements of {span.name} that another program stores. "
                "Programs run at once on a GPU, so a shared sum needs tl.atomic_add"
            )

    def _report(self, verb: str, pointers: np.ndarray, size: int) -> None:
        line, low = self._current_line(), int(pointers.min())
        name, start, end = min(self._spans, key=lambda s: max(s.start - low, low - s.end), default=("memory", 0, 0))
        for side, reach in (("before the start", start - low), ("past the end", int(pointers.max()) + size - end)):
            if (distance := -(-reach // size)) > 0:
                count = f"{distance} element{'s' * (distance > 1)}"
                fault = Fault(distance, f"out of bounds: {line}, {verb} up to {count} {side} of {name}")
                self._out_of_bounds[line, verb, side] = max(fault, self._out_of_bounds.get((line, verb, side), fault))
