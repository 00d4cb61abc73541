"""The convolution in Triton, as an implicit GEMM: `weights.py` has the formula.

A program computes BLOCK_T rows by BLOCK_N columns. It gathers its rows of the im2col matrix straight from x, so that
matrix is never stored. The loop runs over taps and input channels as one axis, so few channels waste no part of a tile.

Lengths, channel counts, the geometry and the parts of the epilogue are all run-time arguments. So the layers of a model
share a handful of compiled kernels, and a new length needs none.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Card, Launch, card_of, placeholder, supports_pdl
from .._common.triton_utils import pdl_wait, round_to_tf32
from .._common.validation import Config
from ..snake.gpu import activate
from . import reference
from .op import MAX_RESIDUALS, Epilogue
from .tiling import default_config, load_width, pack  # noqa: F401 (`pack` is part of a back end)
from .weights import PackedWeight

DENSE, DEPTHWISE, POINTWISE = (tl.constexpr(mode) for mode in range(3))
NATIVE, WIDENED, TF32, ROUND_TO_TF32 = (tl.constexpr(precision) for precision in range(4))
SNAKE, RELU, LEAKY_RELU, ELU, SILU, TANH = (tl.constexpr(code) for code in range(1, len(reference.ACTIVATIONS)))
E0, E1, E2, E3, E4, E5, E6 = (tl.constexpr(term) for term in reference.EXPM1)
_ALIGNED = tuple(range(11))  # every pointer but the last two


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    """Return eᵘ − 1 for u ≤ 0. Near zero a polynomial is used, as the subtraction would cancel."""
    small = u * (E0 + u * (E1 + u * (E2 + u * (E3 + u * (E4 + u * (E5 + u * E6))))))
    return tl.where(u > -0.35, small, tl.exp(u) - 1)


@triton.jit
def _activate(
    y: tl.tensor, activation: tl.tensor, slope: tl.tensor, alpha: tl.tensor, gain: tl.tensor, FAST_SINE: tl.constexpr
) -> tl.tensor:
    if activation == SNAKE:
        y = activate(y, alpha[None, :], gain[None, :], FAST_SINE)
    elif activation == RELU:
        y = tl.where(y < 0, 0.0, y)
    elif activation == LEAKY_RELU:
        y = tl.where(y < 0, y * slope, y)
    elif activation == ELU:
        y = tl.where(y < 0, _expm1(-tl.abs(y)), y)
    elif activation == SILU:
        e = tl.exp(-tl.abs(y))
        y = y * tl.where(y < 0, e, 1.0) / (1 + e)
    elif activation == TANH:
        e = _expm1(-2 * tl.abs(y))
        y = tl.where(y < 0, e, -e) / (2 + e)
    return y


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION >= TF32:
        total = tl.dot(x, w, total, input_precision="tf32")
    elif PRECISION == WIDENED:
        total = tl.dot(x.to(tl.float32), w.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(x, w, total, input_precision="ieee")
    return total


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    """Split a tile into the left and the right half of its columns."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _load_vector(
    vector_ptr: tl.tensor, clips: tl.tensor, clip: tl.tensor, size: tl.tensor, index: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    """Load this clip's row of a [clips, size] tensor. A single row is broadcast. If `clips` is 0, return ABSENT."""
    offset = tl.where(clips > 1, clip, 0).to(tl.int64) * size
    return tl.load(vector_ptr + offset + index, mask=index < tl.where(clips > 0, size, 0), other=ABSENT)


@triton.jit
def conv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, kept_ptr: tl.tensor, r0_ptr: tl.tensor, r1_ptr: tl.tensor,
    bias_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor, alpha_ptr: tl.tensor, gain_ptr: tl.tensor,
    gate_ptr: tl.tensor, lengths_ptr: tl.tensor,
    in_length: tl.int32, out_length: tl.int32, in_vectors: tl.int32, out_vectors: tl.int32, row_blocks: tl.int32,
    taps: tl.int32, step: tl.int32, dilation: tl.int32, phases: tl.int32, interleave: tl.int32, left: tl.int32,
    crop: tl.int32, bias_clips: tl.int32, scale_clips: tl.int32, shift_clips: tl.int32, gate_clips: tl.int32,
    residuals: tl.int32, keep_input: tl.int32, activation: tl.int32, factor: tl.float32, slope: tl.float32,
    masked: tl.int32, to_tf32: tl.int32,
    MODE: tl.constexpr, PRECISION: tl.constexpr, FAST_SINE: tl.constexpr, IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EXTRA_N: tl.constexpr, PARTS: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of the product, and apply the epilogue to it.

    A channel count is passed as a vector count times a constant width, so the compiler knows how wide a load may be.
    Triton's tiles are powers of two, so the 96 columns of many vocoders are split into BLOCK_N = 64 and EXTRA_N = 32.
    """
    pdl_wait(USE_PDL)
    in_channels, out_channels = in_vectors * IN_WIDTH, out_vectors * OUT_WIDTH
    columns = phases * out_channels
    column_blocks = (columns + BLOCK_N + EXTRA_N - 1) // (BLOCK_N + EXTRA_N)
    first_column = tl.program_id(0) % column_blocks * (BLOCK_N + EXTRA_N)
    column = first_column + tl.arange(0, BLOCK_N)
    clip = tl.program_id(0) // column_blocks // row_blocks
    first_row = tl.program_id(0) // column_blocks % row_blocks * BLOCK_T

    # Pointers advance to the program's first sample in 64 bits. Times are relative to it, so offsets fit 32 bits.
    row = first_row % interleave + tl.arange(0, BLOCK_T)
    in_start = first_row // interleave * step - left
    out_start = first_row // interleave * phases * interleave - crop
    in_time = row // interleave * step + row % interleave
    out_time = row // interleave * phases * interleave + row % interleave
    x_ptr += (clip.to(tl.int64) * in_length + in_start) * in_channels
    in_end = tl.load(lengths_ptr + 2 * clip, mask=masked > 0, other=in_length)
    if out_start >= tl.load(lengths_ptr + 2 * clip + 1, mask=masked > 0, other=out_length):
        return

    v = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
    if MODE == DENSE:
        depth = taps * in_channels
        # Columns past the end repeat the last one, and are not stored.
        weight_ptrs = w_ptr + (tl.minimum(column, columns - 1).to(tl.int64) * depth)[None, :]
        if EXTRA_N > 0:
            extra = tl.zeros([BLOCK_T, EXTRA_N], tl.float32)
            extra_column = tl.minimum(first_column + BLOCK_N + tl.arange(0, EXTRA_N), columns - 1)
            extra_ptrs = w_ptr + (extra_column.to(tl.int64) * depth)[None, :]
        for done in range(0, depth, BLOCK_K):
            j = tl.multiple_of(done, BLOCK_K) + tl.arange(0, BLOCK_K)  # tap · in_channels + channel
            tap = j // in_channels
            t = in_start + in_time[:, None] + (tap * dilation)[None, :]
            offsets = (in_time * in_channels)[:, None] + (j + tap * (dilation - 1) * in_channels)[None, :]
            x = tl.load(x_ptr + offsets, mask=(t >= 0) & (t < in_end) & (j < depth)[None, :], other=0.0)
            w = tl.load(weight_ptrs + j[:, None], mask=(j < depth)[:, None], other=0.0)
            if PRECISION == ROUND_TO_TF32:
                if USE_PTX:
                    x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
                else:
                    x = round_to_tf32(x)
            v = _dot(x, w, v, PRECISION)
            if EXTRA_N > 0:
                extra = _dot(
                    x, tl.load(extra_ptrs + j[:, None], mask=(j < depth)[:, None], other=0.0), extra, PRECISION
                )
    else:
        channel = column % out_channels
        for k in range(taps):
            s = in_time + k * dilation
            inside = ((in_start + s >= 0) & (in_start + s < in_end))[:, None] & (column < columns)[None, :]
            term = tl.load(x_ptr + (s * in_channels)[:, None] + channel[None, :], mask=inside, other=0.0).to(tl.float32)
            if MODE == DEPTHWISE:
                term *= tl.load(w_ptr + k * columns + column, mask=column < columns, other=0.0)[None, :]
            v += term

    # A large tile goes through the epilogue in parts. Looping over them needs fewer registers and compiles much faster.
    PART_N: tl.constexpr = (BLOCK_N + EXTRA_N) // PARTS
    if PARTS == 4:
        front, back = _halves(v)
        v0, v1 = _halves(front)
        v2, v3 = _halves(back)
    elif PARTS == 3:
        v0, v1 = _halves(v)
        v2 = extra
    elif PARTS == 2:
        v0, v1 = _halves(v)
    else:
        v0 = v
    base = (clip.to(tl.int64) * out_length + out_start) * out_channels
    for part in range(PARTS):
        n = first_column + part * PART_N + tl.arange(0, PART_N)
        phase, c = n // out_channels, n % out_channels
        time = out_start + out_time[:, None] + (phase * interleave)[None, :]
        live = (time >= 0) & (time < out_length) & (n < columns)[None, :]
        at = (out_time * out_channels)[:, None] + (n + phase * (interleave - 1) * out_channels)[None, :]
        # These loads use masks instead of branches, so that they are all in flight at once.
        residual = tl.load(r0_ptr + base + at, mask=live & (n < columns * tl.minimum(residuals, 1))[None, :], other=0.0)
        alpha = _load_vector(alpha_ptr, (activation == SNAKE).to(tl.int32), clip, out_channels, c, 0.0)
        gain = _load_vector(gain_ptr, (activation == SNAKE).to(tl.int32), clip, out_channels, c, 0.0)
        y = v0 + _load_vector(bias_ptr, bias_clips, clip, out_channels, c, 0.0)[None, :]
        if scale_clips + shift_clips > 0:
            y *= _load_vector(scale_ptr, scale_clips, clip, out_channels, c, 1.0)[None, :]
            y += _load_vector(shift_ptr, shift_clips, clip, out_channels, c, 0.0)[None, :]
        if MODE == POINTWISE:
            y *= _load_vector(gate_ptr, gate_clips, clip, out_length, out_start + out_time, 1.0)[:, None]
        y += residual.to(tl.float32)
        if residuals > 1:
            y += tl.load(r1_ptr + base + at, mask=live, other=0.0).to(tl.float32)
        y *= factor
        if keep_input > 0:
            tl.store(kept_ptr + base + at, y, mask=live)
        y = _activate(y, activation, slope, alpha, gain, FAST_SINE & USE_PTX)
        if y_ptr.dtype.element_ty == tl.float32:
            y = tl.where(to_tf32 > 0, round_to_tf32(y), y)
        tl.store(y_ptr + base + at, y, mask=live)
        if PARTS > 1:  # registers cannot be indexed at run time, so shift the next part into v0
            v0 = v1
        if PARTS > 2:
            v1 = v2
        if PARTS > 3:
            v2 = v3


class _Tiling(NamedTuple):
    """The part of a launch that does not depend on the signal's length."""

    block_t: int
    column_blocks: int
    vectors: tuple[int, int]
    constants: tuple[int, ...]
    options: tuple[int, tuple[int, ...], bool, int]  # the last fields of a Launch


def _tiling(weight: PackedWeight, dtype: torch.dtype, config: Config, card: Card, use_pdl: bool) -> _Tiling:
    """Return the tiling for this config. The pipeline gets fewer stages if they would not fit in shared memory."""
    mode = DEPTHWISE if weight.depthwise else DENSE if weight.taps else POINTWISE
    columns = weight.phases * weight.out_channels
    precision = NATIVE if not weight.tf32 else TF32 if weight.rounded_input else ROUND_TO_TF32
    if mode is DENSE:
        block_t, block_n, block_k, warps = (config[key] for key in ("block_t", "block_n", "block_k", "warps"))
        stages = max(1, min(config["stages"], card.shared_bytes // ((block_t + block_n) * block_k * dtype.itemsize)))
        if dtype == torch.bfloat16 and runtime.interpreting():  # the interpreter's `dot` lacks bfloat16
            precision = WIDENED
    else:
        block_t, block_n, block_k, warps, stages = (64, 32, 0, 4, 1) if columns % 64 else (32, 64, 0, 4, 1)
    in_width, out_width = (load_width(channels, dtype) for channels in (weight.in_channels, weight.out_channels))
    vectors = weight.in_channels // in_width, weight.out_channels // out_width
    fast_sine = weight.tf32 or dtype != torch.float32  # the hardware sine's error shows only in full float32
    parts, extra = min(block_n // 32, 4) if mode is DENSE else 1, 32 * (block_n == 96)
    tile = block_t, block_n - extra, block_k, extra, parts
    constants = (mode.value, precision.value, fast_sine, in_width, out_width, *tile, use_pdl)
    return _Tiling(block_t, cdiv(columns, block_n), vectors, constants, (warps, _ALIGNED, use_pdl, stages))


def _launch(
    tiling: _Tiling, x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor
) -> Launch:
    """Build the launch for one length. Every layer calls this for each new length, so it does as little as it can."""
    bias, scale, shift, alpha, gain, gate, residuals, factor, activation, slope, keep_input, *_ = epilogue
    lengths = epilogue.lengths
    matrix, _, _, taps, step, dilation, phases, interleave, *_ = weight
    (batch, _, in_length), out_length, spare = x.shape, y.shape[2], placeholder(x.device, torch.float32)
    row_blocks = cdiv(cdiv(out_length + crop, phases * interleave) * interleave, tiling.block_t)
    vectors = [spare if each is None else each for each in (bias, scale, shift, alpha, gain, gate)]
    clips = [0 if each is None else each.shape[0] for each in (bias, scale, shift, gate)]
    tensors = (
        x,
        matrix,
        y,
        kept,
        *(*residuals, y, y)[:MAX_RESIDUALS],
        *vectors,
        placeholder(x.device, torch.int32) if lengths is None else lengths,
    )
    scalars = (
        in_length, out_length, *tiling.vectors, row_blocks, taps or 1, step, dilation, phases, interleave, left, crop,
        *clips, len(residuals), int(keep_input), reference.ACTIVATIONS.index(activation), float(factor), float(slope),
        int(lengths is not None), int(epilogue.to_tf32),
    )  # fmt: skip
    grid = batch * row_blocks * tiling.column_blocks
    return Launch(conv_kernel, grid, tensors, scalars, tiling.constants, *tiling.options)


def make_launch(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config,
    card: Card | None = None,
) -> Launch:  # fmt: skip
    tiling = _tiling(weight, x.dtype, config, card or card_of(x.device), supports_pdl(x.device))
    return _launch(tiling, x, weight, left, crop, epilogue, y, kept)


_tilings: dict[tuple[object, ...], tuple[list[_Tiling], int]] = {}


def _load_tilings(x: Tensor, weight: PackedWeight, config: Config) -> tuple[list[_Tiling], int]:
    """Return the tilings for short, medium and long signals, and the output size from which a signal is medium.

    That size gives each multiprocessor one tile of 64 × 64. All three tilings are compiled here, so that no later call
    stops to compile. A tiling that fails to compile is replaced by one that works.
    """
    card, tilings = card_of(x.device), list[_Tiling]()
    for size in ("short", "medium", "long"):
        settings = {**default_config(weight, card.architecture, size), **config}
        tiling = _tiling(weight, x.dtype, settings, card, supports_pdl(x.device))
        try:
            _launch(tiling, x, weight, 0, 0, Epilogue(), x, x).load()
        except runtime.KernelError:
            if not tilings and size == "long":
                raise
            tilings += tilings[-1:]
        else:
            tilings.append(tiling)
    return (tilings[:1] * 2 + tilings)[-3:], card.multiprocessors * 64 * 64


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config
) -> None:
    if weight.library:
        return pointwise(reference.product(x, weight, left, crop, y.shape[2]), epilogue, y, kept)
    if (found := _tilings.get(key := (x.device, x.dtype, weight[1:], *config.items()))) is None:
        found = _tilings[key] = _load_tilings(x, weight, config)
    (tilings, unit), size = found, y.numel()
    return _launch(tilings[(size >= unit) + (size >= 4 * unit)], x, weight, left, crop, epilogue, y, kept).run()


def pointwise(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
    channels = x.shape[1]
    convolve(x, PackedWeight(x, channels, channels, taps=0, step=1, dilation=1), 0, 0, epilogue, y, kept, {})
