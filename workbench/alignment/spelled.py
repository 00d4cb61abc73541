"""Whisper's attention when it is made to read a text letter by letter, which is far sharper than by word pieces."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH

from .attention import FRAME, HeadName, Reader
from .sound import CELL
from .text import FIGURE, spelling

_LETTERS_A_PASS = 200  # attention blurs after more
_LEAD_IN = 2  # words of the pass before that are spelled again


class Spelled(NamedTuple):
    """A space, then each word's letters and another space. A space's row stands for a pause, if there is one."""

    tokens: list[int]
    spaces: list[int]  # the rows before, between and after the words
    figures: list[int]  # the rows of digits and signs


def reader_for(model: whisper.Whisper, samples: Tensor, language: str | None) -> Reader:
    """The audio is padded with silence. Zeros after the spectrogram would be a loud noise."""
    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(samples), model.dims.n_mels)
    return Reader(model, mel, len(samples) // (2 * HOP_LENGTH) + 1, language)


def spell(reader: Reader, words: Sequence[str]) -> Spelled:
    tokens, spaces = reader.encode(" "), [0]
    figures: list[int] = []
    for word in words:
        for character in spelling(word) + " ":
            own = reader.encode(character)
            if FIGURE.match(character):
                figures += range(len(tokens), len(tokens) + len(own))
            tokens += own
        spaces.append(len(tokens) - 1)
    return Spelled(tokens, spaces, figures)


def attend(reader: Reader, words: Sequence[str], spelled: Spelled, heads: Sequence[HeadName]) -> Tensor:
    """[heads, rows, frames]. A letter's row is the position at which it is the input, not the one that predicts it."""

    def history(start: int) -> list[int]:
        """Word pieces, which tell a later pass where it is, and then letters, which tell it how to go on."""
        lead = max(bisect.bisect(spelled.spaces, start) - 1 - _LEAD_IN, 0)
        return (
            reader.encode("".join(" " + word for word in words[:lead])) + spelled.tokens[spelled.spaces[lead] : start]
        )

    attention, _ = reader.read(spelled.tokens, heads, longest=_LETTERS_A_PASS, history=history, whole=False)
    return attention[:, len(reader.opening) :]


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
