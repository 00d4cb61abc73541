"""Aligns a recording of any length: hear it, deal the text out, place the words, and look again where that failed.

No window depends on the one before it, so nothing drifts, and a bad stretch spoils only itself.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from whisper.audio import N_SAMPLES

from ...io.audio import RATE
from ...io.text import FULL_STOP, Script, stop_after
from ...io.word import Word, in_order
from ..core.confidence import UNSAID
from .batching import Passes, Placed
from .resegment import RECUTS, SPEECH, faintest, recut, unexplained, within_reach
from .text_matching import Line, Match
from .windows import Window

Timed = tuple[Line, Word]

_SURE, _INVENTED, _ABSENT = 0.5, 0.3, 0.03  # confidences
_BRIEFEST = 0.03  # seconds a letter; speech takes twice that
_CONTEXT = 4  # words on each side of a cut that are placed again
_MOST_LETTERS = 900  # in one window


def _across_cuts(passes: Passes, windows: Sequence[Window], parts: Sequence[Sequence[Timed]]) -> list[Timed]:
    """All the words. Where a cut may have split one, or left it on the wrong side, those around it are placed anew."""
    timed = [each for part in parts for each in part]
    spans: list[slice] = []
    seams: list[Window] = []
    for window, at in zip(windows[:-1], itertools.accumulate(map(len, parts)), strict=False):
        first, last = max(at - _CONTEXT, spans[-1].stop if spans else 0), min(at + _CONTEXT, len(timed))
        if not first < at < last:
            continue
        cut, beside = window.stop / RATE, timed[at - 1 : at + 1]
        split = min(cut - beside[0][1].end, beside[1][1].start - cut) < 0.025
        if split or any(word.confidence < UNSAID and not line.heard for line, word in beside):
            start = max(timed[first][1].start - 0.2, timed[first - 1][1].end if first else 0, 0)
            stop = min(timed[last - 1][1].end + 0.2, timed[last][1].start if last < len(timed) else np.inf)
            seam = Window(round(start * RATE), min(round(stop * RATE), windows[-1].stop))
            if RATE // 2 <= seam.stop - seam.start <= N_SAMPLES and (not seams or seam.start >= seams[-1].stop):
                spans.append(slice(first, last))
                seams.append(seam)
    placed = passes.place(seams, [[line.word for line, _ in timed[span]] for span in spans])
    for span, again in zip(spans, placed, strict=True):
        timed[span] = [(line, word) for (line, _), word in zip(timed[span], again.words, strict=True)]
    return timed


def _squeezed(words: Sequence[Word]) -> bool:
    return sum(word.end - word.start for word in words) < _BRIEFEST * sum(len(word.text) for word in words)


def _unsaid(timed: Sequence[Timed]) -> Iterator[int]:
    """Runs of words that Whisper neither heard nor found when it was told of them. A short slip is just doubted."""
    for heard, run in itertools.groupby(timed, lambda each: each[0].heard):
        found = [] if heard else list(run)
        missed = bool(found) and found[0][0].missed
        doubted = [at for at, (_, word) in enumerate(found) if word.confidence < _SURE or _squeezed([word])]
        found = found[doubted[0] : doubted[-1] + 1] if doubted else []
        words = [word for _, word in found]
        if len(words) >= 3 or sum(len(word.text) for word in words) >= 4:
            unsure, squeezed = np.median([word.confidence for word in words]) < UNSAID, _squeezed(words)
            if (unsure or squeezed) if missed else unsure and (squeezed or len(words) >= 3):
                yield from (line.place for line, _ in found if line.place is not None)


def _credible(words: Sequence[Word], apart: Callable[[Word, Word], object]) -> list[Word]:
    """In music and noise Whisper hears phrases such as "Thank you.", which it then cannot find."""
    breaks, kept = [at for at, pair in enumerate(itertools.pairwise(words), 1) if apart(*pair)], list[Word]()
    for first, after in itertools.pairwise([0, *breaks, len(words)] if words else []):
        sure = sorted(word.confidence for word in words[first:after])
        if sure[len(sure) // 2] >= UNSAID and (len(sure) > 3 or sure[0] >= _INVENTED):
            kept += words[first:after]
    return kept


def _as_given(passes: Passes, window: Window, transcript: Script) -> list[Word] | None:
    """One window whose text fits it needs no transcription."""
    if sum(len(word) for _, word in transcript) > _MOST_LETTERS:
        return None
    (placed,) = passes.place([window], [transcript])
    sure = [word.confidence for word in placed.words]
    doubt = min(sure) < _ABSENT or any(max(pair) < UNSAID for pair in itertools.pairwise(sure))
    return None if doubt or any(unexplained(window, placed.words, placed.above_noise > SPEECH)) else placed.words


def align(passes: Passes, windows: list[Window], transcript: Script | None) -> list[Word]:
    if transcript and len(windows) == 1 and (words := _as_given(passes, windows[0], transcript)):
        return in_order(words)

    def place(scripts: list[list[Line]]) -> list[Placed]:
        return passes.place(windows, [[line.word for line in script] for script in scripts])

    def joined(scripts: list[list[Line]]) -> list[Timed]:
        pairs = zip(scripts, place(scripts), strict=True)
        return _across_cuts(passes, windows, [list(zip(lines, each.words, strict=True)) for lines, each in pairs])

    windows = within_reach(passes, windows)
    for recuts in range(RECUTS + 1):
        heard = passes.hear(windows)
        match = Match([each.words for each in heard], transcript or [])
        scripts = match.scripts(frozenset())
        levels = faintest(scripts, None if transcript is None else len(transcript))
        parts = zip(windows, heard, scripts, place(scripts), levels, strict=True)
        finer = [window for part in parts for window in recut(passes, *part)]
        if finer == windows or recuts == RECUTS:
            break
        windows = finer
    timed = joined(scripts)
    if transcript is None:
        said = _credible([word for _, word in timed], lambda word, _: FULL_STOP.match(stop_after(word.text)))
        return in_order(_credible(said, lambda word, following: following.start - word.end > 1))
    refused: set[int] = set()
    for _ in range(2):  # with the worst gone, the next may show
        if more := set(_unsaid(timed)) - refused:
            refused |= more
            timed = joined(match.scripts(refused))
    found, words = {line.place: word for line, word in timed}, []
    for at, (space, text) in enumerate(transcript):
        word = found.get(at) or Word(text=text, start=0, end=0, confidence=0.0, placed=False, spaced=bool(space))
        words.append(word if word.text == text else replace(word, text=text))
    return in_order(words)
