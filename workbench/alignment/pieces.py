"""Whisper's own method, the baseline: word pieces, and the heads that the model lists."""

import itertools
from collections.abc import Sequence

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FRAMES, N_SAMPLES

from ..kernels.dtw import dtw
from .attention import FRAME, HeadName, Reader
from .method import Method, entries
from .result import Word
from .text import spoken_part


def tokenise(reader: Reader, words: Sequence[tuple[str, str]]) -> tuple[list[int], list[slice]]:
    """The text as Whisper would write it, and for each word the tokens that are not just its punctuation."""
    tokens: list[int] = []
    spans = []
    for space, word in words:
        own, spoken = reader.encode(space + word), spoken_part(word)
        first, last = (len((space + word[:end]).encode()) for end in (spoken.start, spoken.stop))
        ends = list(itertools.accumulate(map(len, reader.tokenizer.encoding.decode_tokens_bytes(own))))
        before, through = sum(end <= first for end in ends), sum(end < last for end in ends) + 1
        spans.append(slice(len(tokens) + before, len(tokens) + through))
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
        words: Sequence[tuple[str, str]],
        language: str | None,
        also: Sequence[HeadName] = (),
    ) -> None:
        columns = len(samples) // HOP_LENGTH
        mel = whisper.log_mel_spectrogram(samples, model.dims.n_mels, padding=N_SAMPLES)[:, :columns]
        reader = Reader(model, whisper.pad_or_trim(mel, N_FRAMES), columns // 2, language)  # as `transcribe` pads it
        tokens, self._spans = tokenise(reader, words)
        self.language, self._texts = reader.language, [word for _, word in words]
        self.heads = listed_heads(model)
        self.kept = sorted({*self.heads, *also})
        self.attention, states = reader.read([*tokens, reader.tokenizer.eot], self.kept)
        self.rows = slice(len(reader.opening) - 1, -1)  # a token's row is the position that predicts it
        self._chances = reader.chances(states, tokens)

    def standardise(self, attention: Tensor) -> Tensor:
        spread, mean = torch.std_mean(attention, dim=1, keepdim=True, unbiased=False)
        return (attention - mean) / spread.clamp(min=1e-30)

    def solve(self, filtered: Tensor, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor, list[Word]]:
        cost = -filtered.mean(0)
        path = dtw([cost])[0].cpu()
        times = [round(column * FRAME, 3) for column in entries(path).tolist()]
        words = []
        for text, span in zip(self._texts, self._spans, strict=True):
            start, end = times[span.start], times[span.stop]
            placed = end > start
            sure = round(self._chances[span].mean().item(), 4) if placed else 0.0
            words.append(Word(text=text, start=start, end=end, confidence=sure, placed=placed))
        return cost, path, words
