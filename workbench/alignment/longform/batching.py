"""Runs transcription and forced alignment on windows in batches, caches the results, and shows progress."""

import ctypes
import platform
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm
from whisper.audio import HOP_LENGTH

from ...io.audio import RATE
from ...io.text import WordList
from ...kernels._common import cdiv
from ...models.whisper.added_tokens import tokenizer_of
from ..core import char_aligner, char_tokens, scores
from ..core.confidence import ScoredWord
from ..core.cross_attention import TeacherForcer
from ..core.heads import heads_for
from ..core.recording import Recording, Window
from .transcribe import SILENCE, Transcriber, Transcription

Job = TypeVar("Job")
_CONTEXT_WINDOWS = 8  # earlier windows whose text may enter a prompt. That fills it, unless there is a long pause
_TRIM_EVERY = 4  # batches between two trims of the heap. Trimming after each would add a sixth to the time


def _return_freed_memory() -> None:
    """Trim glibc's heap. Tensors of varying sizes fragment it, which would double the memory in an hour of speech."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class BatchRunner:
    """Runs the model on windows of one recording. Transcriptions, alignments and voice activity are cached."""

    def __init__(self, recording: Recording, transcriber: Transcriber, language: str, bar: Any) -> None:
        self.recording, self._transcriber, self._language, self._bar = recording, transcriber, language, bar
        self._table = heads_for(model := recording.model)
        self._encoding = tokenizer_of(model).encoding
        self._transcribed: dict[Window, Transcription] = {}
        self._aligned: dict[tuple[Window, WordList], list[ScoredWord]] = {}
        self._voice: dict[Window, np.ndarray] = {}
        self._done = 0

    def _batches(self, jobs: Sequence[Job], max_size: int) -> Iterator[Sequence[Job]]:
        """Yield batches of nearly equal size, and advance the progress bar. Its total grows when windows are split."""
        self._bar.total = max(self._bar.total, self._done + len(jobs))
        count = cdiv(len(jobs), max_size)
        for index in range(count):
            if index and index % _TRIM_EVERY == 0 and self.recording.model.device.type == "cpu":
                _return_freed_memory()
            yield (batch := jobs[index * len(jobs) // count : (index + 1) * len(jobs) // count])
            self._done += len(batch)
            self._bar.update(len(batch))

    def transcribe(self, windows: Sequence[Window]) -> list[Transcription]:
        """Return each window's transcription. A doubtful window is decoded again, with the earlier text as a prompt."""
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

    def align(self, windows: Sequence[Window], word_lists: Sequence[WordList]) -> list[list[ScoredWord]]:
        """Force-align each window to its words, and return their times in seconds from the recording's start."""
        jobs = [(window, tuple(words)) for window, words in zip(windows, word_lists, strict=True)]
        new = [job for job in jobs if job[1] and job not in self._aligned]
        # Sort by length, to minimise padding. The longest go first, so each batch fits in the memory the last freed.
        new.sort(key=lambda job: -sum(len(word) + 1 for _, word in job[1]))
        for batch in self._batches(new, self.recording.batch_size(2, 32)):
            some, texts = zip(*batch, strict=True)
            forcer, acoustics = self.recording.prepare(some, self._language)
            evidence = char_aligner.gather_evidence(forcer, texts, acoustics, list(self._table))
            del forcer  # frees its KV cache
            found = char_aligner.align_windows(evidence, self._table, [window.start / RATE for window in some])
            self._aligned.update(zip(batch, (each.words for each in found), strict=True))
            self._voice.update(zip(some, (each.voice[:-1].half().cpu().numpy() for each in acoustics), strict=True))
        return [self._aligned[job] if job[1] else [] for job in jobs]

    def voice(self, windows: Sequence[Window]) -> list[np.ndarray]:
        """Return, for each window, the probability [steps] of a voice."""
        new, size = [window for window in windows if window not in self._voice], self.recording.batch_size(3, 32)
        self._voice |= {w: np.zeros((w.stop - w.start) // HOP_LENGTH, np.float16) for w in new}
        new = [window for window in new if not self.recording.is_silent(window)]
        for some in (new[start : start + size] for start in range(0, len(new), size)):
            self._voice.update(zip(some, (each.half().numpy() for each in self.recording.voice(some)), strict=True))
        return [self._voice[window] for window in windows]

    def log_likelihoods(self, window: Window, texts: Sequence[str]) -> dict[str, float]:
        """Return each text's log-likelihood as the transcription of the window."""
        encoded = self.recording.encoder_output([window])
        return TeacherForcer(self.recording.model, encoded, [window.frames], self._language).log_likelihoods(set(texts))

    def row_counts(self, words: WordList) -> list[int]:
        """Return how many rows of a cost matrix each word takes, with the space after it."""
        return [len(char_tokens.word_tokens(self._encoding, word).tokens) + 1 for _, word in words]

    def cost(self, window: Window, earlier: WordList, words: WordList) -> np.ndarray:
        """Return the window's cost matrix [columns, rows] for `earlier` followed by `words`.

        The two are teacher-forced separately, because the window most likely begins between them.
        """
        self._bar.total, self._done = max(self._bar.total, self._done + 1), self._done + 1
        self._bar.update()
        forcer, (acoustics,) = self.recording.prepare([window], self._language)
        parts = [
            char_tokens.char_attention(forcer, [part], list(self._table))[0][1] for part in (earlier, words) if part
        ]
        attention = char_tokens.standardise(torch.cat([part[:, :-1] for part in parts[:-1]] + parts[-1:], 1))
        text = char_tokens.tokenise_chars(self._encoding, [*earlier, *words])
        combined = scores.combine_heads(
            attention, attention.new_tensor(list(self._table.values())), text, acoustics.steps
        )
        return scores.cost_matrix(combined, text, acoustics).T.contiguous().cpu().numpy()


_FORMAT = "{desc} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


def progress_bar(total: int, wanted: bool, work: str = "aligning") -> Any:
    """Return a bar that shows in a terminal or a notebook, but not in a log.

    It is text, because a widget would break in a saved notebook.
    """
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    shown = wanted and (in_notebook or (sys.stderr is not None and sys.stderr.isatty()))
    file = sys.stdout if in_notebook else sys.stderr  # Jupyter shows stderr in red
    return tqdm(desc=work, total=total, file=file, bar_format=_FORMAT, leave=False, disable=not shown)
