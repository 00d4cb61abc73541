"""Sliders over the matrix-vector kernel's block sizes, with its time against the number of rows."""

import functools
from typing import Any

import ipywidgets as widgets
import torch

from ... import runtime
from ...bench.report import duration, recorded
from ...bench.suites import linear
from ...kernels.linear import HINTS, default_hints
from ..plots.dispatch import plot_rows
from .base import Panel, View, slider


class LinearPanel(Panel):
    """Each move checks the kernel against float64 and times it. Without a GPU, the sliders look up an H100's times."""

    def __init__(self) -> None:
        device = runtime.default_device()
        self._kernel_runs = device.type == "cuda" and not runtime.why_no_kernel(device, torch.float16)
        self._device, self._report = device, recorded("decode-h100")
        self._product = functools.lru_cache(1)(lambda shape: linear.Product(shape[0], shape[1], device))
        self._curves: dict[object, list[float]] = {}
        shapes = [("{1} → {0}".format(*shape), shape) for shape in linear.SHAPES]
        defaults = default_hints(1, linear.SHAPES[0][1])
        controls = {knob: slider(knob, values, defaults[knob]) for knob, values in HINTS.items()}
        super().__init__({"shape": widgets.Dropdown(description="in → out", options=shapes), **controls})

    def _curve(self, shape: tuple[int, int], config: dict[str, int] | None) -> list[float]:
        if (key := (shape, repr(config))) not in self._curves:
            self._curves[key] = self._product(shape).curve(config)
        return self._curves[key]

    def _draw(self, **config: Any) -> View:
        shape, on_gpu = config.pop("shape"), self._device.type == "cuda"
        floor = linear.floor(shape[0] * shape[1] * (2 if on_gpu else 4), self._device)["median"]
        here: dict[str, Any] = {"library": self._curve(shape, None), "floor": floor}
        if self._kernel_runs:
            here["ours"] = self._curve(shape, config)
        case = next(case for case in self._report["cases"] if "curves" in case and tuple(case["shape"][1:]) == shape)
        ours = next(curve["medians"] for curve in case["curves"] if curve["config"] == config)
        machine = (
            f"{torch.cuda.get_device_name()}, float16" if on_gpu else f"{torch.get_num_threads()} threads, float32"
        )
        groups = {
            f"Measured here: {machine}": here,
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
        return plot_rows(groups, linear.ROWS), [*lines, f"wb.linear(..., config={config})"]
