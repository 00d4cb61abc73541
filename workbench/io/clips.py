"""Chooses where to cut an aligned recording into the clips of a speech data set."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .result import Alignment, transcript_of
from .text import is_sentence_break, trailing_punctuation
from .word import Word, join_words

_MIN_PAUSE = 0.08  # seconds. A shorter gap is the closure of a consonant
_MARGIN = 0.2  # seconds of the pause that a clip keeps at each end
_LONG_PAUSE = 1.5  # seconds. A pause inside a clip adds to the clip's cost by as much as it exceeds this
# The costs of a cut after a sentence, after a comma and elsewhere. Each second of speech that is left out costs 1.
_SENTENCE, _COMMA, _ELSEWHERE = -0.1, 0.4, 1.5


class Clip(NamedTuple):
    """Holds a stretch of the recording, in seconds, and the words that are said in it."""

    start: float
    end: float
    words: list[Word]
    left_out: str = ""  # why it is left out of the data set; empty if it is kept
    confidence: float | None = None  # the probability that its text is what is said; None if it was not checked

    @property
    def text(self) -> str:
        return join_words(self.words)


class _Phrase(NamedTuple):
    """Holds the speech between two pauses. `fault` says why no clip may include it, or is empty."""

    start: float
    end: float
    words: list[Word]
    fault: str


def _phrases(alignment: Alignment) -> list[_Phrase]:
    """Group the words and the untranscribed speech into phrases, in order of time."""
    source, every = transcript_of(alignment)
    silent, items = source.subtitles.silent if source else set(), list[_Phrase]()
    words = [word for at, word in enumerate(every) if at not in silent]
    for at, word in enumerate(words):
        start = word.start
        if not word.placed and at and items[-1].words[-1].placed and is_sentence_break(words[at - 1].text, word.text):
            start = math.nextafter(start + _MIN_PAUSE, math.inf)  # start a phrase, to keep the previous sentence
        elif not word.placed and at:
            start = items[-1].end
        items.append(
            _Phrase(start, max(start, word.end), [word], "" if word.placed else f"{word.text!r} was not found")
        )
    items += [_Phrase(start, end, [], f"the text lacks {text!r}") for text, start, end in alignment.untranscribed]
    phrases: list[_Phrase] = []
    for item in sorted(items, key=lambda item: item.start):
        if not phrases or item.start - phrases[-1].end >= _MIN_PAUSE:
            phrases.append(item)
        else:
            (last := phrases[-1]).words.extend(item.words)
            phrases[-1] = last._replace(end=max(last.end, item.end), fault=last.fault or item.fault)
    return phrases


def _cut_cost(before: Sequence[Word], after: Sequence[Word]) -> float:
    """Return the cost of a cut between those two runs of words."""
    if before and is_sentence_break(before[-1].text, after[0].text if after else ""):
        return _SENTENCE
    mark = trailing_punctuation(before[-1].text) if before else ","
    return _COMMA if mark and mark != "." else _ELSEWHERE


def cut(alignment: Alignment, shortest: float, longest: float) -> list[Clip]:
    """Divide all of the speech into clips of `shortest` to `longest` seconds, and clips that are left out.

    Dynamic programming over the pauses finds the cheapest cuts. The clips are returned in order.
    """
    phrases = _phrases(alignment)
    middles = [(one.end + other.start) / 2 for one, other in itertools.pairwise(phrases)]
    starts = [max(each.start - _MARGIN, limit) for each, limit in zip(phrases, [0, *middles], strict=False)]
    ends = [
        min(each.end + _MARGIN, limit) for each, limit in zip(phrases, [*middles, alignment.duration], strict=False)
    ]
    cuts = [0, *(_cut_cost(one.words, other.words) for one, other in itertools.pairwise(phrases)), 0]
    # costs[n] is the lowest cost of the first n phrases. firsts[n] is the phrase at which their last clip begins, or
    # None if their last phrase is left out.
    costs, firsts = [0.0], list[int | None]([None])
    for last in range(len(phrases)):
        best: tuple[float, int | None] = (costs[-1] + ends[last] - starts[last], None)
        pauses = 0.0
        for first in range(last, -1, -1):
            if phrases[first].fault or (length := round(ends[last], 3) - round(starts[first], 3)) > longest:
                break
            total = costs[first] + pauses + cuts[first] + cuts[last + 1]
            best = (total, first) if length >= shortest and total < best[0] else best
            pauses += max(phrases[first].start - phrases[first - 1].end - _LONG_PAUSE, 0)
        costs.append(best[0])
        firsts.append(best[1])
    clips, after = [], len(phrases)
    while after:
        reason, begins = "", firsts[after]
        if begins is None:
            begins, length = after - 1, ends[after - 1] - starts[after - 1]
            reason = f"under {shortest:g} s" if length < shortest else "a scrap of a sentence"
            reason = phrases[begins].fault or (f"no pause in over {longest:g} s" if length > longest else reason)
        words = [word for phrase in phrases[begins:after] for word in phrase.words]
        clips.append(Clip(round(starts[begins], 3), round(ends[after - 1], 3), words, reason))
        after = begins
    return clips[::-1]
