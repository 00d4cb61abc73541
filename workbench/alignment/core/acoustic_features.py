"""What the signal itself says about where words begin and end, every 10 ms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

CELL = 0.01  # seconds
_WINDOW = 256  # 16 ms: shorter than Whisper's, so that edges are sharp
_BANDS = 16


class Sound(NamedTuple):
    """Each has a value for every instant between cells, from the start to the end. The first three are decibels."""

    level: Tensor  # against the loud parts of the recording
    above_noise: Tensor
    change: Tensor  # [2, instants]: how far the spectrum moves within 20 ms and within 40 ms
    audible: Tensor  # whether it is more than digital silence
    loud: Tensor  # whether it is near the level of the speech

    @property
    def cells(self) -> int:
        return len(self.level) - 1


def listen(samples: Tensor, lengths: Sequence[int]) -> list[Sound]:
    """For windows [batch, samples] with zeros after their `lengths`. Nothing here depends on how loud they are."""
    counts = [length // HOP_LENGTH + 1 for length in lengths]
    last = torch.tensor(counts, device=samples.device)[:, None] - 1
    window = torch.hann_window(_WINDOW, device=samples.device)
    samples = F.pad(samples[:, : max(lengths)], (0, N_FFT))
    power = torch.stft(samples, N_FFT, HOP_LENGTH, _WINDOW, window, return_complex=True).abs().square()
    bands = (mel_filters(samples.device, 80) @ power).unflatten(1, (_BANDS, -1)).mean(2) + 1e-20
    instants = torch.arange(bands.shape[2], device=samples.device)
    bands = bands.gather(2, instants.minimum(last)[:, None].expand_as(bands))  # the last instant goes on
    total = bands.sum(1)
    live = (total >= 1e-7 * total.amax(1, keepdim=True)) & (instants <= last)  # digital silence is no room's noise
    loud = total.where(live, torch.nan).nanquantile(0.97, dim=1, keepdim=True)
    bands += 1e-6 * loud[:, None]
    noise = bands.where(live[:, None], torch.nan).nanquantile(0.1, dim=2, keepdim=True)

    spectrum = F.pad(10 * (bands + noise).log10(), (2, 2), "replicate")
    moves = (spectrum[..., 3:-1] - spectrum[..., 1:-3], spectrum[..., 4:] - spectrum[..., :-4])
    level = 10 * (total / loud).clamp(min=1e-6).log10()
    above_noise = 10 * (bands / noise).mean(1).clamp(min=0.5).log10()
    audible = live & (total > 1e-15)
    speech = audible & (above_noise > 10) & (level > -30)
    parts = (level, above_noise, torch.stack(moves, 1).square().mean(2).sqrt(), audible, speech)
    return [Sound(*(part[index, ..., :count] for part in parts)) for index, count in enumerate(counts)]
