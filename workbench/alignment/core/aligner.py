"""Defines the stages that both aligners share: cross-attention, standardisation, median filter, DTW and words."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...io.word import Word
from ...kernels.median import median_filter
from .cross_attention import HeadIndex


class Stages(NamedTuple):
    standardised: Tensor  # [heads, tokens, frames]
    filtered: Tensor  # [heads, tokens, frames]
    cost: Tensor  # [tokens, steps]
    path: Tensor  # [2, length]: the row and the column of each cell
    words: list[Word]


def row_starts(path: Tensor) -> Tensor:
    """Return the column [rows] at which a DTW path [2, length] enters each row."""
    return path[1][path[0].diff(prepend=path.new_tensor([-1])) > 0]


class Aligner:
    """Aligns one text to one window. The model runs once, in the constructor, so `stages` is cheap to repeat."""

    WIDTH: int  # the default width of the median filter
    STEP: float  # seconds per column of the cost matrix

    language: str
    heads: list[HeadIndex]  # the alignment heads that the method uses
    recorded_heads: list[HeadIndex]  # `heads`, plus the constructor's `extra` heads, which are for display
    attention: Tensor  # [recorded heads, positions, frames]
    rows: slice  # the positions that become rows of the cost matrix

    def standardise(self, attention: Tensor) -> Tensor:
        raise NotImplementedError

    def solve(self, filtered: Tensor, heads: Sequence[HeadIndex]) -> tuple[Tensor, Tensor, list[Word]]:
        """Return the cost matrix of `filtered` [heads, tokens, frames], its DTW path, and the timed words."""
        raise NotImplementedError

    def stages(self, heads: Sequence[HeadIndex] | None = None, width: int | None = None) -> Stages:
        """Align with the given heads and median filter width, and return every intermediate result."""
        heads = self.heads if heads is None else heads
        if not heads:
            raise ValueError("choose at least one head")
        attention = self.attention[[self.recorded_heads.index(name) for name in heads]]
        standardised = self.standardise(attention)
        filtered = median_filter(standardised, width or self.WIDTH)[:, self.rows]
        return Stages(standardised[:, self.rows], filtered, *self.solve(filtered, heads))
