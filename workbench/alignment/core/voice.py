"""Detects voice activity, with a linear probe on Whisper's encoder output.

The level of a signal cannot tell a voice from a band or from loud noise, but the encoder can. The probe is fitted on a
model's first use, to the shipped speech mixed with synthetic music and noise. So it serves any model.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_SAMPLES

from ...io.audio import RATE
from ...io.package_data import CLIP, read_wave
from .encoder import encode_samples, once_per_model

_SPEECH = slice(3200, 108_000)  # the samples of the shipped clip that have no pause
_SCENE = 5 * RATE  # the synthetic background changes after this many samples
_RIDGE = 1.0  # the ridge penalty, relative to the mean variance


class VoiceProbe(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        """Return the log-odds [..., frames] of a voice in `features` [..., frames, width]."""
        return features.float() @ self.weight.to(features.device) + self.bias.to(features.device)


def synthetic_noise(random: np.random.Generator, length: int) -> np.ndarray:
    """Return noise [length] of unit power, with a random colour between white and brown."""
    spectrum = np.fft.rfft(random.normal(size=length))
    noise = np.fft.irfft(spectrum / (np.arange(len(spectrum)) + length / 300) ** random.uniform(0, 1), length)
    return noise / noise.std()


def synthetic_music(random: np.random.Generator, length: int) -> np.ndarray:
    """Return music [length] of unit power: a drum, and three instruments that play random notes."""
    music = 3 * synthetic_noise(random, length) * np.exp(-(np.arange(length) % random.integers(3000, 8000)) / 500)
    for _ in range(3):
        time = np.arange(random.choice([2000, 4000, 8000, 16000]), dtype=np.float32) / RATE
        semitones = random.integers(30) + random.integers(14, size=(length // len(time) + 1, 1))
        phase, slope = (2 * np.pi * 55 * 2 ** (semitones / 12)).astype(np.float32) * time, random.uniform(0.5, 2)
        notes = sum(np.sin(overtone * phase) / overtone**slope for overtone in range(1, 9))
        part = np.ravel(notes * np.exp(-random.uniform(0, 8) * time))[:length]
        music += part / part.std()
    return music / music.std()


def sung(speech: np.ndarray, stretch: float, pitch: float) -> np.ndarray:
    """Imitate singing: make the speech `stretch` times as long and `pitch` times as high, with a phase vocoder."""
    window = torch.hann_window(512, dtype=torch.float64)
    frames = torch.stft(torch.from_numpy(speech).double(), 512, window=window, return_complex=True)
    at = torch.arange(0, frames.shape[1] - 1, 1 / (stretch * pitch)).long().clamp(max=frames.shape[1] - 2)
    phases = (frames[:, at + 1] * frames[:, at].conj()).angle().cumsum(1) + frames[:, :1].angle()
    slow = torch.istft(torch.polar(frames[:, at].abs(), phases), 512, window=window).numpy()
    return np.interp(np.arange(0, len(slow), pitch), np.arange(len(slow)), slow)


@functools.cache
def _training_data() -> tuple[Tensor, Tensor]:
    """Return two windows of samples [2, 30 s], and whether each of their encoder frames [2 * frames] has a voice.

    One window has a voice exactly where the other has none, so that the probe cannot learn positions. More windows do
    not improve the probe.
    """
    random, speech = np.random.default_rng(0), read_wave(CLIP)[_SPEECH]
    samples, voiced = np.zeros((2, N_SAMPLES)), np.zeros((2, N_SAMPLES), bool)
    cuts = np.unique(np.append(0, random.uniform(0.4, 2.5, 80).cumsum() * RATE).clip(max=N_SAMPLES).astype(int))
    for window, start, stop in zip(itertools.cycle((0, 1)), cuts, cuts[1:], strict=False):
        phrase = speech[random.integers(len(speech) - 3 * RATE) :][: 3 * RATE]
        if random.random() < 0.5:
            phrase = sung(phrase[: 3 * RATE // 2], random.uniform(2, 5), random.uniform(1, 1.4))
        samples[window, start:stop], voiced[window, start:stop] = phrase[: stop - start] / phrase.std(), True
    for at, scene in enumerate(samples.reshape(-1, _SCENE)):
        quietest = (10, 10, 50)[at % 3]  # dB below the voice
        background = (synthetic_noise if at % 3 == 2 else synthetic_music)(random, _SCENE)
        scene += background * 10 ** (-random.uniform(-2, quietest) / 20)
    return torch.from_numpy(0.05 * samples).float(), torch.from_numpy(voiced.ravel()[:: 2 * HOP_LENGTH].copy())


@once_per_model
def probe_for(model: whisper.Whisper) -> VoiceProbe:
    """Fit the model's voice probe, by regularised linear discriminant analysis."""
    samples, voiced = _training_data()
    features = torch.cat([encode_samples(model, window[None])[0] for window in samples]).cpu().double()
    means = torch.stack([features[~voiced].mean(0), features[voiced].mean(0)])
    centred = features - means[voiced.long()]
    covariance = centred.T @ centred / len(centred)
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
    weight = torch.linalg.solve(covariance, means[1] - means[0])
    weight /= ((means[1] - means[0]) @ weight / 8).clamp(min=1e-12)  # the two means score −4 and 4 in any model
    return VoiceProbe(weight.float(), -(means.mean(0) @ weight).float())
