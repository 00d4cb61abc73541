"""How sure we are that a word was said where it was put."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import Reader
from .pieces import tokenise


def plausibility(reader: Reader, words: Sequence[tuple[str, str]]) -> list[float]:
    """For each word, the mean log of Whisper's probabilities for its tokens, written the ordinary way."""
    tokens, spans = tokenise(reader, words)
    logarithms = reader.chances(reader.read(tokens, [])[1], tokens).clamp(min=1e-9).log()
    return [logarithms[span].mean().item() for span in spans]


def confidence(plausibility: float, letters: Tensor) -> float:
    """`letters` is the score of the word's rows during its time.

    Whisper finds a common word plausible even in silence, but attends to it only if it is there. The weights are a
    logistic regression between true words and substituted ones, taken as equally common.
    """
    return torch.sigmoid(0.88 * plausibility + 3.5 * letters.amax(0).mean() - 0.3).item()
