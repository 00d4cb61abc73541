"""The Snake benchmarks: our kernels beside their peers and their floor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from ..baselines import NvidiaActivation, compiled, working
from ..kernel_benchmark import Case, SnakeTrial
from ..timing import measure, peak_bytes

Contender = Callable[[], Tensor]


def _direct(trial: SnakeTrial) -> Contender:
    if trial.backend != "triton":
        raise runtime.BackendError("it is a Triton kernel, and is timed only on a GPU")
    from ...kernels.snake import gpu

    def run() -> Tensor:
        y = torch.empty_like(trial.x)
        gpu.plan_direct(trial.x, y, trial.parameters(), True).run()
        return y

    return run


@torch.no_grad()
def compare(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    *,
    kernel: str = "alias_free_snake",
    device: torch.device | str | None = None,
    nvidia: bool = False,
    seconds: float = 0.25,
) -> Case:
    """Time a copy, eager PyTorch, torch.compile, the direct kernel and ours on one input, after checking ours.

    `nvidia=True` adds NVIDIA's CUDA kernel, which takes nvcc, the `bigvgan` package and a minute to build.
    Returns a case as described in docs/benchmarks.md; what cannot run here is under "left_out", with the reason.
    """
    device = runtime.default_device() if device is None else torch.device(device)
    trial = SnakeTrial(kernel, shape, dtype, device)
    x, alias_free = trial.x, kernel == "alias_free_snake"
    eager: Any = trial.eager()
    makers: dict[str, Callable[[], Contender]] = {"torch.compile": lambda: functools.partial(compiled(eager), x)}
    if alias_free:
        makers["direct"] = lambda: _direct(trial)
    if alias_free and nvidia and device.type == "cuda":
        makers["NVIDIA"] = lambda: functools.partial(NvidiaActivation(eager), x)
    peers, left_out = working(makers)
    functions = {"eager": lambda: eager(x), **peers, "workbench": trial.run}
    errors = {
        name: (trial.check if name in ("direct", "workbench") else trial.error)(f()) for name, f in functions.items()
    }
    timings = measure({**functions, "copy": trial.copy}, device, seconds=seconds, launches=False)
    case = {**trial.describe(), "timings": timings, "errors": errors, "left_out": left_out}
    if device.type == "cuda":
        case["peak_bytes"] = {name: peak_bytes(function, device) for name, function in functions.items()}
    return case


def suite(device: torch.device, *, nvidia: bool, sweep: bool, quick: bool) -> Iterator[Case]:
    """The cases of `workbench bench snake`, one at a time."""
    on_gpu = device.type == "cuda"
    batch, channels, length = (1, 8, 4096) if quick else (4, 96, 131072) if on_gpu else (1, 96, 65536)
    dtypes = (torch.float32, torch.bfloat16) if on_gpu and not quick else (torch.float32,)
    seconds = 0.25 if on_gpu or quick else 2  # a CPU shares its cores and caches, so it needs more samples
    for dtype in dtypes:
        for kernel, samples in (("alias_free_snake", length), ("alias_free_snake", length - 1), ("snake", length)):
            shape = (batch, channels, samples)
            case = compare(shape, dtype, kernel=kernel, device=device, nvidia=nvidia, seconds=seconds)
            if sweep and samples == length:
                case["sweep"] = list(SnakeTrial(kernel, shape, dtype, device).sweep())
            yield case
