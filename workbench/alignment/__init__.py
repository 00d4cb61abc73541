"""Audio and text in, word times out."""

import os

import numpy as np
import torch
import whisper
from torch import Tensor

from .attention import language_code
from .audio import window_of
from .letters import Letters
from .pieces import Pieces
from .result import Alignment
from .text import split, text_of

Audio = str | os.PathLike[str] | np.ndarray | Tensor
Text = str | os.PathLike[str] | None

METHODS: dict[str, type[Letters | Pieces]] = {"workbench": Letters, "whisper": Pieces}
_MOST_CHARACTERS = 6000  # ten times what quick speech fits into a window


def prepare(
    model: whisper.Whisper, audio: Audio, text: Text, language: str | None
) -> tuple[Tensor, list[tuple[str, str]], str | None]:
    """Check the arguments of `align`, and transcribe if need be. Returns the samples, the words and the language."""
    if not isinstance(model, whisper.Whisper):
        kind = type(model).__name__
        raise TypeError(f"model must be a whisper.Whisper, as wb.load_whisper returns, got {kind}")
    if model.decoder.ln.weight.dtype != torch.float32:
        raise TypeError(f"model is {model.decoder.ln.weight.dtype}, which Whisper cannot run; call model.float()")
    language, given = language_code(model, language), None if text is None else text_of(text)
    samples = window_of(audio)
    if given is None and samples.any():  # Whisper hears words in digital silence
        heard = model.transcribe(samples, language=language, fp16=model.device.type == "cuda")
        given, language = heard["text"], heard["language"]
    words = split(given or "")
    if (count := sum(len(word) for _, word in words)) > _MOST_CHARACTERS:
        raise ValueError(f"text has {count} characters, far more than can be said in 30 s; pass only what is in audio")
    return samples, words, language


@torch.no_grad()
def align(
    model: whisper.Whisper, audio: Audio, text: Text = None, *, language: str | None = None, method: str = "workbench"
) -> Alignment:
    """When each word of `text` is said in `audio`, which is a file or 16 kHz samples, of at most 30 s.

    `text` is a str, or the Path of a file; without it, Whisper transcribes first. `language` is a code or a name, and
    is detected if None. `method="whisper"` is Whisper's own method, as a baseline.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, got {method!r}")
    samples, words, language = prepare(model, audio, text, language)
    if not words:
        return Alignment(words=[], language=language)
    heard = METHODS[method](model, samples, words, language)
    return Alignment(words=heard.stages().words, language=heard.language)
