"""Sliders over a kernel's block sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
import torch

from ... import runtime
from ...bench.kernel_benchmark import Trial, trial_of, type_name
from ...bench.report import duration, hints_of, recorded
from ...bench.suites.training import TrainingTrial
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
_SNAKE_SHAPES = {
    "cpu": [(1, 96, 32768), (1, 96, 65536), (1, 768, 1024), (1, 24, 65535)],
    "cuda": [(1, 96, 131072), (4, 96, 131072), (1, 768, 8192), (1, 24, 524287)],
}
_SHAPES = {
    "median_filter": {"cpu": [(4, 100, 1500), (10, 224, 1500)], "cuda": [(10, 224, 1500), (320, 224, 1500)]},
    "dtw": {"cpu": [(1, 224, 1500), (1, 448, 1500), (8, 224, 1500)], "cuda": [(1, 224, 1500), (64, 224, 1500)]},
}


class TuningPanel(Panel):
    """Each move checks the kernel against its specification and then times it; a button sweeps every config.

    Without a GPU, `tile` times the Numba kernel. The Triton sliders then compile for a chosen card, and look up
    what was recorded on an H100. `training` times a Snake's forward and backward pass together.
    """

    def __init__(
        self, kernel: str = "alias_free_snake", *, shapes: Sequence[Sequence[int]] | None = None, training: bool = False
    ) -> None:
        device = runtime.default_device()
        if runtime.choose(None, device, torch.float32) != "triton":
            device = torch.device("cpu")
        sizes = [tuple(shape) for shape in shapes or _SHAPES.get(kernel, _SNAKE_SHAPES)[device.type]]
        self._make: Callable[..., Trial] = TrainingTrial if training else trial_of
        self._trial = self._make(kernel, sizes[0], torch.float32, device)
        self._report = recorded(f"{self._trial.BENCHMARK}-h100")
        self._timed: dict[str, dict[str, Any]] = {}
        self._compiled: dict[str, str] = {}

        defaults, on_gpu = self._trial.defaults(), device.type == "cuda"
        knobs = (() if on_gpu else self._trial.knobs("numba")) + self._trial.knobs("triton")
        controls = {
            "shape": widgets.Dropdown(description="shape", options=[(str(size), size) for size in sizes]),
            "dtype": widgets.Dropdown(description="type", options=[(type_name(t), t) for t in runtime.KERNEL_TYPES]),
            **{knob: slider(knob, self._trial.HINTS[knob], defaults[knob]) for knob in knobs},
        }
        if not on_gpu:
            controls["card"] = widgets.Dropdown(description="card", options=list(CARDS))
        self._button = widgets.Button(description="Sweep", tooltip="Check and time every config")
        self._button.on_click(self._sweep)
        self._swept, self._log = Result(), widgets.HTML()
        super().__init__(controls, self._button, self._swept, self._log)

    def _use(self, shape: tuple[int, ...], dtype: torch.dtype) -> Trial:
        if (self._trial.x.shape, self._trial.x.dtype) != (shape, dtype):
            self._swept.clear()
            self._trial = self._make(self._trial.kernel, shape, dtype, self._trial.device)
        return self._trial

    def _here(self) -> str:
        device = self._trial.device
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        return f"Measured here: {self._trial.backend.title()}, {machine}"

    def _on_record(self) -> dict[str, dict[str, Any]]:
        """By its label, a recorded sweep of this kernel, if any: at best of this shape and of a type of this size."""
        x = self._trial.x
        dtype = "float32" if x.dtype == torch.float32 else "bfloat16"
        swept = [case for case in self._report["cases"] if "sweep" in case and case["name"] == self._trial.kernel]
        swept.sort(key=lambda case: (case["dtype"] != dtype, case["shape"] != list(x.shape)))
        label = "Recorded: {machine[card]}, {0} {1}".format
        return {label(tuple(case["shape"]), case["dtype"], **self._report): case for case in swept[:1]}

    def _to_paste(self, config: dict[str, int]) -> list[str]:
        kernel = self._trial.kernel
        return [f"wb.{kernel}(..., config={config})", f"wb.accelerate(model, config={ {kernel: config} })"]

    def _resources(self, config: dict[str, int], card: str) -> str:
        key = repr((self._trial.x.dtype, config | {"block": None}, card))  # the block size is not compiled in
        if key not in self._compiled:
            self._result.say(f"Compiling for the {card}…")
            try:
                registers, spilled = self._trial.resources(config, CARDS[card])
                self._compiled[key] = (
                    f"Compiled for the {card}, not run: {registers} registers a thread, {spilled} bytes spilled."
                )
            except Exception as error:  # no Triton, or a build without this card; the timings still stand
                self._compiled[key] = f"Registers and spills are left out for the {card}: {runtime.describe(error)}"
        return self._compiled[key]

    def _draw(self, **values: Any) -> View:
        trial = self._use(values["shape"], values["dtype"])
        config, for_triton = ({knob: values[knob] for knob in trial.knobs(name)} for name in (trial.backend, "triton"))
        key = repr((values["shape"], values["dtype"], config))
        if key not in self._timed:
            self._result.say("Checking and timing… a new kernel is compiled first.")
            self._timed[key] = trial.time(config)
        error, timings = self._timed[key]["error"], self._timed[key]["timings"]
        chosen, ratios = timings["chosen"]["median"], []
        for name, stock in (("Whisper", "Whisper's"), ("eager", "eager")):
            if name in timings:
                ratios.append(f"{timings[name]['median'] / chosen:.1f} times as fast as {stock}")
        for name, floor in (("copy", "a copy's time"), ("floor", "the floor")):
            if name in timings:
                ratios.append(f"{chosen / timings[name]['median']:.2f} × {floor}")
        speed = f"{duration(chosen)} with config={config}: {', '.join(ratios)}"
        lines = [f"{f'Right to {error:.1e} of float64' if error else 'Equal to its specification'}. {speed}."]
        if "card" in values:
            lines.append(self._resources(for_triton, values["card"]))

        groups, moved = {f"{self._here()}\n{config}": timings}, [trial.describe().get("bytes")]
        for label, case in self._on_record().items():
            points = {"default": {knob: trial.defaults()[knob] for knob in for_triton}, "chosen": for_triton}
            theirs = {name: next(p for p in case["sweep"] if hints_of(p) == hints) for name, hints in points.items()}
            if isinstance(trial, TrainingTrial):  # each pass has a default of its own, so no one config is both
                theirs["default"] = case["timings"]["workbench"]
            groups[f"{label}\n{for_triton}"] = {name: (case["timings"] | theirs)[name] for name in timings}
            moved.append(case.get("bytes"))
        self._show_log()
        return plot_timings(groups, moved), lines

    def _show_log(self) -> None:
        self._log.value = as_html(map(str, list(runtime.compilations)[-4:]), "font-size:smaller;opacity:0.7")

    def _sweep(self, button: object = None) -> None:
        def compute() -> View:
            trial, points = self._use(self._controls["shape"].value, self._controls["dtype"].value), []
            for point in trial.sweep():
                points.append(point)
                self._swept.say(f"Timed {len(points)} of {len(trial.configs())} configs…")
                self._show_log()
            best = hints_of(min(points, key=lambda point: point["median"]))
            rematch = trial.time(best)["timings"]  # the fastest of many noisy times is partly luck
            chosen, default = rematch["chosen"], rematch["default"]
            verdict = (
                "a real gain" if chosen["q80"] < default["q20"] else "no gain beyond the noise, so keep the default"
            )
            times = f"{duration(chosen['median'])} against the default's {duration(default['median'])}"
            sweeps: dict[str, Sweep] = {self._here(): points}
            sweeps |= {label: case["sweep"] for label, case in self._on_record().items()}
            return plot_sweeps(sweeps), [f"The fastest, timed again: {times}; {verdict}.", *self._to_paste(best)]

        self._button.disabled = True
        self._swept.show(compute)
        self._button.disabled = False
