"""The one way that anything is changed, and changed back."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self


class Patch:
    """What was changed, what was skipped and why, and the way back. As a context manager, it undoes on exit."""

    def __init__(self) -> None:
        self.changed: list[str] = []
        self.skipped: dict[str, str] = {}
        self._way_back = ExitStack()

    def _record(self, name: str, undo: Callable[[], None]) -> None:
        self._way_back.callback(undo)
        self.changed.append(name)

    def undo(self) -> None:
        """Revert every change, the last one first. A second call does nothing."""
        self._way_back.close()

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
