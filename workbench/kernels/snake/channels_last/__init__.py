"""The alias-free Snake on a channels-last signal, which is the layout between two of our convolutions."""

import torch
from torch import Tensor

from ... import Kernel
from ..._common.layout import empty_channels_last, round_to_tf32
from .. import reference
from ..backward import reference as backward_reference
from ..variant import Variant


def _reference(
    x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, lengths: Tensor | None, to_tf32: bool
) -> Tensor:
    def extend(signal: Tensor, rate: int, replicate: bool) -> Tensor:
        """Replace what lies past the end of each row with copies of that row's last sample, or with zeros."""
        if lengths is None:
            return signal
        time, last = torch.arange(signal.shape[2], device=x.device), (rate * lengths[:, :1, None] - 1).clamp_min(0)
        return signal.gather(2, time.minimum(last).expand_as(signal)) if replicate else signal.where(time <= last, 0)

    (alpha, beta, up, down), (log_scale, ratio, causal) = map(Tensor.float, parameters), variant
    with torch.autocast(x.device.type, enabled=False):
        u = reference.upsample(extend(x.float(), 1, variant.geometry(parameters).replicate), up, ratio, causal)
        y = reference.downsample(extend(reference.snake(u, alpha, beta, log_scale), ratio, True), down, ratio, causal)
    return empty_channels_last(x.shape, x).copy_(round_to_tf32(y) if to_tf32 else y)


def _reference_gradients(
    grad: Tensor, x: Tensor, other: Tensor | None, parameters: tuple[Tensor, ...], variant: Variant
) -> tuple[Tensor, ...]:
    dx, sums = backward_reference.gradients(x, grad, parameters, variant)
    dx = empty_channels_last(x.shape, x).copy_(dx if other is None else dx + other)
    return dx, dx.sum((0, 2), dtype=torch.float32)[None], *sums[:, None]


KERNEL, _BACKWARD = Kernel(__name__, _reference), Kernel(__name__, _reference_gradients, "gradients")


def alias_free_snake(
    x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, backend: str, lengths: Tensor | None = None,
    to_tf32: bool = False,
) -> Tensor:  # fmt: skip
    """Return the alias-free Snake of x [B, C, T], with no argument checks and no autograd.

    `parameters` are α, β and the two filters, each contiguous. Only the Triton kernel supports `lengths` and `to_tf32`,
    which have the same meaning as in the convolution's `Epilogue`.
    """
    return KERNEL.run_in_graph(backend, x, parameters, variant, lengths, to_tf32)


def gradients(
    grad: Tensor, x: Tensor, other: Tensor | None, parameters: tuple[Tensor, ...], variant: Variant, backend: str
) -> tuple[Tensor, ...]:
    """Return x's gradient plus any `other`. Partial sums [rows, C] of that, of α's gradient and of β's follow it."""
    return _BACKWARD.run_in_graph(backend, grad, x, other, parameters, variant)
