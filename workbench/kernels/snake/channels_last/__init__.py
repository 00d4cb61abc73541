"""The alias-free Snake on a channels-last signal, which is how it lies between two of our convolutions."""

from typing import Any

import torch
from torch import Tensor

from .... import runtime
from ... import load_backend
from ..._common.layout import empty_channels_last
from ..._common.torch_utils import round_to_tf32
from .. import reference


def _in_pytorch(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, lengths: Tensor | None = None, to_tf32: bool = False
) -> Tensor:
    def extend(signal: Tensor, rate: int) -> Tensor:
        """Each row's last sample is replicated from where that row ends."""
        if lengths is None:
            return signal
        last = (rate * lengths[:, :1, None] - 1).clamp_min(0)
        return signal.gather(2, torch.arange(signal.shape[2], device=x.device).minimum(last).expand_as(signal))

    alpha, beta, up, down = map(Tensor.float, parameters)
    with torch.autocast(x.device.type, enabled=False):
        activated = reference.snake(reference.upsample(extend(x.float(), 1), up), alpha, beta, log_scale)
        y = reference.downsample(extend(activated, 2), down)
    return round_to_tf32(y) if to_tf32 else y


def alias_free_snake(
    x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str, **options: Any
) -> Tensor:
    """`parameters` are α, β and the two filters, each contiguous. There are no argument checks, and no autograd.

    Triton's kernel has the options `lengths` and `to_tf32`, as the convolution's epilogue does.
    """
    y = empty_channels_last(x.shape, x)
    try:
        load_backend(__name__, backend).run(x, y, parameters, log_scale, **options)
    except runtime.KernelError as error:
        runtime.warn_kernel_fallback(error)
        y.copy_(_in_pytorch(x, parameters, log_scale, **options))
    return y
