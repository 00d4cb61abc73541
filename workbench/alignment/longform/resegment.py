"""Decides which windows must be split and transcribed again, because Whisper missed some of their speech."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from whisper.audio import HOP_LENGTH

from ...io.audio import RATE
from ...io.word import UNSPOKEN
from ..core.acoustic_features import STEP_SECONDS
from ..core.confidence import ScoredWord
from ..core.recording import Window
from .batching import BatchRunner
from .text_matching import WindowWord
from .transcribe import Transcription
from .untranscribed import SURE_VOICE
from .windows import split_in_half

MAX_ROUNDS = 3
_MIN_UNEXPLAINED = 100  # this many steps of sound between two words suggest missed speech
_VOICE = 0.5  # the probability from which a step counts as speech
_MARGIN = 15  # steps on each side of missed speech that stay with the neighbouring words


def _unexplained_speech(window: Window, words: Sequence[ScoredWord], is_sound: np.ndarray) -> Iterator[Window]:
    """Yield the long stretches of sound that no word covers, or that a word covers without attending to it."""
    spans = ((word.start, *(word.unattended if word.unattended[1] else ()), word.end) for word in words)
    times = [round((time - window.start / RATE) / STEP_SECONDS) for time in itertools.chain(*spans)]
    edges, running = np.clip([0, *times, len(is_sound)], 0, len(is_sound)), np.append(0, is_sound.cumsum())
    for first, last in edges.reshape(-1, 2)[np.diff(running[edges])[::2] >= _MIN_UNEXPLAINED].tolist():
        steps = first + np.flatnonzero(is_sound[first:last])
        start, stop = min(first + _MARGIN, (first + steps[0]) // 2), max(last - _MARGIN, (last + steps[-1]) // 2)
        yield Window(window.start + int(start) * HOP_LENGTH, window.start + int(stop) * HOP_LENGTH)


def split_at_missed_speech(
    window: Window,
    transcription: Transcription,
    window_text: Sequence[WindowWord],
    aligned: Sequence[ScoredWord],
    voice: np.ndarray,
    threshold: float,
) -> list[Window]:
    """Split a window around the sound that no trusted word explains, or return it whole if there is none.

    Whisper skips quiet phrases and miscounts repeats, but less often in a short window. A step counts as sound if its
    probability in `voice` [steps] is over `threshold`.
    """
    if not transcription.speech and not window_text:
        return [window]
    pairs = zip(window_text, aligned, strict=True)
    trusted = [
        word for entry, word in pairs if word.confidence > UNSPOKEN or (entry.recognised and entry.position is not None)
    ]
    cuts = [window.start]
    for cut in itertools.chain(*_unexplained_speech(window, trusted, voice > threshold)):
        if cuts[-1] + RATE // 2 <= cut <= window.stop - RATE // 2:
            cuts.append(cut)
    return [Window(*pair) for pair in itertools.pairwise([*cuts, window.stop])]


def speech_thresholds(window_texts: Sequence[Sequence[WindowWord]], count: int | None) -> list[float]:
    """Return, for each window, the probability of a voice above which unexplained sound is transcribed again.

    `count` is the number of words in the transcript, or None if there is no transcript. The threshold is high if every
    word is assigned to a window, as a second transcription would then mostly waste time. It is 0 where some words are
    left over, because their speaker may be too far from the microphone for the voice detector.
    """
    if count is None:
        return [_VOICE] * len(window_texts)
    positions = ((entry.position, at) for at, entries in enumerate(window_texts) for entry in entries)
    assigned = [(position, at) for position, at in positions if position is not None]
    thresholds = [SURE_VOICE if len(assigned) == count else _VOICE] * len(window_texts)
    bounded = [(-1, 0), *assigned, (count, len(window_texts) - 1)]
    for (position, first), (following, last) in itertools.pairwise(bounded):
        if following - position > 3 and last - first <= 1:
            thresholds[first] = thresholds[last] = 0.0
    return thresholds


def split_overflowing(runner: BatchRunner, windows: list[Window]) -> list[Window]:
    """Halve the windows whose transcription hit Whisper's token limit."""
    for _ in range(MAX_ROUNDS):
        windows = [
            part
            for window, transcription in zip(windows, runner.transcribe(windows), strict=True)
            for part in (split_in_half(runner.recording.samples, window) if transcription.overflowed else [window])
        ]
    return windows
