"""Runs Whisper's encoder on windows of 30 s."""

import hashlib

import torch
import torch.nn.functional as F
import whisper
from torch import Tensor
from whisper.audio import HOP_LENGTH, N_FFT, mel_filters

from ... import runtime

FRAME_SECONDS = 0.02  # the duration of one encoder frame


def fingerprint(model: whisper.Whisper) -> str:
    """A hash of the first values of every parameter, as bfloat16. Training changes it; a move or a cast does not."""
    starts = [parameter.detach().flatten()[:16].to(model.device, torch.bfloat16) for parameter in model.parameters()]
    return hashlib.sha256(torch.cat(starts).view(torch.uint8).cpu().numpy().tobytes()).hexdigest()[:16]


def fft_device(model: whisper.Whisper) -> torch.device:
    """Where spectrograms are computed. ZLUDA may have no cuFFT."""
    return (
        model.device if model.device.type == "cuda" and not runtime.under_zluda(model.device) else torch.device("cpu")
    )


def spectrograms(samples: Tensor, bands: int) -> Tensor:
    """Whisper's log-mel input. Its own function would clamp a whole batch relative to the loudest window."""
    window = torch.hann_window(N_FFT, device=samples.device)
    power = torch.stft(samples, N_FFT, HOP_LENGTH, window=window, return_complex=True)[..., :-1].abs().square()
    levels = (mel_filters(samples.device, bands) @ power).clamp(min=1e-10).log10()
    return levels.maximum(levels.amax((1, 2), keepdim=True) - 8) / 4 + 1


@torch.no_grad()
def encode(model: whisper.Whisper, mels: Tensor) -> Tensor:
    """Run the encoder in the dtype of `mels`, and again in float32 if that overflows, as on some older cards."""
    features = model.encoder(mels.to(model.device))
    if features.isfinite().all():
        return features
    if mels.dtype == torch.float32:
        raise ValueError("the model's encoder gives NaN or infinity, so its weights are damaged")
    return encode(model, mels.float())


def encode_samples(model: whisper.Whisper, samples: Tensor) -> Tensor:
    """`samples` is [windows, 30 s]. A GPU works in half precision."""
    mels = spectrograms(samples.to(fft_device(model)), model.dims.n_mels)
    return encode(model, mels.half() if model.device.type == "cuda" else mels)


def frames_to_steps(frames: Tensor) -> Tensor:
    """Interpolate [batch, frames] to the boundaries of steps of 10 ms."""
    padded = F.pad(frames[:, None], (0, 1), "replicate")
    return F.interpolate(padded, 2 * frames.shape[1] + 1, mode="linear", align_corners=True)[:, 0]
