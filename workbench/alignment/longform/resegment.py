"""Decides which windows Whisper must hear again, and in what parts."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from whisper.audio import HOP_LENGTH

from ...io.audio import RATE
from ...io.word import Word
from ..core.acoustic_features import CELL
from ..core.confidence import UNSAID
from .batching import Passes, Placed
from .text_matching import Line
from .transcribe import Heard
from .windows import Window, halves

RECUTS = 3
_MISSED = 100  # cells of sound between two words, from which something may have been said there
SPEECH = 8.0  # decibels above the noise
_MARGIN = 15  # cells that stay with the words beside such a stretch


def unexplained(window: Window, words: Sequence[Word], sound: np.ndarray) -> Iterator[Window]:
    """Long stretches of sound that hold none of `words`."""
    times = [round((time - window.start / RATE) / CELL) for word in words for time in (word.start, word.end)]
    edges, running = np.clip([0, *times, len(sound)], 0, len(sound)), np.append(0, sound.cumsum())
    for first, last in edges.reshape(-1, 2)[np.diff(running[edges])[::2] >= _MISSED].tolist():
        cells = first + np.flatnonzero(sound[first:last])
        start, stop = min(first + _MARGIN, (first + cells[0]) // 2), max(last - _MARGIN, (last + cells[-1]) // 2)
        yield Window(window.start + int(start) * HOP_LENGTH, window.start + int(stop) * HOP_LENGTH)


def recut(
    passes: Passes, window: Window, heard: Heard, script: Sequence[Line], placed: Placed, level: float
) -> list[Window]:
    """Whisper skips a quiet phrase, is put off by music, or miscounts a repeated one. It hears better in parts.

    Sound counts from `level` decibels above the noise, and from that of speech where heard words were not found.
    """
    if not heard.speech and not script:
        return [window]
    pairs = list(zip(script, placed.words, strict=True))
    lost = "xxx" in "".join("x" if line.heard and word.confidence < UNSAID else " " for line, word in pairs)
    sound = placed.above_noise > (min(level, SPEECH) if lost else level)
    trusted = [word for line, word in pairs if word.confidence > UNSAID or (line.heard and line.place is not None)]
    cuts = [window.start]
    for cut in itertools.chain(*unexplained(window, trusted, sound)):
        if cuts[-1] + RATE // 2 <= cut <= window.stop - RATE // 2:
            cuts.append(cut)
    amiss = lost or level == -np.inf or (not trusted and sound.any())
    if len(cuts) == 1 and amiss and window.stop - window.start > 16 * RATE:
        return halves(passes.recording.samples, window)
    return [Window(*pair) for pair in itertools.pairwise([*cuts, window.stop])]


def faintest(scripts: Sequence[Sequence[Line]], count: int | None) -> list[float]:
    """For each window, the faintest sound worth hearing again: none, if all `count` words of the text are dealt out.
    Where some are left over between two words, any at all, as their speaker may be far from the microphone.
    """
    if count is None:
        return [SPEECH] * len(scripts)
    dealt = [(line.place, at) for at, script in enumerate(scripts) for line in script if line.place is not None]
    levels = [np.inf if len(dealt) == count else SPEECH] * len(scripts)
    for (place, first), (following, last) in itertools.pairwise([(-1, 0), *dealt, (count, len(scripts) - 1)]):
        if following - place > 3 and last - first <= 1:
            levels[first] = levels[last] = -np.inf
    return levels


def within_reach(passes: Passes, windows: list[Window]) -> list[Window]:
    """Halve the windows that hold more than Whisper can write."""
    for _ in range(RECUTS):
        windows = [
            part
            for window, heard in zip(windows, passes.hear(windows), strict=True)
            for part in (halves(passes.recording.samples, window) if heard.overflowed else [window])
        ]
    return windows
