"""Whisper's own method, the baseline: word pieces, and the heads that the model lists."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FRAMES, N_SAMPLES

from ...io.text import Script, spoken_part
from ...io.word import Word
from ...kernels.dtw import dtw
from .aligner import Method, entries
from .cross_attention import FRAME, HeadName, Reader, encoded


@functools.lru_cache(1 << 14)
def _pieces(encoding: Any, space: str, word: str) -> tuple[list[int], int, int]:
    tokens, spoken = encoding.encode_ordinary(space + word), spoken_part(word)  # <|endoftext|> stays text
    first, last = (len((space + word[:end]).encode()) for end in (spoken.start, spoken.stop))
    ends = list(itertools.accumulate(map(len, encoding.decode_tokens_bytes(tokens))))
    return tokens, sum(end <= first for end in ends), sum(end < last for end in ends) + 1


def tokenise(reader: Reader, script: Script) -> tuple[list[int], list[tuple[int, int]]]:
    """The text as Whisper would write it, and for each word the range of tokens that are not just its punctuation."""
    tokens: list[int] = []
    spans = []
    for space, word in script:
        own, first, after = _pieces(reader.tokenizer.encoding, space, word)
        spans.append((len(tokens) + first, len(tokens) + after))
        tokens += own
    return tokens, spans


def listed_heads(model: whisper.Whisper) -> list[HeadName]:
    """Whisper's default is the upper half of the layers. It also serves where the model lacks what it lists."""
    layers, heads = model.dims.n_text_layer, model.dims.n_text_head
    table = getattr(model, "alignment_heads", None)
    listed = [] if table is None else [(layer, head) for layer, head in table.cpu().to_dense().nonzero().tolist()]
    if listed and all(layer < layers and head < heads for layer, head in listed):
        return listed
    return list(itertools.product(range(layers // 2, layers), range(heads)))


class Pieces(Method):
    """The same times as `whisper.timing.find_alignment`, for any number of tokens."""

    WIDTH, STEP = 7, FRAME

    def __init__(
        self,
        model: whisper.Whisper,
        samples: Tensor,
        words: Script,
        language: str | None,
        also: Sequence[HeadName] = (),
    ) -> None:
        columns = len(samples) // HOP_LENGTH
        mel = whisper.log_mel_spectrogram(samples, model.dims.n_mels, padding=N_SAMPLES)[:, :columns]
        features = encoded(model, whisper.pad_or_trim(mel, N_FRAMES)[None])  # as `transcribe` pads it
        reader = Reader(model, features, [columns // 2], language)
        tokens, self._spans = tokenise(reader, words)
        self.language, self._words = reader.language, words
        self.heads = listed_heads(model)
        self.kept = sorted({*self.heads, *also})
        (self.attention,), states = reader.read([[*tokens, reader.tokenizer.eot]], self.kept)
        self.rows = slice(len(reader.opening) - 1, -1)  # a token's row is the position that predicts it
        (self._chances,) = reader.chances(states, [tokens])

    def standardise(self, attention: Tensor) -> Tensor:
        spread, mean = torch.std_mean(attention, dim=1, keepdim=True, unbiased=False)
        return (attention - mean) / spread.clamp(min=1e-30)

    def solve(self, filtered: Tensor, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor, list[Word]]:
        cost = -filtered.mean(0)
        path = dtw([cost])[0].cpu()
        times = [round(column * FRAME, 3) for column in entries(path).tolist()]
        words = []
        for (space, text), (first, after) in zip(self._words, self._spans, strict=True):
            start, end = times[first], times[after]
            placed = end > start
            sure = round(self._chances[first:after].mean().item(), 3) if placed else 0.0
            words.append(Word(text=text, start=start, end=end, confidence=sure, placed=placed, spaced=bool(space)))
        return cost, path, words
