"""A linear layer with a fused epilogue. It runs as our GEMV kernel for a few rows, and in BLAS for more."""

import torch
from torch import Tensor

from ... import runtime
from .. import Kernel
from .._common.torch_internals import addmm_activation
from .._common.torch_modes import fall_back_if, is_recorded, why_no_custom_kernel
from .._common.validation import Config, check_choice, check_operand, check_tensor, powers_of_two
from . import reference

CONFIG_SPACE = {
    "outputs": powers_of_two(1, 8),  # Triton: rows of the weight per program
    "warps": powers_of_two(1, 8),  # Triton: warps that share those rows
}
# The activations that cuBLASLt can fuse. Its GELU is the tanh approximation, so exact GELU runs as a separate kernel.
EPILOGUES = ("relu", "gelu_tanh")
MAX_GEMV_ROWS = 2  # the crossover with cuBLAS on an H100
MAX_CPU_ROWS = 64  # the crossover with MKL on two cores with AVX2


def default_config(rows: int, inputs: int, norm: bool = False, outputs: int = 0) -> dict[str, int]:
    """Return the config that is best in large-v3's decode step on an H100.

    With a LayerNorm, more outputs per program amortise the work on x.
    """
    if inputs > 2048:
        best = (2, 4) if rows == 1 or norm else (1, 2)
    elif not norm:
        best = min(rows, 2), 1
    elif rows == 1 and outputs <= inputs:
        best = 2, 2
    else:
        best = 8 if 4096 < outputs <= 8192 else 4, 1
    return {"outputs": best[0], "warps": best[1]}


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> None:
    check_tensor("x", x)
    check_tensor("weight", weight)
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x must be [..., K] and weight [N, K], got {list(x.shape)} and {list(weight.shape)}")
    check_operand("weight", weight, x, weight.shape)
    if bias is not None:
        check_operand("bias", bias, x, weight.shape[:1])
    if residual is not None:
        check_operand("residual", residual, x, (*x.shape[:-1], weight.shape[0]))
    check_choice("activation", activation, reference.ACTIVATIONS)


def _blas(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None,
) -> Tensor:  # fmt: skip
    """Run the layer in the vendor's BLAS, with cuBLASLt's epilogue where it has this activation."""
    if norm:
        x = torch.layer_norm(x, weight.shape[1:], *norm, reference.EPSILON)
    if not (x.is_cuda and bias is not None and activation in EPILOGUES and x.numel()):
        return reference.linear(x, weight, bias, activation, residual)
    operands = bias.to(x.dtype), x.reshape(-1, x.shape[-1]), weight.to(x.dtype).T
    y = addmm_activation(*operands, gelu=activation != "relu").view(*x.shape[:-1], weight.shape[0])
    return y if residual is None else y + residual


KERNEL = Kernel(__name__, _blas, config_space=CONFIG_SPACE)


def fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    residual: Tensor | None = None, backend: str | None = None, config: Config | None = None,
    norm: tuple[Tensor, Tensor] | None = None, use_pdl: bool = False,
) -> Tensor:  # fmt: skip
    """Run `linear` without argument checks or autograd. `norm` is the (weight, bias) of a LayerNorm to apply first.

    With `use_pdl`, weights and biases are loaded while earlier kernels still run, so those must not write them.
    """
    outputs, inputs = weight.shape
    few_rows = x.shape[:-1].numel() <= max_kernel_rows(x.device.type, x.dtype)

    def run(chosen: str) -> Tensor:
        use_kernel = chosen != "torch" and x.numel() and outputs
        if use_kernel and not (few_rows or backend):  # this asks Triton about the card, which may fail
            use_kernel = KERNEL.module(chosen).has_skinny_gemm(x, weight, norm is not None)
        if not use_kernel:
            return _blas(x, weight, bias, activation, residual, norm)
        y = x.new_empty((*x.shape[:-1], outputs))
        dense = [t if t is None else t.resolve_neg().contiguous() for t in (x, weight, bias, residual)]
        sizes = {**default_config(y.numel() // outputs, inputs, norm is not None, outputs), **(config or {})}
        KERNEL.module(chosen).run(*dense[:3], activation, dense[3], norm, y, sizes, use_pdl)
        return y

    may_fit = few_rows or (use_pdl and x.is_cuda and not runtime.why_no_kernel(x.device, x.dtype))
    may_fit = may_fit and weight.is_contiguous()
    return runtime.run_on_backend(backend, x.device, x.dtype, run) if backend or may_fit else run("torch")


def beats_blas(x: Tensor) -> bool:
    """Return whether our CPU kernel is faster than the library for x, however many rows it has."""
    return runtime.has_float32_cpu_kernels(x) and KERNEL.module("numba").BEATS_BLAS


def linear_into(
    y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None = None,
    norm: tuple[Tensor, Tensor] | None = None, *, accumulate: bool = False,
) -> Tensor:  # fmt: skip
    """Write the layer's result for many rows to y, or add it to y, and return y. y and the weights are contiguous.

    The activation may only be "gelu", and only without `accumulate`.
    """
    if beats_blas(x) and y.numel():
        residual = y if accumulate else None
        KERNEL.module("numba").run(x.contiguous(), weight, bias, activation, residual, norm, y, {}, False)
        return y
    rows, out = (torch.layer_norm(x, x.shape[-1:], *norm) if norm else x).flatten(0, -2), y.flatten(0, -2)
    if accumulate:
        out.addmm_(rows, weight.T).add_(bias)
    else:
        torch.addmm(bias, rows, weight.T, out=out)
    return torch.ops.aten.gelu_(y) if activation else y


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None,
    residual: Tensor | None = None, backend: str | None = None, config: Config | None = None,
) -> Tensor:  # fmt: skip
    """Return activation(x @ weight.T + bias) + residual, for x [..., K] and weight [N, K].

    A few rows go to our GEMV kernel, and more to the vendor's BLAS. `activation` is None, "relu",
    "gelu", "gelu_tanh" or "silu". The weight and bias are rounded to x's type, as in Whisper.

    >>> linear(torch.ones(1, 2), torch.tensor([[1.0, 2.0], [-3.0, 0.0]]), activation="relu", residual=torch.ones(1, 2))
    tensor([[4., 1.]])
    """
    _check(x, weight, bias, activation, residual)
    config = KERNEL.check(backend, config)
    reason = why_no_custom_kernel(x)
    if reason is None and is_recorded((x, weight, bias, residual)):
        reason = "autograd or a compiler"
    elif x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        reason = "autocast"
    elif residual is not None and residual.dtype != x.dtype:
        reason = "a residual of another type"
    elif torch.float64 in (weight.dtype, getattr(bias, "dtype", None)):
        reason = "float64"
    if reason:
        # BLAS is a normal route and not a fallback, so this raises only if one of our kernels was requested.
        fall_back_if(reason, backend or "torch")
        return reference.linear(x, weight, bias, activation, residual)
    return fused_linear(x, weight, bias, activation, residual, backend, config)


def max_kernel_rows(device: str, dtype: torch.dtype) -> int:
    """Return the largest number of rows at which our kernel is faster than the library."""
    return MAX_GEMV_ROWS if device == "cuda" else MAX_CPU_ROWS * (device == "cpu" and dtype == torch.float32)


def is_gemv(rows: int | None) -> bool:
    """Return whether a matmul has so few rows that it is memory-bound, as in decoding. `rows` is None if unknown."""
    return rows is not None and rows <= MAX_GEMV_ROWS
