"""Acoustic cues for word boundaries, on a grid of 10 ms steps: level, signal-to-noise ratio and spectral change."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

STEP_SECONDS = 0.01
_WINDOW = 256  # 16 ms: shorter than Whisper's, so that edges are sharp
_BANDS = 16


class AcousticFeatures(NamedTuple):
    """Each has a value at every step boundary, including the start and the end. The first three are in decibels."""

    level: Tensor  # relative to the window's loud parts
    above_noise: Tensor
    change: Tensor  # [2, steps + 1]: the spectral change over 20 ms and over 40 ms
    audible: Tensor  # whether it is more than digital silence
    is_speech: Tensor  # whether it is near the level of the speech

    @property
    def steps(self) -> int:
        return len(self.level) - 1


def compute_features(samples: Tensor, lengths: Sequence[int]) -> list[AcousticFeatures]:
    """`samples` is [batch, samples], zero-padded after `lengths`. The features do not depend on the overall gain."""
    counts = [length // HOP_LENGTH + 1 for length in lengths]
    last = torch.tensor(counts, device=samples.device)[:, None] - 1
    window = torch.hann_window(_WINDOW, device=samples.device)
    samples = F.pad(samples[:, : max(lengths)], (0, N_FFT))
    power = torch.stft(samples, N_FFT, HOP_LENGTH, _WINDOW, window, return_complex=True).abs().square()
    bands = (mel_filters(samples.device, 80) @ power).unflatten(1, (_BANDS, -1)).mean(2) + 1e-20
    instants = torch.arange(bands.shape[2], device=samples.device)
    bands = bands.gather(2, instants.minimum(last)[:, None].expand_as(bands))  # replicate each window's last frame
    total = bands.sum(1)
    # digital silence must not lower the noise floor
    live = (total >= 1e-7 * total.amax(1, keepdim=True)) & (instants <= last)
    speech_power = total.where(live, torch.nan).nanquantile(0.97, dim=1, keepdim=True)
    bands += 1e-6 * speech_power[:, None]
    noise = bands.where(live[:, None], torch.nan).nanquantile(0.1, dim=2, keepdim=True)

    spectrum = F.pad(10 * (bands + noise).log10(), (2, 2), "replicate")
    moves = (spectrum[..., 3:-1] - spectrum[..., 1:-3], spectrum[..., 4:] - spectrum[..., :-4])
    level = 10 * (total / speech_power).clamp(min=1e-6).log10()
    above_noise = 10 * (bands / noise).mean(1).clamp(min=0.5).log10()
    audible = live & (total > 1e-15)
    speech = audible & (above_noise > 10) & (level > -30)
    parts = (level, above_noise, torch.stack(moves, 1).square().mean(2).sqrt(), audible, speech)
    return [AcousticFeatures(*(part[index, ..., :count] for part in parts)) for index, count in enumerate(counts)]
