"""Pictures of probes, and of what workarounds cost."""

import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from ...bench.report import duration
from ...compat.findings import PROBLEMS, Finding
from . import OURS, NotebookFigure, set_title

_EXPECTED = "#a66300"


def plot_probes(findings: Sequence[Finding]) -> Figure:
    """Plot a row for each probe of the simulated ZLUDA. Its failures are expected, so they are not red."""
    figure = NotebookFigure(figsize=(11, 0.23 * len(findings)))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 100), ylim=(len(findings) - 0.5, -0.5))
    axes.set_axis_off()
    for row, finding in enumerate(findings):
        axes.barh(row, 8, 0.85, left=15, color=_EXPECTED if finding.status in PROBLEMS else finding.colour)
        text: dict[str, Any] = {"va": "center", "parse_math": False}
        detail = finding.detail.removeprefix("RuntimeError: ").partition(" when calling")[0]
        axes.text(0.5, row, finding.probe, **text)
        axes.text(19, row, finding.status, ha="center", color="white", weight="bold", **text)
        axes.text(24, row, textwrap.shorten(detail, 115, placeholder=" …"), size=9, **text)
    return figure


def plot_costs(cases: Sequence[dict[str, Any]], title: str = "") -> Figure:
    """Plot a bar for each workaround: the time with it, divided by the time without it. Other cases are ignored."""
    cases = [case for case in cases if "with" in case["timings"]]
    if not cases:
        raise ValueError("there is nothing to plot: no case has times with and without a workaround")
    figure = NotebookFigure(figsize=(11, 1 + 0.4 * len(cases)), layout="constrained")
    axes = figure.subplots()
    times = [[case["timings"][label]["median"] for label in ("without", "with")] for case in cases]
    ratios = [after / before for before, after in times]
    axes.barh(range(len(cases)), [ratio - 1 for ratio in ratios], 0.6, left=1, color=OURS)
    for row, ((before, after), ratio) in enumerate(zip(times, ratios, strict=True)):
        label = f"{ratio:.1f} × (from {duration(before)} to {duration(after)})"
        axes.text(max(ratio, 1) * 1.03, row, label, va="center")
    labels = [f"{case['name']}\n{case['work']}, {case['dtype']}" for case in cases]
    axes.set_yticks(range(len(cases)), labels, fontsize=9, parse_math=False)
    axes.set(xscale="log", xlim=(min(0.9, *ratios), 4 * max(2, *ratios)), ylim=(len(cases) - 0.5, -0.5))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < axes.get_xlim()[1]]
    axes.minorticks_off()
    axes.set_xticks(ticks, [f"{tick} ×" for tick in ticks])
    axes.set_xlabel("time with the workaround ÷ time without; shorter is faster")
    set_title(axes, title)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
