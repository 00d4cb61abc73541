"""The alias-free Snake on a channels-last signal, which is how it lies between two of our convolutions."""

from torch import Tensor

from ... import load_backend
from ..._common.layout import empty_channels_last


def alias_free_snake(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str, lengths: Tensor | None = None
) -> Tensor:
    """`parameters` are α, β and the two filters, each contiguous. There are no argument checks, and no autograd.

    Triton's kernel also takes `lengths`, int32 [B, 2], whose first column says where each row ends.
    """
    y = empty_channels_last(x.shape, x)
    load_backend(__name__, backend).run(x, y, parameters, log_scale, *([] if lengths is None else [lengths]))
    return y
