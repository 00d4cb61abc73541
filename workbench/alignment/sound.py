"""What the signal itself says about where words begin and end, every 10 ms."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

CELL = 0.01  # seconds
_WINDOW = 256  # 16 ms: shorter than Whisper's, so that edges are sharp
_BANDS = 16


class Sound(NamedTuple):
    """Each has a value for every instant between cells, from the start to the end. All but the last are decibels."""

    level: Tensor  # against the loud parts of the recording
    above_noise: Tensor
    change: Tensor  # [2, instants]: how far the spectrum moves within 20 ms and within 40 ms
    audible: Tensor  # whether it is more than digital silence

    @property
    def cells(self) -> int:
        return len(self.level) - 1

    @property
    def loud(self) -> Tensor:
        """For each cell, whether it might be speech."""
        return (self.audible & (self.above_noise > 10) & (self.level > -30))[1:]


def listen(samples: Tensor) -> Sound:
    """Nothing here depends on how loud the recording is."""
    window = torch.hann_window(_WINDOW, device=samples.device)
    power = torch.stft(samples, N_FFT, HOP_LENGTH, _WINDOW, window, return_complex=True).abs().square()
    bands = (mel_filters(samples.device, 80) @ power).unflatten(0, (_BANDS, -1)).mean(1) + 1e-20
    total = bands.sum(0)
    live = total >= 1e-7 * total.max()  # digital silence is neither speech nor the room's noise
    loud = total[live].quantile(0.97)
    bands += 1e-6 * loud
    noise = bands[:, live].quantile(0.1, dim=1, keepdim=True)

    spectrum = F.pad(10 * (bands + noise).log10(), (2, 2), "replicate")
    moves = (spectrum[:, 3:-1] - spectrum[:, 1:-3], spectrum[:, 4:] - spectrum[:, :-4])
    return Sound(
        level=10 * (total / loud).clamp(min=1e-6).log10(),
        above_noise=10 * (bands / noise).mean(0).clamp(min=0.5).log10(),
        change=torch.stack(moves).square().mean(1).sqrt(),
        audible=live & (total > 1e-15),
    )
