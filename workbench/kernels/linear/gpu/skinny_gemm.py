"""The GEMV kernel's counterpart for 3 to 16 rows, as in a beam search or a small batch: the same, on tensor cores.

A program's tile is so small that one warp could multiply it. So its warps split K, and their products are added at the
end. As in the GEMV kernel, all weights are loaded while the previous kernel is still running.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch, card_of
from ..._common.triton_utils import pdl_wait
from .. import reference
from .gemv import EPSILON, activate

MAX_ROWS = 16
# The tiles were timed with Triton 3.6. Triton 3.9 keeps more in registers, so later versions get tiles that fit there.
_NEEDS_MORE_REGISTERS = tuple(map(int, triton.__version__.split(".")[:2])) > (3, 6)


@triton.jit
def skinny_gemm_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, bias_ptr: tl.tensor,
    residual_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.int32, outputs: tl.int32, has_bias: tl.int32,
    activation: tl.int32, has_residual: tl.int32, K: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """It computes the transpose, because the tensor cores' narrow side, of 8, is that of the columns."""
    m, n = tl.arange(0, BLOCK_M), tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, WARPS)[:, None, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    CHUNK: tl.constexpr = WARPS * BLOCK_K
    w_ptr += tl.minimum(n, outputs - 1)[None, :, None] * K + k
    bias = tl.load(bias_ptr + n, mask=n < outputs * has_bias, other=0).to(tl.float32)
    weights = ()
    gains = ()
    shifts = ()
    for i in tl.static_range(CHUNKS):
        inside = k + i * CHUNK < K
        weights += (tl.load(w_ptr + i * CHUNK, mask=inside, other=0),)
        if NORM:
            gains += (tl.load(norm_weight_ptr + k + i * CHUNK, mask=inside, other=0),)
            shifts += (tl.load(norm_bias_ptr + k + i * CHUNK, mask=inside, other=0),)
    pdl_wait(USE_PDL)

    at, live = m[None, :] * outputs + n[:, None], (m < rows)[None, :] & (n < outputs)[:, None]
    residual = tl.load(residual_ptr + at, mask=live & (m < rows * has_residual)[None, :], other=0).to(tl.float32)
    xs = ()
    for i in tl.static_range(CHUNKS):
        mask = (m < rows)[None, :, None] & (k + i * CHUNK < K)
        xs += (tl.load(x_ptr + m[None, :, None] * K + k + i * CHUNK, mask=mask, other=0),)
    if NORM:  # in one pass, since each sum over the warps waits at a barrier
        moments = tl.zeros([WARPS, BLOCK_M, BLOCK_K, 2], tl.float32)
        for i in tl.static_range(CHUNKS):
            wide = xs[i].to(tl.float32)
            moments += tl.join(wide, wide * wide)
        mean, square = tl.split(tl.sum(tl.sum(moments, 2, keep_dims=True), 0, keep_dims=True) / K)
        scale = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + EPSILON)
    sums = tl.zeros([WARPS, BLOCK_N, BLOCK_M], tl.float32)
    for i in tl.static_range(CHUNKS):
        x = xs[i]
        if NORM:
            x = ((x.to(tl.float32) - mean) * scale * gains[i].to(tl.float32) + shifts[i].to(tl.float32)).to(x.dtype)
        sums = tl.dot(weights[i], tl.trans(x, 0, 2, 1), sums)
    tl.store(y_ptr + at, activate(tl.sum(sums, 0) + bias[:, None], activation) + residual, mask=live)


def _shared_bytes(inputs: int, block_n: int, warps: int, block_k: int) -> int:
    """Triton 3.6 stages all of a program's weights in shared memory, beside the warps' float32 sums.

    Later versions keep the weights in registers.
    """
    staged = 0 if _NEEDS_MORE_REGISTERS else 2 * block_n * cdiv(inputs, warps * block_k) * warps * block_k
    return staged + 4 * warps * block_n * MAX_ROWS


def tile(rows: int, inputs: int, outputs: int, shared_bytes: int) -> tuple[int, int, int]:
    """Outputs per program, warps, and each warp's share of a chunk of K: the best in large-v3's step on an H100."""
    if inputs > 2048:
        return 16, 8, 64
    if _NEEDS_MORE_REGISTERS:
        return 16, 8, 32
    wide = rows > 8 and outputs > 4096 and _shared_bytes(inputs, 32, 4, 64) <= shared_bytes
    return 32 if wide else 16, 4, 64


def fits(x: Tensor, weight: Tensor, has_norm: bool) -> bool:
    """Whether a program's operands fit its registers and shared memory, and can be loaded 16 bytes at a time.

    Tensor cores take no fewer than 16 outputs, so where those do not fit, there is no smaller tile to try.
    """
    (outputs, inputs), half = weight.shape, x.dtype in (torch.float16, torch.bfloat16) and weight.dtype == x.dtype
    most_rows = 8 if _NEEDS_MORE_REGISTERS and inputs > 2048 else MAX_ROWS
    small = x.numel() <= most_rows * inputs and inputs <= (2048 if has_norm else 5120)
    if not (half and small) or inputs % 8 or x.data_ptr() % 16 or weight.data_ptr() % 16:
        return False
    limit = card_of(x.device).shared_bytes
    return _shared_bytes(inputs, *tile(x.numel() // inputs, inputs, outputs, limit)) <= limit


def make_launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, use_pdl: bool,
) -> Launch:  # fmt: skip
    """All tensors are contiguous."""
    (outputs, inputs), rows = weight.shape, y.numel() // len(weight)
    block_n, warps, block_k = tile(rows, inputs, outputs, card_of(x.device).shared_bytes)
    vectorised = (x, weight, *(norm or (x, x)))
    tensors = (*vectorised, weight if bias is None else bias, y if residual is None else residual, y)
    scalars = (
        rows,
        outputs,
        int(bias is not None),
        [*reference.ACTIVATIONS].index(activation),
        int(residual is not None),
    )
    sizes = (inputs, cdiv(inputs, warps * block_k), warps, block_k, 8 if rows <= 8 else 16, block_n)
    aligned = tuple(index for index, tensor in enumerate(vectorised) if not tensor.data_ptr() % 16)
    constants = (*sizes, norm is not None, use_pdl)
    return Launch(skinny_gemm_kernel, cdiv(outputs, block_n), tensors, scalars, constants, warps, aligned, use_pdl)
