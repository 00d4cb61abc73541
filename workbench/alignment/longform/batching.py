"""The model's two passes over windows, hearing and placing: in batches, once for each window, under a progress bar."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from ...io.audio import RATE
from ...io.text import Script
from ...io.word import Word
from ..core import char_aligner
from ..core.acoustic_features import Sound
from ..core.heads import heads_for
from ..core.recording import Recording
from .transcribe import NOTHING, Decode, Heard, hear
from .windows import Window

Job = TypeVar("Job")


class Placed(NamedTuple):
    words: list[Word]
    above_noise: np.ndarray  # decibels in each cell, and −∞ in digital silence

    @classmethod
    def of(cls, words: list[Word], sound: Sound) -> "Placed":
        return cls(words, sound.above_noise.where(sound.audible, -np.inf)[1:].half().cpu().numpy())


class Passes:
    def __init__(self, recording: Recording, decode: Decode, language: str, bar: Any) -> None:
        self.recording, self._decode, self._language, self._bar = recording, decode, language, bar
        self._table = heads_for(recording.model)
        self._heard: dict[Window, Heard] = {}
        self._placed: dict[tuple[Window, Script], Placed] = {}
        self._done = 0

    def _batches(self, jobs: Sequence[Job], most: int) -> Iterator[Sequence[Job]]:
        """Of even sizes. The bar's total is a forecast, and grows when a window needs another look."""
        self._bar.total = max(self._bar.total, self._done + len(jobs))
        count = -(-len(jobs) // most)
        for index in range(count):
            yield (batch := jobs[index * len(jobs) // count : (index + 1) * len(jobs) // count])
            self._done += len(batch)
            self._bar.update(len(batch))

    def hear(self, windows: Sequence[Window]) -> list[Heard]:
        recording = self.recording
        new = [window for window in windows if window not in self._heard and not recording.silent(window)]
        for batch in self._batches(new, recording.batch(12, 80)):
            heard = hear(recording.model, self._decode, recording.features(batch), self._language)
            self._heard.update(zip(batch, heard, strict=True))
        return [self._heard.get(window, NOTHING) for window in windows]

    def place(self, windows: Sequence[Window], scripts: Sequence[Script]) -> list[Placed]:
        recording = self.recording
        jobs = [(window, tuple(script)) for window, script in zip(windows, scripts, strict=True)]
        new = [job for job in jobs if job not in self._placed]
        for window, script in new:
            if not script:
                self._placed[window, script] = Placed.of([], recording.sounds([window])[0])
        new = sorted((job for job in new if job[1]), key=lambda job: sum(len(word) + 1 for _, word in job[1]))
        for batch in self._batches(new, recording.batch(3, 32)):  # of like lengths, so that little is padding
            these, texts = zip(*batch, strict=True)
            sounds = recording.sounds(these)
            readings = char_aligner.read(recording.reader(these, self._language), texts, sounds, list(self._table))
            found = char_aligner.place(readings, self._table, [window.start / RATE for window in these])
            for job, words, sound in zip(batch, found, sounds, strict=True):
                self._placed[job] = Placed.of(words, sound)
        return [self._placed[job] for job in jobs]


_FORMAT = "aligning {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


def progress_bar(total: int, wanted: bool) -> Any:
    """In a terminal or a notebook, but not in a log. As text: a widget leaves an error in a saved notebook."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    shown = wanted and (in_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    file = sys.stdout if in_notebook else sys.stderr  # where Jupyter would paint it red
    return tqdm(total=total, file=file, bar_format=_FORMAT, leave=False, disable=not shown)
