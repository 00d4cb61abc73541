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


def confidence(plausibility: float, letters: Tensor, above_noise: Tensor) -> float:
    """`letters` is the attention of the word's rows during its time, and `above_noise` the sound then, in decibels.

    Whisper finds a common word plausible wherever it is put, but attends to it only where it is said. The weights are
    a logistic regression between true words and substituted ones, taken as equally common. Neither kind is squeezed
    under 20 ms a letter or laid over mere noise, so those two count apart.
    """
    rows, cells = letters.shape
    likely = torch.sigmoid(0.88 * plausibility + 3.5 * letters.amax(0).mean() - 0.3)
    return (likely * min(cells / (2 * rows), 1) ** 2 * torch.sigmoid(above_noise.max() - 5)).item()
