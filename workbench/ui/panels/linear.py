"""The tuner for `linear`."""

from typing import Any

from ...bench.report import crossover, duration, machine_name, type_name
from ...bench.roofline import bandwidth_floor
from ...bench.suites import linear
from ..plots.dispatch import plot_rows
from .base import View
from .tuning import TuningPanel


class LinearPanel(TuningPanel):
    """Sliders over `linear`'s config, with a plot of time against rows that shows where BLAS overtakes our kernel."""

    def __init__(self) -> None:
        super().__init__("linear")
        self._details.layout.display = "none"

    def _curve(self, benchmark: linear.LinearBenchmark, config: dict[str, int] | None) -> list[float]:
        return self._measure_once(repr((benchmark.shape, config)), lambda: benchmark.curve(config))

    def _forget(self) -> None:
        self._measured.clear()

    def _measure(self) -> View:
        (benchmark, label) = self._subject.current()
        config = self._subject.triton_config()
        report = self._subject.report
        floor = bandwidth_floor(benchmark.bytes_moved(), benchmark.device)["median"]
        here: dict[str, Any] = {"library": self._curve(benchmark, None), "floor": floor}
        if benchmark.backend != "torch":
            here["ours"] = self._curve(benchmark, config if benchmark.backend == "triton" else {})
        groups = {f"Measured here: {machine_name(benchmark.device)}, {type_name(benchmark.dtype)}": here}
        for case in report["cases"]:
            if "curves" in case and tuple(case["shape"]) == benchmark.shape:
                groups[f"Recorded: {report['machine']['card']}, float16"] = {
                    "library": case["library"],
                    "ours": next(curve["medians"] for curve in case["curves"] if curve["config"] == config),
                    "floor": case["timings"]["floor"]["median"],
                }
        lines = []
        for name, group in groups.items():
            found = f"one row takes the library {duration(group['library'][0])}"
            if "ours" in group:
                group["crossover"] = rows = crossover(linear.ROWS, group["library"], group["ours"])
                lead = f"ahead up to {rows} row{'s' * (rows > 1)}" if rows else "never ahead"
                found += f", and our kernel {duration(group['ours'][0])}, which is {lead}"
            lines.append(f"{name.partition(':')[0]}: {found}.")
        self._sweeps.select(label)
        return plot_rows(groups, linear.ROWS), [
            *lines,
            *self._subject.cross_compiled()[1],
            *self._subject.code(config).splitlines(),
        ]
