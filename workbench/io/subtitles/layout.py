"""Breaks timed words into captions that are easy to read."""

import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..text import has_sound, is_sentence_break, split, trailing_punctuation
from ..word import Word, join_words


class Run(NamedTuple):
    """Holds a piece of a caption's text that has one style."""

    text: str
    word: Word | None = None  # the word that begins at this run, if any
    styles: str = ""  # any of "b", "i" and "u"


class Caption(NamedTuple):
    start: float
    end: float
    runs: list[Run]

    @property
    def lines(self) -> list[str]:
        return [line.strip() for line in "".join(run.text for run in self.runs).split("\n") if line.strip()]


MAX_COLUMNS = 42  # per line; a CJK character takes two
_MAX_SECONDS, MIN_SECONDS = 7.0, 1.0  # seconds on screen
_MAX_PAUSE = 0.7  # a longer pause, in seconds, always ends a cue
_MAX_UNPLACED = 2  # a longer run of unplaced words was not spoken, and is left out


def with_min_duration(start: float, end: float) -> tuple[float, float]:
    """Return the times, moved to 0 or later and at least 20 ms apart, even if that overlaps the next cue.

    Players skip a cue of no length, and some formats round to 10 ms.
    """
    return max(start, 0), max(end, max(start, 0) + 0.02)


def _width(text: str) -> int:
    """Return the columns that the text takes on screen."""
    if text.isascii():
        return len(text)
    visible = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in visible)


def _break_cost(word: Word, following: Word) -> float:
    """Return the cost of a break between two words. It is negative after a sentence, so that each gets its own cue."""
    stop = trailing_punctuation(word.text)
    if is_sentence_break(word.text, following.text):
        return -1.5
    return (0.3 if stop or word.text[-1] in "—–…" else 3.0) * (0.3 if following.start - word.end > 0.2 else 1)


def _wrap(words: Sequence[Word]) -> list[Sequence[Word]]:
    """Return the words as one line, or as two balanced lines if that makes them fit."""
    if len(words) == 1 or _width(join_words(words)) <= MAX_COLUMNS:
        return [words]
    choices = []
    for at in range(1, len(words)):
        lines = [join_words(words[:at]), join_words(words[at:])]
        if (widest := max(map(_width, lines))) <= MAX_COLUMNS:
            choices.append((widest + 3 * max(_break_cost(words[at - 1], words[at]), 0), at))
    return [words[: min(choices)[1]], words[min(choices)[1] :]] if choices else [words]


def _phrases(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Yield the words to show, split at long pauses. An unplaced word in such a pause stays with its sentence."""
    phrase: list[Word] = []
    placed_end = 0  # the phrase's length up to its last placed word
    for placed, run in itertools.groupby(words, lambda word: word.placed):
        these = list(run)
        for word in these if placed or len(these) <= _MAX_UNPLACED else []:
            if placed and placed_end and word.start - phrase[placed_end - 1].end > _MAX_PAUSE:
                at = placed_end if trailing_punctuation(phrase[placed_end - 1].text) else len(phrase)
                yield phrase[:at]
                phrase = phrase[at:]
            phrase.append(word)
            placed_end = len(phrase) if placed else placed_end
    if placed_end:
        yield phrase


def _split_phrase(words: Sequence[Word]) -> list[Sequence[Word]]:
    """Split a phrase into cues by dynamic programming. Each cue costs 1 (more if short), plus the cost of its break."""
    edges = list(itertools.accumulate((_width(word.text) + word.spaced for word in words), initial=0))
    costs, starts = [0.0] + [math.inf] * len(words), [0] * (len(words) + 1)
    for first in range(len(words)):
        cost = costs[first] + 1 + (_break_cost(words[first - 1], words[first]) if first else 0)
        line, lines, began = first, 1, math.inf
        for last in range(first, len(words)):
            began = min(began, words[last].start if words[last].placed else math.inf)
            while edges[last + 1] - edges[line] - words[line].spaced > MAX_COLUMNS and lines < 3:
                line, lines = last, lines + 1
            if last > first and (lines > 2 or words[last].end - began > _MAX_SECONDS):
                break
            total = cost + 2 * max(1 - (edges[last + 1] - edges[first]) / 20, 0) + 100 * (began == math.inf)
            if total < costs[last + 1]:
                costs[last + 1], starts[last + 1] = total, first
    cuts = [len(words)]
    while cuts[-1]:
        cuts.append(starts[cuts[-1]])
    return [words[first:after] for first, after in itertools.pairwise(reversed(cuts))]


def _captions(parts: Sequence[list[Sequence[Word]]]) -> list[Caption]:
    """Make a caption from each list of lines. A short one is extended to MIN_SECONDS, as far as the next allows."""
    captions = []
    for lines in parts:
        words, runs = [word for line in lines for word in line], list[Run]()
        for line in lines:
            for at, word in enumerate(line):
                runs += Run(" " * word.spaced if at else "\n" * bool(runs)), Run(word.text, word)
        timed = [word for word in words if word.placed] or words
        captions.append(Caption(timed[0].start, timed[-1].end, runs))
    limits = [caption.start for caption in captions[1:]] + [math.inf]
    return [
        Caption(*with_min_duration(start, max(end, min(start + MIN_SECONDS, limit))), runs)
        for (start, end, runs), limit in zip(captions, limits, strict=False)
    ]


def make_captions(words: Sequence[Word]) -> list[Caption]:
    """Break the words into captions of at most two lines."""
    return _captions([_wrap(part) for phrase in _phrases(words) for part in _split_phrase(phrase)])


def is_verse(text: str) -> bool:
    """Return whether the text has several lines that could each be a caption, as lyrics have."""
    lines = text.strip().splitlines()
    return len(lines) > 1 and all(_width(line) <= 2 * MAX_COLUMNS for line in lines)


def verse_captions(text: str, words: Sequence[Word]) -> list[Caption]:
    """Make a caption for each line of `text` that was spoken. `words` are the timed words of that text."""
    counts = itertools.accumulate(
        (sum(has_sound(word) for _, word in split(line)) for line in text.splitlines()), initial=0
    )
    lines = (words[first:after] for first, after in itertools.pairwise(counts))
    return _captions([[line] for line in lines if any(word.placed for word in line)])
