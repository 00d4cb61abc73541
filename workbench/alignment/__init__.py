"""Audio and text in, word times out."""

import os
from dataclasses import replace

import torch
import whisper
from torch import Tensor
from whisper.audio import N_SAMPLES

from ..io.audio import RATE, Audio, samples_of
from ..io.result import Alignment
from ..io.text import Script, split
from ..io.transcripts import text_of
from ..io.word import Word, in_order
from ..models.whisper import fast_decoding
from .core.char_aligner import Letters
from .core.cross_attention import language_code
from .core.recording import Recording
from .core.token_aligner import Pieces
from .longform import pipeline
from .longform.batching import Passes, progress_bar
from .longform.windows import cut, excerpts

Text = str | os.PathLike[str] | None

METHODS: dict[str, type[Letters | Pieces]] = {"workbench": Letters, "whisper": Pieces}
_MOST_FOR_WHISPER = 2000  # words in one window


def prepare(
    model: whisper.Whisper, audio: Audio, text: Text, language: str | None
) -> tuple[Tensor, Script | None, str | None]:
    """Check the arguments of `align`. Returns the samples, the words if they are given, and the language if known."""
    if not isinstance(model, whisper.Whisper):
        kind = type(model).__name__
        raise TypeError(f"model must be a whisper.Whisper, as wb.load_whisper returns, got {kind}")
    if model.decoder.ln.weight.dtype != torch.float32:
        raise TypeError(f"model is {model.decoder.ln.weight.dtype}, which Whisper cannot run; call model.float()")
    language, words = language_code(model, language), None if text is None else split(text_of(text))
    return samples_of(audio), words, language


def _ours(
    model: whisper.Whisper, samples: Tensor, words: Script | None, language: str | None, bar: bool
) -> tuple[list[Word], str | None]:
    with Recording(model, samples) as recording, fast_decoding(model) as decode:
        windows = cut(samples, recording.whole)
        sounding = [window for window in windows if not recording.silent(window)]
        if not sounding and words is None:
            return [], language
        language = language or recording.language(sounding or windows)
        with progress_bar(2 * len(sounding), bar and len(windows) > 1) as progress:
            return pipeline.align(Passes(recording, decode, language, progress), windows, words), language


def _by_whisper(model: whisper.Whisper, samples: Tensor, ours: list[Word], language: str | None) -> list[Word]:
    """Whisper's method knows one window only, so ours tells it which words are in each."""
    words = list(ours)
    for window, places in excerpts(ours, len(samples)):
        script = [(" " * words[place].spaced, words[place].text) for place in places]
        timed = Pieces(model, samples[window.start : window.stop], script, language).stages().words
        for place, word in zip(places, timed, strict=True):
            start, end = (round(time + window.start / RATE, 3) for time in (word.start, word.end))
            words[place] = replace(word, start=start, end=end)
    return in_order(words)


@torch.no_grad()
def align(
    model: whisper.Whisper,
    audio: Audio,
    text: Text = None,
    *,
    language: str | None = None,
    method: str = "workbench",
    progress: bool = True,
) -> Alignment:
    """When each word of `text` is said in `audio`, which is a file or 16 kHz samples, of up to 24 hours.

    `text` is a str, or the Path of a text or subtitle file; without it, Whisper transcribes. `language` is a code or a
    name, and is detected if None. `method="whisper"` is Whisper's own method, as a baseline.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, got {method!r}")
    samples, script, language = prepare(model, audio, text, language)
    if script == []:
        words: list[Word] = []
    elif method == "whisper" and script and len(script) <= _MOST_FOR_WHISPER and len(samples) <= N_SAMPLES:
        heard = Pieces(model, samples, script, language)
        words, language = heard.stages().words, heard.language
    else:
        words, language = _ours(model, samples, script, language, progress)
        words = _by_whisper(model, samples, words, language) if method == "whisper" else words
    return Alignment(words=words, language=language, duration=len(samples) / RATE)
