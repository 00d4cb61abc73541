"""Benchmark reports: their cases, their text tables, and their JSON files."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compat.machine import processor, versions
from ..io.atomic import atomic_write
from ..io.package_data import CLIP, DATA
from .timing import Timing

FORMAT, VERSION = "workbench-bench", 1
Report = dict[str, Any]
Case = dict[str, Any]
FASTER_WHISPER = "faster-whisper"
# The contenders that are lower bounds, and not ways to do the work
FLOORS = ("copy", "floor", "convolutions", "arithmetic", "no activations", "one long call", "single calls", "encoder")


def machine(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    threads = torch.get_num_threads()
    return {"card": card, "processor": processor(), "threads": threads, "versions": versions("triton", "numba")}


def machine_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def duration(seconds: float) -> str:
    """Return a time as text, to three significant digits.

    >>> duration(0.0001444), duration(0.04012), duration(0.0009996), duration(2.5)
    ('144 µs', '40.1 ms', '1 ms', '2.5 s')
    """
    seconds = float(f"{seconds:.3g}")
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def title(case: Case) -> str:
    return f"{case['name']} {tuple(case['shape'])} {case['dtype']}"


def table(case: Case, error_heading: str = "error") -> str:
    """Return a case as text: a row for each contender, and then any notes.

    The speed-up is relative to the fastest faster-whisper row if there is one, or else to the first row (stock code).
    """
    medians = {name: timing["median"] for name, timing in case["timings"].items()}
    (first, *others), last = medians.values(), list(medians)[-1]
    if "work" in case:  # one time, or the times without and with a workaround
        cost = "".join(f" without, {duration(other)} with: {other / first:.2f} ×" for other in others)
        return f"{case['name']}, {case['work']}: {duration(first)}{cost}"
    stock = min((time for name, time in medians.items() if name.startswith(FASTER_WHISPER)), default=first)
    errors, audio = case["errors"], case.get("seconds")
    columns: dict[str, Iterable[str]] = {
        "median": map(duration, medians.values()),
        "20% to 80%": [f"{duration(each['q20'])} to {duration(each['q80'])}" for each in case["timings"].values()],
        "speed-up": [f"{stock / time:.2f}" for time in medians.values()],
    }
    if last in FLOORS:
        columns["× floor"] = [f"{time / medians[last]:.2f}" for time in medians.values()]
    if audio:
        columns["× real time"] = [f"{audio / time:.1f}" for time in medians.values()]
    if errors:
        columns[error_heading if audio else "error"] = [
            format(errors[name], ".2%" if audio else ".1e") if name in errors else "" for name in medians
        ]
    rows = [["", *columns], *zip(medians, *columns.values(), strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
    return "\n  ".join([f"{title(case)}, on {case['backend']}", *map(str.rstrip, lines), *_notes(case)])


def _notes(case: Case) -> Iterator[str]:
    for key, label in (("saved_bytes", "saved for the backward pass"), ("peak_bytes", "peak memory")):
        if key in case:
            yield f"{label}, MiB: " + ", ".join(f"{name} {size / 2**20:.0f}" for name, size in case[key].items())
    for name, reason in case["left_out"].items():
        yield f"{name} is left out: {reason}"
    if points := case.get("sweep"):
        best = min(points, key=lambda point: point["median"])
        yield f"the fastest of {len(points)} configs: {config_of(best)}, {duration(best['median'])}"
    if "curves" in case:
        rows = crossover(case["rows"], case["library"], case["curves"][0]["medians"])
        yield f"faster than the library up to {rows} rows"


def crossover(rows: Sequence[int], library: Sequence[float], ours: Sequence[float]) -> int:
    """Return the number of rows up to which our kernel is faster than the library, or 0 if it starts slower.

    >>> crossover([1, 2, 3, 4], [5, 5, 5, 5], [3, 4, 6, 4])
    2
    """
    ahead = list(itertools.takewhile(lambda point: point[2] < point[1], zip(rows, library, ours, strict=True)))
    return ahead[-1][0] if ahead else 0


def config_of(point: dict[str, Any]) -> dict[str, int]:
    """Return the config of one point of a sweep, without its timing."""
    return {key: value for key, value in point.items() if key not in Timing.__annotations__}


class WrongResult(ArithmeticError):
    """A result is outside its tolerance, so it must not be timed."""


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Return ‖found − exact‖ / ‖exact‖, to two significant digits."""
    return float(f"{(found - exact).norm() / exact.norm():.2g}")


def clip() -> Path:
    """Return the path of a WAV file of real speech: 7 s, mono, 16 kHz. Its transcript is beside it, as `.txt`."""
    return CLIP


def recorded(name: str | os.PathLike[str] = "snake-h100") -> Report:
    """Return a benchmark report: one that comes with the project, by name, or a file that `workbench bench` wrote."""
    shipped = {path.stem: path for path in sorted(DATA.glob("benchmarks/*.json"))}
    path = shipped[name] if isinstance(name, str) and name in shipped else Path(name)
    if not path.is_file():
        raise FileNotFoundError(f"{name} is neither a file nor one of the recorded benchmarks, {list(shipped)}")
    return read_versioned(path, FORMAT, VERSION, "a report of `workbench bench`")


def read_versioned(path: Path, format: str, version: int, kind: str) -> dict[str, Any]:
    """Read a JSON file, and check its format and version. `kind` names that format in an error."""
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
