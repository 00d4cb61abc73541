"""Mends the stretches where Whisper's transcription misled the match, by forced alignment with no transcription."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set

import numpy as np
from rapidfuzz.distance import Postfix, Prefix

from ...io.audio import RATE
from ...io.text import WordList
from ...io.word import DOUBTFUL, UNSPOKEN
from ..core.acoustic_features import STEP_SECONDS
from ..core.confidence import ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .segmentation import assign_words
from .text_matching import WindowWord, normalise
from .timed_text import TimedWord, align_texts, steps, unspoken
from .untranscribed import spare_voice
from .windows import split_windows

_LONG_RUN, _MAX_PERIOD = 60, 100  # words
_MAX_LETTERS_PER_SECOND = 30  # of voice
_LOST = 0.3  # confidence
_MIN_STEPS_PER_LETTER = 5  # of voice, for words that nothing else vouches for
_MIN_GAIN = 2.0  # letters


def force_align(
    runner: BatchRunner,
    windows: Sequence[Window],
    transcript: WordList,
    positions: range,
    spared: Callable[[list[ScoredWord]], bool],
) -> list[TimedWord] | None:
    """Align those words to those windows. Runs that do not fit are then left out, unless they are `spared`."""
    if (counts := assign_words(runner, windows, transcript[positions.start : positions.stop])) is None:
        return None
    cuts = list(itertools.pairwise(itertools.accumulate(counts, initial=positions.start)))

    def without(rejected: Set[int]) -> list[TimedWord]:
        texts = [[WindowWord(transcript[at], at, False) for at in range(*cut) if at not in rejected] for cut in cuts]
        return align_texts(runner, windows, texts)

    timed = without(frozenset())
    return without(rejected) if (rejected := set(unspoken(timed, spared))) else timed


def _in_a_repeat(keys: list[str], one: int, other: int) -> bool:
    """Whether these are the same word of a passage that is said twice running."""
    period, between = other - one, keys[one:other]
    ahead = Prefix.similarity(between, keys[other : other + period])
    return ahead + Postfix.similarity(between, keys[max(one - period, 0) : one]) >= period


def _fixed_points(timed: Sequence[TimedWord], transcript: WordList) -> Iterator[int]:
    """The indices of words that are surely right. A phrase that the text repeats may be on the wrong repetition.

    So it must be unique, or lie in a long run that Whisper recognised, and not be said again straight away.
    """
    keys, places = [normalise(word) for _, word in transcript], defaultdict[tuple[str, ...], list[int]](list)
    for middle, phrase in enumerate(zip(keys, keys[1:], keys[2:], strict=False), 1):
        places[phrase].append(middle)

    def is_echoed(at: int, others: list[int]) -> bool:
        pairs = itertools.pairwise(others[max((index := bisect.bisect(others, at)) - 2, 0) : index + 1])
        return any(other - one <= _MAX_PERIOD and _in_a_repeat(keys, one, other) for one, other in pairs)

    sure = [entry.position if entry.recognised and word.confidence > DOUBTFUL else None for entry, word in timed]
    positions = np.array([-1 if entry.position is None else entry.position for entry, _ in timed])
    breaks = np.append(0, np.diff(positions) != 1).cumsum()
    run_lengths = np.bincount(breaks, [entry.recognised for entry, _ in timed])[breaks] if timed else []
    for index, (before, at, after) in enumerate(zip(sure, sure[1:], sure[2:], strict=False), 1):
        if at is not None and (before, after) == (at - 1, at + 1):
            others = places[keys[at - 1], keys[at], keys[at + 1]]
            if len(others) == 1 or (run_lengths[index] >= _LONG_RUN and not is_echoed(at, others)):
                yield index


def _worth(timed: Sequence[TimedWord], heard: np.ndarray) -> float:
    """The transcript's letters that seem to be where they were spoken.

    A doubtful place is better than none, unless other words are `heard` there, which it would hide.
    """
    total = 0.0
    for word in (word for entry, word in timed if entry.position is not None):
        under = heard[steps(word.start, word.end)]
        if word.confidence >= UNSPOKEN or 2 * under.sum() <= len(under):
            total += min(max(word.confidence / _LOST, 0.4), 1) * len(normalise(word.text))
    return total


def repair(runner: BatchRunner, timed: list[TimedWord], transcript: WordList, voice: np.ndarray) -> list[TimedWord]:
    """Try again between two fixed points that have both text with no sound and sound with no text between them."""
    is_voice, samples = voice > 0.5, runner.recording.samples
    spare = spare_voice([word for entry, word in timed if entry.position is not None], voice)
    points = [
        (at, timed[at][0].position or 0, timed[at][1].start, timed[at][1].end)
        for at in _fixed_points(timed, transcript)
    ]
    points = [(-1, -1, 0, 0), *points, (len(timed), len(transcript), len(samples) / RATE, 0)]
    heard = np.zeros(len(voice), bool)
    for word in (word for entry, word in timed if entry.position is None and word.confidence > DOUBTFUL):
        heard[steps(word.start, word.end)] = True

    def fills_a_gap(run: list[ScoredWord]) -> bool:
        """Whether it lies on a voice in which Whisper hears nothing else, as a sung "ooh" does."""
        voiced, other = (sum(each[steps(word.start, word.end)].sum() for word in run) for each in (is_voice, heard))
        return bool(voiced >= _MIN_STEPS_PER_LETTER * sum(len(word.text) for word in run) and other < 0.2 * voiced)

    mended: list[TimedWord] = []
    for (left, first, _, start), (right, after, end, _) in itertools.pairwise(points):
        old, positions, span = timed[left + 1 : right], range(first + 1, after), steps(start, end)
        runs = itertools.groupby(word.confidence < _LOST for _, word in old)
        lost = max((len(list(run)) for is_lost, run in runs if is_lost), default=0)
        missing = len(positions) - sum(entry.position is not None for entry, _ in old)
        if positions and (lost >= 3 or (lost + missing and spare[span].any())):
            letters = sum(len(transcript[at][1]) for at in positions)
            if letters <= _MAX_LETTERS_PER_SECOND * STEP_SECONDS * is_voice[span].sum() and end - start >= 0.2:
                windows = split_windows(samples, Window(round(start * RATE), round(end * RATE)))
                new = force_align(runner, windows, transcript, positions, fills_a_gap)
                old = new if new and _worth(new, heard) > _worth(old, heard) + _MIN_GAIN else old
        mended += old + timed[right : right + 1]
    return mended
