"""Checks the audio that `align` is given."""

import math
import os
import warnings

import numpy as np
import torch
from torch import Tensor

from .audio import RATE, check_length, load_audio

Audio = str | os.PathLike[str] | np.ndarray | Tensor
SHORTEST = 0.1  # seconds


def samples_of(audio: Audio, name: str = "audio") -> Tensor:
    """As float32 on the CPU. Samples that are so already are not copied."""
    if isinstance(audio, str | os.PathLike):
        name, audio = os.fspath(audio), load_audio(audio)
    floats = isinstance(audio, Tensor) and audio.is_floating_point()
    if not floats and not (isinstance(audio, np.ndarray) and audio.dtype.kind == "f"):
        found = getattr(audio, "dtype", type(audio).__name__)
        raise TypeError(f"audio must be a path, or an array of floats between -1 and 1, got {found}")
    if audio.ndim != 1:
        raise ValueError(f"audio must be one channel of shape [samples], got {list(audio.shape)}")
    check_length(name, seconds := len(audio) / RATE)
    if seconds < SHORTEST:
        raise ValueError(f"{name} lasts {1000 * seconds:.0f} ms, which is too short for a word")
    if isinstance(audio, np.ndarray):
        with warnings.catch_warnings(action="ignore"):  # that it is read-only, as a mapped file is
            audio = torch.from_numpy(np.ascontiguousarray(audio, np.float32))
    samples = audio.detach().to("cpu", torch.float32).contiguous()
    if not math.isfinite(peak := torch.stack(samples.aminmax()).abs().max().item()):
        raise ValueError(f"{name} holds NaN or infinity")
    if peak > 100:
        raise ValueError(
            f"{name} reaches {peak:.5g}, and samples must be between -1 and 1; divide 16-bit ones by 32768"
        )
    return samples
