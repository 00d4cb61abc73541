"""Shows the results of `bench` in a notebook: text, a figure, sounds, tables and listings, as plain HTML."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.io import wavfile

from ..bench.cards import TritonKernel
from ..bench.check.result import Check, Excerpt
from ..bench.measurement import Measurement
from ..bench.profile.result import Profile
from ..bench.sweep import Sweep
from ..bench.tuning import Tuning
from .plots.benchmark import WRONG, plot_error, plot_measurement, plot_profile, plot_sweeps

ERROR_STYLE = "color:#c62828;font-weight:bold"
FAILED_STYLE = f"color:{WRONG};font-weight:bold"  # a failed check is a result, often an expected one, and no error
_SHORTEST_SIGNAL = 2048  # samples


def as_html(lines: Iterable[str], style: str = "") -> str:
    return "".join(f'<div style="line-height:1.6;{style}">{html.escape(line)}</div>' for line in lines)


def image_html(png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img style="max-width:100%" alt="A plot of this result" src="{source}">'


def wav_bytes(samples: np.ndarray, rate: float) -> bytes:
    wavfile.write(file := io.BytesIO(), round(rate), samples)
    return file.getvalue()


def code_html(text: str) -> str:
    return f'<pre style="white-space:pre;overflow:auto;max-height:30em;line-height:1.3">{html.escape(text)}</pre>'


def table_html(table: list[list[str]]) -> str:
    """Return a table whose first row is its heading. The last column holds prose, so only that one wraps."""

    def row(cells: list[str], tag: str) -> str:
        styles = ["white-space:nowrap"] * (len(cells) - 1) + [""]
        cell = f'<{tag} style="text-align:left;padding:0.15em 0.7em;line-height:1.4;{{}}">{{}}</{tag}>'.format
        return f"<tr>{''.join(map(cell, styles, map(html.escape, cells)))}</tr>"

    body = row(table[0], "th") + "".join(row(cells, "td") for cells in table[1:])
    style = "margin:0.5em 0;table-layout:auto"
    return f'<div style="max-height:26em;overflow:auto"><table style="{style}">{body}</table></div>'


def folded(title: str, content: str) -> str:
    """Return HTML that shows only the title until it is clicked, or "" if there is no content."""
    return content and f"<details><summary>{html.escape(title)}</summary>{content}</details>"


def assembly_html(kernels: Iterable[TritonKernel]) -> str:
    return "".join(folded(f"Assembly of {kernel.name}", code_html(kernel.assembly)) for kernel in kernels)


def _signal(check: Check) -> Excerpt | None:
    excerpt = check.worst.excerpt
    return excerpt if excerpt and len(excerpt.exact) >= _SHORTEST_SIGNAL else None


def sounds_html(check: Check) -> str:
    """Return audio players for the reference, the kernel's output and their amplified difference. NaN is silent."""
    if not (excerpt := _signal(check)):
        return ""
    exact, found = (np.nan_to_num(each, nan=0, posinf=0, neginf=0) for each in (excerpt.exact, excerpt.found))
    peak, gap = np.abs(exact).max() or 1, np.abs(found - exact).max()
    difference = f"Their difference, {20 * np.log10(peak / gap):+.0f} dB" if gap else "Their difference: none"
    players = ""
    for name, sound in (
        ("The reference", exact / peak),
        ("The kernel", found / peak),
        (difference, (found - exact) / (gap or 1)),
    ):
        wav = wav_bytes(((0.5 * sound).clip(-1, 1) * 32767).astype(np.int16), check.rate)
        source = f"data:audio/wav;base64,{base64.b64encode(wav).decode()}"
        players += f'<div>{as_html([name])}<audio controls src="{source}"></audio></div>'
    return f'<div style="display:flex;flex-wrap:wrap;gap:1em">{players}</div>'


def error_figure(check: Check) -> Any:
    return check.worst.excerpt and plot_error(check.worst.excerpt, _signal(check) and check.rate)


@dataclass
class ResultView:
    lines: Sequence[str]
    figure: Any
    above: str = ""  # HTML to show above the figure
    below: str = ""
    failed: bool = False

    def html(self) -> str:
        text = as_html(self.lines[:1], FAILED_STYLE if self.failed else "font-weight:bold") + as_html(self.lines[1:])
        picture = image_html(self.figure._repr_png_()) if self.figure else ""
        # The classes keep MathJax away from dollar signs in the user's text.
        return f'<div class="tex2jax_ignore mathjax_ignore">{text}{self.above}{picture}{self.below}</div>'


def view_of(result: Check | Measurement | Sweep | Profile | Tuning) -> ResultView:
    """Return what a notebook shows of a result. A measurement whose check failed is shown as that check."""
    if isinstance(result, Profile):
        kinds, layers, kernels = map(table_html, result.tables())
        tables = kinds + folded("The slowest layers", layers) + folded("The slowest kernels", kernels)
        return ResultView(result.summary(), plot_profile(result), below=tables)
    if isinstance(result, Tuning):
        return ResultView(result.summary(), None, below=table_html(result.table()))
    if isinstance(result, Sweep):
        figure = plot_sweeps({result.machine: (result.rows, result._timed_best)})
        return ResultView(result.summary(), figure, below=table_html(result.table()), failed=result.best is None)
    if isinstance(result, Measurement) and (timing := result.largest):
        title = f"Measured here: {timing.machine}" + ", forward and backward" * result.gradients
        groups = {title: timing.timings} if timing.seconds else {}
        return ResultView(result.lines(), plot_measurement(timing, groups), below=assembly_html(timing.kernels))
    check = result.check if isinstance(result, Measurement) else result
    sounds, assembly = sounds_html(check), assembly_html(check.kernels)
    return ResultView(result.lines(), error_figure(check), sounds, assembly, failed=not check.ok)
