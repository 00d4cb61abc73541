"""SubRip and WebVTT, in and out. A word that looks like markup stays a word."""

import html
import itertools
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import regex

from .text import FULL_STOP, stop_after
from .word import Word, joined

# SubRip has no escapes. An invisible word joiner breaks up whatever a player would take for a tag, a code or a time.
_JOINER = "\u2060"
_LIKE_MARKUP = regex.compile(r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=#?\w+;)|(?<=\d:\d\d:)(?=\d\d[,.]\d)")
_SRT_MARKUP = regex.compile(r"(?i)</?(?:[bius]|font|br)\b[^<>]*>|\{\\[^{}]*\}")
_VTT_MARKUP = regex.compile(r"<rt\b.*?</(?:rt|ruby)>|</?\w[^<>]*>")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def _plain(lines: Iterable[str], markup: regex.Pattern) -> str:
    text = markup.sub(lambda tag: " " * tag[0].lower().startswith(("<br", "<v")), "\n".join(lines))
    return regex.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text).replace(_JOINER, "")


def words_of_srt(text: str, name: str) -> str:
    import srt

    try:
        cues = sorted(srt.parse(regex.sub(r"(?m)^[ \t]+|[ \t]+$", "", text)), key=lambda cue: cue.start)
    except (srt.SRTParseError, srt.TimestampParseError, OverflowError) as error:
        raise ValueError(f"{name} is not valid SubRip: a cue's number or times are malformed") from error
    for cue in cues:  # the parser takes a cue whose times are malformed for more text
        if found := regex.search(r"(?m)^\d+:\d+\S* *-+> *\d+:\d.*|^\d+\n\d+:\d\d(:[\d,]*)? ?-*\Z", cue.content):
            raise ValueError(f"{name} is not valid SubRip: the times {found[0].splitlines()[-1]!r} are malformed")
    return _plain((cue.content for cue in cues), _SRT_MARKUP)


def words_of_vtt(text: str, name: str) -> str:
    import webvtt

    # The parser, like a browser, would drop what it does not understand, and words would be lost unseen.
    blocks = [block.strip() for block in regex.split(r"\n{2,}", text)]
    spoken = [block for block in blocks[1:] if block and not regex.match(r"(NOTE|STYLE|REGION)\b", block)]
    if stray := next((block for block in spoken if "-->" not in block), None):
        raise ValueError(f"{name} is not valid WebVTT: {stray[:40]!r} is in no cue")
    try:
        cues = sorted(webvtt.from_string(text).captions, key=lambda cue: cue.start_time.to_tuple())
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise ValueError(f"{name} is not valid WebVTT ({error})") from error
    if sum(bool(cue.lines) for cue in cues) < sum(
        len(regex.findall(r"(?m)^.*-->.*\n(?!.*-->).", block)) for block in spoken
    ):
        raise ValueError(f"{name} is not valid WebVTT: a cue's times are malformed")
    lines = [line for cue in cues for line in _plain(cue.lines, _VTT_MARKUP).splitlines() if line.strip()]
    if regex.search(r"<[\d:.]+><c>", text):  # captions that roll, as YouTube's do, repeat each line
        lines = [line for line, _ in itertools.groupby(map(str.strip, lines))]
    return "\n".join(lines)


def as_srt(cues: Sequence[Cue]) -> str:
    import srt

    def entry(number: int, cue: Cue) -> srt.Subtitle:
        start, end = (timedelta(milliseconds=round(1000 * time)) for time in (cue.start, cue.end))
        text = _LIKE_MARKUP.sub(_JOINER, "\n".join(cue.lines))
        return srt.Subtitle(number, start, end, regex.sub(r"(?<=\n\d+)$", _JOINER, text))  # not the next cue's number

    return srt.compose(itertools.starmap(entry, enumerate(cues, 1)), reindex=False)


def as_vtt(cues: Sequence[Cue]) -> str:
    import webvtt

    def stamp(time: float) -> str:
        minutes, milliseconds = divmod(round(1000 * time), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

    escaped = ([html.escape(line, quote=False) for line in cue.lines] for cue in cues)
    captions = [webvtt.Caption(stamp(cue.start), stamp(cue.end), text) for cue, text in zip(cues, escaped, strict=True)]
    return webvtt.WebVTT(captions=captions).content


WIDTH = 42  # columns of a line; a Chinese character takes two
_LONGEST, _SHORTEST = 7.0, 1.0  # seconds on screen
_PAUSE = 0.7  # seconds, across which no cue goes
_SLIP = 2  # a longer run of words that were not placed was not said, and is not shown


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
