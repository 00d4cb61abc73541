"""What the two methods share: the stages from attention to a path."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...io.word import Word
from ...kernels.median import median_filter
from .cross_attention import HeadName


class Stages(NamedTuple):
    standardised: Tensor  # [heads, tokens, frames], as is the next
    filtered: Tensor
    cost: Tensor  # [tokens, steps]
    path: Tensor
    words: list[Word]


def entries(path: Tensor) -> Tensor:
    """The column at which a path enters each row."""
    return path[1][path[0].diff(prepend=path.new_tensor([-1])) > 0]


class Method:
    """One text heard against one window. The model runs once, when this is made; `stages` does not need it."""

    WIDTH: int  # of the median filter
    STEP: float  # seconds, between columns of the cost

    language: str
    heads: list[HeadName]  # those that the method uses
    kept: list[HeadName]  # those, and any others that were asked for
    attention: Tensor  # of the kept heads
    rows: slice  # which of its positions are rows of the cost

    def standardise(self, attention: Tensor) -> Tensor:
        raise NotImplementedError

    def solve(self, filtered: Tensor, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor, list[Word]]:
        """The cost, its cheapest path, and the words."""
        raise NotImplementedError

    def stages(self, heads: Sequence[HeadName] | None = None, width: int | None = None) -> Stages:
        heads = self.heads if heads is None else heads
        if not heads:
            raise ValueError("choose at least one head")
        attention = self.attention[[self.kept.index(name) for name in heads]]
        standardised = self.standardise(attention)
        filtered = median_filter(standardised, width or self.WIDTH)[:, self.rows]
        return Stages(standardised[:, self.rows], filtered, *self.solve(filtered, heads))
