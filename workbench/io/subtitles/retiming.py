"""Gives subtitles the times of their aligned words, and changes nothing else."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import regex

from ..word import UNSPOKEN, Interval, Word
from .layout import MIN_SECONDS, with_min_duration
from .reading import ADJOINING, Cue, Subtitles, lrc_offset
from .syntax import SYNTAXES, Span

_MIN_SILENT_SECONDS = 0.5  # a cue with no speech lasts this long, even if it must then overlap its neighbours
_MAX_EXTRA_SPACES = 20  # white space by which a word may be longer in its cue than in the alignment
_INLINE_TIME = regex.compile(r"[<\[](\d[\d:.]*\d)[>\]]")
_KARAOKE = regex.compile(r"\\(?:k[fo]?|K)(\d+(?:\.\d+)?)")

Times = tuple[float, float]


def _spoken_times(cue: Cue, words: Sequence[Word]) -> Times | None:
    """Return when the cue's words start and end, or None for a cue that nobody says, such as a title or a sign."""
    placed = [words[index] for index in cue.timed_by if words[index].placed]
    return (placed[0].start, placed[-1].end) if any(word.confidence >= UNSPOKEN for word in placed) else None


def _time_warp(cues: Sequence[Cue], times: Sequence[Times | None]) -> Callable[[float], float]:
    """Return a map from old times to new ones. It is linear between the cues with speech, and a shift outside them."""
    old, new = [-np.inf], [-np.inf]
    starts = [-np.inf, *(cue.start for cue in cues), np.inf]
    # A time that is out of order may be mistyped, so it is not used as a knot.
    in_order = (at for at in range(len(cues)) if starts[at] <= starts[at + 1] <= starts[at + 2])
    for cue, found in sorted(((cues[at], times[at]) for at in in_order), key=lambda each: each[0].start):
        for before, after in zip(cue[:2], found or (), strict=False):
            if before > old[-1] and after >= new[-1]:
                old.append(before)
                new.append(after)
    if len(old) > 1 and min(starts[1:]) + new[1] - old[1] < 0:  # the cues before the first speech must fit after 0
        old.insert(1, min(starts[1:]))
        new.insert(1, 0)
    knots, shifts = np.array(old[1:] or [0]), np.subtract(new[1:] or [0], old[1:] or [0])
    return lambda time: time + float(np.interp(time, knots, shifts))


def _begins_with_a_line_of(cue: Cue, other: Cue) -> bool:
    lines = (line.split() for line in other.text.split("\n"))
    return any(line and cue.text.split()[: len(line)] == line for line in lines)


def new_times(subtitles: Subtitles, words: Sequence[Word]) -> list[Times]:
    """Return each cue's new start and end. A cue with speech follows its words; the others follow their neighbours."""
    cues, times = subtitles.cues, list[Times]()
    spoken = [_spoken_times(cue, words) for cue in cues]
    warp = _time_warp(cues, spoken)
    for at, (cue, found) in enumerate(zip(cues, spoken, strict=True)):
        if not found and at and cue[:2] == cues[at - 1][:2]:  # the same times, as a translation has
            found = times[-1]
        elif not found:
            start, end, length = warp(cue.start), warp(cue.end), cue.end - cue.start
            if at and cue.start >= cues[at - 1].end:
                start = max(start, times[-1][1])
            start += max(end - start - length, 0) / 2
            found = start, start + min(max(end - start, _MIN_SILENT_SECONDS), length)
        times.append(found)
    for at, (cue, following) in reversed(list(enumerate(itertools.zip_longest(cues, cues[1:])))):
        (start, end), limit = times[at], times[at + 1][0] if following else np.inf
        if not spoken[at] and start > limit and cue.start <= following.start:  # players expect the order to be kept
            start, end = times[at] = limit, limit + end - start
        if following and following[:2] == cue[:2] and times[at + 1][0] == start:
            times[at] = times[at + 1] = start, max(end, times[at + 1][1])
        elif subtitles.rolling and following and following.start - cue.end < ADJOINING:
            times[at] = min(start, limit), limit  # it stays until the next one takes over
        elif spoken[at] or cue.end == cue.start:  # a brief cue stays long enough to be read, as it did before
            min_seconds = min(MIN_SECONDS, cue.end - cue.start or MIN_SECONDS)  # LRC has no end times
            end = max(end, min(start + min_seconds, limit))
            # Leave a gap before a line that is said again, or it would read back as one line that stays on screen.
            is_repeated = not subtitles.rolling and following and _begins_with_a_line_of(following, cue)
            times[at] = start, min(end, limit - ADJOINING - 0.02) if is_repeated and start < limit else end
    return [with_min_duration(*each) for each in times]


def _times_at(cue: Cue, places: Sequence[int], words: Sequence[Word], limits: Times) -> list[float]:
    """Return the time at which the speech reaches each of those offsets in the cue's text, within `limits`."""
    text, known, starts, end = cue.text, list[int](), list[float](), limits[0]
    for place, word in ((place, words[index]) for place, index in cue.words if words[index].placed):
        for letter in word.letters or [Interval(word.text.split()[0], word.start, word.end)]:
            known.append(place := max(text.find(letter.text, place, place + len(word.text) + _MAX_EXTRA_SPACES), place))
            starts.append(letter.start)
            place += len(letter.text)
        end = word.end
    starts.append(end)
    return [min(max(starts[bisect.bisect_left(known, place)], limits[0]), limits[1]) for place in places]


def _inline_times(
    source: str, kind: str, cue: Cue, words: Sequence[Word], times: Times, early: float
) -> Iterator[tuple[Span, str]]:
    """Yield the span and new value of each time inside a cue's text: WebVTT and LRC timestamps, and karaoke tags."""
    places = itertools.accumulate(len(piece.text) for piece in cue.pieces)
    pattern = _KARAOKE if kind == "ass" else _INLINE_TIME
    tags = ((piece, place) for piece, place in zip(cue.pieces, places, strict=True) if piece.is_tag)
    marks = [(found.span(1), place) for piece, place in tags for found in pattern.finditer(source, *piece.span)]
    reached = _times_at(cue, [place for _, place in marks], words, times) if marks else []
    if kind == "ass":  # each karaoke tag holds the centiseconds until the next tag
        ticks = [round(100 * time) for time in (times[0], *reached[1:], times[1])]
        values = [str(after - before) for before, after in itertools.pairwise(ticks)]
    else:
        values = [SYNTAXES[kind].clock(time + early) for time in reached]
    return zip((span for span, _ in marks), values, strict=False)


def retimed(source: str, kind: str, subtitles: Subtitles, words: Sequence[Word]) -> str:
    """Return the subtitle file `source` with the times of `words` in place of its own."""
    changes, clock, early = dict[Span, str](), SYNTAXES[kind].clock, lrc_offset(source) if kind == "lrc" else 0
    for cue, times in zip(subtitles.cues, new_times(subtitles, words), strict=True):
        changes |= {span: clock(time + early) for span, time in zip(cue.stamps, times, strict=False)}
        for span, value in _inline_times(source, kind, cue, words, times, early):
            changes.setdefault(span, value)
    parts, at = list[str](), 0
    for (start, stop), value in sorted(changes.items()):
        parts += source[at:start], value
        at = stop
    return "".join(parts) + source[at:]
