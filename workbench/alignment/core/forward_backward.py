"""Runs the forward-backward algorithm in a band around the DTW path. Each boundary is its posterior median.

The rows of a score matrix are visited in order, and boundary r is the time at which row r begins. A path's score is the
sum of its cells, plus a bonus for each boundary's time, minus a penalty per row: one for using it, another for skipping
it. Paths are weighted by exp(score).

A row's cells sum to a difference of two prefix sums. So each step of the recursion is itself a prefix sum, and costs
O(band) and not O(band²).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels._common.numba_utils import jit, parallel_for

BAND = 25  # a boundary may move this many steps from the DTW path
LOG_ZERO = -1e9


class Lattice(NamedTuple):
    """Holds the scores within the band, as CPU tensors.

    Index k of a boundary's band is k − BAND steps from its centre.
    """

    centres: Tensor  # [rows + 1]
    bonus: Tensor  # [rows + 1, band]
    starts: Tensor  # [rows, band]: each row's prefix sum at its possible start times
    ends: Tensor  # the same at its possible end times
    penalties: Tensor  # [rows, 2]


def make_lattice(score: Tensor, bonus: Tensor, penalties: Tensor, path_starts: Tensor) -> Lattice:
    """Cut the band around a DTW path out of the scores.

    `score` is [rows, steps], `bonus` [rows + 1, steps + 1], `penalties` [rows, 2] and `path_starts` [rows].
    """
    centres = F.pad(path_starts, (0, 1), value=score.shape[1])
    wanted = centres[:, None] + torch.arange(-BAND, BAND + 1, device=score.device)
    instants = wanted.clamp(0, score.shape[1])
    forbidden = wanted != instants
    forbidden[0, BAND + 1 :] = forbidden[-1, :BAND] = True
    prefix_sums = F.pad(score.cumsum(1), (1, 0))
    totals = (prefix_sums.gather(1, instants[:-1]), prefix_sums.gather(1, instants[1:]))
    parts = (centres, bonus.gather(1, instants).masked_fill(forbidden, LOG_ZERO), *totals, penalties)
    return Lattice(*(part.cpu() for part in parts))


@jit
def _forward(
    centres: np.ndarray, bonus: np.ndarray, starts: np.ndarray, ends: np.ndarray, penalties: np.ndarray, direction: int
) -> np.ndarray:
    """Return the log-sum [rows + 1, band] over all paths that reach each boundary at each time.

    With `direction=-1` and reversed inputs, this is the backward pass.
    """
    sums, band_size = bonus.astype(np.float64), bonus.shape[1]
    weights, before = np.empty(band_size), np.zeros(band_size + 1)
    for row in range(len(starts)):
        peak = -np.inf
        for start in range(band_size):
            peak = max(peak, sums[row, start] - direction * starts[row, start])
        for start in range(band_size):
            weights[start] = np.exp(sums[row, start] - direction * starts[row, start] - peak)
            before[start + 1] = before[start] + weights[start]
        used, skipped = np.exp(-penalties[row, 0]), np.exp(-penalties[row, 1])
        for end in range(band_size):
            # the index at which the row would have zero length
            same = end + direction * (centres[row + 1] - centres[row])
            total = used * before[same] + skipped * weights[same] if same < band_size else used * before[band_size]
            sums[row + 1, end] += peak + direction * ends[row, end] + np.log(total) if total else LOG_ZERO
    return sums


@jit
def messages(
    centres: np.ndarray, bonus: np.ndarray, starts: np.ndarray, ends: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the forward and the backward sums, each [rows + 1, band]. Both include their own boundary's bonus."""
    forward = _forward(centres, bonus, starts, ends, penalties, 1)
    backward = _forward(centres[::-1], bonus[::-1, ::-1], ends[::-1, ::-1], starts[::-1, ::-1], penalties[::-1], -1)
    return forward, backward[::-1, ::-1]


@jit
def _boundaries(
    centres: np.ndarray, bonus: np.ndarray, starts: np.ndarray, ends: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Return each boundary's posterior median and expected error, as [2, rows + 1] in steps.

    Each time's probability is spread uniformly over one step, which gives fractional medians.
    """
    forward, backward = messages(centres, bonus, starts, ends, penalties)
    found, boundary = np.zeros((2, len(bonus))), 0.0
    for row in range(len(bonus)):
        log_posterior = forward[row] + backward[row] - bonus[row]
        posterior = np.exp(log_posterior - log_posterior.max())
        total = posterior.sum()
        left, index = total / 2, 0
        while left > posterior[index]:
            left, index = left - posterior[index], index + 1
        boundary = min(max(centres[row] - BAND + index - 0.5 + left / posterior[index], boundary), centres[-1])
        found[0, row] = boundary
        for other in range(len(posterior)):
            found[1, row] += posterior[other] / total * abs(other - index)
    return found


def posterior_boundaries(lattices: Sequence[Lattice]) -> list[np.ndarray]:
    """Return [2, rows + 1] for each lattice, in steps: the boundaries' posterior medians, and their expected errors."""
    found: dict[int, np.ndarray] = {}
    arrays = [[part.detach().numpy() for part in each] for each in lattices]

    def run_range(first: int, last: int) -> None:
        found.update({index: _boundaries(*arrays[index]) for index in range(first, last)})

    parallel_for("forward_backward", run_range, len(lattices), 20 * sum(each.bonus.numel() for each in lattices))
    return [found[index] for index in range(len(lattices))]
