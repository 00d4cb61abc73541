"""Pictures of word timing: its stages, and a wavefront of DTW."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import whisper
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, MaxNLocator
from torch import Tensor

from ...alignment.core.aligner import Stages
from ...alignment.core.cross_attention import HeadIndex
from ...alignment.core.encoder import FRAME_SECONDS
from ...io.audio import RATE
from ...io.word import DOUBTFUL, Interval, Word
from . import FLOOR, OTHERS, OURS, NotebookFigure, set_title, subplot_row

GRID = 12  # how many heads' attention is shown
_LEFT, _WIDTH = 0.1, 0.89
LANE = (_LEFT, 0.082, _WIDTH, 0.033)  # where the chosen method's words go, in fractions of the figure
TIMELINE_LANE = (_LEFT, 0.13, _WIDTH, 0.1)
_RED, _GREEN = "#c62828", "#2e8b57"


def _matrix(axes: Axes, values: Tensor, step: float, start: float = 0, **options: Any) -> None:
    rows, columns = values.shape
    extent = (start, start + columns * step, rows, 0)
    axes.imshow(values.cpu().numpy(), aspect="auto", extent=extent, interpolation="antialiased", **options)


def _canvas(height: float) -> Figure:
    """Return a figure with a fixed layout, because the player overlays its words at fixed positions."""
    figure = NotebookFigure(figsize=(11, height))
    figure.set_layout_engine("none")
    return figure


def _strip(figure: Figure, name: str, bottom: float, height: float, times: tuple[float, float]) -> Axes:
    axes = figure.add_axes((_LEFT, bottom, _WIDTH, height), xlim=times, xticks=[], yticks=[])
    axes.set_ylabel(name, rotation=0, ha="right", va="center", size=9)
    return axes


def _sound(wave: Axes, mel: Axes, samples: Tensor, start: float, words: Sequence[Word]) -> None:
    step = max(len(samples) // 3000, 40)
    blocks = samples[: len(samples) // step * step].view(-1, step)
    times = start + (np.arange(len(blocks)) + 0.5) * step / RATE
    wave.fill_between(times, blocks.amin(1), blocks.amax(1), color=OTHERS, lw=0.5)
    _matrix(mel, whisper.log_mel_spectrogram(samples).flip(0), FRAME_SECONDS / 2, start, cmap="magma")
    edges = [time for word in words for time in (word.start, word.end)]
    for axes in (wave, mel):
        axes.vlines(edges, 0, 1, transform=axes.get_xaxis_transform(), color=OURS if axes is wave else "white", lw=0.7)


def _words(axes: Axes, words: Sequence[Word | Interval], colour: str) -> None:
    for word in words:
        box = axes.axvspan(word.start, word.end, facecolor=(colour, 0.2), edgecolor=colour)
        middle = (word.start + word.end) / 2
        label = axes.text(middle, 0.5, word.text, ha="center", va="center", size=8, parse_math=False, clip_on=True)
        label.set_clip_path(box)


def plot_stages(
    samples: Tensor,
    start: float,
    grid: Mapping[HeadIndex, Tensor],
    chosen: Sequence[HeadIndex],
    stages: Stages,
    step: float,
    lanes: Mapping[str, Sequence[Word]],
    untranscribed: Sequence[Interval],
) -> Figure:
    """Plot each stage of aligning one window. Time runs across from `start`, and the text runs down.

    `lanes` holds the result's words, and perhaps another method's.
    """
    figure, placed = _canvas(9), {name: [word for word in words if word.placed] for name, words in lanes.items()}

    strip = functools.partial(_strip, figure, times=(start, start + len(samples) / RATE))
    wave, mel = strip("waveform", 0.925, 0.07), strip("mel\nspectrogram", 0.84, 0.08)
    _sound(wave, mel, samples, start, next(iter(placed.values())))
    for _, first, last in untranscribed:
        wave.axvspan(first, last, color=(_GREEN, 0.3))

    strip("attention\nof each head\n(layer, head);\nframed if used", 0.665, 0.17).set_frame_on(False)
    for index, (name, attention) in enumerate(list(grid.items())[:GRID]):
        row, column = divmod(index, GRID // 2)
        axes = figure.add_axes((_LEFT + column * 0.149, 0.752 - 0.086 * row, 0.145, 0.081), xticks=[], yticks=[])
        _matrix(axes, attention.sqrt(), FRAME_SECONDS, vmax=0.5)
        axes.text(0.98, 0.95, str(name), color="white", size=8, ha="right", va="top", transform=axes.transAxes)
        for spine in axes.spines.values():
            spine.set(color=OURS, linewidth=3 * (name in chosen))

    standardised, filtered = stages.standardised.mean(0), stages.filtered.mean(0)
    scale = {"vmin": standardised.min().item(), "vmax": standardised.max().item()}
    _matrix(strip("standardised,\nmean of heads", 0.505, 0.155), standardised, FRAME_SECONDS, start, **scale)
    _matrix(strip("median\nfiltered", 0.345, 0.155), filtered, FRAME_SECONDS, start, **scale)
    _matrix(cost := strip("cost, with the\nDTW path", 0.12, 0.22), stages.cost, step, start, cmap="gray")
    cost.plot(start + (stages.path[1] + 0.5) * step, stages.path[0] + 0.5, color=OURS, lw=1.2)

    for (method, words), bottom, colour in zip(placed.items(), (LANE[1], 0.045), (OURS, FLOOR), strict=False):
        _words(lane := strip(method, bottom, LANE[3]), words, colour)
    lane.xaxis.set_major_locator(AutoLocator())
    lane.set_xlabel("seconds", size=9, labelpad=0)
    return figure


def format_time(seconds: float) -> str:
    """Return a time as minutes and seconds, with hours and tenths if it has them.

    >>> format_time(59.96), format_time(3723.4), format_time(2.25)
    ('1:00', '1:02:03.4', '0:02.2')
    """
    minutes, tenths = divmod(round(10 * seconds), 600)
    head = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{head}:{tenths / 10:04.1f}".removesuffix(".0")


def plot_timeline(
    outline: np.ndarray, seconds: float, words: Sequence[Word], samples: Tensor, start: float, shown: Sequence[Word],
    untranscribed: Sequence[Interval],
) -> Figure:  # fmt: skip
    """Plot an overview of the recording with its doubtful words, and below it the `samples` in view, from `start`."""
    figure, view = _canvas(3.8), (start, start + len(samples) / RATE)
    whole = _strip(figure, "overview; low\nconfidence in red", 0.82, 0.17, (0, seconds))
    whole.fill_between(np.linspace(0, seconds, len(outline)), outline / max(outline.max(), 1e-9), color=OTHERS, lw=0)
    low_confidence = [word for word in words if word.confidence < DOUBTFUL]
    heights = [0.6 - word.confidence if word.placed else 1 for word in low_confidence]
    whole.vlines([word.start for word in low_confidence], 0, heights, _RED, lw=1.2)
    spans = [(each.start, each.end - each.start) for each in untranscribed]
    whole.broken_barh(spans, (0, 1), facecolor=(_GREEN, 0.5), edgecolor=_GREEN)
    whole.axvspan(*view, facecolor=(OURS, 0.3), edgecolor=OURS)
    whole.set_ylim(0, 1)

    strip = functools.partial(_strip, figure, times=view)
    readable = [word for word in shown if word.placed] if len(samples) <= 30 * RATE else []
    _sound(wave := strip("waveform", 0.53, 0.19), strip("mel\nspectrogram", 0.24, 0.28), samples, start, readable)
    wave.vlines([word.start for word in shown if not word.placed], *wave.get_ylim(), _RED, lw=3, clip_on=False)
    whole_words = [word for word in readable if view[0] <= word.start and word.end <= view[1]]
    _words(lane := strip("words", TIMELINE_LANE[1], TIMELINE_LANE[3]), whole_words, OURS)
    in_view = [Interval(text[:200], max(first, view[0]), min(last, view[1])) for text, first, last in untranscribed]
    _words(lane, [each for each in in_view if each.start < each.end], _GREEN)
    for axes in (whole, lane):
        axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 3, 6, 10], prune="upper"))
        axes.xaxis.set_major_formatter(lambda time, _: format_time(time))
        axes.tick_params(labelsize=8)
    return figure


def plot_wavefront(cost: np.ndarray, total: np.ndarray, step: int, path: np.ndarray | None) -> Figure:
    """Plot the cost matrix, and the accumulated costs up to anti-diagonal `step`."""
    figure, (left, right) = subplot_row(2, 3.2)
    diagonal = np.add.outer(*map(np.arange, cost.shape))
    left.imshow(cost, cmap="Greys", vmax=2 * cost.max())
    shades = np.select([diagonal > step, diagonal == step, diagonal >= step - 2], [0, 1, 2], 3)
    right.imshow(to_rgba_array(["white", "#fdae6b", "#bcd2e8", "#eeeeee"])[shades])
    for (row, column), value in np.ndenumerate(cost):
        left.text(column, row, f"{value:.0f}", ha="center", va="center")
        if row + column <= step:
            right.text(column, row, f"{total[row, column]:.0f}", ha="center", va="center")
    for axes, name in ((left, "Cost of each cell"), (right, "Accumulated cost")):
        if path is not None:
            axes.plot(path[1], path[0], color=OURS, lw=9, alpha=0.35)
        axes.set(xlabel="frame", ylabel="token")
        set_title(axes, name)
    return figure
