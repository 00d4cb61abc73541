"""Finds the words in subtitles: which of them are spoken, and which cue shows each."""

import bisect
import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from ..plain_text import TIME, blanked, speakers
from ..text import has_sound, split
from .syntax import JOINER, SYNTAXES, Span, at_line, seconds

_ENTITY = regex.compile(r"&#?\w{1,30};")
_DESCRIPTION = regex.compile(r"\[[^\[\]]{0,200}\]|【[^【】]{0,200}】")
# Parentheses in mid-line may well be spoken, but "(laughs)" or "NARRATOR:" at the start of a line is not.
_LINE_OPENING = regex.compile(
    r"(?m)^[\p{Pd}\p{Cf}>♪ ]*\K(?:[(（][^()（）]{0,200}[)）]|\p{Lu}[\p{Lu}.'’-]+(?: #?\d+)?(?: \(.{0,40}?\))?:(?=\s|$)"
    r"|\p{Lu}[\p{Lu}.'’-]+(?: [\p{Lu}.'’-]+){1,2}:(?=\s.*\p{Ll}|$))"
)
# Meeting and dictation tools write what looks like SubRip or LRC, but with no cue numbers, or no centiseconds.
_EXPORT = regex.compile(r"\s*(?:[\d:]+\.\d+ -->|\[\d+:\d\d(?::\d\d|\]))")
_MAX_LINES = 20  # the most lines that a rolling caption has on screen
ADJOINING = 0.05  # two cues at most this many seconds apart count as having no gap


class Piece(NamedTuple):
    """Holds a tag, or the text between two tags. `span` is its position in the file."""

    span: Span
    text: str  # as it is shown
    is_tag: bool


class Cue(NamedTuple):
    start: float
    end: float
    stamps: list[Span]  # the places of its start and end times in the file. LRC has no end, and a title has neither
    pieces: list[Piece]
    words: list[tuple[int, int]]  # for each word: its offset in the cue's text, and its index in the file's words
    timed_by: range  # the indices of the words that set its times. A rolling caption also shows earlier words

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


class Subtitles(NamedTuple):
    cues: list[Cue]
    words: list[tuple[str, str]]
    silent: set[int]  # the indices of words that are not spoken: descriptions of sounds, speakers and music signs
    rolling: bool  # whether each cue repeats the end of the one before, as live captions do


def _blocks(source: str, kind: str) -> list[tuple[list[list[Span]], list[Piece]]]:
    """Split the file at each line of times, and return each block's timestamps and pieces.

    Every character that the format's markup pattern does not match is kept as text.
    """

    def text(start: int, stop: int) -> Piece:
        shown = source[start:stop]
        shown = _ENTITY.sub(lambda found: html.unescape(found[0]), shown) if kind in ("srt", "vtt", "sbv") else shown
        return Piece((start, stop), shown, False)

    blocks, at = [([list[Span]()], list[Piece]())], 0
    for found in regex.finditer("(?m)" + SYNTAXES[kind].markup(source), source):
        groups = {name: found.spans(name) for name in found.re.groupindex if found[name] is not None}
        if "broken" in groups:
            raise ValueError(
                f"is not valid {SYNTAXES[kind].name} {at_line(source, found.start())}: a cue's times are malformed"
            )
        blocks[-1][1].append(text(at, found.start()))
        if "start" in groups:  # a line of LRC may have several
            blocks.append(([[start, *groups.get("end", [])] for start in groups["start"]], []))
        elif "aside" not in groups:
            blocks[-1][1].append(Piece(found.span(), "\n" * ("newline" in groups) + " " * ("space" in groups), True))
        at = found.end()
    blocks[-1][1].append(text(at, len(source)))
    return blocks


def lrc_offset(source: str) -> float:
    """Return the seconds by which an LRC file tells players to show its lines early."""
    found = regex.search(r"(?i)\[offset: *([+-]?\d{1,9}) *\]", source)
    return int(found[1]) / 1000 if found else 0.0


def _cues(source: str, kind: str) -> list[Cue]:
    """Return the cues in the file's order.

    An LRC line with several times, such as a chorus, gives a cue for each time. The repeats are inserted in time order.
    """
    cues, repetitions, early = list[Cue](), list[Cue](), lrc_offset(source) if kind == "lrc" else 0
    for stamps, pieces in _blocks(source, kind):
        times = sorted(([seconds(source[slice(*span)]) - early for span in own] or [0], own) for own in stamps)
        first, *others = (Cue(each[0], max(each), own, pieces, [], range(0)) for each, own in times)
        cues += [first] if first.stamps or first.text.strip() else []
        repetitions += others
    by_time = sorted((cue.start, at) for at, cue in enumerate(cues))
    places = [(by_time[bisect.bisect(by_time, (cue.start, len(cues))) - 1][1], cue) for cue in repetitions]
    return [cue for _, cue in sorted([*enumerate(cues), *places], key=lambda each: (each[0], each[1].start))]


def _without_speakers(source: str, cues: Sequence[Cue], kind: str) -> list[str]:
    """Return each cue's text, with spaces in place of speakers' names.

    A name in capitals stays, and `_words` marks it as not spoken.
    """
    opening = TIME + "\n" * (kind != "lrc")
    whole = "".join(f"{opening * bool(cue.stamps):{len(opening)}}{cue.text}\n" for cue in cues)
    found = speakers(whole, are_captions=not _EXPORT.match(source))
    names = (span for span in found if kind == "lrc" or not _LINE_OPENING.fullmatch(whole[slice(*span)]))
    text = blanked(whole, names, " ")
    ends = itertools.accumulate(len(opening) + len(cue.text) + 1 for cue in cues)
    return [text[end - 1 - len(cue.text) : end - 1] for cue, end in zip(cues, ends, strict=True)]


def _words(text: str, lyrics: bool) -> Iterator[tuple[int, tuple[str, str], bool]]:
    """Yield each word's offset in `text`, the word, and whether it is silent.

    Text in parentheses is silent at the start of a line, except in lyrics, where backing singers sing it.
    """
    patterns = [_DESCRIPTION] if lyrics else [_DESCRIPTION, _LINE_OPENING]
    silent = {at for pattern in patterns for found in pattern.finditer(text) for at in range(*found.span())}
    at = 0
    for line in text.split("\n"):
        for space, word in split(line):
            first = at = text.index(word.split()[0], at)
            for part in word.split():
                at = text.index(part, at) + len(part)
            is_silent = not has_sound("".join(text[i] for i in range(first, at) if i not in silent))
            if word := word.replace(JOINER, "").strip():
                yield first, (space, word), is_silent


def _highlight(cue: Cue) -> Span | None:
    """Return the span of the cue's text between its last two tags, which is where a karaoke cue has its highlight."""
    ends = itertools.accumulate(len(piece.text) for piece in cue.pieces)
    tags = [at for at, piece in zip(ends, cue.pieces, strict=True) if piece.is_tag and not piece.text]
    return (tags[-2], tags[-1]) if len(tags) > 1 else None


def _is_partly_highlighted(cue: Cue) -> bool:
    span = _highlight(cue)
    return span is not None and cue.text[slice(*span)].strip() != cue.text.strip()


def _count_repeated_words(before: Cue, cue: Cue, *texts: str) -> int:
    """Count the words at the start of `cue` that repeat the last whole lines of the cue `before`.

    `texts` are the two cues' texts, without speakers.
    """
    if not before.start <= cue.start <= before.end + ADJOINING or cue.text.startswith(JOINER):
        return 0
    old, new = ([tuple(word for _, word in split(line)) for line in text.strip().split("\n")] for text in texts)
    shown, after = [word for line in new for word in line], list[str]()
    count = 0
    for line in reversed(old[-_MAX_LINES:]):
        after[:0] = line
        count = len(after) if shown[: len(after)] == after else count
    return count


def _is_rolling(cues: Sequence[Cue], repeats: Sequence[int]) -> bool:
    """Return whether these are rolling captions. `repeats` has the number of repeated words in each cue.

    A speaker may really repeat a line. So at least half of the cues must repeat, and two or more of those must add
    words or move a highlight.
    """
    pairs = [(*pair, count) for pair, count in zip(itertools.pairwise(cues), repeats[1:], strict=True) if count]
    progressing = sum(
        one.text.split() != other.text.split() or any(map(_is_partly_highlighted, (one, other)))
        for one, other, _ in pairs
    )
    return progressing >= 2 and 2 * len(pairs) >= sum(bool(cue.text.strip()) for cue in cues) - 1


def _highlighted_words(cue: Cue, words: Sequence[tuple[int, int]], is_first: bool) -> range:
    """Return the indices of the words that a highlight has just reached.

    A highlight that grows from the start of the line has newly reached only its last word.
    """
    start, stop = _highlight(cue) or (0, 0)
    lit = [index for place, index in words if start <= place < stop]
    return range(lit[-1] if lit[0] == words[0][1] and not is_first else lit[0], lit[-1] + 1) if lit else range(0)


def read(source: str, kind: str, by_time: bool) -> Subtitles:
    """Parse a subtitle file in the format `kind`. It must have no carriage returns. `by_time` sorts cues by time."""
    cues = sorted(_cues(source, kind), key=lambda cue: cue.start * by_time)
    texts = _without_speakers(source, cues, kind)
    repeats = [0, *map(_count_repeated_words, cues, cues[1:], texts, texts[1:])]
    found = Subtitles([], [], set(), kind != "lrc" and _is_rolling(cues, repeats))
    reached = 0  # the end of the last highlight in the line that is on screen
    layers = dict[object, Cue]()
    for at, (cue, count, text) in enumerate(zip(cues, repeats, texts, strict=False)):
        own, highlight = list(_words(text, kind == "lrc")), _highlight(cue)
        if earlier := layers.get(key := (cue[:2], *cue.text.split())):  # ASS may repeat a line, as for a shadow
            words = [(place, index) for (place, _, _), (_, index) in zip(own, earlier.words, strict=False)]
            found.cues.append(cue._replace(words=words, timed_by=earlier.timed_by))
            continue
        restarts = highlight and count == len(own) and highlight[1] <= reached
        count = count if found.rolling and not restarts else 0
        reached = highlight[1] if highlight else reached * (count == len(own))
        first = len(found.words) - count
        found.silent.update(index for index, (_, _, silent) in enumerate(own, first) if silent)
        found.words.extend(word for _, word, _ in own[count:])
        words = [(place, index) for index, (place, _, _) in enumerate(own, first)]
        timed_by = range(first + count, len(found.words))
        same_line = any(
            0 < other < len(cues) and cues[other].text.split() == cues[other - 1].text.split() for other in (at, at + 1)
        )
        has_word_times = any(regex.match(r"<[\d:.]+>", source[slice(*piece.span)]) for piece in cue.pieces)
        if found.rolling and same_line and not has_word_times:
            timed_by = _highlighted_words(cue, words, is_first=not count) or timed_by
        found.cues.append(cue._replace(words=words, timed_by=timed_by))
        layers |= {key: found.cues[-1]} if kind == "ass" else {}
    return found
