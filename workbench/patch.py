"""`Patch`, the undo log that `accelerate` and `compat.apply` return."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self


class Patch:
    """Lists what was changed and what was skipped (with reasons). As a context manager, it undoes on exit."""

    def __init__(self) -> None:
        self.changed: list[str] = []
        self.skipped: dict[str, str] = {}
        self._undo_stack = ExitStack()

    def _record(self, name: str, undo: Callable[[], None]) -> None:
        self._undo_stack.callback(undo)
        self.changed.append(name)

    def undo(self) -> None:
        """Revert every change, the last one first. A second call does nothing."""
        self._undo_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"Patch: {len(self.changed)} changed, {len(self.skipped)} skipped"]
        for reason, count in Counter(self.skipped.values()).items():
            first = next(name for name, why in self.skipped.items() if why == reason)
            more = f" and {count - 1} more" if count > 1 else ""
            lines.append(f"  {first or '(the model)'}{more}: {reason}")
        return "\n".join(lines)
