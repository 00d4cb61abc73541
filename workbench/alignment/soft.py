"""A soft path: every path near the cheapest one has a vote on each boundary, by the exponential of its score.

The rows of a score matrix take their turns, and boundary r is the instant at which row r begins. A path's score is
the sum of its cells, plus a bonus for the instant of each boundary, less a toll for each row: one toll for using it,
and another for skipping it. Sums over all paths then factor into a chain, which is walked once in each direction.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

REACH = 25  # a boundary may move this many cells from the cheapest path
_NEVER = -1e9


class Chain(NamedTuple):
    instants: Tensor  # [rows + 1, choices]: where each boundary may be
    bonus: Tensor  # the same shape
    links: Tensor  # [rows, choices, choices]: a row's score, from each start to each end


def chain(score: Tensor, bonus: Tensor, tolls: Tensor, entered: Tensor) -> Chain:
    """`score` [rows, cells], `bonus` [rows + 1, cells + 1], `tolls` [rows, 2]; the cheapest path `entered` [rows]."""
    cells = score.shape[1]
    wanted = F.pad(entered, (0, 1), value=cells)[:, None] + torch.arange(-REACH, REACH + 1)
    instants = wanted.clamp(0, cells)
    barred = wanted != instants
    barred[[0, -1]] = torch.arange(-REACH, REACH + 1) != 0

    running = F.pad(score.double().cumsum(1), (1, 0))
    gained = running.gather(1, instants[1:])[:, None, :] - running.gather(1, instants[:-1])[:, :, None]
    length = instants[1:, None, :] - instants[:-1, :, None]
    links = gained - torch.where(length > 0, tolls[:, 0, None, None], tolls[:, 1, None, None])
    return Chain(
        instants, bonus.double().gather(1, instants).masked_fill(barred, _NEVER), links.masked_fill(length < 0, _NEVER)
    )


def arriving(bonus: Tensor, links: Tensor) -> Tensor:
    """For each choice of each boundary, the log of the sum over all ways to reach it."""
    sums = [bonus[0]]
    for link, next_bonus in zip(links.unbind(), bonus[1:].unbind(), strict=True):
        sums.append((sums[-1][:, None] + link).logsumexp(0) + next_bonus)
    return torch.stack(sums)


def boundaries(chain: Chain) -> Tensor:
    """The median of each boundary's votes, which is the guess of least expected error. In cells, with fractions."""
    instants, bonus, links = chain
    leaving = arriving(bonus.flip(0), links.flip(0).mT).flip(0)
    votes = (arriving(bonus, links) + leaving - bonus).softmax(1)
    # Each instant's votes are spread over one cell around it. Count the cells, or parts, that come before the half.
    before = votes.cumsum(1) - votes
    middle = (before <= 0.5).sum(1, keepdim=True) - 1
    fraction = (0.5 - before.gather(1, middle)) / votes.gather(1, middle)
    return (instants.gather(1, middle) - 0.5 + fraction)[:, 0].clamp(0, int(instants[-1, -1])).cummax(0).values
