"""Writes captions as new SubRip, WebVTT, ASS, LRC and SBV files. A word that looks like markup stays text."""

import html
import itertools
from collections.abc import Iterator, Sequence

import regex

from ..word import Interval, Word
from .layout import Caption, Run
from .reading import Subtitles
from .retiming import new_times
from .syntax import JOINER, SYNTAXES

_LIKE_SUBRIP = regex.compile(
    r"(?<=[<{\\])(?!\u2060)|(?<=[-–—])(?= ?>)|(?<=&)(?=#?\w+;)|(?<=\d:\d\d:)(?=\d\d[,.]\d)|(?<=\[)(?=br\])"
)
_EMPHASIS = regex.compile(r"(?i)<(?<off>/)?(?<style>[biu])>|\\(?<style>[biu])(?:(?<off>0)|1)(?!\d)")
_LRC_PAUSE = 1.0  # a pause of this many seconds gets a blank line, which clears the screen


def converted(source: str, subtitles: Subtitles, words: Sequence[Word]) -> Iterator[Caption]:
    """Yield the source's cues as captions for another format. Only italics, bold and underlining are carried over."""
    for cue, (start, end) in zip(subtitles.cues, new_times(subtitles, words), strict=True):
        runs, starts, place, styles = list[Run](), dict(cue.words), 0, set[str]()
        for piece in cue.pieces:
            for found in _EMPHASIS.finditer(source, *piece.span) if piece.is_tag else ():
                (styles.discard if found["off"] else styles.add)(found["style"].lower())
            cuts = [at for at in range(len(piece.text)) if place + at in starts or not at]
            for first, after in itertools.pairwise([*cuts, len(piece.text)]):
                word = words[starts[place + first]] if place + first in starts else None
                runs.append(Run(piece.text[first:after], word, "".join(sorted(styles))))
            place += len(piece.text)
        if cue.text.strip():
            yield Caption(start, end, runs)


def _marked_up(runs: Sequence[Run], kind: str) -> str:
    """Return a caption's text for SubRip or WebVTT, with tags for its styles, and with its words escaped."""
    parts = []
    for styles, group in itertools.groupby(runs, lambda run: run.styles):
        text = "".join(run.text for run in group)
        text = _LIKE_SUBRIP.sub(JOINER, text) if kind == "srt" else html.escape(text, quote=False)
        parts += [*(f"<{style}>" for style in styles), text, *(f"</{style}>" for style in reversed(styles))]
    return "\n".join(line.strip() for line in "".join(parts).split("\n") if line.strip())


def _note(stretch: Interval) -> str:
    return f"untranscribed speech from {stretch.start:.3f} to {stretch.end:.3f} s: {stretch.text}"


def _numbered(captions: Sequence[Caption], kind: str) -> list[tuple[float, str]]:
    """Return the start time and the numbered block of each caption, for SubRip or WebVTT."""
    clock = SYNTAXES[kind].clock
    return [
        (start, f"{number}\n{clock(start)} --> {clock(end)}\n{_marked_up(runs, kind)}\n\n")
        for number, (start, end, runs) in enumerate(captions, 1)
    ]


def subrip(captions: Sequence[Caption], untranscribed: Sequence[Interval]) -> str:
    # Some readers would take a last line of digits for the next cue's number.
    return "".join(regex.sub(r"(?<=\n\d+)(?=\n\n)", JOINER, text) for _, text in _numbered(captions, "srt"))


def webvtt(captions: Sequence[Caption], untranscribed: Sequence[Interval]) -> str:
    notes = [(each.start, f"NOTE {html.escape(_note(each), quote=False)}\n\n") for each in untranscribed]
    blocks = sorted(_numbered(captions, "vtt") + notes, key=lambda block: block[0])
    return "WEBVTT\n\n" + "".join(text.replace("\\", "\\" + JOINER) for _, text in blocks)


def _karaoke(caption: Caption) -> str:
    """Return a caption's text for ASS, with a karaoke tag before each word or pause that gives its centiseconds."""
    parts, reached, styles = [], round(100 * caption.start), ""
    for text, word, own in caption.runs:
        tags = "".join(f"\\{style}{int(style in own)}" for style in "biu" if (style in own) != (style in styles))
        if word and word.placed and (end := round(100 * min(word.end, caption.end))) > reached:
            start = min(max(round(100 * word.start), reached), end)
            parts += [f"{{\\k{start - reached}}}"] * (start > reached)
            tags, reached = f"{tags}\\k{end - start}", end
        styles = own
        parts += [f"{{{tags}}}"] * bool(tags) + [regex.sub(r"(?=[{}])", r"\\", text.replace("\\", "\\" + JOINER))]
    return regex.sub(r"\s*\n\s*", r"\\N", "".join(parts).strip())


def substation(captions: Sequence[Caption], untranscribed: Sequence[Interval]) -> str:
    import pysubs2

    events = [(start, end, _karaoke(Caption(start, end, runs)), "Dialogue") for start, end, runs in captions]
    events += [(each.start, each.end, _note(each), "Comment") for each in untranscribed]
    subtitles = pysubs2.SSAFile()
    subtitles.info.update(PlayResX="384", PlayResY="288")
    style = subtitles.styles["Default"]  # a word turns from the secondary colour to the primary one when it is sung
    style.primarycolor, style.secondarycolor = pysubs2.Color(255, 215, 0), pysubs2.Color(255, 255, 255)
    header, clock = subtitles.to_string("ass"), SYNTAXES["ass"].clock  # pysubs2's times stop at ten hours
    events.sort(key=lambda event: event[0])
    return header + "".join(f"{kind}: 0,{clock(a)},{clock(b)},Default,,0,0,0,,{text}\n" for a, b, text, kind in events)


def lrc(captions: Sequence[Caption], untranscribed: Sequence[Interval]) -> str:
    lines, clock = [], SYNTAXES["lrc"].clock
    for caption, following in itertools.zip_longest(captions, captions[1:]):
        text = regex.sub(r"(?<=[\[<])(?=\d)|(?<=^\[)(?=[\p{L}#]+:)", JOINER, " ".join(caption.lines))
        lines.append(f"[{clock(caption.start)}]{text}\n")
        if not following or following.start - caption.end >= _LRC_PAUSE:
            lines.append(f"[{clock(caption.end)}]\n")
    return "".join(lines)


def subviewer(captions: Sequence[Caption], untranscribed: Sequence[Interval]) -> str:
    clock = SYNTAXES["sbv"].clock
    texts = (_LIKE_SUBRIP.sub(JOINER, "\n".join(caption.lines)) for caption in captions)
    return "".join(
        f"{clock(each.start)},{clock(each.end)}\n{text}\n\n" for each, text in zip(captions, texts, strict=True)
    )


WRITERS = {"srt": subrip, "vtt": webvtt, "ass": substation, "lrc": lrc, "sbv": subviewer}
