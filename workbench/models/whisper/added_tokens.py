"""Lets openai-whisper's classes run a fine-tune that has added tokens.

Added tokens follow the timestamps in the model's vocabulary. But openai-whisper takes only the ids before EOT for text,
and every id from the first timestamp on for a timestamp. So its code and our kernels see the ids in another order:

    the model's own ids:    text, EOT and the other special tokens, timestamps, added tokens
    the reordered ids:      text, added tokens, EOT and the other special tokens, timestamps

The weights, the logits, and the arguments and results of the model's methods all have the model's own ids.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import whisper
from torch import Tensor
from whisper import decoding, tokenizer
from whisper.decoding import DecodingOptions, DecodingResult, DecodingTask
from whisper.timing import add_word_timestamps

from .word_timestamps import with_globals

ENGLISH, MULTILINGUAL, V3 = BASE_SIZES = 51864, 51865, 51866  # the sizes of Whisper's stock vocabularies
_BYPASS_THE_METHODS = {("whisper.transcribe", "transcribe"), ("whisper.decoding", "__init__")}


class Vocabulary(NamedTuple):
    """Converts between the model's own ids and the reordered ids. With no added tokens, the two are the same."""

    base_size: int
    spellings: tuple[str | None, ...] = ()  # each added token's text: "" for a special one, and None if it is unknown
    languages: tuple[str, ...] = ()  # the added tokens that name a language

    @property
    def text_size(self) -> int:
        """Return the number of Whisper's own text tokens."""
        return 50256 + (self.base_size >= MULTILINGUAL)

    def reordered(self, tokens: Iterable[int]) -> list[int]:
        """Convert the model's own ids to reordered ids."""
        text, base, added = self.text_size, self.base_size, len(self.spellings)
        return [each if each < text else each + added if each < base else each - base + text for each in tokens]

    def own(self, tokens: Any) -> Any:
        """Convert a reordered id, or a tensor of them, to the model's own ids."""
        if not (added := len(self.spellings)):
            return tokens
        is_added = (tokens >= self.text_size) & (tokens < self.text_size + added)
        return tokens + is_added * (self.base_size - self.text_size) - (tokens >= self.text_size + added) * added

    def parts(self, values: Tensor, axis: int = 0) -> list[Tensor]:
        """Split an embedding or logits along `axis` into views that, concatenated, are in the reordered ids."""
        if not self.spellings:
            return [values]
        text, special, added = values.tensor_split([self.text_size, self.base_size], axis)
        return [text, added, special]

    def check_spelled(self, reordered: Iterable[int]) -> None:
        """Raise a ValueError if any of those ids is an added token whose text is unknown."""
        for index in (each - self.text_size for each in reordered):
            if 0 <= index < len(self.spellings) and self.spellings[index] is None:
                raise ValueError(
                    f"the model has written its added token {self.base_size + index}, whose spelling is in none of "
                    "its files. Save the model and its tokenizer in one folder with save_pretrained, and load that"
                )


class _Encoding:
    """Provides the methods of tiktoken's `Encoding` that Whisper and the aligner use, with the reordered ids."""

    def __init__(self, stock: Any, vocabulary: Vocabulary) -> None:
        self._stock, self._vocabulary = stock, vocabulary
        self._ids = {text: vocabulary.text_size + at for at, text in enumerate(vocabulary.spellings) if text}
        self._added = [("\ufffd" if text is None else text).encode() for text in vocabulary.spellings]
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self.special_tokens_set, self.eot_token = stock.special_tokens_set, self.encode_single_token("<|endoftext|>")

    def encode_single_token(self, text: str) -> int:
        return self._vocabulary.reordered([self._stock.encode_single_token(text)])[0]

    def encode(self, text: str, **options: Any) -> list[int]:
        """Tokenise `text` as transformers does: cut out the added tokens first, and apply BPE to the rest."""
        tokens = []
        for at, part in enumerate(self._pattern.split(text)):
            tokens += [self._ids[part]] if at % 2 else self._vocabulary.reordered(self._stock.encode(part, **options))
        return tokens

    def encode_ordinary(self, text: str) -> list[int]:
        return self.encode(text, disallowed_special=())

    def decode_tokens_bytes(self, tokens: Iterable[int]) -> list[bytes]:
        base, own = self._vocabulary.base_size, map(self._vocabulary.own, tokens)
        return [self._stock.decode_single_token_bytes(t) if t < base else self._added[t - base] for t in own]

    def decode(self, tokens: Iterable[int], errors: str = "replace") -> str:
        return b"".join(self.decode_tokens_bytes(tokens)).decode(errors=errors)


@functools.lru_cache(32)
def _reordered_tokenizer(vocabulary: Vocabulary, multilingual: bool, **options: Any) -> Any:
    stock = tokenizer.get_tokenizer(multilingual, **options)
    ours = dataclasses.replace(stock, encoding=_Encoding(stock.encoding, vocabulary), special_tokens={})
    ours.non_speech_tokens = stock.non_speech_tokens  # do not suppress a symbol that the fine-tune added on purpose
    return ours


def vocabulary_of(model: Any) -> Vocabulary:
    return model.vocabulary if isinstance(model, WhisperWithAddedTokens) else Vocabulary(model.dims.n_vocab)


def tokenizer_of(model: Any, language: str | None = None) -> Any:
    """Return the model's tokenizer, which uses the reordered ids."""
    vocabulary = vocabulary_of(model)
    get = functools.partial(_reordered_tokenizer, vocabulary) if vocabulary.spellings else tokenizer.get_tokenizer
    return get(model.is_multilingual, num_languages=model.num_languages, language=language)


class _Inference(decoding.PyTorchInference):
    def logits(self, tokens: Tensor, audio_features: Tensor) -> Tensor:
        vocabulary = self.model.vocabulary
        return torch.cat(vocabulary.parts(super().logits(vocabulary.own(tokens), audio_features), -1), -1)


def new_task(cls: Any, model: Any, options: DecodingOptions) -> Any:
    """Create a `DecodingTask` of the class `cls`. Its options and results use the reordered ids."""
    if not isinstance(model, WhisperWithAddedTokens):
        return cls(model, options)
    task, get = cls.__new__(cls), functools.partial(_reordered_tokenizer, model.vocabulary)
    with_globals(cls.__init__, get_tokenizer=get, PyTorchInference=_Inference)(task, model, options)
    return task


class _Reordered:
    """Wraps the model so that it takes and returns reordered ids, for Whisper's `transcribe` and `detect_language`."""

    def __init__(self, model: "WhisperWithAddedTokens") -> None:
        self._model, self._vocabulary = model, model.vocabulary

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, mel: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat(self._vocabulary.parts(self._model(mel, self._vocabulary.own(tokens)), -1), -1)

    def logits(self, tokens: Tensor, features: Tensor) -> Tensor:
        return torch.cat(self._vocabulary.parts(self._model.logits(self._vocabulary.own(tokens), features), -1), -1)

    def decode(self, mel: Tensor, options: Any) -> DecodingResult:
        prompt = list(map(self._vocabulary.own, options.prompt))
        result = self._model.decode(mel, dataclasses.replace(options, prompt=prompt))
        return dataclasses.replace(result, tokens=self._vocabulary.reordered(result.tokens))


class WhisperWithAddedTokens(whisper.Whisper):
    """Extends Whisper so that `decode` and `transcribe` treat added tokens as text.

    Like Whisper's own methods, they read the globals `DecodingTask` and `add_word_timestamps`. `accelerate` replaces
    those globals, so it needs to know nothing of this class.
    """

    vocabulary: Vocabulary

    @property
    def is_multilingual(self) -> bool:
        return self.vocabulary.base_size >= MULTILINGUAL

    @property
    def num_languages(self) -> int:
        """Return the number of languages, or raise if the caller is `whisper.transcribe` or `whisper.decode`.

        Those functions would take added tokens for timestamps. They read this property to choose a tokenizer, which is
        our only chance to stop them.
        """
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        decodes = (caller.f_globals.get("__name__"), caller.f_code.co_name) in _BYPASS_THE_METHODS
        if decodes and caller.f_globals["get_tokenizer"] is tokenizer.get_tokenizer and any(self.vocabulary.spellings):
            raise ValueError(
                "whisper.transcribe(model) and whisper.decode(model) would take this model's added tokens for "
                "timestamps; call model.transcribe or model.decode"
            )
        return 100 if self.vocabulary.base_size == V3 else 99

    def detect_language(self, mel: Tensor, tokenizer: Any = None) -> Any:
        if self.vocabulary.languages:
            raise ValueError(
                f"this model has added languages ({', '.join(self.vocabulary.languages)}), which openai-whisper can "
                "neither detect nor select. Name one of Whisper's own languages, or use transformers' generate"
            )
        is_reordered = isinstance(getattr(tokenizer, "encoding", None), _Encoding)
        return whisper.detect_language(_Reordered(self) if is_reordered else self, mel, tokenizer)

    @torch.no_grad()
    def decode(self, mel: Tensor, options: Any = None, **changes: Any) -> Any:
        options, vocabulary = dataclasses.replace(options or DecodingOptions(), **changes), self.vocabulary
        given = {name: getattr(options, name) for name in ("prompt", "prefix", "suppress_tokens")}
        if isinstance(listed := options.suppress_tokens, str) and listed:
            given["suppress_tokens"] = map(int, listed.split(","))
        ids = {name: vocabulary.reordered(each) for name, each in given.items() if not isinstance(each, str | None)}
        task = new_task(DecodingTask, self, dataclasses.replace(options, **ids))
        results: Sequence[Any] = task.run(mel[None] if mel.ndim == 2 else mel)
        vocabulary.check_spelled(token for each in results for token in each.tokens)
        results = [dataclasses.replace(each, tokens=list(map(vocabulary.own, each.tokens))) for each in results]
        return results[0] if mel.ndim == 2 else results

    def transcribe(self, audio: Any, **options: Any) -> dict[str, Any]:
        get = functools.partial(_reordered_tokenizer, self.vocabulary)
        function = with_globals(whisper.transcribe, get_tokenizer=get, add_word_timestamps=add_word_timestamps)
        result = function(_Reordered(self), audio, **options)
        for segment in result["segments"]:
            segment["tokens"] = list(map(self.vocabulary.own, segment["tokens"]))
        return result
