"""SubRip and WebVTT, in and out. A word that looks like markup stays a word."""

import html
import itertools
from collections.abc import Iterable, Sequence
from datetime import timedelta

import regex

from .cues import Cue

# SubRip has no escapes. An invisible word joiner breaks up whatever a player would take for a tag, a code or a time.
_JOINER = "\u2060"
_LIKE_MARKUP = regex.compile(r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=#?\w+;)|(?<=\d:\d\d:)(?=\d\d[,.]\d)")
_SRT_MARKUP = regex.compile(r"(?i)</?(?:[bius]|font|br)\b[^<>]*>|\{\\[^{}]*\}")
_VTT_MARKUP = regex.compile(r"<rt\b.*?</(?:rt|ruby)>|</?\w[^<>]*>")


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
