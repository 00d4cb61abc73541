"""Teacher-forces Whisper with one token per character, which gives far sharper cross-attention than its BPE tokens."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...io.text import DIGIT_OR_SYMBOL, SENTENCE_END, WordList, shortened, spelling, trailing_punctuation
from .acoustic_features import STEP_SECONDS
from .cross_attention import HeadIndex, TeacherForcer
from .encoder import FRAME_SECONDS

_CHARS_PER_CHUNK = 90  # attention loses its sharpness in longer chunks
_MIN_REPEATS = 3  # Whisper may lose count of a pair of words that occurs this often
_OVERLAP_WORDS = 2  # words of the previous chunk that are repeated as characters


class CharTokens(NamedTuple):
    """Holds a text as character tokens: a space, then each word followed by a space. A space's row models a pause.

    Punctuation is fed to the model too, or it would not expect a pause, but it gets no row in the cost matrix.
    """

    tokens: list[int]
    starts: list[int]  # the index in `tokens` of each space
    rows: list[int]  # the index in `tokens` of each row of the cost matrix
    spaces: list[int]  # the rows of the spaces before, between and after the words
    digits: list[int]  # the rows of digits and symbols
    spelled: list[int]  # the rows that may hold a pause inside a word, as in a code that is spelled out
    sentence_breaks: list[int]  # the rows of the spaces between sentences
    same_as: list[int]  # each row's match in the first occurrence of its phrase; empty if no phrase is repeated


class WordTokens(NamedTuple):
    tokens: list[int]
    letters: list[tuple[str, int]]  # each letter as it is written, and the index of its first token
    digits: list[int]
    trailing: list[int]  # the tokens of its closing punctuation and of the space after it
    ends_sentence: bool


@functools.lru_cache(1 << 14)
def word_tokens(encoding: Any, word: str) -> WordTokens:
    """Tokenise one word, character by character."""
    tokens: list[int] = []
    letters, digits = list[tuple[str, int]](), list[int]()
    for written, sounds in spelling(short := shortened(word)):
        letters += [(written, len(tokens))] if written and short == word else []
        for character in sounds:
            own = encoding.encode_ordinary(character)
            if DIGIT_OR_SYMBOL.match(character):
                digits += range(len(tokens), len(tokens) + len(own))
            tokens += own
    stop = trailing_punctuation(short)
    trailing = encoding.encode_ordinary(stop) + encoding.encode_ordinary(" ")
    return WordTokens(tokens, letters, digits, trailing, bool(SENTENCE_END.match(stop)))


def _same_as(words: Sequence[tuple[int, ...]], spaces: Sequence[int]) -> list[int]:
    """Return, for each row, the matching row in the first occurrence of its phrase, or [] if no phrase repeats."""
    counts = Counter(pairs := list(itertools.pairwise(words)))
    if max(counts.values(), default=0) < _MIN_REPEATS:
        return []
    rows, first = list(range(spaces[-1] + 1)), dict[tuple[int, ...], int]()
    for at, word in enumerate(words):
        if any(counts[pair] >= _MIN_REPEATS for pair in pairs[max(at - 1, 0) : at + 1]):
            start = first.setdefault(word, spaces[at]) + 1
            rows[spaces[at] + 1 : spaces[at + 1]] = range(start, start + len(word))
    return rows


def tokenise_chars(encoding: Any, words: WordList) -> CharTokens:
    """Tokenise the words character by character, and note which rows need special scores."""
    text = CharTokens(encoding.encode_ordinary(" "), [0], [0], [0], [], [], [], [])
    tokens, starts, rows, spaces, digits, spelled, sentence_breaks, same_as = text
    has_small_letters = any(word.islower() for _, word in words)  # in all-caps text, capitals do not mark an acronym
    for _, word in words:
        own = word_tokens(encoding, word)
        digits += [len(rows) + at for at in own.digits]
        if own.digits or (has_small_letters and word.isupper()):
            # Allow pauses only in the word's inner rows, if it has any, or it would absorb the pauses around it.
            spelled += range(len(rows) + (len(own.tokens) > 2), len(rows) + len(own.tokens) - 1)
        rows += range(len(tokens), len(tokens) + len(own.tokens))
        tokens += own.tokens + own.trailing
        spaces.append(len(rows))
        sentence_breaks += [len(rows)] * own.ends_sentence
        starts.append(len(tokens) - 1)
        rows.append(len(tokens) - 1)
    same_as += _same_as([tuple(word_tokens(encoding, word).tokens) for _, word in words], spaces)
    return text


def char_attention(
    forcer: TeacherForcer, word_lists: Sequence[WordList], heads: Sequence[HeadIndex]
) -> list[tuple[CharTokens, Tensor]]:
    """Return each window's tokens and its attention [heads, rows, frames].

    A character's row is the position where it is the input, and not the position that predicts it.
    """
    encoding = forcer.tokenizer.encoding

    def history(words: WordList, text: CharTokens, start: int) -> list[int]:
        """Return a chunk's context: the earlier words as BPE tokens, to locate the chunk, then a few as characters."""
        lead = max(bisect.bisect(text.starts, start) - 1 - _OVERLAP_WORDS, 0)
        earlier = "".join(" " + shortened(word) for _, word in words[:lead])
        return encoding.encode_ordinary(earlier) + text.tokens[text.starts[lead] : start]

    texts = [tokenise_chars(encoding, words) for words in word_lists]
    histories = [functools.partial(history, *pair) for pair in zip(word_lists, texts, strict=True)]
    tokens = [text.tokens for text in texts]
    attention, _ = forcer.run(tokens, heads, max_chunk=_CHARS_PER_CHUNK, histories=histories, need_states=False)
    rows = (torch.from_numpy(np.array(text.rows) + len(forcer.sot_sequence)) for text in texts)
    return [(text, each[:, own]) for text, each, own in zip(texts, attention, rows, strict=True)]


def standardise(attention: Tensor) -> Tensor:
    """Return `attention` [heads, rows, frames] relative to each frame's background, on a log scale.

    Music and attention sinks draw attention from all characters alike, so their background is high. The background is
    the geometric mean over the rows. A prior of 20 pseudo-rows with low attention keeps a single word from being its
    own background. A softmax spreads thin over a held note or a repeated word, so rows with low peaks are raised first.
    """
    attention = attention * (0.15 / attention.amax(2, keepdim=True)).sqrt()
    logarithms = attention.clamp(min=1e-9).log_().sum(1, keepdim=True) + 20 * -9.0
    background = (logarithms / (attention.shape[1] + 20)).exp()
    attention /= 10 * background + 0.01
    return attention.add_(1).log_() if attention.is_cpu else attention.log1p_()  # a CPU's log1p takes ten times as long


def resample_to_steps(frames: Tensor, lags: Tensor, steps: int) -> Tensor:
    """Shift each head of [heads, rows, frames] by its lag in seconds, and sum them as [rows, steps of 10 ms]."""
    last = frames.shape[2] - 1
    seconds = (torch.arange(steps, device=lags.device) + 0.5) * STEP_SECONDS + lags[:, None]
    place = (seconds / FRAME_SECONDS).clamp(0, last)
    first = (last + 1) * torch.arange(len(frames), device=lags.device)[:, None]
    sources = torch.cat([first + place.long(), first + (place.long() + 1).clamp(max=last)]).T
    shares = torch.cat([1 - place.frac(), place.frac()]).T
    return F.embedding_bag(sources, frames.mT.flatten(0, 1), mode="sum", per_sample_weights=shares).T.contiguous()
