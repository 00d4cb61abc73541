"""The tuner: sliders over a kernel's config, with a check and a measurement after each move."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from ... import runtime
from ...bench.cards import TritonKernel
from ...bench.check.result import Check
from ...bench.kernel_benchmark import KernelBenchmark
from ...bench.measurement import Measurement
from ...bench.suites.builtin import BuiltinBenchmark, benchmark_class
from ...bench.suites.training import TrainingBenchmark
from ...bench.sweep import Sweep, load_sweep
from ..plots.benchmark import plot_measurement
from ..views import as_html, code_html, error_figure, image_html, sounds_html
from .base import Panel, Result, View, button, set_visible
from .subjects import OurKernel, UserKernel
from .sweeps import Sweeps

_SECONDS = 0.06  # for each contender, so that a slider answers within a second


class TuningPanel(Panel):
    """Shows sliders over a kernel's config. Each move checks and times the kernel, and a button sweeps every config.

    `kernel` is a `KernelBenchmark`, or the name of one of our kernels. Only our kernels take `shapes` (one or several)
    and `training`, which times Snake's forward and backward passes together. `sweep` is a saved sweep, or its path, to
    start from.
    """

    def __init__(
        self, kernel: str | KernelBenchmark = "alias_free_snake", *,
        shapes: Sequence[int] | Sequence[Sequence[int]] | None = None, training: bool = False,
        sweep: Sweep | str | os.PathLike[str] | None = None,
    ) -> None:  # fmt: skip
        saved = sweep if sweep is None or isinstance(sweep, Sweep) else load_sweep(sweep)
        if not isinstance(kernel, KernelBenchmark):
            subject: Any = OurKernel(TrainingBenchmark if training else benchmark_class(kernel), kernel, shapes)
        elif shapes is not None or training:
            raise ValueError("shapes and training are for our kernels; a KernelBenchmark has its own inputs")
        else:
            subject = UserKernel(kernel)
        if saved:
            subject.go_to(saved)
        self._subject, self._sweeps = subject, Sweeps(subject.current, subject.sweep_extras)
        self._measured: dict[str, tuple[Any, str]] = {}  # each with the time of day when it was measured
        self._check: Check | None = None
        self._kernels: list[TritonKernel] = []

        self._again = button(
            "Measure again", "Check and time this config and its baselines afresh", self._measure_again
        )
        self._age, self._log, sweeps = widgets.HTML(), widgets.HTML(), self._sweeps
        set_visible(sweeps.start_button, subject.current()[0].configs)
        self._details = widgets.Accordion(
            [widgets.HTML(), widgets.HTML()], titles=("Hear and see the error", "Assembly")
        )
        self._details.observe(self._fill_details, "selected_index")
        buttons = widgets.Box([self._again, sweeps.start_button, sweeps.stop_button, sweeps.progress, self._age])
        super().__init__(subject.controls, buttons, self._details, sweeps, self._log)
        self.children[0].children += tuple(subject.fields)
        sweeps.on_shown = self._update_snapshots
        if saved:
            sweeps.add(saved)

    @property
    def sweep(self) -> Sweep | None:
        """Return the sweep in view, or None."""
        return self._sweeps.shown

    def _results(self) -> list[Result]:
        return [self._result, self._sweeps]

    def _forget(self) -> None:
        benchmark, label = self._subject.current()
        benchmark._baseline_timings.pop(label, None)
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
        self._result.set_status("Checking and timing… a new kernel is compiled first.")
        self._check, self._kernels, self._age.value = None, [], ""
        try:
            return self._measure()
        finally:
            self._fill_details()
            self._log.value = as_html(
                list(runtime.compilations)[-4:] * isinstance(self._subject, OurKernel), "font-size:smaller;opacity:0.7"
            )

    def _measure(self) -> View:
        benchmark, label = self._subject.current()
        measure = functools.partial(benchmark._time, self._subject.config(), [label], _SECONDS, with_default=True)
        measurement: Measurement = self._measure_once(self._key(benchmark, label), measure)
        self._result.failed = not measurement.ok
        self._sweeps.select(label)
        compiled, remarks = self._subject.cross_compiled()
        self._check, self._kernels = measurement.check, measurement.kernels + compiled
        if self._check.interpreted or (not self._check.ok and benchmark._checkers[label].device.type == "cpu"):
            self._subject.on_interpreted()
        if not (timing := measurement.largest):
            self._details.selected_index = 0 if sounds_html(self._check) else self._details.selected_index
            return error_figure(self._check), measurement.lines() + remarks
        nbytes = benchmark.bytes_moved() if isinstance(benchmark, BuiltinBenchmark) else timing.nbytes
        groups = (
            {f"Measured here: {timing.machine}\n{label}".strip(): (timing.timings, nbytes)} if timing.seconds else {}
        )
        return plot_measurement(timing, groups | self._subject.recorded_timings()), measurement.lines() + remarks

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
