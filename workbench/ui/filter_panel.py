"""Sliders over `kaiser_sinc`."""

from typing import Any

from ..bench.aliasing import FREQUENCIES, aliasing
from ..kernels.filters import kaiser_sinc
from .panel import Panel, View, slider
from .plots import decibels, plot_filter


class FilterPanel(Panel):
    """Cutoff, width and taps redraw the filter's responses, and the aliasing that Snake leaves with it."""

    def __init__(self) -> None:
        self._others = {"no resampling": aliasing(None), "BigVGAN's": aliasing(kaiser_sinc(0.25, 0.3, 12))}
        controls = {
            "cutoff": slider("cutoff", (0.1, 0.15, 0.2, 0.22, 0.25, 0.28, 0.3, 0.35, 0.4, 0.5), 0.25),
            "half_width": slider("half-width", (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6), 0.3),
            "taps": slider("taps", (2, 4, 6, 8, 12, 16, 24, 32, 48, 64), 12),
        }
        super().__init__(controls)

    def _draw(self, **design: Any) -> View:
        taps = kaiser_sinc(**design)
        curves = {name: power.numpy() for name, power in {**self._others, "this filter": aliasing(taps)}.items()}
        plain, bigvgan, this = (f"{decibels(power.mean()):.1f} dB" for power in curves.values())
        lines = [
            f"Aliasing left, averaged over the tones: {this}. With BigVGAN's filter: {bigvgan}. With none: {plain}.",
            f"wb.kaiser_sinc({', '.join(map(str, design.values()))})",
        ]
        return plot_filter(taps.numpy(), design["cutoff"], FREQUENCIES.numpy(), curves), lines
