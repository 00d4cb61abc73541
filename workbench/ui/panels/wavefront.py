"""A slider that steps through a small DTW."""

from typing import Any

import torch

from ...kernels.dtw import reference
from ..plots.alignment import plot_wavefront
from .base import Panel, View, slider


class WavefrontPanel(Panel):
    """A slider whose steps each fill one anti-diagonal of a DTW. The last step shows the backtrace."""

    def __init__(self) -> None:
        row, column = torch.arange(6)[:, None], torch.arange(11)
        noise = torch.randint(3, (6, 11), generator=torch.Generator().manual_seed(1), device="cpu")
        self._cost = ((2 * row - column).abs().clamp(max=6) + noise).float()
        self._steps = sum(self._cost.shape) - 1
        about = "The anti-diagonal to fill. Its cells take one step together. The last position traces the path back."
        super().__init__({"step": slider("step", [*range(1, self._steps + 1), "back"], 7, about)})

    def _draw(self, **values: Any) -> View:
        cost, total = self._cost.numpy(), reference.totals(self._cost)[1:, 1:].numpy()
        if values["step"] == "back":
            line = f"Backtrace: from the last cell, step to the cheapest predecessor. Total: {total[-1, -1]:.0f}."
            return plot_wavefront(cost, total, self._steps + 2, reference.dtw(self._cost).numpy()), [line]
        line = f"Step {values['step']} of {self._steps}: orange cells depend only on blue ones, so they run at once."
        return plot_wavefront(cost, total, values["step"] - 1, None), [line]
