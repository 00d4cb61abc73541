"""Sound files in, samples out."""

import itertools
import os
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

RATE = 16000  # Whisper's
_SHORTEST, _LONGEST = 0.1, 30  # seconds


def _pieces(frames: Iterator[Any], rate: int) -> Iterator[np.ndarray]:
    import av

    # A resampler serves one format, and a stream may change its own part-way.
    for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(alike, [None]):  # None flushes it
            for piece in resampler.resample(frame):
                yield piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1)


def load_audio(path: str | os.PathLike[str], rate: int = RATE) -> np.ndarray:
    """The first sound track of a local file as float32 samples at `rate`, with its channels averaged."""
    import av

    if isinstance(rate, bool) or not isinstance(rate, Integral) or rate <= 0:
        raise ValueError(f"rate must be a positive whole number of samples a second, got {rate!r}")
    try:
        # Given an open file and no protocol, FFmpeg can neither take the name for an address nor follow a playlist.
        with (
            Path(path).expanduser().open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise ValueError(f"{path} has no sound track")
            pieces = list(_pieces(container.decode(audio=0), int(rate)))
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read as audio ({error.strerror})") from error
    return np.concatenate(pieces) if pieces else np.zeros(0, np.float32)


def window_of(audio: str | os.PathLike[str] | np.ndarray | Tensor) -> Tensor:
    """A file or samples as one checked window for Whisper: float32, on the CPU."""
    name = "audio"
    if isinstance(audio, str | os.PathLike):
        name, audio = os.fspath(audio), load_audio(audio)
    if isinstance(audio, np.ndarray) and audio.dtype.kind == "f":
        audio = torch.from_numpy(audio.astype(np.float32))
    if not isinstance(audio, Tensor) or not audio.is_floating_point():
        found = getattr(audio, "dtype", type(audio).__name__)
        raise TypeError(f"audio must be a path, or an array of floats between -1 and 1, got {found}")
    if audio.ndim != 1:
        raise ValueError(f"audio must be one channel of shape [samples], got {list(audio.shape)}")
    samples, seconds = audio.detach().to("cpu", torch.float32), len(audio) / RATE
    if seconds < _SHORTEST:
        raise ValueError(f"{name} lasts {1000 * seconds:.0f} ms, which is too short for a word")
    if seconds > _LONGEST:
        raise ValueError(f"{name} lasts {seconds:.5g} s at 16 kHz, and the limit is {_LONGEST} s; cut it into parts")
    if not samples.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    if (peak := samples.abs().max().item()) > 100:
        raise ValueError(
            f"{name} reaches {peak:.5g}, and samples must be between -1 and 1; divide 16-bit ones by 32768"
        )
    return samples
