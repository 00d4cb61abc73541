"""The backward pass of the Snake activations, from the input and the parameters alone.

No kernel adds to what another thread writes. Each part of a row leaves its own float32 sums for α and β, and those
are added in a fixed order, so every run gives the same bits.
"""

import torch
from torch import Tensor

from .... import runtime
from ... import kernels
from ..._common.validation import Config
from . import reference


def default_hints(alias_free: bool) -> dict[str, int]:
    """Within 2% of the best in the H100's sweeps, in every type."""
    return {"block": 4096, "run": 16 if alias_free else 8, "warps": 2, "tile": 4096}


def _packed(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def gradients(
    grad: Tensor, x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str | None, hints: Config
) -> tuple[Tensor, Tensor]:
    """`parameters` are α and β, and for the alias-free form the two filters."""

    def run(chosen: str) -> tuple[Tensor, Tensor]:
        if x.numel() == 0:
            return x.new_empty(x.shape), x.new_zeros((2, x.shape[1]), dtype=torch.float32)
        if chosen == "torch":
            return reference.gradients(grad, x, parameters, log_scale)
        settings, of_x = {**default_hints(len(parameters) == 4), **hints}, x.new_empty(x.shape)
        sums = kernels(__name__, chosen).fill(_packed(grad), _packed(x), of_x, parameters, log_scale, settings)
        return of_x, sums.sum((1, 3))

    return runtime.on_backend(backend, x.device, x.dtype, run)
