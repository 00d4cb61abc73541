"""Plots of signals, filters, timings and sweeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...bench.report import config_of, duration, title
from . import FLOOR, OTHERS, OURS, set_title, subplot_row

_COLOURS = dict.fromkeys(("copy", "floor", "no activations", "convolutions"), FLOOR)
_COLOURS |= {"workbench": OURS, "chosen": OURS}

Timings = Mapping[str, Mapping[str, float]]
Sweep = Sequence[dict[str, Any]]


def decibels(power: Any) -> np.ndarray:
    return 10 * np.log10(np.asarray(power) + 1e-20)


def plot_spectrograms(signals: Mapping[str, Any], rate: float) -> Figure:
    """Mono signals side by side, on one scale of 80 dB."""
    figure, row = subplot_row(len(signals), 3.2, sharey=True)
    levels = []
    for name, signal in signals.items():
        samples = torch.as_tensor(signal).detach().cpu().float().squeeze()
        if samples.ndim != 1:
            raise ValueError(f"signal {name!r} must be one channel of samples, got shape {list(samples.shape)}")
        window = torch.blackman_window(512)
        frames = torch.stft(samples, 512, 128, window=window, pad_mode="constant", return_complex=True)
        levels.append((name, len(samples) / rate, decibels(frames.abs().square().numpy())))
    top = max(level.max() for *_, level in levels)
    for axes, (name, seconds, level) in zip(row, levels, strict=True):
        extent = (0, seconds, 0, rate / 2000)
        image = axes.imshow(level - top, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=-80, vmax=0)
        set_title(axes, name)
        axes.set_xlabel("seconds")
    row[0].set_ylabel("kHz")
    figure.colorbar(image, label="dB")
    return figure


def plot_filter(taps: np.ndarray, cutoff: float, tones: np.ndarray, aliasing: Mapping[str, np.ndarray]) -> Figure:
    """Impulse response, frequency response, and the aliasing of each tone. The last curve is this filter's."""
    figure, (impulse, response, left) = subplot_row(3, 3.3)
    impulse.stem(np.arange(len(taps)) - (len(taps) - 1) / 2, taps, basefmt=" ")
    impulse.set(xlabel="samples at the doubled rate")
    set_title(impulse, "Impulse response")
    gain = decibels(np.abs(np.fft.rfft(taps, 1024)) ** 2)
    response.plot(np.linspace(0, 0.5, 513), gain, color=OURS)
    response.axvspan(0.25, 0.5, color=FLOOR, alpha=0.25, label="would alias")
    response.axvline(cutoff, color=OTHERS, linestyle=":", label="cutoff")
    response.set(xlabel="cycles per sample at the doubled rate", ylabel="dB", xlim=(0, 0.5))
    response.set_ylim(min(np.percentile(gain, 5) - 10, -120), gain.max() + 5)  # the response is −∞ dB at its zeros
    response.legend(loc="lower left")
    set_title(response, "Frequency response")
    for (name, power), colour in zip(aliasing.items(), (FLOOR, OTHERS, OURS), strict=True):
        left.plot(tones, decibels(power), color=colour, label=name)
    left.set(xlabel="the tone, in cycles per input sample", ylabel="dB")
    left.set_ylim(min(left.get_ylim()[0], -120), max(left.get_ylim()[1], 5))
    figure.legend(handles=left.lines, loc="outside lower right", ncols=3, frameon=False)
    set_title(left, "Aliasing left")
    return figure


def plot_timings(groups: Mapping[str, Timings], moved: Sequence[int | None]) -> Figure:
    """One bar chart per group: in GB/s where `moved` gives the bytes, and else in calls per second."""
    figure, row = subplot_row(len(groups), 1.2 + 0.36 * max(map(len, groups.values()), default=0))
    for axes, (name, timings), size in zip(row, groups.items(), moved, strict=True):
        work, unit = (size / 1e9, "GB/s of input and output") if size else (1, "calls per second")
        slow, speed, fast = (np.array([work / t[q] for t in timings.values()]) for q in ("q80", "median", "q20"))
        colours = [_COLOURS.get(contender, OTHERS) for contender in timings]
        bars = axes.barh(range(len(timings)), speed, xerr=(speed - slow, fast - speed), color=colours, ecolor="#444")
        axes.bar_label(bars, [duration(timing["median"]) for timing in timings.values()], padding=4, fontsize=9)
        axes.set(xlim=(0, 1.22 * fast.max()), xlabel=f"{unit}; longer is faster")
        axes.set_yticks(range(len(timings)), list(timings), parse_math=False)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        set_title(axes, name)
    return figure


def plot_speeds(cases: Mapping[str, dict[str, Any]]) -> Figure:
    """Benchmark cases side by side, each under its label. Whiskers span the 20th to the 80th percentile."""
    groups = {f"{label}\n{title(case)}": case["timings"] for label, case in cases.items()}
    return plot_timings(groups, [case.get("bytes") for case in cases.values()])


def _heat_map(axes: Axes, points: Sweep) -> None:
    across, *down = config_of(points[0])
    columns = sorted({point[across] for point in points})
    rows = sorted({tuple(point[key] for key in down) for point in points})
    times = np.full((len(rows), len(columns)), np.nan)
    for point in points:
        times[rows.index(tuple(point[key] for key in down)), columns.index(point[across])] = point["median"]
    times /= np.nanmin(times)
    axes.imshow(times, cmap="viridis_r", vmin=1, vmax=2, aspect="auto" if down else "equal")
    for (y, x), ratio in np.ndenumerate(times):
        colour, weight = "white" if ratio > 1.5 else "black", "bold" if ratio == 1 else "normal"
        axes.text(x, y, f"{ratio:.2f}", ha="center", va="center", fontsize=8, color=colour, weight=weight)
    axes.set_xticks(range(len(columns)), list(map(str, columns)), fontsize=8, rotation=0 if down else 45)
    axes.set_yticks(range(len(rows)), [", ".join(map(str, values)) for values in rows], fontsize=8)
    axes.set(xlabel=across, ylabel=", ".join(down))


def plot_sweeps(sweeps: Mapping[str, Sweep]) -> Figure:
    """One heat map per sweep, of each config's time divided by the best one's."""
    figure, row = subplot_row(len(sweeps), 4.4 if max(map(len, sweeps.values())) > 20 else 2)
    for axes, (name, points) in zip(row, sweeps.items(), strict=True):
        _heat_map(axes, points)
        set_title(axes, f"{name}\ntime over the best, {duration(min(point['median'] for point in points))}")
    return figure
