"""Loads the fitted parameters of our aligner, which scripts/calibrate.py writes to calibration.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Head(NamedTuple):
    """Holds one alignment head's weights.

    A character's score is a weighted sum of the head's attention for that character and its two neighbours. Negative
    weights sharpen the character's boundaries.
    """

    before: float  # the weight of the previous character's attention
    weight: float
    after: float
    lag: float  # seconds by which the head's attention trails the sound of its input character


class Weights(NamedTuple):
    """Holds the weights, in log-odds, that all models share.

    They are floats, or tensors while they are being fitted.
    """

    attention: Any  # multiplies the weighted sum of the heads
    pause: Any  # the score of each step of a pause
    pause_unvoiced: Any  # added where there is no voice
    pause_near_noise: Any  # added where the signal is close to the noise floor
    pause_faint: Any  # added where it is far below the speech level
    pause_attention: Any  # multiplies the space's attention
    pause_penalty: Any  # for each pause between words
    skip_penalty: Any  # for each character that gets no time
    start_change_20: Any  # a bonus for starting a word at a spectral change over 20 ms
    start_change_40: Any  # the same over 40 ms
    start_novelty: Any  # the same for a change in the encoder's output
    start_dip: Any  # a bonus for starting at a low level
    start_attention: Any  # a bonus for starting where the preceding space has attention


_stored = json.loads(FILE.read_bytes())
# [2, weights]: one row for clean audio, and one for heavy noise. A window's `noisiness` interpolates between them.
WEIGHTS: list[list[float]] = [[_stored["weights"][name][at] for name in Weights._fields] for at in (0, 1)]
TAPS: list[float] = _stored["taps"]  # `before`, `weight` and `after` for a head that is not calibrated
# The coefficients of two logistic regressions, by feature.
SPOKEN: dict[str, float] = _stored["spoken"]
EXACT: dict[str, float] = _stored["exact"]
HEADS = {
    model["fingerprint"]: {(layer, head): Head(*numbers) for layer, head, *numbers in model["heads"]}
    for model in _stored["models"].values()
}
# The step at which each row (character token) of the shipped clip begins, followed by the clip's end.
CLIP_ROWS: list[int] = _stored["clip_rows"]
