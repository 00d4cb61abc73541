"""Estimates a word's confidence: P(it was spoken there) times P(its boundaries are exact).

Each factor is a logistic regression on `word_features`, which scripts/calibrate.py fits to true and corrupted texts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ...io.text import WordList
from ...io.word import Word
from .cross_attention import TeacherForcer
from .token_aligner import tokenise

_NEIGHBOURS = 3  # words on each side


@dataclass(frozen=True, kw_only=True)
class ScoredWord(Word):
    """Keeps a word's two probabilities separate. Its `confidence` is only the probability that it was spoken there."""

    exact: float = 1.0  # the probability that both boundaries are within 100 ms, if it was spoken there
    unattended: tuple[float, float] = (0, 0)  # the start and end of a long part of it that gets little attention
    noisy: bool = False  # its window has heavy noise

    def final(self) -> Word:
        """Return the public `Word`, whose confidence is the product of the two probabilities."""
        own = {name: getattr(self, name) for name in Word.__dataclass_fields__}
        own["confidence"] = round(self.confidence * self.exact, 3)
        return Word(**own)


def mean_log_probabilities(forcer: TeacherForcer, word_lists: Sequence[WordList]) -> list[np.ndarray]:
    """Return, for each window, the mean log-probability [words] of each word's ordinary BPE tokens."""
    texts, spans = zip(*(tokenise(forcer, words) for words in word_lists), strict=True)
    found = []
    for probabilities, own in zip(forcer.token_probabilities(forcer.run(texts, [])[1], texts), spans, strict=True):
        running, (first, after) = np.append(0, np.log(probabilities.clip(1e-9)).cumsum(dtype=float)), np.array(own).T
        found.append((running[after] - running[first]) / (after - first))
    return found


def _nearby(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean [words] of `values` over each word and its neighbours."""
    sums = (np.convolve(each, np.ones(2 * _NEIGHBOURS + 1)) for each in (values * weights, weights))
    return np.divide(*sums)[_NEIGHBOURS:-_NEIGHBOURS]


def word_features(
    *, log_probability: np.ndarray, attention: np.ndarray, voiced: np.ndarray, rows: np.ndarray,
    spread: np.ndarray, noisiness: float,
) -> dict[str, np.ndarray]:  # fmt: skip
    """Return the inputs of the regressions by name, each [words].

    The arguments give each word's mean log-probability and attention, its counts of `voiced` steps and of `rows`, and
    the expected error of its boundaries in steps.

    Whisper gives a common word a high probability anywhere, but attends to it only where it is spoken. In a language
    that it does not know every word is improbable, so a word's probability counts only where the text is familiar.
    """
    pace, log_probability = np.log((voiced / rows).clip(0.3, 5)), log_probability.clip(-12)
    familiarity = np.full(len(rows), expit(np.median(log_probability) + 4))
    return {
        "intercept": np.ones(len(rows)),
        "log_probability": log_probability,
        "nearby_log_probability": _nearby(log_probability, rows),
        "next_log_probability": np.append(log_probability[1:], log_probability[-2:][0]),
        "familiarity": familiarity,
        "familiar_log_probability": familiarity * log_probability,
        "attention": attention.clip(max=1.6),
        "nearby_attention": _nearby(attention, rows).clip(max=1.6),
        "pace": pace,
        "nearby_pace": _nearby(pace, rows),
        "spread": np.log(spread + 0.5),
        "noisiness": np.full(len(rows), noisiness),
    }


def probability(features: Mapping[str, np.ndarray], coefficients: Mapping[str, float]) -> np.ndarray:
    """Apply a logistic regression to the features, and return a probability for each word."""
    return expit(sum(coefficient * features[name] for name, coefficient in coefficients.items()))
