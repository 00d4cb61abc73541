"""The tuner: sliders over a kernel's config, with a check and a measurement after each move."""

import functools
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets
import torch

from ... import runtime
from ...bench.kernel_benchmark import KernelBenchmark, benchmark_class
from ...bench.report import config_of, duration, recorded, type_name
from ...bench.suites import linear
from ...bench.suites.training import TrainingBenchmark
from ..plots.dispatch import plot_rows
from ..plots.kernels import Sweep, plot_sweeps, plot_timings
from .base import Panel, Result, View, as_html, slider

CARDS = {
    "H100": "sm_90",
    "A100": "sm_80",
    "RTX 4090": "sm_89",
    "T4": "sm_75",
    "MI300": "gfx942",
    "RX 6800": "gfx1030",
    "RX 7900": "gfx1100",
    "RX 9070": "gfx1201",
}


class TuningPanel(Panel):
    """Each move checks the kernel against its reference and then times it. A button sweeps every config.

    Without a GPU, `tile` tunes the Numba kernel; the Triton sliders then compile for a chosen card, and show the times
    recorded on an H100. `training` times a Snake's forward and backward passes together.
    """

    def __init__(
        self, kernel: str = "alias_free_snake", *, shapes: Sequence[Sequence[int]] | None = None, training: bool = False
    ) -> None:
        device = runtime.resolve_device()
        if runtime.select_backend(None, device, torch.float32) != "triton":
            device = torch.device("cpu")
        kind, dtypes = TrainingBenchmark if training else benchmark_class(kernel), self._dtypes(device)
        sizes = [tuple(shape) for shape in shapes or kind.SHAPES[device.type]]
        self._benchmark = kind(kernel, sizes[0], dtypes[0], device)
        self._report = recorded(kind.RECORDED) if kind.RECORDED else {"cases": []}
        self._timed: dict[str, dict[str, Any]] = {}
        self._compiled: dict[str, str] = {}

        defaults, on_gpu = self._benchmark.default_config(), device.type == "cuda"
        config_keys = (() if on_gpu else self._benchmark.config_keys("numba")) + self._benchmark.config_keys("triton")
        controls = {
            "shape": widgets.Dropdown(description="shape", options=[(str(size), size) for size in sizes]),
            "dtype": widgets.Dropdown(description="type", options=[(type_name(t), t) for t in dtypes]),
            **{key: slider(key, self._benchmark.CONFIG_SPACE[key], defaults[key]) for key in config_keys},
        }
        if not on_gpu:
            controls["card"] = widgets.Dropdown(description="card", options=list(CARDS))
        self._button = widgets.Button(description="Sweep", tooltip="Check and time every config")
        self._button.on_click(self._sweep)
        self._button.layout.display = None if kind.config_keys(self._benchmark.backend) else "none"
        self._swept, self._log = Result(), widgets.HTML()
        super().__init__(controls, self._button, self._swept, self._log)

    def _dtypes(self, device: torch.device) -> Sequence[torch.dtype]:
        return runtime.KERNEL_TYPES

    def _benchmark_for(self, shape: tuple[int, ...], dtype: torch.dtype) -> KernelBenchmark:
        if (self._benchmark.shape, self._benchmark.dtype) != (shape, dtype):
            self._swept.clear()
            self._benchmark = type(self._benchmark)(self._benchmark.kernel, shape, dtype, self._benchmark.device)
        return self._benchmark

    def _machine(self) -> str:
        device = self._benchmark.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"

    def _local_label(self) -> str:
        return f"Measured here: {self._benchmark.backend.title()}, {self._machine()}"

    def _recorded_sweep(self) -> dict[str, dict[str, Any]]:
        """The recorded sweep closest in dtype and shape, keyed by its label. It is empty if there is none."""
        x = self._benchmark.x
        dtype = "float32" if x.dtype == torch.float32 else "bfloat16"
        swept = [case for case in self._report["cases"] if "sweep" in case and case["name"] == self._benchmark.kernel]
        swept.sort(key=lambda case: (case["dtype"] != dtype, case["shape"] != list(x.shape)))
        label = "Recorded: {machine[card]}, {0} {1}".format
        return {label(tuple(case["shape"]), case["dtype"], **self._report): case for case in swept[:1]}

    def _snippets(self, config: dict[str, int]) -> list[str]:
        kernel = self._benchmark.kernel
        return [f"wb.{kernel}(..., config={config})", f"wb.accelerate(model, config={ {kernel: config} })"]

    def _resources(self, config: dict[str, int], card: str) -> str:
        key = repr((self._benchmark.shape, self._benchmark.dtype, config, card))
        if key not in self._compiled:
            self._result.set_status(f"Compiling for the {card}…")
            try:
                registers, spilled = self._benchmark.resources(config, CARDS[card])
                self._compiled[key] = (
                    f"Compiled for the {card}, not run: {registers} registers per thread, {spilled} bytes spilled."
                )
            except Exception as error:  # no Triton, or a build without this card; the timings still stand
                self._compiled[key] = f"Registers and spills are left out for the {card}: {runtime.describe(error)}"
        return self._compiled[key]

    def _draw(self, **values: Any) -> View:
        benchmark = self._benchmark_for(values["shape"], values["dtype"])
        config, triton_config = (
            {key: values[key] for key in benchmark.config_keys(name)} for name in (benchmark.backend, "triton")
        )
        key = repr((values["shape"], values["dtype"], config))
        if key not in self._timed:
            self._result.set_status("Checking and timing… a new kernel is compiled first.")
            self._timed[key] = benchmark.time(config)
        error, timings = self._timed[key]["error"], self._timed[key]["timings"]
        chosen, ratios = timings["chosen"]["median"], []
        for name, stock in (("Whisper", "Whisper's"), ("eager", "eager")):
            if name in timings:
                ratios.append(f"{timings[name]['median'] / chosen:.1f} times as fast as {stock}")
        for name, floor in (("copy", "a copy's time"), ("floor", "the floor")):
            if name in timings:
                ratios.append(f"{chosen / timings[name]['median']:.2f} × {floor}")
        speed = f"{duration(chosen)} with config={config}: {', '.join(ratios)}"
        lines = [f"{f'Within {error:.1e} of float64' if error else 'Equal to its reference'}. {speed}."]
        if "card" in values:
            lines.append(self._resources(triton_config, values["card"]))

        groups, moved = {f"{self._local_label()}\n{config}": timings}, [benchmark.bytes_moved()]
        for label, case in self._recorded_sweep().items():
            points = {"default": {k: benchmark.default_config()[k] for k in triton_config}, "chosen": triton_config}
            theirs = {name: next(p for p in case["sweep"] if config_of(p) == each) for name, each in points.items()}
            # the two passes have different defaults, so no point of the sweep is "the default"
            if isinstance(benchmark, TrainingBenchmark):
                theirs["default"] = case["timings"]["workbench"]
            groups[f"{label}\n{triton_config}"] = {name: (case["timings"] | theirs)[name] for name in timings}
            moved.append(case.get("bytes"))
        self._show_log()
        return plot_timings(groups, moved), lines

    def _show_log(self) -> None:
        self._log.value = as_html(list(runtime.compilations)[-4:], "font-size:smaller;opacity:0.7")

    def _sweep(self, button: object = None) -> None:
        def compute() -> View:
            benchmark, points = self._benchmark_for(self._controls["shape"].value, self._controls["dtype"].value), []
            for point in benchmark.sweep():
                points.append(point)
                self._swept.set_status(f"Timed {len(points)} of {len(benchmark.configs())} configs…")
                self._show_log()
            best = config_of(min(points, key=lambda point: point["median"]))
            retimed = benchmark.time(best)["timings"]  # the minimum of many noisy timings is biased low
            chosen, default = retimed["chosen"], retimed["default"]
            verdict = "a real gain" if chosen["q80"] < default["q20"] else "within the noise, so keep the default"
            times = f"{duration(chosen['median'])} against the default's {duration(default['median'])}"
            sweeps: dict[str, Sweep] = {self._local_label(): points}
            sweeps |= {label: case["sweep"] for label, case in self._recorded_sweep().items()}
            return plot_sweeps(sweeps), [f"The fastest, timed again: {times}; {verdict}.", *self._snippets(best)]

        self._button.disabled = True
        self._swept.show(compute)
        self._button.disabled = False


class LinearPanel(TuningPanel):
    """The tuner for `linear`. It plots time against rows, to show where BLAS overtakes the GEMV kernel."""

    _benchmark: Any

    def __init__(self) -> None:
        self._curve = functools.cache(lambda shape, config: self._benchmark.curve(config and dict(config)))
        super().__init__("linear")

    def _dtypes(self, device: torch.device) -> Sequence[torch.dtype]:
        return [torch.float16 if device.type == "cuda" else torch.float32]

    def _draw(self, **values: Any) -> View:
        benchmark: Any = self._benchmark_for(shape := values["shape"], values["dtype"])
        config = {key: values[key] for key in benchmark.CONFIG_SPACE}
        floor = linear.bandwidth_floor(benchmark.bytes_moved(), benchmark.device)["median"]
        here: dict[str, Any] = {"library": self._curve(shape, None), "floor": floor}
        if benchmark.backend == "triton":
            here["ours"] = self._curve(shape, tuple(config.items()))
        case = next(case for case in self._report["cases"] if "curves" in case and tuple(case["shape"]) == shape)
        ours = next(curve["medians"] for curve in case["curves"] if curve["config"] == config)
        groups = {
            f"Measured here: {self._machine()}, {type_name(benchmark.dtype)}": here,
            f"Recorded: {self._report['machine']['card']}, float16": {
                "library": case["library"], "ours": ours, "floor": case["timings"]["floor"]["median"],
            },
        }  # fmt: skip
        lines = []
        for name, group in groups.items():
            found = f"one row takes the library {duration(group['library'][0])}"
            if "ours" in group:
                group["crossover"] = rows = linear.crossover(group["library"], group["ours"])
                lead = f"ahead up to {rows} row{'s' * (rows > 1)}" if rows else "never ahead"
                found += f", and our kernel {duration(group['ours'][0])}, which is {lead}"
            lines.append(f"{name.partition(':')[0]}: {found}.")
        if "card" in values:
            lines.append(self._resources(config, values["card"]))
        return plot_rows(groups, linear.ROWS), [*lines, self._snippets(config)[0]]
