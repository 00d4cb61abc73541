"""The tuner for `linear`."""

from typing import Any

import ipywidgets as widgets

from ...bench.report import crossover, duration, machine_name, type_name
from ...bench.roofline import bandwidth_floor
from ...bench.suites import linear
from ..plots.dispatch import plot_rows
from ..views import code_html
from .base import View, set_visible
from .tuning import TuningPanel

# What each layer does in Whisper's decoder, by its outputs and inputs.
_ROLES = {(1280, 1280): "attention", (5120, 1280): "MLP, first", (1280, 5120): "MLP, second", (51866, 1280): "logits"}


def _layer(shape: tuple[int, ...]) -> str:
    _, outputs, inputs = shape
    return f"{inputs} → {outputs}"


def _label(shape: tuple[int, ...]) -> str:
    """Return a layer's name in the menu. A shape that the user typed is shown as it was typed."""
    return f"{_layer(shape)} ({_ROLES[shape[1:]]})" if shape in linear.LAYERS else str(shape)


class LinearPanel(TuningPanel):
    """Sliders over `linear`'s config, with a plot of time against rows that shows where BLAS overtakes our kernel."""

    def __init__(self) -> None:
        self._code = widgets.HTML()
        super().__init__("linear")
        self._below.children = (self._code, self._sweeps)
        shape, dtype = self._controls["shape"], self._controls["dtype"]
        shape.description, shape.layout.width = "layer", "280px"
        shape.unobserve(self._refresh, "value")  # setting the options selects the first one
        shape.options, shape.value = [(_label(sizes), sizes) for _, sizes in shape.options], shape.value
        shape.observe(self._refresh, "value")
        set_visible(dtype, len(dtype.options) > 1)

    def _curve(self, benchmark: linear.LinearBenchmark, config: dict[str, int] | None) -> list[float]:
        def measure() -> list[float]:
            step = "1 of 2: timing the library" if config is None else "2 of 2: checking and timing our kernel"
            self._result.set_status(f"Step {step} on {_layer(benchmark.shape)}, for each number of rows…")
            return benchmark.curve(config)

        return self._measure_once(repr((benchmark.shape, config)), measure)

    def _forget(self) -> None:
        self._measured.clear()

    def _measure(self) -> View:
        self._code.value = ""
        (benchmark, label) = self._subject.current()
        config = self._subject.triton_config()
        report = self._subject.report
        floor = bandwidth_floor(benchmark.bytes_moved(), benchmark.device)["median"]
        here: dict[str, Any] = {"library": self._curve(benchmark, None), "floor": floor}
        if benchmark.backend != "torch":
            here["ours"] = self._curve(benchmark, config if benchmark.backend == "triton" else {})
        layer = _layer(benchmark.shape)
        groups = {f"Measured here: {machine_name(benchmark.device)}, {type_name(benchmark.dtype)}, {layer}": here}
        for case in report["cases"]:
            if "curves" in case and tuple(case["shape"]) == benchmark.shape:
                groups[f"Recorded: {report['machine']['card']}, float16, {layer}"] = {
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
        figure = plot_rows(groups, linear.ROWS)
        if card := self._subject.will_compile():  # which takes longer than all the rest
            self._result.present(figure, [*lines, f"Compiling the Triton kernel for the {card}…"])
        self._sweeps.select(label)
        self._code.value = code_html(self._subject.code(config))
        return figure, lines + self._subject.cross_compiled()[1]
