"""The confidence that a word was spoken where it was placed."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from ...io.text import WordList
from .calibration import CONFIDENCE
from .cross_attention import TeacherForcer
from .token_aligner import tokenise

UNSPOKEN = 0.1  # below this confidence, a word was probably not spoken there


def mean_log_probabilities(forcer: TeacherForcer, word_lists: Sequence[WordList]) -> list[np.ndarray]:
    """For each word, Whisper's mean log-probability of its ordinary BPE tokens."""
    texts, spans = zip(*(tokenise(forcer, words) for words in word_lists), strict=True)
    found = []
    for probabilities, own in zip(forcer.token_probabilities(forcer.run(texts, [])[1], texts), spans, strict=True):
        running, (first, after) = np.append(0, np.log(probabilities.clip(1e-9)).cumsum(dtype=float)), np.array(own).T
        found.append((running[after] - running[first]) / (after - first))
    return found


def confidence(
    log_probability: np.ndarray, attention: np.ndarray, steps_per_char: np.ndarray, above_noise: np.ndarray
) -> np.ndarray:
    """Per word: its log-probability, its characters' attention during its time, its pace, and its peak level in dB.

    Whisper gives a common word a high probability anywhere, but attends to it only where it is spoken. A logistic
    regression between true and substituted words combines the two. Two more factors penalise a word that is squeezed
    under 20 ms per character, or placed over noise; the regression's data has neither case.
    """
    fit = CONFIDENCE
    likely = expit(fit["log_probability"] * log_probability + fit["attention"] * attention + fit["intercept"])
    return likely * np.minimum(steps_per_char / 2, 1) ** 2 * expit(1.5 * (above_noise - 6))
