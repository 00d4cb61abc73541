"""The base class of all panels: controls, one figure and a few lines of text, with errors shown in their place."""

import base64
import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets as widgets

from ... import runtime

View = tuple[Any, Sequence[str]]  # a figure, and lines of plain text
ERROR_STYLE = "color:#c62828;font-weight:bold"


def slider(name: str, options: Iterable[object], value: object) -> Any:
    return widgets.SelectionSlider(description=name, options=list(options), value=value, continuous_update=False)


def as_html(lines: Iterable[str], style: str = "") -> str:
    return "".join(f'<div style="line-height:1.6;{style}">{html.escape(line)}</div>' for line in lines)


class Result(widgets.VBox):
    """A picture with text under it. The old picture stays while the next is computed, and goes on an error."""

    def __init__(self, image: Any = None) -> None:
        self.image = widgets.Image(format="png") if image is None else image
        self.image.layout = {"display": "none", "max_width": "100%", "align_self": "flex-start"}
        self.status = widgets.HTML()
        self.lines: Sequence[str] = ()
        self.error: Exception | None = None
        super().__init__([self.image, self.status])

    def set_status(self, *lines: str, style: str = "") -> None:
        self.lines, self.status.value = lines, as_html(lines, style)

    def clear(self) -> None:
        self.image.value, self.image.layout.display, self.error = b"", "none", None
        self.set_status()

    def show(self, compute: Callable[[], View]) -> None:
        """An exception in a widget callback would go to a hidden log, so we show it in place of the result."""
        self.set_status("Working…")
        try:
            figure, lines = compute()
            self.image.value, self.image.layout.display, self.error = figure._repr_png_(), None, None
            self.set_status(*lines)
        except (Exception, KeyboardInterrupt) as error:
            self.clear()
            self.error = error if isinstance(error, Exception) else None
            self.set_status(runtime.describe(error), style=ERROR_STYLE)


class Panel(widgets.VBox):
    """Calls `_draw` with the controls' values, at the start and whenever one of them changes."""

    def __init__(self, controls: Mapping[str, Any], *below: Any, image: Any = None) -> None:
        self._controls, self._result = controls, Result(image)
        super().__init__([widgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"}), self._result, *below])
        for control in controls.values():
            control.observe(self._refresh, "value")
        self._refresh()
        if self._result.error:  # in the constructor, an error can and should fail the cell
            raise self._result.error

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self._controls.items()}

    def _draw(self, **values: Any) -> View:
        raise NotImplementedError

    def _refresh(self, change: object = None) -> None:
        self._result.show(lambda: self._draw(**self._values()))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a still picture and its text, for wherever widgets do not run."""
        bundle = super()._repr_mimebundle_(**options)
        picture = base64.b64encode(self._result.image.value).decode()
        return {**bundle, "image/png": picture, "text/plain": "\n".join(self._result.lines)}
