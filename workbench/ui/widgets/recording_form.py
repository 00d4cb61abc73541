"""The form for a recording, its transcript and its language."""

from collections.abc import Callable
from typing import BinaryIO

import ipywidgets as widgets
import whisper
from torch import Tensor
from whisper.tokenizer import LANGUAGES

from ...io.audio import as_samples, decode
from ..panels.base import message_of
from ..views import as_html
from .upload import Upload


class RecordingForm(widgets.VBox):
    """Takes a recording, its text and its language. Only the user fills the text box, never Whisper's transcription.

    `report(message, failed)` is called whenever the recording is replaced or lost.
    """

    def __init__(
        self, model: whisper.Whisper, samples: Tensor, name: str | None, text: str, language: str | None,
        report: Callable[[str, bool], None],
    ) -> None:  # fmt: skip
        self.samples: Tensor | None = samples
        self.name, self.why_empty, self._report = name, "", report
        self._example_text, self._language_chosen, self._transcript = text, False, ""
        codes = list(LANGUAGES)[: model.num_languages] if model.is_multilingual else ["en"]
        options = [("Detect", ""), *sorted((LANGUAGES[code].title(), code) for code in codes)]
        self.upload = Upload(self._on_start, self._on_done, self._on_error)
        self.file_name = widgets.HTML(as_html([name or ""]))
        self.language = widgets.Dropdown(description="Language", options=options, value=language or "")
        self.text = widgets.Textarea(
            text, description="Text", placeholder="What is said; leave empty to transcribe", layout={"width": "44em"}
        )
        self.align = widgets.Button(description="Align", tooltip="Run the model on this audio and this text")
        self.edit = widgets.Button(description="Edit Whisper's text", tooltip="Copy it into the box", disabled=True)
        self.language.observe(lambda _: setattr(self, "_language_chosen", True), "value")
        self.text.observe(lambda _: self.offer(self._transcript), "value")
        self.edit.on_click(lambda _: setattr(self.text, "value", self._transcript))
        rows = [self.upload, self.file_name, self.language], [self.text, self.align, self.edit]
        super().__init__([widgets.Box(row, layout={"flex_flow": "row wrap"}) for row in rows])

    def offer(self, transcript: str) -> None:
        """Enable the button that copies Whisper's transcription into the text box, if the box is empty."""
        self._transcript = transcript
        self.edit.disabled = not transcript or bool(self.text.value.strip())

    def _on_start(self, name: str) -> None:
        self.samples, self.why_empty = None, f"{name} is still being uploaded. If that has stopped, choose it again."
        self.file_name.value = as_html([name])
        self.offer("")
        self._report(f"Uploading {name}…", False)

    def _on_error(self, message: str) -> None:
        self.why_empty = f"{message}. Choose a recording."
        self._report(self.why_empty, True)

    def _on_done(self, name: str, file: BinaryIO) -> None:
        self._report(f"Reading {name}…", False)
        try:
            self.samples, self.name = as_samples(decode(file, name)[0], name), name
        except KeyboardInterrupt:
            self._on_error(f"Reading {name} was interrupted")
            return
        except Exception as error:  # an exception in a widget callback would not be shown
            self._on_error(str(error) if isinstance(error, ValueError) else f"{name}: {message_of(error)}")
            return
        # The text and the language that the panel started with belong to its first recording.
        if self.text.value == self._example_text:
            self.text.value = ""
        if not self._language_chosen:
            self.language.value, self._language_chosen = "", False
        self._example_text = ""
        advice = "Check that the text is of this one" if self.text.value.strip() else "Type what is said, or nothing"
        self._report(f"{name} is ready. {advice}, then press Align.", False)
