"""The alias-free Snake on a channels-last signal, which is how it lies between two of our convolutions."""

from typing import Any

from torch import Tensor

from ... import load_backend
from ..._common.layout import empty_channels_last


def alias_free_snake(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str, **options: Any
) -> Tensor:
    """`parameters` are α, β and the two filters, each contiguous. There are no argument checks, and no autograd.

    Triton's kernel has the options `lengths` and `to_tf32`, as the convolution's epilogue does.
    """
    y = empty_channels_last(x.shape, x)
    load_backend(__name__, backend).run(x, y, parameters, log_scale, **options)
    return y
