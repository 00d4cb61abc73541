"""Benchmark reports: their cases, their text tables, and their JSON files."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import runtime
from ..compat.machine import processor, versions
from ..io.atomic import atomic_write
from ..io.package_data import CLIP, DATA
from .timing import Timing, summary

FORMAT, VERSION = "workbench-bench", 1
Report = dict[str, Any]
Case = dict[str, Any]


def machine(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    threads = torch.get_num_threads()
    return {"card": card, "processor": processor(), "threads": threads, "versions": versions("triton", "numba")}


def machine_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def duration(seconds: float) -> str:
    """
    >>> duration(0.0001444), duration(0.04012), duration(0.0009996), duration(2.5)
    ('144 µs', '40.1 ms', '1 ms', '2.5 s')
    """
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def title(case: Case) -> str:
    return f"{case['name']} {tuple(case['shape'])} {case['dtype']}"


def table(case: Case) -> str:
    """Compares each contender with the first row (the stock code) and with the last (the floor, a lower bound)."""
    timings = case["timings"]
    stock, *_, floor = (timing["median"] for timing in timings.values())
    row = "  {:<15}{:>9}{:>21}{:>10}{:>9}{:>10}".format
    lines = [f"{title(case)}, on {case['backend']}", row("", "median", "20% to 80%", "speed-up", "× floor", "error")]
    for name, timing in timings.items():
        median, spread = timing["median"], f"{duration(timing['q20'])} to {duration(timing['q80'])}"
        error = f"{case['errors'][name]:.1e}" if name in case["errors"] else ""
        lines.append(row(name, duration(median), spread, f"{stock / median:.2f}", f"{median / floor:.2f}", error))
    for key, label in (("saved_bytes", "saved for the backward pass"), ("peak_bytes", "peak memory")):
        if "saved_bytes" in case and key in case:
            lines.append(f"  {label}, MiB: " + ", ".join(f"{name} {n / 2**20:.0f}" for name, n in case[key].items()))
    lines += [f"  {name} is left out: {reason}" for name, reason in case["left_out"].items()]
    if "sweep" in case:
        best = min(case["sweep"], key=lambda point: point["median"])
        lines.append(f"  the fastest of {len(case['sweep'])} configs: {config_of(best)}, {duration(best['median'])}")
    return "\n".join(line.rstrip() for line in lines)


def line(case: Case) -> str:
    """A case with no floor: one time, or the times without and with something."""
    first, *others = (timing["median"] for timing in case["timings"].values())
    cost = "".join(f" without, {duration(other)} with: {other / first:.2f} ×" for other in others)
    return f"{case['name']}, {case['work']}: {duration(first)}{cost}"


def config_of(point: dict[str, Any]) -> dict[str, int]:
    """The config of one point of a sweep."""
    return {key: value for key, value in point.items() if key not in Timing.__annotations__}


class WrongResult(ArithmeticError):
    """A result is outside its tolerance, so it must not be timed."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def relative_error(found: Tensor, exact: Tensor) -> float:
    """‖found − exact‖ / ‖exact‖, to two digits."""
    return float(f"{(found - exact).norm() / exact.norm():.2g}")


def new_case(name: str, x: Tensor, timings: dict[str, Timing], errors: dict[str, float], **more: Any) -> Case:
    """A case whose input is `x`. `more` adds or replaces fields; docs/benchmarks.md lists them."""
    backend = runtime.select_backend(None, x.device, x.dtype)
    head = {"name": name, "shape": list(x.shape), "dtype": type_name(x.dtype), "backend": backend}
    return head | {"timings": timings, "errors": errors, "left_out": {}, **more}


def single_time(name: str, work: str, times: list[float]) -> Case:
    """A case with nothing to compare it with."""
    return {"name": name, "work": work, "timings": {"workbench": summary(times)}}


def clip() -> Path:
    """A WAV file of real speech: 7 s, mono, 16 kHz. Its transcript is beside it, as `.txt`."""
    return CLIP


def recorded(name: str | os.PathLike[str] = "snake-h100") -> Report:
    """A benchmark report: one that comes with the project, by name, or a file that `workbench bench` wrote."""
    shipped = {path.stem: path for path in sorted(DATA.glob("benchmarks/*.json"))}
    path = shipped[name] if isinstance(name, str) and name in shipped else Path(name)
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a file nor one of the recorded benchmarks, {list(shipped)}")
    return read_versioned(path, FORMAT, VERSION, "a report of `workbench bench`")


def read_versioned(path: Path, format: str, version: int, kind: str) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict) or found.get("format") != format:
        raise ValueError(f"{path} is not {kind}")
    if found.get("version") != version:
        raise ValueError(
            f"{path} has format version {found.get('version')!r}, and this workbench reads the number {version}"
        )
    return found


def save(report: Report, path: Path) -> None:
    """Write the report atomically."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **report}, indent=1)
    with atomic_write(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")
