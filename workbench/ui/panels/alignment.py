"""Every stage of word timing, to see and to hear."""

import itertools
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
import whisper
from whisper.audio import N_SAMPLES

from ...alignment import METHODS, Alignment, Text, align, as_whisper, assemble, prepare, spoken_words
from ...alignment.core.aligner import Aligner
from ...alignment.core.heads import heads_for
from ...alignment.core.token_aligner import default_heads
from ...alignment.longform.pipeline import Result
from ...alignment.longform.windows import windows_around
from ...io.audio import RATE, Audio
from ...io.result import WRITERS
from ...io.word import DOUBTFUL, join_words
from ..plots.alignment import GRID, LANE, format_time, plot_stages
from ..views import ERROR_STYLE
from ..widgets.download import Download
from ..widgets.player import Player
from ..widgets.recording_form import RecordingForm
from .base import Panel, View, slider
from .timeline import TimelinePanel


class AlignmentPanel(Panel):
    """The model runs once for each method. The controls redraw from its attention, and a form takes another clip.

    A recording of over 30 s shows the stages of its first window, and all of it in a timeline below. `.alignment` is
    the result for the whole recording, or None between an upload and Align.
    """

    def __init__(self, model: whisper.Whisper, audio: Audio, text: Text = None, *, language: str | None = None) -> None:
        model = as_whisper(model)
        self._model, self._player, self._adjusting = model, Player(lane=list(LANE)), False
        self.alignment: Alignment | None = None
        whole, self._given, language = prepare(model, audio, text, language)
        self._given_text = given = (
            "" if not self._given else self._given.lines.strip() if self._given.format == "txt" else self._given.text
        )
        self._form = RecordingForm(model, whole, given, language, self._recording_changed)
        self._form.align.on_click(self._submit)
        self._download = Download(WRITERS, self._save)
        self._below, self._progress = widgets.VBox(), widgets.Output()
        self._load_recording(whole, self._given, language)

        self._method = next(iter(METHODS))
        controls = {
            "method": widgets.ToggleButtons(options=list(METHODS), style={"button_width": "8em"}),
            "heads": widgets.SelectMultiple(description="heads", rows=4, tooltip="Ctrl-click to add or drop one"),
            "width": slider("median", (1, 3, 5, 7, 9, 15, 31), METHODS[self._method].WIDTH),
        }
        self._controls = controls
        self._restore_controls()
        super().__init__(controls, image=self._player)
        below = self._form, self._download, self._progress, self._below
        self.children: tuple[Any, ...] = (self._result, self.children[0], *below)

    @torch.no_grad()
    def _load_recording(self, whole: torch.Tensor, text: Text, language: str | None) -> None:
        """Run the model, and change the panel's state only once everything has succeeded."""
        whole, given, language = prepare(self._model, whole, text, language)
        samples, timeline, note, transcript, words = whole, [], [], "", given and spoken_words(given)
        if words is None or (words and len(whole) > N_SAMPLES):
            found = align(self._model, whole, text, language=language)
            window, places = None, list(range(len(found.words)))
            if len(whole) > N_SAMPLES:
                window, places = next(windows_around(found.words, len(whole)), (None, []))
            words = [(" " * word.spaced, word.text) for word in (found.words[place] for place in places)]
            transcript, language = join_words(found.words).strip() if text is None else "", found.language
            if window:
                samples, timeline = whole[window.start : window.stop], [TimelinePanel(whole, found)]
                note = ["These are the stages of {} to {} alone.".format(*(format_time(at / RATE) for at in window))]
        if not words:
            raise ValueError("there are no words to show: none were given, or none were found")
        dims = self._model.dims
        every = itertools.product(range(dims.n_text_layer), range(dims.n_text_head))
        shown = list(dict.fromkeys([*heads_for(self._model), *default_heads(self._model), *every]))[:GRID]
        aligners: dict[str, Aligner] = {}
        for name, method in METHODS.items():
            aligners[name] = method(self._model, samples, words, language, shown)
            language = aligners[name].language
        self._samples, self._aligners, self._shown = samples, aligners, sorted(shown)
        self._settings = {name: {"heads": tuple(each.heads), "width": each.WIDTH} for name, each in aligners.items()}
        self._words = {name: each.stages().words for name, each in aligners.items()}
        self._replace_timeline(timeline)
        self._note, self._transcript = note, given
        self.alignment = found if timeline else None  # a short one follows the controls, so `_draw` sets it
        self._form.offer(transcript)
        self._download.stem, self._download.layout.display = f"{self._form.stem}.aligned", None

    def _replace_timeline(self, new: list[TimelinePanel]) -> None:
        """Closes the old timeline: it holds a whole recording, and ipywidgets keeps a widget until it is closed."""
        old, self._below.children = list(self._below.children), new
        while old:
            old += getattr(widget := old.pop(), "children", ())
            widget.close()

    def _restore_controls(self) -> None:
        """Set the controls to the heads and width that this method last had."""
        self._adjusting = True
        self._controls["heads"].options = [(str(name), name) for name in self._aligners[self._method].recorded_heads]
        for name, value in self._settings[self._method].items():
            self._controls[name].value = value
        self._adjusting = False

    def _refresh(self, change: object = None) -> None:
        if self._adjusting or not self._aligners:
            return
        if self._controls["method"].value != self._method:
            self._method = self._controls["method"].value
            self._restore_controls()
        super()._refresh()

    def _draw(self, **values: Any) -> View:
        name = values.pop("method")
        aligner, (other,) = self._aligners[name], METHODS.keys() - {name}
        stages = aligner.stages(**values)
        self._settings[name], self._words[name] = values, stages.words
        if not self._below.children:
            self.alignment = assemble(Result(stages.words), self._transcript, aligner.language, self._samples)
        self._player.show(self._samples, stages.words)
        grid = {head: aligner.attention[aligner.recorded_heads.index(head), aligner.rows] for head in self._shown}
        lanes = {each: self._words[each] for each in (name, other)}
        these, those = (np.array([(word.start, word.end) for word in words]) for words in lanes.values())
        apart = np.abs(these - those).mean()
        unsure = sum(word.confidence < DOUBTFUL for word in stages.words)
        lines = [
            f"{len(stages.words)} words in {aligner.language!r} by the {name} method, {unsure} with a confidence under "
            f"0.5. Its boundaries are {1000 * apart:.0f} ms from the {other} method's, on average."
        ]
        return plot_stages(self._samples, grid, values["heads"], stages, aligner.STEP, lanes), lines + self._note

    def _recording_changed(self, message: str, failed: bool) -> None:
        """Clear every result, so that none from the old recording is shown or saved as if it were the new one's."""
        self.alignment, self._aligners = None, {}
        self._replace_timeline([])
        self._download.layout.display = "none"
        self._result.clear()
        self._result.set_status(message, style=ERROR_STYLE if failed else "")

    def _save(self, path: Path) -> None:
        if self.alignment is None:
            raise ValueError("there is no result yet: press Align")
        self.alignment.save(path)

    def _submit(self, button: object = None) -> None:
        form = self._form

        def compute() -> View:
            if form.samples is None:
                raise ValueError(form.why_empty)
            typed = form.text.value.strip()  # subtitles keep their cues for as long as their words are not edited
            self._load_recording(
                form.samples,
                self._given if typed and typed == self._given_text else typed or None,
                form.language.value or None,
            )
            self._method = self._controls["method"].value
            self._restore_controls()
            return self._draw(**self._values())

        form.align.disabled = True
        with self._progress:  # or the bar would go to JupyterLab's log
            self._result.show(compute)
        self._progress.clear_output()
        form.align.disabled = False
