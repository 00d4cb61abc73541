"""What a tuning panel tunes: a user's benchmark, or one of our kernels at a shape and type that can be changed."""

import ast
import contextlib
import copy
import gc
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import torch

from ... import runtime
from ...bench.autotuned import AutotunedBenchmark
from ...bench.cards import CARDS, TritonKernel
from ...bench.definitions import superseded
from ...bench.kernel_benchmark import KernelBenchmark
from ...bench.report import config_of, machine_name, recorded, type_name
from ...bench.suites.builtin import BuiltinBenchmark, check_shape
from ...bench.sweep import Sweep, SweepRow
from ...bench.tuning import store
from ...kernels._common.torch_internals import map_tensors
from ..views import ERROR_STYLE, as_html
from .base import set_visible, slider
from .captions import caption_of

MAX_TYPED_ELEMENTS = {"cpu": 1 << 25, "cuda": 1 << 28}  # the float64 reference takes about 100 bytes per element


@dataclass
class Kept:
    """Holds what a panel leaves to the next one of the same kernel, as when its cell is run again."""

    sweeps: dict[tuple[str, str], Sweep] = field(default_factory=dict)
    typed_shapes: list[tuple[int, ...]] = field(default_factory=list)
    chosen: dict[str, Any] = field(default_factory=dict)  # the last input that could be measured, by control


KEPT: dict[str, Kept] = {}


def _dropdown(name: str, options: Any, width: int, **more: Any) -> Any:
    layout, style = {"width": f"{width}px", "margin": "2px 16px 2px 2px"}, {"description_width": "initial"}
    return widgets.Dropdown(description=name, options=options, layout=layout, style=style, **more)


def _assignment(config: dict[str, Any]) -> str:
    """Return code that sets `config`, or "" if one of its values cannot be written as code."""
    plain = {key: value for key, value in config.items() if not isinstance(value, torch.dtype)}
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(plain)) == plain:
            return "import torch\n" * (len(plain) < len(config)) + f"config = {config}"
    return ""


class UserKernel:
    """Holds the controls for a user's benchmark. Non-config controls have names in parentheses, to avoid clashes."""

    _INPUT_CONTROLS: tuple[str, ...] = ("(input)",)

    def __init__(self, benchmark: KernelBenchmark, gradients: bool) -> None:
        self._given, self._definitions, self.gradients = benchmark, benchmark._definitions(), gradients
        checkers, self.autotuner_fault = benchmark._checkers, ""
        inputs = {label: map_tensors(lambda t: (t.shape, t.dtype, t.device), c.args) for label, c in checkers.items()}
        model = benchmark.fn if isinstance(benchmark.fn, torch.nn.Module) else benchmark.name
        self.kept = KEPT.setdefault(repr((model, self._definitions, benchmark.configs, inputs, gradients)), Kept())
        largest = max(checkers, key=lambda label: checkers[label].input_bytes())
        if "triton" in sys.modules and not self.out_of_date():
            benchmark = self._with_autotuners_configs(benchmark, largest)
        self._benchmark = benchmark
        self.controls = {"(input)": _dropdown("input", list(checkers), 460, value=largest)}
        for key, values in benchmark.configs.items():
            default = benchmark.default[key]
            values = values if default in values else [default, *values]
            values = sorted(values) if all(isinstance(value, int | float) for value in values) else values
            self.controls[key] = slider(key, values, default, caption_of(key))
        self.controls["(card)"] = _dropdown("compile for", list(CARDS), 200, value=benchmark.card)
        self.fields: list[Any] = []
        self._set_controls(self.kept.chosen)
        set_visible(self.controls["(input)"], len(checkers) > 1)
        set_visible(self.controls["(card)"], False)

    def _with_autotuners_configs(self, benchmark: KernelBenchmark, label: str) -> KernelBenchmark:
        """Return a benchmark whose configs include those of the autotuners that the function launches, if any."""
        if not (autotuners := benchmark._autotuners(label)):
            return benchmark
        self.autotuner_fault = benchmark.check(gradients=self.gradients).reason  # sliders show one config at a time
        return AutotunedBenchmark(benchmark, autotuners)

    def out_of_date(self) -> str:
        """Return what has been redefined since the panel was made and what to do about it, or "" if nothing has."""
        if names := superseded(self._given.fn, self._given.reference):
            return (
                f"Out of date: {' and '.join(names)} changed, and this benchmark holds the earlier code. "
                "Run the cell that makes the KernelBenchmark again, and then this one."
            )
        now = self._given._definitions()
        if names := [name for name, text in self._definitions.items() if now.get(name, text) != text]:
            return f"Out of date: {' and '.join(names)} changed after this panel was made. Run this cell again."
        return ""

    def tuning_key(self, sweep: Sweep) -> str:
        """Return "", as `accelerate` does not run a user's kernel."""
        return ""

    def remember_input(self) -> None:
        self.kept.chosen = {key: self.controls[key].value for key in self._INPUT_CONTROLS}

    def what_is_measured(self) -> str:
        """Return which of the panel's figures are measured here, or "" if all are."""
        if self.controls["(card)"].layout.display == "none":
            return ""
        return (
            "The inputs are not on a GPU, so nothing is timed. The kernel is checked here in Triton's interpreter, "
            "and only compiled for the card. The roofline is from that card's datasheet."
        )

    def current(self) -> tuple[KernelBenchmark, str]:
        """Return the benchmark, and the label of the input to time."""
        self._benchmark = copy.copy(self._benchmark)  # so that choosing a card does not affect a running sweep
        self._benchmark.card = self.controls["(card)"].value
        return self._benchmark, self.controls["(input)"].value

    def config(self) -> dict[str, Any]:
        return {key: self.controls[key].value for key in self._benchmark.configs}

    def on_interpreted(self) -> None:
        set_visible(self.controls["(card)"], True)

    def will_compile(self) -> str:
        """Return the card that `cross_compiled` has yet to compile for, or ""."""
        return ""

    def cross_compiled(self) -> tuple[list[TritonKernel], list[str]]:
        return [], []

    def recorded_timings(self) -> dict[str, Any]:
        return {}

    def sweep_extras(self, sweep: Sweep) -> tuple[str, dict[str, list[SweepRow]]]:
        """Return code to paste that uses the sweep's best config, and recorded sweeps to compare with."""
        if (best := sweep._timed_best) is None:
            return "", {}
        benchmark, lines = self._benchmark, []
        if isinstance(benchmark, AutotunedBenchmark):
            lines, best = [benchmark.code(benchmark.default | best)], benchmark.keywords(benchmark.default | best)
        if best and (assignment := _assignment(best)):
            lines.append(f"{assignment}  # pass it to your function as **config")
        return "\n".join(filter(None, lines)), {}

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


def _input_of(sweep: Sweep) -> tuple[tuple[int, ...], torch.dtype] | None:
    """Return the shape and the dtype at which one of our kernels was swept."""
    found = re.fullmatch(r"\((\d+), (\d+), (\d+)\) (b?float\d\d)", sweep.input)
    return (tuple(map(int, found.groups()[:3])), getattr(torch, found[4])) if found else None


class OurKernel(UserKernel):
    """Holds the controls for one of our kernels, at a shape and dtype that can be changed.

    With no GPU, only Numba's `tile` is timed. The Triton sliders then cross-compile, and show an H100's recorded times.
    """

    _benchmark: BuiltinBenchmark
    _INPUT_CONTROLS = ("shape", "dtype")
    autotuner_fault = ""

    def __init__(self, kind: type[BuiltinBenchmark], kernel: str, shapes: Any, gradients: bool = False) -> None:
        self.gradients, device = gradients, runtime.resolve_device()
        if runtime.select_backend(None, device, torch.float32) != "triton":
            device = torch.device("cpu")
        shapes = shapes or kind.SHAPES[device.type]
        shapes = list(shapes) if isinstance(shapes, Iterable) else [shapes]
        sizes = [check_shape(shape, kind.AXES) for shape in ([shapes] if isinstance(shapes[0], Integral) else shapes)]
        dtypes = kind.dtypes(device)
        self.kept = KEPT.setdefault(repr((kind, kernel, sizes, gradients)), Kept())
        shape, dtype = self.kept.chosen.get("shape", sizes[0]), self.kept.chosen.get("dtype", dtypes[0])
        self._benchmark, sizes = kind(kernel, shape, dtype, device), [*self.kept.typed_shapes, *sizes]
        self.report = recorded(kind.RECORDED) if kind.RECORDED else {"cases": []}
        self._compiled: dict[str, tuple[list[TritonKernel], list[str]]] = {}

        defaults, on_gpu = self._benchmark.default_config(), device.type == "cuda"
        keys = (() if on_gpu else kind.config_keys("numba")) + kind.config_keys("triton")
        self.controls = {
            "shape": _dropdown("shape", [(str(size), size) for size in dict.fromkeys(sizes)], 200, value=shape),
            "dtype": _dropdown("type", [(type_name(each), each) for each in dtypes], 140, value=dtype),
            **{key: slider(key, kind.KERNEL.config_space[key], defaults[key], caption_of(key)) for key in keys},
            **({} if on_gpu else {"card": _dropdown("compile for", list(CARDS), 200)}),
        }
        self.typed = widgets.Text(description="new shape", placeholder=kind.AXES, continuous_update=False)
        self.typed.layout.width, self.typed.style.description_width = "260px", "initial"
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
            self.kept.typed_shapes.insert(0, shape)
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

    def out_of_date(self) -> str:
        return ""

    def what_is_measured(self) -> str:
        if "card" not in self.controls:
            return ""
        recorded = "its times were recorded on an H100" if self.report["cases"] else "it is not timed"
        if "tile" in self.controls:
            return (
                "There is no GPU here. The slider tile sets the CPU's kernel, which is checked and measured here. "
                f"The other sliders set the Triton kernel, which is only compiled; {recorded}."
            )
        return (
            "There is no GPU here. What is measured here runs on the CPU, and no slider changes it. "
            f"The sliders set the Triton kernel, which is only compiled; {recorded}."
        )

    def triton_config(self) -> dict[str, int]:
        return {key: self.controls[key].value for key in self._benchmark.config_keys("triton")}

    def _compile_key(self) -> str:
        return repr((self._benchmark.label, self.triton_config(), self.controls["card"].value))

    def will_compile(self) -> str:
        is_new = "card" in self.controls and self._compile_key() not in self._compiled
        return self.controls["card"].value if is_new else ""

    def cross_compiled(self) -> tuple[list[TritonKernel], list[str]]:
        if "card" not in self.controls:
            return [], []
        config, key = self.triton_config(), self._compile_key()
        if card := self.will_compile():
            try:
                kernel = self._benchmark.cross_compile(config, card)
                self._compiled[key] = [kernel], [f"Compiled with {config}, not run. {kernel}"]
            except Exception as error:  # no Triton, or a build without this card; the timings still stand
                self._compiled[key] = (
                    [],
                    [f"Registers and spills are left out for the {card}: {runtime.describe(error)}"],
                )
        return self._compiled[key]

    def _recorded_sweep(self, benchmark: BuiltinBenchmark | None = None) -> dict[str, dict[str, Any]]:
        """Return the recorded case that is closest in dtype and shape, keyed by its label; or an empty dict."""
        benchmark = benchmark or self._benchmark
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
            groups[label] = shown
        return groups

    def code(self, config: dict[str, int], benchmark: BuiltinBenchmark | None = None) -> str:
        name, arguments = self._benchmark.name, (benchmark or self._benchmark).example()
        return (
            "import torch, workbench as wb\n"
            f"config = {config}  # for a model: wb.accelerate(model, config={{{name!r}: config}})\n"
            f"y = wb.{name}({arguments}, config=config)"
        )

    def sweep_extras(self, sweep: Sweep) -> tuple[str, dict[str, list[SweepRow]]]:
        swept = copy.copy(self._benchmark)  # it only describes the sweep's input, which may not be the chosen one
        swept.shape, swept.dtype = _input_of(sweep) or (swept.shape, swept.dtype)
        beside = {
            label.replace("\n", ", "): [SweepRow(config_of(point), True, timing=point) for point in case["sweep"]]
            for label, case in self._recorded_sweep(swept).items()
        }
        return "" if sweep._timed_best is None else self.code(sweep._timed_best, swept), beside

    def tuning_key(self, sweep: Sweep) -> str:
        """Return the name under which the sweep's best config can be stored, if it was timed on this machine."""
        swept, found = copy.copy(self._benchmark), _input_of(sweep)
        if self.gradients or not (found and sweep._timed_best and sweep.machine == machine_name(swept.device)):
            return ""
        swept.shape, swept.dtype = found
        return swept.tuning_key()

    def store(self, sweep: Sweep) -> Path:
        return store(self._benchmark.device, {self.tuning_key(sweep): sweep.best})

    def go_to(self, sweep: Sweep) -> None:
        benchmark = self._benchmark
        if sweep.name != benchmark.name:
            raise ValueError(f"this sweep is of {sweep.name}, and the panel is for {benchmark.name}")
        found = _input_of(sweep)
        if found and sweep.machine == machine_name(benchmark.device):  # another machine's shape may be too large here
            self._choose_shape(found[0])
            self._set_controls({"dtype": found[1]})
        self._set_controls(sweep.best or {})
