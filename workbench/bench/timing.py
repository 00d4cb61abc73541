"""Timing and memory measurement."""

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

# On a CPU, each contender's turn starts with a pause, as PyTorch's threads spin for a while after an operator.
_PAUSE_SECONDS = 0.02
_WRITE_SECONDS, _MAX_WRITES = 50e-6, 16  # no card up to an H200 writes 256 MiB faster


class Timing(TypedDict):
    """Holds the median and the 20th and 80th percentiles of the seconds per call."""

    median: float
    q20: float
    q80: float
    calls: int


def wall_times(function: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    """Return the wall-clock seconds of each of `calls` calls, waiting for the device before and after each."""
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


def _gpu_times(function: Callable[[], object], device: torch.device, calls: int) -> list[float]:
    """Time with CUDA events. Writing a large buffer first flushes the L2 cache and hides the host's launch latency.

    A slower launch gets more writes, or the GPU would wait for it, and the wait would be timed.
    """
    with torch.cuda.device(device):
        scratch, writes = torch.empty(256 << 20, dtype=torch.int8, device=device), _MAX_WRITES
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
        for before, after in events:
            for _ in range(writes):
                scratch.zero_()
            before.record()
            began = time.perf_counter()
            function()
            writes = min(1 + int((time.perf_counter() - began) / _WRITE_SECONDS), _MAX_WRITES)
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
    """Time each function for about `seconds`, without gradients. They are interleaved, so drift affects all alike.

    The default is wall-clock time. With `launches=False`, it is GPU time alone, from a cold L2 cache.
    """
    device = torch.device(device)
    clock = _gpu_times if device.type == "cuda" and not launches else wall_times
    times: dict[str, list[float]] = {name: [] for name in functions}
    rounds = 3 if device.type == "cpu" and seconds < 0.1 else 5  # or the pauses would take longer than the calls
    with torch.no_grad():
        # The first call compiles. The second estimates how many calls fit in a round.
        costs = {name: wall_times(function, device, 2)[1] for name, function in functions.items()}
        for _ in range(rounds):
            for name, function in functions.items():
                time.sleep(_PAUSE_SECONDS if device.type == "cpu" else 0)
                times[name] += clock(function, device, int(np.clip(seconds / rounds / costs[name], 1, 200)))
    return {name: summary(samples) for name, samples in times.items()}


def summary(times: list[float]) -> Timing:
    """Return the median and the spread of some times, to four significant digits."""
    low, median, high = (float(f"{value:.4g}") for value in np.quantile(times, [0.2, 0.5, 0.8]))
    return Timing(median=median, q20=low, q80=high, calls=len(times))


def scaled(timing: Timing, factor: float) -> Timing:
    """Return a timing with its times multiplied by `factor`."""
    low, median, high = (float(f"{time * factor:.4g}") for time in (timing["q20"], timing["median"], timing["q80"]))
    return Timing(median=median, q20=low, q80=high, calls=timing["calls"])


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak GPU memory of one call, beyond what was in use before it."""
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    function()
    return torch.cuda.max_memory_allocated(device) - before


def run_python(code: str, **variables: str) -> str:
    """Run code in a new Python process with these extra environment variables, and return what it prints."""
    search = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | search | variables, text=True)


def run_in_subprocess(function: Callable[..., Any], *arguments: object, **variables: str) -> Any:
    """Return `function(*arguments)` from a new process, for what can be measured only once in a process.

    The arguments must be literals, and the result must be JSON.
    """
    code = f"import json, {function.__module__} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    return json.loads(run_python(code, **variables).splitlines()[-1])
