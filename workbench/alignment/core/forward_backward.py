"""A soft path: every path near the cheapest one has a vote on each boundary, by the exponential of its score.

The rows of a score matrix take their turns, and boundary r is the instant at which row r begins. A path's score is
the sum of its cells, plus a bonus for the instant of each boundary, less a toll for each row: one toll for using it,
and another for skipping it. Sums over all paths then factor into a chain, which is walked once in each direction.
A row's cells sum to a difference of two running totals, so each step of that walk is one more running total.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels._common.numba_utils import in_parallel, jit

REACH = 25  # a boundary may move this many cells from the cheapest path
NEVER = -1e9


class Chain(NamedTuple):
    """On the CPU. Choice k of a boundary is the instant k − REACH cells from its centre."""

    centres: Tensor  # [rows + 1]
    bonus: Tensor  # [rows + 1, choices]
    starts: Tensor  # [rows, choices]: a row's running total at each choice of its start,
    ends: Tensor  # and of its end
    tolls: Tensor  # [rows, 2]


def chain(score: Tensor, bonus: Tensor, tolls: Tensor, entered: Tensor) -> Chain:
    """`score` [rows, cells], `bonus` [rows + 1, cells + 1], `tolls` [rows, 2]; the cheapest path `entered` [rows]."""
    centres = F.pad(entered, (0, 1), value=score.shape[1])
    wanted = centres[:, None] + torch.arange(-REACH, REACH + 1, device=score.device)
    instants = wanted.clamp(0, score.shape[1])
    barred = wanted != instants
    barred[0, REACH + 1 :] = barred[-1, :REACH] = True
    running = F.pad(score.cumsum(1), (1, 0))
    totals = (running.gather(1, instants[:-1]), running.gather(1, instants[1:]))
    parts = (centres, bonus.gather(1, instants).masked_fill(barred, NEVER), *totals, tolls)
    return Chain(*(part.cpu() for part in parts))


@jit
def _arriving(
    centres: np.ndarray, bonus: np.ndarray, starts: np.ndarray, ends: np.ndarray, tolls: np.ndarray, way: int
) -> np.ndarray:
    """For each choice of each boundary, the log of the sum over all ways to reach it. Time runs back if `way` is −1."""
    sums, choices = bonus.astype(np.float64), bonus.shape[1]
    ways, before = np.empty(choices), np.zeros(choices + 1)
    for row in range(len(starts)):
        most = -np.inf
        for start in range(choices):
            most = max(most, sums[row, start] - way * starts[row, start])
        for start in range(choices):
            ways[start] = np.exp(sums[row, start] - way * starts[row, start] - most)
            before[start + 1] = before[start] + ways[start]
        used, skipped = np.exp(-tolls[row, 0]), np.exp(-tolls[row, 1])
        for end in range(choices):
            same = end + way * (centres[row + 1] - centres[row])  # the start at this very instant
            total = used * before[same] + skipped * ways[same] if same < choices else used * before[choices]
            sums[row + 1, end] += most + way * ends[row, end] + np.log(total) if total else NEVER
    return sums


@jit
def _medians(
    centres: np.ndarray, bonus: np.ndarray, starts: np.ndarray, ends: np.ndarray, tolls: np.ndarray
) -> np.ndarray:
    """Each choice's votes are spread over one cell around it."""
    arriving = _arriving(centres, bonus, starts, ends, tolls, 1)
    leaving = _arriving(centres[::-1], bonus[::-1, ::-1], ends[::-1, ::-1], starts[::-1, ::-1], tolls[::-1], -1)
    medians, least = np.empty(len(bonus)), 0.0
    for row in range(len(bonus)):
        votes = arriving[row] + leaving[-1 - row, ::-1] - bonus[row]
        shares = np.exp(votes - votes.max())
        left, choice = shares.sum() / 2, 0
        while left > shares[choice]:
            left, choice = left - shares[choice], choice + 1
        medians[row] = least = min(max(centres[row] - REACH + choice - 0.5 + left / shares[choice], least), centres[-1])
    return medians


def boundaries(chains: Sequence[Chain]) -> list[np.ndarray]:
    """The median of each boundary's votes, which is the guess of least expected error. In cells, with fractions."""
    found: dict[int, np.ndarray] = {}
    arrays = [[part.detach().numpy() for part in each] for each in chains]

    def some(first: int, last: int) -> None:
        found.update({index: _medians(*arrays[index]) for index in range(first, last)})

    in_parallel(some, len(chains), 20 * sum(each.bonus.numel() for each in chains))
    return [found[index] for index in range(len(chains))]
