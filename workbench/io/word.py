"""Defines the parts of an alignment: words, their letters, and speech that the text lacks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

DOUBTFUL = 0.5  # the confidence under which a word is flagged
UNSPOKEN = 0.1  # below this confidence, a word was probably not spoken there


class Interval(NamedTuple):
    """Holds a letter or a stretch of speech, with its times in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True, kw_only=True)
class Word:
    """Holds a word and its times in seconds. If no time was found for it, it is not `placed`, and has confidence 0."""

    text: str
    start: float
    end: float
    confidence: float
    placed: bool
    spaced: bool = True  # whether white space precedes it. False inside Chinese text, or after a dash
    letters: tuple[Interval, ...] = ()  # together they span the word; empty if the method does not time letters


AnyWord = TypeVar("AnyWord", bound=Word)


def collapse_unplaced(words: Sequence[AnyWord]) -> list[AnyWord]:
    """Give each unplaced word zero duration, at the end of the previous placed word, so that times stay monotonic."""
    ordered, end = [], next((word.start for word in words if word.placed), 0.0)
    for word in words:
        end = word.end if word.placed else end
        ordered.append(word if word.placed else replace(word, start=end, end=end, letters=()))
    return ordered


def split_between(words: Sequence[AnyWord], is_break: Callable[[Word, Word], object]) -> list[Sequence[AnyWord]]:
    """Split the words into runs, between each two neighbours for which `is_break` is true."""
    breaks = [at for at, pair in enumerate(itertools.pairwise(words), 1) if is_break(*pair)]
    return [words[first:after] for first, after in itertools.pairwise([0, *breaks, len(words)])] if words else []


def join_words(words: Sequence[Word]) -> str:
    """Return the words as one string, with a space wherever the text had white space."""
    return "".join(" " * word.spaced + word.text for word in words).lstrip(" ")
