"""Dynamic time warping: the public function, its checks and its choice of back end."""

import importlib
from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from ... import runtime
from ..arguments import check_backend, check_tensor
from ..hints import Config, checked, powers_of_two
from . import reference

HINTS = {
    "rows": powers_of_two(1, 8),  # Triton: rows of the matrix per thread
    "warps": powers_of_two(1, 8),  # Triton: warps per matrix
    "tile": powers_of_two(32, 65536),  # Numba: columns per pass
}
DEFAULTS = {"rows": 2, "warps": 4, "tile": 4096}


def _check(cost: Tensor | Sequence[Tensor]) -> None:
    if not isinstance(cost, list | tuple):
        check_tensor("cost", cost)
        if isinstance(cost, Tensor) and cost.ndim not in (2, 3):
            raise ValueError(f"cost must have shape [rows, columns] or [batch, rows, columns], got {list(cost.shape)}")
        return
    for index, matrix in enumerate(cost):
        check_tensor(f"cost[{index}]", matrix)
        if matrix.ndim != 2:
            raise ValueError(f"cost[{index}] must have shape [rows, columns], got {list(matrix.shape)}")
        if (matrix.device, matrix.dtype) != (cost[0].device, cost[0].dtype):
            found, first = (f"{each.dtype} on {each.device}" for each in (matrix, cost[0]))
            raise ValueError(f"cost[{index}] is {found}, and cost[0] is {first}: a batch must be alike in both")


def _paths(costs: Tensor | Sequence[Tensor], backend: str | None, hints: Config) -> list[Tensor | None]:
    """For matrices that are not empty. Half precision is summed in float32."""
    device, dtype = costs[0].device, costs[0].dtype

    def run(chosen: str) -> list[Tensor | None]:
        if chosen == "torch":
            return reference.paths([cost.detach().to(torch.promote_types(dtype, torch.float32)) for cost in costs])
        return importlib.import_module(".gpu" if chosen == "triton" else ".cpu", __package__).paths(costs, hints)

    with torch.no_grad():
        return runtime.on_backend(backend, device, dtype, run)


@overload
def dtw(cost: Sequence[Tensor], *, backend: str | None = None, config: Config | None = None) -> list[Tensor]: ...
@overload
def dtw(cost: Tensor, *, backend: str | None = None, config: Config | None = None) -> Tensor | list[Tensor]: ...
def dtw(
    cost: Tensor | Sequence[Tensor], *, backend: str | None = None, config: Config | None = None
) -> Tensor | list[Tensor]:
    """The cheapest path from the first cell of `cost` [N, M] to the last, by steps right, down and diagonal.

    Returns its rows and columns as int64 [2, L], on the device of `cost`. A tensor [B, N, M], or a list of matrices
    of any sizes, gives a list of paths. +∞ bars a cell, and an empty matrix has an empty path.

    >>> dtw(torch.tensor([[0.0, 0.0, 5.0], [5.0, 5.0, 0.0]]))
    tensor([[0, 0, 1],
            [0, 1, 2]])
    """
    if torch.compiler.is_compiling():  # the length of a path depends on the data
        return torch.compiler.disable(dtw)(cost, backend=backend, config=config)
    _check(cost)
    check_backend(backend)
    hints = DEFAULTS | checked(config, HINTS)
    single = isinstance(cost, Tensor) and cost.ndim == 2
    if isinstance(cost, Tensor):
        cost = cost[None] if single else cost
        filled = [cost.numel() > 0] * len(cost)
    else:
        filled = [matrix.numel() > 0 for matrix in cost]
    work = cost if all(filled) else [matrix for matrix in cost if matrix.numel()]
    found, paths = iter(_paths(work, backend, hints) if any(filled) else ()), []
    for index, has_cells in enumerate(filled):
        path = next(found) if has_cells else cost[index].new_empty((2, 0), dtype=torch.int64)
        if path is None:
            row, column = (~(cost[index] > -torch.inf)).nonzero()[0].tolist()
            place = [row, column] if single else [index, row, column]
            raise ValueError(f"cost{place} is {cost[index][row, column].item()}; no path is cheapest with NaN or -inf")
        paths.append(path)
    return paths[0] if single else paths
