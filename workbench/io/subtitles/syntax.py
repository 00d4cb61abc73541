"""Where each subtitle format has its times, its text and its tags.

Subtitle libraries drop what they do not model, such as WebVTT's positions and styles. To give a file back unchanged but
for its times, we keep its text, and only locate things in it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

Span = tuple[int, int]  # of characters in the file

_TIME = r"-?\d{1,4}(?: ?[:：] ?\d{1,3}){1,3}(?: ?[,.，] ?\d{1,9})?"
_BLANK = r"[ \t\p{Cf}]*+"  # right-to-left text has direction marks anywhere
_ARROW = r"[ \t]*[-–—]+ ?(?:>|&gt;|→)[ \t]*"
_RANGE = regex.compile(rf"(?m)^{_BLANK}(?<start>{_TIME}){_ARROW}(?<end>{_TIME})(?![\d:]).*\n?")
_BROKEN_RANGE = regex.compile(r"(?m)^(?:\d+:\d\S{0,20} *-+>|.*--> *\d+:\d\d)|^\d+\n\d+:\d\d(?::[\d,]*)? ?-*\Z")
_SBV_RANGE = regex.compile(r"(?m)^(?<start>\d+:\d\d:\d\d\.\d+), ?(?<end>\d+:\d\d:\d\d\.\d+)[ \t]*$\n?")
_LRC_TIME = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
# A line with no time goes with the one before, as in an interview that has a time for each turn.
_LRC_LINE = regex.compile(
    rf"(?m)^{_BLANK}(?:\[(?<start>{_LRC_TIME})\][ \t]*)+(?<text>.*(?:\n++(?!{_BLANK}\[(?:\d+:|[\p{{L}}#]+:.*\]$)).+)*)"
)
_HTML = r"(?i:</? ?(?:[bius]|font|br|span)\b[^<>\n]{0,200}>)"
_OVERRIDE = r"\{\\[^{}\n]{0,500}\}"


class Block(NamedTuple):
    """One cue, as it lies in the file."""

    start: Span
    end: Span | None  # LRC has none
    text: Span


def seconds(written: str) -> float:
    """
    >>> seconds("1:00:02,5"), seconds("01:02"), seconds("00:00:01:250")
    (3602.5, 62.0, 1.25)
    """
    parts = regex.findall(r"\d+", written)
    fraction = parts.pop() if len(parts) == 4 or regex.search("[,.，]", written) else "0"
    whole = sum(int(part) * 60**place for place, part in enumerate(reversed(parts)))
    return (whole + int(fraction) / 10 ** len(fraction)) * (-1 if written.startswith("-") else 1)


def _clock(pattern: str, per_second: int) -> Callable[[float], str]:
    def write(time: float) -> str:
        whole, fraction = divmod(round(max(time, 0) * per_second), per_second)
        return pattern.format(h=whole // 3600, m=whole // 60 % 60, minutes=whole // 60, s=whole % 60, f=fraction)

    return write


def _between_ranges(source: str, ranges: regex.Pattern[str], trailer: str) -> Iterator[Block]:
    """A cue's text runs to the next cue's times, less the `trailer` that belongs to that cue."""
    found: list[regex.Match[str]] = []
    for each in ranges.finditer(source):
        # "9:00 -> 10:30" is text, unless it stands where only times can.
        is_short = regex.fullmatch(r"\d+:\d+", each["start"])
        if not (
            is_short
            and found
            and not regex.match(r"(?r)\n\d*[ \t]*\n", source, pos=found[-1].end() - 1, endpos=each.start())
        ):
            found.append(each)
    for this, following in zip(found, [*found[1:], None], strict=False):
        stop = following.start() if following else len(source)
        if following and (extra := regex.match(f"(?r){trailer}", source, pos=this.end() - 1, endpos=stop)):
            stop = max(extra.start(), this.end())
        yield Block(this.span("start"), this.span("end"), (this.end(), stop))


def _subrip(source: str) -> Iterator[Block]:
    if len(_BROKEN_RANGE.findall(_RANGE.sub("\n", source + "\n" * source.endswith("\n")))):
        raise ValueError("a cue's times are malformed")
    numbered = bool(
        regex.match(rf"\s*+{_BLANK}\d+{_BLANK}\n", source)
    )  # or else a number above the times is the last line of a cue
    return _between_ranges(source, _RANGE, r"\n[ \t\p{Cf}]*\d+[\s\p{Cf}]*" if numbered else r"\n\n\d+\s*")


def _webvtt(source: str) -> Iterator[Block]:
    for start, end, (first, stop) in _subrip(source):
        # The next cue's identifier, a comment or a style is a block that is not speech.
        other = regex.compile(r"\n[ \t]*\n(?:(?:NOTE|STYLE|REGION)\b|.+\n\Z)").search(source, first - 1, stop)
        is_last = stop == len(source) and other and not regex.match(r"\s*(?:NOTE|STYLE|REGION)\b", other[0])
        yield Block(start, end, (first, max(other.start(), first) if other and not is_last else stop))


def _lrc(source: str) -> Iterator[Block]:
    """A line with several times is sung several times."""
    return (
        Block(start, None, line.span("text")) for line in _LRC_LINE.finditer(source) for start in line.spans("start")
    )


def _substation(source: str) -> Iterator[Block]:
    declared = regex.search(r"(?mi)^Format:(.*\bStart\b.*)", source)
    names = regex.findall(r"\w+", declared[1].lower() if declared else "_ start end _ _ _ _ _ _ text")
    fields = (rf" *(?<{name}>{_TIME}) *," if name in ("start", "end") else "[^,\n]*," for name in names[:-1])
    event = regex.compile(rf"(?i)[ \t]*Dialogue:{''.join(fields)}(?<text>.*)")
    for line in regex.finditer(r"(?mi)^[ \t]*Dialogue:", source):
        if not (found := event.match(source, line.start())) or "end" not in names:
            raise ValueError("a cue's times are malformed")
        yield Block(found.span("start"), found.span("end"), found.span("text"))


class Syntax(NamedTuple):
    name: str
    opening: str  # a pattern for the start of such a file
    blocks: Callable[[str], Iterator[Block]]
    tags: regex.Pattern[str]  # the group `newline` is a line break, and `space` a tag that parts two words
    clock: Callable[[float], str]


SYNTAXES = {
    "vtt": Syntax(
        "WebVTT",
        "(?i:WEBVTT)",
        _webvtt,
        regex.compile(
            r"(?<newline>\n|<br ?/?>)|(?<space><v\b[^<>\n]{0,200}>)|<rt\b.{0,200}?</(?:rt|ruby)>|</?\w[^<>\n]{0,200}>"
        ),
        _clock("{h:02}:{m:02}:{s:02}.{f:03}", 1000),
    ),
    "srt": Syntax(
        "SubRip",
        rf"{_BLANK}(?:\d++{_BLANK}\n\s*+)?{_BLANK}{_TIME}{_ARROW}\d",
        _subrip,
        regex.compile(rf"(?<newline>\n|(?i:<br ?/?>))|{_HTML}|{_OVERRIDE}"),
        _clock("{h:02}:{m:02}:{s:02},{f:03}", 1000),
    ),
    "ass": Syntax(
        "SubStation Alpha",
        r"(?:;.*\n\s*)*(?i:\[(?:Script Info|Events|V4\+? Styles)\])",
        _substation,
        # After \p1, the text is a drawing.
        regex.compile(
            r"(?<newline>\\[Nn])|(?<space>\\h)|\{[^{}]{0,500}\\p[1-9][^{}]*\}[^{]*|(?<!\\)\{[^{}]*\}|\\(?=[{}])"
        ),
        _clock("{h}:{m:02}:{s:02}.{f:02}", 100),
    ),
    "sbv": Syntax(
        "SubViewer",
        r"(?:\[[A-Z ]+\].*\n\s*)*\d+:\d\d:\d\d\.\d+, ?\d+:\d\d",
        lambda source: _between_ranges(source, _SBV_RANGE, r"\n"),
        regex.compile(rf"(?<newline>\n|\[br\])|{_HTML}"),
        _clock("{h}:{m:02}:{s:02}.{f:03}", 1000),
    ),
    "lrc": Syntax(
        "LRC",
        rf"(?:\[[\p{{L}}#]+:.*\]\s*)*\[{_LRC_TIME}\]",
        _lrc,
        regex.compile(r"(?<newline>\n)|<\d+:\d\d(?:[.:]\d+)?>"),
        _clock("{minutes:02}:{s:02}.{f:02}", 100),
    ),
}
