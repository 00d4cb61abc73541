"""Teacher-forces Whisper with one token per character, which gives far sharper cross-attention than its BPE tokens."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...io.text import DIGIT_OR_SYMBOL, SENTENCE_END, WordList, spelling, trailing_punctuation
from .acoustic_features import STEP_SECONDS
from .cross_attention import FRAME_SECONDS, HeadIndex, TeacherForcer

_CHARS_PER_CHUNK = 90  # attention loses its sharpness in longer chunks
_OVERLAP_WORDS = 2  # words of the previous chunk that are repeated as characters


class CharTokens(NamedTuple):
    """A space, then each word's characters followed by a space. The row of a space models an optional pause.

    Punctuation is fed to the model too, or it would not expect a pause, but it gets no row in the cost matrix.
    """

    tokens: list[int]
    starts: list[int]  # the index in `tokens` of each space
    rows: list[int]  # the index in `tokens` of each row of the cost matrix
    spaces: list[int]  # the rows of the spaces before, between and after the words
    digits: list[int]  # the rows of digits and signs
    sentence_breaks: list[int]  # the rows of the spaces between sentences


@functools.lru_cache(1 << 14)
def _word_tokens(encoding: Any, word: str) -> tuple[list[int], list[int], list[int], bool]:
    """Returns the character tokens, which of them are digits, the trailing tokens, and whether a sentence ends."""
    tokens: list[int] = []
    digits: list[int] = []
    for character in spelling(word):
        own = encoding.encode_ordinary(character)
        if DIGIT_OR_SYMBOL.match(character):
            digits += range(len(tokens), len(tokens) + len(own))
        tokens += own
    stop = trailing_punctuation(word)
    trailing = encoding.encode_ordinary(stop) + encoding.encode_ordinary(" ")
    return tokens, digits, trailing, bool(SENTENCE_END.match(stop))


def tokenise_chars(forcer: TeacherForcer, words: WordList) -> CharTokens:
    encoding = forcer.tokenizer.encoding
    text = CharTokens(encoding.encode_ordinary(" "), [0], [0], [0], [], [])
    tokens, starts, rows, spaces, digits, sentence_breaks = text
    for _, word in words:
        letters, own_digits, after, last = _word_tokens(encoding, word)
        digits += [len(rows) + digit for digit in own_digits]
        rows += range(len(tokens), len(tokens) + len(letters))
        tokens += letters + after
        spaces.append(len(rows))
        sentence_breaks += [len(rows)] * last
        starts.append(len(tokens) - 1)
        rows.append(len(tokens) - 1)
    return text


def char_attention(
    forcer: TeacherForcer, word_lists: Sequence[WordList], heads: Sequence[HeadIndex]
) -> list[tuple[CharTokens, Tensor]]:
    """Returns each window's tokens and its attention [heads, rows, frames].

    A character's row is the position where it is the input, and not the position that predicts it.
    """

    def history(words: WordList, text: CharTokens, start: int) -> list[int]:
        """Earlier words as BPE tokens, which locate the chunk in the audio; then a few more as characters."""
        lead = max(bisect.bisect(text.starts, start) - 1 - _OVERLAP_WORDS, 0)
        bpe = forcer.tokenizer.encoding.encode_ordinary("".join(" " + word for _, word in words[:lead]))
        return bpe + text.tokens[text.starts[lead] : start]

    texts = [tokenise_chars(forcer, words) for words in word_lists]
    histories = [functools.partial(history, *pair) for pair in zip(word_lists, texts, strict=True)]
    tokens = [text.tokens for text in texts]
    attention, _ = forcer.run(tokens, heads, max_chunk=_CHARS_PER_CHUNK, histories=histories, need_states=False)
    rows = (torch.from_numpy(np.array(text.rows) + len(forcer.sot_sequence)) for text in texts)
    return [(text, each[:, own]) for text, each, own in zip(texts, attention, rows, strict=True)]


def standardise(attention: Tensor) -> Tensor:
    """Each character's attention to a frame, relative to that frame's background, on a log scale.

    Music and attention sinks draw attention from all characters alike, so their background is high. The background is
    the geometric mean over the rows. A prior of 20 pseudo-rows with low attention keeps a single word from being its
    own background.
    """
    logarithms = attention.clamp(min=1e-9).log().sum(1, keepdim=True) + 20 * -9.0
    background = (logarithms / (attention.shape[1] + 20)).exp()
    return (attention / (10 * background + 0.01)).log1p()


def resample_to_steps(frames: Tensor, lags: Tensor, steps: int) -> Tensor:
    """Interpolate [heads, rows, frames] to the 10 ms grid, shifting each head by its lag in seconds."""
    last = frames.shape[2] - 1
    seconds = (torch.arange(steps, device=lags.device) + 0.5) * STEP_SECONDS + lags[:, None]
    place = (seconds / FRAME_SECONDS).clamp(0, last)
    before = place.long()[:, None].expand(-1, frames.shape[1], -1)
    return frames.gather(2, before).lerp(frames.gather(2, (before + 1).clamp(max=last)), place.frac()[:, None])
