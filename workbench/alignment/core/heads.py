"""Chooses a model's alignment heads: from a table if it is calibrated, or else by testing each on a known clip."""

import torch
import whisper
from torch import Tensor

from ... import runtime
from ...io.package_data import CLIP, read_wave
from ...io.text import split
from ...kernels.dtw import dtw
from . import calibration, char_tokens
from .acoustic_features import STEP_SECONDS
from .aligner import row_starts
from .calibration import Head
from .cross_attention import HeadIndex
from .encoder import FRAME_SECONDS, fingerprint, once_per_model
from .recording import Recording

_COUNT = 4


def shipped_speech() -> tuple[Tensor, str]:
    return torch.from_numpy(read_wave(CLIP)), CLIP.with_suffix(".txt").read_text(encoding="utf-8")


def uncalibrated(share: float, lag: float) -> Head:
    """Return the weights of a head that was not calibrated.

    The shares of heads that are used together must sum to 1.
    """
    before, weight, after = (share * tap for tap in calibration.TAPS)
    return Head(before, weight, after, lag)


def select_heads(model: whisper.Whisper, count: int = _COUNT) -> dict[HeadIndex, Head]:
    """Teacher-force the shipped clip, whose character times are known, and keep the heads that match best."""
    samples, transcript = shipped_speech()
    names = [(layer, head) for layer in range(model.dims.n_text_layer) for head in range(model.dims.n_text_head)]
    with Recording(model, samples) as recording:
        forcer, _ = recording.prepare([recording.whole], "en")
    ((text, attention),) = char_tokens.char_attention(forcer, [split(transcript)], names)
    standardised = char_tokens.standardise(attention)

    char_rows = [row for row in range(len(text.rows)) if row not in text.spaces]
    found = torch.stack([row_starts(path) for path in dtw(-standardised[:, char_rows])]).cpu() * FRAME_SECONDS
    delay = (found - torch.tensor(calibration.CLIP_ROWS)[char_rows] * STEP_SECONDS)[:, 1:]
    lag = delay.quantile(torch.linspace(0.25, 0.75, 11), dim=1).mean(0).clamp(-0.2, 0.2)
    # Penalise a large lag: a head lags by a fixed number of characters, so its lag in seconds varies with the speaker.
    error = (delay - lag[:, None]).abs().mean(1) + 0.1 * lag.abs() + 1e-4
    best = error.argsort(stable=True)[:count]
    if error[best[0]] > 0.1:
        runtime.warn_once("no head of this model follows the letters of an English clip, so its word times may be poor")
    weights = (-4 * error[best].log()).softmax(0).tolist()
    return {names[i]: uncalibrated(weight, lag[i].item()) for i, weight in zip(best.tolist(), weights, strict=True)}


_automatic_heads = once_per_model(select_heads)


def heads_for(model: whisper.Whisper) -> dict[HeadIndex, Head]:
    """Return the model's alignment heads and their weights."""
    return calibration.HEADS.get(fingerprint(model)) or _automatic_heads(model)
