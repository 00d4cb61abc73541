"""Realigns the stretches where Whisper's transcription misled the match, by forced alignment with no transcription.

A stretch lies between two anchors, which are words that are surely right. A word in it is lost if it is not placed, or
is placed with a low confidence.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

import numpy as np
from rapidfuzz.distance import Postfix, Prefix

from ...io.audio import RATE
from ...io.text import WordList
from ...io.word import DOUBTFUL, UNSPOKEN
from ..core.confidence import ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .segmentation import assign_words
from .text_matching import WindowWord, normalise
from .timed_text import TimedWord, align_texts, steps, unspoken
from .untranscribed import unexplained_voice
from .windows import split_windows

_LONG_RUN = 60  # a run of this many recognised words is in the right place, even if its phrases occur elsewhere too
_MAX_PERIOD = 100  # words in the longest passage that is checked for being said twice running
_LOST = 0.3  # a word with a lower confidence counts as lost
_FAST, _SLOW = 3.5, 12  # the usual range of speaking rates, in voiced 10 ms steps per letter
_MIN_HELD_STEPS = 5  # with this many voiced steps per letter, unrecognised words are kept, as a sung "ooh" would be
_MAX_TRUSTED = 20  # in heavy noise, at most this many words are placed although Whisper does not recognise them
_MIN_FREE_STEPS = 100  # a subset of the lost words is tried only if this many voiced steps are unexplained
_MIN_GAIN, _MIN_FOUND_GAIN = 2.0, 10  # letters that a retry with all of the words, or with some of them, must gain


def _letters(words: Iterable[str]) -> int:
    return sum(map(len, words))


def force_align(
    runner: BatchRunner,
    windows: Sequence[Window],
    transcript: WordList,
    positions: Sequence[int],
    keep: Callable[[list[ScoredWord]], bool] = lambda run: False,
) -> list[TimedWord] | None:
    """Align the transcript's words at `positions` to the windows, or return None if they cannot all be said there.

    Runs of words that align badly are then left out, unless `keep` returns True for them.
    """
    if (counts := assign_words(runner, windows, [transcript[at] for at in positions])) is None:
        return None
    parts = [positions[first:after] for first, after in itertools.pairwise(itertools.accumulate(counts, initial=0))]

    def without(rejected: Set[int]) -> list[TimedWord]:
        texts = [[WindowWord(transcript[at], at, False) for at in part if at not in rejected] for part in parts]
        return align_texts(runner, windows, texts)

    timed = without(frozenset())
    return without(rejected) if (rejected := set(unspoken(timed, keep))) else timed


def _in_a_repeat(keys: list[str], one: int, other: int) -> bool:
    """Return whether the words at `one` and `other` are the same word of a passage that is said twice running."""
    period, between = other - one, keys[one:other]
    ahead = Prefix.similarity(between, keys[other : other + period])
    return ahead + Postfix.similarity(between, keys[max(one - period, 0) : one]) >= period


def _anchors(timed: Sequence[TimedWord], transcript: WordList) -> Iterator[int]:
    """Yield the indices in `timed` of the words that are surely right.

    Such a word is in the middle of three that were recognised and aligned well. A phrase that the text repeats may
    match the wrong repetition. So the three must be unique, or lie in a long recognised run and not repeat immediately.
    """
    keys, places = [normalise(word) for _, word in transcript], defaultdict[tuple[str, ...], list[int]](list)
    for middle, phrase in enumerate(zip(keys, keys[1:], keys[2:], strict=False), 1):
        places[phrase].append(middle)

    def is_repeated_at_once(at: int, others: list[int]) -> bool:
        pairs = itertools.pairwise(others[max((index := bisect.bisect(others, at)) - 2, 0) : index + 1])
        return any(other - one <= _MAX_PERIOD and _in_a_repeat(keys, one, other) for one, other in pairs)

    sure = [entry.position if entry.recognised and word.confidence > DOUBTFUL else None for entry, word in timed]
    positions = np.array([-1 if entry.position is None else entry.position for entry, _ in timed])
    breaks = np.append(0, np.diff(positions) != 1).cumsum()
    run_lengths = np.bincount(breaks, [entry.recognised for entry, _ in timed])[breaks] if timed else []
    for index, (before, at, after) in enumerate(zip(sure, sure[1:], sure[2:], strict=False), 1):
        if at is not None and (before, after) == (at - 1, at + 1):
            others = places[keys[at - 1], keys[at], keys[at + 1]]
            if len(others) == 1 or (run_lengths[index] >= _LONG_RUN and not is_repeated_at_once(at, others)):
                yield index


class _Realigner:
    """Tries other alignments for a stretch between two anchors, and keeps the best."""

    def __init__(self, runner: BatchRunner, timed: list[TimedWord], transcript: WordList, voice: np.ndarray) -> None:
        self._runner, self._transcript, self._is_voice = runner, transcript, voice > 0.5
        self._unexplained = unexplained_voice([word for entry, word in timed if entry.position is not None], voice)
        self._heard = np.zeros(len(voice), bool)  # where Whisper hears words that the text lacks
        sure = [(entry, word) for entry, word in timed if word.confidence > DOUBTFUL]
        for word in (word for entry, word in sure if entry.position is None):
            self._heard[steps(word.start, word.end)] = True
        self._steps_per_letter = self._voiced(word for _, word in sure) / max(_letters(w.text for _, w in sure), 1)

    def _voiced(self, words: Iterable[ScoredWord]) -> int:
        """Return how many 10 ms steps inside these words the voice detector marks as speech."""
        return sum(int(self._is_voice[steps(word.start, word.end)].sum()) for word in words)

    def _letters_at(self, positions: Iterable[int]) -> int:
        return _letters(self._transcript[at][1] for at in positions)

    def _fills_a_gap(self, run: list[ScoredWord]) -> bool:
        """Return whether the words cover speech in which Whisper hears no other words, as with a sung "ooh"."""
        voiced, other = self._voiced(run), sum(self._heard[steps(word.start, word.end)].sum() for word in run)
        return bool(voiced >= _MIN_HELD_STEPS * _letters(word.text for word in run) and other < 0.2 * voiced)

    def _score(self, timed: Sequence[TimedWord]) -> float:
        """Count the transcript's letters that seem to be where they were spoken. A lost word counts in part.

        A word that seems unspoken counts for nothing if it mostly overlaps other words that Whisper heard.
        """
        total = 0.0
        for word in (word for entry, word in timed if entry.position is not None):
            under = self._heard[steps(word.start, word.end)]
            if word.confidence >= UNSPOKEN or 2 * under.sum() <= len(under):
                total += min(max(word.confidence / _LOST, 0.4), 1) * len(word.text)
        return total

    def _lost_and_free(
        self, timed: list[TimedWord], positions: range, span: slice, margin: int
    ) -> tuple[list[int], int]:
        """Return the positions of the unplaced or doubtful words, and how many voiced steps no other word covers.

        The `margin` words on each side count as doubtful too, as they may have absorbed the missing words' speech.
        """
        sure = {entry.position: word for entry, word in timed if word.confidence > DOUBTFUL}
        doubtful = {at + step for at in positions if at not in sure for step in range(-margin, margin + 1)}
        sure = {at: word for at, word in sure.items() if at not in doubtful}
        free = int(self._is_voice[span].sum()) - self._voiced(sure[at] for at in positions if at in sure)
        return [at for at in positions if at not in sure], free

    def _align_first_of(
        self, lost: list[int], positions: range, free: int, windows: list[Window]
    ) -> list[TimedWord] | None:
        """Align `positions`, keeping only as many leading words of `lost` as fit into `free` voiced steps.

        If the last of those seem unspoken, drop them and align again. Return None if none fits.
        """

        def with_first(count: int) -> list[TimedWord] | None:
            return force_align(self._runner, windows, self._transcript, sorted(set(positions) - set(lost[count:])))

        count = bisect.bisect(np.cumsum([self._letters_at([at]) for at in lost]) * self._steps_per_letter, 1.1 * free)
        if not count or not (timed := with_first(count)):
            return None
        spoken = {entry.position for entry, word in timed if word.confidence >= UNSPOKEN}
        fewer = max((index for index, at in enumerate(lost[:count], 1) if at in spoken), default=0)
        return with_first(fewer) if 0 < fewer < count else timed

    def _try_all_words(
        self, timed: list[TimedWord], positions: range, span: slice, windows: list[Window]
    ) -> list[TimedWord]:
        """Return the better of `timed` and a forced alignment of all of `positions`."""
        if _FAST * self._letters_at(positions) > self._is_voice[span].sum():
            return timed
        new = force_align(self._runner, windows, self._transcript, positions, self._fills_a_gap)
        return new if new and self._score(new) > self._score(timed) + _MIN_GAIN else timed

    def _try_some_words(
        self, timed: list[TimedWord], positions: range, span: slice, windows: list[Window]
    ) -> list[TimedWord]:
        """If the lost words cannot all fit the unexplained speech, retry with the first few, then with the last few.

        Return the best result. Unspoken text disturbs the attention of its neighbours, so dropping it can recover them.
        """
        lost, free = self._lost_and_free(timed, positions, span, margin=0)
        if free >= _MIN_FREE_STEPS and self._letters_at(lost) * self._steps_per_letter > 1.3 * free:
            for order in (lost, lost[::-1]):
                new = self._align_first_of(order, positions, free, windows)
                timed = new if new and _found_letters(new) > _found_letters(timed) + _MIN_FOUND_GAIN else timed
        return timed

    def _fits_the_voice(self, timed: list[TimedWord], positions: range, span: slice) -> bool:
        """Return whether the lost words are few, and would fill the unexplained speech at a usual speaking rate."""
        for margin in (0, 2):
            lost, free = self._lost_and_free(timed, positions, span, margin)
            if len(lost) <= _MAX_TRUSTED and _FAST <= free / self._letters_at(lost) <= _SLOW:
                return True
        return False

    def realign(
        self, timed: list[TimedWord], positions: range, start: float, end: float, beside: Sequence[ScoredWord]
    ) -> list[TimedWord]:
        """Return the best alignment of the stretch from `start` to `end` seconds, which should hold `positions`.

        `timed` is its present alignment, and `beside` has the anchors on either side, if there are any.
        """
        span, runs = steps(start, end), itertools.groupby(word.confidence < _LOST for _, word in timed)
        longest = max((len(list(run)) for is_lost, run in runs if is_lost), default=0)
        faulty = longest >= 3 or ((longest or _count_unplaced(timed, positions)) and self._unexplained[span].any())
        if not (faulty and positions and end - start >= 0.2):
            return timed
        windows = split_windows(self._runner.recording.samples, Window(round(start * RATE), round(end * RATE)))
        timed = self._try_all_words(timed, positions, span, windows)
        if beside and _count_unplaced(timed, positions):
            timed = self._try_some_words(timed, positions, span, windows)
        # In heavy noise Whisper invents phrases, so we trust the transcript if its length matches the speech.
        may_be_noisy = not beside or any(word.noisy for word in beside)
        if may_be_noisy and _count_unplaced(timed, positions) and self._fits_the_voice(timed, positions, span):
            new = force_align(self._runner, windows, self._transcript, positions, lambda run: True)
            if new and (beside or new[0][1].noisy):
                return new
        return timed


def _count_unplaced(timed: Sequence[TimedWord], positions: range) -> int:
    return len(positions) - sum(entry.position is not None for entry, _ in timed)


def _found_letters(timed: Sequence[TimedWord]) -> int:
    """Count the transcript's letters that are not lost.

    This scores a stretch that is known to hold unspoken text, where `_score` would reward placing that text.
    """
    return _letters(word.text for entry, word in timed if entry.position is not None and word.confidence > _LOST)


def realign_lost_text(
    runner: BatchRunner, timed: list[TimedWord], transcript: WordList, voice: np.ndarray
) -> list[TimedWord]:
    """Realign each stretch that has three lost words in a row, or both lost words and unexplained speech."""
    # Each anchor's index in `timed`, position in the transcript, start and end. The recording's two ends count too.
    points = [
        (at, timed[at][0].position or 0, timed[at][1].start, timed[at][1].end) for at in _anchors(timed, transcript)
    ]
    points = [(-1, -1, 0, 0), *points, (len(timed), len(transcript), len(runner.recording.samples) / RATE, 0)]
    realigner, result = _Realigner(runner, timed, transcript, voice), list[TimedWord]()
    for (left, first, _, start), (right, after, end, _) in itertools.pairwise(points):
        beside = [timed[at][1] for at in (left, right) if 0 <= at < len(timed)]
        result += realigner.realign(timed[left + 1 : right], range(first + 1, after), start, end, beside)
        result += timed[right : right + 1]
    return result
