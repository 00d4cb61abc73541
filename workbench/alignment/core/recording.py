"""A recording as Whisper meets it: in windows, a batch at a time, so that memory does not grow with its length."""

import contextlib
import tempfile
from collections.abc import Sequence
from typing import Self

import torch
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, N_SAMPLES, mel_filters

from ... import runtime
from ..longform.windows import Window
from .acoustic_features import Sound, listen
from .cross_attention import Reader, encoded, likeliest_language

_ENCODED_AT_ONCE = 8  # on a GPU. cuDNN plans each batch size anew, so there should be few
_IN_MEMORY, _ON_THE_GPU = 8 << 20, 256 << 20  # bytes of encoded windows


def _spectrograms(samples: Tensor, bands: int) -> Tensor:
    """Whisper's input. Its own function would take the floor of a whole batch from the loudest window."""
    window = torch.hann_window(N_FFT, device=samples.device)
    power = torch.stft(samples, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1].abs().square()
    levels = (mel_filters(samples.device, bands) @ power).clamp(min=1e-10).log10()
    return levels.maximum(levels.amax((1, 2), keepdim=True) - 8) / 4 + 1


class Recording:
    """Each window is used twice: to hear what is said, and later to place the words.

    A GPU keeps a fixed amount, and encodes the rest again. On a CPU that would add a third to the time, so encoded
    windows wait in a temporary file.
    """

    def __init__(self, model: whisper.Whisper, samples: Tensor) -> None:
        self.model, self.samples = model, samples
        self._on_gpu = model.device.type == "cuda"
        self._has_fft = self._on_gpu and not runtime.under_zluda(model.device)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (this object is the context)
        self._offsets: dict[Window, int] = {}
        self._keeping = True
        self._held: dict[Window, Tensor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # it would try once more to write to a full disk
            self._file.close()

    def batch(self, most_on_cpu: int, most_on_gpu: int) -> int:
        """As many windows as their keys and values leave room for. It depends on nothing that varies between runs."""
        dims = self.model.dims
        each = 2 * dims.n_text_layer * (dims.n_audio_ctx + dims.n_text_ctx) * dims.n_text_state * 4 + (20 << 20)
        if self._has_fft:
            room = torch.cuda.get_device_properties(self.model.device).total_memory // 12
            return max(1, min(most_on_gpu, room // each))
        return max(1, min(most_on_cpu, (1 << 30) // each))

    def _padded(self, windows: Sequence[Window]) -> Tensor:
        """With silence. Zeros after the spectrogram would be a loud noise."""
        padded = self.samples.new_zeros(len(windows), N_SAMPLES, device=self.model.device if self._has_fft else "cpu")
        for row, (start, stop) in zip(padded, windows, strict=True):
            row[: stop - start] = self.samples[start:stop]
        return padded

    def silent(self, window: Window) -> bool:
        """Whisper hears words in digital silence."""
        part = self.samples[window.start : window.stop].numpy()
        return not (part[::1009].any() or part.any())

    def sounds(self, windows: Sequence[Window]) -> list[Sound]:
        found = listen(self._padded(windows), [stop - start for start, stop in windows])
        return found if self._has_fft else [Sound(*(each.to(self.model.device) for each in sound)) for sound in found]

    def _encode(self, windows: Sequence[Window]) -> Tensor:
        mels = _spectrograms(self._padded(windows), self.model.dims.n_mels)
        return encoded(self.model, mels.half() if self._on_gpu else mels)

    def _kept(self, window: Window) -> Tensor:
        if window in self._offsets:
            features = torch.empty(1, self.model.dims.n_audio_ctx, self.model.dims.n_audio_state, dtype=torch.float16)
            self._file.seek(self._offsets[window])
            self._file.readinto(features.numpy().data)
            return features.to(self.model.device).float()
        features = self._encode([window])
        if self._keeping:
            try:
                offset = self._file.seek(0, 2)
                self._file.write(features.to("cpu", torch.float16).contiguous().numpy().data)
                self._file.flush()
                self._offsets[window] = offset
            except OSError as error:
                self._keeping, self._offsets = False, {}
                runtime.say_once(f"align encodes each window twice, as it cannot write a temporary file ({error})")
        return features

    def features(self, windows: Sequence[Window]) -> Tensor:
        if not self._on_gpu:
            return torch.cat([self._kept(window) for window in windows])
        new, found = [window for window in windows if window not in self._held], dict(self._held)
        for start in range(0, len(new), _ENCODED_AT_ONCE):
            features = self._encode(some := new[start : start + _ENCODED_AT_ONCE])
            found.update(zip(some, features, strict=True))
            if (len(self._held) + len(some)) * features[0].nbytes <= _ON_THE_GPU:
                self._held.update(zip(some, features, strict=True))
        return torch.stack([found[window] for window in windows])

    def language(self, windows: Sequence[Window]) -> str:
        """From windows all through it, as the first may be music."""
        count = min(len(windows), self.batch(5, 5))
        spread = [windows[(2 * index + 1) * len(windows) // (2 * count)] for index in range(count)]
        return likeliest_language(self.model, self.features(spread))

    def reader(self, windows: Sequence[Window], language: str | None) -> Reader:
        frames = [(window.stop - window.start) // (2 * HOP_LENGTH) + 1 for window in windows]
        return Reader(self.model, self.features(windows), frames, language)

    @property
    def whole(self) -> Window:
        return Window(0, len(self.samples))
