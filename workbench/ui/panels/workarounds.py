"""Tick boxes over the ZLUDA workarounds, and the probes that they cure."""

import warnings
from collections.abc import Iterable
from typing import Any

import ipywidgets as widgets

from ... import compat
from ...compat import probes
from ...compat.findings import KERNELS, PROBLEMS
from ..plots.compat import plot_probes
from .base import Panel, View


class WorkaroundPanel(Panel):
    """Shows a tick box for each workaround.

    Each change applies the ticked workarounds to a simulated ZLUDA, runs the probes, and undoes it all.
    """

    def __init__(self, ticked: Iterable[str] = ()) -> None:
        self._fixes = {fix.name: fix for fix in compat.workarounds("zluda")}
        ticked = [ticked] if isinstance(ticked, str) else list(ticked)
        if unknown := [name for name in ticked if name not in self._fixes]:
            raise ValueError(f"there is no workaround {unknown[0]!r}; there are {', '.join(self._fixes)}")
        style = {"indent": False, "layout": {"width": "200px", "height": "22px"}}
        boxes = {
            name: widgets.Checkbox(name in ticked, description=name, tooltip=fix.reason, **style)
            for name, fix in self._fixes.items()
        }
        self._last: str | None = None
        self._buttons = [widgets.Button(description=label) for label in ("Tick all", "Tick none")]
        for button, value in zip(self._buttons, (True, False), strict=True):
            button.on_click(lambda _, value=value: self._set_all(value))
        super().__init__(boxes, widgets.HBox(self._buttons))

    def _set_all(self, value: bool) -> None:
        for box in self._controls.values():
            box.unobserve(self._refresh, "value")
            box.value = value
            box.observe(self._refresh, "value")
        self._refresh()

    def _refresh(self, change: Any = None) -> None:
        self._last = change and change["owner"].description
        super()._refresh()

    def _draw(self, **ticked: Any) -> View:
        names = [name for name in probes.QUICK if name not in ("Triton", *KERNELS, *probes.CPU_ONLY)]
        left_out = [name for name, on in ticked.items() if not on]
        with (
            compat.simulate_zluda(),
            warnings.catch_warnings(action="ignore"),
            compat.apply("zluda", skip=left_out, quiet=True) as patch,
        ):
            findings = [probes.run(name, "cuda:0") for name in names]
        failed = sum(finding.status in PROBLEMS for finding in findings)
        lines = [f"On the simulated ZLUDA, {failed} of {len(findings)} probes fail. {len(patch.changed)} applied."]
        if self._last:
            fix = self._fixes[self._last]
            lines.append(f"{fix.name}: {fix.reason} Source: {fix.source}.")
            if ticked[fix.name] and fix.name in patch.skipped:
                lines.append(f"It has nothing to do here: {patch.skipped[fix.name]}.")
        return plot_probes(findings), lines
