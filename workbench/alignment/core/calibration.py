"""The fitted numbers of our method. docs/calibrate.py writes them into the file beside this one."""

import json
from pathlib import Path
from typing import Any, NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Head(NamedTuple):
    weight: float
    lag: float  # seconds by which it attends after the letter that it is given


class Weights(NamedTuple):
    """Natural logarithms of odds, the same for every model. Floats, or tensors while they are fitted."""

    pause: Any  # for each cell of a pause,
    pause_near_noise: Any  # and more where the sound is hardly above the noise,
    pause_faint: Any  # or is far below the speech,
    pause_attention: Any  # or the space attends
    pause_toll: Any  # against each pause between words
    skip_toll: Any  # against each letter that gets no time
    start_change_20: Any  # for a word to start where the spectrum moves within 20 ms,
    start_change_40: Any  # or within 40 ms,
    start_dip: Any  # or the level is low,
    start_attention: Any  # or the space before it attends


_stored = json.loads(FILE.read_bytes())
WEIGHTS = Weights(**_stored["weights"])
HEADS = {
    model["fingerprint"]: {(layer, head): Head(weight, lag) for layer, head, weight, lag in model["heads"]}
    for model in _stored["models"].values()
}
CLIP_ROWS: list[int] = _stored["clip_rows"]  # the cell at which each row of the shipped clip begins, and its end
