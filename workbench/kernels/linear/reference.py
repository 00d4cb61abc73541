"""A linear layer with its bias, activation and residual, in plain PyTorch: the specification."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}
EPSILON = 1e-5  # the ε of the fused LayerNorm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    y = functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual
