"""Works on the words that have been aligned so far: realigns some of them, and finds those that were not spoken."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from whisper.audio import N_SAMPLES

from ...io.audio import RATE
from ...io.word import DOUBTFUL, UNSPOKEN
from ..core.acoustic_features import STEP_SECONDS
from ..core.confidence import ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .text_matching import WindowWord

TimedWord = tuple[WindowWord, ScoredWord]

CONTEXT = 4  # words that are realigned on each side of a cut or an inserted word
_MIN_SECONDS_PER_CHAR = 0.03  # normal speech takes twice this
_TOUCHING_SECONDS = 0.025  # a word that comes this close to a window's edge may have been cut there


def steps(start: float, end: float) -> slice:
    """Return the slice of 10 ms steps between two times in seconds."""
    return slice(round(start / STEP_SECONDS), round(end / STEP_SECONDS))


def uncovered(words: Iterable[ScoredWord], length: int) -> np.ndarray:
    """Return a mask [length] of the steps that lie in no word that seems spoken, or in the unattended part of one."""
    free = np.ones(length, bool)
    for word in words:
        if word.confidence >= UNSPOKEN:
            free[steps(word.start, word.end)] = False
            free[steps(*word.unattended)] = True
    return free


def realign(runner: BatchRunner, timed: Sequence[TimedWord], spans: Iterable[slice], length: int) -> list[TimedWord]:
    """Align each span again, in a window of its own. The spans are in order, and the recording has `length` samples."""
    timed, kept, windows = list(timed), list[slice](), list[Window]()
    for span in spans:
        first, last = max(span.start, kept[-1].stop if kept else 0), min(span.stop, len(timed))
        if first >= last:
            continue
        start = max(timed[first][1].start - 0.2, timed[first - 1][1].end if first else 0, 0)
        stop = min(timed[last - 1][1].end + 0.2, timed[last][1].start if last < len(timed) else np.inf)
        window = Window(max(round(start * RATE), windows[-1].stop if windows else 0), min(round(stop * RATE), length))
        if RATE // 2 <= window.stop - window.start <= N_SAMPLES:
            kept.append(slice(first, last))
            windows.append(window)
    placed = runner.align(windows, [[entry.word for entry, _ in timed[span]] for span in kept])
    for span, words in zip(kept, placed, strict=True):
        timed[span] = [(entry, word) for (entry, _), word in zip(timed[span], words, strict=True)]
    return timed


def _word_fragments(timed: Sequence[TimedWord], cut: int) -> list[int]:
    """Return the indices of the one or two filler words beside the window boundary that precedes index `cut`.

    Whisper hears each half of a word that the boundary splits as a word. More than two fillers are real speech.
    """
    sides = range(cut - 1, max(cut - 4, -1), -1), range(cut, min(cut + 3, len(timed)))
    found = [at for side in sides for at in itertools.takewhile(lambda at: timed[at][0].position is None, side)]
    return found if len(found) <= 2 < len(timed) - 2 else []


def align_texts(runner: BatchRunner, windows: Sequence[Window], texts: Sequence[list[WindowWord]]) -> list[TimedWord]:
    """Align each window's text, then realign the words around each cut that may have split a word."""
    aligned = runner.align(windows, [[entry.word for entry in text] for text in texts])
    timed, spans = list(zip(itertools.chain(*texts), itertools.chain(*aligned), strict=True)), []
    fragments: set[int] = set()
    for window, at in zip(windows[:-1], itertools.accumulate(map(len, texts)), strict=False):
        cut, beside = window.stop / RATE, timed[max(at - 1, 0) : at + 1]
        if len(beside) == 2 and min(cut - beside[0][1].end, beside[1][1].start - cut) < _TOUCHING_SECONDS:
            spans.append(slice(at - CONTEXT, at + CONTEXT))
            fragments.update(_word_fragments(timed, at))
    kept = [at for at in range(len(timed)) if at not in fragments]
    spans = [slice(bisect.bisect_left(kept, span.start), bisect.bisect_left(kept, span.stop)) for span in spans]
    return realign(runner, [timed[at] for at in kept], spans, windows[-1].stop)


def _is_squeezed(words: Sequence[ScoredWord]) -> bool:
    return sum(word.end - word.start for word in words) < _MIN_SECONDS_PER_CHAR * sum(len(word.text) for word in words)


def unspoken(timed: Sequence[TimedWord], keep: Callable[[list[ScoredWord]], bool] = lambda run: False) -> Iterator[int]:
    """Yield the transcript positions of runs of words that Whisper did not recognise, and that also aligned badly.

    One or two words with under four letters in all are kept, as they look the same as a recognition error. A run for
    which `keep` returns True is kept too.
    """
    for suspect, run in itertools.groupby(timed, lambda each: not each[0].recognised and each[1].confidence < DOUBTFUL):
        found = list(run) if suspect else []
        words = [word for _, word in found]
        if (len(words) >= 3 or sum(len(word.text) for word in words) >= 4) and not keep(words):
            unsure, squeezed = np.median([word.confidence for word in words]) < UNSPOKEN, _is_squeezed(words)
            if (unsure or squeezed) if found[0][0].omitted else unsure and (squeezed or len(words) >= 3):
                yield from (entry.position for entry, _ in found if entry.position is not None)
