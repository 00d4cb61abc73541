"""Guards what a model's code reads besides its own attributes: global variables, closures, and other objects.

`watcher.py` follows a call line by line, and `references.py` adds a guard for each value that those lines may read.
"""

import contextlib
import operator
from collections.abc import Callable, Container
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple


class _Guard(NamedTuple):
    name: str
    key: object  # this is in `References.written` if the traced code may have changed the value
    restore: Callable[[Any], object]


class Reads:
    """Records the values that a model read during one call, so that we can check later that they are unchanged."""

    def __init__(self) -> None:
        self.queries: list[Callable[[], object]] = []  # the getter of a PyTorch setting, for each call of one
        self.capture_checks = 0  # how often the code has asked whether a CUDA graph is being captured
        self.is_importing = False  # whether an import is running, whose operations are not the model's
        self.tensors: dict[int, Any] = {}  # by id, those outside the model that its code can reach
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._guards: list[_Guard] = []

    def add(self, name: str, reader: Callable[[], Any], key: object = None, restore: Any = None) -> Any:
        """Add a guard that `reader()` keeps its value, and return that value."""
        self._values.append(value := reader())
        self._readers.append(reader)
        self._guards.append(_Guard(name, key, restore))
        return value

    def add_tensor(self, name: str, tensor: Any) -> None:
        """Guard what a CUDA graph bakes in: a tensor's address, or the value of a scalar on the CPU."""
        self.add(name, tensor.tolist if tensor.is_cpu and not tensor.ndim else tensor.data_ptr)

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
        """Return the names of the values that have changed."""
        return [self._guards[index].name for index in self._failing()]

    def __len__(self) -> int:
        return len(self._guards)

    def _drop(self, indices: list[int]) -> None:
        for index in reversed(indices):
            del self._readers[index], self._values[index], self._guards[index]

    def forget_changed(self) -> None:
        self._drop(self._failing())

    def drop_libraries(self) -> None:
        """Drop the guards on modules, classes and installed functions, to save time. Most layers then have none."""
        fixed = (ModuleType, CodeType, type, BuiltinFunctionType)
        self._drop([
            index for index, value in enumerate(self._values)
            if issubclass(type(value), fixed) or (type(value) is FunctionType and is_installed(value.__code__))
        ])  # fmt: skip

    def without_libraries(self) -> "Reads":
        """Return a copy that has had `drop_libraries`."""
        copy = Reads()
        copy._readers, copy._values, copy._guards = self._readers.copy(), self._values.copy(), self._guards.copy()
        copy.drop_libraries()
        return copy

    @property
    def has_data(self) -> bool:
        """Whether it guards anything besides functions and classes."""
        return not all(map(callable, self._values))

    def undo(self, written: Container[object]) -> list[str]:
        """Put back the changed values whose keys are in `written`, and return their names.

        Any other changed value was changed by another thread, and is left as it is.
        """
        changed = [index for index in self._failing() if self._guards[index].key in written]
        for index in changed:
            self._guards[index].restore(self._values[index])
        return [self._guards[index].name for index in changed]


def is_installed(value: CodeType | ModuleType) -> bool:
    return "-packages" in repr(value)
