"""Runs Whisper's encoder on windows of 30 s."""

import functools
import hashlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

from ... import runtime
from .cpu_kernels import our_kernels_for

Fitted = TypeVar("Fitted")
FRAME_SECONDS = 0.02  # the duration of one encoder frame


def fingerprint(model: whisper.Whisper) -> str:
    """Return a hash of the first values of every parameter. Training changes it, but a move or a cast does not."""
    starts = [parameter.detach().flatten()[:16].to(model.device, torch.bfloat16) for parameter in model.parameters()]
    return hashlib.sha256(torch.cat(starts).view(torch.uint8).cpu().numpy().tobytes()).hexdigest()[:16]


def once_per_model(fit: Callable[[whisper.Whisper], Fitted]) -> Callable[[whisper.Whisper], Fitted]:
    """Cache what `fit` returns by the model's fingerprint, so that copies share it and training invalidates it."""
    fitted: dict[str, Fitted] = {}

    @functools.wraps(fit)
    def cached(model: whisper.Whisper) -> Fitted:
        if (key := fingerprint(model)) not in fitted:
            fitted[key] = fit(model)
        return fitted[key]

    return cached


def fft_device(model: whisper.Whisper) -> torch.device:
    """Return the device on which to compute spectrograms. Under ZLUDA it is the CPU, as there may be no cuFFT."""
    return (
        model.device if model.device.type == "cuda" and not runtime.under_zluda(model.device) else torch.device("cpu")
    )


def spectrograms(samples: Tensor, bands: int) -> Tensor:
    """Return Whisper's log-mel input [windows, bands, 3000] for `samples` [windows, 30 s].

    Whisper's own function would clamp a whole batch relative to its loudest window.
    """
    window = torch.hann_window(N_FFT, device=samples.device)
    power = torch.stft(samples, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1].abs().square()
    levels = (mel_filters(samples.device, bands) @ power).clamp(min=1e-10).log10()
    return levels.maximum(levels.amax((1, 2), keepdim=True) - 8) / 4 + 1


@torch.no_grad()
def encode(model: whisper.Whisper, mels: Tensor) -> Tensor:
    """Run the encoder in the dtype of `mels`, and again in float32 if that overflows, as on some older cards."""
    with our_kernels_for(mels := mels.to(model.device)):
        features = model.encoder(mels)
    if features.isfinite().all():
        return features
    if mels.dtype == torch.float32:
        raise ValueError("the model's encoder gives NaN or infinity, so its weights are damaged")
    return encode(model, mels.float())


def encode_samples(model: whisper.Whisper, samples: Tensor) -> Tensor:
    """Encode `samples` [windows, 30 s] to [windows, frames, width]. A GPU works in half precision."""
    mels = spectrograms(samples.to(fft_device(model)), model.dims.n_mels)
    return encode(model, mels.half() if model.device.type == "cuda" else mels)


def frames_to_steps(frames: Tensor) -> Tensor:
    """Interpolate [batch, frames] to [batch, 2 * frames + 1], a value at each step boundary."""
    padded = F.pad(frames[:, None], (0, 1), "replicate")
    return F.interpolate(padded, 2 * frames.shape[1] + 1, mode="linear", align_corners=True)[:, 0]
