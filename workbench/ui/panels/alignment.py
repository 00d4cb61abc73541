"""Every stage of word timing, to see and to hear."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets
import numpy as np
import torch
import whisper
from whisper.audio import N_SAMPLES

from ...alignment import METHODS, Alignment, Text, align, as_whisper
from ...alignment.core.aligner import Aligner
from ...alignment.core.cross_attention import language_code
from ...alignment.core.heads import heads_for
from ...alignment.core.recording import Window
from ...alignment.core.token_aligner import default_heads
from ...alignment.longform.windows import windows_around
from ...io.audio import RATE, Audio, as_samples
from ...io.result import WRITERS
from ...io.text import split
from ...io.transcripts import read_transcript
from ...io.word import DOUBTFUL, Word
from ..plots.alignment import GRID, LANE, format_time, plot_stages
from ..views import ERROR_STYLE
from ..widgets.download import Download
from ..widgets.player import Player
from ..widgets.recording_form import RecordingForm
from .base import Panel, View, set_visible, slider
from .timeline import TimelinePanel

_MAX_SHOWN = 1000  # words. No window has so many spoken words, but a whole book may be left unplaced in one window
_METHOD = "Whose word times to show and download: ours, or those of Whisper's own method."
_HEADS = "The heads to read. Only a few follow the speech. Ctrl-click adds or drops one."
_WIDTH = "The frames of 20 ms in each median. A wider one removes more noise, but blurs short sounds."


class _Run(NamedTuple):
    """Holds what `align` returned for one method, and the attention in its first window, if it placed any word."""

    alignment: Alignment
    window: Window
    aligner: Aligner | None


def _words_in(alignment: Alignment, window: Window) -> list[Word]:
    start, stop = (at / RATE for at in window)
    inside = (word for word in alignment.words if start <= (word.start + word.end) / 2 <= stop)
    return list(itertools.islice(inside, _MAX_SHOWN))


class AlignmentPanel(Panel):
    """Shows the stages of `align`, and offers downloads of `.alignment`, its result for the chosen method.

    `.alignment` is None after an upload, until Align is pressed. Choosing other heads or widths only redraws the
    stages, and adds a row of words. A recording of over 30 s shows its first window's stages, above a full timeline.
    """

    def __init__(
        self, model: whisper.Whisper, audio: Audio, text: Text = None, *, language: str | None = None,
        encoding: str | None = None,
    ) -> None:  # fmt: skip
        self._model = model = as_whisper(model)
        self._player, self._adjusting = Player(lane=list(LANE)), False
        self.alignment: Alignment | None = None
        language = language_code(model, language)
        self._given = None if text is None else read_transcript(text, encoding)
        self._given_text = (
            "" if not self._given else self._given.lines.strip() if self._given.format == "txt" else self._given.text
        )
        name = Path(audio).name if isinstance(audio, str | os.PathLike) else None
        self._form = RecordingForm(model, as_samples(audio), name, self._given_text, language, self._recording_changed)
        self._form.align.on_click(self._submit)
        self._download = Download(WRITERS, self._save)
        self._below, self._progress = widgets.VBox(), widgets.Output()

        own = {"workbench": tuple(heads_for(model)), "whisper": tuple(default_heads(model))}
        every = itertools.product(range(model.dims.n_text_layer), range(model.dims.n_text_head))
        self._shown = sorted(list(dict.fromkeys(itertools.chain(*own.values(), every)))[:GRID])
        self._offered = {method: sorted({*heads, *self._shown}) for method, heads in own.items()}
        # Each method keeps the heads and the width that were last chosen for it, through uploads too.
        self._settings = {method: {"heads": own[method], "width": METHODS[method].WIDTH} for method in METHODS}
        self._controls = controls = {
            "method": widgets.ToggleButtons(options=list(METHODS), tooltip=_METHOD, style={"button_width": "10em"}),
            "heads": widgets.SelectMultiple(description="heads", rows=3, tooltip=_HEADS),
            "width": slider("median", (1, 3, 5, 7, 9, 15, 31), 1, _WIDTH),
        }
        self._restore_controls()
        self._read_form()
        super().__init__(controls, image=self._player)
        below = self._form, self._download, self._progress, self._below
        self.children: tuple[Any, ...] = (self.children[0], self._result, *below)

    def _read_form(self) -> None:
        """Take the form's input. A short recording runs both methods now; a long one runs each when it is chosen."""
        self._clear()
        if (form := self._form).samples is None:
            raise ValueError(form.why_empty)
        typed = form.text.value.strip()  # subtitles keep their cues for as long as their words are not edited
        self._text = self._given if self._given and typed == self._given_text else typed or None
        self._samples, self._language = form.samples, form.language.value or None
        methods = METHODS if len(self._samples) <= N_SAMPLES else [self._controls["method"].value]
        self._runs = {method: self._run(method) for method in methods}

    @torch.no_grad()
    def _run(self, method: str) -> _Run:
        found = align(self._model, self._samples, self._text, language=self._language, method=method)
        if not found.words:
            raise ValueError("there are no words to show: none were given, or none were found")
        found = replace(found, _recording=self._form.name and Path(self._form.name).stem)
        window = Window(0, length := len(self._samples))
        if length > N_SAMPLES:
            window, _ = next(windows_around(found.words, length), (Window(0, N_SAMPLES), []))
        # The stages need every spoken word of the window, so untranscribed speech is added, as `align` itself does.
        said = [(word.start, [(" " * word.spaced, word.text)]) for word in _words_in(found, window) if word.placed]
        said += [
            (start, split(text))
            for text, start, _ in found.untranscribed
            if said and window.start <= start * RATE < window.stop
        ]
        words = [word for _, own in sorted(said, key=lambda each: each[0]) for word in own]
        samples = self._samples[window.start : window.stop]
        aligner = METHODS[method](self._model, samples, words, found.language, self._shown) if words else None
        return _Run(found, window, aligner)

    def _clear(self) -> None:
        """Drop every result, so that none from an earlier input is shown or saved as if it were the new one's."""
        self.alignment, self._runs = None, dict[str, _Run]()
        self._replace_timeline([])
        set_visible(self._download, False)

    def _replace_timeline(self, new: list[TimelinePanel]) -> None:
        """Show a new timeline, and close the old one: it holds a whole recording, which ipywidgets would keep alive."""
        old, self._below.children = list(self._below.children), new
        while old:
            old += getattr(widget := old.pop(), "children", ())
            widget.close()

    def _refresh(self, change: Any = None) -> None:
        if self._adjusting:
            return
        method = self._controls["method"]
        if change and change["owner"] is method:
            self._restore_controls()
        self._settings[method.value] = {name: self._controls[name].value for name in ("heads", "width")}
        if method.value in self._runs:
            super()._refresh()
        elif self._runs:
            self._show_with_progress(lambda: self._draw(**self._values()))

    def _choose(self, method: str) -> _Run:
        """Show this method's result, computing it if this is the first time, and return its run."""
        if method not in self._runs:
            self.alignment = None
            self._replace_timeline([])
            set_visible(self._download, False)
            self._runs[method] = self._run(method)
        run = self._runs[method]
        if (found := run.alignment) is not self.alignment:
            self._replace_timeline([TimelinePanel(self._samples, found)] if len(self._samples) > N_SAMPLES else [])
            self.alignment, self._download.stem = found, f"{found._recording or 'speech'}.aligned"
            set_visible(self._download, True)
            self._form.offer(found.text if self._text is None else "")
        return run

    def _restore_controls(self) -> None:
        """Set the controls to the heads and width that the chosen method last had."""
        self._adjusting, method = True, self._controls["method"].value
        self._controls["heads"].options = [("layer {}, head {}".format(*head), head) for head in self._offered[method]]
        for name, value in self._settings[method].items():
            self._controls[name].value = value
        self._adjusting = False

    def _draw(self, **values: Any) -> View:
        found, window, aligner = self._choose(method := values["method"])
        lines, view = [self._summary(found, method)], (window.start / RATE, window.stop / RATE)
        lines += [
            f"The text lacks {text[:80]!r}, from {start:.2f} to {end:.2f} s."
            for text, start, end in found.untranscribed[:3]
        ]
        if not aligner:
            return None, lines
        heads, width = values["heads"], values["width"]
        stages, lanes = aligner.stages(heads, width), {method: _words_in(found, window)}
        if (set(heads), width) != (set(aligner.heads), aligner.WIDTH):
            lanes["your choice"] = [replace(w, start=w.start + view[0], end=w.end + view[0]) for w in stages.words]
            lines.append("The lower lane has the times from your heads and width. The result keeps the method's own.")
        elif others := [name for name in self._runs if name != method]:
            lanes[others[0]] = _words_in(self._runs[others[0]].alignment, window)
            pairs = zip(found.words, self._runs[others[0]].alignment.words, strict=True)
            if apart := [(a.start - b.start, a.end - b.end) for a, b in pairs if a.placed and b.placed]:
                lines[0] += f" Its boundaries are {1000 * np.abs(apart).mean():.0f} ms from {others[0]}'s, on average."
        if self._below.children:
            lines.append("These are the stages of {} to {} alone.".format(*map(format_time, view)))
        self._player.show(self._samples, lanes[method], view)
        grid = {head: aligner.attention[aligner.recorded_heads.index(head), aligner.rows] for head in self._shown}
        samples = self._samples[window.start : window.stop]
        return plot_stages(samples, view[0], grid, heads, stages, aligner.STEP, lanes, found.untranscribed), lines

    def _summary(self, found: Alignment, method: str) -> str:
        lost = sum(not word.placed for word in found.words)
        unsure = sum(word.placed and word.confidence < DOUBTFUL for word in found.words)
        return (
            f"{self._form.name or 'The recording'} has {len(found.words)} words in {found.language!r} by the {method} "
            f"method: {lost} not placed, and {unsure} with a confidence under 0.5."
        )

    def _recording_changed(self, message: str, failed: bool) -> None:
        self._clear()
        self._result.clear()
        self._result.set_status(message, style=ERROR_STYLE if failed else "")

    def _save(self, path: Path) -> None:
        if self.alignment is None:
            raise ValueError("there is no result yet: press Align")
        self.alignment.save(path)

    def _submit(self, button: object = None) -> None:
        def compute() -> View:
            self._read_form()
            return self._draw(**self._values())

        self._form.align.disabled = True
        self._show_with_progress(compute)
        self._form.align.disabled = False

    def _show_with_progress(self, compute: Callable[[], View]) -> None:
        with self._progress:  # or the bar would go to JupyterLab's log
            self._result.show(compute)
        self._progress.clear_output()
