"""Lets a result print in a script, and show itself with pictures and sound in a notebook."""

import importlib
from typing import Any


class Displayed:
    """Serves as the base class of results. It imports `ui` only to draw, so measuring needs no notebook package."""

    def lines(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    @staticmethod
    def aligned(table: list[list[str]]) -> list[str]:
        """Return a table as lines of text, with its columns aligned."""
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]

    def _view(self) -> Any:
        return importlib.import_module("...ui.views", __name__).view_of(self)

    def plot(self) -> Any:
        """Return a matplotlib figure, or None if there is nothing to draw."""
        return self._view().figure

    def _repr_html_(self) -> str:
        return self._view().html()
