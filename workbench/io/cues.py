"""Breaks timed words into subtitles: at pauses and punctuation, in at most two lines of a readable length."""

import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .text import FULL_STOP, stop_after
from .word import Word, joined

WIDTH = 42  # columns of a line; a Chinese character takes two
_LONGEST, _SHORTEST = 7.0, 1.0  # seconds on screen
_PAUSE = 0.7  # seconds, across which no cue goes
_SLIP = 2  # a longer run of words that were not placed was not said, and is not shown


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in visible)


def _awkwardness(word: Word, following: Word) -> float:
    """Of a break between two words. It is below zero after a sentence, so that one gets a cue to itself."""
    stop = stop_after(word.text)
    if FULL_STOP.match(stop) and not following.text[0].islower() and (stop != "." or len(word.text) > 3):
        return -1.5
    return (0.3 if stop or word.text[-1] in "—–…" else 3.0) * (0.3 if following.start - word.end > 0.2 else 1)


def _lines(words: Sequence[Word]) -> list[str] | None:
    """None if they do not fit. A single word always does."""
    if len(words) == 1 or _width(joined(words)) <= WIDTH:
        return [joined(words)]
    choices = []
    for at in range(1, len(words)):
        lines = [joined(words[:at]), joined(words[at:])]
        if (widest := max(map(_width, lines))) <= WIDTH:
            choices.append((widest + 3 * max(_awkwardness(words[at - 1], words[at]), 0), lines))
    return min(choices)[1] if choices else None


def _phrases(words: Sequence[Word]) -> Iterator[list[Word]]:
    """What is shown, cut at long pauses. Words with no time in such a pause stay with their sentence."""
    phrase: list[Word] = []
    said = 0  # how many of its words lead up to its last placed one
    for placed, run in itertools.groupby(words, lambda word: word.placed):
        these = list(run)
        for word in these if placed or len(these) <= _SLIP else []:
            if placed and said and word.start - phrase[said - 1].end > _PAUSE:
                at = said if stop_after(phrase[said - 1].text) else len(phrase)
                yield phrase[:at]
                phrase = phrase[at:]
            phrase.append(word)
            said = len(phrase) if placed else said
    if said:
        yield phrase


def _broken(words: Sequence[Word]) -> list[Sequence[Word]]:
    """The cheapest way to cut a phrase. Each cue costs 1, more if it is short, and each break its awkwardness."""
    edges = list(itertools.accumulate((_width(word.text) + word.spaced for word in words), initial=0))
    costs, starts = [0.0] + [math.inf] * len(words), [0] * (len(words) + 1)
    for first in range(len(words)):
        cost = costs[first] + 1 + (_awkwardness(words[first - 1], words[first]) if first else 0)
        line, lines, began = first, 1, math.inf
        for last in range(first, len(words)):
            began = min(began, words[last].start if words[last].placed else math.inf)
            while edges[last + 1] - edges[line] - words[line].spaced > WIDTH and lines < 3:
                line, lines = last, lines + 1
            if last > first and (lines > 2 or words[last].end - began > _LONGEST):
                break
            total = cost + 2 * max(1 - (edges[last + 1] - edges[first]) / 20, 0) + 100 * (began == math.inf)
            if total < costs[last + 1]:
                costs[last + 1], starts[last + 1] = total, first
    cuts = [len(words)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return [words[first:after] for first, after in itertools.pairwise(reversed(cuts))]


def cues_of(words: Sequence[Word]) -> list[Cue]:
    """A short cue lingers, if there is room before the next."""
    cues = []
    for part in (part for phrase in _phrases(words) for part in _broken(phrase)):
        timed = [word for word in part if word.placed] or part
        cues.append(Cue(timed[0].start, timed[-1].end, _lines(part) or [joined(part)]))
    limits = [cue.start for cue in cues[1:]] + [math.inf]
    return [
        cue._replace(end=max(cue.end, min(cue.start + _SHORTEST, limit)))
        for cue, limit in zip(cues, limits, strict=False)
    ]
