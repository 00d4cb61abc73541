"""Transcribes windows with no timestamps and no text from the window before, so that they can be batched."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import regex
import torch
import whisper
from torch import Tensor
from whisper.tokenizer import get_tokenizer

from ...io.text import WordList, split
from ...models._common.engine_cache import engine_cache
from ...models.whisper.openai_decoding import task_class

MAX_BEAMS = 16
_RETRY_BEAMS = 5
# The thresholds of Whisper's own `transcribe`.
_MAX_COMPRESSION_RATIO, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6
_REPETITION = regex.compile(r"(.{1,80}?)\1{3,}.{0,80}$", regex.DOTALL)


class Options(NamedTuple):
    beam_size: int = 1
    prompt: str = ""
    retry: bool = True  # a rough transcription that only locates a known text needs no second try

    @classmethod
    def checked(cls, beam_size: int, prompt: str | None) -> Self:
        if isinstance(beam_size, bool) or not hasattr(beam_size, "__index__"):
            raise TypeError(f"beam_size must be a whole number, got {beam_size!r}")
        if not 1 <= beam_size <= MAX_BEAMS:
            raise ValueError(f"beam_size must be from 1 to {MAX_BEAMS}, got {beam_size}")
        if not isinstance(prompt, str | None):
            raise TypeError(f"prompt must be a str, got {type(prompt).__name__}")
        return cls(operator.index(beam_size), (prompt or "").strip())


class Transcription(NamedTuple):
    words: WordList
    overflowed: bool  # it loops, or it hit the token limit in a script that needs many tokens
    speech: bool  # from Whisper's no-speech probability


SILENCE = Transcription([], False, False)
Transcribe = Callable[[Tensor, str], list[Transcription]]  # from encoded windows and their language


def _transcription(result: whisper.DecodingResult, max_tokens: int) -> Transcription:
    overflowed, speech = len(result.tokens) >= max_tokens, not result.no_speech_prob > _MAX_NO_SPEECH
    text = _REPETITION.sub(r"\1", result.text) if overflowed else result.text
    hallucinated = not speech and result.avg_logprob < _MIN_LOGPROB
    return Transcription([] if hallucinated else split(text.replace("\ufffd", "")), overflowed, speech)


@contextlib.contextmanager
def transcriber(model: whisper.Whisper, options: Options) -> Iterator[Transcribe]:
    """It runs our decoding loop without changing the model."""
    task, max_tokens = task_class(whisper.decoding.DecodingTask, {}), model.dims.n_text_ctx // 2
    encoding = get_tokenizer(model.is_multilingual, num_languages=model.num_languages).encoding
    prompt = encoding.encode_ordinary(" " + options.prompt)[4 - max_tokens + 1 :] if options.prompt else None

    def decode(features: Tensor, language: str, beams: int, prompt: list[int] | None) -> list[whisper.DecodingResult]:
        cleanup.callback(engine_cache(model).clear)  # the KV cache of a large batch is too big to keep
        choices = {"beam_size": beams if beams > 1 else None, "prompt": prompt, "fp16": features.dtype == torch.float16}
        return task(model, whisper.DecodingOptions(language=language, without_timestamps=True, **choices)).run(features)

    def transcribe(features: Tensor, language: str) -> list[Transcription]:
        results = decode(features, language, options.beam_size, prompt)
        import os

        if os.environ.get("DBG"):
            for r in results:
                print(
                    f"   ns {r.no_speech_prob:.2f} lp {r.avg_logprob:.2f} cr {r.compression_ratio:.1f} n {len(r.tokens)} {r.text[:110]}"
                )
        return [_transcription(result, max_tokens) for result in results]

    with contextlib.ExitStack() as cleanup:
        yield transcribe
