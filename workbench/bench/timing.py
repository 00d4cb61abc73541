"""Times functions fairly against each other."""

import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import numpy as np
import torch

_ROUNDS = 5
_REST = 0.02  # PyTorch's threads spin for some milliseconds after an operator, which would slow the next contender


class Timing(TypedDict):
    """Seconds a call: the median, and the 20th and 80th percentiles."""

    median: float
    q20: float
    q80: float
    calls: int


def by_the_clock(function: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    wait = torch.get_device_module(device).synchronize
    times = []
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for _ in range(calls):
            wait()
            began = time.perf_counter()
            function()
            wait()
            times.append(time.perf_counter() - began)
    return times


def _on_the_gpu(function: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    """Writing a large buffer first empties the L2 cache, and keeps the GPU busy while the host launches."""
    with torch.cuda.device(device):
        scratch = torch.empty(256 << 20, dtype=torch.int8, device=device)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
        for before, after in events:
            scratch.zero_()
            before.record()
            function()
            after.record()
        torch.cuda.synchronize()
    return [before.elapsed_time(after) / 1e3 for before, after in events]


def measure(
    functions: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    *,
    seconds: float = 0.25,
    launches: bool = True,
) -> dict[str, Timing]:
    """Time each function for about `seconds`, without gradients. They take turns, so that drift affects all alike.

    The time is what a caller waits for. With `launches=False`, it is the GPU's own time, from a cold cache.
    """
    device = torch.device(device)
    clock = _on_the_gpu if device.type == "cuda" and not launches else by_the_clock
    times: dict[str, list[float]] = {name: [] for name in functions}
    with torch.no_grad():
        # The first call compiles; the second tells how many fit in a turn.
        costs = {name: by_the_clock(function, device, 2)[1] for name, function in functions.items()}
        for _ in range(_ROUNDS):
            for name, function in functions.items():
                time.sleep(_REST if device.type == "cpu" else 0)
                times[name] += clock(function, device, int(np.clip(seconds / _ROUNDS / costs[name], 1, 200)))
    return {name: summary(samples) for name, samples in times.items()}


def summary(times: list[float]) -> Timing:
    low, median, high = (float(f"{value:.4g}") for value in np.quantile(times, [0.2, 0.5, 0.8]))
    return Timing(median=median, q20=low, q80=high, calls=len(times))


def scaled(timing: Timing, factor: float) -> Timing:
    low, median, high = (float(f"{time * factor:.4g}") for time in (timing["q20"], timing["median"], timing["q80"]))
    return Timing(median=median, q20=low, q80=high, calls=timing["calls"])


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most memory that one call takes on a GPU, beyond what was in use."""
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    function()
    return torch.cuda.max_memory_allocated(device) - before


def python(code: str, **variables: str) -> str:
    search = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | search | variables, text=True)


def in_a_new_process(function: Callable[..., Any], *arguments: object, **variables: str) -> Any:
    """Its arguments are literals, and its result is JSON."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as f; print(json.dumps(f(*{arguments!r})))"
    )
    return json.loads(python(code, **variables).splitlines()[-1])
