"""A product with its bias, activation and residual: the public function, its checks and its choice of route."""

import torch
from torch import Tensor

from ... import runtime
from .. import kernels
from .._common.torch_internals import addmm_activation
from .._common.torch_modes import needs_plain_operators, plain_under, watched
from .._common.validation import Config, check_backend, check_tensor, checked, powers_of_two
from . import reference

HINTS = {
    "outputs": powers_of_two(1, 8),  # Triton: rows of the weight per program
    "warps": powers_of_two(1, 8),  # Triton: warps that share those rows
}
# cuBLASLt's GELU is the tanh one, so the exact one stays a kernel of its own.
EPILOGUES = ("relu", "gelu_tanh")


def default_hints(rows: int, inputs: int, norm: bool = False) -> dict[str, int]:
    """The best of the H100's sweeps. More outputs a program share the work on x, where there is more of it."""
    return {"outputs": 4 if norm or rows > 1 else 1, "warps": 4 if inputs > 2048 else 1}


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> None:
    check_tensor("x", x)
    check_tensor("weight", weight)
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x.shape)} and {list(weight.shape)}")
    wanted = {"weight": weight.shape, "bias": weight.shape[:1], "residual": (*x.shape[:-1], weight.shape[0])}
    for (name, shape), tensor in zip(wanted.items(), (weight, bias, residual), strict=True):
        if tensor is not None:
            check_tensor(name, tensor)
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
            if tensor.device != x.device:
                raise ValueError(f"{name} is on {tensor.device}, and x is on {x.device}")
    if activation not in list(reference.ACTIVATIONS):
        raise ValueError(f"activation must be one of {list(reference.ACTIVATIONS)}, got {activation!r}")


def _library(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    if not (x.is_cuda and bias is not None and activation in EPILOGUES and x.numel()):
        return reference.linear(x, weight, bias, activation, residual)
    operands = bias.to(x.dtype), x.reshape(-1, x.shape[-1]), weight.to(x.dtype).T
    y = addmm_activation(*operands, gelu=activation != "relu").view(*x.shape[:-1], weight.shape[0])
    return y if residual is None else y + residual


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    backend: str | None, hints: Config, norm: tuple[Tensor, Tensor] | None = None, settled: bool = False,
) -> Tensor:  # fmt: skip
    """`linear` of checked tensors that nothing watches. `norm` is the gain and shift of a LayerNorm before it.

    `settled` promises that no kernel in flight writes the weight or the bias, so that reading them can start early.
    """
    outputs, inputs = weight.shape

    def run(chosen: str) -> Tensor:
        if chosen == "torch" or not x.numel() or not outputs:
            normal = torch.layer_norm(x, (inputs,), *norm, reference.EPSILON) if norm else x
            return _library(normal, weight, bias, activation, residual)
        y = x.new_empty((*x.shape[:-1], outputs))
        source, matrix, offset, added = (
            t if t is None else t.resolve_neg().contiguous() for t in (x, weight, bias, residual)
        )
        sizes = {**default_hints(y.numel() // outputs, inputs, norm is not None), **hints}
        kernels(__name__, chosen).plan(source, matrix, offset, activation, added, norm, y, sizes, settled).run()
        return y

    few = x.is_cuda and is_decoding(x.shape[:-1].numel()) and weight.is_contiguous()
    return runtime.on_backend(backend, x.device, x.dtype, run) if backend or few else run("torch")


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None,
    residual: Tensor | None = None, backend: str | None = None, config: Config | None = None,
) -> Tensor:  # fmt: skip
    """activation(x @ weight.T + bias) + residual, for x [..., K] and weight [N, K].

    On a GPU, a few rows go to our matrix-vector kernel, and more to the vendor's BLAS. `activation` is None, "relu",
    "gelu", "gelu_tanh" or "silu". The weight and bias are rounded to x's type, as in Whisper.

    >>> linear(torch.ones(1, 2), torch.tensor([[1.0, 2.0], [-3.0, 0.0]]), activation="relu", residual=torch.ones(1, 2))
    tensor([[4., 1.]])
    """
    _check(x, weight, bias, activation, residual)
    check_backend(backend)
    hints = checked(config, HINTS)
    if backend == "numba":
        raise runtime.BackendError("backend='numba' cannot run: on a CPU, linear uses PyTorch's BLAS")
    reason = needs_plain_operators(x)
    if reason is None and watched((x, weight, bias, residual)):
        reason = "autograd or a compiler"
    elif x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        reason = "autocast"
    elif residual is not None and residual.dtype != x.dtype:
        reason = "a residual of another type"
    elif torch.float64 in (weight.dtype, getattr(bias, "dtype", None)):
        reason = "float64"
    if reason:
        # The library is a route, not a fallback, so only a named kernel objects.
        plain_under(reason, backend or "torch")
        return reference.linear(x, weight, bias, activation, residual)
    return product(x, weight, bias, activation, residual, backend, hints)


FEW_ROWS = 2  # the crossover with cuBLAS on an H100


def is_decoding(rows: int | None) -> bool:
    """Whether a product has so few rows that reading its weights is all of its work. None is any number."""
    return rows is not None and rows <= FEW_ROWS
