"""How sure we are that a word was said where it was put."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from ...io.text import Script
from .cross_attention import Reader
from .token_aligner import tokenise

UNSAID = 0.1  # a word that is less sure than this was hardly said there


def plausibility(reader: Reader, scripts: Sequence[Script]) -> list[np.ndarray]:
    """For each word, the mean log of Whisper's probabilities for its tokens, written the ordinary way."""
    texts, spans = zip(*(tokenise(reader, script) for script in scripts), strict=True)
    found = []
    for chances, own in zip(reader.chances(reader.read(texts, [])[1], texts), spans, strict=True):
        running, (first, after) = np.append(0, np.log(chances.clip(1e-9)).cumsum(dtype=float)), np.array(own).T
        found.append((running[after] - running[first]) / (after - first))
    return found


def confidence(plausible: np.ndarray, attended: np.ndarray, pace: np.ndarray, above_noise: np.ndarray) -> np.ndarray:
    """Each is by word: the attention of its letters during its time, its cells a letter, and its peak in decibels.

    Whisper finds a common word plausible wherever it is put, but attends to it only where it is said. The weights are
    a logistic regression between true words and substituted ones, taken as equally common. Neither kind is squeezed
    under 20 ms a letter or laid over mere noise, so those two count apart.
    """
    likely = expit(0.88 * plausible + 3.5 * attended - 0.3)
    return likely * np.minimum(pace / 2, 1) ** 2 * expit(1.5 * (above_noise - 6))
