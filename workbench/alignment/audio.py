"""Sound files in, samples out."""

import itertools
import os
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

RATE = 16000  # Whisper's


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
