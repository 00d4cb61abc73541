"""Sliders over `kaiser_sinc`, and a measure of how much Snake aliases through the filter."""

from typing import Any

import torch
from torch import Tensor

from ...bench import clip
from ...io.audio import RATE, load_audio
from ...kernels.snake import reference
from ...kernels.snake.filters import kaiser_sinc
from ...kernels.snake.variant import RATIOS
from ..plots.kernels import decibels, plot_filter
from ..views import wav_bytes
from .base import Panel, View, audio_players, slider

_GAIN = 1 / 12  # the same for every filter, so that they can be compared by ear
_PERIOD = 1021  # a prime, so that no alias lands on a harmonic
_BINS = torch.arange(20, 470, 10)
FREQUENCIES = _BINS / _PERIOD  # cycles a sample


def snake_through(x: Tensor, taps: Tensor | None, ratio: int = 2) -> Tensor:
    """Return Snake of x [B, C, T] with α = β = 1, resampled up and down with the filter `taps` unless that is None."""
    one = torch.ones(1)
    if taps is None:
        return reference.snake(x, one, one, False)
    return reference.alias_free_snake(x, one, one, False, taps, taps, ratio)


def aliasing(taps: Tensor | None, ratio: int = 2) -> Tensor:
    """Return the aliased power of a unit sine at each of FREQUENCIES after `snake_through`, relative to the sine's.

    Aliased power is all the output power that is not on the sine's harmonics.
    """
    time = torch.arange(3 * _PERIOD, dtype=torch.float64)
    y = snake_through(torch.sin(2 * torch.pi / _PERIOD * (_BINS[:, None, None] * time)), taps, ratio)
    power = torch.fft.rfft(y[:, 0, _PERIOD : 2 * _PERIOD]).abs().square() / (_PERIOD / 2) ** 2
    return (power * (torch.arange(power.shape[1]) % _BINS[:, None] != 0)).sum(1)


def _sounds() -> dict[str, Tensor]:
    time = torch.arange(2 * RATE, dtype=torch.float64) / RATE
    rising = torch.sin(2 * torch.pi * (200 * time + 1600 * time**2)).float()
    speech = torch.from_numpy(load_audio(clip())[: 3 * RATE])
    return {"A rising tone": rising, "Speech": 8 * speech / speech.abs().max()}  # loud enough to make Snake nonlinear


class FilterPanel(Panel):
    """Shows sliders for the filter's cutoff, width, taps and ratio, plots its responses, and plays what aliases."""

    def __init__(self) -> None:
        self._others = {"no resampling": aliasing(None), "BigVGAN's": aliasing(kaiser_sinc(0.25, 0.3, 12))}
        controls = {
            "cutoff": slider(
                "cutoff", (0.1, 0.15, 0.2, 0.22, 0.25, 0.28, 0.3, 0.35, 0.4, 0.5), 0.25,
                "Where the filter starts to block. Lower leaves less aliasing, and less treble.",
            ),
            "half_width": slider(
                "half-width", (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6), 0.3,
                "How gradual the edge is. A steeper edge lets higher ripples through.",
            ),
            "taps": slider(
                "taps", (2, 4, 6, 8, 12, 16, 24, 32, 48, 64), 12,
                "The filter's length. Longer is cleaner and slower. The kernels take 4 to 32.",
            ),
            "ratio": slider("ratio", RATIOS, 2, "How far the rate is raised. At 4, the two frequencies halve."),
        }  # fmt: skip
        self._sounds = _sounds()
        self._players, below = audio_players(self._sounds, ", through Snake with this filter")
        super().__init__(controls, below)

    def _draw(self, **values: Any) -> View:
        ratio = values["ratio"]
        design = values["cutoff"] * 2 / ratio, values["half_width"] * 2 / ratio, max(values["taps"], ratio)
        taps = kaiser_sinc(*design)
        for name, sound in self._sounds.items():
            # In float32, PyTorch may take half a second to prepare a convolution of a new size.
            y = snake_through(sound.double().view(1, 1, -1), taps, ratio).flatten()
            self._players[name].value = wav_bytes(((y - y.mean()) * _GAIN).clamp(-1, 1).numpy(), RATE)
        powers = {**self._others, "this filter": aliasing(taps, ratio)}
        curves = {name: power.numpy() for name, power in powers.items()}
        plain, bigvgan, this = (f"{decibels(power.mean()):.1f} dB" for power in curves.values())
        lines = [
            f"Aliasing left, averaged over the tones: {this}. With BigVGAN's filter: {bigvgan}. With none: {plain}.",
            f"wb.kaiser_sinc({', '.join(map(str, design))})",
        ]
        return plot_filter(taps.numpy(), design[0], ratio, FREQUENCIES.numpy(), curves), lines
