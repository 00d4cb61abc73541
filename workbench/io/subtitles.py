"""Reads and writes SubRip and WebVTT through pysubs2, and breaks timed words into readable cues."""

import html
import itertools
import math
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from .text import SENTENCE_END, trailing_punctuation
from .word import Word, join_words

# SubRip has no escapes, so an invisible word joiner breaks up anything that a player would read as markup or a time.
_JOINER = "\u2060"
_LIKE_MARKUP = regex.compile(r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=#?\w+;)|(?<=\d:\d\d:)(?=\d\d[,.]\d)")
_MARKUP = {
    "srt": regex.compile(r"(?i)</?(?:[bius]|font|br)\b[^<>\n]*>|\{\\[^{}\n]*\}"),
    "vtt": regex.compile(r"<rt\b.*?</(?:rt|ruby)>|</?\w[^<>\n]*>"),
}
_TIMING_LINE = regex.compile(r"(?m)^(?:\d+:\d\S* *-+>|.*--> *\d+:\d\d)|^\d+\n\d+:\d\d(?::[\d,]*)? ?-*\Z")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


MAX_COLUMNS = 42  # per line; a CJK character takes two
_MAX_SECONDS, _MIN_SECONDS = 7.0, 1.0  # seconds on screen
_MAX_PAUSE = 0.7  # a longer pause, in seconds, always ends a cue
_MAX_UNPLACED = 2  # a longer run of unplaced words was not spoken, and is left out


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in visible)


def _break_cost(word: Word, following: Word) -> float:
    """The cost of breaking between two words. It is negative after a sentence, so that each gets its own cue."""
    stop = trailing_punctuation(word.text)
    if SENTENCE_END.match(stop) and not following.text[0].islower() and (stop != "." or len(word.text) > 3):
        return -1.5
    return (0.3 if stop or word.text[-1] in "—–…" else 3.0) * (0.3 if following.start - word.end > 0.2 else 1)


def _wrap(words: Sequence[Word]) -> list[str] | None:
    """One or two balanced lines, or None if the words do not fit. A single word always fits."""
    if len(words) == 1 or _width(join_words(words)) <= MAX_COLUMNS:
        return [join_words(words)]
    choices = []
    for at in range(1, len(words)):
        lines = [join_words(words[:at]), join_words(words[at:])]
        if (widest := max(map(_width, lines))) <= MAX_COLUMNS:
            choices.append((widest + 3 * max(_break_cost(words[at - 1], words[at]), 0), lines))
    return min(choices)[1] if choices else None


def _phrases(words: Sequence[Word]) -> Iterator[list[Word]]:
    """The words to show, split at long pauses. An unplaced word in such a pause stays with its sentence."""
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


def make_cues(words: Sequence[Word]) -> list[Cue]:
    """A short cue is extended to the minimum duration, as far as the next cue allows."""
    cues = []
    for part in (part for phrase in _phrases(words) for part in _split_phrase(phrase)):
        timed = [word for word in part if word.placed] or part
        cues.append(Cue(timed[0].start, timed[-1].end, _wrap(part) or [join_words(part)]))
    limits = [cue.start for cue in cues[1:]] + [math.inf]
    return [
        cue._replace(end=max(cue.end, min(cue.start + _MIN_SECONDS, limit)))
        for cue, limit in zip(cues, limits, strict=False)
    ]


def format_subtitles(words: Sequence[Word], kind: str) -> str:
    """The contents of an "srt" or "vtt" file, in which a word that looks like markup stays text."""
    import pysubs2

    subtitles = pysubs2.SSAFile()
    for start, end, lines in make_cues(words):
        text = "\n".join(lines)
        if kind == "srt":  # a last line of digits would be read as the next cue's number
            text = regex.sub(r"(?<=\n\d+)$", _JOINER, _LIKE_MARKUP.sub(_JOINER, text))
        else:  # pysubs2 would interpret \N and \h
            text = html.escape(text, quote=False).replace("\\", "\\" + _JOINER)
        subtitles.append(pysubs2.SSAEvent(round(1000 * start), round(1000 * end), text))
    return subtitles.to_string(kind, keep_ssa_tags=True)


def subtitle_text(source: str, kind: str, name: str) -> str:
    """The spoken text of an "srt" or "vtt" file, in time order. `name` is for error messages."""
    import pysubs2

    # pysubs2 parses WebVTT as SubRip: it would take comments and cue identifiers for speech, and inline timestamps for
    # new cues. It also drops a cue's last line if that is a number, so every cue must be followed by one.
    text = _MARKUP[kind].sub(lambda tag: " " * tag[0].lower().startswith(("<br", "<v")), source)
    if kind == "vtt":
        text = regex.sub(r"\n\n(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*", "", text)
        text = regex.sub(r"\n[ \t]*\n(?:(?!.*-->).+\n)?(?=.*-->)", "\n\n0\n", text)
    with warnings.catch_warnings(action="ignore"):  # about malformed times, which are an error below
        cues = pysubs2.SSAFile.from_string(text.replace("\\", "&#92;") + "\n\n0", kind, keep_html_tags=True)
    if len(_TIMING_LINE.findall(text)) > len(cues):
        raise ValueError(f"{name} is not valid {'SubRip' if kind == 'srt' else 'WebVTT'}: a cue's times are malformed")
    in_order = sorted(cues, key=lambda cue: cue.start)
    lines = [line.strip() for cue in in_order for line in cue.text.split("\\N") if line.strip()]
    if regex.search(r"<[\d:.]+><c>", source):  # roll-up captions, such as YouTube's, repeat each line
        lines = [line for line, _ in itertools.groupby(lines)]
    return regex.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), "\n".join(lines)).replace(_JOINER, "")
