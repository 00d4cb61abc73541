"""Finds the words in subtitles: which of them are spoken, and which cue shows each."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from ..text import has_sound, split
from .syntax import SYNTAXES, Block, Span, seconds

# These formats have no escapes, so we write an invisible word joiner into text that a player would read as markup.
JOINER = "\u2060"
_ENTITY = regex.compile(r"&#?\w{1,30};")
_DESCRIPTION = regex.compile(r"\[[^\[\]]{0,200}\]|【[^【】]{0,200}】")
# An aside in the middle of a line may well be spoken, but "(laughs)" before it is not. Nor is "NARRATOR:".
_LINE_OPENING = regex.compile(
    r"(?m)^[\p{Pd}\p{Cf}>♪ ]*\K(?:[(（][^()（）]{0,200}[)）]|\p{Lu}[\p{Lu}.'’-]+(?: #?\d+)?(?: \(.{0,40}?\))?:(?=\s|$)"
    r"|\p{Lu}[\p{Lu}.'’-]+(?: [\p{Lu}.'’-]+){1,2}:(?=\s.*\p{Ll}|$))"
)
_MAX_LINES = 20  # on screen in a rolling caption
ADJOINING = 0.05  # seconds between two cues that follow each other with no gap


class Piece(NamedTuple):
    span: Span
    text: str  # as it is shown
    is_tag: bool


class Cue(NamedTuple):
    start: float
    end: float
    block: Block
    pieces: list[Piece]
    words: list[tuple[int, int]]  # each word that it shows: its place in the cue's text, and its index in the file's
    timed_by: range  # the words that it is on screen for. A rolling caption also shows earlier ones

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)


class Subtitles(NamedTuple):
    cues: list[Cue]  # in order of time
    words: list[tuple[str, str]]
    silent: set[int]  # descriptions of sounds, speakers' names and music signs
    rolling: bool


def _pieces(source: str, span: Span, kind: str) -> Iterator[Piece]:
    def plain(start: int, stop: int) -> Piece:
        text = source[start:stop]
        text = _ENTITY.sub(lambda found: html.unescape(found[0]), text) if kind in ("srt", "vtt", "sbv") else text
        return Piece((start, stop), text.replace(JOINER, ""), False)

    at = span[0]
    for tag in SYNTAXES[kind].tags.finditer(source, *span):
        yield plain(at, tag.start())
        yield Piece(tag.span(), {"newline": "\n", "space": " "}.get(tag.lastgroup or "", ""), True)
        at = tag.end()
    yield plain(at, span[1])


def lrc_offset(source: str) -> float:
    """The seconds by which an LRC file tells players to show its lines early."""
    found = regex.search(r"(?i)\[offset: *([+-]?\d{1,9}) *\]", source)
    return int(found[1]) / 1000 if found else 0.0


def _cues(source: str, kind: str) -> list[Cue]:
    cues, early = [], lrc_offset(source) if kind == "lrc" else 0
    for block in SYNTAXES[kind].blocks(source):
        start, end = (seconds(source[slice(*span)]) - early for span in (block.start, block.end or block.start))
        cues.append(Cue(start, max(start, end), block, list(_pieces(source, block.text, kind)), [], range(0)))
    return sorted(cues, key=lambda cue: cue.start)


def _words(text: str, lyrics: bool) -> Iterator[tuple[int, tuple[str, str], bool]]:
    """Each word's place in `text`, the word, and whether it is silent. In lyrics, the choir sings the parentheses."""
    patterns = [_DESCRIPTION] if lyrics else [_DESCRIPTION, _LINE_OPENING]
    silent = {at for pattern in patterns for found in pattern.finditer(text) for at in range(*found.span())}
    at = 0
    for line in text.split("\n"):
        for space, word in split(line):
            first = at = text.index(word.split()[0], at)
            for part in word.split():
                at = text.index(part, at) + len(part)
            yield first, (space, word), not has_sound("".join(text[i] for i in range(first, at) if i not in silent))


def _highlight(cue: Cue) -> Span | None:
    """The part of its text that lies between its last two tags."""
    ends = itertools.accumulate(len(piece.text) for piece in cue.pieces)
    tags = [at for at, piece in zip(ends, cue.pieces, strict=True) if piece.is_tag and not piece.text]
    return (tags[-2], tags[-1]) if len(tags) > 1 else None


def _is_partly_lit(cue: Cue) -> bool:
    span = _highlight(cue)
    return span is not None and cue.text[slice(*span)].strip() != cue.text.strip()


def _repeated(before: Cue, cue: Cue) -> int:
    """How many of a cue's first words were already at the end of the cue before, as whole lines or as all of it."""
    if cue.start - before.end > ADJOINING:
        return 0
    old, new = ([tuple(word for _, word in split(line)) for line in each.text.split("\n")] for each in (before, cue))
    shown, after = [word for line in new for word in line], list[str]()
    count = 0
    for line in reversed(old[-_MAX_LINES:]):
        after[:0] = line
        count = len(after) if shown[: len(after)] == after else count
    return count


def _is_rolling(cues: Sequence[Cue], repeats: Sequence[int]) -> bool:
    """People do repeat a line. So it takes a file where most cues repeat, and some go on, or move a highlight."""
    pairs = [(*pair, count) for pair, count in zip(itertools.pairwise(cues), repeats[1:], strict=True) if count]
    telling = sum(
        one.text.split() != other.text.split() or any(map(_is_partly_lit, (one, other))) for one, other, _ in pairs
    )
    return telling >= 2 and 2 * len(pairs) >= sum(bool(cue.text.strip()) for cue in cues) - 1


def _lit_words(cue: Cue, words: Sequence[tuple[int, int]], is_first: bool) -> range:
    """The words that a highlight has just reached. One that fills the line from the left has reached only its last."""
    start, stop = _highlight(cue) or (0, 0)
    lit = [index for place, index in words if start <= place < stop]
    return range(lit[-1] if lit[0] == words[0][1] and not is_first else lit[0], lit[-1] + 1) if lit else range(0)


def read(source: str, kind: str) -> Subtitles:
    """`source` has no carriage returns."""
    cues = _cues(source, kind)
    repeats = [0, *itertools.starmap(_repeated, itertools.pairwise(cues))]
    found = Subtitles([], [], set(), kind != "lrc" and _is_rolling(cues, repeats))
    reached = 0  # the end of the last highlight in the line that is on screen
    for at, (cue, count) in enumerate(zip(cues, repeats, strict=False)):
        own, highlight = list(_words(cue.text, kind == "lrc")), _highlight(cue)
        is_layer = at and cue[:2] == cues[at - 1][:2] and cue.text == cues[at - 1].text and kind == "ass"
        restarts = highlight and count == len(own) and highlight[1] <= reached
        count = count if is_layer or (found.rolling and not restarts) else 0
        reached = highlight[1] if highlight else reached * (count == len(own))
        first = len(found.words) - count
        found.silent.update(index for index, (_, _, silent) in enumerate(own, first) if silent)
        found.words.extend(word for _, word, _ in own[count:])
        words = [(place, index) for index, (place, _, _) in enumerate(own, first)]
        timed_by = range(first + count * found.rolling, len(found.words))
        same_line = any(
            0 < other < len(cues) and cues[other].text.split() == cues[other - 1].text.split() for other in (at, at + 1)
        )
        if found.rolling and same_line and not regex.search(r"<[\d:.]+>", source[slice(*cue.block.text)]):
            timed_by = _lit_words(cue, words, is_first=not count) or timed_by
        found.cues.append(cue._replace(words=words, timed_by=timed_by))
    return found
