"""Checks that the text of a clip is what is said in it, by a likelihood ratio.

Whisper first transcribes the clip without seeing the text. Wherever the two differ, the text's words are put into the
transcription, and both versions are scored. Where Whisper has merely misheard, the true words score almost as well as
Whisper's own. A word that is wrong, missing or added scores far worse.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import regex
import torch
import whisper
from rapidfuzz.distance import Levenshtein
from scipy.special import expit
from torch import Tensor
from whisper.normalizers import EnglishTextNormalizer

from ..io.audio import RATE, explaining_memory
from ..io.clips import Clip
from ..io.text import WordList, join, join_unpunctuated, trailing_punctuation
from .core.cross_attention import TeacherForcer
from .core.recording import Recording, Window
from .longform.batching import progress_bar
from .longform.text_matching import normalise
from .longform.transcribe import Options, Transcriber
from .longform.windows import windows_around

# The nats by which the text may score worse than the transcription before the confidence falls to 0.5.
_MISHEARD = (7.0, 8.5, 10.0)  # for a substitution of 1, 2, and 3 or more tokens: rare words are misheard more often
_ADDED = 5.0  # for a word that only the text has, as Whisper sometimes drops one
_MISSING = 0.0  # for a word that only the transcription has, as Whisper hardly ever inserts one
_MIN_LETTERS = 3  # if a heard word is the text's word plus more, and both parts are this long, a word counts as missing


@functools.cache
def _english() -> EnglishTextNormalizer:
    normaliser = EnglishTextNormalizer()
    normaliser.ignore_patterns = "(?!)"  # it would drop "um", which is said or not like any other word
    return normaliser


@functools.lru_cache(1 << 14)
def _spoken_form(text: str, language: str) -> str:
    """Return a key that is equal for texts that sound alike: "Mister" and "Mr.", or "twenty-two" and "22".

    A contraction sounds different from its full form, so its key differs.
    """
    # The normaliser would expand contractions, and drop what is in brackets.
    bare = regex.sub(r"['’()<>\[\]]", "", text)
    return text and normalise((_english()(bare) if language == "en" else "") or bare)


def _differences(written: WordList, heard: WordList, language: str) -> Iterator[tuple[WordList, slice]]:
    """Yield each run of written words that Whisper heard differently, and the slice of `heard` that stands for it."""
    keys = [[_spoken_form(word, language) for _, word in each] for each in (written, heard)]
    for is_equal, run in itertools.groupby(Levenshtein.opcodes(*keys), lambda edit: edit.tag == "equal"):
        first, last = (edits := list(run))[0], edits[-1]
        ours, theirs = slice(first.src_start, last.src_end), slice(first.dest_start, last.dest_end)
        # Also compare with a word of context on each side, or "one hundred" and "100" would differ by "one".
        for more in (0, 1):
            sides = (each[max(at.start - more, 0) : at.stop + more] for each, at in ((written, ours), (heard, theirs)))
            is_equal = is_equal or len({_spoken_form(join(side), language) for side in sides}) == 1
        if not is_equal:
            yield written[ours], theirs


def _allowance(forcer: TeacherForcer, written: WordList, heard: WordList) -> float:
    """Return the nats by which `written` may score worse than `heard`, which depends on the kind of difference."""
    ours, theirs = (_spoken_form(join(each), forcer.language) for each in (written, heard))
    is_long_enough = min(len(ours), len(theirs) - len(ours)) >= _MIN_LETTERS
    if not ours or (is_long_enough and (theirs.startswith(ours) or theirs.endswith(ours))):
        return _MISSING
    bare = join_unpunctuated(written).lower()
    return _MISHEARD[: len(forcer.tokenizer.encoding.encode_ordinary(bare))][-1] if theirs else _ADDED


def _versions(heard: WordList, place: slice, words: WordList) -> set[str]:
    """Return the transcription with `words` at `place`, both as written and in Whisper's case and punctuation."""
    before, replaced, after = join(heard[: place.start]), heard[place], join(heard[place.stop :])
    bare = join_unpunctuated(words)
    stop = trailing_punctuation(replaced[-1][1]) if replaced else ""
    styled = bare.title() if (replaced[0][1][:1].isupper() if replaced else not before) else bare.lower()
    ends = {after, after if before or replaced else after[:2].lower() + after[2:]}  # lower-case a word that was first
    versions = itertools.product({join(words), styled + stop, bare.lower() + stop}, ends)
    return {f" {text[:1].upper()}{text[1:]}" for text in (f"{before}{own}{end}".strip() for own, end in versions)}


def _judge(forcer: TeacherForcer, written: WordList, heard: WordList) -> tuple[float, str]:
    """Return the confidence that the text is what is said, and a description of the difference that lowers it most."""
    found = list(_differences(written, heard, forcer.language))
    if not found:
        return 1.0, ""
    versions = [_versions(heard, place, words) for words, place in found]
    scores = forcer.log_likelihoods({join(heard)}.union(*versions))
    odds = [
        max(scores[text] for text in own) - scores[join(heard)] + _allowance(forcer, words, heard[place])
        for own, (words, place) in zip(versions, found, strict=True)
    ]
    words, place = found[int(np.argmin(odds))]
    theirs, ours = (repr(text.strip()) if (text := join(each)) else "nothing" for each in (heard[place], words))
    return float(expit(min(odds))), f"Whisper hears {theirs} where the text has {ours}"


def _parts(clip: Clip) -> Iterator[tuple[Window, WordList]]:
    """Yield the clip's window and words. A clip that is too long for Whisper yields several parts."""
    start, stop, words = round(clip.start * RATE), round(clip.end * RATE), clip.words
    whole = [(Window(start, stop), list(range(len(words))))]
    for window, indices in whole if stop - start <= whisper.audio.N_SAMPLES else windows_around(words, stop):
        own = [(" " * words[at].spaced, words[at].text) for at in indices]
        yield Window(max(window.start, start), window.stop), own


@torch.no_grad()
def checked(
    model: whisper.Whisper, samples: Tensor, clips: Sequence[Clip], language: str, min_confidence: float, progress: bool
) -> list[Clip]:
    """Return the clips with their confidences set. Those under `min_confidence` are marked as left out."""
    jobs = [(at, *part) for at, clip in enumerate(clips) if not clip.left_out for part in _parts(clip)]
    verdicts = [(float(not clip.left_out), clip.left_out) for clip in clips]
    with (
        explaining_memory("the recording", lambda: len(samples) / RATE),
        Recording(model, samples) as recording,
        Transcriber(model, Options(rough=True)) as transcriber,
        progress_bar(len(jobs), progress, "checking clips") as bar,
    ):
        size = recording.batch_size(8, 64)
        for first in range(0, len(jobs), size):
            batch = jobs[first : first + size]
            encoded = recording.encode([window for _, window, _ in batch])
            transcriptions = transcriber.first_try(encoded, language)
            for (at, window, words), own, heard in zip(batch, encoded, transcriptions, strict=True):
                forcer = TeacherForcer(model, own[None], [window.frames], language)
                verdicts[at] = min(verdicts[at], _judge(forcer, words, heard.words))
            bar.update(len(batch))
    return [
        clip._replace(confidence=round(confidence, 3), left_out=reason if confidence < min_confidence else "")
        for clip, (confidence, reason) in zip(clips, verdicts, strict=True)
    ]
