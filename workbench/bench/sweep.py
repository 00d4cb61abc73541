"""The result of a sweep, and its file."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..io.atomic import atomic_write
from .display import Displayed
from .report import duration, read_versioned
from .timing import Timing

FORMAT, VERSION = "workbench-sweep", 1
_MIN_SPEEDUP = 1.03  # two runs of one config differ by about this much
_FINALISTS = 3


@dataclass
class SweepRow:
    config: dict[str, Any]
    ok: bool
    reason: str = ""  # why it failed
    timing: Timing | None = None
    registers: int | None = None  # the maximum over its Triton kernels
    spilled_bytes: int | None = None
    occupancy: float | None = None  # the minimum over its Triton kernels

    @property
    def seconds(self) -> float | None:
        return self.timing["median"] if self.timing else None


def distinct(values: list[Any]) -> list[Any]:
    """Return the values in their order, without repeats. Unlike a set, it takes a config's unhashable values too."""
    return [value for index, value in enumerate(values) if value not in values[:index]]


@dataclass(repr=False)
class Sweep(Displayed):
    """Holds a sweep's result, a row for each config tried. `best` passed its check, and is None only if none did.

    If nothing could be timed, `best` is only a config that passes, and nothing that is shown recommends it.
    """

    name: str
    input: str  # the label of what was timed
    machine: str
    total: int  # the number of configs. There are fewer rows if the sweep was stopped
    rows: list[SweepRow] = field(default_factory=list)
    best: dict[str, Any] | None = None
    verdict: str = ""

    @property
    def _timed_best(self) -> dict[str, Any] | None:
        return next((row.config for row in self.rows if row.timing and row.config == self.best), None)

    def _untimed_verdict(self) -> str:
        passed = [row for row in self.rows if row.ok]
        spilling = sum(bool(row.spilled_bytes) for row in passed)
        return (
            f"With no GPU, nothing was timed, so the fastest config is not known. Configs that pass: {len(passed)}. "
            f"Of those, configs that spill registers, and so are likely to be slow: {spilling}."
        )

    def _choose_best(self, default: dict[str, Any], time: Callable[[list[dict[str, Any]]], list[Timing]]) -> None:
        """Set `best` and `verdict`.

        The minimum of many noisy times is biased low, so the fastest few are timed again.
        """
        passed: list[Any] = [row for row in self.rows if row.ok]
        default_row = next((row for row in passed if row.config == default), None)
        if not passed:
            self.verdict = "No config has passed its check."
            return
        if not any(row.timing for row in passed):
            self.best = min(passed, key=lambda row: (bool(row.spilled_bytes), row is not default_row)).config
            self.verdict = self._untimed_verdict()
            return
        passed = [row for row in passed if row.timing]
        default_row = default_row if default_row in passed else None
        finalists = sorted((row for row in passed if row is not default_row), key=lambda row: row.seconds)[:_FINALISTS]
        finalists += [default_row] if default_row else []
        with contextlib.suppress(KeyboardInterrupt, RuntimeError):  # after a CUDA error, the first timings are kept
            for row, timing in zip(finalists, time([row.config for row in finalists]), strict=True):
                row.timing = timing
        fastest = min(finalists, key=lambda row: row.seconds)
        self.best, seconds = fastest.config, duration(fastest.seconds)
        if default_row is None:
            self.verdict = f"Use {self.best}: at {seconds}, it is the fastest that passes."
        elif fastest.timing["q80"] < default_row.timing["q20"] and _MIN_SPEEDUP * fastest.seconds < default_row.seconds:
            self.verdict = f"Use {self.best}: it takes {seconds}, and the default {duration(default_row.seconds)}."
        else:
            self.best, named = default_row.config, f", {default_row.config}" * bool(default_row.config)
            self.verdict = (
                f"Keep the default{named}: it takes {duration(default_row.seconds)}, and no config is faster by "
            )
            self.verdict += "more than the noise."

    def summary(self) -> list[str]:
        failed = sum(not row.ok for row in self.rows)
        count = f"{self.total}" if len(self.rows) == self.total else f"stopped after {len(self.rows)} of {self.total}"
        subject = ", ".join(filter(None, (self.name, self.input)))
        return [
            f"{subject}, on {self.machine}: {count} configs{f', of which {failed} failed' * bool(failed)}.",
            self.verdict,
        ]

    def table(self) -> list[list[str]]:
        """Return a heading and the rows of text, the fastest first. Empty columns are left out."""
        keys = list(dict.fromkeys(key for row in self.rows for key in row.config))
        cells = [[*keys, "median", "20% to 80%", "registers", "spilled", "occupancy", "check"]]
        for row in sorted(self.rows, key=lambda row: (not row.ok, row.seconds or 0)):
            t, verdict = row.timing, "passes" + ", best" * (row.config == self._timed_best) if row.ok else row.reason
            times = [duration(t["median"]), f"{duration(t['q20'])} to {duration(t['q80'])}"] if t else ["", ""]
            sizes = ["" if value is None else str(value) for value in (row.registers, row.spilled_bytes)]
            occupancy = "" if row.occupancy is None else f"{row.occupancy:.0%}"
            cells.append([*(str(row.config.get(key, "default")) for key in keys), *times, *sizes, occupancy, verdict])
        return list(map(list, zip(*(column for column in zip(*cells, strict=True) if any(column[1:])), strict=True)))

    def lines(self) -> list[str]:
        return [*self.summary(), *self.aligned(self.table())]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sweep as JSON, atomically. `load_sweep` reads it."""

        def refuse(value: object) -> None:
            raise TypeError(f"a config holds {value!r}; only numbers, strings and tuples of them can be saved")

        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1, default=refuse)
        with atomic_write(path) as partial:
            partial.write_text(text + "\n", encoding="utf-8")


def _tuples(value: Any) -> Any:
    """Turn lists back into the tuples that they were before they were saved as JSON."""
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Read a sweep that `Sweep.save` wrote. Its `.best` is a config, to pass as `config=` or as keywords."""
    saved = _tuples(read_versioned(Path(path), FORMAT, VERSION, "a saved sweep"))
    try:
        rows = [SweepRow(**row) for row in saved["rows"]]
        head = (saved[key] for key in ("name", "input", "machine", "total"))
        sweep = Sweep(*head, rows=rows, best=saved["best"], verdict=saved["verdict"])  # type: ignore[misc]
        sweep.table()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is a damaged sweep: {type(error).__name__}: {error}") from None
    if sweep.best is not None and not any(row.ok and row.config == sweep.best for row in rows):
        raise ValueError(f"{path} is a damaged sweep: its best config, {sweep.best}, is not one that passed")
    if sweep.best is not None and sweep._timed_best is None:  # an older file's verdict recommends an untimed config
        sweep.verdict = sweep._untimed_verdict()
    return sweep
