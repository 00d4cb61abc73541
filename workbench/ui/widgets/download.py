"""Buttons that save a result on the browser's machine, which need not be the kernel's."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from ..panels.base import message_of


class Download(anywidget.AnyWidget):
    """A download button for each format. `save(path)` writes the file, and the browser gets it as `stem`.FORMAT."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    formats = traitlets.List(traitlets.Unicode()).tag(sync=True)

    def __init__(self, formats: Iterable[str], save: Callable[[Path], None]) -> None:
        super().__init__(formats=list(formats))
        self._save, self.stem = save, "result"
        self.on_msg(self._answer)

    def _answer(self, widget: object, message: dict[str, Any], buffers: object) -> None:
        try:
            with tempfile.TemporaryDirectory() as folder:
                self._save(path := Path(folder, "result").with_name(f"{self.stem}.{message['format']}"))
                self.send({"view": message["view"], "name": path.name}, [path.read_bytes()])
        except Exception as error:  # an exception in a widget callback would not be shown
            self.send({"view": message["view"], "error": message_of(error)})
