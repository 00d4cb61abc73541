"""Decodes audio files to mono samples on the timeline that a media player would show, and validates audio arguments."""

import contextlib
import datetime
import io
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, overload

import numpy as np
import torch
from torch import Tensor

from . import containers

RATE = 16000  # Whisper's sample rate
SUFFIXES = (  # the files in a folder that count as recordings
    *(".wav", ".flac", ".aif", ".aiff", ".sph", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".aac", ".wma"),
    *(".mp4", ".webm", ".mkv", ".mov"),
)
_MAX_HOURS, _MAX_RATE = 24, 1_536_000
_INVERTED = 0.25  # channels cancel if their mean has less than this share of the power that it has with some flipped
_JITTER = 0.03  # seconds by which a timestamp may disagree with the sample count
_RESTART = 1.0  # timestamps that jump back by more seconds have restarted, as in concatenated files
_TRUNCATION_TOLERANCE = 0.2  # seconds by which a file may fall short of its declared duration
_EXACT_DURATION_FORMATS = {"aiff", "flac", "mov", "nistsphere"}


def check_length(name: str, seconds: float) -> None:
    """Raise a ValueError if a recording of that many seconds is over the limit."""
    if seconds > _MAX_HOURS * 3600:
        hours, rest = divmod(math.ceil(seconds), 3600)
        length = f"{hours} hours" + f" and {rest} s" * bool(rest)
        raise ValueError(f"{name} lasts {length}, and the limit is {_MAX_HOURS} hours; cut it into parts")


@contextlib.contextmanager
def explaining_memory(name: str, seconds: Callable[[], float]) -> Iterator[None]:
    """Turn running out of memory into a MemoryError that gives the recording's length, and what to do about it.

    On a CPU, PyTorch reports a lack of memory as a RuntimeError, so that is caught too.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        length = datetime.timedelta(seconds=round(seconds()))
        raise MemoryError(
            f"there is not enough memory for {name}, which lasts {length} or more. An hour of it takes 0.2 GiB at "
            "16 kHz; cut it into parts, close other programs, or choose a smaller model"
        ) from error


def _check_rate(rate: int) -> int:
    if isinstance(rate, bool) or not isinstance(rate, Integral) or not 0 < rate <= _MAX_RATE:
        raise ValueError(f"rate must be a positive whole number of samples a second, up to {_MAX_RATE}, got {rate!r}")
    return int(rate)


class _Track:
    """Decodes the audio stream that a player would choose from a container, and counts its damaged packets."""

    def __init__(self, container: Any, name: str) -> None:
        import av

        if not container.streams.audio:
            raise ValueError(f"{name} has no sound track")
        self._container, self._name = container, name
        self._stream = max(container.streams.audio, key=lambda each: bool(each.disposition & each.disposition.default))
        self._origin = (container.start_time or 0) / av.time_base
        self.duration = (container.duration or 0) / av.time_base
        kind = container.format.name.split(",")[0]
        self._exact = kind in _EXACT_DURATION_FORMATS
        # Refuse a long file before decoding it, unless its duration is only an estimate.
        if self._exact or kind in ("wav", "ogg", "matroska") or (kind == "mp3" and self._origin > 0):
            check_length(name, self.duration)
        self._reached, self.damaged, self.seconds = 0.0, 0, 0.0
        self._has_clock = kind != "aac"  # FFmpeg invents timestamps for bare AAC, as if its rate never changed
        # FFmpeg skips a damaged part of these formats without an error. They cannot have gaps, so a gap means damage.
        self._gapless = kind in ("flac", "ogg")
        self._stream.codec_context.options = {"err_detect": "crccheck+explode"} if kind == "flac" else {}

    def _frames(self) -> Iterator[Any]:
        import av

        failed = 0  # failures count only if a good packet follows, since a trailing tag also fails to decode
        for packet in self._container.demux():
            if packet.pts is not None:  # from any stream, because the video may outlast the audio
                length = packet.duration * float(packet.time_base) if packet.duration else 2 * (packet.size > 0)
                self._reached = max(self._reached, packet.pts * float(packet.time_base) + length)
            if packet.stream is self._stream:
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    failed += not any(tag in bytes(packet) for tag in (b"ID3", b"TAG"))  # as between joined MP3 files
                else:
                    self.damaged, failed = self.damaged + failed * (packet.size > 0), 0
                    yield from frames

    def timed_frames(self) -> Iterator[tuple[float, Any]]:
        """Yield (run start, frame) pairs. The first is the start time of the frame's gapless run of frames."""
        origin, run_start, clock = self._origin, 0.0, 0.0
        for frame in self._frames():
            drift = 0 if frame.time is None or not self._has_clock else frame.time - origin - clock
            jitter = max(
                0.001 if self._stream.codec_context.name == "flac" else _JITTER,
                2048 / frame.sample_rate * (self._stream.codec_context.name == "vorbis"),
            )
            if drift < -_RESTART:
                origin += drift
            elif drift < -max(jitter, frame.samples / frame.sample_rate):
                continue
            elif drift > jitter:
                run_start = clock = clock + drift
                self.damaged += self._gapless
            check_length(self._name, clock := clock + frame.samples / frame.sample_rate)
            yield run_start, frame
        self.seconds = clock
        self.damaged += self._gapless and self._exact and clock < self.duration - 0.001 and not self.damaged
        if self._exact and self._reached < self.duration - _TRUNCATION_TOLERANCE:
            raise ValueError(f"{self._name} is cut off: it ends after {self._reached:.1f} of its {self.duration:.1f} s")


class _Mixer:
    """Averages channels, and notices whether some cancel the others, as after a cable was wired the wrong way round."""

    def __init__(self, signs: dict[int, np.ndarray]) -> None:
        self._signs, self._products = signs, dict[int, np.ndarray]()  # both keyed by the number of channels

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Return the mean [samples] of `frames` [samples, channels], with each channel multiplied by its sign."""
        if (count := frames.shape[1]) == 1:
            return np.ascontiguousarray(frames[:, 0])
        self._products[count] = self._products.get(count, np.float64(0)) + frames.T @ frames
        return np.mean(frames * self._signs[count] if count in self._signs else frames, axis=1)

    def better_signs(self) -> dict[int, np.ndarray]:
        """Return the sign that each channel needs, by number of channels, for those layouts whose channels cancel."""
        found = {}
        for count, products in self._products.items():
            signs = np.where(products[products.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
            if products.sum() < _INVERTED * (signs @ products @ signs):
                found[count] = signs * signs[0]
        return found


class _Pieces:
    """Yields the frames of a file on one timeline, even if several files were joined end to end to make it."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name, self.damaged = file, name, 0
        self.seconds = 0.0  # the declared duration of the pieces that have been opened so far

    def __iter__(self) -> Iterator[tuple[float, Any]]:
        """Yield (run start, frame) pairs. The first is the start time of the frame's gapless run of frames."""
        import av

        file, name, before, run_start = self._file, self._name, 0.0, 0.0
        offsets = containers.piece_offsets(file)
        # Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it is told to ignore that.
        lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
        for start, stop in itertools.pairwise([0, *offsets, file.seek(0, os.SEEK_END)]):
            file.seek(start)
            if fault := containers.fault(piece := io.BytesIO(file.read(stop - start)) if offsets else file):
                raise ValueError(f"{name} {fault}")
            piece.seek(0)
            # With an open file and no protocols, FFmpeg cannot treat the name as a URL, or follow a playlist.
            with av.open(piece, "r", options={"protocol_whitelist": "none"}, **lenient) as container:
                track = _Track(container, name)
                self.seconds = before + track.duration
                for own_start, frame in track.timed_frames():
                    yield (run_start := before + own_start if own_start else run_start), frame
            self.damaged += track.damaged
            check_length(name, before := before + track.seconds)


def _decode(file: BinaryIO, name: str, rate: int | None, mix: _Mixer) -> tuple[np.ndarray, int, int]:
    """Return the mono samples, their rate, and the number of damaged packets."""
    import av

    def kind(timed_frames: tuple[float, Any]) -> tuple[float, str, str, int]:
        return timed_frames[0], timed_frames[1].format.name, timed_frames[1].layout.name, timed_frames[1].sample_rate

    if not file.seek(0, os.SEEK_END):
        raise ValueError(f"{name} cannot be read as audio (it is empty)")
    samples, pieces = bytearray(), _Pieces(file, name)  # grown in place, as concatenating would double the memory
    try:
        with explaining_memory(name, lambda: max(pieces.seconds, len(samples) / 4 / (rate or RATE))):
            for (run_start, _, _, own_rate), run in itertools.groupby(pieces, kind):
                samples += bytes(max(4 * round(run_start * (rate := rate or own_rate)) - len(samples), 0))
                resampler = av.AudioResampler("flt", rate=rate)  # one per run, because the format may change mid-stream
                for _, frame in itertools.chain(run, [(run_start, None)]):  # None flushes it
                    for part in resampler.resample(frame):
                        samples += mix(part.to_ndarray().reshape(part.samples, -1)).data
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"{name} cannot be read as audio ({error.strerror}); it may be cut off or damaged") from error
    if not samples or not rate:
        raise ValueError(f"{name} cannot be read as audio (it holds no samples)")
    return np.frombuffer(samples, np.float32), rate, pieces.damaged or containers.damaged_ogg_pages(file)


def decode(file: BinaryIO, name: str, rate: int | None = RATE) -> tuple[np.ndarray, int]:
    """Return an open file's mono samples and their rate, which is the file's own if `rate` is None.

    `name` is used in errors and warnings.
    """
    samples, rate, damaged = _decode(file, name, rate, mix := _Mixer({}))
    if signs := mix.better_signs():
        warnings.warn(f"workbench: the channels of {name} cancel, so the inverted ones are flipped", RuntimeWarning, 3)
        del samples
        samples, _, _ = _decode(file, name, rate, _Mixer(signs))
    if damaged:
        warnings.warn(f"workbench: {name} has {damaged} damaged packets, which are skipped", RuntimeWarning, 3)
    return samples, rate


@contextlib.contextmanager
def open_local_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a regular local file. Pipes and devices are rejected, because they might never end."""
    place = Path(path).expanduser()
    if "://" in os.fspath(path) and not place.exists():
        raise FileNotFoundError(f"{path} is an address, and only local files are opened")
    if place.exists() and not place.is_file():
        raise ValueError(f"{path} is a folder, a pipe or a device, and not a file")
    with place.open("rb") as file:
        yield file


@overload
def load_audio(path: str | os.PathLike[str], rate: int = RATE) -> np.ndarray: ...
@overload
def load_audio(path: str | os.PathLike[str], rate: None) -> tuple[np.ndarray, int]: ...
def load_audio(path: str | os.PathLike[str], rate: int | None = RATE) -> np.ndarray | tuple[np.ndarray, int]:
    """Return the sound of a local file as float32 [samples] at `rate`, with its channels averaged.

    Sample n is what a player plays at n / rate: a late start, or a hole in the timestamps, is silence.
    With `rate=None` it keeps the file's own rate, and returns (samples, rate).
    """
    with open_local_file(path) as file:
        found = decode(file, os.fspath(path), None if rate is None else _check_rate(rate))
    return found if rate is None else found[0]


Audio = str | os.PathLike[str] | np.ndarray | Tensor
MIN_SECONDS = 0.1


def as_samples(audio: Audio, name: str = "audio", rate: int = RATE) -> Tensor:
    """Validate a path, or samples at `rate`, and return float32 [samples] at 16 kHz on the CPU.

    The samples are not copied if they already have that form.
    """
    rate = _check_rate(rate)
    if isinstance(audio, str | os.PathLike):  # a file states its own rate
        name, audio, rate = os.fspath(audio), load_audio(audio), RATE
    floats = isinstance(audio, Tensor) and audio.is_floating_point()
    if not floats and not (isinstance(audio, np.ndarray) and audio.dtype.kind == "f"):
        found = getattr(audio, "dtype", type(audio).__name__)
        raise TypeError(f"audio must be a path, or an array of floats between -1 and 1, got {found}")
    if audio.ndim != 1:
        raise ValueError(f"audio must be one channel of shape [samples], got {list(audio.shape)}")
    check_length(name, seconds := len(audio) / rate)
    if seconds < MIN_SECONDS:
        raise ValueError(f"{name} lasts {1000 * len(audio) // rate} ms, which is too short for a word")
    if isinstance(audio, np.ndarray):
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays, such as memory-mapped ones
            audio = torch.from_numpy(np.ascontiguousarray(audio, np.float32))
    samples = audio.detach().to("cpu", torch.float32).contiguous()
    if not math.isfinite(peak := torch.stack(samples.aminmax()).abs().max().item()):
        raise ValueError(f"{name} holds NaN or infinity")
    if peak > 100:
        raise ValueError(f"{name} reaches {peak:.5g}, and must be between -1 and 1; divide 16-bit samples by 32768")
    if rate != RATE:
        from scipy.signal import resample_poly

        samples = torch.from_numpy(resample_poly(samples.numpy(), RATE, rate)[: len(samples) * RATE // rate]).float()
    return samples
