"""Defines the markup of each subtitle format: its times, tags and comments. All the rest of a file is text.

Subtitle libraries drop what they do not model, such as WebVTT's positions and styles. To write a file back with only
its times changed, we keep its text, and only record where things are in it.
"""

from collections.abc import Callable
from typing import NamedTuple

import regex

Span = tuple[int, int]  # a range of character offsets in the file

# These formats have no escapes, so we write an invisible word joiner into text that a reader would take for markup.
JOINER = "\u2060"

_TIME = r"-?\d{1,4}(?: ?[:：] ?\d{1,3}){1,3}(?: ?[,.，] ?\d{1,9})?"
_BLANK = r"[ \t\u200b-\u200f\u202a-\u202e\u2066-\u2069]*+"  # right-to-left text has direction marks anywhere
_ARROW = r"[ \t]*[-–—]+ ?(?:>|&gt;|→)[ \t]*"
_NOT_HOURS = r"(?![1-9]\d?:\d\d -+> \d\d?:\d\d(?![:.,]?\d))"  # "9:00 -> 10:30" inside a cue is text
_SETTING = r"(?i:(?:[XY][12]|align|line|position|size|vertical|region):|[ALST]:(?=-?\d|start|middle|end))\S+"
_RANGE = (
    rf"(?={_BLANK}-?\d)(?:(?<=\A\s*|\n[ \t]*\n|^\d+[ \t]*\n)|{_NOT_HOURS})"
    rf"{_BLANK}(?<start>{_TIME}){_ARROW}(?<end>{_TIME})(?![\d:])"
    rf"(?:[ \t]+{_SETTING})*{_BLANK}\n?"
)
# Matches times that are mistyped or cut off. Read as text, they would merge two cues.
_BROKEN = rf"^{_NOT_HOURS}(?<broken>\d+:\d\S{{0,20}} *-+>|.*--> *\d+:\d\d|\d+\n\d+:\d\d(?::[\d,]*)? ?-*\Z)"
_TO_BLANK_LINE = rf".*(?:\n(?![ \t]*$|{_BLANK}{_TIME}{_ARROW}).*)*"
_SBV_TIME = r"\d+:\d\d:\d\d\.\d+"
_LRC_TIME = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
LRC_TAG = rf"^{_BLANK}\[[\p{{L}}#]+:(?:[^\[\]\n]|\[[^\[\]\n]*\])*+\][ \t]*$"  # such as [ar:Artist]
_HTML = (
    r"(?i:</? ?(?:[abcipsuv]|br|div|em|font|span|strong|strike|small|big|su[bp]|mark|ruby)(?![^ .>/])[^<>\n]{0,200}>)"
)
# ASS's \N and \h survive in files that were converted from it, but C:\New is text.
_NOT_IN_A_PATH = r"(?<!(?:\b\p{Lu}:|\\\\\w)\S{0,200})"
_BREAKS = rf"(?<newline>(?i:<br ?/?>)|(?=\\N){_NOT_IN_A_PATH}\\N)|(?<space>(?=\\h){_NOT_IN_A_PATH}\\h)"
_PEN_UP = r"[^{}\n]*\\p *0+(?!\d)"
_DRAWING = rf"\{{(?=[^{{}}\n]*\\p *0*[1-9](?!{_PEN_UP}))(?:(?!\{{{_PEN_UP}).)*+"  # from \p1 to \p0
_OVERRIDE = rf"{_DRAWING}|\{{\\[^{{}}\n]*\}}"


def at_line(text: str, place: int) -> str:
    number = text.count("\n", 0, place) + 1
    return f"at line {number}"


def seconds(written: str) -> float:
    """Convert a timestamp of any subtitle format to seconds.

    >>> seconds("1:00:02,5"), seconds("01:02"), seconds("00:00:01:250")
    (3602.5, 62.0, 1.25)
    """
    parts = regex.findall(r"\d+", written)
    fraction = parts.pop() if len(parts) == 4 or regex.search("[,.，]", written) else "0"
    whole = sum(int(part) * 60**place for place, part in enumerate(reversed(parts)))
    return (whole + int(fraction) / 10 ** len(fraction)) * (-1 if written.startswith("-") else 1)


def _clock(pattern: str, per_second: int) -> Callable[[float], str]:
    """Return a function that formats seconds by `pattern`, with `per_second` ticks in the fraction."""

    def write(time: float) -> str:
        whole, fraction = divmod(round(max(time, 0) * per_second), per_second)
        return pattern.format(h=whole // 3600, m=whole // 60 % 60, minutes=whole // 60, s=whole % 60, f=fraction)

    return write


def _subrip(source: str) -> str:
    """Return the markup pattern for this SubRip file.

    In a file with no cue numbers, a number before the times is the previous cue's text, unless a blank line precedes
    it.
    """
    number = rf"{_BLANK}\d+{_BLANK}\n"
    first = regex.search(rf"(?m)^({number}\s*+)?{_RANGE}", source)
    numbers = rf"(?={number})(?<=\A\s*|\n[ \t]*\n){number}\s*" + f"|{number}" * bool(first and first[1])
    return rf"^(?:{numbers})?{_RANGE}|{_BROKEN}|{_BREAKS}|{_HTML}|{_OVERRIDE}"


def _substation(source: str) -> str:
    """Return the markup pattern for this ASS or SSA file, whose Format line gives the order of the fields."""
    declared = regex.search(r"(?mi)^Format:(.*\bStart\b.*\bEnd\b.*)", source)
    names = regex.findall(r"\w+", declared[1].lower() if declared else "_ start end _ _ _ _ _ _ text")
    fields = (rf" *(?<{name}>{_TIME}) *," if name in ("start", "end") else "[^,\n]*," for name in names[:-1])
    return (
        rf"(?i:^[ \t]*Dialogue:(?:{''.join(fields)}|(?<broken>)))"
        r"|(?i:^(?<aside>[ \t]*(?:\[Events\]|;|(?:Format|Comment|Picture|Sound|Movie|Command):).*))"
        r"|(?i:^(?<aside>\[.+\][ \t]*$(?:\n(?![ \t]*Dialogue:).*)*))"  # a section of styles, fonts or other settings
        rf"|(?<newline>\\[Nn])|(?<space>\\h)|(?<!\\)(?:{_DRAWING}|\{{[^{{}}\n]*\}})|\\(?=[{{}}])"
    )


class Syntax(NamedTuple):
    """Describes one subtitle format. `markup(source)` returns a pattern for all that is not text in that file.

    The pattern's groups say what a match is. `start` and `end` are the times that open a cue, and `broken` is a line of
    times that cannot be read. `newline` is a line break, `space` a tag that separates two words, and `aside` a header
    or a comment. Any other match is a tag in a cue.
    """

    name: str
    opening: str  # a pattern that identifies a file of this format
    markup: Callable[[str], str]
    clock: Callable[[float], str]


SYNTAXES = {
    "vtt": Syntax(
        "WebVTT",
        r"\A(?i:WEBVTT)",
        lambda source: (
            rf"(?<aside>(?:\A\s*(?i:WEBVTT)|^(?<=\n[ \t]*\n)(?:NOTE|STYLE|REGION)\b){_TO_BLANK_LINE})"
            rf"|^(?:(?<=\n[ \t]*\n)(?!.*-->).+\n)??{_RANGE}|{_BROKEN}|{_BREAKS}|(?<space><v\b[^<>\n]{{0,200}}>)"
            r"|<rt\b.{0,200}?</(?:rt|ruby)>|</?\w[^<>\n]{0,200}>"
        ),
        _clock("{h:02}:{m:02}:{s:02}.{f:03}", 1000),
    ),
    "srt": Syntax(
        "SubRip",
        rf"(?m)(?:\A|^{_BLANK}\d++{_BLANK}\n\s*+){_RANGE}",
        _subrip,
        _clock("{h:02}:{m:02}:{s:02},{f:03}", 1000),
    ),
    "ass": Syntax(
        "SubStation Alpha",
        r"\A(?:;.*\n\s*)*(?i:\[(?:Script Info|Events|V4\+? Styles)\])",
        _substation,
        _clock("{h}:{m:02}:{s:02}.{f:02}", 100),
    ),
    "sbv": Syntax(
        "SubViewer",
        rf"(?m)^{_SBV_TIME}, ?\d+:\d\d",
        lambda source: (
            rf"(?<aside>\A\s*(?:\[[A-Z ]+\].*\n\s*)+)|^(?<start>{_SBV_TIME}), ?(?<end>{_SBV_TIME})[ \t]*\n?"
            rf"|(?<broken>^{_SBV_TIME},|^\S*,{_SBV_TIME})|(?<newline>\[br\])|{_BREAKS}|{_HTML}"
        ),
        _clock("{h}:{m:02}:{s:02}.{f:03}", 1000),
    ),
    "lrc": Syntax(
        "LRC",
        rf"\A(?m:{LRC_TAG}\s*)*\[{_LRC_TIME}\]",
        lambda source: (
            rf"^{_BLANK}(?:\[(?<start>{_LRC_TIME})(?:[ ,-][^\[\]\n]{{0,60}})?\][ \t]*)+"
            rf"|(?<aside>{LRC_TAG})|[<\[]\d+:\d\d(?:[.:]\d+)?[>\]]"
        ),
        _clock("{minutes:02}:{s:02}.{f:02}", 100),
    ),
}
