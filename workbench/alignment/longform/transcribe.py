"""What Whisper hears in each window: a greedy transcription with no timestamps, so that all windows go at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import regex
import torch
import whisper
from torch import Tensor

from ...io.text import Script, split

Decode = Callable[[Tensor, whisper.DecodingOptions], list[whisper.DecodingResult]]

_LOOP = regex.compile(r"(.{1,80}?)\1{3,}.{0,80}$", regex.DOTALL)


class Heard(NamedTuple):
    words: Script
    overflowed: bool  # it ran out of tokens, in a loop or in a script that takes many
    speech: bool  # Whisper's own guess


NOTHING = Heard([], False, False)


def hear(model: whisper.Whisper, decode: Decode, features: Tensor, language: str) -> Sequence[Heard]:
    options = whisper.DecodingOptions(language=language, without_timestamps=True, fp16=features.dtype == torch.float16)
    found = []
    for result in decode(features, options):
        overflowed, speech = len(result.tokens) >= model.dims.n_text_ctx // 2, not result.no_speech_prob > 0.6
        text = _LOOP.sub(r"\1", result.text) if overflowed else result.text
        invented = not speech and result.avg_logprob < -1  # the rule of Whisper's `transcribe`
        found.append(Heard([] if invented else split(text.replace("\ufffd", "")), overflowed, speech))
    return found
