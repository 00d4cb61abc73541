"""The convolution in Triton, as an implicit GEMM: `weights.py` has the formula.

A tile has BLOCK_T rows and BLOCK_N + EXTRA_N columns. Triton's blocks are powers of two, so the 96 columns of many
vocoders are split into 64 and 32. The rows of the im2col matrix come straight from x, so that matrix is never stored.

There are two ways to load them. With pointers, the loop runs over taps and input channels as one axis, so few channels
waste no part of a tile. With tensor descriptors (TMA), a tap is the same block of x at another time, and the hardware
fills in the zero padding, so the loop has no address arithmetic and no masks.

Lengths, channel counts, a dense layer's geometry and the parts of the epilogue are run-time arguments. So a model's
layers share a handful of compiled kernels, and a new length needs none.
"""

import triton
import triton.language as tl

from ..._common.triton_utils import column_parts, in_range, pdl_wait, rotated, round_to_tf32
from .epilogue import apply_activation, finish, load_snake, load_vector

DENSE, DEPTHWISE, POINTWISE = (tl.constexpr(mode) for mode in range(3))
NATIVE, WIDENED, TF32, ROUND_TO_TF32, THREE_TF32 = (tl.constexpr(precision) for precision in range(5))
MAX_SPLITS = tl.constexpr(8)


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
def _quotient(n: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Return n // d, given ⌈2³¹ / d⌉, if n · d < 2³¹. Dividing in each step would delay the tensor cores."""
    return tl.umulhi(tl.cast(2 * n, tl.uint32), reciprocal.to(tl.uint32)).to(tl.int32)


@triton.jit
def _divide(n: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Return n // d and n % d, for n ≥ 0. An unsigned division takes half as many instructions."""
    n, d = tl.cast(n, tl.uint32), tl.cast(d, tl.uint32)
    return (n // d).to(tl.int32), (n % d).to(tl.int32)


@triton.jit
def _load_weights(
    w: tl.tensor, first: tl.tensor, columns: tl.tensor, j: tl.tensor, depth: tl.tensor, COUNT: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load rows `j` of COUNT columns. With a descriptor, `j` is the first row. Columns past the end are arbitrary."""
    if USE_TMA:
        block = w.load([first, j]).T
    else:
        column = tl.minimum(first + tl.arange(0, COUNT), columns - 1).to(tl.int64)
        block = tl.load(w + (column * depth)[None, :] + j[:, None], mask=(j < depth)[:, None], other=0.0)
    return block


@triton.jit
def _multiply(
    x: tl.tensor, w: tl.tensor, first: tl.tensor, sizes: tl.tuple, total: tl.tensor, PRECISION: tl.constexpr,
    USE_TMA: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `total` plus the product of x and one block of the weights.

    THREE_TF32 has float32's accuracy: each operand is a TF32 value plus a remainder, and the weights' remainders are
    further columns. Tensor cores truncate their sums, so the running total is kept outside them.
    """
    columns, j, depth = sizes
    block = _load_weights(w, first, columns, j, depth, total.shape[1], USE_TMA)
    rounded = x
    if PRECISION >= ROUND_TO_TF32:
        if USE_PTX:
            rounded = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
        else:
            rounded = round_to_tf32(x)
    if PRECISION == THREE_TF32:
        remainder = _load_weights(w, first + columns, 2 * columns, j, depth, total.shape[1], USE_TMA)
        small = _dot(x - rounded, block, _dot(rounded, remainder, tl.zeros_like(total), TF32), TF32)
        total += _dot(rounded, block, small, TF32)
    else:
        total = _dot(rounded, block, total, PRECISION)
    return total


@triton.jit
def _zero_past_end(
    x_ptr: tl.tensor, first: tl.tensor, stop: tl.tensor, channels: tl.tensor, USE_PTX: tl.constexpr
) -> None:
    """Write zeros to the padding of a masked signal, as a tensor descriptor knows only where its buffer ends."""
    x_ptr += first.to(tl.int64) * channels
    for done in range(0, (stop - first) * channels, 2048):
        i = done + tl.arange(0, 2048)
        tl.store(x_ptr + i, 0.0, mask=i < (stop - first) * channels)
    if USE_PTX:  # TMA sees ordinary stores only after this fence
        tl.inline_asm_elementwise("fence.proxy.async; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit
def _sum_splits(
    v: tl.tensor, partial_ptr: tl.tensor, counter_ptr: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> tl.tuple:
    """Return the sum of a tile's partial products, and whether this program has it, as the last one to finish.

    The order of the sum is fixed, so the result does not depend on which program that is.
    """
    ROWS: tl.constexpr = v.shape[0]
    COLUMNS: tl.constexpr = v.shape[1]
    partial_ptrs = partial_ptr + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(partial_ptrs + split * ROWS * COLUMNS, v)
    tl.debug_barrier()
    is_last = tl.atomic_add(counter_ptr, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(counter_ptr, 0)
        v = tl.zeros([ROWS, COLUMNS], tl.float32)
        for each in tl.static_range(MAX_SPLITS):
            exists = tl.full([ROWS, COLUMNS], each, tl.int32) < splits
            v += tl.load(partial_ptrs + each * ROWS * COLUMNS, mask=exists, other=0.0, cache_modifier=".cg")
    return v, is_last


@triton.jit
def _hidden(
    v: tl.tensor, FIRST: tl.constexpr, bias: tl.tuple, activation: tl.tuple, COSTLY: tl.constexpr,
    FAST_SINE: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a residual unit's hidden signal, which never leaves the registers."""
    channels, bias_ptr, bias_clips, clip = bias
    channel = FIRST + tl.arange(0, v.shape[1])
    v += load_vector(bias_ptr, bias_clips, clip, channels, channel, 0.0)[None, :]
    v = apply_activation(v, activation, load_snake(activation, channels, channel), COSTLY, FAST_SINE)
    return round_to_tf32(v) if PRECISION >= TF32 else v


@triton.jit
def conv_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, kept_ptr: tl.tensor, r0_ptr: tl.tensor, r1_ptr: tl.tensor,
    bias_ptr: tl.tensor, scale_ptr: tl.tensor, shift_ptr: tl.tensor, alpha_ptr: tl.tensor, gain_ptr: tl.tensor,
    second_ptr: tl.tensor, hidden_bias_ptr: tl.tensor, hidden_alpha_ptr: tl.tensor, hidden_gain_ptr: tl.tensor,
    partial_ptr: tl.tensor, gate_ptr: tl.tensor, lengths_ptr: tl.tensor, counters_ptr: tl.tensor,
    x_blocks: tl.tensor, w_blocks: tl.tensor, extra_blocks: tl.tensor, y_blocks: tl.tensor, kept_blocks: tl.tensor,
    r0_blocks: tl.tensor, r1_blocks: tl.tensor,
    in_length: tl.int32, out_length: tl.int32, in_vectors: tl.int32, column_vectors: tl.int32, out_vectors: tl.int32,
    taps: tl.int32, step: tl.int32, dilation: tl.int32, phases: tl.int32, interleave: tl.int32, left: tl.int32,
    crop: tl.int32, programs: tl.int32, splits: tl.int32, masked: tl.int32, per_steps: tl.int64, per_step: tl.int64,
    bias_clips: tl.int32, scale_clips: tl.int32, shift_clips: tl.int32, gate_clips: tl.int32, residuals: tl.int32,
    factor: tl.float32, keep_input: tl.int32, to_tf32: tl.int32, activation: tl.int32, slope: tl.float32,
    hidden_bias_clips: tl.int32, hidden_activation: tl.int32, hidden_slope: tl.float32, epsilon: tl.float32,
    MODE: tl.constexpr, PRECISION: tl.constexpr, FAST_SINE: tl.constexpr, IN_WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    EXTRA_N: tl.constexpr, PART_N: tl.constexpr, COSTLY: tl.constexpr, IS_UNIT: tl.constexpr, SPLIT_K: tl.constexpr,
    USE_TMA: tl.constexpr, PERSISTENT: tl.constexpr, USE_PDL: tl.constexpr, LAYER_NORM: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute tiles of the product, and apply the epilogue to them. Each clip has `programs` × `splits` programs.

    A channel count is passed as a vector count times a constant width, so the compiler knows how wide a load may be.
    A PERSISTENT program takes several tiles, and loads the next during its epilogue. With SPLIT_K, `splits` programs
    share the loop of one tile. With IS_UNIT, a tile holds all the columns, and a 1 × 1 convolution follows.
    """
    PARTS: tl.constexpr = (BLOCK_N + EXTRA_N) // PART_N
    # Triton 3.3 takes only two operands in an `and`.
    UNROLL: tl.constexpr = PARTS if PERSISTENT or ((USE_TMA and EXTRA_N > 0) and not IS_UNIT) else 1
    PIPELINED: tl.constexpr = IS_UNIT and USE_TMA  # the next part's weights and residual are loaded during this part
    in_channels, columns, out_channels = in_vectors * IN_WIDTH, column_vectors * OUT_WIDTH, out_vectors * OUT_WIDTH
    depth, program = taps * in_channels, tl.program_id(0) // splits if SPLIT_K else tl.program_id(0)
    clip, first_tile = _divide(program, programs)
    in_end = tl.maximum(tl.load(lengths_ptr + 2 * clip, mask=masked > 0, other=in_length), 0)
    out_end = tl.load(lengths_ptr + 2 * clip + 1, mask=masked > 0, other=out_length)
    rows = tl.cdiv(out_end + (0 if USE_TMA else crop), phases * interleave) * interleave
    column_blocks = tl.cdiv(columns, BLOCK_N + EXTRA_N)
    tiles = tl.cdiv(rows, BLOCK_T) * column_blocks
    pdl_wait(USE_PDL)
    if first_tile >= tiles:
        return
    x_ptr += clip.to(tl.int64) * in_length * in_channels
    if USE_TMA:
        steps, left_rows = tl.cdiv(in_channels, BLOCK_K), tl.where(left > 0, left + step - 1, left) // step
        first_phase = left_rows * step - left
        reach = (taps - 1) * dilation - left + 1 + tl.minimum(crop, 1)  # row r reads no time from r · step + reach on
        last_block = (tiles - 1 - (tiles - 1 - first_tile) % programs) // column_blocks
        if (in_end < in_length) & ((last_block * BLOCK_T + BLOCK_T - 1) * step + reach > in_end):
            _zero_past_end(x_ptr, in_end, tl.minimum((rows - 1) * step + reach, in_length), in_channels, USE_PTX)

    if MODE == DENSE:
        first_k, stop_k = 0, taps * steps if USE_TMA else tl.cdiv(depth, BLOCK_K)
        if SPLIT_K:
            first_k = tl.program_id(0) % splits * tl.cdiv(stop_k, splits)
            stop_k = tl.minimum(first_k + tl.cdiv(stop_k, splits), stop_k)

    for index in tl.range(
        first_tile if PERSISTENT else 0, tiles if PERSISTENT else 1, programs if PERSISTENT else 1, flatten=PERSISTENT
    ):
        tile = index if PERSISTENT else first_tile
        first_row, first_column = tile // column_blocks * BLOCK_T, tile % column_blocks * (BLOCK_N + EXTRA_N)
        if USE_TMA:  # the phases that the crop moves to the row before take their inputs from one row later
            in_row = first_row + (first_column < crop * out_channels).to(tl.int32) - left_rows
        else:  # pointers advance to the tile's first sample in 64 bits. Times are relative to it, so offsets fit 32
            first_group, first_member = _divide(first_row, interleave)
            group, member = _divide(first_member + tl.arange(0, BLOCK_T), interleave)  # q and m in the formula
            in_start, out_start = first_group * step - left, first_group * phases * interleave - crop
            in_time, out_time = group * step + member, group * (phases * interleave) + member
            start_ptr = x_ptr + in_start.to(tl.int64) * in_channels

        v = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
        extra = tl.zeros([BLOCK_T, EXTRA_N if EXTRA_N else 16], tl.float32)
        if MODE == DENSE:
            for k in range(first_k, stop_k):
                if USE_TMA:
                    tap = _quotient(k, per_steps)
                    c, t = (k - tap * steps) * BLOCK_K, first_phase + tap * dilation
                    j, q = tap * in_channels + c, _quotient(t, per_step)
                    x = tl.reshape(x_blocks.load([clip, t - q * step, in_row + q, c]), [BLOCK_T, BLOCK_K])
                else:
                    j = k * BLOCK_K + tl.arange(0, BLOCK_K)  # tap · in_channels + channel
                    tap, _ = _divide(j, in_channels)
                    t = (in_start + in_time)[:, None] + (tap * dilation)[None, :]
                    offsets = (in_time * in_channels)[:, None] + (j + tap * (dilation - 1) * in_channels)[None, :]
                    x = tl.load(
                        start_ptr + offsets, mask=in_range(t, tl.where(j < depth, in_end, 0)[None, :]), other=0.0
                    )
                sizes = columns, j, depth
                v = _multiply(x, w_blocks if USE_TMA else w_ptr, first_column, sizes, v, PRECISION, USE_TMA, USE_PTX)
                if EXTRA_N > 0:
                    w = extra_blocks if USE_TMA else w_ptr
                    extra = _multiply(x, w, first_column + BLOCK_N, sizes, extra, PRECISION, USE_TMA, USE_PTX)
        else:
            column = first_column + tl.arange(0, BLOCK_N)
            for k in tl.range(BLOCK_K, loop_unroll_factor=BLOCK_K if BLOCK_K < 8 else 8):  # the taps
                s = in_time + k * dilation
                inside = in_range(in_start + s, in_end)[:, None] & (column < columns)[None, :]
                offsets = (s * in_channels)[:, None] + (column % in_channels)[None, :]
                term = tl.load(start_ptr + offsets, mask=inside, other=0.0).to(tl.float32)
                if MODE == DEPTHWISE:
                    term *= tl.load(w_ptr + k * columns + column, mask=column < columns, other=0.0)[None, :]
                v += term

        parts = tl.cdiv(out_channels, PART_N) if IS_UNIT else PARTS
        if SPLIT_K:  # noqa: SIM102 (the first test is made at compile time)
            if splits > 1:
                own_ptr = partial_ptr + program * splits * BLOCK_T * BLOCK_N
                v, is_last = _sum_splits(v, own_ptr, counters_ptr + program, tl.program_id(0) % splits, splits)
                parts = tl.where(is_last, parts, 0)
        if IS_UNIT:
            first = columns, hidden_bias_ptr, hidden_bias_clips, clip
            inner = hidden_activation, hidden_slope, hidden_alpha_ptr, hidden_gain_ptr
            hidden = _hidden(v, 0, first, inner, COSTLY, FAST_SINE & USE_PTX, PRECISION).to(y_ptr.dtype.element_ty)
            if EXTRA_N > 0:
                more = _hidden(extra, BLOCK_N, first, inner, COSTLY, FAST_SINE & USE_PTX, PRECISION).to(hidden.dtype)
        else:
            pending = column_parts(v, PART_N) + column_parts(extra, PART_N) if EXTRA_N else column_parts(v, PART_N)

        # A tile goes through the epilogue in parts, which needs fewer registers. A loop compiles much faster, and an
        # unrolled one lets a part's TMA store overlap the next part.
        for part in tl.range(
            0, parts if IS_UNIT or SPLIT_K else PARTS, num_stages=1 + PIPELINED, loop_unroll_factor=UNROLL
        ):
            start = first_column + part * PART_N
            n = start + tl.arange(0, PART_N)
            if IS_UNIT:
                y = tl.zeros([BLOCK_T, PART_N], tl.float32)
                second = _load_weights(second_ptr, start, out_channels, tl.arange(0, BLOCK_N), columns, PART_N, False)
                y = _dot(hidden, second, y, PRECISION)
                if EXTRA_N > 0:
                    rest = BLOCK_N + tl.arange(0, EXTRA_N)
                    y = _dot(
                        more, _load_weights(second_ptr, start, out_channels, rest, columns, PART_N, False), y, PRECISION
                    )
            else:
                y, pending = pending[0], rotated(pending)
            gate = 1.0
            if USE_TMA:  # a part past the last column gets a channel past the end, so nothing of it is stored
                phase = tl.minimum(start // out_channels, phases - 1)
                channel, signals = n - phase * out_channels, (y_blocks, kept_blocks, r0_blocks, r1_blocks)
                place = clip, (phase + phases - crop) % phases, first_row, start - phase * out_channels
            else:
                phase, channel = _divide(n, out_channels)
                time = out_start + out_time[:, None] + (phase * interleave)[None, :]
                live = in_range(time, tl.where(phase < phases, out_length, 0)[None, :])
                at = (out_time * out_channels)[:, None] + (n + phase * (interleave - 1) * out_channels)[None, :]
                place = at, live, live & (phase < phases * tl.minimum(residuals, 1))[None, :]
                base = (clip.to(tl.int64) * out_length + out_start) * out_channels
                signals = y_ptr + base, kept_ptr + base, r0_ptr + base, r1_ptr + base
                if MODE == POINTWISE:
                    gate = load_vector(gate_ptr, gate_clips, clip, out_length, out_start + out_time, 1.0)[:, None]
            vectors = bias_ptr, bias_clips, scale_ptr, scale_clips, shift_ptr, shift_clips
            flags, outer = (residuals, factor, keep_input, to_tf32, epsilon), (activation, slope, alpha_ptr, gain_ptr)
            finish(
                y, channel, out_channels, clip, signals, place, vectors, gate, flags, outer, COSTLY,
                FAST_SINE & USE_PTX, USE_TMA, PIPELINED, LAYER_NORM,
            )  # fmt: skip
