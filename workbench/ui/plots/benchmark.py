"""Plots of a `KernelBenchmark`'s results, and of a profile."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from ...bench.check.result import Excerpt
from ...bench.measurement import InputTiming
from ...bench.profile.result import SHOWN, Profile
from ...bench.report import duration
from ...bench.sweep import SweepRow, distinct
from . import FLOOR, OTHERS, OURS, add_legend, set_title, subplot_row
from .kernels import Timings, add_timings_legend, draw_spectrogram, draw_timings, spectrogram, time_unit

WRONG = "#a86400"  # not red, as a wrong result is often shown on purpose
_OVERHEAD = "#f2c14e"
Points = Mapping[str, tuple[float, float, float | None]]  # by name: FLOPs, bytes, and seconds if it was timed


def plot_error(excerpt: Excerpt, rate: float | None) -> Figure:
    """Plot where the output is wrong, the error along its worst row, and, given a `rate`, that error's spectrogram."""
    figure, row = subplot_row(1 + (excerpt.wrong is not None) + bool(rate), 2.9)
    if excerpt.wrong is not None:
        axes, (rows, length) = row.pop(0), excerpt.size
        colours, extent = ListedColormap(["#e8e8e8", WRONG]), (0, length, rows - 0.5, -0.5)
        axes.imshow(excerpt.wrong, cmap=colours, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
        axes.set(xlabel="sample", ylabel="row", xlim=(-0.02 * length, 1.02 * length))  # the frame would hide an edge
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(handles=[Patch(color=WRONG, label="wrong"), Patch(color="#e8e8e8", label="right")], fontsize=8)
        set_title(axes, "Where it is wrong")
    with np.errstate(invalid="ignore"):
        error = excerpt.found - excerpt.exact
    axes, at, lost = row[0], excerpt.start + np.arange(len(error)), ~np.isfinite(error) & np.isfinite(excerpt.exact)
    error = np.nan_to_num(error, nan=0, posinf=0, neginf=0)
    smallest = max(float(excerpt.allowed.min()), 1e-30) / 100
    axes.semilogy(at, np.maximum(np.abs(error), smallest), ".", markersize=2, color=OTHERS, label="error")
    axes.semilogy(at, np.maximum(excerpt.allowed, smallest), color="black", linewidth=0.8, label="allowed")
    if lost.any():
        axes.plot(
            at[lost],
            np.full(lost.sum(), 0.97),
            "|",
            color=WRONG,
            transform=axes.get_xaxis_transform(),
            label="NaN or ∞",
        )
    axes.legend(loc="center right", fontsize=8, markerscale=2)
    axes.set(xlabel="sample", ylabel="absolute error")
    set_title(axes, f"Error in row {excerpt.row}" if excerpt.row else "Error")
    if rate:
        exact = np.nan_to_num(excerpt.exact, nan=0, posinf=0, neginf=0)
        level = spectrogram(np.where(lost, -exact, error).clip(-1e18, 1e18)) - spectrogram(exact).max()
        image = draw_spectrogram(row[1], level, excerpt.start / rate, (at[-1] + 1) / rate, rate, top=float(level.max()))
        figure.colorbar(image, label="dB of the reference's peak")
        row[1].set_ylabel("frequency (kHz)")
        set_title(row[1], "Spectrogram of the error")
    return figure


def _draw_roofline(axes: Axes, title: str, bandwidth: float, peak: float, points: Points) -> None:
    """Draw a roofline, with a mark for each point that was timed, and a vertical line for each that was not."""
    intensities = {name: flops / max(nbytes, 1) for name, (flops, nbytes, _) in points.items()}
    ridge = peak / bandwidth
    ends = min([ridge, *intensities.values()]) / 8, max([ridge, *intensities.values()]) * 8
    roof = np.array([ends[0] * bandwidth, peak, peak]) / 1e9
    axes.loglog([ends[0], ridge, ends[1]], roof, color=FLOOR, linewidth=2, label="roof")
    markers = itertools.cycle("s^Dv")
    for name, (flops, _, seconds) in points.items():
        is_ours, label = name in ("kernel", "workbench"), name.lstrip("_")  # matplotlib hides such labels
        colour = OURS if is_ours else OTHERS
        if seconds:
            marker = "o" if is_ours else next(markers)
            axes.plot(intensities[name], flops / seconds / 1e9, marker, color=colour, label=label)
        else:
            axes.axvline(intensities[name], color=colour, linestyle="--", label=f"{label}: on this line, not timed")
    for text in axes.legend(loc="lower right", fontsize=8, handletextpad=0.3, framealpha=0.6).get_texts():
        text.set_parse_math(False)
    for axis in (axes.xaxis, axes.yaxis):  # minor ticks and typeset powers would take most of a slider's time
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter("{x:g}")
    axes.margins(y=0.12)
    low, high = axes.get_ylim()
    if high < 100 * low:  # the powers of ten might give only one tick
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=9))
    axes.set(xlabel="FLOPs per byte", ylabel="GFLOP/s")
    set_title(axes, f"{title}\n{bandwidth / 1e9:,.0f} GB/s, {peak / 1e9:,.0f} GFLOP/s")


def plot_roofline(title: str, bandwidth: float, peak: float, points: Points) -> Figure:
    """Plot the roofline of a bandwidth in bytes per second and a peak in FLOP/s, with named (FLOPs, bytes, seconds)."""
    if not all(0 < each < np.inf for each in (bandwidth, peak, *(flops for flops, _, _ in points.values()))):
        raise ValueError("the bandwidth, the peak and each point's FLOPs must be positive numbers")
    figure, (axes,) = subplot_row(1, 3.4)
    _draw_roofline(axes, title, bandwidth, peak, points)
    return figure


def _points_of(timing: InputTiming) -> Points:
    """Return a measurement's points. Only the whole call's FLOPs are known, so its kernels get the call's intensity."""
    seconds = {name: each["median"] for name, each in timing.timings.items() if name in ("eager", "kernel")}
    points = {name: (timing.flops, timing.nbytes, seconds.get(name)) for name in seconds or ["kernel"]}
    for each in timing.kernels if len(timing.kernels) > 1 else ():
        if each.seconds:
            points[each.name] = (timing.flops * each.nbytes / max(timing.nbytes, 1), each.nbytes, each.seconds)
    return points


def plot_measurement(timing: InputTiming, groups: Mapping[str, Timings]) -> Figure | None:
    """Plot a bar chart for each group of timings, and then the roofline. Return None if there is neither."""
    if not groups and not timing.flops:
        return None
    figure, row = subplot_row(len(groups) + bool(timing.flops), 2.6)
    for axes, (name, timings) in zip(row, groups.items(), strict=False):
        draw_timings(axes, name, timings)
    if groups:
        add_timings_legend(figure)
    if timing.flops:
        title = "Roofline, measured here" if timing.seconds else f"Roofline of the {timing.machine}, by its datasheet"
        _draw_roofline(row[-1], title, timing.bandwidth, timing.peak, _points_of(timing))
    return figure


def _in_order(values: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Return the distinct values: sorted if they are all numbers, and else in their own order."""
    values = distinct(values)
    return sorted(values) if all(isinstance(v, int | float) for value in values for v in value) else values


def _heat_map(axes: Axes, rows: Sequence[SweepRow], best: dict[str, Any] | None) -> Any:
    across, *down = max((row.config for row in rows), key=len)
    cells = [(tuple(map(row.config.get, down)), (row.config.get(across),), row) for row in rows if row.config]
    ys, xs = _in_order([cell[0] for cell in cells]), _in_order([cell[1] for cell in cells])
    times, fastest = np.full((len(ys), len(xs)), np.nan), min(row.seconds for row in rows if row.seconds)
    for y, x, row in cells:
        times[ys.index(y), xs.index(x)] = ratio = (row.seconds or np.nan) / fastest
        style = {"color": "white" if ratio > 1.5 else "black" if row.ok else WRONG, "fontsize": 8}
        text = "fails" if not row.ok else f"[{ratio:.2f}]" if row.config == best else f"{ratio:.2f}"
        axes.text(
            xs.index(x), ys.index(y), text, style, ha="center", va="center", weight=700 if row.config == best else 400
        )
    image = axes.imshow(times, cmap="viridis_r", vmin=1, vmax=2, aspect="auto")
    axes.set_xticks(range(len(xs)), [str(x) for (x,) in xs], fontsize=8, rotation=45 * (len(xs) > 8), parse_math=False)
    axes.set_yticks(range(len(ys)), [", ".join(map(str, y)) for y in ys], fontsize=8, parse_math=False)
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(", ".join(down), parse_math=False)
    if len(ys) == 1:
        axes.set_box_aspect(1 / max(len(xs), 6))
    return image


def plot_sweeps(sweeps: Mapping[str, tuple[Sequence[SweepRow], dict[str, Any] | None]]) -> Figure | None:
    """Plot a heat map for each sweep's (rows, best config), of each time divided by the fastest."""
    timed = {name: each for name, each in sweeps.items() if any(row.seconds and row.config for row in each[0])}
    if not timed:
        return None
    lines = max(len({tuple(map(str, row.config.values()))[1:] for row in rows}) for rows, _ in timed.values())
    figure, row = subplot_row(len(timed), min(2 + 0.17 * lines, 20))
    for axes, (name, (rows, best)) in zip(row, timed.items(), strict=True):
        image = _heat_map(axes, rows, best)
        fastest = duration(min(row.seconds for row in rows if row.seconds))
        set_title(axes, f"{name}\nThe fastest takes {fastest}." + " The one to use is in brackets." * bool(best))
    figure.colorbar(image, ax=row, label="time ÷ the fastest", extend="max", ticks=[1, 1.5, 2], aspect=10, pad=0.02)
    return figure


def plot_profile(profile: Profile) -> Figure:
    """Plot a profile's times against their floors, for the slowest kinds of layer and for the slowest layers."""
    slowest = sorted(profile.layers, key=lambda row: -row.seconds)
    figure, row = subplot_row(2, 1.5 + 0.22 * min(len(slowest), SHOWN))
    for axes, title, rows in zip(row, ("By kind", "By layer"), (profile.kinds, slowest), strict=True):
        title, rows = title + f": the slowest {SHOWN} of {len(rows)}" * (len(rows) > SHOWN), rows[:SHOWN]
        (scale, unit), at = time_unit(rows[0].seconds), np.arange(len(rows))
        total, overhead, floor = scale * np.array([(each.seconds, each.overhead, each.floor) for each in rows]).T
        axes.barh(at, total, color=_OVERHEAD)
        axes.barh(at, total - overhead, color=[OURS if each.taken else OTHERS for each in rows])
        axes.barh(at, floor, 0.3, color="#333")
        longer = axes.barh(at, np.maximum(total, floor), color="none")  # each label goes after both of its bars
        axes.bar_label(longer, [f"{float(f'{time:.2g}'):g} {unit}" for time in total], padding=3, fontsize=8)
        names = [each.name or "(the model)" for each in rows]
        axes.set_yticks(at, [name if len(name) < 46 else f"…{name[-44:]}" for name in names], size=8, parse_math=False)
        axes.set(xlabel=f"time per call of the model ({unit})", xlim=(0, 1.25 * max(*total, *floor) or 1))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        set_title(axes, title)
    taken = "accelerated" if profile.accelerated else "can be accelerated"
    add_legend(figure, {taken: OURS, "left to PyTorch": OTHERS, "launch overhead": _OVERHEAD, "floor": "#333"})
    return figure
