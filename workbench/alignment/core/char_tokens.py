"""Whisper's attention when it is made to read a text letter by letter, which is far sharper than by word pieces."""

import bisect
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...io.text import FIGURE, FULL_STOP, Script, spelling, stop_after
from .acoustic_features import CELL
from .cross_attention import FRAME, HeadName, Reader

_LETTERS_A_PASS = 90  # attention blurs after more
_LEAD_IN = 2  # words of the pass before that are spelled again


class Spelled(NamedTuple):
    """A space, then each word's letters and another space. A space's row stands for a pause, if there is one.

    Commas and stops are read too, or the model would not know to look past a pause. They have no rows.
    """

    tokens: list[int]
    starts: list[int]  # the token of each space
    rows: list[int]  # the tokens that have rows
    spaces: list[int]  # the rows before, between and after the words
    figures: list[int]  # the rows of digits and signs
    stops: list[int]  # the rows of the spaces between sentences


@functools.lru_cache(1 << 14)
def _letters(encoding: Any, word: str) -> tuple[list[int], list[int], list[int], bool]:
    """The tokens of its letters, which of them are figures, the tokens after them, and if it ends a sentence."""
    tokens: list[int] = []
    figures: list[int] = []
    for character in spelling(word):
        own = encoding.encode_ordinary(character)
        if FIGURE.match(character):
            figures += range(len(tokens), len(tokens) + len(own))
        tokens += own
    stop = stop_after(word)
    return tokens, figures, encoding.encode_ordinary(stop) + encoding.encode_ordinary(" "), bool(FULL_STOP.match(stop))


def spell(reader: Reader, script: Script) -> Spelled:
    encoding = reader.tokenizer.encoding
    tokens, starts, rows, spaces, figures, stops = text = Spelled(encoding.encode_ordinary(" "), [0], [0], [0], [], [])
    for _, word in script:
        letters, own_figures, after, last = _letters(encoding, word)
        figures += [len(rows) + figure for figure in own_figures]
        rows += range(len(tokens), len(tokens) + len(letters))
        tokens += letters + after
        spaces.append(len(rows))
        stops += [len(rows)] * last
        starts.append(len(tokens) - 1)
        rows.append(len(tokens) - 1)
    return text


def attend(reader: Reader, scripts: Sequence[Script], heads: Sequence[HeadName]) -> list[tuple[Spelled, Tensor]]:
    """Each with [heads, rows, frames]. A letter's row is where it is the input, not the position that predicts it."""

    def history(script: Script, text: Spelled, start: int) -> list[int]:
        """Word pieces, which tell a later pass where it is, and then letters, which tell it how to go on."""
        lead = max(bisect.bisect(text.starts, start) - 1 - _LEAD_IN, 0)
        pieces = reader.tokenizer.encoding.encode_ordinary("".join(" " + word for _, word in script[:lead]))
        return pieces + text.tokens[text.starts[lead] : start]

    texts = [spell(reader, script) for script in scripts]
    histories = [functools.partial(history, *pair) for pair in zip(scripts, texts, strict=True)]
    tokens = [text.tokens for text in texts]
    attention, _ = reader.read(tokens, heads, longest=_LETTERS_A_PASS, histories=histories, whole=False)
    rows = (torch.from_numpy(np.array(text.rows) + len(reader.opening)) for text in texts)
    return [(text, each[:, own]) for text, each, own in zip(texts, attention, rows, strict=True)]


def standardise(attention: Tensor) -> Tensor:
    """How far a letter's attention to a frame stands above that frame's background, on a log scale.

    Music, and the frames where heads rest, draw attention from all letters alike; their background is high. It is the
    geometric mean over the letters, with twenty quiet ones added, so that a single word is not its own background.
    """
    logarithms = attention.clamp(min=1e-9).log().sum(1, keepdim=True) + 20 * -9.0
    background = (logarithms / (attention.shape[1] + 20)).exp()
    return (attention / (10 * background + 0.01)).log1p()


def on_cells(frames: Tensor, lags: Tensor, cells: int) -> Tensor:
    """[heads, rows, frames] at the middle of each cell. A head is read as much later as it lags, in seconds."""
    last = frames.shape[2] - 1
    place = (((torch.arange(cells, device=lags.device) + 0.5) * CELL + lags[:, None]) / FRAME).clamp(0, last)
    before = place.long()[:, None].expand(-1, frames.shape[1], -1)
    return frames.gather(2, before).lerp(frames.gather(2, (before + 1).clamp(max=last)), place.frac()[:, None])
