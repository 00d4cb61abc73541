"""The backward pass of the Snake activations. It recomputes the intermediates from x, so only x is saved.

There are no atomics. Each block writes its own float32 partial sums of dα and dβ, which are then reduced in a fixed
order, so the gradients are deterministic.
"""

import torch
from torch import Tensor

from .... import runtime
from ... import load_backend
from ..._common.validation import Config, dense_and_aligned
from . import reference


def default_config(alias_free: bool) -> dict[str, int]:
    """Within 2% of the best in the H100's sweeps, in every type."""
    return {"block": 4096, "run": 16 if alias_free else 8, "warps": 2, "tile": 4096}


def gradients(
    grad: Tensor, x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, backend: str | None, config: Config
) -> tuple[Tensor, Tensor]:
    """`parameters` are α and β, and for the alias-free form the two filters."""

    def run(chosen: str) -> tuple[Tensor, Tensor]:
        if x.numel() == 0:
            return x.new_empty(x.shape), x.new_zeros((2, x.shape[1]), dtype=torch.float32)
        if chosen == "torch":
            return reference.gradients(grad, x, parameters, log_scale)
        settings, dx = {**default_config(len(parameters) == 4), **config}, x.new_empty(x.shape)
        inputs = dense_and_aligned(grad), dense_and_aligned(x)
        sums = load_backend(__name__, chosen).run(*inputs, dx, parameters, log_scale, settings)
        return dx, sums.sum((1, 3))

    return runtime.run_on_backend(backend, x.device, x.dtype, run)
