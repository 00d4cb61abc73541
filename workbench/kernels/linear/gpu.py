"""The linear layer in Triton, for few rows, with an optional LayerNorm prologue and a fused epilogue.

Each weight is used once, so both kernels are memory-bound. A program issues all of its weight loads before any
arithmetic, while the previous kernel is still running, so it pays the memory latency only once.

- In `gemv_kernel` (matrix-vector product), a program computes a few outputs for one row of x.
- `skinny_gemm_kernel` takes 3 to 16 rows, as in a beam search or a small batch, and uses tensor cores. A program's tile
  is so small that one warp could multiply it. So its warps split K, and their products are added at the end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, card_of, supports_pdl, warp_size
from .._common.triton_utils import pdl_wait
from .._common.validation import Config
from . import MAX_GEMV_ROWS, reference

EPSILON = tl.constexpr(reference.EPSILON)
_MAX_CHUNKS = 8  # the most chunks that are loaded at once; more would not fit in registers
MAX_SKINNY_ROWS = 16
# The tiles were tuned on Triton 3.6. Triton 3.9 uses more registers, so versions after 3.6 get tiles that need fewer.
_NEEDS_MORE_REGISTERS = tuple(map(int, triton.__version__.split(".")[:2])) > (3, 6)


@triton.jit
def activate(y: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """Apply the activation whose index in reference.ACTIVATIONS is `kind`."""
    if kind == 1:
        y = tl.where(y < 0, 0.0, y)
    elif kind == 2:
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif kind == 3:  # (1 + tanh u) / 2 = sigmoid 2u
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif kind == 4:
        y = y / (1 + tl.exp(-y))
    return y


@triton.jit
def _layer_norm(
    xs: tl.tuple, gains: tl.tuple, shifts: tl.tuple, k: tl.tensor,
    K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the LayerNorm of a whole row. Every program recomputes it, which is cheaper than a separate launch."""
    total = xs[0]
    for i in tl.static_range(1, CHUNKS):
        total += xs[i]
    mean = tl.sum(total) / K
    squares = tl.zeros(total.shape, tl.float32)
    for i in tl.static_range(CHUNKS):
        centred = tl.where(k + i * CHUNK < K, xs[i] - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt(tl.sum(squares) / K + EPSILON)
    result = ()
    for i in tl.static_range(CHUNKS):
        result += ((xs[i] - mean) * scale * gains[i].to(tl.float32) + shifts[i].to(tl.float32),)
    return result


@triton.jit
def gemv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, bias_ptr: tl.tensor,
    residual_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.int32, outputs: tl.int32, has_bias: tl.int32,
    activation: tl.int32, has_residual: tl.int32, K: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
    OUTPUTS: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute OUTPUTS outputs of one row of x.

    Neighbouring programs use the same weights for different rows of x, so all but the first hit the L2 cache.
    """
    row = (tl.program_id(0) % rows).to(tl.int64)
    n = (tl.program_id(0) // rows).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    w_ptr += tl.minimum(n, outputs - 1)[:, None] * K
    bias = tl.load(bias_ptr + n, mask=n < outputs * has_bias, other=0).to(dtype)
    residual = tl.zeros([OUTPUTS], dtype)

    sums = tl.zeros([OUTPUTS, CHUNK], tl.float32)
    for start in range(0, K, CHUNKS * CHUNK):
        k = start + tl.arange(0, CHUNK)[None, :]
        weights = ()
        xs = ()
        gains = ()
        shifts = ()
        for i in tl.static_range(CHUNKS):
            weights += (tl.load(w_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
            if NORM:
                gains += (tl.load(norm_weight_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
                shifts += (tl.load(norm_bias_ptr + k + i * CHUNK, mask=k + i * CHUNK < K, other=0),)
        pdl_wait(USE_PDL)
        residual = tl.load(residual_ptr + row * outputs + n, mask=n < outputs * has_residual, other=0)
        for i in tl.static_range(CHUNKS):
            xs += (tl.load(x_ptr + row * K + k + i * CHUNK, mask=k + i * CHUNK < K, other=0).to(tl.float32),)
        if NORM:
            xs = _layer_norm(xs, gains, shifts, k, K, CHUNKS, CHUNK)
        for i in tl.static_range(CHUNKS):
            sums += weights[i].to(dtype).to(tl.float32) * xs[i]

    y = activate(tl.sum(sums, 1) + bias.to(tl.float32), activation) + residual.to(tl.float32)
    tl.store(y_ptr + row * outputs + n, y, mask=n < outputs)


def _arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor,
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:  # fmt: skip
    """Return the tensors and the scalars that both kernels take. The first four tensors are read with vector loads."""
    outputs, kind = weight.shape[0], list(reference.ACTIVATIONS).index(activation)
    tensors = (x, weight, *(norm or (x, x)), weight if bias is None else bias, y if residual is None else residual, y)
    return tensors, (y.numel() // outputs, outputs, int(bias is not None), kind, int(residual is not None))


def make_gemv_launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool = False,
) -> Launch:  # fmt: skip
    """Return the launch of `gemv_kernel`. All tensors are contiguous."""
    outputs, inputs = weight.shape
    rows, chunk = y.numel() // outputs, 8 * config["warps"] * warp_size(x.device)
    chunks = cdiv(inputs, chunk)
    passes = cdiv(chunks, _MAX_CHUNKS)
    if norm and passes > 1:  # the fused LayerNorm needs the whole row in registers
        x, norm = torch.layer_norm(x, (inputs,), *norm, reference.EPSILON), None
    use_pdl = use_pdl and supports_pdl(x.device)
    tensors, scalars = _arguments(x, weight, bias, activation, residual, norm, y)
    constants = (inputs, cdiv(chunks, passes), chunk, config["outputs"], norm is not None, use_pdl)
    aligned = () if any(tensor.data_ptr() % 16 for tensor in tensors[:4]) else (0, 1, 2, 3)
    grid = rows * cdiv(outputs, config["outputs"])
    return Launch(gemv_kernel, grid, tensors, scalars, constants, config["warps"], aligned, use_pdl)


@triton.jit
def skinny_gemm_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, bias_ptr: tl.tensor,
    residual_ptr: tl.tensor, y_ptr: tl.tensor, rows: tl.int32, outputs: tl.int32, has_bias: tl.int32,
    activation: tl.int32, has_residual: tl.int32, K: tl.constexpr, CHUNKS: tl.constexpr, WARPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, NORM: tl.constexpr, USE_PDL: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BLOCK_N outputs of every row of x.

    It computes W @ xᵀ, because a tensor core's tile can be as narrow as 8 columns, which suits the few rows of x.
    """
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
    if NORM:  # get mean and variance in one pass, since each sum across warps waits at a barrier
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
    """Return the shared memory that one program of the skinny GEMM needs.

    Triton 3.6 stages all of a program's weights there, beside the warps' float32 sums. Later versions keep the weights
    in registers.
    """
    staged = 0 if _NEEDS_MORE_REGISTERS else 2 * block_n * cdiv(inputs, warps * block_k) * warps * block_k
    return staged + 4 * warps * block_n * MAX_SKINNY_ROWS


def _skinny_tile(rows: int, inputs: int, outputs: int, shared_bytes: int) -> tuple[int, int, int]:
    """Return the outputs per program, the warps, and each warp's share of a chunk of K.

    These are the best in large-v3's decode step on an H100.
    """
    if inputs > 2048:
        return 16, 8, 64
    if _NEEDS_MORE_REGISTERS:
        return 16, 8, 32
    wide = rows > 8 and outputs > 4096 and _shared_bytes(inputs, 32, 4, 64) <= shared_bytes
    return 32 if wide else 16, 4, 64


def skinny_gemm_fits(x: Tensor, weight: Tensor, has_norm: bool) -> bool:
    """Return whether a program's operands fit its registers and shared memory, and allow 16-byte loads.

    A tensor core's tile has at least 16 outputs, so if that tile does not fit, there is no smaller one to try.
    """
    (outputs, inputs), half = weight.shape, x.dtype in (torch.float16, torch.bfloat16) and weight.dtype == x.dtype
    max_rows = 8 if _NEEDS_MORE_REGISTERS and inputs > 2048 else MAX_SKINNY_ROWS
    small = x.numel() <= max_rows * inputs and inputs <= (2048 if has_norm else 5120)
    if not (half and small) or inputs % 8 or x.data_ptr() % 16 or weight.data_ptr() % 16:
        return False
    limit = card_of(x.device).shared_bytes
    return _shared_bytes(inputs, *_skinny_tile(x.numel() // inputs, inputs, outputs, limit)) <= limit


def make_skinny_gemm_launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, use_pdl: bool,
) -> Launch:  # fmt: skip
    """Return the launch of `skinny_gemm_kernel`. All tensors are contiguous."""
    (outputs, inputs), rows = weight.shape, y.numel() // len(weight)
    block_n, warps, block_k = _skinny_tile(rows, inputs, outputs, card_of(x.device).shared_bytes)
    tensors, scalars = _arguments(x, weight, bias, activation, residual, norm, y)
    sizes = (inputs, cdiv(inputs, warps * block_k), warps, block_k, 8 if rows <= 8 else 16, block_n)
    aligned = tuple(index for index, tensor in enumerate(tensors[:4]) if not tensor.data_ptr() % 16)
    constants = (*sizes, norm is not None, use_pdl)
    return Launch(skinny_gemm_kernel, cdiv(outputs, block_n), tensors, scalars, constants, warps, aligned, use_pdl)


def has_skinny_gemm(x: Tensor, weight: Tensor, has_norm: bool) -> bool:
    """Return whether the skinny GEMM can take this call.

    It needs PDL, because it was measured against cuBLAS only in a chain of kernels that overlap.
    """
    return supports_pdl(x.device) and skinny_gemm_fits(x, weight, has_norm)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None,
    norm: tuple[Tensor, Tensor] | None, y: Tensor, config: Config, use_pdl: bool,
) -> None:  # fmt: skip
    operands = x, weight, bias, activation, residual, norm, y
    if use_pdl and y.numel() > MAX_GEMV_ROWS * len(weight) and has_skinny_gemm(x, weight, norm is not None):
        make_skinny_gemm_launch(*operands, use_pdl).run()
    else:
        make_gemv_launch(*operands, config, use_pdl).run()
