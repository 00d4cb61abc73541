"""A button that uploads a file of any size, in chunks. ipywidgets' FileUpload loses the connection above 10 MB."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import anywidget

PART_BYTES = 4 << 20


class Upload(anywidget.AnyWidget):
    """An upload button. For each file it calls `on_start(name)`, then `on_done(name, file)` or `on_error(message)`.

    The file is temporary, and is gone when `on_done` returns.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    def __init__(
        self, on_start: Callable[[str], None], on_done: Callable[[str, Any], None], on_error: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._on_start, self._on_done, self._on_error = on_start, on_done, on_error
        self._header: dict[str, Any] = {}  # the id, name and size of the file that is being uploaded
        self._file: IO[bytes] | None = None
        self.on_msg(self._receive)

    def _reset(self) -> None:
        file, self._header, self._file = self._file, {}, None
        if file:
            file.close()

    def _receive(self, widget: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if "name" in message:
            self._reset()
            self._header = message
            self._on_start(message["name"])
        elif message["id"] != self._header.get("id"):  # a late part of a file that another has replaced
            return
        name, size = self._header["name"], self._header["size"]
        try:
            file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if "error" in message:
                raise OSError(message["error"])
            if "start" in message and (message["start"] != file.tell() or not file.write(buffers[0])):
                raise OSError("a part of it was lost")
            if (start := file.tell()) < size:
                self.send({"id": message["id"], "start": start, "stop": start + PART_BYTES})
                return
        except OSError as error:
            self._reset()
            self.send({"id": message["id"], "done": True})
            self._on_error(f"{name} could not be uploaded: {error}")
            return
        self.send({"id": message["id"], "done": True})
        try:
            self._on_done(name, file)
        finally:
            self._reset()
