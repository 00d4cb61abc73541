"""Says what is to be done for one layer. A weight has PyTorch's shape, and its rows lie along its first axis."""

from typing import NamedTuple

import torch
from torch import Tensor


class Preparation(NamedTuple):
    """Asks for g · v / ‖v‖, with a norm for each row, or without g just for v, as the products take it."""

    v: Tensor
    g: Tensor | None
    dtype: torch.dtype
    groups: int
    is_scaled: bool  # whether float32 becomes float16, as in a Scaled
    is_flipped_too: bool
    is_exact: bool = False


class Gradient(NamedTuple):
    """Asks for the gradients of v and g. That of their weight is the sum of the `terms`, which may be overwritten."""

    v: Tensor
    g: Tensor | None
    terms: list[Tensor]


class Sum(NamedTuple):
    """Asks for the sum of the rows of some float32 matrices, in this shape."""

    shape: tuple[int, ...]
    terms: list[Tensor]


class SpectralNorm(NamedTuple):
    """Holds a weight over σ = uᵀWv, after power iteration has improved the singular vectors u and v."""

    normalised: Tensor
    u: Tensor
    v: Tensor
    sigma: Tensor
