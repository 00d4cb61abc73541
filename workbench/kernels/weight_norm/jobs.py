"""Says what is to be done for one layer. Each job holds its results too, which the caller allocates.

A weight has PyTorch's shape, and a row of it is all that has one index on the first axis.
"""

from typing import NamedTuple

from torch import Tensor

from ..training.layer import Weight


class Preparation(NamedTuple):
    """Writes g · v / ‖v‖, with a norm for each row, or without g just v, in the layouts of the products."""

    v: Tensor
    g: Tensor | None
    result: Weight
    groups: int
    to_tf32: bool


class Gradient(NamedTuple):
    """Writes the gradients of v and g. That of their weight is the sum of one or two `terms`."""

    v: Tensor
    g: Tensor | None
    terms: list[Tensor]
    dv: Tensor
    dg: Tensor | None


class Sum(NamedTuple):
    """Adds up the rows of one or two float32 matrices."""

    terms: list[Tensor]
    total: Tensor


class SpectralNorm(NamedTuple):
    """Improves the singular vectors u and v by power iteration, and divides the weight by σ = uᵀWv."""

    weight: Tensor
    u: Tensor
    v: Tensor
    normalised: Tensor
    new_u: Tensor
    new_v: Tensor
    sigma: Tensor
