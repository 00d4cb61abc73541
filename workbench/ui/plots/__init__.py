"""Functions that turn data into figures. Nothing here measures, and nothing touches pyplot's state."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

OURS, OTHERS, FLOOR = "#d95f02", "#4c78a8", "#a0a0a0"
FIXED_LAYOUT: Any = "none"  # it overrides the layout in rcParams. Matplotlib's type hints lack this value


class NotebookFigure(Figure):
    """A figure that a notebook can show without a matplotlib back end."""

    def _repr_png_(self) -> bytes:
        with warnings.catch_warnings():  # ignore missing glyphs: the browser redraws the words, and has more fonts
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            self.savefig(file := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
        return file.getvalue()


def subplot_row(count: int, height: float, **options: Any) -> tuple[NotebookFigure, list[Axes]]:
    if count == 0:
        raise ValueError("there is nothing to plot")
    figure = NotebookFigure(figsize=(11 if count > 1 else 7, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False, **options)[0])


def add_legend(figure: Figure, colours: Mapping[str, str]) -> None:
    """Put a key to the colours, by their labels, in one row below the figure."""
    handles = [Patch(color=colour, label=label) for label, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)


def set_title(axes: Axes, text: str) -> None:
    axes.set_title(text, fontsize=10, loc="left", parse_math=False)
