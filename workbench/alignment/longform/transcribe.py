"""Transcribes windows in batches, without timestamps.

The first try needs no text from other windows. A window that loops or scores badly gets a second try, with beam search
and with the first try's text of the preceding windows as a prompt. So errors do not pass from window to window.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import regex
import torch
import whisper
from torch import Tensor

from ...io.text import WordList, split
from ...models.state import state_of
from ...models.whisper.added_tokens import new_task, tokenizer_of, vocabulary_of
from ...models.whisper.openai_decoding import task_class

MAX_BEAMS = 16
_RETRY_BEAMS, _RETRY_LOGPROB = 5, -0.2  # below this mean log-probability, beams remove a tenth of the word errors
_SHORT_CONTEXT = 64  # a prompt takes this many tokens of earlier text if there are too few for a full one
_MAX_COMPRESSION_RATIO, _MIN_LOGPROB, _MAX_NO_SPEECH = 2.4, -1.0, 0.6  # the thresholds of Whisper's own `transcribe`
# In music or noise, Whisper wants to begin with "[Music]" or "♪". Those are suppressed, so it invents words instead.
# Speech after a musical intro begins the same way, but then goes on for more than a few tokens, and scores well.
_MIN_ANNOTATION, _MAX_INVENTED_LOGPROB, _MAX_INVENTED_TOKENS = 0.3, -0.45, 4
_REPETITION = regex.compile(r"(.{1,80}?)\1{3,}.{0,80}$", regex.DOTALL)


class Options(NamedTuple):
    beam_size: int = 1
    prompt: str = ""
    rough: bool = False  # the transcription only has to locate a known text, so there is no second try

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
    overflowed: bool  # its words hit the token limit, in a repetition loop or in a script that needs many tokens
    speech: bool  # from Whisper's no-speech probability
    doubtful: bool = False  # it is worth a second try
    tokens: Sequence[int] = ()  # for the prompt of a later window; none if it loops


SILENCE = Transcription([], False, False)


def _loops(result: whisper.DecodingResult) -> bool:
    return result.compression_ratio > _MAX_COMPRESSION_RATIO


class Transcriber:
    """Transcribes with our fast decoding loop, without patching the model."""

    def __init__(self, model: whisper.Whisper, options: Options) -> None:
        self._model, self._options, self._max_tokens = model, options, model.dims.n_text_ctx // 2
        self._task, self._has_run = task_class(whisper.decoding.DecodingTask, {}), False
        encoding = tokenizer_of(model).encoding
        self._max_prompt = self._max_tokens - 4  # leaves room for the start tokens and `_max_tokens` of output
        self._prompt = encoding.encode_ordinary(f" {options.prompt}")[-self._max_prompt :] if options.prompt else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._has_run:
            state_of(self._model).clear()  # the KV cache of a large batch is too big to keep

    def _decode(self, features: Tensor, language: str, beams: int, prompts: list[list[int]]) -> tuple[Any, list[float]]:
        """Return Whisper's results, and each one's probability of beginning with an annotation such as "[Music]".

        `features` is [windows, frames, width], and the prompts must have equal lengths.
        """
        self._has_run, annotations = True, list[float]()
        choices = {"beam_size": beams if beams > 1 else None, "fp16": features.dtype == torch.float16}
        options = whisper.DecodingOptions(language=language, prompt=prompts[0], without_timestamps=True, **choices)
        task = new_task(self._task, self._model, options)
        marks, task.prompts = list(task.tokenizer.non_speech_tokens), prompts
        task.on_prefill = lambda logits: annotations.extend(logits.float().softmax(-1)[:, marks].sum(1).tolist())
        results = task.run(features)
        if not self._options.rough:
            vocabulary_of(self._model).check_spelled(token for result in results for token in result.tokens)
        return results, annotations or [0.0] * len(results)  # Whisper's own loop never calls `on_prefill`

    def _transcription(self, result: whisper.DecodingResult, speech: bool) -> Transcription:
        overflowed = len(result.tokens) >= self._max_tokens
        # Drop a looping phrase, as it is probably a hallucination. When locating a known text, keep one copy.
        text = _REPETITION.sub(r"\1" * self._options.rough, result.text) if overflowed else result.text
        tokens = () if _loops(result) else result.tokens
        words = split(text.replace("\ufffd", ""))
        return Transcription(words, overflowed and (self._options.rough or len(words) > 1), speech, tokens=tokens)

    def first_try(self, features: Tensor, language: str) -> list[Transcription]:
        """Transcribe encoded windows [windows, frames, width], and drop the words of any that hold no speech."""
        found, (beams, _, rough) = [], self._options
        for result, annotation in zip(
            *self._decode(features, language, beams, [self._prompt] * len(features)), strict=True
        ):
            speech, logprob = not result.no_speech_prob > _MAX_NO_SPEECH, result.avg_logprob
            poor = _loops(result) or logprob < _MAX_INVENTED_LOGPROB or len(result.tokens) <= _MAX_INVENTED_TOKENS
            transcription = self._transcription(result, speech)
            if poor and annotation > _MIN_ANNOTATION and not rough:
                found.append(Transcription([], False, speech))
            elif not speech and logprob < _MIN_LOGPROB:
                found.append(transcription._replace(words=[], tokens=()))
            else:
                found.append(
                    transcription._replace(doubtful=not rough and (_loops(result) or logprob < _RETRY_LOGPROB))
                )
        return found

    def prompt_after(self, earlier: Sequence[Transcription]) -> list[int]:
        """Return the prompt for a second try: the user's, followed by the end of the earlier windows' text.

        It has one of three lengths, because the prompts of a batch must be equally long.
        """
        tokens, room = [token for each in earlier for token in each.tokens], self._max_prompt - len(self._prompt)
        count = max(count for count in (0, _SHORT_CONTEXT, room) if count <= min(len(tokens), room))
        return self._prompt + tokens[len(tokens) - count :]

    def second_try(
        self, features: Tensor, language: str, prompts: list[list[int]], first: Sequence[Transcription]
    ) -> list[Transcription]:
        """Transcribe again with beams and prompts. The `first` try is kept if the second loops or gives up halfway."""
        results, _ = self._decode(features, language, max(self._options.beam_size, _RETRY_BEAMS), prompts)
        return [
            old._replace(doubtful=False)
            if _loops(new) or 2 * len(new.tokens) <= len(old.tokens)
            else self._transcription(new, old.speech)
            for new, old in zip(results, first, strict=True)
        ]
