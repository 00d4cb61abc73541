"""Measures how much a Snake activation aliases."""

import torch
from torch import Tensor

from ..kernels.snake import reference

_PERIOD = 1021  # a prime, so that no alias lands on a harmonic
_BINS = torch.arange(20, 470, 10)
FREQUENCIES = _BINS / _PERIOD  # cycles a sample


def snake_through(x: Tensor, taps: Tensor | None) -> Tensor:
    """Snake with α = β = 1. `taps`, of any length, is both filters, or None for no resampling."""
    one = torch.ones(1)
    if taps is None:
        return reference.snake(x, one, one, False)
    return reference.alias_free_snake(x, one, one, False, taps, taps)


def aliasing(taps: Tensor | None) -> Tensor:
    """Aliased power, relative to the tone's, for a unit sine at each of FREQUENCIES and α = β = 1.

    That is all the output power that is not on the tone's harmonics. `taps` is both filters, or None for no resampling.
    """
    time = torch.arange(3 * _PERIOD, dtype=torch.float64)
    y = snake_through(torch.sin(2 * torch.pi / _PERIOD * (_BINS[:, None, None] * time)), taps)
    power = torch.fft.rfft(y[:, 0, _PERIOD : 2 * _PERIOD]).abs().square() / (_PERIOD / 2) ** 2
    return (power * (torch.arange(power.shape[1]) % _BINS[:, None] != 0)).sum(1)
