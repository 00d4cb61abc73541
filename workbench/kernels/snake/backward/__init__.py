"""The backward pass of the Snake activations. It recomputes the intermediates from x, so only x is saved.

There are no atomics. Each block writes its own float32 partial sums of dα and dβ, which are then reduced in a fixed
order, so the gradients are deterministic.
"""

from torch import Tensor

from ... import Kernel
from ..._common.validation import Config, dense_and_aligned
from ..variant import Geometry, Variant
from . import reference


def default_config(geometry: Geometry | None) -> dict[str, int]:
    """Return a config that is within 2% of the best in the H100's sweeps, in every type."""
    return {"block": 4096, "run": 16 if geometry else 8, "warps": 2, "tile": 4096}


def _launch(
    backend: str, x: Tensor, grad: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config
) -> tuple[Tensor, Tensor]:
    config, dx = {**default_config(variant.geometry(parameters)), **config}, x.new_empty(x.shape)
    sums = KERNEL.module(backend).run(dense_and_aligned(grad), dense_and_aligned(x), dx, parameters, variant, config)
    return dx, sums.sum((1, 3))


KERNEL = Kernel(__name__, reference.gradients, _launch)


def gradients(
    grad: Tensor, x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, backend: str | None, config: Config
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x [B, C, T], and those of α and β as one float32 tensor [2, C].

    `parameters` are α and β, followed for the alias-free form by the two filters.
    """
    return KERNEL.run(backend, x, grad, parameters, variant, config=config)
