"""Computes acoustic cues for word boundaries, on a grid of 10 ms steps: level, voice activity and spectral change."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

from .encoder import frames_to_steps

STEP_SECONDS = 0.01
_WINDOW = 256  # 16 ms: shorter than Whisper's, so that edges are sharp
_BANDS = 16
_VOICE_FRAMES = 5  # the detector's log-odds are averaged over this many frames
_LOUD_IS_VOICE = 0.6  # how much a loud sound in a clean recording reduces the "no voice" cue


class AcousticFeatures(NamedTuple):
    """Holds one window's cues. Each is [steps + 1], with a value at every step boundary, unless its comment differs."""

    level: Tensor  # in dB, relative to the window's loud parts
    change: Tensor  # [2, steps + 1]: the spectral change in dB over 20 ms and over 40 ms
    audible: Tensor  # whether it is more than digital silence
    voice: Tensor  # the probability of a voice
    novelty: Tensor  # how fast the encoder's output changes, as a z-score. Noise disturbs it less than the spectrum
    noisiness: Tensor  # constant over the window: near 0 if the loud parts are far above the noise floor, else near 1
    pause_cues: Tensor  # [3, steps], from 0 to 1: no voice, near the noise floor, and far below the speech level

    @property
    def steps(self) -> int:
        return len(self.level) - 1


def voice_at_steps(log_odds: Tensor) -> Tensor:
    """Turn log-odds [batch, frames] into smoothed probabilities [batch, 2 * frames + 1], one at each step boundary."""
    smooth = F.avg_pool1d(log_odds[:, None], _VOICE_FRAMES, 1, _VOICE_FRAMES // 2, count_include_pad=False)
    return frames_to_steps(smooth[:, 0]).sigmoid()


def _novelty(encoded: Tensor, inside: Tensor) -> Tensor:
    """Return how fast the encoder's output [batch, frames, width] changes at each frame, as z-scores [batch, frames].

    The change is the cosine distance between the frames on either side. `inside` [batch, frames] is False for padding.
    """
    share = inside / inside.sum(1, keepdim=True)
    centred = encoded.float() - share[:, None] @ encoded.float()
    unit = F.normalize(centred, dim=2)
    distance = F.pad(1 - (unit[:, 2:] * unit[:, :-2]).sum(2), (2, 1), "replicate")
    distance = (distance[:, 1:] + distance[:, :-1]) / 2
    distance = distance - (share * distance).sum(1, keepdim=True)
    return distance / (share * distance.square()).sum(1, keepdim=True).sqrt().clamp(min=1e-3)


def _pause_cues(voice: Tensor, above_noise: Tensor, level: Tensor, noisiness: Tensor) -> Tensor:
    """Return the three cues for a pause [batch, 3, steps], from inputs of shape [batch, steps + 1]."""
    steps = voice.shape[1] - 1
    voice, above_noise, level = ((each[:, 1 : steps + 1] + each[:, :steps]) / 2 for each in (voice, above_noise, level))
    near_noise, faint = ((8.5 - above_noise) / 3).sigmoid(), ((-37 - level) / 5).sigmoid()
    # The voice detector is unsure of a hummed "um". In a clean recording, a loud sound is probably the speaker.
    loud = (1 - near_noise) * (1 - faint) * (1 - noisiness[:, :1])
    return torch.stack([(1 - voice) * (1 - _LOUD_IS_VOICE * loud), near_noise, faint], 1)


def compute_features(samples: Tensor, lengths: Sequence[int], encoded: Tensor, voice: Tensor) -> list[AcousticFeatures]:
    """Return the cues of each window in `samples` [batch, samples], which is zero-padded after `lengths`.

    `encoded` is the encoder's output [batch, frames, width], and `voice` the log-odds of a voice [batch, frames].
    """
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
    noisiness = ((20 - above_noise.where(live, torch.nan).nanquantile(0.95, dim=1, keepdim=True)) / 4).sigmoid()
    on_device = (level, above_noise, torch.stack(moves, 1).square().mean(2).sqrt(), audible, noisiness.expand_as(level))
    level, above_noise, change, audible, noisiness = (part.to(encoded.device) for part in on_device)

    inside = 2 * torch.arange(encoded.shape[1], device=encoded.device) <= last.to(encoded.device)
    voice, novelty = voice_at_steps(voice), frames_to_steps(_novelty(encoded, inside))
    voice = voice[:, : audible.shape[1]] * audible[:, : voice.shape[1]]
    parts, cues = (level, change, audible, voice, novelty, noisiness), _pause_cues(voice, above_noise, level, noisiness)
    return [
        AcousticFeatures._make([*(part[index, ..., :count] for part in parts), cues[index, :, : count - 1]])
        for index, count in enumerate(counts)
    ]
