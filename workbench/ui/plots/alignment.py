"""Pictures of word timing: its stages, a timeline, and a wavefront of DTW."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import whisper
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from torch.nn import functional

from ...alignment.core.aligner import Stages
from ...alignment.core.cross_attention import HeadIndex
from ...alignment.core.encoder import FRAME_SECONDS
from ...io.audio import RATE
from ...io.word import DOUBTFUL, Interval, Word
from . import FIXED_LAYOUT, FLOOR, OTHERS, OURS, NotebookFigure, set_title

GRID = 12  # how many heads' attention is shown
_LEFT, _WIDTH = 0.09, 0.855
LANE = (_LEFT, 0.2, _WIDTH, 0.075)  # where the chosen method's words go, in fractions of the figure
TIMELINE_LANE = (_LEFT, 0.16, _WIDTH, 0.11)
_LANE_LETTERS = 125  # about this many letters fit across a lane, in the picture and in the browser
_RED, _GREEN = "#c62828", "#2e8b57"
_WORD_KEY = (
    Patch(facecolor=(OURS, 0.2), edgecolor=OURS, label="a word"),
    Patch(facecolor="white", edgecolor=OURS, linestyle="--", label=f"confidence under {DOUBTFUL}"),
    Patch(facecolor=(_GREEN, 0.3), edgecolor=_GREEN, label="speech that the text lacks"),
)


def _shrunk(values: Tensor, rows: int, columns: int) -> np.ndarray:
    """Return the matrix averaged down to at most this size, which is much quicker than Matplotlib's resampling."""
    size = min(rows, values.shape[0]), min(columns, values.shape[1])
    return functional.adaptive_avg_pool2d(values[None].float().cpu(), size)[0].numpy()


def _image(axes: Axes, values: np.ndarray, extent: tuple[float, float, float, float], **options: Any) -> None:
    axes.imshow(values, aspect="auto", extent=extent, interpolation="nearest", interpolation_stage="data", **options)


def _matrix(axes: Axes, values: Tensor, step: float, start: float = 0, **options: Any) -> None:
    """Draw values [rows, columns] whose columns last `step` seconds each."""
    (rows, columns), (width, height) = values.shape, axes.bbox.size
    _image(axes, _shrunk(values, int(height), int(width)), (start, start + columns * step, rows, 0), **options)


def _canvas(height: float, key: Sequence[Any]) -> Figure:
    """Return a figure with a legend and a fixed layout, because the player overlays its words at fixed positions."""
    figure = NotebookFigure(figsize=(11, height), layout=FIXED_LAYOUT)
    figure.legend(handles=key, loc="lower center", ncols=len(key), frameon=False, fontsize=9, borderaxespad=0)
    return figure


def _strip(figure: Figure, name: str, bottom: float, height: float, times: tuple[float, float]) -> Axes:
    figure.text(_LEFT - 0.005, bottom + height / 2, name, ha="right", va="center", size=9)
    return figure.add_axes((_LEFT, bottom, _WIDTH, height), xlim=times, xticks=[], yticks=[])


def _colour_key(beside: Axes, colours: str, low: str, high: str) -> None:
    """Draw a colour map to the right of a picture, with a name for each end."""
    box = beside.get_position()
    place: dict[str, Any] = {"transform": beside.figure.transFigure, "clip_on": False}
    edges = [box.x1 + 0.004, box.x1 + 0.012], np.linspace(box.y0, box.y1, 33)
    beside.pcolormesh(*edges, np.arange(32)[:, None], cmap=colours, **place)
    beside.text(box.x1 + 0.015, box.y0, low, va="bottom", size=8, **place)
    beside.text(box.x1 + 0.015, box.y1, high, va="top", size=8, **place)


def _time_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 3, 6, 10], prune="upper"))
    axes.xaxis.set_major_formatter(lambda time, _: format_time(time))
    axes.tick_params(labelsize=8, pad=1)
    axes.annotate("min:s", (1, 0), (6, -5), "axes fraction", "offset points", va="top", size=8)


def _sound(wave: Axes, mel: Axes, samples: Tensor, start: float, words: Sequence[Word]) -> None:
    step = max(len(samples) // 1000, 40)
    blocks = samples[: len(samples) // step * step].view(-1, step)
    times = start + (np.arange(len(blocks)) + 0.5) * step / RATE
    wave.fill_between(times, blocks.amin(1), blocks.amax(1), color=OTHERS, lw=0.5)
    levels = 40 * whisper.log_mel_spectrogram(samples).flip(0)  # Whisper's unit is 40 dB
    _matrix(mel, levels - levels.max(), FRAME_SECONDS / 2, start, cmap="magma", vmin=-80, vmax=0)
    _colour_key(mel, "magma", "−80", "0 dB")
    edges = [time for word in words for time in (word.start, word.end)]
    for axes in (wave, mel):
        axes.vlines(edges, 0, 1, transform=axes.get_xaxis_transform(), color=OURS if axes is wave else "white", lw=0.7)


def _letter_width(letter: str) -> float:
    """Return roughly how wide a letter is drawn, as a multiple of the width of "n"."""
    if unicodedata.east_asian_width(letter) in "WF":
        return 2
    return 1.5 if letter in "mwMW" else 0.6 if letter in "fijlrtI.,' " else 1.2 if letter.isupper() else 1


def lane_places(words: Sequence[Word], view: tuple[float, float]) -> list[tuple[int, bool]]:
    """Return each word's row in a lane, and whether there is room for its whole text.

    The words take two rows in turn, so that a text can be wider than its word's box. No text is ever cut short.
    """
    places, free, row = [], [view[0]] * 2, 1
    for word in words:
        row ^= word.placed
        half = (sum(map(_letter_width, word.text)) + 0.5) / 2 / _LANE_LETTERS * (view[1] - view[0])
        middle = (max(word.start, view[0]) + min(word.end, view[1])) / 2
        if fits := word.placed and free[row] <= middle - half and middle + half <= view[1]:
            free[row] = middle + half
        places.append((row, fits))
    return places


def _lane(axes: Axes, words: Sequence[Word], colour: str) -> None:
    """Draw a box for each placed word. A negative confidence marks speech that the text lacks."""
    boxes, (first, last) = [], axes.get_xlim()
    for word, (row, fits) in zip(words, lane_places(words, (first, last)), strict=True):
        start, end, unsure = max(word.start, first), min(word.end, last), 0 <= word.confidence < DOUBTFUL
        edge = _GREEN if word.confidence < 0 else colour
        style: dict[str, Any] = {"facecolor": (edge, 0 if unsure else 0.2), "linestyle": "--" if unsure else "-"}
        boxes += [Rectangle((start, row), end - start, 1, edgecolor=edge, linewidth=0.7, **style)] * word.placed
        if fits:
            axes.text((start + end) / 2, row + 0.55, word.text, ha="center", va="center", size=8, parse_math=False)
    axes.add_collection(PatchCollection(boxes, match_original=True), autolim=False)
    axes.set_ylim(2, 0)


def _heads(axes: Axes, grid: Mapping[HeadIndex, Tensor], chosen: Sequence[HeadIndex]) -> None:
    """Draw a small picture of each head's attention, in two rows."""
    for index, (name, attention) in enumerate(list(grid.items())[:GRID]):
        row, column = divmod(index, GRID // 2)
        picture = np.sqrt(_shrunk(attention, 36, 66))
        _image(axes, picture, (column + 0.04, column + 0.96, row + 0.94, row + 0.06), vmin=0, vmax=0.3)
        axes.text(column + 0.92, row + 0.12, "{}, {}".format(*name), color="white", size=8, ha="right", va="top")
        if name in chosen:
            axes.add_artist(Rectangle((column + 0.04, row + 0.06), 0.92, 0.88, fill=False, color=OURS, lw=2))
    axes.set(xlim=(0, GRID // 2), ylim=(2, 0), frame_on=False)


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
    figure = _canvas(4.7, [Line2D([], [], color=OURS, label="the DTW path"), *_WORD_KEY])

    def stage(title: str, left: float, width: float) -> Axes:
        figure.text(left, 0.968, title, size=9)
        return figure.add_axes((left, 0.765, width, 0.19), xticks=[], yticks=[])

    figure.text(_LEFT - 0.005, 0.86, "text ↓\ntime →", ha="right", va="center", size=9)
    _heads(stage("1. Attention of each head (layer, head), framed if it is used", _LEFT, 0.435), grid, chosen)
    standardised, filtered = stages.standardised.mean(0), stages.filtered.mean(0)
    scale = {"vmin": standardised.min().item(), "vmax": standardised.max().item()}
    _matrix(stage("2. Standardised, mean of heads", 0.535, 0.2), standardised, FRAME_SECONDS, **scale)
    _matrix(last := stage("3. Median filtered", 0.745, 0.2), filtered, FRAME_SECONDS, **scale)
    _colour_key(last, "viridis", "less", "more")

    strip = functools.partial(_strip, figure, times=(start, start + len(samples) / RATE))
    cost = strip("4. Cost, and\nits cheapest\npath", 0.5, 0.25)
    high = np.percentile(stages.cost.float().cpu().numpy(), 95)  # silence costs so much that all else would be black
    _matrix(cost, stages.cost, step, start, cmap="gray", vmax=high)
    cost.plot(start + (stages.path[1] + 0.5) * step, stages.path[0] + 0.5, color=OURS, lw=1.2)
    _colour_key(cost, "gray", "low", "high")

    wave, mel = strip("waveform", 0.42, 0.07), strip("mel\nspectrogram", 0.285, 0.125)
    _sound(wave, mel, samples, start, [word for word in next(iter(lanes.values())) if word.placed])
    for _, first, end in untranscribed:
        wave.axvspan(first, end, color=(_GREEN, 0.3))
    for (method, words), bottom, colour in zip(lanes.items(), (LANE[1], 0.115), (OURS, FLOOR), strict=False):
        _lane(lane := strip(method, bottom, LANE[3]), words, colour)
    _time_axis(lane)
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
    """Plot an overview of the recording with its doubtful words, and below it the `samples` in view, from `start`.

    `shown` has the words in view, among them any speech that the text lacks.
    """
    marks = [
        Line2D([], [], color=_RED, marker="|", markersize=10, linestyle="", label="doubtful, or not placed"),
        Patch(facecolor=(FLOOR, 0.4), edgecolor="black", label="in view"),
    ]
    figure, view = _canvas(3.4, [*_WORD_KEY, *marks]), (start, start + len(samples) / RATE)
    whole = _strip(figure, "the whole\nrecording", 0.82, 0.17, (0, seconds))
    whole.fill_between(np.linspace(0, seconds, len(outline)), outline / max(outline.max(), 1e-9), color=OTHERS, lw=0)
    low_confidence = [word for word in words if word.confidence < DOUBTFUL]
    heights = [0.6 - word.confidence if word.placed else 1 for word in low_confidence]
    whole.vlines([word.start for word in low_confidence], 0, heights, _RED, lw=1.2)
    spans = [(each.start, each.end - each.start) for each in untranscribed]
    whole.broken_barh(spans, (0, 1), facecolor=(_GREEN, 0.5), edgecolor=_GREEN)
    whole.axvspan(*view, facecolor=(FLOOR, 0.4), edgecolor="black")
    whole.set_ylim(0, 1)

    strip = functools.partial(_strip, figure, times=view)
    readable = [word for word in shown if word.placed] if len(samples) <= 30 * RATE else []
    _sound(wave := strip("waveform", 0.56, 0.17), strip("mel\nspectrogram", 0.28, 0.27), samples, start, readable)
    wave.vlines([word.start for word in shown if not word.placed], *wave.get_ylim(), _RED, lw=3, clip_on=False)
    for _, first, last in untranscribed:
        if first < view[1] and view[0] < last:
            wave.axvspan(first, last, color=(_GREEN, 0.3))
    _lane(lane := strip("words", TIMELINE_LANE[1], TIMELINE_LANE[3]), shown, OURS)
    _time_axis(whole)
    _time_axis(lane)
    return figure


def plot_wavefront(cost: np.ndarray, total: np.ndarray, step: int, path: np.ndarray | None) -> Figure:
    """Plot the cost matrix, and the accumulated costs up to anti-diagonal `step`."""
    colours = {"not yet": "white", "computed in this step": "#fdae6b", "read in this step": "#bcd2e8", "done": "#eee"}
    key: list[Any] = [Patch(facecolor=colour, edgecolor=FLOOR, label=name) for name, colour in colours.items()]
    line: dict[str, Any] = {"color": _GREEN, "lw": 9, "alpha": 0.35}
    figure = _canvas(3.3, [*key, Line2D([], [], label="the cheapest path", **line)])
    left, right = figure.subplots(1, 2, gridspec_kw={"left": 0.05, "right": 0.99, "bottom": 0.23, "top": 0.91})
    diagonal = np.add.outer(*map(np.arange, cost.shape))
    left.imshow(cost, cmap="Greys", vmax=2 * cost.max(), aspect="auto")
    shades = np.select([diagonal > step, diagonal == step, diagonal >= step - 2], [0, 1, 2], 3)
    right.imshow(to_rgba_array(list(colours.values()))[shades], aspect="auto")
    for (row, column), value in np.ndenumerate(cost):
        left.text(column, row, f"{value:.0f}", ha="center", va="center")
        if row + column <= step:
            right.text(column, row, f"{total[row, column]:.0f}", ha="center", va="center")
    for axes, name in ((left, "Cost of each cell; darker is higher"), (right, "Accumulated cost")):
        if path is not None:
            axes.plot(path[1], path[0], **line)
        axes.set(xlabel="frame", ylabel="token")
        set_title(axes, name)
    return figure
