"""The tuning panel's sweeps: running one with progress and a stop button, and keeping them all."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import ipywidgets as widgets

from ...bench.sweep import Sweep
from ..plots.benchmark import plot_sweeps
from ..views import code_html, folded, table_html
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

    `subject` is what the panel tunes. It also keeps the sweeps, so that they outlive the panel.
    """

    def __init__(self, subject: Any) -> None:
        super().__init__()
        self._subject, self._stopping = subject, False
        self._steps: Iterator[None] | None = None
        self.kept: dict[tuple[str, str], Sweep] = subject.kept.sweeps  # by input and machine
        self._chosen: str | None = None  # the input that the panel's controls are set to
        self.shown: Sweep | None = None
        self.code, self._details = "", widgets.HTML()
        self.start_button = button("Sweep", "Check and time every config", self.start)
        self.stop_button = button("Stop", "Stop, and keep what has been measured", self.stop)
        self.progress = widgets.IntProgress()
        self._download = Download(["json"], lambda path: self.shown.save(path) if self.shown else None)
        self.store_button = button("Use in accelerate", "Store the best config for this device", self._store)
        self.children = (self.image, self.status, self._details, self.store_button, self._download)
        set_visible(self._download, False)
        set_visible(self.store_button, False)
        self._set_running(None)

    def _set_running(self, steps: Iterator[None] | None) -> None:
        self._steps, self._stopping, self.start_button.disabled = steps, False, steps is not None
        for widget in (self.stop_button, self.progress):
            set_visible(widget, steps)

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def start(self) -> None:
        if not self.is_running:  # the second click of a double click arrives during the sweep
            self._set_running(self._run())
            self._continue()

    def stop(self) -> None:
        self._stopping = True

    def _store(self) -> None:
        if sweep := self.shown:
            self.show(
                lambda: self._draw(sweep, f"It is stored in {self._subject.store(sweep)}, for accelerate to use.")
            )

    def cancel(self) -> None:
        """End a running sweep, and keep nothing of it."""
        self._set_running(None)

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
            benchmark, label = self._subject.current()  # the sweep keeps these, whatever is chosen meanwhile
            sweep = benchmark._new_sweep([label])
            self.progress.value, self.progress.max, self.progress.description = 0, sweep.total, f"0 of {sweep.total}"
            with contextlib.suppress(KeyboardInterrupt):
                for row in benchmark._sweep_rows([label], self._subject.gradients):
                    sweep.rows.append(row)
                    self.progress.value = len(sweep.rows)
                    self.progress.description = f"{len(sweep.rows)} of {sweep.total}"
                    yield
                    if self._stopping:
                        break
            benchmark._choose_best(sweep, [label], self._subject.gradients)
        except Exception as error:
            self.show(lambda error=error: _raise(error))  # type: ignore[misc]
        else:
            self.add(sweep)

    def add(self, sweep: Sweep) -> None:
        """Keep a sweep and show it, unless it was stopped before it got as far as the one that it would replace."""
        earlier = self.kept.get(key := (sweep.input, sweep.machine))
        if earlier and len(sweep.rows) < min(sweep.total, len(earlier.rows)):
            remark = f"The new sweep was stopped after {len(sweep.rows)} of {sweep.total}, so the earlier one stays."
            self.show(lambda: self._draw(earlier, remark))
        else:
            self.kept[key] = sweep
            self.show(lambda: self._draw(sweep))

    def select(self, label: str) -> None:
        """Show the sweep of this input, if there is one. Otherwise the last one stays, and says what it is of."""
        if label != self._chosen:
            self._chosen, sweeps = label, list(self.kept.values())
            if found := [sweep for sweep in sweeps if sweep.input == label] or sweeps:
                self.show(lambda: self._draw(next((each for each in found if each is self.shown), found[-1])))

    def _draw(self, sweep: Sweep, *remarks: str) -> View:
        self.shown, (self.code, beside) = sweep, self._subject.sweep_extras(sweep)
        if f", {self._chosen}, " not in f", {sweep.input}, ":  # `KernelBenchmark.sweep` joins all its inputs' labels
            remarks += (f"This sweep is not of the input that is chosen above, but of {sweep.input}.",)
        self._details.value = code_html(self.code) * bool(self.code) + folded("Every config", table_html(sweep.table()))
        self._download.stem = f"{sweep.name}.sweep"
        set_visible(self._download, True)
        set_visible(self.store_button, self._subject.tuning_key(sweep))
        maps = {f"{sweep.machine}, {sweep.input}".rstrip(", "): (sweep.rows, sweep._timed_best)}
        others = [
            f"Also swept, {each.input} on {each.machine}. {each.verdict}"
            for each in self.kept.values()
            if each is not sweep
        ]
        figure = plot_sweeps(maps | {name: (rows, None) for name, rows in beside.items()})
        return figure, [*sweep.summary(), *remarks, *others]

    def snapshot_html(self) -> str:
        return super().snapshot_html() + self._details.value


def _raise(error: Exception) -> View:
    raise error
