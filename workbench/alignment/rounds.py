"""Aligns a recording of any length: hear it, deal the text out, place the words, and look again where that failed.

No window depends on the one before it, so nothing drifts, and a bad stretch spoils only itself.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from whisper.audio import HOP_LENGTH, N_SAMPLES

from .audio import RATE
from .hearing import Heard
from .passes import Passes, Placed
from .scripts import Line, Match
from .sound import CELL
from .text import FULL_STOP, Script, stop_after
from .windows import Window, halves
from .word import Word, in_order

Timed = tuple[Line, Word]

_RECUTS = 2
_MISSED = 100  # cells of sound between two words, from which something may have been said there
_MARGIN = 15  # cells that stay with the words beside such a stretch
_SURE, _INVENTED, _UNSAID, _ABSENT = 0.5, 0.3, 0.1, 0.03  # confidences
_CONTEXT = 4  # words on each side of a cut that are placed again
_MOST_LETTERS = 900  # in one window


def _unexplained(window: Window, words: Sequence[Word], sound: np.ndarray) -> Iterator[Window]:
    """Long stretches of sound that hold none of `words`."""
    times = [round((time - window.start / RATE) / CELL) for word in words for time in (word.start, word.end)]
    edges, running = np.clip([0, *times, len(sound)], 0, len(sound)), np.append(0, sound.cumsum())
    for first, last in edges.reshape(-1, 2)[np.diff(running[edges])[::2] >= _MISSED].tolist():
        cells = first + np.flatnonzero(sound[first:last])
        start, stop = min(first + _MARGIN, (first + cells[0]) // 2), max(last - _MARGIN, (last + cells[-1]) // 2)
        yield Window(window.start + int(start) * HOP_LENGTH, window.start + int(stop) * HOP_LENGTH)


def _recut(
    passes: Passes, complete: bool, window: Window, heard: Heard, script: Sequence[Line], placed: Placed
) -> list[Window]:
    """Whisper skips a quiet phrase, is put off by music, or miscounts a repeated one. It hears better in parts.

    If all the text has been dealt out, and this window's was found, then any other sound in it does not matter.
    """
    pairs = list(zip(script, placed.words, strict=True))
    lost = "".join("x" if line.heard and word.confidence < _UNSAID else " " for line, word in pairs)
    if (not heard.speech and not script) or (
        complete and "xxx" not in lost and all(line.place is not None for line in script)
    ):
        return [window]
    trusted = [word for line, word in pairs if word.confidence > _UNSAID or (line.heard and line.place is not None)]
    cuts = [window.start]
    for cut in itertools.chain(*_unexplained(window, trusted, placed.stirring)):
        if cuts[-1] + RATE // 2 <= cut <= window.stop - RATE // 2:
            cuts.append(cut)
    if (len(cuts) == 1 and "xxx" in lost) or (not trusted and heard.speech and window.stop - window.start > 20 * RATE):
        return halves(passes.recording.samples, window)
    return [Window(*pair) for pair in itertools.pairwise([*cuts, window.stop])]


def _within_reach(passes: Passes, windows: list[Window]) -> list[Window]:
    """Halve the windows that hold more than Whisper can write."""
    for _ in range(_RECUTS):
        windows = [
            part
            for window, heard in zip(windows, passes.hear(windows), strict=True)
            for part in (halves(passes.recording.samples, window) if heard.overflowed else [window])
        ]
    return windows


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
        if split or any(word.confidence < _UNSAID and not line.heard for line, word in beside):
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


def _unsaid(timed: Sequence[Timed]) -> Iterator[int]:
    """Runs of words that Whisper neither heard nor found when it was told of them. A short slip is just doubted."""
    for heard, run in itertools.groupby(timed, lambda each: each[0].heard):
        found = [] if heard else list(run)
        doubted = [at for at, (_, word) in enumerate(found) if word.confidence < _SURE]
        found = found[doubted[0] : doubted[-1] + 1] if doubted else []
        if found and np.median([word.confidence for _, word in found]) < _UNSAID:
            letters, seconds = sum(len(word.text) for _, word in found), sum(w.end - w.start for _, w in found)
            if len(found) >= 3 or (letters >= 4 and (found[0][0].missed or seconds < 0.025 * letters)):
                yield from (line.place for line, _ in found if line.place is not None)


def _credible(words: Sequence[Word], apart: Callable[[Word, Word], object]) -> list[Word]:
    """In music and noise Whisper hears phrases such as "Thank you.", which it then cannot find."""
    breaks, kept = [at for at, pair in enumerate(itertools.pairwise(words), 1) if apart(*pair)], list[Word]()
    for first, after in itertools.pairwise([0, *breaks, len(words)] if words else []):
        sure = sorted(word.confidence for word in words[first:after])
        if sure[len(sure) // 2] >= _UNSAID and (len(sure) > 3 or sure[0] >= _INVENTED):
            kept += words[first:after]
    return kept


def _as_given(passes: Passes, window: Window, transcript: Script) -> list[Word] | None:
    """One window whose text fits it needs no transcription."""
    if sum(len(word) for _, word in transcript) > _MOST_LETTERS:
        return None
    (placed,) = passes.place([window], [transcript])
    sure = [word.confidence for word in placed.words]
    doubt = min(sure) < _ABSENT or any(max(pair) < _UNSAID for pair in itertools.pairwise(sure))
    return None if doubt or any(_unexplained(window, placed.words, placed.stirring)) else placed.words


def align(passes: Passes, windows: list[Window], transcript: Script | None) -> list[Word]:
    if transcript and len(windows) == 1 and (words := _as_given(passes, windows[0], transcript)):
        return in_order(words)

    def place(scripts: list[list[Line]]) -> list[Placed]:
        return passes.place(windows, [[line.word for line in script] for script in scripts])

    def joined(scripts: list[list[Line]]) -> list[Timed]:
        pairs = zip(scripts, place(scripts), strict=True)
        return _across_cuts(passes, windows, [list(zip(lines, each.words, strict=True)) for lines, each in pairs])

    windows = _within_reach(passes, windows)
    for recuts in range(_RECUTS + 1):
        heard = passes.hear(windows)
        match = Match([each.words for each in heard], transcript or [])
        scripts = match.scripts(frozenset())
        parts = zip(windows, heard, scripts, place(scripts), strict=True)
        dealt = sum(line.place is not None for script in scripts for line in script)
        complete = transcript is not None and dealt == len(transcript)
        finer = [window for part in parts for window in _recut(passes, complete, *part)]
        if finer == windows or recuts == _RECUTS:
            break
        windows = finer
    timed = joined(scripts)
    if transcript is None:
        said = _credible([word for _, word in timed], lambda word, _: FULL_STOP.match(stop_after(word.text)))
        return in_order(_credible(said, lambda word, following: following.start - word.end > 1))
    if refused := frozenset(_unsaid(timed)):
        timed = joined(match.scripts(refused))
    found, words = {line.place: word for line, word in timed}, []
    for at, (space, text) in enumerate(transcript):
        word = found.get(at) or Word(text=text, start=0, end=0, confidence=0.0, placed=False, spaced=bool(space))
        words.append(word if word.text == text else replace(word, text=text))
    return in_order(words)
