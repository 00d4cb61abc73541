"""The fitted parameters of our aligner. scripts/calibrate.py writes them to calibration.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Head(NamedTuple):
    weight: float
    lag: float  # seconds by which its attention trails the character that it is given


class Weights(NamedTuple):
    """Log-odds that all models share. They are floats, or tensors while they are being fitted."""

    pause: Any  # the score of each step of a pause
    pause_near_noise: Any  # added where the signal is close to the noise floor
    pause_faint: Any  # added where it is far below the speech level
    pause_attention: Any  # multiplies the space's attention
    pause_penalty: Any  # for each pause between words
    skip_penalty: Any  # for each character that gets no time
    start_change_20: Any  # a bonus for starting a word at a spectral change over 20 ms
    start_change_40: Any  # the same over 40 ms
    start_dip: Any  # a bonus for starting at a low level
    start_attention: Any  # a bonus for starting where the preceding space has attention


_stored = json.loads(FILE.read_bytes())
WEIGHTS = Weights(**_stored["weights"])
CONFIDENCE: dict[str, float] = _stored["confidence"]  # the coefficients of a logistic regression
HEADS = {
    model["fingerprint"]: {(layer, head): Head(weight, lag) for layer, head, weight, lag in model["heads"]}
    for model in _stored["models"].values()
}
# the step at which each row of the shipped clip begins, then the clip's end
CLIP_ROWS: list[int] = _stored["clip_rows"]
