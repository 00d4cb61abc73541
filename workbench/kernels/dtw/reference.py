"""Dynamic time warping (DTW) in plain PyTorch: the specification.

    total[i, j] = cost[i, j] + min(total[i, j − 1], total[i − 1, j − 1], total[i − 1, j])

Every back end does exactly this one addition per cell, so their totals are bit-identical. Ties prefer the left
neighbour, then the diagonal. Whisper's CPU version makes the same choice wherever its own path is optimal.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def totals(cost: Tensor) -> Tensor:
    """Return the accumulated cost matrix [N + 1, M + 1], whose first row and column are a border of infinity."""
    rows, columns = cost.shape
    total = torch.nn.functional.pad(cost, (1, 0, 1, 0), value=torch.inf).contiguous()
    total[0, 0] = 0
    cells = total.view(-1)
    for diagonal in range(2, rows + columns + 1):  # a cell needs only the two anti-diagonals before its own
        top, bottom = max(1, diagonal - columns), min(rows, diagonal - 1)
        start, stop = diagonal + top * columns, diagonal + bottom * columns + 1
        here, left, above, diag = (cells[start - k : stop - k : columns] for k in (0, 1, columns + 1, columns + 2))
        here += torch.minimum(left, torch.minimum(diag, above))
    return total


def dtw(cost: Tensor) -> Tensor:
    """Return the rows and columns [2, L] of the cheapest path through `cost` [N, M]."""
    total = totals(cost).cpu().numpy()
    i, j = cost.shape
    path = [(i - 1, j - 1)]
    while i > 1 or j > 1:
        left, diag, above = total[i, j - 1], total[i - 1, j - 1], total[i - 1, j]
        if j > 1 and (i == 1 or left <= min(diag, above)):
            j -= 1
        elif j > 1 and diag <= above:
            i, j = i - 1, j - 1
        else:
            i -= 1
        path.append((i - 1, j - 1))
    return torch.tensor(path[::-1], device=cost.device).T


def paths(costs: Tensor | Sequence[Tensor]) -> list[Tensor | None]:
    """Return the path of each matrix, or None for one that holds NaN or −∞. Half precision is summed in float32."""
    widened = [cost.detach().to(torch.promote_types(cost.dtype, torch.float32)) for cost in costs]
    return [dtw(cost) if (cost > -torch.inf).all() else None for cost in widened]
