"""Sound files in, samples out, on the clock of a player."""

import contextlib
import io
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from . import containers

RATE = 16000  # Whisper's
SUFFIXES = (  # of the files in a folder that are taken for recordings
    *(".wav", ".flac", ".aif", ".aiff", ".sph", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".wma"),
    *(".mp4", ".webm", ".mkv", ".mov"),
)
_MOST_HOURS = 24
_JITTER = 0.03  # seconds by which a timestamp may miss the count of samples
_RESTART = 1.0  # a clock that goes back further has begun again, as in joined files
_MISSING = 0.2  # seconds of the stated length without which a file is cut off
_STATE_THEIR_LENGTH = {"aiff", "flac", "mov", "nistsphere"}


def check_length(name: str, seconds: float) -> None:
    if seconds > _MOST_HOURS * 3600:
        raise ValueError(f"{name} lasts {seconds / 3600:.4g} hours, and the limit is {_MOST_HOURS}; cut it into parts")


class _Track:
    """The sound that a player would play, as frames and the silences before them."""

    def __init__(self, container: Any, name: str) -> None:
        import av

        if not container.streams.audio:
            raise ValueError(f"{name} has no sound track")
        self._container, self._name = container, name
        self._stream = max(container.streams.audio, key=lambda each: bool(each.disposition & each.disposition.default))
        self._origin, self._stated = ((each or 0) / av.time_base for each in (container.start_time, container.duration))
        kind = container.format.name.split(",")[0]
        self._exact = kind in _STATE_THEIR_LENGTH
        if self._exact or kind in ("wav", "ogg", "matroska") or (kind == "mp3" and self._origin > 0):  # no wild guess
            check_length(name, self._stated)
        self._reached, self.damaged = 0.0, 0

    def _frames(self) -> Iterator[Any]:
        import av

        failed = 0  # a tag at the end of a file is no damage
        for packet in self._container.demux():
            if packet.pts is not None:  # of any stream, as the picture may outlast the sound
                length = packet.duration * float(packet.time_base) if packet.duration else 2 * (packet.size > 0)
                self._reached = max(self._reached, packet.pts * float(packet.time_base) + length)
            if packet.stream is self._stream:
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    failed += 1
                else:
                    self.damaged, failed = self.damaged + failed * (packet.size > 0), 0
                    yield from frames

    def timed(self) -> Iterator[tuple[float, Any]]:
        """Each frame, after the time at which its unbroken run began."""
        origin, began, clock = self._origin, 0.0, 0.0
        for frame in self._frames():
            late = 0 if frame.time is None else frame.time - origin - clock
            jitter = max(_JITTER, 2048 / frame.sample_rate * (self._stream.codec_context.name == "vorbis"))
            if late < -_RESTART:
                origin += late
            elif late < -max(jitter, frame.samples / frame.sample_rate):
                continue
            elif late > jitter:
                began = clock = clock + late
            check_length(self._name, clock := clock + frame.samples / frame.sample_rate)
            yield began, frame
        if self._exact and self._reached < self._stated - _MISSING:
            raise ValueError(f"{self._name} is cut off: it ends after {self._reached:.1f} of its {self._stated:.1f} s")


def _append(samples: bytearray, track: _Track, rate: int) -> None:
    import av

    def kind(timed: tuple[float, Any]) -> tuple[float, str, str, int]:
        return timed[0], timed[1].format.name, timed[1].layout.name, timed[1].sample_rate

    before = len(samples)
    for (began, *_), run in itertools.groupby(track.timed(), kind):
        samples += bytes(max(before + 4 * round(began * rate) - len(samples), 0))
        resampler = av.AudioResampler("flt", rate=rate)  # it serves one format, and a stream may change its own
        for _, frame in itertools.chain(run, [(began, None)]):  # None flushes it
            for piece in resampler.resample(frame):
                samples += piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1).data


def decode(file: BinaryIO, name: str, rate: int = RATE) -> np.ndarray:
    """`name` is for messages."""
    import av

    if not file.seek(0, os.SEEK_END):
        raise ValueError(f"{name} cannot be read as audio (it is empty)")
    if containers.is_cut_off(file):
        raise ValueError(f"{name} is cut off: it ends before the sound that it announces")
    samples, damaged = bytearray(), 0  # it grows in place, where joining pieces would need twice the memory
    links = containers.links(file)
    # Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it is told to ignore that.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        for start, stop in itertools.pairwise([0, *links, file.seek(0, os.SEEK_END)]):
            file.seek(start)
            part = io.BytesIO(file.read(stop - start)) if links else file
            # Given an open file and no protocol, FFmpeg can neither take its name for an address nor follow a playlist.
            with av.open(part, "r", options={"protocol_whitelist": "none"}, **lenient) as container:
                _append(samples, track := _Track(container, name), rate)
            damaged += track.damaged
            check_length(name, len(samples) / 4 / rate)
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"{name} cannot be read as audio ({error.strerror}); it may be cut off or damaged") from error
    if not samples:
        raise ValueError(f"{name} cannot be read as audio (it holds no samples)")
    if damaged:
        warnings.warn(f"workbench: {name} has {damaged} damaged packets, which are skipped", RuntimeWarning, 3)
    return np.frombuffer(samples, np.float32)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A local file. A pipe or a device might never end."""
    place = Path(path).expanduser()
    if "://" in os.fspath(path) and not place.exists():
        raise FileNotFoundError(f"{path} is an address, and only local files are opened")
    if place.exists() and not place.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device, and not a file")
    with place.open("rb") as file:
        yield file


def load_audio(path: str | os.PathLike[str], rate: int = RATE) -> np.ndarray:
    """The sound of a local file as float32 samples at `rate`, with its channels averaged.

    Sample n is what a player plays at n / rate: a late start, or a hole in the timestamps, is silence.
    """
    if isinstance(rate, bool) or not isinstance(rate, Integral) or rate <= 0:
        raise ValueError(f"rate must be a positive whole number of samples a second, got {rate!r}")
    with opened(path) as file:
        return decode(file, os.fspath(path), int(rate))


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
