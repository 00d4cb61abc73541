"""A rough transcription of each window: greedy, with no timestamps or prompt, so that windows can be batched."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex
import torch
import whisper
from torch import Tensor

from ...io.text import WordList, split

Decode = Callable[[Tensor, whisper.DecodingOptions], list[whisper.DecodingResult]]

_REPETITION = regex.compile(r"(.{1,80}?)\1{3,}.{0,80}$", regex.DOTALL)


class Transcription(NamedTuple):
    words: WordList
    overflowed: bool  # it hit the token limit, in a repetition loop or in a script that needs many tokens
    speech: bool  # from Whisper's no-speech probability


SILENCE = Transcription([], False, False)


def transcribe(model: whisper.Whisper, decode: Decode, features: Tensor, language: str) -> Sequence[Transcription]:
    options = whisper.DecodingOptions(language=language, without_timestamps=True, fp16=features.dtype == torch.float16)
    found = []
    for result in decode(features, options):
        overflowed, speech = len(result.tokens) >= model.dims.n_text_ctx // 2, not result.no_speech_prob > 0.6
        text = _REPETITION.sub(r"\1", result.text) if overflowed else result.text
        hallucinated = not speech and result.avg_logprob < -1  # the rule of Whisper's `transcribe`
        found.append(Transcription([] if hallucinated else split(text.replace("\ufffd", "")), overflowed, speech))
    return found
