"""Encodes a recording's windows in batches, so that memory does not grow with its length."""

import contextlib
import tempfile
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, N_SAMPLES, mel_filters

from ... import runtime
from .acoustic_features import AcousticFeatures, compute_features
from .cross_attention import TeacherForcer, detect_language, encode

_ENCODER_BATCH = 8  # on a GPU. cuDNN builds plans for each batch size, so we use few sizes
_MAX_BYTES_IN_MEMORY, _MAX_BYTES_ON_GPU = 8 << 20, 256 << 20  # bytes of encoded windows


class Window(NamedTuple):
    """A range of the recording's samples, at most 30 s long."""

    start: int
    stop: int


def _spectrograms(samples: Tensor, bands: int) -> Tensor:
    """Whisper's log-mel input. Its own function would clamp a whole batch relative to the loudest window."""
    window = torch.hann_window(N_FFT, device=samples.device)
    power = torch.stft(samples, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1].abs().square()
    levels = (mel_filters(samples.device, bands) @ power).clamp(min=1e-10).log10()
    return levels.maximum(levels.amax((1, 2), keepdim=True) - 8) / 4 + 1


class Recording:
    """Caches encoder outputs, because each window is used twice: to transcribe it, and then to align it.

    A GPU caches a fixed amount, and re-encodes the rest. On a CPU that would add a third to the time, so the cache
    spills to a temporary file.
    """

    def __init__(self, model: whisper.Whisper, samples: Tensor) -> None:
        self.model, self.samples = model, samples
        self._on_gpu = model.device.type == "cuda"
        self._native_gpu = self._on_gpu and not runtime.under_zluda(model.device)  # ZLUDA may have no cuFFT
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
        """The windows whose KV caches fit a memory budget. It ignores free memory, so that results are reproducible."""
        dims = self.model.dims
        each = 2 * dims.n_text_layer * (dims.n_audio_ctx + dims.n_text_ctx) * dims.n_text_state * 4 + (20 << 20)
        if self._native_gpu:
            budget = torch.cuda.get_device_properties(self.model.device).total_memory // 12
            return max(1, min(max_on_gpu, budget // each))
        return max(1, min(max_on_cpu, (1 << 30) // each))

    def _padded(self, windows: Sequence[Window]) -> Tensor:
        """Pad the samples with silence. Zero-padding the log-mel spectrogram would look like loud noise."""
        padded = self.samples.new_zeros(
            len(windows), N_SAMPLES, device=self.model.device if self._native_gpu else "cpu"
        )
        for row, (start, stop) in zip(padded, windows, strict=True):
            row[: stop - start] = self.samples[start:stop]
        return padded

    def is_silent(self, window: Window) -> bool:
        """Whether it is digital silence, on which Whisper hallucinates."""
        part = self.samples[window.start : window.stop].numpy()
        return not (part[::1009].any() or part.any())

    def acoustic_features(self, windows: Sequence[Window]) -> list[AcousticFeatures]:
        found = compute_features(self._padded(windows), [stop - start for start, stop in windows])
        device = self.model.device
        return found if self._native_gpu else [AcousticFeatures(*(part.to(device) for part in each)) for each in found]

    def _encode(self, windows: Sequence[Window]) -> Tensor:
        mels = _spectrograms(self._padded(windows), self.model.dims.n_mels)
        return encode(self.model, mels.half() if self._on_gpu else mels)

    def _encode_with_disk_cache(self, window: Window) -> Tensor:
        if window in self._offsets:
            encoded = torch.empty(1, self.model.dims.n_audio_ctx, self.model.dims.n_audio_state, dtype=torch.float16)
            self._file.seek(self._offsets[window])
            self._file.readinto(encoded.numpy().data)
            return encoded.to(self.model.device).float()
        encoded = self._encode([window])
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
        if not self._on_gpu:
            return torch.cat([self._encode_with_disk_cache(window) for window in windows])
        new, found = [window for window in windows if window not in self._gpu_cache], dict(self._gpu_cache)
        for start in range(0, len(new), _ENCODER_BATCH):
            encoded = self._encode(some := new[start : start + _ENCODER_BATCH])
            found.update(zip(some, encoded, strict=True))
            if (len(self._gpu_cache) + len(some)) * encoded[0].nbytes <= _MAX_BYTES_ON_GPU:
                self._gpu_cache.update(zip(some, encoded, strict=True))
        return torch.stack([found[window] for window in windows])

    def language(self, windows: Sequence[Window]) -> str:
        """Detect it from windows spread over the recording, because the first may be music."""
        count = min(len(windows), self.batch_size(5, 5))
        spread = [windows[(2 * index + 1) * len(windows) // (2 * count)] for index in range(count)]
        return detect_language(self.model, self.encoder_output(spread))

    def teacher_forcer(self, windows: Sequence[Window], language: str | None) -> TeacherForcer:
        frames = [(window.stop - window.start) // (2 * HOP_LENGTH) + 1 for window in windows]
        return TeacherForcer(self.model, self.encoder_output(windows), frames, language)

    @property
    def whole(self) -> Window:
        return Window(0, len(self.samples))
