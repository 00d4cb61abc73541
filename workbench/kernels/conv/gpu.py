"""The convolution in Triton, as an implicit GEMM: `weights.py` has the formula.

A program computes BLOCK_T rows by BLOCK_N columns. It gathers its rows of the im2col matrix straight from x, so that
matrix is never stored. The loop runs over taps and input channels as one axis, so few channels waste no part of a tile.

Lengths, channel counts, the geometry and the parts of the epilogue are all run-time arguments. So the layers of a model
share a handful of compiled kernels, and a new length needs none.
"""

import functools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch, card_of
from .._common.layout import channels_last
from .._common.validation import Config
from ..snake.gpu import activate
from . import reference
from .op import MAX_RESIDUALS, Epilogue
from .tiling import default_config, load_width, pack  # noqa: F401 (`pack` is part of a back end)
from .weights import PackedWeight

DENSE, DEPTHWISE, POINTWISE = (tl.constexpr(mode) for mode in range(3))
NATIVE, TF32, WIDENED = (tl.constexpr(precision) for precision in range(3))
SNAKE, RELU, LEAKY_RELU, ELU, SILU, TANH = (tl.constexpr(code) for code in range(1, len(reference.ACTIVATIONS)))
E0, E1, E2, E3, E4, E5, E6 = (tl.constexpr(term) for term in reference.EXPM1)


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    """For u ≤ 0. Near zero, eᵘ − 1 would cancel."""
    small = u * (E0 + u * (E1 + u * (E2 + u * (E3 + u * (E4 + u * (E5 + u * E6))))))
    return tl.where(u > -0.35, small, tl.exp(u) - 1)


@triton.jit
def _activate(
    y: tl.tensor, activation: tl.tensor, slope: tl.tensor, alpha_ptrs: tl.tensor, gain_ptrs: tl.tensor
) -> tl.tensor:
    if activation == SNAKE:
        y = activate(y, tl.load(alpha_ptrs)[None, :], tl.load(gain_ptrs)[None, :], False)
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
def _halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of its columns."""
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _load_vector(
    vector_ptr: tl.tensor, clips: tl.tensor, clip: tl.tensor, size: tl.tensor, index: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    """From [clips, size], where one clip serves the whole batch, and none means that there is no such vector."""
    offset = tl.where(clips > 1, clip, 0).to(tl.int64) * size
    return tl.load(vector_ptr + offset + index, mask=index < tl.where(clips > 0, size, 0), other=ABSENT)


@triton.jit
def conv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, kept_ptr: tl.tensor, r0_ptr: tl.tensor, r1_ptr: tl.tensor,
    bias_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor, alpha_ptr: tl.tensor, gain_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    in_length: tl.int32, out_length: tl.int32, in_vectors: tl.int32, out_vectors: tl.int32, row_blocks: tl.int32,
    taps: tl.int32, step: tl.int32, dilation: tl.int32, phases: tl.int32, interleave: tl.int32, left: tl.int32,
    crop: tl.int32, bias_clips: tl.int32, scale_clips: tl.int32, shift_clips: tl.int32, gate_clips: tl.int32,
    residuals: tl.int32, keep_input: tl.int32, activation: tl.int32, factor: tl.float32, slope: tl.float32,
    MODE: tl.constexpr, PRECISION: tl.constexpr, IN_WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Channel counts come as a number of vectors times a width, which tells the compiler how wide a load may be."""
    in_channels, out_channels = in_vectors * IN_WIDTH, out_vectors * OUT_WIDTH
    columns = phases * out_channels
    column_blocks = (columns + BLOCK_N - 1) // BLOCK_N
    first_column = tl.program_id(0) % column_blocks * BLOCK_N
    column = first_column + tl.arange(0, BLOCK_N)
    clip = tl.program_id(0) // column_blocks // row_blocks
    first_row = tl.program_id(0) // column_blocks % row_blocks * BLOCK_T

    # Pointers advance to the program's first sample in 64 bits. Times count from there, so offsets fit 32 bits.
    row = first_row % interleave + tl.arange(0, BLOCK_T)
    in_start = first_row // interleave * step - left
    out_start = first_row // interleave * phases * interleave - crop
    in_time = row // interleave * step + row % interleave
    out_time = row // interleave * phases * interleave + row % interleave
    x_ptr += (clip.to(tl.int64) * in_length + in_start) * in_channels

    v = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
    if MODE == DENSE:
        depth = taps * in_channels
        # Columns past the end repeat the last one, and are not stored.
        weight_ptrs = w_ptr + (tl.minimum(column, columns - 1).to(tl.int64) * depth)[None, :]
        for done in range(0, depth, BLOCK_K):
            j = tl.multiple_of(done, BLOCK_K) + tl.arange(0, BLOCK_K)  # tap · in_channels + channel
            tap = j // in_channels
            t = in_start + in_time[:, None] + (tap * dilation)[None, :]
            offsets = (in_time * in_channels)[:, None] + (j + tap * (dilation - 1) * in_channels)[None, :]
            x = tl.load(x_ptr + offsets, mask=(t >= 0) & (t < in_length) & (j < depth)[None, :], other=0.0)
            w = tl.load(weight_ptrs + j[:, None], mask=(j < depth)[:, None], other=0.0)
            if PRECISION == TF32:  # tensor cores would truncate x, and that bias adds up over a model's layers
                x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
                v = tl.dot(x, w, v, input_precision="tf32")
            elif PRECISION == WIDENED:
                v = tl.dot(x.to(tl.float32), w.to(tl.float32), v, input_precision="ieee")
            else:
                v = tl.dot(x, w, v, input_precision="ieee")
    else:
        channel = column % out_channels
        for k in range(taps):
            s = in_time + k * dilation
            inside = ((in_start + s >= 0) & (in_start + s < in_length))[:, None] & (column < columns)[None, :]
            term = tl.load(x_ptr + (s * in_channels)[:, None] + channel[None, :], mask=inside, other=0.0).to(tl.float32)
            if MODE == DEPTHWISE:
                term *= tl.load(w_ptr + k * columns + column, mask=column < columns, other=0.0)[None, :]
            v += term

    # The epilogue takes a large tile in parts. A loop over them keeps it in fewer registers, and compiles much faster.
    PARTS: tl.constexpr = 4 if BLOCK_N >= 128 else 2 if BLOCK_N == 64 and MODE == DENSE else 1
    PART_N: tl.constexpr = BLOCK_N // PARTS
    if PARTS == 4:
        front, back = _halves(v)
        v0, v1 = _halves(front)
        v2, v3 = _halves(back)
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
        y = v0 + _load_vector(bias_ptr, bias_clips, clip, out_channels, c, 0.0)[None, :]
        y *= _load_vector(scale_ptr, scale_clips, clip, out_channels, c, 1.0)[None, :]
        y += _load_vector(shift_ptr, shift_clips, clip, out_channels, c, 0.0)[None, :]
        if MODE == POINTWISE:
            y *= _load_vector(gate_ptr, gate_clips, clip, out_length, out_start + out_time, 1.0)[:, None]
        if residuals > 0:
            y += tl.load(r0_ptr + base + at, mask=live, other=0.0).to(tl.float32)
        if residuals > 1:
            y += tl.load(r1_ptr + base + at, mask=live, other=0.0).to(tl.float32)
        y *= factor
        if keep_input > 0:
            tl.store(kept_ptr + base + at, y, mask=live)
        tl.store(y_ptr + base + at, _activate(y, activation, slope, alpha_ptr + c, gain_ptr + c), mask=live)
        if PARTS > 1:  # registers cannot be indexed at run time, so the next part moves up
            v0 = v1
        if PARTS == 4:
            v1 = v2
            v2 = v3


def make_launch(
    x: Tensor, weight: PackedWeight | None, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor,
    config: Config, shared_bytes: int = 1 << 16,
) -> Launch:  # fmt: skip
    """Without a weight, the epilogue alone. The pipeline gets fewer stages if they would not fit `shared_bytes`."""
    (batch, in_channels, in_length), (_, out_channels, out_length), dtype = x.shape, y.shape, x.dtype
    mode = POINTWISE if weight is None else DEPTHWISE if weight.depthwise else DENSE
    weight = weight or PackedWeight(x, in_channels, out_channels, 1, 1, 1)
    columns, precision = weight.phases * out_channels, TF32 if weight.tf32 else NATIVE
    if mode is DENSE:
        block_t, block_n, block_k, warps = (config[key] for key in ("block_t", "block_n", "block_k", "warps"))
        stages = max(1, min(config["stages"], shared_bytes // ((block_t + block_n) * block_k * dtype.itemsize)))
        if dtype == torch.bfloat16 and runtime.interpreting():  # its `dot` takes bfloat16 for integers
            precision = WIDENED
    else:
        block_t, block_n, block_k, warps, stages = (64, 32, 0, 4, 1) if columns % 64 else (32, 64, 0, 4, 1)
    rows = cdiv(out_length + crop, weight.phases * weight.interleave) * weight.interleave
    row_blocks, in_width, out_width = (
        cdiv(rows, block_t),
        load_width(in_channels, dtype),
        load_width(out_channels, dtype),
    )
    spare, residuals = _placeholder(x.device), (*epilogue.residuals, y, y)[:MAX_RESIDUALS]
    tensors = (x, weight.matrix, y, kept, *residuals, *[spare if each is None else each for each in epilogue.vectors])
    clips = [0 if each is None else each.shape[0] for each in (*epilogue.vectors[:3], epilogue.gate)]
    scalars = (
        in_length, out_length, in_channels // in_width, out_channels // out_width, row_blocks,
        weight.taps, weight.step, weight.dilation, weight.phases, weight.interleave, left, crop, *clips,
        len(epilogue.residuals), int(epilogue.keep_input), reference.ACTIVATIONS.index(epilogue.activation),
        float(epilogue.factor), float(epilogue.slope),
    )  # fmt: skip
    constants = (mode.value, precision.value, in_width, out_width, block_t, block_n, block_k)
    grid = batch * row_blocks * cdiv(columns, block_n)
    return Launch(conv_kernel, grid, tensors, scalars, constants, warps, tuple(range(11)), stages=stages)


@functools.cache
def _placeholder(device: torch.device) -> Tensor:
    """It stands for an absent vector, and is never read."""
    return torch.empty(0, dtype=torch.float32, device=device)


def _cudnn_product(x: Tensor, weight: PackedWeight, left: int, crop: int, length: int) -> Tensor:
    span = (cdiv(length + crop, weight.phases) - 1) * weight.step + (weight.taps - 1) * weight.dilation + 1
    padding = left if left == span - left - x.shape[2] >= 0 else 0  # cuDNN pads both sides alike
    rows = x.mT[:, max(-left, 0) : max(span - left, 0)]
    if not padding and rows.shape[1] < span:
        before = min(max(left, 0), span)
        rows = F.pad(rows, (0, 0, before, span - before - rows.shape[1]))
    with torch.autocast(x.device.type, enabled=False):
        y = F.conv2d(rows.mT[:, :, None], weight.matrix, None, (1, weight.step), (0, padding), (1, weight.dilation))
    return channels_last(y[:, :, 0].mT.reshape(len(x), -1, weight.out_channels)[:, crop : crop + length].mT)


_large_tiles_fit: dict[tuple[object, ...], bool] = {}


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config
) -> None:
    if weight.library:
        return pointwise(_cudnn_product(x, weight, left, crop, y.shape[2]), epilogue, y, kept)
    card = card_of(x.device)

    def launch(short: bool) -> Launch:
        settings = {**default_config(weight, card.architecture, short), **config}
        return make_launch(x, weight, left, crop, epilogue, y, kept, settings, card.shared_bytes)

    if (key := (x.device, x.dtype, *weight[1:], *config.items())) not in _large_tiles_fit:
        launch(short=True).load()  # both now, so that no later length stops to compile
        try:
            launch(short=False).load()
            _large_tiles_fit[key] = True
        except runtime.BackendError:  # how much shared memory they take depends on Triton's version
            _large_tiles_fit[key] = False
    return launch(short=y.numel() < card.multiprocessors * 64 * 64 or not _large_tiles_fit[key]).run()


def pointwise(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
    make_launch(x, None, 0, 0, epilogue, y, kept, {}).run()
