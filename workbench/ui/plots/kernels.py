"""Plots of signals, filters and timings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...bench.report import FLOORS, duration, title
from . import FLOOR, OTHERS, OURS, add_legend, set_title, subplot_row

Timings = Mapping[str, Mapping[str, Any]]
_WHISKERS = "#444"


def decibels(power: Any) -> np.ndarray:
    return 10 * np.log10(np.asarray(power) + 1e-20)


def spectrogram(samples: Any) -> np.ndarray:
    """Return the spectrogram of mono samples in decibels, as [frequencies, frames]."""
    samples, window = torch.as_tensor(samples).double(), torch.blackman_window(512, dtype=torch.float64)
    frames = torch.stft(samples, 512, 128, window=window, pad_mode="constant", return_complex=True)
    return decibels(frames.abs().square().numpy())


def draw_spectrogram(axes: Axes, level: np.ndarray, start: float, end: float, rate: float, top: float = 0) -> Any:
    axes.set_xlabel("time (s)")
    extent = (start, end, 0, rate / 2000)
    return axes.imshow(level, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=top - 80, vmax=top)


def plot_spectrograms(signals: Mapping[str, Any], rate: float) -> Figure:
    """Plot the spectrograms of mono signals side by side, on one scale of 80 dB."""
    figure, row = subplot_row(len(signals), 3.2, sharey=True)
    levels = []
    for name, signal in signals.items():
        samples = torch.as_tensor(signal).detach().cpu().float().squeeze()
        if samples.ndim != 1:
            raise ValueError(f"signal {name!r} must be one channel of samples, got shape {list(samples.shape)}")
        levels.append((name, len(samples) / rate, spectrogram(samples)))
    top = max(level.max() for *_, level in levels)
    for axes, (name, seconds, level) in zip(row, levels, strict=True):
        image = draw_spectrogram(axes, level - top, 0, seconds, rate)
        set_title(axes, name)
    row[0].set_ylabel("frequency (kHz)")
    figure.colorbar(image, label="dB, relative to the peak")
    return figure


def plot_chunks(whole: np.ndarray, chunked: np.ndarray, error: np.ndarray, rate: float) -> Figure:
    """Plot the spectrograms of one call and of its chunks, and the error of each sample in decibels."""
    figure, (*pictures, curve) = subplot_row(3, 3.2)
    levels, seconds = {"One call": spectrogram(whole), "In chunks": spectrogram(chunked)}, len(whole) / rate
    for axes, (name, level) in zip(pictures, levels.items(), strict=True):
        image = draw_spectrogram(axes, level - levels["One call"].max(), 0, seconds, rate)
        set_title(axes, name)
    pictures[0].set_ylabel("frequency (kHz)")
    figure.colorbar(image, label="dB, relative to the peak")
    starts = np.arange(0, len(error), 64)
    curve.fill_between(starts / rate, -140, np.maximum.reduceat(error, starts).clip(min=-140), color=OURS)
    curve.set(xlabel="time (s)", ylabel="dB", xlim=(0, seconds), ylim=(-140, 20))
    set_title(curve, "Peak error, relative to the signal's level")
    return figure


def plot_filter(
    taps: np.ndarray, cutoff: float, ratio: int, tones: np.ndarray, aliasing: Mapping[str, np.ndarray]
) -> Figure:
    """Plot the impulse response, the frequency response, and each tone's aliasing. The last curve is this filter's."""
    figure, (impulse, response, left) = subplot_row(3, 3.3)
    impulse.stem(np.arange(len(taps)) - (len(taps) - 1) / 2, taps, basefmt=" ")
    impulse.set(xlabel="samples at the raised rate", ylabel="weight")
    set_title(impulse, "Impulse response")
    gain = decibels(np.abs(np.fft.rfft(taps, 1024)) ** 2)
    response.plot(np.linspace(0, 0.5, 513), gain, color=OURS)
    response.axvspan(0.5 / ratio, 0.5, color=FLOOR, alpha=0.25, label="would alias")
    response.axvline(cutoff, color=OTHERS, linestyle=":", label="cutoff")
    response.set(xlabel="cycles per sample at the raised rate", ylabel="dB", xlim=(0, 0.5))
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


def time_unit(seconds: float) -> tuple[float, str]:
    """Return the unit for an axis that reaches this time: how many of it make a second, and its name."""
    unit = duration(seconds).split()[1]
    return {"µs": 1e6, "ms": 1e3, "s": 1}[unit], unit


def _colour_of(contender: str) -> str:
    return OURS if contender.partition(",")[0] in ("workbench", "kernel") else FLOOR if contender in FLOORS else OTHERS


def draw_timings(axes: Axes, name: str, timings: Timings) -> None:
    """Draw timings as a bar chart. Whiskers span the 20th to the 80th percentile."""
    scale, unit = time_unit(max(timing["median"] for timing in timings.values()))
    low, median, high = (np.array([scale * t[q] for t in timings.values()]) for q in ("q20", "median", "q80"))
    colours = list(map(_colour_of, timings))
    bars = axes.barh(range(len(timings)), median, xerr=(median - low, high - median), color=colours, ecolor=_WHISKERS)
    axes.bar_label(bars, [f"{float(f'{time:.3g}'):g} {unit}" for time in median], padding=4, fontsize=9)
    axes.set(xlim=(0, 1.35 * high.max()), xlabel=f"time per call ({unit}); shorter is faster")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set_yticks(range(len(timings)), list(timings), parse_math=False)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    set_title(axes, name)


def add_timings_legend(figure: Figure) -> None:
    colours = {"the kernel": OURS, "baselines": OTHERS, "floor: the least possible": FLOOR}
    add_legend(figure, colours | {"20th to 80th percentile": _WHISKERS})


def plot_speeds(cases: Mapping[str, dict[str, Any]]) -> Figure:
    """Plot benchmark cases side by side, each under its label. Whiskers span the 20th to the 80th percentile."""
    figure, row = subplot_row(
        len(cases), 1.5 + 0.33 * max((len(each["timings"]) for each in cases.values()), default=0)
    )
    for axes, (label, case) in zip(row, cases.items(), strict=True):
        draw_timings(axes, f"{label}\n{title(case)}", case["timings"])
    add_timings_legend(figure)
    return figure
