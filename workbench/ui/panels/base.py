"""The base class of all panels: controls, one figure and a few lines of text, with errors shown in their place."""

import base64
import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from ... import runtime
from ..views import ERROR_STYLE, FAILED_STYLE, as_html, image_html

View = tuple[Any, Sequence[str]]  # a figure or None, and lines of plain text
# A snapshot is a plain HTML copy of a panel, which is what a saved notebook shows.
# It is hidden while the live panel is on the page. Without a kernel, JupyterLab replaces the panel with the text
# "model not found", and the CSS hides that text instead.
_SNAPSHOT = """<style>
body:has(.wb-{id}) .wb-still-{id}, .jp-OutputArea-child:has(.wb-still-{id}):is(body:has(.wb-{id}) *),
.jp-OutputArea:has(.wb-still-{id}) .jp-OutputArea-output.jupyter-widgets:not(:has(*)) {{ display: none }}
</style><div class="wb-still-{id} tex2jax_ignore mathjax_ignore">{content}</div>"""


def slider(name: str, options: Iterable[object], value: object, about: str = "") -> Any:
    """Return a slider over `options`. `about` says what it sets and why that matters, and a panel shows it below."""
    labelled = [(str(option), option) for option in options]
    control = widgets.SelectionSlider(description=name, options=labelled, value=value, continuous_update=False)
    control.style.description_width, control.tooltip = "initial" if len(name) > 10 else "", about or None
    return control


def captioned(control: Any) -> Any:
    """Return the control above its tooltip in small print, if it has one. Hiding the control hides both."""
    if not control.tooltip:
        return control
    caption = widgets.HTML(as_html([control.tooltip], "font-size:smaller;line-height:1.25;opacity:0.75"))
    box = widgets.VBox([control, caption], layout={"width": "304px", "margin": "0 6px 4px 0"})
    widgets.dlink((control.layout, "display"), (box.layout, "display"))
    return box


def message_of(error: Exception) -> str:
    """Return what a panel says of an error. A complaint about the input is a whole sentence, and needs no type."""
    text = runtime.describe(error)
    return text.removeprefix(f"{type(error).__name__}: ") if isinstance(error, ValueError | OSError) else text


def button(name: str, tooltip: str, action: Callable[[], object]) -> Any:
    control = widgets.Button(description=name, tooltip=tooltip)
    control.on_click(lambda _: action())
    return control


def row(children: Iterable[Any]) -> Any:
    """Return a box that lays out its children side by side, and wraps them if the page is narrow."""
    return widgets.Box(list(children), layout={"flex_flow": "row wrap"})


def audio_players(names: Iterable[str], caption: str = "") -> tuple[dict[str, Any], Any]:
    """Return an audio player for each name, and a row that shows each under its name and the caption."""
    players = {name: widgets.Audio(format="wav", autoplay=False, loop=False) for name in names}
    return players, row(widgets.VBox([widgets.Label(name + caption), player]) for name, player in players.items())


def set_visible(widget: Any, visible: object) -> None:
    widget.layout.display = None if visible else "none"


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Put off the garbage collector's full passes. With PyTorch loaded, one takes as long as a slider's whole move."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Result(widgets.VBox):
    """Shows a picture above some text. The old picture stays while the next is computed, and goes after an error."""

    def __init__(self, image: Any = None) -> None:
        self.image = widgets.Image(format="png") if image is None else image
        self.image.layout = {"display": "none", "max_width": "100%", "align_self": "flex-start"}
        self.status = widgets.HTML()
        self.lines: Sequence[str] = ()
        self.error: Exception | None = None
        self.failed = False  # `compute` may set it, to mark the first line as a failed check
        self._figure: Any = None
        self.on_shown: Callable[[], None] = lambda: None
        super().__init__([self.image, self.status])

    def set_status(self, *lines: str, style: str = "") -> None:
        self.lines, self.status.value = lines, as_html(lines, style)

    def clear(self) -> None:
        self.image.value, self.image.layout.display, self.error = b"", "none", None
        self._figure = None
        self.set_status()

    def present(self, figure: Any, lines: Sequence[str]) -> None:
        """Show a view at once. `compute` may call this before a slow last step, and then return the same figure."""
        if figure is not self._figure:
            self.image.value, self._figure = figure._repr_png_() if figure else b"", figure
        set_visible(self.image, figure)
        self.lines, self.error = lines, None
        self.status.value = as_html(lines[:1], FAILED_STYLE * self.failed) + as_html(lines[1:])

    def show(self, compute: Callable[[], View]) -> None:
        """Show what `compute` returns, or its error.

        An exception in a widget callback would only reach a hidden log.
        """
        self.set_status("Working…")
        try:
            self._figure = object()  # `compute` may return an earlier figure that it has changed
            self.present(*compute())
        except KeyboardInterrupt:
            self.clear()
            self.set_status("Interrupted. Move a control to go on.")
        except Exception as error:
            self.clear()
            self.error = error
            self.set_status(message_of(error), style=ERROR_STYLE)
        self.on_shown()

    def snapshot_html(self) -> str:
        return (image_html(bytes(self.image.value)) if self.image.value else "") + self.status.value


class Panel(widgets.VBox):
    """Calls `_draw` with the controls' values, at the start and whenever one of them changes."""

    def __init__(self, controls: Mapping[str, Any], *below: Any, image: Any = None) -> None:
        self._controls, self._result, self._snapshots = controls, Result(image), list[Any]()
        super().__init__([row(map(captioned, controls.values())), self._result, *below])
        self.add_class(f"wb-{self.model_id}")
        self._result.on_shown = self._update_snapshots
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
        with _without_full_collections():
            self._result.show(lambda: self._draw(**self._values()))

    def _results(self) -> list[Result]:
        return [self._result]

    def _snapshot(self) -> dict[str, str]:
        content = "".join(result.snapshot_html() for result in self._results())
        content += as_html(["This is a saved result. Run the cell to get the controls back."], "opacity:0.7")
        picture = base64.b64encode(self._result.image.value).decode()
        return {
            "text/html": _SNAPSHOT.format(id=self.model_id, content=content),
            "text/plain": "\n".join(line for result in self._results() for line in result.lines),
        } | ({"image/png": picture} if picture else {})

    def _update_snapshots(self) -> None:
        for handle in self._snapshots:
            handle.update(self._snapshot(), raw=True)

    def _ipython_display_(self) -> None:
        """Display the widget and then a snapshot of it.

        A widget dies with its kernel, so a saved notebook shows the snapshot.
        """
        display(self._repr_mimebundle_() | {"text/plain": type(self).__name__}, raw=True)
        self._snapshots.append(display(self._snapshot(), raw=True, display_id=True))
