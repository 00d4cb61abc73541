"""Long-form forced alignment: transcribe each window, match the transcript to the windows, then align each one.

Windows that fail are split and tried again. No window depends on the previous one, so errors do not accumulate.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from whisper.audio import N_SAMPLES

from ...io.audio import RATE
from ...io.text import WordList, ends_sentence
from ...io.word import Word, collapse_unplaced
from ..core.confidence import UNSPOKEN
from ..core.recording import Window
from .batching import AlignedWindow, BatchRunner
from .resegment import MAX_ROUNDS, SPEECH_DB, resegment, speech_thresholds, split_overflowing, unexplained_speech
from .text_matching import TranscriptMatcher, WindowWord

TimedWord = tuple[WindowWord, Word]

_CONFIDENT, _HALLUCINATED, _ABSENT = 0.5, 0.3, 0.03  # confidence thresholds
_MIN_SECONDS_PER_CHAR = 0.03  # normal speech takes twice this
_CONTEXT = 4  # words on each side of a window boundary that are realigned
_MAX_CHARS = 900  # for a direct alignment of one window


def _realign_boundaries(
    runner: BatchRunner, windows: Sequence[Window], parts: Sequence[Sequence[TimedWord]]
) -> list[TimedWord]:
    """Concatenate the windows' words, and realign those around a boundary that may have split or misassigned one."""
    timed = [each for part in parts for each in part]
    spans: list[slice] = []
    bridges: list[Window] = []
    for window, at in zip(windows[:-1], itertools.accumulate(map(len, parts)), strict=False):
        first, last = max(at - _CONTEXT, spans[-1].stop if spans else 0), min(at + _CONTEXT, len(timed))
        if not first < at < last:
            continue
        cut, beside = window.stop / RATE, timed[at - 1 : at + 1]
        split = min(cut - beside[0][1].end, beside[1][1].start - cut) < 0.025
        if split or any(word.confidence < UNSPOKEN and not entry.recognised for entry, word in beside):
            start = max(timed[first][1].start - 0.2, timed[first - 1][1].end if first else 0, 0)
            stop = min(timed[last - 1][1].end + 0.2, timed[last][1].start if last < len(timed) else np.inf)
            bridge = Window(round(start * RATE), min(round(stop * RATE), windows[-1].stop))
            overlaps = bridges and bridge.start < bridges[-1].stop
            if RATE // 2 <= bridge.stop - bridge.start <= N_SAMPLES and not overlaps:
                spans.append(slice(first, last))
                bridges.append(bridge)
    placed = runner.align(bridges, [[entry.word for entry, _ in timed[span]] for span in spans])
    for span, realigned in zip(spans, placed, strict=True):
        timed[span] = [(entry, word) for (entry, _), word in zip(timed[span], realigned.words, strict=True)]
    return timed


def _squeezed(words: Sequence[Word]) -> bool:
    return sum(word.end - word.start for word in words) < _MIN_SECONDS_PER_CHAR * sum(len(word.text) for word in words)


def _unspoken(timed: Sequence[TimedWord]) -> Iterator[int]:
    """The transcript positions of runs of words that Whisper did not recognise, and that also aligned badly.

    A single short word is kept, with its low confidence, because it looks the same as a recognition error.
    """
    for recognised, run in itertools.groupby(timed, lambda each: each[0].recognised):
        found = [] if recognised else list(run)
        omitted = bool(found) and found[0][0].omitted
        doubted = [at for at, (_, word) in enumerate(found) if word.confidence < _CONFIDENT or _squeezed([word])]
        found = found[doubted[0] : doubted[-1] + 1] if doubted else []
        words = [word for _, word in found]
        if len(words) >= 3 or sum(len(word.text) for word in words) >= 4:
            unsure, squeezed = np.median([word.confidence for word in words]) < UNSPOKEN, _squeezed(words)
            if (unsure or squeezed) if omitted else unsure and (squeezed or len(words) >= 3):
                yield from (entry.position for entry, _ in found if entry.position is not None)


def _drop_hallucinations(words: Sequence[Word], is_break: Callable[[Word, Word], object]) -> list[Word]:
    """In music and noise, Whisper hallucinates phrases such as "Thank you.", which then align with low confidence."""
    breaks, kept = [at for at, pair in enumerate(itertools.pairwise(words), 1) if is_break(*pair)], list[Word]()
    for first, after in itertools.pairwise([0, *breaks, len(words)] if words else []):
        confidences = sorted(word.confidence for word in words[first:after])
        if confidences[len(confidences) // 2] >= UNSPOKEN and (len(confidences) > 3 or confidences[0] >= _HALLUCINATED):
            kept += words[first:after]
    return kept


def _align_directly(runner: BatchRunner, window: Window, transcript: WordList) -> list[Word] | None:
    """Try a single window with the whole transcript. If that fits, no transcription is needed; if not, returns None."""
    if sum(len(word) for _, word in transcript) > _MAX_CHARS:
        return None
    (placed,) = runner.align([window], [transcript])
    confidences = [word.confidence for word in placed.words]
    doubtful = min(confidences) < _ABSENT or any(max(pair) < UNSPOKEN for pair in itertools.pairwise(confidences))
    missed = unexplained_speech(window, placed.words, placed.above_noise > SPEECH_DB)
    return None if doubtful or any(missed) else placed.words


def align(runner: BatchRunner, windows: list[Window], transcript: WordList | None) -> list[Word]:
    if transcript and len(windows) == 1 and (words := _align_directly(runner, windows[0], transcript)):
        return collapse_unplaced(words)

    def align_all(window_texts: list[list[WindowWord]]) -> list[AlignedWindow]:
        return runner.align(windows, [[entry.word for entry in window_text] for window_text in window_texts])

    def merged(window_texts: list[list[WindowWord]]) -> list[TimedWord]:
        pairs = zip(window_texts, align_all(window_texts), strict=True)
        parts = [list(zip(entries, each.words, strict=True)) for entries, each in pairs]
        return _realign_boundaries(runner, windows, parts)

    windows = split_overflowing(runner, windows)
    for attempt in range(MAX_ROUNDS + 1):
        transcription = runner.transcribe(windows)
        match = TranscriptMatcher([each.words for each in transcription], transcript or [])
        window_texts = match.window_words(frozenset())
        levels = speech_thresholds(window_texts, None if transcript is None else len(transcript))
        parts = zip(windows, transcription, window_texts, align_all(window_texts), levels, strict=True)
        finer = [window for part in parts for window in resegment(runner, *part)]
        if finer == windows or attempt == MAX_ROUNDS:
            break
        windows = finer
    timed = merged(window_texts)
    if transcript is None:
        said = _drop_hallucinations([word for _, word in timed], lambda word, _: ends_sentence(word.text))
        return collapse_unplaced(_drop_hallucinations(said, lambda word, following: following.start - word.end > 1))
    rejected: set[int] = set()
    for _ in range(2):  # removing the worst words may reveal others
        if more := set(_unspoken(timed)) - rejected:
            rejected |= more
            timed = merged(match.window_words(rejected))
    found, words = {entry.position: word for entry, word in timed}, []
    for at, (space, text) in enumerate(transcript):
        word = found.get(at) or Word(text=text, start=0, end=0, confidence=0.0, placed=False, spaced=bool(space))
        words.append(word if word.text == text else replace(word, text=text))
    return collapse_unplaced(words)
