"""Every stage of word timing, to see and to hear."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
import whisper
from whisper.audio import N_SAMPLES

from ..alignment import METHODS, Text, align, prepare
from ..alignment.audio import RATE
from ..alignment.heads import heads_for
from ..alignment.method import Method
from ..alignment.pieces import listed_heads
from ..alignment.samples import Audio
from ..alignment.windows import excerpts
from ..alignment.word import joined
from .alignment_plots import GRID, LANE, clock, plot_stages
from .panel import Panel, View, slider
from .player import Player
from .timeline_panel import TimelinePanel


class AlignmentPanel(Panel):
    """The model runs once for each method. The controls redraw from its attention, and a form takes another clip.

    A recording of over 30 s shows the stages of its first window, and all of it in a timeline below.
    """

    def __init__(self, model: whisper.Whisper, audio: Audio, text: Text = None, *, language: str | None = None) -> None:
        self._model, self._player, self._adjusting = model, Player(lane=list(LANE)), False
        self._file = widgets.FileUpload(description="Your audio", accept="audio/*,video/*")
        self._text = widgets.Textarea(placeholder="What is said; leave empty to transcribe", layout={"width": "32em"})
        self._language = widgets.Text(language or "", placeholder="language", layout={"width": "8em"})
        self._button = widgets.Button(description="Align", tooltip="Run the model on this audio and this text")
        self._button.on_click(self._submit)
        self._file.observe(self._uploaded, "value")
        self._below, self._progress = widgets.VBox(), widgets.Output()
        self._listen(audio, text, language)

        self._method = next(iter(METHODS))
        controls = {
            "method": widgets.ToggleButtons(options=list(METHODS), style={"button_width": "8em"}),
            "heads": widgets.SelectMultiple(description="heads", rows=4, tooltip="Ctrl-click to add or drop one"),
            "width": slider("median", (1, 3, 5, 7, 9, 15, 31), METHODS[self._method].WIDTH),
        }
        self._controls = controls
        self._offer()
        form = widgets.Box([self._file, self._text, self._language, self._button], layout={"flex_flow": "row wrap"})
        super().__init__(controls, form, image=self._player)
        self.children: tuple[Any, ...] = (self._result, self.children[0], form, self._progress, self._below)

    @torch.no_grad()
    def _listen(self, audio: Audio, text: Text, language: str | None) -> None:
        """Nothing changes unless all of it works."""
        whole, words, language = prepare(self._model, audio, text, language)
        samples, timeline, note, said = whole, [], [], "".join(itertools.chain(*words or []))
        if words is None or (words and len(whole) > N_SAMPLES):
            found = align(self._model, whole, text, language=language)
            window, places = next(excerpts(found.words, len(whole)), (None, []))
            words = [(" " * word.spaced, word.text) for word in (found.words[place] for place in places)]
            said, language = joined(found.words), found.language
            if window and len(whole) > N_SAMPLES:
                samples, timeline = whole[window.start : window.stop], [TimelinePanel(whole, found)]
                note = [f"These are the stages of {clock(window.start / RATE)} to {clock(window.stop / RATE)} alone."]
        if not words:
            raise ValueError("there are no words to show: none were given, or none were found")
        dims = self._model.dims
        every = itertools.product(range(dims.n_text_layer), range(dims.n_text_head))
        shown = list(dict.fromkeys([*heads_for(self._model), *listed_heads(self._model), *every]))[:GRID]
        heard: dict[str, Method] = {}
        for name, method in METHODS.items():
            heard[name] = method(self._model, samples, words, language, shown)
            language = heard[name].language
        self._whole, self._samples, self._heard, self._shown = whole, samples, heard, sorted(shown)
        self._settings = {name: {"heads": tuple(each.heads), "width": each.WIDTH} for name, each in heard.items()}
        self._words = {name: each.stages().words for name, each in heard.items()}
        self._text.value = self._said = said.strip()
        self._below.children, self._note = timeline, note

    def _offer(self) -> None:
        """Give the controls the method's own heads and width, as they were left."""
        self._adjusting = True
        self._controls["heads"].options = [(str(name), name) for name in self._heard[self._method].kept]
        for name, value in self._settings[self._method].items():
            self._controls[name].value = value
        self._adjusting = False

    def _refresh(self, change: object = None) -> None:
        if self._adjusting:
            return
        if self._controls["method"].value != self._method:
            self._method = self._controls["method"].value
            self._offer()
        super()._refresh()

    def _draw(self, **values: Any) -> View:
        name = values.pop("method")
        heard, (other,) = self._heard[name], METHODS.keys() - {name}
        stages = heard.stages(**values)
        self._settings[name], self._words[name] = values, stages.words
        self._player.show(self._samples, stages.words)
        grid = {head: heard.attention[heard.kept.index(head), heard.rows] for head in self._shown}
        lanes = {each: self._words[each] for each in (name, other)}
        these, those = (np.array([(word.start, word.end) for word in words]) for words in lanes.values())
        apart = np.abs(these - those).mean()
        unsure = sum(word.confidence < 0.5 for word in stages.words)
        lines = [
            f"{len(stages.words)} words in {heard.language!r} by the {name} method, {unsure} with a confidence under "
            f"0.5. Its boundaries are {1000 * apart:.0f} ms from the {other} method's, on average."
        ]
        return plot_stages(self._samples, grid, values["heads"], stages, heard.STEP, lanes), lines + self._note

    def _uploaded(self, change: object = None) -> None:
        if self._file.value:
            if self._text.value == self._said:  # of the last recording
                self._text.value = ""
            self._result.say(f"{self._file.value[0]['name']} is ready. Type what is said, or nothing, then Align.")

    def _submit(self, button: object = None) -> None:
        def compute() -> View:
            text, language = self._text.value.strip() or None, self._language.value.strip() or None
            if self._file.value:
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "upload")
                    path.write_bytes(self._file.value[0]["content"])
                    try:
                        self._listen(path, text, language)
                    except ValueError as error:
                        raise ValueError(str(error).replace(str(path), self._file.value[0]["name"])) from error
            else:
                self._listen(self._whole, text, language)
            self._offer()
            return self._draw(**self._values())

        self._button.disabled = True
        with self._progress:  # or the bar would go to JupyterLab's log
            self._result.show(compute)
        self._progress.clear_output()
        self._button.disabled = False
