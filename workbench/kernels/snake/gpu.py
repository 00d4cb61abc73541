"""The Snake activations in Triton.

`direct_kernel` evaluates the formula in `variant.py` as it is written. For BigVGAN's filters that takes 72 loads and 12
sines per output. `polyphase_kernel` computes each upsampled sample once, from only the taps that do not meet an
inserted zero, and reuses it for every output that needs it.

A "run" is ELEMS_PER_THREAD consecutive outputs, which one thread computes in registers.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .._common import cdiv
from .._common.launch import Launch
from .._common.triton_utils import pack_columns, unpack_columns
from .._common.validation import Config
from . import reference
from .variant import Variant

EPSILON = tl.constexpr(reference.EPSILON)
S0, S1, S2, S3, S4 = (tl.constexpr(term) for term in reference.SINE)


@triton.jit
def channel_parameters(
    alpha_ptr: tl.tensor, beta_ptr: tl.tensor, channel: tl.tensor, LOG_SCALE: tl.constexpr, USE_PTX: tl.constexpr
) -> tl.tuple:
    """Return one channel's α and its gain, 1 / (β + ε)."""
    alpha = tl.load(alpha_ptr + channel).to(tl.float32)
    beta = tl.load(beta_ptr + channel).to(tl.float32)
    if LOG_SCALE:
        if USE_PTX:  # tl.exp is approximate on NVIDIA, and a large input multiplies the error in α
            alpha = libdevice.exp(alpha)
        else:
            alpha = tl.exp(alpha)
        beta = tl.exp(beta)
    return alpha, 1.0 / (beta + EPSILON)


@triton.jit
def reduced_sine(u: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    """Return r in [−½, ½] and sin(πr), where πr = αu modulo π, by range reduction and a polynomial.

    Dropping multiples of π only flips the sine's sign, which sin² ignores.
    """
    half_turns = u * tl.fma(alpha, 0.31830987334251404, alpha * 1.2841276653e-08)  # 1/π, in two parts
    r = half_turns - tl.floor(half_turns + 0.5)
    r = tl.where(tl.abs(r) > 0.5, 0.5, r)  # rounding can leave the range once half_turns passes 2²³
    q = r * r
    return r, r * (S0 + q * (S1 + q * (S2 + q * (S3 + q * S4))))


@triton.jit
def activate(u: tl.tensor, alpha: tl.tensor, gain: tl.tensor, FAST_SINE: tl.constexpr) -> tl.tensor:
    if FAST_SINE:  # the special function unit's sine takes two instructions
        sine = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [alpha * u], tl.float32, True, 1)
    else:
        _, sine = reduced_sine(u, alpha)
    return u + (gain * sine) * sine


@triton.jit
def _row_start(row: tl.tensor, channels: tl.tensor, batch_stride: tl.tensor, channel_stride: tl.tensor) -> tl.tensor:
    return (row // channels).to(tl.int64) * batch_stride + (row % channels).to(tl.int64) * channel_stride


@triton.jit
def upsampled_sample(
    x_ptr: tl.tensor, stride: tl.tensor, taps_ptr: tl.tensor, m: tl.tensor, low: tl.tensor, high: tl.tensor,
    RATIO: tl.constexpr, TAPS: tl.constexpr, REPLICATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return Σᵢ taps[m − RATIO · i] x[i]. Outside [low, high], x repeats its edge sample or is zero."""
    phase = m & (RATIO - 1)
    taps_left = TAPS - phase + tl.zeros(low.shape, tl.int32)  # the interpreter cannot mix scalar and tensor masks
    total = tl.zeros(low.shape, tl.float32)
    for k in tl.static_range(0, TAPS, RATIO):
        i = (m - phase - k) // RATIO
        clamped = tl.minimum(tl.maximum(i, low), high)
        if REPLICATE:
            x = tl.load(x_ptr + clamped * stride, mask=k < taps_left, other=0.0)
        else:
            x = tl.load(x_ptr + clamped * stride, mask=(k < taps_left) & (clamped == i), other=0.0)
        total += tl.load(taps_ptr + tl.minimum(phase + k, TAPS - 1)).to(tl.float32) * x.to(tl.float32)
    return total


@triton.jit
def reach(t: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Return the row's first and last index relative to t, limited to a filter's reach so that they fit 32 bits."""
    return -tl.minimum(t, 32).to(tl.int32), tl.minimum(length - 1 - t, 32).to(tl.int32)


@triton.jit
def _direct(
    x_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor, t: tl.tensor, length: tl.tensor, alpha: tl.tensor,
    gain: tl.tensor, RATIO: tl.constexpr, UP_TAPS: tl.constexpr, DOWN_TAPS: tl.constexpr, UP_SHIFT: tl.constexpr,
    DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return y[t] of the row at x_ptr, straight from the formula. Indices are relative to t."""
    t = tl.minimum(t, length - 1)
    low, high = reach(t, length)
    y = tl.zeros(t.shape, tl.float32)
    for k in range(DOWN_TAPS):
        n = tl.minimum(tl.maximum(k - DOWN_SHIFT, RATIO * low), RATIO * high + RATIO - 1)
        u = RATIO * upsampled_sample(x_ptr + t, 1, up_ptr, n + UP_SHIFT, low, high, RATIO, UP_TAPS, REPLICATE)
        y += tl.load(down_ptr + k).to(tl.float32) * activate(u, alpha, gain, USE_PTX)
    return y


@triton.jit
def direct_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor,
    down_ptr: tl.tensor, length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    row_blocks: tl.int32, LOG_SCALE: tl.constexpr, RATIO: tl.constexpr, UP_TAPS: tl.constexpr, DOWN_TAPS: tl.constexpr,
    UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // row_blocks
    t = (tl.program_id(0) % row_blocks).to(tl.int64) * 128 + tl.arange(0, 128)
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    y = _direct(
        x_ptr + _row_start(row, channels, batch_stride, channel_stride), up_ptr, down_ptr, t, length, alpha, gain,
        RATIO, UP_TAPS, DOWN_TAPS, UP_SHIFT, DOWN_SHIFT, REPLICATE, USE_PTX,
    )  # fmt: skip
    tl.store(y_ptr + row.to(tl.int64) * length + t, y, mask=t < length)


@triton.jit
def load_taps(filter_ptr: tl.tensor, TAPS: tl.constexpr, GAIN: tl.constexpr) -> tl.tuple:
    taps = ()
    for k in tl.static_range(TAPS):
        taps += (GAIN * tl.load(filter_ptr + k).to(tl.float32),)
    return taps


@triton.jit
def interpolate(x: tl.tuple, taps: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, RATIO: tl.constexpr) -> tl.tuple:
    """Upsample: return Σᵢ taps[m − RATIO · i] x[i] for COUNT values of m. Each takes one phase of the taps."""
    upsampled = ()
    for m in tl.static_range(FIRST, FIRST + COUNT):
        total = taps[m % RATIO] * x[m // RATIO]
        for k in tl.static_range(m % RATIO + RATIO, len(taps), RATIO):
            total += taps[k] * x[(m - k) // RATIO]
        upsampled += (total,)
    return upsampled


@triton.jit
def decimate(upsampled: tl.tuple, taps: tl.tuple, COUNT: tl.constexpr, RATIO: tl.constexpr) -> tl.tuple:
    """Low-pass filter and downsample: return Σₖ taps[k] upsampled[RATIO · t + k] for t < COUNT."""
    y = ()
    for t in tl.static_range(COUNT):
        total = taps[0] * upsampled[RATIO * t]
        for k in tl.static_range(1, len(taps)):
            total += taps[k] * upsampled[RATIO * t + k]
        y += (total,)
    return y


@triton.jit
def _polyphase(
    x: tl.tuple, up: tl.tuple, down: tl.tuple, alpha: tl.tensor, gain: tl.tensor, FIRST: tl.constexpr,
    RATIO: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Compute one run per thread, in registers. `x` holds the run's inputs and its halo."""
    u = interpolate(x, up, FIRST, RATIO * (ELEMS_PER_THREAD - 1) + len(down), RATIO)
    activated = ()
    for n in tl.static_range(len(u)):  # each sample is activated once ...
        activated += (activate(u[n], alpha, gain, USE_PTX),)
    return decimate(activated, down, ELEMS_PER_THREAD, RATIO)  # ... and serves len(down) / RATIO outputs


@triton.jit
def aligned_body(
    row_offset: tl.tensor, length: tl.tensor, LEFT: tl.constexpr, RIGHT: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr
) -> tl.tuple:
    """Return the aligned offset at which a row's body starts, the samples before the body, and the runs in it."""
    body = (row_offset + (LEFT + 7)) // 8 * 8
    return body, body - row_offset, tl.maximum(length - RIGHT - (body - row_offset), 0) // ELEMS_PER_THREAD


@triton.jit
def load_run(x_ptr: tl.tensor, offsets: tl.tensor, COUNT: tl.constexpr, NUM_THREADS: tl.constexpr) -> tl.tuple:
    """Load COUNT samples in each thread, with 16-byte vector loads. The compiler drops those that are not used."""
    WIDTH: tl.constexpr = 4 if COUNT % 8 != 0 or x_ptr.dtype.element_ty == tl.float32 else 8
    x = ()
    for i in tl.static_range(0, COUNT, WIDTH):
        tile = tl.load(x_ptr + offsets[:, None] + (i + tl.arange(0, WIDTH))[None, :])
        x += unpack_columns(tile.to(tl.float32), NUM_THREADS, WIDTH)
    return x


@triton.jit
def store_run(
    y_ptr: tl.tensor, offsets: tl.tensor, y: tl.tuple, mask: tl.tensor, ELEMS_PER_THREAD: tl.constexpr,
    NUM_THREADS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = 4 if ELEMS_PER_THREAD == 4 or y_ptr.dtype.element_ty == tl.float32 else 8
    for i in tl.static_range(0, ELEMS_PER_THREAD, WIDTH):
        ptrs = y_ptr + offsets[:, None] + (i + tl.arange(0, WIDTH))[None, :]
        tl.store(ptrs, pack_columns(y, i, NUM_THREADS, WIDTH), mask=mask[:, None])


@triton.jit
def polyphase_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor,
    down_ptr: tl.tensor, length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    row_blocks: tl.int32, block_runs: tl.int32, LOG_SCALE: tl.constexpr, ALIGNED: tl.constexpr,
    ELEMS_PER_THREAD: tl.constexpr, RATIO: tl.constexpr, UP_TAPS: tl.constexpr, DOWN_TAPS: tl.constexpr,
    UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    END_SLOTS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the alias-free Snake. A row has a body of whole runs that starts at an aligned address, and two short ends.

    The body is at least LEFT and RIGHT samples from the edges, so it needs no padding and uses 16-byte loads and stores
    at any length. Block 0 of a row computes both ends by the direct formula; each other computes `block_runs` runs.
    """
    row = tl.program_id(0) // row_blocks
    block = tl.program_id(0) % row_blocks
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    row_offset = row.to(tl.int64) * length
    body, head, body_runs = aligned_body(row_offset, length, LEFT, RIGHT, ELEMS_PER_THREAD)

    if block == 0:
        slot = tl.arange(0, END_SLOTS)
        t = tl.where(slot < head, slot, slot + body_runs * ELEMS_PER_THREAD)
        ends = _direct(
            x_ptr + _row_start(row, channels, batch_stride, channel_stride), up_ptr, down_ptr, t, length, alpha, gain,
            RATIO, UP_TAPS, DOWN_TAPS, UP_SHIFT, DOWN_SHIFT, REPLICATE, USE_PTX,
        )  # fmt: skip
        tl.store(y_ptr + row_offset + t, ends, mask=t < length)
    else:
        skipped = (block - 1).to(tl.int64) * block_runs
        num_runs = tl.minimum(body_runs - skipped, block_runs).to(tl.int32)
        target = y_ptr + (body + skipped * ELEMS_PER_THREAD)
        if ALIGNED:  # x is laid out like y, so it is aligned where y is
            inputs = x_ptr + (body + skipped * ELEMS_PER_THREAD - LEFT)
        else:
            row_start = _row_start(row, channels, batch_stride, channel_stride)
            inputs = x_ptr + (row_start + head + skipped * ELEMS_PER_THREAD - LEFT)
        up = load_taps(up_ptr, UP_TAPS, RATIO)
        down = load_taps(down_ptr, DOWN_TAPS, 1)

        first = 0
        while first < num_runs:  # a `for` loop fails in the interpreter of older Tritons with NumPy 2.4
            thread = first + tl.arange(0, NUM_THREADS)
            # surplus threads load a valid run, and store nothing
            offsets = tl.minimum(thread, num_runs - 1) * ELEMS_PER_THREAD
            if ALIGNED:
                x = load_run(inputs, offsets, LEFT + ELEMS_PER_THREAD + RIGHT, NUM_THREADS)
            else:
                x = ()
                for i in tl.static_range(LEFT + ELEMS_PER_THREAD + RIGHT):
                    x += (tl.load(inputs + offsets + i).to(tl.float32),)
            y = _polyphase(
                x, up, down, alpha, gain, RATIO * LEFT + UP_SHIFT - DOWN_SHIFT, RATIO, ELEMS_PER_THREAD, USE_PTX
            )
            store_run(target, offsets, y, thread < num_runs, ELEMS_PER_THREAD, NUM_THREADS)
            first += NUM_THREADS


@triton.jit
def plain_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, length: tl.int64, channels: tl.int32,
    batch_stride: tl.int64, channel_stride: tl.int64, y_batch_stride: tl.int64, y_channel_stride: tl.int64,
    row_blocks: tl.int32, block_runs: tl.int32, LOG_SCALE: tl.constexpr, ALIGNED: tl.constexpr,
    ELEMS_PER_THREAD: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Apply Snake without resampling. Tiles start at aligned addresses, so only a row's first and last need a mask.

    The kernel is memory-bound, so the polynomial sine, which is more accurate than the hardware's, costs nothing.
    """
    row = tl.program_id(0) // row_blocks
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    if ALIGNED:
        row_offset = row.to(tl.int64) * length
        x_start = row_offset // 8 * 8
        y_start = x_start
        misalignment = row_offset - x_start
    else:
        x_start = _row_start(row, channels, batch_stride, channel_stride)
        y_start = _row_start(row, channels, y_batch_stride, y_channel_stride)
        misalignment = 0
    skipped = (tl.program_id(0) % row_blocks).to(tl.int64) * block_runs * ELEMS_PER_THREAD
    source = x_ptr + (x_start + skipped)
    target = y_ptr + (y_start + skipped)
    low = tl.maximum(misalignment - skipped, 0).to(tl.int32)
    high = tl.minimum(misalignment + length - skipped, block_runs * ELEMS_PER_THREAD).to(tl.int32)

    step = 0
    while step * (NUM_THREADS * ELEMS_PER_THREAD) < high:
        first = step * (NUM_THREADS * ELEMS_PER_THREAD)
        offsets = first + tl.arange(0, NUM_THREADS * ELEMS_PER_THREAD)
        if (first >= low) & (first + NUM_THREADS * ELEMS_PER_THREAD <= high):
            tl.store(target + offsets, activate(tl.load(source + offsets).to(tl.float32), alpha, gain, False))
        else:
            inside = (offsets >= low) & (offsets < high)
            x = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
            tl.store(target + offsets, activate(x, alpha, gain, False), mask=inside)
        step += 1


def split_rows(length: int, halo: tuple[int, int], config: Config) -> tuple[int, tuple[int, int, int]]:
    """Return the programs for each row, and the constexprs LEFT, RIGHT and END_SLOTS, for runs that read this halo."""
    left, right = cdiv(halo[0], 8) * 8, cdiv(halo[1], 8) * 8  # whole vectors
    ends = (left + 7) + (right + config["run"] - 1)  # the most that alignment and whole runs leave over
    return 1 + cdiv(max(length - left - right, 0), config["block"]), (left, right, 1 << (ends - 1).bit_length())


def make_launch(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config) -> Launch:
    """Return the launch that writes the Snake of x [B, C, T] to y.

    `parameters` are (α, β), or (α, β, up, down) for the alias-free form, whose `y` must be new and contiguous.
    """
    (batch, channels, length), block, run = x.shape, config["block"], config["run"]
    aligned = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, y))
    constants: tuple[int, ...] = (variant.log_scale, aligned, run)
    if geometry := variant.geometry(parameters):
        kernel, strides, aligned_ptrs = polyphase_kernel, x.stride()[:2], (0, 1) if aligned else (1,)
        row_blocks, margins = split_rows(length, geometry.halo, config)
        constants += (*geometry, *margins)
    else:
        kernel, strides, aligned_ptrs = plain_kernel, (*x.stride()[:2], *y.stride()[:2]), (0, 1) if aligned else ()
        row_blocks = cdiv(length + (7 if length % 8 else 0), block)
    grid, scalars = batch * channels * row_blocks, (length, channels, *strides, row_blocks, block // run)
    return Launch(kernel, grid, (x, y, *parameters), scalars, constants, config["warps"], aligned_ptrs)


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config) -> Callable[..., None]:
    """Return a function `(x, y, *parameters)` that computes y, for any tensors with the same layout as these."""
    return make_launch(x, y, parameters, variant, config).bind()


def make_direct_launch(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], variant: Variant) -> Launch:
    """Return the launch of the direct kernel, which is a teaching step and a baseline. No public function uses it."""
    batch, channels, length = x.shape
    row_blocks, constants = cdiv(length, 128), (variant.log_scale, *variant.geometry(parameters))
    scalars = (length, channels, *x.stride()[:2], row_blocks)
    return Launch(direct_kernel, batch * channels * row_blocks, (x, y, *parameters), scalars, constants, 2)
