"""Dynamic time warping: the public function, its checks and its choice of back end."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from ... import runtime
from .. import Kernel
from .._common.validation import Config, check_tensor, powers_of_two
from . import reference

CONFIG_SPACE = {
    "rows": powers_of_two(1, 4),  # Triton: rows of the matrix per thread
    "warps": powers_of_two(1, 8),  # Triton: warps per matrix
    "tile": powers_of_two(32, 65536),  # Numba: columns per pass
}
DEFAULT_CONFIG = {"rows": 2, "warps": 4, "tile": 4096}
KERNEL = Kernel(__name__, reference.paths, "paths", config_space=CONFIG_SPACE, default_config=DEFAULT_CONFIG)


def _check(cost: Tensor | Sequence[Tensor]) -> None:
    if not isinstance(cost, (list, tuple)):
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


def _paths(costs: Tensor | Sequence[Tensor], backend: str | None, config: Config) -> list[Tensor | None]:
    """Return the path of each matrix, or None for one that holds NaN or −∞. No matrix may be empty."""
    first = costs if isinstance(costs, Tensor) else costs[0]
    device, dtype = first.device, first.dtype

    def on_the_cpu() -> list[Tensor | None]:
        found = _paths([cost.cpu() for cost in costs], None, config)
        return [path if path is None else path.to(device) for path in found]

    if backend is None and device.type != "cpu" and (problem := runtime.why_no_kernel(device, dtype)):
        if dtype in runtime.KERNEL_TYPES:  # on a GPU, the reference is far slower: several launches per step
            runtime.warn_once(f"dtw of {device} tensors runs on the CPU: {problem}")
        return on_the_cpu()

    def run(chosen: str) -> list[Tensor | None]:
        if chosen == "torch" and backend is None and device.type != "cpu":  # the kernel has failed
            return on_the_cpu()
        return reference.paths(costs) if chosen == "torch" else KERNEL.launch(chosen, costs, config)

    return runtime.run_on_backend(backend, device, dtype, run)


def _why_no_path(matrix: Tensor, index: list[int]) -> str:
    for row, column in (~(matrix > -torch.inf)).nonzero()[:1].tolist():
        return f"cost{[*index, row, column]} is {matrix[row, column].item()}; no path is cheapest with NaN or -inf"
    return f"the sums of cost{index or ''} overflow to -inf"


@overload
def dtw(cost: Sequence[Tensor], *, backend: str | None = None, config: Config | None = None) -> list[Tensor]: ...
@overload
def dtw(cost: Tensor, *, backend: str | None = None, config: Config | None = None) -> Tensor | list[Tensor]: ...
def dtw(
    cost: Tensor | Sequence[Tensor], *, backend: str | None = None, config: Config | None = None
) -> Tensor | list[Tensor]:
    """Return the cheapest path from the first cell of `cost` [N, M] to the last, by steps right, down and diagonal.

    The path is its rows and columns as int64 [2, L], on the device of `cost`. A tensor [B, N, M], or a list of matrices
    of any sizes, gives a list of paths.
    A cost of +∞ forbids a cell, unless every path is forbidden. An empty matrix has an empty path.

    >>> dtw(torch.tensor([[0.0, 0.0, 5.0], [5.0, 5.0, 0.0]]))
    tensor([[0, 0, 1],
            [0, 1, 2]])
    """
    if torch.compiler.is_compiling():  # the length of a path depends on the data
        return torch.compiler.disable(dtw)(cost, backend=backend, config=config)
    _check(cost)
    config = KERNEL.check(backend, config)
    single = isinstance(cost, Tensor) and cost.ndim == 2
    if isinstance(cost, Tensor):
        cost = cost.unsqueeze(0) if single else cost
        non_empty = [cost.numel() > 0] * cost.shape[0]
    else:
        non_empty = [matrix.numel() > 0 for matrix in cost]
    matrices = cost if all(non_empty) else [matrix for matrix in cost if matrix.numel()]
    found, paths = iter(_paths(matrices, backend, config) if any(non_empty) else ()), []
    for index, has_cells in enumerate(non_empty):
        path = next(found) if has_cells else cost[index].new_empty((2, 0), dtype=torch.int64)
        if path is None:
            raise ValueError(_why_no_path(cost[index], [] if single else [index]))
        paths.append(path)
    return paths[0] if single else paths
