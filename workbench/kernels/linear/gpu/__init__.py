"""The linear layer in Triton."""

from torch import Tensor

from ..._common.launch import supports_pdl
from ..._common.validation import Config
from .. import MAX_GEMV_ROWS
from . import gemv, skinny_gemm


def has_skinny_gemm(x: Tensor, weight: Tensor, has_norm: bool) -> bool:
    """It was measured against cuBLAS only in a chain of kernels that overlap."""
    return supports_pdl(x.device) and skinny_gemm.fits(x, weight, has_norm)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool,
) -> None:  # fmt: skip
    operands = x, weight, bias, activation, residual, norm, y
    if use_pdl and y.numel() > MAX_GEMV_ROWS * len(weight) and has_skinny_gemm(x, weight, norm is not None):
        skinny_gemm.make_launch(*operands, use_pdl).run()
    else:
        gemv.make_launch(*operands, config, use_pdl).run()
