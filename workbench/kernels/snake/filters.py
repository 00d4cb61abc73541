"""The low-pass filter of the alias-free activation."""

import math
from numbers import Integral, Real

import numpy as np
import torch


def _kaiser_beta(attenuation: float) -> float:
    """Return the window's β for a stop-band attenuation in dB, by Kaiser's empirical formula."""
    if attenuation > 50:
        return 0.1102 * (attenuation - 8.7)
    excess = max(attenuation - 21, 0)  # a rectangular window already gives 21 dB
    return 0.5842 * excess**0.4 + 0.07886 * excess


def design_filter(cutoff: float, half_width: float, taps: int) -> list[float]:
    """Return the taps of `kaiser_sinc` in double precision, without checking the arguments."""
    shape = _kaiser_beta(2.285 * (taps // 2 - 1) * math.pi * 4 * half_width + 7.95)
    time = np.arange(taps) - (taps - 1) / 2
    # The window is I0(height) / I0(shape). I0 overflows from 710 on; the scaled i0e does not.
    height = shape * np.sqrt(1 - (time / max(time[-1], 0.5)) ** 2)
    window = torch.special.i0e(torch.from_numpy(height)).numpy() * np.exp(height - height.max())
    response = np.sinc(2 * cutoff * time) * window
    return list(map(float, response / response.sum()))


def kaiser_sinc(cutoff: float, half_width: float, taps: int) -> torch.Tensor:
    """Return a Kaiser-windowed sinc low-pass filter that sums to 1, as float32 [taps].

    `cutoff` and `half_width` (of the transition band) are in cycles per sample. These are BigVGAN's:

    >>> kaiser_sinc(0.25, 0.3, 12)[:6]
    tensor([ 0.0020,  0.0094, -0.0255, -0.0577,  0.1286,  0.4432])
    """
    for name, value, kind in (("cutoff", cutoff, Real), ("half_width", half_width, Real), ("taps", taps, Integral)):
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(f"{name} must be {'a number' if kind is Real else 'an integer'}, got {value!r}")
    if not 0 < cutoff <= 0.5:
        raise ValueError(f"cutoff must be above 0 and at most 0.5 cycles per sample, got {cutoff}")
    if not 0 < half_width < math.inf:
        raise ValueError(f"half_width must be positive and finite, got {half_width}")
    if taps < 1:
        raise ValueError(f"taps must be at least 1, got {taps}")
    return torch.tensor(design_filter(float(cutoff), float(half_width), int(taps)), dtype=torch.float32)
