"""Runs long-form forced alignment: transcribe each window, match the transcript to the windows, then align each one.

No window depends on the previous one, so errors do not accumulate. Further stages correct what the transcription got
wrong. docs/alignment.md measures how much each stage helps.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from whisper.audio import HOP_LENGTH

from ...io.audio import RATE
from ...io.text import WordList, ends_sentence
from ...io.word import UNSPOKEN, Interval, Word, collapse_unplaced, split_between
from ..core.acoustic_features import STEP_SECONDS
from ..core.confidence import ScoredWord
from ..core.recording import Window
from . import untranscribed
from .batching import BatchRunner
from .repair import force_align, realign_lost_text
from .resegment import MAX_ROUNDS, speech_thresholds, split_at_missed_speech, split_overflowing
from .text_matching import TranscriptMatcher
from .timed_text import TimedWord, align_texts, unspoken

_MIN_SHORT_PHRASE_CONFIDENCE = 0.3  # a transcribed phrase of up to three words is dropped if any word scores lower
# A single window is first aligned directly, with no transcription. That result is kept if it is within these limits.
_MAX_DIRECT_CHARS, _MIN_DIRECT_CONFIDENCE = 900, 0.4
_MAX_LETTER_SECONDS = 0.28  # a longer letter may cover a word that the text lacks


class Result(NamedTuple):
    words: list[Word]
    untranscribed: tuple[Interval, ...] = ()


def _drop_hallucinations(words: Sequence[ScoredWord], is_break: Callable[[Word, Word], object]) -> list[ScoredWord]:
    """Split the words into phrases where `is_break`, and drop the phrases that aligned with low confidence.

    In music and noise, Whisper hallucinates phrases such as "Thank you."
    """
    kept: list[ScoredWord] = []
    for phrase in split_between(words, is_break):
        confidences = sorted(word.confidence for word in phrase)
        is_short_and_unsure = len(confidences) <= 3 and confidences[0] < _MIN_SHORT_PHRASE_CONFIDENCE
        if confidences[len(confidences) // 2] >= UNSPOKEN and not is_short_and_unsure:
            kept += phrase
    return kept


def _align_directly(runner: BatchRunner, window: Window, transcript: WordList) -> list[ScoredWord] | None:
    """Align the whole transcript to a single window, with no transcription. Return None if it does not fit well."""
    if sum(len(word) for _, word in transcript) > _MAX_DIRECT_CHARS:
        return None
    (words,) = runner.align([window], [transcript])
    # A word that absorbs a missing word has an overlong letter. Only the last letter before a pause may be long.
    held = [
        letter.end - letter.start
        for word, after in itertools.zip_longest(words, words[1:])
        for letter in word.letters[: None if after and after.start == word.end else -1]
    ]
    doubtful = (
        min(word.confidence for word in words) < _MIN_DIRECT_CONFIDENCE or max(held, default=0) > _MAX_LETTER_SECONDS
    )
    return None if doubtful or untranscribed.unexplained_voice(words, *runner.voice([window])).any() else words


def _transcribe_and_match(
    runner: BatchRunner, windows: list[Window], transcript: WordList | None
) -> tuple[list[Window], TranscriptMatcher]:
    """Transcribe the windows and match them to the transcript, splitting them and trying again where speech is missed.

    Return the final windows, and their match with the transcript.
    """
    windows = split_overflowing(runner, windows)
    for attempt in itertools.count():
        transcription = runner.transcribe(windows)
        match = TranscriptMatcher([each.words for each in transcription], transcript or [])
        texts = match.window_words()
        thresholds = speech_thresholds(texts, None if transcript is None else len(transcript))
        aligned = runner.align(windows, [[entry.word for entry in text] for text in texts])
        parts = zip(windows, transcription, texts, aligned, runner.voice(windows), thresholds, strict=True)
        finer = [window for part in parts for window in split_at_missed_speech(*part)]
        if finer == windows or attempt == MAX_ROUNDS:
            break
        windows = finer
    return windows, match


def _remove_overlaps(words: list[Word], seconds: float, shortest: float) -> list[Word]:
    """Move words just enough that none overlaps another, ends after `seconds`, or lasts less than `shortest`."""
    reserved = shortest * ((np.arange(2 * len(words)) + 1) // 2)
    times = np.maximum.accumulate(np.ravel([(word.start, word.end) for word in words]) - reserved)
    times = times.clip(max=math.floor(1000 * seconds + 1e-6) / 1000 - shortest * len(words)) + reserved
    for at, (word, (start, end)) in enumerate(zip(words, times.round(3).reshape(-1, 2).tolist(), strict=True)):
        if (word.start, word.end) != (start, end):
            cuts = itertools.pairwise(np.linspace(start, end, len(word.letters) + 1).round(3).tolist())
            letters = tuple(Interval(letter.text, *cut) for letter, cut in zip(word.letters, cuts, strict=True))
            words[at] = replace(word, start=start, end=end, letters=letters)
    return words


def _transcript_words(timed: Sequence[TimedWord], transcript: WordList) -> list[Word]:
    """Return every word of the transcript in its own spelling. Those that `timed` lacks are not placed."""
    found, words = {entry.position: word.final() for entry, word in timed}, []
    for at, (space, text) in enumerate(transcript):
        word = found.get(at) or Word(text=text, start=0, end=0, confidence=0.0, placed=False, spaced=bool(space))
        words.append(word if word.text == text else replace(word, text=text))
    return collapse_unplaced(words)


def transcribe(runner: BatchRunner, windows: list[Window]) -> Result:
    """Transcribe the windows, and align what Whisper hears."""
    windows, match = _transcribe_and_match(runner, windows, None)
    said = [word for _, word in align_texts(runner, windows, match.window_words())]
    said = _drop_hallucinations(said, lambda word, _: ends_sentence(word.text))
    said = _drop_hallucinations(said, lambda word, following: following.start - word.end > 1)
    return Result(collapse_unplaced([word.final() for word in said]))


def align(runner: BatchRunner, windows: list[Window], transcript: WordList) -> Result:
    """Align a transcript that may lack some of the speech, and may have text that is not spoken."""
    if len(windows) == 1 and (direct := _align_directly(runner, windows[0], transcript)):
        return Result(collapse_unplaced([word.final() for word in direct]))
    windows, match = _transcribe_and_match(runner, windows, transcript)
    timed = align_texts(runner, windows, match.window_words())
    if rejected := set(unspoken(timed)):
        timed = align_texts(runner, windows, match.window_words(rejected))
    voice = np.zeros(windows[-1].stop // HOP_LENGTH, np.float16)
    for window, own in zip(windows, runner.voice(windows), strict=True):
        voice[window.start // HOP_LENGTH :][: len(own)] = own
    timed = realign_lost_text(runner, timed, transcript, voice)
    timed = untranscribed.insert_missing_words(runner, windows, timed, voice)
    timed = untranscribed.drop_unlikely_fillers(runner, windows, timed)
    words = _remove_overlaps(_transcript_words(timed, transcript), windows[-1].stop / RATE, 0)
    return Result(words, tuple(untranscribed.stretches(timed)))


def align_complete(runner: BatchRunner, windows: list[Window], transcript: WordList) -> Result:
    """Align a transcript that is all that is said. Every word gets a time, and lasts at least one step."""
    seconds = windows[-1].stop / RATE
    if (timed := force_align(runner, windows, transcript, range(len(transcript)), lambda run: True)) is None:
        count = f"the text's {len(transcript)} words cannot all be said in {seconds:.1f} s"
        raise ValueError(f"{count}, so it is not complete; leave that option out to find the part that is spoken")
    words = [replace(word.final(), placed=True) for _, word in timed]
    return Result(_remove_overlaps(words, seconds, STEP_SECONDS))
