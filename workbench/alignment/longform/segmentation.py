"""Assigns a text to windows with no transcription, by one DTW through the whole recording.

It is used where Whisper cannot transcribe, as in songs and in languages that it does not know, but all of the text must
be spoken. The full cost matrix would grow with the square of the length, so this is a beam search: each window scores
only the words that the best paths so far can reach in it.
"""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from whisper.audio import HOP_LENGTH

from ...io.text import WordList
from ...kernels._common.numba_utils import jit
from ..core.recording import Window
from .batching import BatchRunner

_STEPS_PER_ROW = 2  # on average, nobody speaks faster than 50 characters a second
_BEAM = 125.0  # a path is dropped if it costs this much more than the best
_MAX_BEHIND, _MAX_AHEAD = 600, 200  # a path is also dropped if it is this many rows behind or ahead of the best
_MAX_SPREAD = 1200  # the most rows by which a kept path may lead the first ranking's best. It bounds a window's work
# Paths are ranked twice, once with each per-row penalty, and both beams are kept. Any character gains about 1.5 from
# any speech, so the first penalty stops a path from running ahead. The second keeps a path that had to skip text.
_ROW_PENALTIES = (1.5, 0)
_MIN_REACH = 100  # rows that a window scores beyond the number that its share of the remaining speech suggests
_MARGIN = 40  # if the best path ends this near to the last scored row, the window is scored again with more rows


@jit
def _advance(cost: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Continue DTW across one window's `cost` [columns, rows], from the path costs `before` [rows].

    The results are the cost [rows] of the best path to each row, and the row [rows] at which it entered the window.
    """
    total, entry = before.copy(), np.arange(len(before))
    for column in range(len(cost)):
        diagonal, diagonal_entry, above, above_entry = np.inf, 0, np.inf, 0
        for row in range(len(total)):
            best, origin = total[row], entry[row]
            if diagonal < best:
                best, origin = diagonal, diagonal_entry
            if above < best:
                best, origin = above, above_entry
            diagonal, diagonal_entry = total[row], entry[row]
            above, above_entry = best + cost[column, row], origin
            total[row], entry[row] = above, origin
    return total, entry


def _capacity(samples: int) -> int:
    """Return the most rows that could be spoken in that many samples."""
    return samples // HOP_LENGTH // _STEPS_PER_ROW


def assign_words(runner: BatchRunner, windows: Sequence[Window], words: WordList) -> list[int] | None:
    """Return how many of the words each window has, or None if they could not all be said in that time."""
    spaces = list(itertools.accumulate(runner.row_counts(words), initial=0))  # the row before each word
    if spaces[-1] > _capacity(windows[-1].stop - windows[0].start):
        return None
    if len(windows) == 1:
        return [len(words)]
    voiced = [(each > 0.5).sum() + 1 for each in runner.voice(windows)]
    low, best, totals, entries = 0, 0, np.zeros(1), []  # `totals` has the path costs of the rows from `low` on
    for at, window in enumerate(windows):
        min_row = max(spaces[-1] - _capacity(windows[-1].stop - window.stop), 0)  # or the rest would not fit
        first, likely = (min(bisect.bisect(spaces, row), len(words)) - 1 for row in (low, best))
        reach = _MIN_REACH + int(1.3 * (spaces[-1] - low - len(totals)) * voiced[at] / sum(voiced[at:]))
        reach = min(reach, _capacity(window.stop - window.start))
        while True:
            after = min(bisect.bisect(spaces, max(low + len(totals) + reach, min_row)), len(words))
            cost, before = (
                runner.cost(window, words[first:likely], words[likely:after]),
                np.full(spaces[after] - spaces[first] + 1, np.inf),
            )
            before[low - spaces[first] :][: len(totals)] = totals
            reached, entry = _advance(cost, before)
            rows = np.arange(spaces[first], spaces[after] + 1)
            ranked = np.where(rows >= min_row, reached + np.outer(_ROW_PENALTIES, rows), np.inf)
            bests = rows[ranked.argmin(1)]
            if after == len(words) or bests.max() < rows[-1] - _MARGIN or reach > _capacity(window.stop - window.start):
                break
            reach *= 2
        best = bests[0]
        near = (rows >= best - _MAX_BEHIND) & (rows <= np.minimum(bests + _MAX_AHEAD, best + _MAX_SPREAD)[:, None])
        alive = np.flatnonzero(((ranked <= ranked.min(1, keepdims=True) + _BEAM) & near).any(0))
        kept = slice(alive[0], alive[-1] + 1)
        low, totals = rows[alive[0]], reached[kept] - reached[kept].min()
        entries.append((low, spaces[first] + entry[kept]))

    row, cuts = spaces[-1], [len(words)]
    for low, entry in reversed(entries):
        row = entry[row - low]
        word = min(bisect.bisect(spaces, row), len(words)) - 1  # a word that is cut goes to the side with more of it
        cuts.append(word + (2 * row > spaces[word] + spaces[word + 1]))
    return (-np.diff(cuts))[::-1].tolist()
