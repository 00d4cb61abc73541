"""What a tuning panel tunes: a user's benchmark, or one of our kernels at a shape and type that can be changed."""

import copy
import gc
import math
import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import ipywidgets as widgets
import torch

from ... import runtime
from ...bench.cards import CARDS, TritonKernel
from ...bench.kernel_benchmark import KernelBenchmark
from ...bench.launches import unique_bytes
from ...bench.report import config_of, machine_name, recorded, type_name
from ...bench.suites.builtin import BuiltinBenchmark, check_shape
from ...bench.sweep import Sweep, SweepRow
from ..views import ERROR_STYLE, as_html
from .base import set_visible, slider

MAX_TYPED_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}  # the float64 reference takes about 100 bytes per element


def _dropdown(name: str, options: Any, **more: Any) -> Any:
    return widgets.Dropdown(description=name, options=options, **more)


class UserKernel:
    """Holds the controls for a user's benchmark. Non-config controls have names in parentheses, to avoid clashes."""

    def __init__(self, benchmark: KernelBenchmark) -> None:
        self._benchmark, labels = copy.copy(benchmark), list(benchmark._checkers)  # a copy, whose card we may change
        largest = max(labels, key=lambda label: unique_bytes(benchmark._checkers[label].args))
        self.controls = {"(input)": _dropdown("input", labels, value=largest)}
        for key, values in benchmark.configs.items():
            default = benchmark.default[key]
            values = values if default in values else [default, *values]
            self.controls[key] = slider(
                key, sorted(values) if all(isinstance(v, int | float) for v in values) else values, default
            )
        self.controls["(card)"] = _dropdown("card", list(CARDS), value=benchmark.card)
        self.fields: list[Any] = []
        set_visible(self.controls["(input)"], len(labels) > 1)
        set_visible(self.controls["(card)"], False)

    def current(self) -> tuple[KernelBenchmark, str]:
        """Return the benchmark, and the label of the input to time."""
        self._benchmark = copy.copy(self._benchmark)  # so that choosing a card does not affect a running sweep
        self._benchmark.card = self.controls["(card)"].value
        return self._benchmark, self.controls["(input)"].value

    def config(self) -> dict[str, Any]:
        return {key: self.controls[key].value for key in self._benchmark.configs}

    def on_interpreted(self) -> None:
        set_visible(self.controls["(card)"], True)

    def cross_compiled(self) -> tuple[list[TritonKernel], list[str]]:
        return [], []

    def recorded_timings(self) -> dict[str, Any]:
        return {}

    def sweep_extras(self, sweep: Sweep) -> tuple[str, dict[str, list[SweepRow]]]:
        return ("" if sweep.best is None else f"config = {sweep.best}  # pass it to your function as **config"), {}

    def go_to(self, sweep: Sweep) -> None:
        """Set the controls to a saved sweep's input and best config."""
        if unknown := [key for key in sweep.best or {} if key not in self.controls]:
            raise ValueError(f"this sweep is of {sweep.name}, and has the keys {unknown}, which these configs lack")
        self._set_controls({"(input)": sweep.input, **(sweep.best or {})})

    def _set_controls(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            if key in self.controls and value in _options(self.controls[key]):
                self.controls[key].value = value


def _options(control: Any) -> list[Any]:
    return [option[1] if isinstance(option, tuple) else option for option in control.options]


class OurKernel(UserKernel):
    """Holds the controls for one of our kernels, at a shape and dtype that can be changed.

    With no GPU, only Numba's `tile` is timed. The Triton sliders then cross-compile, and show an H100's recorded times.
    """

    _benchmark: BuiltinBenchmark

    def __init__(self, kind: type[BuiltinBenchmark], kernel: str, shapes: Any) -> None:
        device = runtime.resolve_device()
        if runtime.select_backend(None, device, torch.float32) != "triton":
            device = torch.device("cpu")
        shapes = shapes or kind.SHAPES[device.type]
        shapes = list(shapes) if isinstance(shapes, Iterable) else [shapes]
        sizes = [check_shape(shape, kind.AXES) for shape in ([shapes] if isinstance(shapes[0], Integral) else shapes)]
        dtypes = kind.dtypes(device)
        self._benchmark = kind(kernel, sizes[0], dtypes[0], device)
        self.report = recorded(kind.RECORDED) if kind.RECORDED else {"cases": []}
        self._compiled: dict[str, tuple[list[TritonKernel], list[str]]] = {}

        defaults, on_gpu = self._benchmark.default_config(), device.type == "cuda"
        keys = (() if on_gpu else kind.config_keys("numba")) + kind.config_keys("triton")
        self.controls = {
            "shape": _dropdown("shape", [(str(size), size) for size in dict.fromkeys(sizes)]),
            "dtype": _dropdown("type", [(type_name(dtype), dtype) for dtype in dtypes]),
            **{key: slider(key, kind.KERNEL.config_space[key], defaults[key]) for key in keys},
            **({} if on_gpu else {"card": _dropdown("card", list(CARDS))}),
        }
        self.typed = widgets.Text(description="new shape", placeholder=kind.AXES, continuous_update=False)
        self._complaint = widgets.HTML()
        self.typed.observe(self._shape_typed, "value")
        self.fields = [self.typed, self._complaint]

    def _shape_typed(self, change: Any) -> None:
        self._complaint.value, limit = "", MAX_TYPED_ELEMENTS[self._benchmark.device.type]
        if not (text := change["new"].strip()):
            return
        words = re.findall(r"[^\s,;x×*()\[\]]+", text.lower().removeprefix("torch.size").replace("_", ""))
        try:
            shape = check_shape(
                tuple(map(int, words)) if all(map(str.isdecimal, words)) else text, self._benchmark.AXES
            )
            if math.prod(shape) > limit:
                raise ValueError(f"{shape} has {math.prod(shape)} elements, and this field takes {limit} at most")
        except ValueError as error:
            self._complaint.value = as_html([str(error)], ERROR_STYLE)
        else:
            self._choose_shape(shape)

    def _choose_shape(self, shape: tuple[int, ...]) -> None:
        control = self.controls["shape"]
        if shape not in _options(control):  # setting options selects the first one, so put the new shape first
            control.options = [(str(shape), shape), *control.options]
        control.value = shape

    def current(self) -> tuple[BuiltinBenchmark, str]:
        old, wanted = self._benchmark, (self.controls["shape"].value, self.controls["dtype"].value)
        if (old.shape, old.dtype) != wanted:
            self._benchmark = type(old)(old.name, *wanted, old.device)
            del old
            gc.collect()  # a benchmark has reference cycles, and may hold gigabytes
        return self._benchmark, self._benchmark.label

    def on_interpreted(self) -> None:
        """Do nothing, as the choice of card is always in view."""

    def triton_config(self) -> dict[str, int]:
        return {key: self.controls[key].value for key in self._benchmark.config_keys("triton")}

    def cross_compiled(self) -> tuple[list[TritonKernel], list[str]]:
        if "card" not in self.controls:
            return [], []
        config, card = self.triton_config(), self.controls["card"].value
        if (key := repr((self._benchmark.label, config, card))) not in self._compiled:
            try:
                kernel = self._benchmark.cross_compile(config, card)
                self._compiled[key] = [kernel], [f"Compiled with {config}, not run. {kernel}"]
            except Exception as error:  # no Triton, or a build without this card; the timings still stand
                self._compiled[key] = (
                    [],
                    [f"Registers and spills are left out for the {card}: {runtime.describe(error)}"],
                )
        return self._compiled[key]

    def _recorded_sweep(self) -> dict[str, dict[str, Any]]:
        """Return the recorded case that is closest in dtype and shape, keyed by its label; or an empty dict."""
        benchmark = self._benchmark
        dtype = "float32" if benchmark.dtype == torch.float32 else "bfloat16"
        swept = [case for case in self.report["cases"] if "sweep" in case and case["name"] == benchmark.name]
        swept.sort(key=lambda case: (case["dtype"] != dtype, tuple(case["shape"]) != benchmark.shape))
        label = "Recorded: {machine[card]}\n{0} {1}".format
        return {label(tuple(case["shape"]), case["dtype"], **self.report): case for case in swept[:1]}

    def recorded_timings(self) -> dict[str, Any]:
        groups = {}
        for label, case in self._recorded_sweep().items():
            timings, chosen = case["timings"], next(p for p in case["sweep"] if config_of(p) == self.triton_config())
            shown = {name: timings[name] for name in self._benchmark._baselines()}
            shown |= {"the default": timings["workbench"], "kernel": chosen, "floor": timings[self._benchmark.FLOOR]}
            groups[label] = shown, case.get("bytes")
        return groups

    def code(self, config: dict[str, int]) -> str:
        name = self._benchmark.name
        return (
            "import torch, workbench as wb\n"
            f"config = {config}  # for a model: wb.accelerate(model, config={{{name!r}: config}})\n"
            f"y = wb.{name}({self._benchmark.example()}, config=config)"
        )

    def sweep_extras(self, sweep: Sweep) -> tuple[str, dict[str, list[SweepRow]]]:
        beside = {
            label.replace("\n", ", "): [SweepRow(config_of(point), True, timing=point) for point in case["sweep"]]
            for label, case in self._recorded_sweep().items()
        }
        return "" if sweep.best is None else self.code(sweep.best), beside

    def go_to(self, sweep: Sweep) -> None:
        benchmark = self._benchmark
        if sweep.name != benchmark.name:
            raise ValueError(f"this sweep is of {sweep.name}, and the panel is for {benchmark.name}")
        found = re.match(r"\((\d+), (\d+), (\d+)\) (\w+)", sweep.input)
        if found and sweep.machine == machine_name(benchmark.device):  # another machine's shape may be too large here
            self._choose_shape(tuple(map(int, found.groups()[:3])))
            self.controls["dtype"].label = found[4]
        self._set_controls(sweep.best or {})
