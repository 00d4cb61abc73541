"""Defines `Patch`, the undo log that `accelerate` and `compat.apply` return."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self


class Patch:
    """Lists what was changed and what was skipped (with reasons). As a context manager, it undoes on exit."""

    def __init__(self) -> None:
        self.changed: list[str] = []
        self.skipped: dict[str, str] = {}
        self.graph: Any = None  # the fused graph that ran last, if the last call of a network had one
        self._notes: dict[str, object] = {}  # how each changed module runs; its calls update the note
        self._undo_stack = ExitStack()

    def _record(self, name: str | None, undo: Callable[[], None]) -> None:
        """Record a change and its undo. An unnamed change is part of another change, so it is not listed."""
        self._undo_stack.callback(undo)
        self.changed += [] if name is None else [name]

    def undo(self) -> None:
        """Revert every change, the last one first. A second call does nothing."""
        self._undo_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"Patch: {len(self.changed)} changed, {len(self.skipped)} skipped"]
        for texts in ({name: str(note) for name, note in dict(self._notes).items()}, dict(self.skipped)):
            for text, count in Counter(texts.values()).items():
                first = next(name for name, each in texts.items() if each == text)
                more = f" and {count - 1} more" if count > 1 else ""
                lines.append(f"  {first or '(the model)'}{more}: {text}")
        return "\n".join(lines)
