"""The Snake activations in Triton.

With indices into x clamped to the row, and u the signal at twice the sample rate:

    u[2p − 1] = 2 Σⱼ up[2j] x[p + 2 − j]        u[2p] = 2 Σⱼ up[2j + 1] x[p + 2 − j]        j < 6
    y[t] = Σₖ down[k] snake(u[clamp(2t + k − 5)])                                            k < 12

`direct_kernel` evaluates that as written, with 72 loads and 12 sines per output. `polyphase_kernel` computes each pair
(u[2p − 1], u[2p]) once from six shared inputs, and reuses it for the six outputs that need it.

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
def _direct(
    x_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor, t: tl.tensor, length: tl.tensor,
    alpha: tl.tensor, gain: tl.tensor, USE_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return y[t] of the row at x_ptr, straight from the formula. Indices are relative to t, so they fit 32 bits."""
    t = tl.minimum(t, length - 1)
    low = -tl.minimum(t, 8).to(tl.int32)
    high = tl.minimum(length - 1 - t, 8).to(tl.int32)
    y = tl.zeros(t.shape, tl.float32)
    for k in range(12):
        n = tl.minimum(tl.maximum(k - 5, 2 * low), 2 * high + 1) + 1
        u = tl.zeros(t.shape, tl.float32)
        for j in tl.static_range(6):
            x = tl.load(x_ptr + t + tl.minimum(tl.maximum((n >> 1) + 2 - j, low), high))
            u += tl.load(up_ptr + 2 * j + (n & 1)).to(tl.float32) * x.to(tl.float32)
        y += tl.load(down_ptr + k).to(tl.float32) * activate(2.0 * u, alpha, gain, USE_PTX)
    return y


@triton.jit
def direct_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor,
    down_ptr: tl.tensor, length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    row_blocks: tl.int32, LOG_SCALE: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // row_blocks
    t = (tl.program_id(0) % row_blocks).to(tl.int64) * 128 + tl.arange(0, 128)
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    source = x_ptr + _row_start(row, channels, batch_stride, channel_stride)
    y = _direct(source, up_ptr, down_ptr, t, length, alpha, gain, USE_PTX)
    tl.store(y_ptr + row.to(tl.int64) * length + t, y, mask=t < length)


@triton.jit
def load_taps(filter_ptr: tl.tensor, GAIN: tl.constexpr) -> tl.tuple:
    taps = ()
    for k in tl.static_range(12):
        taps += (GAIN * tl.load(filter_ptr + k).to(tl.float32),)
    return taps


@triton.jit
def interpolate(x: tl.tuple, taps: tl.tuple, LAST: tl.constexpr) -> tl.tuple:
    """Return the (odd, even) pair of upsampled samples that depends on the six inputs up to x[LAST]."""
    odd = taps[0] * x[LAST]
    even = taps[1] * x[LAST]
    for j in tl.static_range(1, 6):
        odd += taps[2 * j] * x[LAST - j]
        even += taps[2 * j + 1] * x[LAST - j]
    return odd, even


@triton.jit
def decimate(upsampled: tl.tuple, taps: tl.tuple, ELEMS_PER_THREAD: tl.constexpr) -> tl.tuple:
    """Low-pass filter and downsample: ELEMS_PER_THREAD outputs from ELEMS_PER_THREAD + 5 pairs."""
    y = ()
    for t in tl.static_range(ELEMS_PER_THREAD):
        total = taps[0] * upsampled[2 * t]
        for k in tl.static_range(1, 12):
            total += taps[k] * upsampled[2 * t + k]
        y += (total,)
    return y


@triton.jit
def _polyphase(
    x: tl.tuple, up: tl.tuple, down: tl.tuple, alpha: tl.tensor, gain: tl.tensor,
    ELEMS_PER_THREAD: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Compute one run per thread, in registers. `x` holds the run's inputs and a halo of 8 samples on each side."""
    activated = ()
    for p in tl.static_range(ELEMS_PER_THREAD + 5):  # each pair is computed once ...
        odd, even = interpolate(x, up, p + 8)
        activated += (activate(odd, alpha, gain, USE_PTX), activate(even, alpha, gain, USE_PTX))
    return decimate(activated, down, ELEMS_PER_THREAD)  # ... and serves six outputs


@triton.jit
def aligned_body(row_offset: tl.tensor, length: tl.tensor, ELEMS_PER_THREAD: tl.constexpr) -> tl.tuple:
    """Return the aligned offset at which a row's body starts, the samples before the body, and the runs in it."""
    body = (row_offset + 15) // 8 * 8
    return body, body - row_offset, tl.maximum(length - 8 - (body - row_offset), 0) // ELEMS_PER_THREAD


@triton.jit
def load_run(
    x_ptr: tl.tensor, offsets: tl.tensor, ELEMS_PER_THREAD: tl.constexpr, NUM_THREADS: tl.constexpr
) -> tl.tuple:
    """Load each thread's run and its two halos (ELEMS_PER_THREAD + 16 samples), with 16-byte vector loads."""
    WIDTH: tl.constexpr = 4 if ELEMS_PER_THREAD == 4 or x_ptr.dtype.element_ty == tl.float32 else 8
    x = ()
    for i in tl.static_range(0, ELEMS_PER_THREAD + 16, WIDTH):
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
    ELEMS_PER_THREAD: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the alias-free Snake. A row has a body of whole runs that starts at an aligned address, and two short ends.

    The body is at least 8 samples from either edge, so it needs no padding and uses 16-byte loads and stores at any
    length. Block 0 of a row computes both ends by the direct formula; each other block computes `block_runs` runs.
    """
    row = tl.program_id(0) // row_blocks
    block = tl.program_id(0) % row_blocks
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    row_offset = row.to(tl.int64) * length
    body, head, body_runs = aligned_body(row_offset, length, ELEMS_PER_THREAD)

    if block == 0:
        slot = tl.arange(0, 64)  # the ends hold at most 15 + 8 + 31 samples
        t = tl.where(slot < head, slot, slot + body_runs * ELEMS_PER_THREAD)
        source = x_ptr + _row_start(row, channels, batch_stride, channel_stride)
        ends = _direct(source, up_ptr, down_ptr, t, length, alpha, gain, USE_PTX)
        tl.store(y_ptr + row_offset + t, ends, mask=t < length)
    else:
        skipped = (block - 1).to(tl.int64) * block_runs
        num_runs = tl.minimum(body_runs - skipped, block_runs).to(tl.int32)
        target = y_ptr + (body + skipped * ELEMS_PER_THREAD)
        if ALIGNED:  # x is laid out like y, so it is aligned where y is
            inputs = x_ptr + (body + skipped * ELEMS_PER_THREAD - 8)
        else:
            row_start = _row_start(row, channels, batch_stride, channel_stride)
            inputs = x_ptr + (row_start + head + skipped * ELEMS_PER_THREAD - 8)
        up = load_taps(up_ptr, 2.0)
        down = load_taps(down_ptr, 1.0)

        first = 0
        while first < num_runs:  # a `for` loop fails in the interpreter of older Tritons with NumPy 2.4
            thread = first + tl.arange(0, NUM_THREADS)
            # surplus threads load a valid run, and store nothing
            offsets = tl.minimum(thread, num_runs - 1) * ELEMS_PER_THREAD
            if ALIGNED:
                x = load_run(inputs, offsets, ELEMS_PER_THREAD, NUM_THREADS)
            else:
                x = ()
                for i in tl.static_range(ELEMS_PER_THREAD + 16):
                    x += (tl.load(inputs + offsets + i).to(tl.float32),)
            y = _polyphase(x, up, down, alpha, gain, ELEMS_PER_THREAD, USE_PTX)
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


def make_launch(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, config: Config) -> Launch:
    """Return the launch that writes the Snake of x [B, C, T] to y.

    `parameters` are (α, β), or (α, β, up, down) for the alias-free form, whose `y` must be new and contiguous.
    """
    (batch, channels, length), block, run = x.shape, config["block"], config["run"]
    aligned = all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, y))
    if len(parameters) == 2:
        kernel, strides, aligned_ptrs = plain_kernel, (*x.stride()[:2], *y.stride()[:2]), (0, 1) if aligned else ()
        row_blocks = cdiv(length + (7 if length % 8 else 0), block)
    else:
        kernel, strides, aligned_ptrs = polyphase_kernel, x.stride()[:2], (0, 1) if aligned else (1,)
        row_blocks = 1 + cdiv(max(length - 16, 0), block)
    grid, scalars = batch * channels * row_blocks, (length, channels, *strides, row_blocks, block // run)
    return Launch(kernel, grid, (x, y, *parameters), scalars, (log_scale, aligned, run), config["warps"], aligned_ptrs)


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, config: Config) -> Callable[..., None]:
    """Return a function `(x, y, *parameters)` that computes y, for any tensors with the same layout as these."""
    return make_launch(x, y, parameters, log_scale, config).bind()


def make_direct_launch(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool) -> Launch:
    """Return the launch of the direct kernel, which is a teaching step and a baseline. No public function uses it."""
    batch, channels, length = x.shape
    row_blocks = cdiv(length, 128)
    scalars = (length, channels, *x.stride()[:2], row_blocks)
    return Launch(direct_kernel, batch * channels * row_blocks, (x, y, *parameters), scalars, (log_scale,), 2)
