"""A button that takes a file of any size from the browser. ipywidgets' own loses the connection beyond 10 MB."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import anywidget

PART_BYTES = 4 << 20


class Upload(anywidget.AnyWidget):
    """For each file it calls `begun(name)`, then `arrived(name, file)` or `failed(message)`.

    The file is temporary, and is gone when `arrived` returns.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    def __init__(
        self, begun: Callable[[str], None], arrived: Callable[[str, Any], None], failed: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._begun, self._arrived, self._failed = begun, arrived, failed
        self._header: dict[str, Any] = {}  # of the file that is under way: its id, name and size
        self._file: IO[bytes] | None = None
        self.on_msg(self._receive)

    def _forget(self) -> None:
        file, self._header, self._file = self._file, {}, None
        if file:
            file.close()

    def _receive(self, widget: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        if "name" in message:
            self._forget()
            self._header = message
            self._begun(message["name"])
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
            self._forget()
            self.send({"id": message["id"], "done": True})
            self._failed(f"{name} could not be uploaded: {error}")
            return
        self.send({"id": message["id"], "done": True})
        try:
            self._arrived(name, file)
        finally:
            self._forget()
