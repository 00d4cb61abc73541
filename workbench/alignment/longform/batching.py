"""Runs transcription and forced alignment on windows in batches, caches the results, and shows progress."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from ...io.audio import RATE
from ...io.text import WordList
from ...io.word import Word
from ...kernels._common import cdiv
from ..core import char_aligner
from ..core.acoustic_features import AcousticFeatures
from ..core.heads import heads_for
from ..core.recording import Recording, Window
from .transcribe import SILENCE, Transcriber, Transcription

Job = TypeVar("Job")
_CONTEXT_WINDOWS = 8  # they hold more than a prompt can, unless there is a long pause


class AlignedWindow(NamedTuple):
    words: list[Word]
    above_noise: np.ndarray  # dB at each step, and −∞ in digital silence

    @classmethod
    def of(cls, words: list[Word], acoustics: AcousticFeatures) -> "AlignedWindow":
        return cls(words, acoustics.above_noise.where(acoustics.audible, -np.inf)[1:].half().cpu().numpy())


class BatchRunner:
    def __init__(self, recording: Recording, transcriber: Transcriber, language: str, bar: Any) -> None:
        self.recording, self._transcriber, self._language, self._bar = recording, transcriber, language, bar
        self._table = heads_for(recording.model)
        self._transcribed: dict[Window, Transcription] = {}
        self._aligned: dict[tuple[Window, WordList], AlignedWindow] = {}
        self._done = 0

    def _batches(self, jobs: Sequence[Job], max_size: int) -> Iterator[Sequence[Job]]:
        """Batches of nearly equal size. The progress bar's total is an estimate, and grows when windows are split."""
        self._bar.total = max(self._bar.total, self._done + len(jobs))
        count = cdiv(len(jobs), max_size)
        for index in range(count):
            yield (batch := jobs[index * len(jobs) // count : (index + 1) * len(jobs) // count])
            self._done += len(batch)
            self._bar.update(len(batch))

    def transcribe(self, windows: Sequence[Window]) -> list[Transcription]:
        recording, transcriber, known = self.recording, self._transcriber, self._transcribed
        new, size = [w for w in windows if w not in known and not recording.is_silent(w)], recording.batch_size(12, 80)
        for batch in self._batches(new, size):
            known.update(
                zip(batch, transcriber.first_try(recording.encoder_output(batch), self._language), strict=True)
            )

        found, by_length = [known.get(window, SILENCE) for window in windows], defaultdict[int, list[Any]](list)
        for at in (at for at, each in enumerate(found) if each.doubtful):
            prompt = transcriber.prompt_after(found[max(at - _CONTEXT_WINDOWS, 0) : at])
            by_length[len(prompt)].append((windows[at], prompt, found[at]))
        for jobs in by_length.values():
            for batch in self._batches(jobs, cdiv(size, 2)):
                some, prompts, first = map(list, zip(*batch, strict=True))
                second = transcriber.second_try(recording.encoder_output(some), self._language, prompts, first)
                known.update(zip(some, second, strict=True))
        return [known.get(window, SILENCE) for window in windows]

    def align(self, windows: Sequence[Window], word_lists: Sequence[WordList]) -> list[AlignedWindow]:
        recording = self.recording
        jobs = [(window, tuple(words)) for window, words in zip(windows, word_lists, strict=True)]
        new = [job for job in jobs if job not in self._aligned]
        for window, words in new:
            if not words:
                self._aligned[window, words] = AlignedWindow.of([], recording.acoustic_features([window])[0])
        new = sorted((job for job in new if job[1]), key=lambda job: sum(len(word) + 1 for _, word in job[1]))
        for batch in self._batches(new, recording.batch_size(3, 32)):  # sorted by length, to minimise padding
            batch_windows, texts = zip(*batch, strict=True)
            acoustic_features = recording.acoustic_features(batch_windows)
            forcer = recording.teacher_forcer(batch_windows, self._language)
            evidence = char_aligner.gather_evidence(forcer, texts, acoustic_features, list(self._table))
            del forcer  # frees its KV cache
            found = char_aligner.align_windows(evidence, self._table, [window.start / RATE for window in batch_windows])
            for job, timed, acoustics in zip(batch, found, acoustic_features, strict=True):
                self._aligned[job] = AlignedWindow.of(timed, acoustics)
        return [self._aligned[job] for job in jobs]


_FORMAT = "aligning {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


def progress_bar(total: int, wanted: bool) -> Any:
    """Shown in a terminal or a notebook, but not in a log. It is text, because a widget breaks in a saved notebook."""
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    shown = wanted and (in_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    file = sys.stdout if in_notebook else sys.stderr  # Jupyter shows stderr in red
    return tqdm(total=total, file=file, bar_format=_FORMAT, leave=False, disable=not shown)
