"""The tuning panel's sweeps: running one with progress and a stop button, and keeping them all."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import ipywidgets as widgets

from ...bench.kernel_benchmark import KernelBenchmark
from ...bench.sweep import Sweep, SweepRow
from ..plots.benchmark import plot_sweeps
from ..views import code_html, table_html
from ..widgets.download import Download
from .base import Result, View, button, set_visible

_PAUSE_SECONDS = 0.02  # the pause between two configs, in which Jupyter's kernel handles clicks


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Allow interrupts in the block. Jupyter's kernel ignores them between messages, which is when a sweep runs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class Sweeps(Result):
    """Shows one sweep in full, and the verdict of each other one.

    `subject()` returns the benchmark and the input to sweep. `extras(sweep)` returns code to paste, and recorded sweeps
    to compare with.
    """

    def __init__(
        self,
        subject: Callable[[], tuple[KernelBenchmark, str]],
        extras: Callable[[Sweep], tuple[str, dict[str, list[SweepRow]]]],
    ) -> None:
        super().__init__()
        self._subject, self._extras, self._stopping = subject, extras, False
        self._steps: Iterator[None] | None = None
        self.kept: dict[tuple[str, str], Sweep] = {}  # by input and machine
        self.shown: Sweep | None = None
        self.code, self._details = "", widgets.HTML()
        self.start_button = button("Sweep", "Check and time every config", self.start)
        self.stop_button = button("Stop", "Stop, and keep what has been measured", self.stop)
        self.progress = widgets.IntProgress()
        self._download = Download(["json"], lambda path: self.shown.save(path) if self.shown else None)
        self.children = (self.image, self.status, self._details, self._download)
        set_visible(self._download, False)
        self._set_running(None)

    def _set_running(self, steps: Iterator[None] | None) -> None:
        self._steps, self._stopping, self.start_button.disabled = steps, False, steps is not None
        for widget in (self.stop_button, self.progress):
            set_visible(widget, steps)

    def start(self) -> None:
        if self._steps is None:  # the second click of a double click arrives during the sweep
            self._set_running(self._run())
            self._continue()

    def stop(self) -> None:
        self._stopping = True

    def _continue(self) -> None:
        """Schedule the next config on Jupyter's event loop. A thread could time a config while a cell is running."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # a script
            while self._step():
                pass
        else:
            loop.call_later(_PAUSE_SECONDS, lambda: self._continue() if self._step() else None)

    def _step(self) -> bool:
        with _interruptible():
            running = self._steps is not None and next(self._steps, False) is None
        if not running:
            self._set_running(None)
        return running

    def _run(self) -> Iterator[None]:
        try:
            benchmark, label = self._subject()
            sweep = benchmark._new_sweep([label])
            self.progress.value, self.progress.max, self.progress.description = 0, sweep.total, f"0 of {sweep.total}"
            with contextlib.suppress(KeyboardInterrupt):
                for row in benchmark._sweep_rows([label]):
                    sweep.rows.append(row)
                    self.progress.value = len(sweep.rows)
                    self.progress.description = f"{len(sweep.rows)} of {sweep.total}"
                    yield
                    if self._stopping:
                        break
            benchmark._choose_best(sweep, [label])
        except Exception as error:
            self.show(lambda error=error: _raise(error))  # type: ignore[misc]
        else:
            self.add(sweep)

    def add(self, sweep: Sweep) -> None:
        self.kept[sweep.input, sweep.machine] = sweep
        self.show(lambda: self._draw(sweep))

    def select(self, label: str) -> None:
        """Show the sweep of this input, if there is one. Otherwise the last one stays."""
        found = [sweep for sweep in self.kept.values() if sweep.input == label]
        if found and all(sweep is not self.shown for sweep in found):
            self.show(lambda: self._draw(found[-1]))

    def _draw(self, sweep: Sweep) -> View:
        self.shown, (self.code, beside) = sweep, self._extras(sweep)
        table = f"<details><summary>Every config</summary>{table_html(sweep.table())}</details>"
        self._details.value = code_html(self.code) * bool(self.code) + table
        self._download.stem = f"{sweep.name}.sweep"
        set_visible(self._download, True)
        maps = {f"{sweep.machine}, {sweep.input}".rstrip(", "): (sweep.rows, sweep.best)}
        others = [
            f"Also swept, {each.input} on {each.machine}. {each.verdict}"
            for each in self.kept.values()
            if each is not sweep
        ]
        return plot_sweeps(maps | {name: (rows, None) for name, rows in beside.items()}), [*sweep.summary(), *others]

    def snapshot_html(self) -> str:
        return super().snapshot_html() + self._details.value


def _raise(error: Exception) -> View:
    raise error
