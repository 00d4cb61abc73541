"""Finds the speech that a transcript lacks, and what Whisper hears there."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.ndimage import binary_opening

from ...io.audio import RATE
from ...io.word import Interval, join_words
from ..core.confidence import UNSPOKEN, ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .text_matching import WindowWord, normalise
from .timed_text import CONFIDENT, CONTEXT, TimedWord, realign, steps, uncovered

_MIN_STEPS = 15  # a shorter word looks like the end of its neighbour
_VOICE = 0.8
_MAX_PAUSE = 1.0  # seconds within one stretch


def spare_voice(words: Sequence[ScoredWord], voice: np.ndarray) -> np.ndarray:
    """The steps that may hold a word, and that none of `words` explains."""
    return binary_opening((voice > _VOICE) & uncovered(words, len(voice)), np.ones(_MIN_STEPS))


def add_fillers(
    runner: BatchRunner, windows: Sequence[Window], timed: Sequence[TimedWord], voice: np.ndarray
) -> list[TimedWord]:
    """Insert the words that Whisper hears in spare voice. The match overlooks a few words among many that agree."""
    words = [word for _, word in timed]
    spare, free = spare_voice(words, voice), uncovered(words, len(voice))
    windows = [window for window in windows if spare[steps(window.start / RATE, window.stop / RATE)].any()]
    heard = runner.align(windows, [each.words for each in runner.transcribe(windows)])
    middles = [np.median([letter.start for letter in word.letters] or word.start) for word in words]
    new: dict[int, list[TimedWord]] = {}
    for word in itertools.chain(*heard):
        # Count by letters, or the held end of a sung word would look like another word.
        letters = [free[steps(start, end + 0.01)].mean() for _, start, end in word.letters]
        if (
            word.confidence > CONFIDENT
            and letters
            and np.mean(letters) > 0.6
            and spare[steps(word.start, word.end)].any()
        ):
            at = bisect.bisect(middles, (word.start + word.end) / 2)
            beside = (
                other for other in words[max(at - 1, 0) : at + 1] if other.start < word.end and word.start < other.end
            )
            if not any(
                normalise(word.text) in normalise(other.text) or other.confidence < UNSPOKEN for other in beside
            ):
                new.setdefault(at, []).append((WindowWord((" " * word.spaced, word.text), None, True), word))
    merged, spans = list[TimedWord](), []
    for at in range(len(timed) + 1):
        if fillers := new.get(at):
            overlaps = (at and words[at - 1].end > fillers[0][1].start) or any(
                word.start < fillers[-1][1].end for word in words[at : at + 1]
            )
            spans += [slice(len(merged) - CONTEXT, len(merged) + len(fillers) + CONTEXT)] if overlaps else []
            merged += fillers
        merged += timed[at : at + 1]
    return realign(runner, merged, spans, len(runner.recording.samples))


def stretches(timed: Sequence[TimedWord]) -> Iterator[Interval]:
    """The runs of filler words, but for those that Whisper seems to have invented."""
    for is_filler, run in itertools.groupby(timed, lambda each: each[0].position is None):
        words = [word for _, word in run if is_filler and word.placed]
        breaks = [at for at in range(1, len(words)) if words[at].start - words[at - 1].end > _MAX_PAUSE]
        for first, after in itertools.pairwise([0, *breaks, len(words)] if words else []):
            if np.mean([word.confidence for word in words[first:after]]) > 0.3:
                yield Interval(join_words(words[first:after]), words[first].start, words[after - 1].end)
