"""Encodes a recording's windows in batches, so that memory does not grow with its length."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_SAMPLES

from ... import runtime
from .acoustic_features import AcousticFeatures, compute_features, voice_at_steps
from .cross_attention import TeacherForcer, detect_language
from .encoder import FRAME_SECONDS, encode_samples, fft_device
from .voice import VoiceProbe, probe_for

_ENCODER_BATCH = 8  # windows at a time on a GPU. cuDNN builds plans for each batch size, so we use few sizes
_LANGUAGE_SECONDS = 60  # language detection stops reading windows once it has this many seconds of speech
_MAX_BYTES_IN_MEMORY, _MAX_BYTES_ON_GPU = 8 << 20, 256 << 20  # bytes of encoded windows


class Window(NamedTuple):
    """A window is a range of the recording's samples, at most 30 s long."""

    start: int
    stop: int

    @property
    def frames(self) -> int:
        return min((self.stop - self.start) // (2 * HOP_LENGTH) + 1, N_SAMPLES // (2 * HOP_LENGTH))


class Recording:
    """Caches encoder outputs, because each window is used twice: to transcribe it, and then to align it.

    A GPU caches a fixed amount, and re-encodes the rest. On a CPU that would add a third to the time, so the cache
    spills to a temporary file.
    """

    def __init__(self, model: whisper.Whisper, samples: Tensor) -> None:
        self.model, self.samples = model, samples
        self._on_gpu = model.device.type == "cuda"
        self._native_gpu = fft_device(model).type == "cuda"
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115 (this object is the context)
        self._offsets: dict[Window, int] = {}
        self._can_spill = True
        self._gpu_cache: dict[Window, Tensor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()

    def batch_size(self, max_on_cpu: int, max_on_gpu: int) -> int:
        """Return how many windows' KV caches fit a memory budget.

        The budget ignores how much memory is free, so that results are reproducible.
        """
        dims = self.model.dims
        each = 2 * dims.n_text_layer * (dims.n_audio_ctx + dims.n_text_ctx) * dims.n_text_state * 4 + (20 << 20)
        if self._native_gpu:
            budget = torch.cuda.get_device_properties(self.model.device).total_memory // 12
            return max(1, min(max_on_gpu, budget // each))
        return max(1, min(max_on_cpu, (1 << 30) // each))

    def _padded(self, windows: Sequence[Window]) -> Tensor:
        """Return the windows' samples padded with silence, as [windows, 30 s].

        Zero-padding the log-mel spectrogram instead would look like loud noise.
        """
        padded = self.samples.new_zeros(len(windows), N_SAMPLES, device=fft_device(self.model))
        for row, (start, stop) in zip(padded, windows, strict=True):
            row[: stop - start] = self.samples[start:stop]
        return padded

    def is_silent(self, window: Window) -> bool:
        """Return whether the window is digital silence, on which Whisper hallucinates."""
        part = self.samples[window.start : window.stop].numpy()
        return not (part[::1009].any() or part.any())

    @functools.cached_property
    def _probe(self) -> VoiceProbe:
        return probe_for(self.model)

    def encode(self, windows: Sequence[Window]) -> Tensor:
        """Encode the windows to [windows, frames, width] without the cache, for windows that are needed only once."""
        size = _ENCODER_BATCH if self._on_gpu else 1
        batches = (windows[start : start + size] for start in range(0, len(windows), size))
        return torch.cat([encode_samples(self.model, self._padded(batch)) for batch in batches])

    def _encode_with_disk_cache(self, window: Window) -> Tensor:
        if window in self._offsets:
            encoded = torch.empty(1, self.model.dims.n_audio_ctx, self.model.dims.n_audio_state, dtype=torch.float16)
            self._file.seek(self._offsets[window])
            self._file.readinto(encoded.numpy().data)
            return encoded.to(self.model.device).float()
        encoded = self.encode([window])
        if self._can_spill:
            try:
                offset = self._file.seek(0, 2)
                self._file.write(encoded.to("cpu", torch.float16).contiguous().numpy().data)
                self._file.flush()
                self._offsets[window] = offset
            except OSError as error:
                self._can_spill, self._offsets = False, {}
                runtime.warn_once(f"align encodes each window twice, as it cannot write a temporary file ({error})")
        return encoded

    def encoder_output(self, windows: Sequence[Window]) -> Tensor:
        """Return the windows' encoder output [windows, frames, width], from the cache where possible."""
        if not self._on_gpu:
            return torch.cat([self._encode_with_disk_cache(window) for window in windows])
        new, found = [window for window in windows if window not in self._gpu_cache], dict(self._gpu_cache)
        for start in range(0, len(new), _ENCODER_BATCH):
            encoded = self.encode(some := new[start : start + _ENCODER_BATCH])
            found.update(zip(some, encoded, strict=True))
            if (len(self._gpu_cache) + len(some)) * encoded[0].nbytes <= _MAX_BYTES_ON_GPU:
                self._gpu_cache.update(zip(some, encoded, strict=True))
        return torch.stack([found[window] for window in windows])

    def language(self, windows: Sequence[Window]) -> str:
        """Detect the language from the windows with the most speech, because on music Whisper guesses any language."""
        # Step by the golden ratio, so that the first few windows are spread over the whole recording.
        order = [windows[at] for at in sorted(range(len(windows)), key=lambda at: (0.5 + 0.618 * at) % 1)]
        size, best = self.batch_size(3, _ENCODER_BATCH), list[tuple[float, Tensor]]()
        for start in range(0, len(order), size):
            encoded = self.encoder_output(some := order[start : start + size])
            for window, own, voiced in zip(some, encoded, (self._probe(encoded) > 2).cpu(), strict=True):
                best.append((FRAME_SECONDS * voiced[: window.frames].sum().item(), own))
            best = sorted(best, key=lambda each: -each[0])[: self.batch_size(5, 5)]
            if (seconds := sum(each[0] for each in best)) >= _LANGUAGE_SECONDS or (start > 10 and seconds >= 20):
                break
        weights = [(1 + seconds) ** 2 for seconds, _ in best]
        return detect_language(self.model, torch.stack([own for _, own in best]), weights)

    def voice(self, windows: Sequence[Window]) -> list[Tensor]:
        """Return, for each window, the probability [steps] of a voice."""
        found = voice_at_steps(self._probe(self.encoder_output(windows))).cpu()
        return [own[: (window.stop - window.start) // HOP_LENGTH] for window, own in zip(windows, found, strict=True)]

    def prepare(self, windows: Sequence[Window], language: str | None) -> tuple[TeacherForcer, list[AcousticFeatures]]:
        """Return a teacher forcer and the acoustic cues for the windows. Neither depends on their text."""
        forcer = TeacherForcer(
            self.model, encoded := self.encoder_output(windows), [w.frames for w in windows], language
        )
        lengths = [stop - start for start, stop in windows]
        return forcer, compute_features(self._padded(windows), lengths, encoded, self._probe(encoded))

    @property
    def whole(self) -> Window:
        return Window(0, len(self.samples))
