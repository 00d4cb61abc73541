"""Splits a recording into Whisper's 30 s windows, at its quietest points."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_SAMPLES

from ...io.audio import RATE
from ...io.word import Word
from ..core.recording import Window

_SEARCH_SAMPLES = 10 * RATE  # this much of a window's end is searched for a pause
_MIN_REMAINDER = 2 * RATE
_SMOOTHING = np.hanning(41)  # over steps of 10 ms
_EARLY_PENALTY = 0.015  # dB per step: among equally quiet points, prefer the latest


def _quietest(samples: np.ndarray) -> int:
    """Return the index of the quietest point in `samples`."""
    # the first difference removes hum and DC offset
    steps = np.diff(samples[: len(samples) // HOP_LENGTH * HOP_LENGTH].reshape(-1, HOP_LENGTH))
    power = np.convolve(np.einsum("ij,ij->i", steps, steps), _SMOOTHING, "valid")
    level = 10 * np.log10(power + 1e-5 * power.max() + 1e-30)
    return int((level - _EARLY_PENALTY * np.arange(len(level))).argmin() + len(_SMOOTHING) // 2) * HOP_LENGTH


def split_windows(samples: Tensor, span: Window) -> list[Window]:
    """Return windows of at most 30 s that cover `span`, and do not overlap."""
    cuts = [span.start]
    while span.stop - cuts[-1] > N_SAMPLES:
        last = min(cuts[-1] + N_SAMPLES, span.stop - _MIN_REMAINDER)
        first = cuts[-1] + N_SAMPLES - _SEARCH_SAMPLES
        cuts.append(first + _quietest(samples[first:last].numpy()))
    return [Window(*pair) for pair in zip(cuts, [*cuts[1:], span.stop], strict=True)]


def windows_around(words: Sequence[Word], length: int) -> Iterator[tuple[Window, list[int]]]:
    """Yield windows that hold the placed words whole, each with the indices of its words. `length` is in samples."""
    indices = [index for index, word in enumerate(words) if word.placed]
    starts, ends = ([round(RATE * getattr(words[index], edge)) for index in indices] for edge in ("start", "end"))
    first = stop = 0
    while first < len(indices):
        start = max(stop, starts[first] - RATE // 2)
        after = max(bisect.bisect(ends, start + N_SAMPLES - RATE // 2), first + 1)
        if after < len(indices):  # end at the longest pause of the last third
            after = max(range(after, first + 2 * (after - first) // 3, -1), key=lambda at: starts[at] - ends[at - 1])
        limit = (ends[after - 1] + starts[after]) // 2 if after < len(indices) else length
        stop = min(limit, ends[after - 1] + RATE // 2, start + N_SAMPLES)
        yield Window(max(min(start, stop - RATE // 10), 0), stop), indices[first:after]
        first = after


def split_in_half(samples: Tensor, window: Window) -> list[Window]:
    """Split a window at the quietest point of its middle third, unless it is too short."""
    third = (window.stop - window.start) // 3
    if third < _MIN_REMAINDER:
        return [window]
    middle = window.start + third + _quietest(samples[window.start + third : window.stop - third].numpy())
    return [Window(window.start, middle), Window(middle, window.stop)]
