"""Dynamic time warping in Numba.

Each cell depends on its left neighbour, so a single row is bound by latency. We process four rows at once, so that
their dependency chains overlap. No backpointers are stored: the backtrace compares the accumulated costs again.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from .._common.numba_utils import flat_view, jit, load, parallel_for
from .._common.validation import Config


@jit
def _cell(cost: Any, left: Any, diag: Any, above: Any) -> Any:
    entering = diag if diag < above else above
    return cost + (left if left < entering else entering)


@jit
def _load_and_check(source: np.ndarray, target: np.ndarray) -> int:
    """Copy `source` as float32, and return how many of its values are NaN or −∞."""
    bad = np.int32(0)
    for j in range(len(source)):
        target[j] = value = load(source, j)
        bad = np.int32(bad + np.int32(not value > f32(-np.inf)))
    return int(bad)


@jit
def _four_rows(above: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> None:
    """Accumulate four rows of costs in place. The first element of each row is already accumulated."""
    diag, a0, b0, c0, d0 = above[0], a[0], b[0], c[0], d[0]
    for j in range(1, len(above)):
        a1 = _cell(a[j], a0, diag, above[j])
        b1 = _cell(b[j], b0, a0, a1)
        c1 = _cell(c[j], c0, b0, b1)
        d1 = _cell(d[j], d0, c0, c1)
        diag, a0, b0, c0, d0 = above[j], a1, b1, c1, d1
        a[j], b[j], c[j], d[j] = a1, b1, c1, d1


@jit
def _dtw(cost: np.ndarray, rows: int, columns: int, tile: int, path: np.ndarray) -> int:
    """Write the path to the end of `path` [rows + columns − 1, 2]. Return where it starts, or −1 for NaN or −∞."""
    total = np.empty((1 + (rows + 3) // 4 * 4, 1 + columns), f32)
    total[0], total[:, 0], total[rows + 1 :], total[0, 0] = np.inf, np.inf, np.inf, 0
    for start in range(0, columns, tile):
        stop = min(start + tile, columns)
        for top in range(0, rows, 4):
            for i in range(top, min(top + 4, rows)):
                if _load_and_check(cost[i * columns + start : i * columns + stop], total[i + 1, start + 1 :]):
                    return -1
            j0, j1 = start, stop + 1
            four = total[top + 1, j0:j1], total[top + 2, j0:j1], total[top + 3, j0:j1], total[top + 4, j0:j1]
            _four_rows(total[top, j0:j1], *four)
    i, j, at = rows, columns, len(path) - 1
    while True:
        path[at, 0], path[at, 1] = i - 1, j - 1
        if i == 1 and j == 1:
            return at
        left, diag, above = total[i, j - 1], total[i - 1, j - 1], total[i - 1, j]
        if j > 1 and (i == 1 or left <= min(diag, above)):
            j -= 1
        elif j > 1 and diag <= above:
            i, j = i - 1, j - 1
        else:
            i -= 1
        at -= 1


def paths(costs: Tensor | Sequence[Tensor], config: Config) -> list[Tensor | None]:
    """Return the path of each matrix, or None for one that holds NaN or −∞. The batch is split between threads."""
    matrices = [cost.resolve_neg().contiguous() for cost in costs]
    found: list[Tensor | None] = [None] * len(matrices)

    def run_range(first: int, last: int) -> None:
        for index in range(first, last):
            rows, columns = matrices[index].shape
            path = np.empty((rows + columns - 1, 2), np.int64)
            start = _dtw(flat_view(matrices[index]), rows, columns, config["tile"], path)
            found[index] = torch.from_numpy(path[start:].T) if start >= 0 else None

    parallel_for("dtw", run_range, len(matrices), sum(matrix.numel() for matrix in matrices))
    return found
