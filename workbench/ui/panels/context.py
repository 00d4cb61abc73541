"""A slider for the context that each chunk of a vocoder's input gets."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..plots.kernels import decibels, plot_chunks
from ..views import wav_bytes
from .base import Panel, View, audio_players, slider

_CHUNK = 32  # frames
_PEAK = 0.2  # the peak playback level of the unchunked output. It is low, as a vocoder with random weights is shrill


class ContextPanel(Panel):
    """Plots and plays `model`'s output on chunks of x [1, C, frames], beside its output on the whole of x."""

    def __init__(self, model: Callable[[Tensor], Tensor], x: Tensor, rate: int) -> None:
        if x.ndim != 3 or len(x) != 1 or x.shape[-1] <= _CHUNK:
            raise ValueError(f"x must have shape [1, C, frames] with over {_CHUNK} frames, got {list(x.shape)}")
        self._model, self._x, self._rate = model, x, rate
        self._whole = self._call(0, x.shape[-1])
        self._hop, extra = divmod(len(self._whole), x.shape[-1])
        if self._whole.ndim != 1 or extra:
            shape = list(self._whole.shape)
            raise ValueError(f"the model must return one channel with a whole number of samples a frame, got {shape}")
        self._players, below = audio_players(["One call", "In chunks", "Their difference"])
        about = "The extra frames on each side of a chunk. Too few make each join click, and more take more work."
        super().__init__({"context": slider("context", (0, 1, 2, 3, 4, 6, 8, 12, 18, 24, 32), 0, about)}, below)

    @torch.no_grad()
    def _call(self, start: int, stop: int) -> Tensor:
        return self._model(self._x[..., start:stop].contiguous()).squeeze().float().cpu()

    def _draw(self, context: int = 0, **_: object) -> View:
        whole, frames, parts, computed = self._whole, self._x.shape[-1], [], 0
        for start in range(0, frames, _CHUNK):
            first, stop = max(start - context, 0), min(start + _CHUNK + context, frames)
            parts.append(self._call(first, stop)[(start - first) * self._hop :][: _CHUNK * self._hop])
            computed += stop - first
        chunked, offset = torch.cat(parts), whole.mean()
        sounds = whole - offset, chunked - offset, chunked - whole
        gain = _PEAK / sounds[0].abs().max().clamp(min=1e-9)  # the same for all, so that they can be compared by ear
        for player, sound in zip(self._players.values(), sounds, strict=True):
            player.value = wav_bytes((gain * sound).clamp(-1, 1).numpy(), self._rate)
        error = decibels((sounds[2].square() / whole.var().clamp(min=1e-18)).numpy())
        lines = [
            f"Chunks of {_CHUNK} frames, with {context} more on each side: {computed / frames:.2f} times the work.",
            f"The largest error is {error.max():+.0f} dB, relative to the signal's level.",
        ]
        return plot_chunks(sounds[0].numpy(), sounds[1].numpy(), error, self._rate), lines
