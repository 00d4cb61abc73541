"""Pictures of word timing: its stages, and a wavefront of DTW."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import whisper
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator
from torch import Tensor

from ..alignment.attention import FRAME, HeadName
from ..alignment.audio import RATE
from ..alignment.method import Stages
from ..alignment.result import Word
from .plots import FLOOR, OTHERS, OURS, Picture, _row, _title

GRID = 12  # heads
_LEFT, _WIDTH = 0.1, 0.89
LANE = (_LEFT, 0.082, _WIDTH, 0.033)  # of the chosen method's words, in fractions of the figure


def _matrix(axes: Axes, values: Tensor, step: float, **options: Any) -> None:
    rows, columns = values.shape
    extent = (0, columns * step, rows, 0)
    axes.imshow(values.cpu().numpy(), aspect="auto", extent=extent, interpolation="antialiased", **options)


def _words(axes: Axes, words: Sequence[Word], colour: str) -> None:
    for word in words:
        box = axes.axvspan(word.start, word.end, facecolor=(colour, 0.2), edgecolor=colour)
        middle = (word.start + word.end) / 2
        label = axes.text(middle, 0.5, word.text, ha="center", va="center", size=8, parse_math=False, clip_on=True)
        label.set_clip_path(box)


def plot_stages(
    samples: Tensor,
    grid: Mapping[HeadName, Tensor],
    chosen: Sequence[HeadName],
    stages: Stages,
    step: float,
    lanes: Mapping[str, Sequence[Word]],
) -> Figure:
    """Time runs across, and the text runs down. `lanes` holds the chosen method's words, then another's."""
    figure, seconds = Picture(figsize=(11, 9)), len(samples) / RATE

    def strip(name: str, bottom: float, height: float) -> Axes:
        axes = figure.add_axes((_LEFT, bottom, _WIDTH, height), xlim=(0, seconds), xticks=[], yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center", size=9)
        return axes

    wave = strip("waveform", 0.925, 0.07)
    blocks = samples[: len(samples) // 80 * 80].view(-1, 80)
    wave.fill_between((np.arange(len(blocks)) + 0.5) * 80 / RATE, blocks.amin(1), blocks.amax(1), color=OTHERS, lw=0.5)
    mel = strip("mel\nspectrogram", 0.84, 0.08)
    _matrix(mel, whisper.log_mel_spectrogram(samples).flip(0), FRAME / 2, cmap="magma")

    strip("attention\nof each head\n(layer, head);\nframed if used", 0.665, 0.17).set_frame_on(False)
    for index, (name, attention) in enumerate(list(grid.items())[:GRID]):
        row, column = divmod(index, GRID // 2)
        axes = figure.add_axes((_LEFT + column * 0.149, 0.752 - 0.086 * row, 0.145, 0.081), xticks=[], yticks=[])
        _matrix(axes, attention.sqrt(), FRAME, vmax=0.5)
        axes.text(0.98, 0.95, str(name), color="white", size=8, ha="right", va="top", transform=axes.transAxes)
        for spine in axes.spines.values():
            spine.set(color=OURS, linewidth=3 * (name in chosen))

    standardised, filtered = stages.standardised.mean(0), stages.filtered.mean(0)
    scale = {"vmin": standardised.min().item(), "vmax": standardised.max().item()}
    _matrix(strip("standardised,\nmean of heads", 0.505, 0.155), standardised, FRAME, **scale)
    _matrix(strip("median\nfiltered", 0.345, 0.155), filtered, FRAME, **scale)
    _matrix(cost := strip("cost, with the\ncheapest path", 0.12, 0.22), stages.cost, step, cmap="gray")
    cost.plot((stages.path[1] + 0.5) * step, stages.path[0] + 0.5, color=OURS, lw=1.2)

    for (method, words), bottom, colour in zip(lanes.items(), (LANE[1], 0.045), (OURS, FLOOR), strict=True):
        _words(lane := strip(method, bottom, LANE[3]), words, colour)
    lane.xaxis.set_major_locator(AutoLocator())
    lane.set_xlabel("seconds", size=9, labelpad=0)
    edges = [time for word in stages.words for time in (word.start, word.end)]
    for axes in (wave, mel):
        axes.vlines(edges, 0, 1, transform=axes.get_xaxis_transform(), color=OURS if axes is wave else "white", lw=0.7)
    return figure


def plot_wavefront(cost: np.ndarray, total: np.ndarray, step: int, path: np.ndarray | None) -> Figure:
    """The costs, and the totals as far as anti-diagonal `step`."""
    figure, (left, right) = _row(2, 3.2)
    diagonal = np.add.outer(*map(np.arange, cost.shape))
    left.imshow(cost, cmap="Greys", vmax=2 * cost.max())
    shades = np.select([diagonal > step, diagonal == step, diagonal >= step - 2], [0, 1, 2], 3)
    right.imshow(to_rgba_array(["white", "#fdae6b", "#bcd2e8", "#eeeeee"])[shades])
    for (row, column), value in np.ndenumerate(cost):
        left.text(column, row, f"{value:.0f}", ha="center", va="center")
        if row + column <= step:
            right.text(column, row, f"{total[row, column]:.0f}", ha="center", va="center")
    for axes, name in ((left, "Cost of each cell"), (right, "Cheapest total to each cell")):
        if path is not None:
            axes.plot(path[1], path[0], color=OURS, lw=9, alpha=0.35)
        axes.set(xlabel="frame", ylabel="token")
        _title(axes, name)
    return figure
