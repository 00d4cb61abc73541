"""The alias-free Snake on a channels-last signal, which is the layout between two of our convolutions."""

import torch
from torch import Tensor

from ... import Kernel
from ..._common.layout import empty_channels_last, round_to_tf32
from .. import reference


def _reference(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, lengths: Tensor | None, to_tf32: bool
) -> Tensor:
    def extend(signal: Tensor, rate: int) -> Tensor:
        """Replace what lies past the end of each row with copies of that row's last sample."""
        if lengths is None:
            return signal
        last = (rate * lengths[:, :1, None] - 1).clamp_min(0)
        return signal.gather(2, torch.arange(signal.shape[2], device=x.device).minimum(last).expand_as(signal))

    alpha, beta, up, down = map(Tensor.float, parameters)
    with torch.autocast(x.device.type, enabled=False):
        activated = reference.snake(reference.upsample(extend(x.float(), 1), up), alpha, beta, log_scale)
        y = reference.downsample(extend(activated, 2), down)
    return empty_channels_last(x.shape, x).copy_(round_to_tf32(y) if to_tf32 else y)


KERNEL = Kernel(__name__, _reference)


def alias_free_snake(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str, lengths: Tensor | None = None,
    to_tf32: bool = False,
) -> Tensor:  # fmt: skip
    """Return the alias-free Snake of x [B, C, T], with no argument checks and no autograd.

    `parameters` are α, β and the two filters, each contiguous. Only the Triton kernel supports `lengths` and `to_tf32`,
    which have the same meaning as in the convolution's `Epilogue`.
    """
    return KERNEL.run_in_graph(backend, x, parameters, log_scale, lengths, to_tf32)
