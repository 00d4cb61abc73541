"""Plots of a `KernelBenchmark`'s results, and of a profile."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from ...bench.check.result import Excerpt
from ...bench.measurement import InputTiming
from ...bench.profile.result import Profile
from ...bench.report import duration
from ...bench.sweep import SweepRow
from . import FLOOR, OTHERS, OURS, set_title, subplot_row
from .kernels import Timings, draw_spectrogram, draw_timings, spectrogram

WRONG = "#c62828"


def plot_error(excerpt: Excerpt, rate: float | None) -> Figure:
    """Plot where the output is wrong, the error along its worst row, and, given a `rate`, that error's spectrogram."""
    figure, row = subplot_row(1 + (excerpt.wrong is not None) + bool(rate), 2.9)
    if excerpt.wrong is not None:
        axes, (rows, length) = row.pop(0), excerpt.size
        colours, extent = ListedColormap(["#e8e8e8", WRONG]), (0, length, rows - 0.5, -0.5)
        axes.imshow(excerpt.wrong, cmap=colours, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
        axes.set(xlabel="sample", ylabel="row", xlim=(-0.02 * length, 1.02 * length))  # the frame would hide an edge
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        set_title(axes, "Wrong samples, in red")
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
    axes.set(xlabel="sample")
    set_title(axes, f"Error in row {excerpt.row}" if excerpt.row else "Error")
    if rate:
        exact = np.nan_to_num(excerpt.exact, nan=0, posinf=0, neginf=0)
        level = spectrogram(np.where(lost, -exact, error).clip(-1e18, 1e18)) - spectrogram(exact).max()
        image = draw_spectrogram(row[1], level, excerpt.start / rate, (at[-1] + 1) / rate, rate, top=float(level.max()))
        figure.colorbar(image, label="dB of the reference's peak")
        row[1].set_ylabel("kHz")
        set_title(row[1], "Spectrogram of the error")
    return figure


def _draw_roofline(axes: Axes, timing: InputTiming) -> None:
    """Draw the roofline.

    Only the whole call's FLOPs are known, so each of its kernels is drawn at the call's intensity.
    """
    intensity, ridge = timing.flops / max(timing.nbytes, 1), timing.peak / timing.bandwidth
    corners = np.array([min(intensity, ridge) / 8, ridge, max(intensity, ridge) * 8])
    axes.loglog(corners, np.minimum(corners * timing.bandwidth, timing.peak) / 1e9, color=FLOOR)
    if timing.seconds:
        points = {
            name: timing.flops / each["median"] for name, each in timing.timings.items() if name in ("eager", "kernel")
        }
        if len(timing.kernels) > 1:
            points |= {each.name: intensity * each.nbytes / each.seconds for each in timing.kernels if each.seconds}
        for name, rate in points.items():
            axes.plot(intensity, rate / 1e9, "o", color=OURS if name == "kernel" else OTHERS)
            axes.annotate(
                name, (intensity, rate / 1e9), (7, -7), textcoords="offset points", fontsize=9, parse_math=False
            )
    else:
        axes.axvline(intensity, color=OURS, linestyle="--", label="this kernel lies on this line, under the roof")
        axes.legend(loc="lower right", fontsize=9)
    for axis in (axes.xaxis, axes.yaxis):  # minor ticks and typeset powers would take most of a slider's time
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter("{x:g}")
    axes.margins(y=0.12)
    axes.set(xlabel="FLOPs per byte", ylabel="GFLOP/s")
    set_title(
        axes, "Roofline, measured here" if timing.seconds else f"Roofline of the {timing.machine}, by its datasheet"
    )


def plot_measurement(timing: InputTiming, groups: Mapping[str, tuple[Timings, float | None]]) -> Figure | None:
    """Plot a bar chart for each group of (timings, bytes), and then the roofline. Return None if there is neither."""
    if not groups and not timing.flops:
        return None
    figure, row = subplot_row(len(groups) + bool(timing.flops), 2.7)
    for axes, (name, (timings, nbytes)) in zip(row, groups.items(), strict=False):
        draw_timings(axes, name, timings, nbytes)
    if timing.flops:
        _draw_roofline(row[-1], timing)
    return figure


def _heat_map(axes: Axes, rows: Sequence[SweepRow], best: dict[str, Any] | None) -> None:
    across, *down = max((row.config for row in rows), key=len)
    cells = {
        (", ".join(str(row.config[key]) for key in down), str(row.config[across])): row for row in rows if row.config
    }
    ys, xs = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    times, fastest = np.full((len(ys), len(xs)), np.nan), min(row.seconds for row in rows if row.seconds)
    for (y, x), row in cells.items():
        times[ys.index(y), xs.index(x)] = ratio = (row.seconds or np.nan) / fastest
        style = {"color": "white" if ratio > 1.5 else "black" if row.ok else WRONG, "fontsize": 8}
        text = "fails" if not row.ok else f"[{ratio:.2f}]" if row.config == best else f"{ratio:.2f}"
        axes.text(
            xs.index(x), ys.index(y), text, style, ha="center", va="center", weight=700 if row.config == best else 400
        )
    axes.imshow(times, cmap="viridis_r", vmin=1, vmax=2, aspect="auto")
    axes.set_xticks(range(len(xs)), xs, fontsize=8, rotation=45 * (len(xs) > 8), parse_math=False)
    axes.set_yticks(range(len(ys)), ys, fontsize=8, parse_math=False)
    axes.set_xlabel(across, parse_math=False)
    axes.set_ylabel(", ".join(down), parse_math=False)
    if len(ys) == 1:
        axes.set_box_aspect(1 / max(len(xs), 6))


def plot_sweeps(sweeps: Mapping[str, tuple[Sequence[SweepRow], dict[str, Any] | None]]) -> Figure | None:
    """Plot a heat map for each sweep's (rows, best config), of each time divided by the fastest."""
    timed = {name: each for name, each in sweeps.items() if any(row.seconds and row.config for row in each[0])}
    if not timed:
        return None
    lines = max(len({tuple(map(str, row.config.values()))[1:] for row in rows}) for rows, _ in timed.values())
    figure, row = subplot_row(len(timed), min(1.7 + 0.17 * lines, 20))
    for axes, (name, (rows, best)) in zip(row, timed.items(), strict=True):
        _heat_map(axes, rows, best)
        set_title(axes, f"{name}\ntime ÷ the fastest, {duration(min(row.seconds for row in rows if row.seconds))}")
    return figure


def plot_profile(profile: Profile) -> Figure:
    """Plot a profile's times against their floors: summed by kind of layer, and for each layer."""
    kinds, layers = profile.kinds[:10], profile.layers
    figure, (left, right) = subplot_row(2, max(1.6 + 0.3 * len(kinds), 3.2), width_ratios=(2, 3))
    for rows, bars in ((kinds, left.barh), (layers, right.bar)):
        ms, busy, floor = (
            1e3 * np.array(each)
            for each in zip(*((r.seconds, r.seconds - r.overhead, r.floor) for r in rows), strict=True)
        )
        at, width = np.arange(len(rows)), 0.8 if len(rows) < 80 else 1
        accelerated = np.array([row.taken for row in rows])
        bars(at, ms, width, color="#f2c14e", label="launch overhead")
        label = "accelerated" if profile.accelerated else "can be accelerated"
        bars(at, busy * accelerated, width, color=OURS, label=label)
        bars(at, busy * ~accelerated, width, color=OTHERS, label="left to PyTorch")
        bars(at, floor, 0.35 if len(rows) < 80 else 1, color="#333", label="floor")
    left.set_yticks(range(len(kinds)), [row.name for row in kinds], parse_math=False)
    left.invert_yaxis()
    left.set_xlabel("ms")
    right.set(xlabel="layers, in the order of their calls", ylabel="ms")
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    set_title(left, "By kind")
    set_title(right, f"By layer: {profile.name} on {profile.machine}, {duration(profile.seconds)}")
    figure.legend(handles=left.containers, loc="outside lower center", ncols=4, frameon=False)
    return figure
