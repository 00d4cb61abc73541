"""Holds the result of `wb.profile`."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..display import Displayed
from ..report import duration
from .coverage import ancestors
from .trace import BACKWARD, OUTSIDE

SHOWN = 12  # layers, and kernels
_SHORTEST_FLOOR = 1e-6  # seconds per call. No kernel is that quick, so a ratio to less would say nothing
_WRAPPERS_LARGEST_RATIO = 50  # beyond it, a layer that holds others spends its own time in calling them


class Row(NamedTuple):
    """Describes a layer without its sublayers, or the sum of several."""

    name: str
    kind: str
    calls: int
    seconds: float  # including the overhead
    overhead: float
    flops: float
    nbytes: float
    floor: float  # seconds
    taken: bool  # whether `accelerate` speeds it up
    note: str  # how, or why not


def _amount(value: float, unit: str = "") -> str:
    """Return a number with three digits and a metric prefix.

    >>> _amount(999.9e6), _amount(1234, "B"), _amount(0)
    ('1 G', '1.23 kB', '0')
    """
    value = float(f"{value:.3g}")
    power = min((len(str(int(value))) - 1) // 3, 5)
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}".strip()


def _total(name: str, rows: list[Row]) -> Row:
    calls, seconds, overhead, flops, nbytes, floor = map(sum, list(zip(*rows, strict=True))[2:8])
    notes = Counter(row.note for row in rows)
    note = "; ".join(f"{note} ({count})" if len(notes) > 1 else note for note, count in notes.most_common())
    return Row(name, rows[0].kind, calls, seconds, overhead, flops, nbytes, floor, all(row.taken for row in rows), note)


def _grouped(rows: Iterable[Row], key: Callable[[Row], str]) -> list[Row]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return sorted((_total(*group) for group in groups.items()), key=lambda row: -row.seconds)


@dataclass(repr=False)
class Profile(Displayed):
    name: str
    machine: str
    seconds: float  # one call, with no profiler
    layers: list[Row]  # in the order in which they first run
    kernels: dict[str, tuple[int, float]]  # launches and seconds, by name, the slowest first
    accelerated: bool

    @property
    def kinds(self) -> list[Row]:
        """The totals for each class of layer, the slowest first."""
        return _grouped(self.layers, lambda row: row.kind)

    @property
    def overhead(self) -> float:
        """The seconds between kernels, apart from work in Python, NumPy or Numba."""
        return sum(row.overhead for row in self.layers)

    @property
    def floor(self) -> float:
        return sum(row.floor for row in self.layers)

    def summary(self) -> list[str]:
        total, outside = sum(row.seconds for row in self.layers), self.kernels.get(OUTSIDE, (0, 0))[1]
        launches = sum(count for name, (count, _) in self.kernels.items() if name != OUTSIDE)
        elsewhere = f" Work outside PyTorch, in Python, NumPy or Numba: {duration(outside)} ({outside / total:.0%})."
        share = sum(row.seconds for row in self.layers if row.taken) / total
        overhead = f"{duration(self.overhead)} ({self.overhead / total:.0%})"
        overhead = overhead if self.overhead else "less than the noise between calls"
        return [
            f"{self.name} on {self.machine}: {duration(self.seconds)} a call, and a floor of {duration(self.floor)}. "
            f"Its layers add up to {duration(total)}.",
            f"Kernels launched: {launches}. Launch overhead: {overhead}." + elsewhere * (outside > 0.01 * total),
            f"accelerate {'covers' if self.accelerated else 'would cover'} layers with {share:.0%} of the time.",
        ]

    def tables(self) -> list[list[list[str]]]:
        """Return three tables: by class of layer, the slowest layers, and the slowest kernels. Row 0 is the heading."""
        total = sum(row.seconds for row in self.layers)

        wrappers = {name for row in self.layers for name in list(ancestors(row.name))[1:]}
        wrapper_kinds = {row.kind for row in self.layers if row.name in wrappers}

        def ratio(row: Row) -> str:
            is_calling = row.kind in wrapper_kinds and row.seconds > _WRAPPERS_LARGEST_RATIO * row.floor
            return "" if is_calling or row.floor < _SHORTEST_FLOOR * row.calls else f"{row.seconds / row.floor:.1f}"

        def table(title: str, rows: list[Row]) -> list[list[str]]:
            cells = [[title, "calls", "time", "share", "FLOPs", "bytes", "floor", "× floor", "accelerate"]]
            for row in rows:
                time = [duration(row.seconds), f"{row.seconds / total:.0%}"]
                floor = [duration(row.floor) if row.floor else "", ratio(row)]
                work = [_amount(row.flops), _amount(row.nbytes, "B")]
                cells.append(
                    [
                        "(the model)" * (row.name in ("", BACKWARD)) + row.name,
                        str(row.calls),
                        *time,
                        *work,
                        *floor,
                        row.note,
                    ]
                )
            return cells

        def title(word: str, count: int) -> str:
            return f"{word} (the slowest {SHOWN} of {count})" if count > SHOWN else word

        kernels = [[name[:70], str(count), duration(time)] for name, (count, time) in self.kernels.items()]
        return [
            table("kind", self.kinds),
            table(title("layer", len(self.layers)), sorted(self.layers, key=lambda row: -row.seconds)[:SHOWN]),
            [[title("kernel", len(kernels)), "calls", "time"], *kernels[:SHOWN]],
        ]

    def lines(self) -> list[str]:
        return [*self.summary(), *(line for table in self.tables() for line in ("", *self.aligned(table)))]
