"""Cuts a recording into the windows that Whisper hears, where it is quietest."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_SAMPLES

from ...io.audio import RATE
from ...io.word import Word

_SEARCHED = 10 * RATE  # at the end of a window, for a pause
_SHORTEST_REST = 2 * RATE
_PAUSE = np.hanning(41)  # over cells of 10 ms
_EARLY = 0.015  # decibels that a cut must gain for each cell that it gives up


class Window(NamedTuple):
    """In samples of the recording."""

    start: int
    stop: int


def _quietest(samples: np.ndarray) -> int:
    cells = np.diff(samples[: len(samples) // HOP_LENGTH * HOP_LENGTH].reshape(-1, HOP_LENGTH))  # no hum, no offset
    power = np.convolve(np.einsum("ij,ij->i", cells, cells), _PAUSE, "valid")
    level = 10 * np.log10(power + 1e-5 * power.max() + 1e-30)
    return int((level - _EARLY * np.arange(len(level))).argmin() + len(_PAUSE) // 2) * HOP_LENGTH


def cut(samples: Tensor, span: Window) -> list[Window]:
    """Windows of at most 30 s that cover `span`, and do not overlap."""
    cuts = [span.start]
    while span.stop - cuts[-1] > N_SAMPLES:
        last = min(cuts[-1] + N_SAMPLES, span.stop - _SHORTEST_REST)
        first = cuts[-1] + N_SAMPLES - _SEARCHED
        cuts.append(first + _quietest(samples[first:last].numpy()))
    return [Window(*pair) for pair in zip(cuts, [*cuts[1:], span.stop], strict=True)]


def excerpts(words: Sequence[Word], length: int) -> Iterator[tuple[Window, list[int]]]:
    """Windows that hold the placed words whole, and the places of the words in each."""
    places = [place for place, word in enumerate(words) if word.placed]
    starts, ends = ([round(RATE * getattr(words[place], edge)) for place in places] for edge in ("start", "end"))
    first = stop = 0
    while first < len(places):
        start = max(stop, starts[first] - RATE // 2)
        after = max(bisect.bisect(ends, start + N_SAMPLES - RATE // 2), first + 1)
        if after < len(places):  # end at the longest pause of the last third
            after = max(range(after, first + 2 * (after - first) // 3, -1), key=lambda at: starts[at] - ends[at - 1])
        limit = (ends[after - 1] + starts[after]) // 2 if after < len(places) else length
        stop = min(limit, ends[after - 1] + RATE // 2, start + N_SAMPLES)
        yield Window(max(min(start, stop - RATE // 10), 0), stop), places[first:after]
        first = after


def halves(samples: Tensor, window: Window) -> list[Window]:
    third = (window.stop - window.start) // 3
    if third < _SHORTEST_REST:
        return [window]
    middle = window.start + third + _quietest(samples[window.start + third : window.stop - third].numpy())
    return [Window(window.start, middle), Window(middle, window.stop)]
