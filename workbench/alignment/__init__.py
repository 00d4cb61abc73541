"""Finds the start and end of each word with Whisper.

`align` takes a known text, and `transcribe` finds the words too.
"""

import os
from dataclasses import replace
from pathlib import Path

import torch
import whisper
from torch import Tensor, nn
from whisper.audio import N_SAMPLES

from ..io.audio import RATE, Audio, as_samples, explaining_memory
from ..io.result import Alignment
from ..io.subtitles.layout import is_verse
from ..io.text import WordList
from ..io.transcripts import Transcript, read_transcript
from ..io.word import Word, collapse_unplaced
from ..models.whisper import library_of, loading
from .core.char_aligner import CharAligner
from .core.cross_attention import language_code
from .core.recording import Recording
from .core.token_aligner import TokenAligner
from .longform import pipeline
from .longform.batching import BatchRunner, progress_bar
from .longform.transcribe import Options, Transcriber
from .longform.windows import split_windows, windows_around

Text = str | os.PathLike[str] | Transcript | None

METHODS: dict[str, type[CharAligner | TokenAligner]] = {"workbench": CharAligner, "whisper": TokenAligner}
_MAX_WORDS_PER_WINDOW = 2000


def as_whisper(model: nn.Module) -> whisper.Whisper:
    """Return the model as a float32 `whisper.Whisper`, converting it if it comes from transformers."""
    if library_of(model) == "transformers":
        return loading.from_transformers(model)
    if not isinstance(model, whisper.Whisper):
        kinds = "a whisper.Whisper, as wb.load_whisper returns, or transformers' WhisperForConditionalGeneration"
        raise TypeError(f"model must be {kinds}, got {type(model).__name__}")
    if model.decoder.ln.weight.dtype != torch.float32:
        raise TypeError(f"model is {model.decoder.ln.weight.dtype}, which Whisper cannot run; call model.float()")
    return model


def spoken_words(transcript: Transcript) -> WordList:
    """Return the transcript's words, except for subtitle annotations that nobody says, such as "[door closes]"."""
    found = transcript.subtitles
    return [word for at, word in enumerate(found.words) if at not in found.silent]


def assemble(found: pipeline.Result, transcript: Transcript | None, language: str | None, seconds: float) -> Alignment:
    """Build the `Alignment`. The words that `spoken_words` left out are put back, as not placed."""
    words, aligned = found.words, iter(found.words)
    if transcript and (silent := transcript.subtitles.silent):
        blank = Word(text="", start=0, end=0, confidence=0.0, placed=False)
        every = enumerate(transcript.subtitles.words)
        words = [
            replace(blank, text=text, spaced=bool(space)) if at in silent else next(aligned)
            for at, (space, text) in every
        ]
    kept = transcript if transcript and (transcript.format != "txt" or is_verse(transcript.lines)) else None
    words, lacking = collapse_unplaced(words), found.untranscribed
    return Alignment(words=words, language=language, duration=seconds, untranscribed=lacking, _transcript=kept)


def _named_after(audio: Audio, found: Alignment) -> Alignment:
    """Record the audio file's name in the alignment, for the first column of a .ctm file."""
    return replace(found, _recording=Path(audio).stem) if isinstance(audio, str | os.PathLike) else found


def _align_longform(
    model: whisper.Whisper,
    samples: Tensor,
    words: WordList | None,
    language: str | None,
    bar: bool,
    options: Options,
    complete: bool = False,
) -> tuple[pipeline.Result, str | None]:
    """Align `words`, or transcribe if that is None. Return the result, and the language that was given or detected."""
    with (
        explaining_memory("the recording", lambda: len(samples) / RATE),
        Recording(model, samples) as recording,
        Transcriber(model, options) as transcriber,
    ):
        windows = split_windows(samples, recording.whole)
        audible = [window for window in windows if not recording.is_silent(window)]
        if not audible and words is None:
            return pipeline.Result([]), language
        language = language or recording.language(audible or windows)
        with progress_bar(2 * len(audible), bar and len(windows) > 1) as progress:
            runner = BatchRunner(recording, transcriber, language, progress)
            if words is None:
                return pipeline.transcribe(runner, windows), language
            return (pipeline.align_complete if complete else pipeline.align)(runner, windows, words), language


def _retime_with_whisper(model: whisper.Whisper, samples: Tensor, ours: list[Word], language: str | None) -> list[Word]:
    """Return the words with the times of Whisper's method.

    That method handles only one window, so our alignment `ours` tells it which words are in each.
    """
    words = list(ours)
    for window, indices in windows_around(ours, len(samples)):
        word_list = [(" " * words[index].spaced, words[index].text) for index in indices]
        timed = TokenAligner(model, samples[window.start : window.stop], word_list, language).stages().words
        for index, word in zip(indices, timed, strict=True):
            start, end = (round(time + window.start / RATE, 3) for time in (word.start, word.end))
            words[index] = replace(word, start=start, end=end)
    return collapse_unplaced(words)


@torch.no_grad()
def align(
    model: nn.Module,
    audio: Audio,
    text: Text = None,
    *,
    language: str | None = None,
    method: str = "workbench",
    complete: bool = False,
    encoding: str | None = None,
    rate: int = RATE,
    progress: bool = True,
) -> Alignment:
    """Find when each word of `text` is spoken in `audio`: a file, or samples at `rate`, of up to 24 hours.

    `text` is a str, or the Path of a text or subtitle file; without it, Whisper transcribes. `language` is a code or a
    name, and is detected if None. `method="whisper"` is Whisper's own method, as a baseline. `complete` says that the
    text is exactly what is said, in order, so every word is placed. `encoding` is the text file's encoding if it is not
    Unicode, and is detected if None.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, got {method!r}")
    if complete and (text is None or method == "whisper"):
        raise ValueError("complete=True needs a text, and the method 'workbench'")
    language = language_code(model := as_whisper(model), language)
    transcript, samples = None if text is None else read_transcript(text, encoding), as_samples(audio, rate=rate)
    words = spoken_words(transcript) if transcript else None
    if words == []:
        found = pipeline.Result([])
    elif method == "whisper" and words and len(words) <= _MAX_WORDS_PER_WINDOW and len(samples) <= N_SAMPLES:
        aligner = TokenAligner(model, samples, words, language)
        found, language = pipeline.Result(aligner.stages().words), aligner.language
    else:
        options = Options(rough=text is not None)
        found, language = _align_longform(model, samples, words, language, progress, options, complete)
        if method == "whisper":
            found = pipeline.Result(_retime_with_whisper(model, samples, found.words, language))
    return _named_after(audio, assemble(found, transcript, language, len(samples) / RATE))


@torch.no_grad()
def transcribe(
    model: nn.Module,
    audio: Audio,
    *,
    language: str | None = None,
    beam_size: int = 1,
    prompt: str | None = None,
    rate: int = RATE,
    progress: bool = True,
) -> Alignment:
    """Return the timed words that Whisper hears in `audio`: a file, or samples at `rate`, of up to 24 hours.

    `prompt` is given to Whisper before every window, for example to show how names are spelled.
    """
    options = Options.checked(beam_size, prompt)
    language, samples = language_code(model := as_whisper(model), language), as_samples(audio, rate=rate)
    found, language = _align_longform(model, samples, None, language, progress, options)
    return _named_after(audio, assemble(found, None, language, len(samples) / RATE))
