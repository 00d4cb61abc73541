"""Which heads of a model follow the letters: from a table for the models that were calibrated, else by a trial."""

import hashlib

import torch
import whisper
from torch import Tensor

from ... import runtime
from ...io.package_data import CLIP, read_wave
from ...io.text import split
from ...kernels.dtw import dtw
from . import calibration, char_tokens
from .acoustic_features import CELL
from .aligner import entries
from .calibration import Head
from .cross_attention import FRAME, HeadName
from .recording import Recording

_COUNT = 4
_tried: dict[str, dict[HeadName, Head]] = {}


def fingerprint(model: whisper.Whisper) -> str:
    """Of the start of every parameter, as bfloat16. Training changes it; a move or a cast does not."""
    starts = [parameter.detach().flatten()[:16].to(model.device, torch.bfloat16) for parameter in model.parameters()]
    return hashlib.sha256(torch.cat(starts).view(torch.uint8).cpu().numpy().tobytes()).hexdigest()[:16]


def shipped_speech() -> tuple[Tensor, str]:
    return torch.from_numpy(read_wave(CLIP)), CLIP.with_suffix(".txt").read_text(encoding="utf-8")


def by_trial(model: whisper.Whisper, count: int = _COUNT) -> dict[HeadName, Head]:
    """Let the model read the shipped clip, whose letters' times are known, and take the heads whose paths match."""
    samples, said = shipped_speech()
    names = [(layer, head) for layer in range(model.dims.n_text_layer) for head in range(model.dims.n_text_head)]
    with Recording(model, samples) as recording:
        ((text, attention),) = char_tokens.attend(recording.reader([recording.whole], "en"), [split(said)], names)
    seen = char_tokens.standardise(attention)

    letters = [row for row in range(len(text.rows)) if row not in text.spaces]
    found = torch.stack([entries(path) for path in dtw(-seen[:, letters])]).cpu() * FRAME
    late = (found - torch.tensor(calibration.CLIP_ROWS)[letters] * CELL)[:, 1:]
    lag = late.quantile(torch.linspace(0.25, 0.75, 11), dim=1).mean(0).clamp(-0.2, 0.2)
    # A head that looks far ahead does so by letters, not by seconds, so its lag holds at one speed of speech only.
    error = (late - lag[:, None]).abs().mean(1) + 0.1 * lag.abs() + 1e-4
    best = error.argsort(stable=True)[:count]
    if error[best[0]] > 0.1:
        runtime.say_once("no head of this model follows the letters of an English clip, so its word times may be poor")
    weights = (-4 * error[best].log()).softmax(0).tolist()
    return {names[i]: Head(weight, lag[i].item()) for i, weight in zip(best.tolist(), weights, strict=True)}


def heads_for(model: whisper.Whisper) -> dict[HeadName, Head]:
    mark = fingerprint(model)
    if mark in calibration.HEADS:
        return calibration.HEADS[mark]
    if mark not in _tried:
        _tried[mark] = by_trial(model)
    return _tried[mark]
