"""Implements the baseline: Whisper's own alignment method, with BPE tokens and the model's listed alignment heads."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import whisper
from torch import Tensor
from whisper import Whisper
from whisper.audio import HOP_LENGTH, N_FRAMES, N_SAMPLES

from ...io.text import WordList, shortened, spoken_part
from ...io.word import Word
from ...kernels.dtw import dtw
from .aligner import Aligner, row_starts
from .cross_attention import HeadIndex, TeacherForcer
from .encoder import FRAME_SECONDS, encode


@functools.lru_cache(1 << 14)
def _word_tokens(encoding: Any, space: str, word: str) -> tuple[list[int], int, int]:
    tokens, spoken = encoding.encode_ordinary(space + word), spoken_part(word)  # <|endoftext|> stays text
    first, last = (len((space + word[:end]).encode()) for end in (spoken.start, spoken.stop))
    ends = list(itertools.accumulate(map(len, encoding.decode_tokens_bytes(tokens))))
    return tokens, sum(end <= first for end in ends), sum(end < last for end in ends) + 1


def tokenise(forcer: TeacherForcer, words: WordList) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the text's BPE tokens, and each word's range of tokens without its punctuation."""
    tokens: list[int] = []
    spans = []
    for space, word in words:
        own, first, after = _word_tokens(forcer.tokenizer.encoding, space, shortened(word))
        spans.append((len(tokens) + first, len(tokens) + after))
        tokens += own
    return tokens, spans


def default_heads(model: Whisper) -> list[HeadIndex]:
    """Return the model's listed alignment heads or, if it has no valid list, all heads in the decoder's upper half."""
    layers, heads = model.dims.n_text_layer, model.dims.n_text_head
    table = getattr(model, "alignment_heads", None)
    listed = [] if table is None else [(layer, head) for layer, head in table.cpu().to_dense().nonzero().tolist()]
    if listed and all(layer < layers and head < heads for layer, head in listed):
        return listed
    return list(itertools.product(range(layers // 2, layers), range(heads)))


class TokenAligner(Aligner):
    """Gives the same times as `whisper.timing.find_alignment`, for any number of tokens."""

    WIDTH, STEP = 7, FRAME_SECONDS

    def __init__(
        self, model: Whisper, samples: Tensor, words: WordList, language: str | None, extra: Sequence[HeadIndex] = ()
    ) -> None:
        columns = len(samples) // HOP_LENGTH
        mel = whisper.log_mel_spectrogram(samples, model.dims.n_mels, padding=N_SAMPLES)[:, :columns]
        features = encode(model, whisper.pad_or_trim(mel, N_FRAMES)[None])  # as `transcribe` pads it
        forcer = TeacherForcer(model, features, [columns // 2], language)
        tokens, self._spans = tokenise(forcer, words)
        self.language, self._words = forcer.language, words
        self.heads = default_heads(model)
        self.recorded_heads = sorted({*self.heads, *extra})
        (self.attention,), states = forcer.run([[*tokens, forcer.tokenizer.eot]], self.recorded_heads)
        self.rows = slice(len(forcer.sot_sequence) - 1, -1)  # a token's row is the position that predicts it
        (self._probabilities,) = forcer.token_probabilities(states, [tokens])

    def standardise(self, attention: Tensor) -> Tensor:
        std, mean = torch.std_mean(attention, dim=1, keepdim=True, unbiased=False)
        return (attention - mean) / std.clamp(min=1e-30)

    def solve(self, filtered: Tensor, heads: Sequence[HeadIndex]) -> tuple[Tensor, Tensor, list[Word]]:
        cost = -filtered.mean(0)
        path = dtw([cost])[0].cpu()
        times = [round(column * FRAME_SECONDS, 3) for column in row_starts(path).tolist()]
        words = []
        for (space, text), (first, after) in zip(self._words, self._spans, strict=True):
            start, end = times[first], times[after]
            placed = end > start
            score = round(self._probabilities[first:after].mean().item(), 3) if placed else 0.0
            words.append(Word(text=text, start=start, end=end, confidence=score, placed=placed, spaced=bool(space)))
        return cost, path, words
