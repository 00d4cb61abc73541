"""The tuner: sliders over a kernel's config, with a check and a measurement after each move."""

import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython

from ... import runtime
from ...bench.cards import TritonKernel
from ...bench.check.result import Check
from ...bench.kernel_benchmark import KernelBenchmark
from ...bench.measurement import Measurement
from ...bench.suites.builtin import benchmark_class
from ...bench.suites.training import TrainingBenchmark
from ...bench.sweep import Sweep, load_sweep
from ..plots.benchmark import plot_measurement
from ..views import as_html, code_html, error_figure, folded, image_html, sounds_html
from .base import Panel, Result, View, button, captioned, row, set_visible
from .subjects import OurKernel, UserKernel
from .sweeps import Sweeps

_SECONDS = 0.06  # for each contender, so that a slider answers within a second
_SMALL_PRINT = "font-size:smaller;line-height:1.3;opacity:0.75"
_panels: "weakref.WeakSet[TuningPanel]" = weakref.WeakSet()


def _after_a_cell(result: object = None) -> None:
    for panel in list(_panels):
        if panel._subject.out_of_date() != panel._out_of_date:
            panel._refresh()


class TuningPanel(Panel):
    """Shows sliders over a kernel's config. Each move checks and times the kernel, and a button sweeps every config.

    `kernel` is a `KernelBenchmark`, or the name of one of our kernels. Only our kernels take `shapes` (one or several).
    `training` checks the gradients too, and times the forward and the backward pass together. `sweep` is a saved sweep,
    or its path, to start from.
    """

    def __init__(
        self, kernel: str | KernelBenchmark = "alias_free_snake", *,
        shapes: Sequence[int] | Sequence[Sequence[int]] | None = None, training: bool = False,
        sweep: Sweep | str | os.PathLike[str] | None = None,
    ) -> None:  # fmt: skip
        saved = sweep if sweep is None or isinstance(sweep, Sweep) else load_sweep(sweep)
        if kernel == "conv1d":
            subject: Any = OurKernel(benchmark_class(kernel), kernel, shapes, training)
        elif not isinstance(kernel, KernelBenchmark):  # TrainingBenchmark's function is itself both passes
            subject = OurKernel(TrainingBenchmark if training else benchmark_class(kernel), kernel, shapes)
        elif shapes is not None:
            raise ValueError("shapes are for our kernels; a KernelBenchmark has its own inputs")
        else:
            subject = UserKernel(kernel, training)
        if saved:
            subject.go_to(saved)
        self._subject, self._sweeps = subject, Sweeps(subject)
        self._out_of_date, self._was_interpreted = "", False
        self._measured: dict[str, tuple[Any, str]] = {}  # each with the time of day when it was measured
        self._check: Check | None = None
        self._kernels: list[TritonKernel] = []

        self._again = button(
            "Measure again", "Check and time this config and its baselines afresh", self._measure_again
        )
        self._age, self._log, self._note, sweeps = widgets.HTML(), widgets.HTML(), widgets.HTML(), self._sweeps
        set_visible(sweeps.start_button, subject.current()[0].configs)
        self._details = widgets.Accordion(
            [widgets.HTML(), widgets.HTML()], titles=("Hear and see the error", "Assembly")
        )
        self._details.observe(self._fill_details, "selected_index")
        buttons = widgets.Box([self._again, sweeps.start_button, sweeps.stop_button, sweeps.progress, self._age])
        self._below = widgets.VBox([sweeps, self._details, self._log])
        super().__init__(subject.controls)
        sliders = [each for each in subject.controls.values() if isinstance(each, widgets.SelectionSlider)]
        menus = [each for each in subject.controls.values() if each not in sliders]
        controls = row([*menus, *subject.fields]), row(map(captioned, sliders)), buttons
        self.children = (self._note, *controls, self._result, self._below)
        _panels.add(self)
        if (shell := get_ipython()) and _after_a_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_a_cell)
        sweeps.on_shown = self._update_snapshots
        if saved:
            sweeps.add(saved)

    @property
    def sweep(self) -> Sweep | None:
        """Return the sweep in view, or None."""
        return self._sweeps.shown

    def _results(self) -> list[Result]:
        return [self._result] if self._out_of_date else [self._result, self._sweeps]

    def _forget(self) -> None:
        benchmark, label = self._subject.current()
        benchmark._baseline_timings.pop((label, self._subject.gradients), None)
        self._measured.pop(self._key(benchmark, label), None)

    def _measure_again(self) -> None:
        def compute() -> View:
            self._forget()
            return self._draw(**self._values())

        self._result.show(compute)

    def _key(self, benchmark: KernelBenchmark, label: str) -> str:
        return repr((label, benchmark.card, self._subject.config()))

    def _measure_once(self, key: str, measure: Callable[[], Any]) -> Any:
        """Return what `measure` returns. If it ran before under this key, return that result, and show its age."""
        earlier = self._measured.get(key)
        remarks = [f"Measured earlier, at {earlier[1]}."] if earlier else []
        self._age.value = as_html(remarks, "margin-left:1em;font-style:italic")
        self._measured[key] = earlier or (measure(), time.strftime("%X"))
        return self._measured[key][0]

    def _draw(self, **values: Any) -> View:
        self._check, self._kernels, self._age.value = None, [], ""
        self._out_of_date = self._subject.out_of_date()
        self._result.failed = bool(self._out_of_date)
        set_visible(self._below, not self._out_of_date)
        if self._out_of_date:
            self._sweeps.cancel()
        self._sweeps.start_button.disabled = bool(self._out_of_date) or self._sweeps.is_running
        if self._out_of_date:
            return None, [self._out_of_date]
        self._result.set_status("Checking and timing… a new kernel is compiled first.")
        try:
            view = self._measure()
            self._subject.remember_input()
            return view
        finally:
            self._fill_details()
            self._note.value = as_html([self._subject.what_is_measured()], "line-height:1.3")
            compilations = list(runtime.compilations)[-4:] * isinstance(self._subject, OurKernel)
            self._log.value = folded("What was compiled last", as_html(compilations, _SMALL_PRINT))

    def _interpret_first(self, benchmark: KernelBenchmark, label: str) -> None:
        """Show what the interpreter finds on one input, since compiling for the card takes several times as long."""
        check = benchmark._check(self._subject.config(), [label], None, self._subject.gradients)
        waiting = f"Compiling for the {benchmark.card}, and checking every input…"
        if check.ok and check.interpreted:
            figure = plot_measurement(benchmark._on_datasheet(label, self._subject.gradients, []), {})
            self._result.present(figure, [f"So far, {check.verdict()[0]}", *check.verdict()[1:], waiting])

    def _measure(self) -> View:
        subject, (benchmark, label) = self._subject, self._subject.current()
        if self._was_interpreted and self._key(benchmark, label) not in self._measured:
            self._interpret_first(benchmark, label)
        options = {"with_default": True, "gradients": subject.gradients}
        measure = functools.partial(benchmark._time, subject.config(), [label], _SECONDS, **options)
        measurement: Measurement = self._measure_once(self._key(benchmark, label), measure)
        self._check, lines = measurement.check, measurement.lines()
        self._was_interpreted |= self._check.interpreted
        if self._was_interpreted or (not measurement.ok and f"the {benchmark.card}" in self._check.reason):
            subject.on_interpreted()
        if subject.autotuner_fault:
            lines.insert(0, f"{benchmark.name} FAILS when triton.autotune chooses. {subject.autotuner_fault}")
        self._result.failed = bool(subject.autotuner_fault) or not measurement.ok
        if timing := measurement.largest:
            groups = {f"Measured here: {timing.machine}\n{label}".strip(): timing.timings} if timing.seconds else {}
            figure = plot_measurement(timing, groups | subject.recorded_timings())
        else:
            self._details.selected_index = 0 if sounds_html(self._check) else self._details.selected_index
            figure = error_figure(self._check)
        if card := subject.will_compile():  # which takes seconds
            self._result.present(figure, [*lines, f"Compiling the Triton kernel for the {card}…"])
        self._sweeps.select(label)
        compiled, remarks = subject.cross_compiled()
        self._kernels = measurement.kernels + compiled
        return figure, lines + remarks

    def _fill_details(self, change: object = None) -> None:
        """Draw the open section of the details.

        The closed section is left empty, as drawing it takes as long as the measurement.
        """
        contents, check = ["", ""], self._check
        if self._details.selected_index == 0 and check is not None:
            figure = error_figure(check) if check.ok else None  # after a failure it is the main picture
            contents[0] = sounds_html(check) + (image_html(figure._repr_png_()) if figure else "")
        elif self._details.selected_index == 1:
            contents[1] = "".join(
                as_html([f"{each.name}, for the {each.card}"]) + code_html(each.assembly) for each in self._kernels
            )
        empty = ("The output is not a signal.", "No Triton kernel was compiled.")
        for section, content, remark in zip(self._details.children, contents, empty, strict=True):
            section.value = content or as_html([remark])
