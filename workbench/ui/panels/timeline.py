"""A long alignment, to scroll through, zoom into and hear."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import ipywidgets as widgets
import numpy as np

from ...alignment import Alignment
from ...io.audio import RATE, Audio, as_samples
from ...io.word import DOUBTFUL, Interval, Word, join_words
from ..plots.alignment import TIMELINE_LANE, format_time, plot_timeline
from ..widgets.player import Player
from .base import Panel, View, row, slider

_ZOOMS = (2, 5, 10, 20, 60, 120)  # seconds in view
_MAX_LISTED = 100
_MAX_PLAYED = 10  # at most this many seconds of an untranscribed stretch are played


def _merge_unplaced(words: Sequence[Word]) -> Iterator[Word]:
    """Yield the words, with each run of unplaced words merged into one, since such a run may be a whole chapter."""
    for placed, run in itertools.groupby(words, lambda word: word.placed):
        these = list(run)
        text = join_words(these[:8]) + f" … ({len(these)} words)" * (len(these) > 8)
        yield from these if placed else [dataclasses.replace(these[0], text=text)]


def _as_word(stretch: Interval) -> Word:
    """Return a stretch of untranscribed speech as a word, so that it can be chosen and played like one."""
    text = stretch.text if len(stretch.text) <= 60 else f"{stretch.text[:60]}…"
    return Word(
        text=f"untranscribed: {text}",
        start=stretch.start,
        end=min(stretch.end, stretch.start + _MAX_PLAYED),
        confidence=-1,
        placed=True,
    )


def _label(word: Word) -> str:
    if word.confidence < 0:
        return f"{format_time(word.start)}, {word.text}"
    confidence = f"{word.confidence:.2f}" if word.placed else "not placed"
    return f"{confidence}, {format_time(word.start)}: {word.text}"


class TimelinePanel(Panel):
    """A scrolling view of an alignment. It needs no model, so it also shows one that was loaded from a file."""

    def __init__(self, audio: Audio, alignment: Alignment) -> None:
        if not isinstance(alignment, Alignment):
            raise TypeError(f"alignment must be what wb.align returns, got {type(alignment).__name__}")
        self._samples, self._alignment = as_samples(audio), alignment
        self._seconds, self._words = len(self._samples) / RATE, list(_merge_unplaced(alignment.words))
        if alignment.duration and abs(alignment.duration - self._seconds) > 1:
            raise ValueError(f"audio lasts {self._seconds:.1f} s, and the alignment is of {alignment.duration:.1f} s")
        step = max(len(self._samples) // 1000, 1)
        self._outline = self._samples[: len(self._samples) // step * step].view(-1, step).amax(1).numpy()
        self._player, self._chosen = Player(lane=list(TIMELINE_LANE)), None

        longest = sorted(alignment.untranscribed, key=lambda stretch: stretch.start - stretch.end)[: _MAX_LISTED // 2]
        listed = [*map(_as_word, longest), *self._words]
        self._low_confidence = sorted(listed, key=lambda word: (word.confidence, word.placed))[:_MAX_LISTED]
        options = [(_label(word), at) for at, word in enumerate(self._low_confidence)]
        self._jump = widgets.Dropdown(description="least certain", options=options, value=None)
        self._jump.style.description_width, self._jump.layout.width = "initial", "32em"
        self._jump.observe(self._jumped, "value")
        tips = {"◀": "Scroll back", "▶": "Scroll on", "Next": "Go to the next place that needs a look"}
        self._buttons = {
            name: widgets.Button(description=name, tooltip=tip, layout={"width": "auto"}) for name, tip in tips.items()
        }
        for button in self._buttons.values():
            button.on_click(self._clicked)
        controls = {
            "at": widgets.FloatSlider(description="time", max=self._seconds, continuous_update=False),
            "zoom": slider("zoom", _ZOOMS, 10, "The seconds in view. With fewer, every word has room for its text."),
        }
        controls["at"].tooltip = "The second of the recording that is in the middle of the view."
        controls["at"].layout.width, controls["at"].readout_format = "98%", ".1f"
        super().__init__(controls, image=self._player)
        self.children[0].children[0].layout.width = "40em"  # a long slider scrolls in finer steps
        back, forth, following = self._buttons.values()
        self.children: tuple[Any, ...] = (self.children[0], row([back, forth, self._jump, following]), self._result)

    def _view(self) -> tuple[float, float]:
        """Return the start and end of the view.

        It is centred on the slider's time, so zooming keeps the middle in place.
        """
        at, span = self._controls["at"].value, min(self._controls["zoom"].value, self._seconds)
        start = round(float(np.clip(at - span / 2, 0, self._seconds - span)), 3)
        return start, start + span

    def _jumped(self, change: object = None) -> None:
        if self._jump.value is not None:
            self._chosen = word = self._low_confidence[self._jump.value]
            if self._controls["at"].value == (middle := (word.start + word.end) / 2):
                self._refresh()
            self._controls["at"].value = middle

    def _clicked(self, button: Any) -> None:
        start, stop = self._view()
        if button.description != "Next":
            pages = 0.8 if button.description == "▶" else -0.8
            self._controls["at"].value = (start + stop) / 2 + (stop - start) * pages
        elif self._low_confidence:
            self._jump.value = 0 if self._jump.value is None else (self._jump.value + 1) % len(self._low_confidence)

    def _draw(self, **values: Any) -> View:
        start, stop = self._view()
        samples = self._samples[round(start * RATE) : round(stop * RATE)]
        lacking = self._alignment.untranscribed
        shown = [word for word in (*self._words, *map(_as_word, lacking)) if word.end >= start and word.start <= stop]
        shown.sort(key=lambda word: word.start)
        self._player.show(self._samples, shown, (start, stop), self._chosen)
        words = self._alignment.words
        lost, unsure = sum(not word.placed for word in words), sum(w.placed and w.confidence < DOUBTFUL for w in words)
        line = (
            f"{format_time(start)} to {format_time(stop)} of {format_time(self._seconds)}. "
            f"Of all {len(words)} words, {unsure} have a confidence under 0.5, and {lost} are not placed."
        )
        if lacking:
            line += f" The text lacks {sum(end - start for _, start, end in lacking):.1f} s of speech."
        return plot_timeline(self._outline, self._seconds, self._words, samples, start, shown, lacking), [line]
