"""Fused add and Snake in Triton.

Each thread walks along time in one or two channels, and neighbouring threads take neighbouring channels, so loads are
coalesced. It advances five samples per step, which is the filters' halo, so each step needs only the values that the
previous step left in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, warp_size
from ..snake.gpu import activate, channel_parameters, decimate, interpolate, load_taps
from . import MAX_TERMS, AddSnakeArgs

STEPS, WARPS = 5, 4  # on the H100, BigVGAN-v2 is within 1% of its best with these, at 256 frames and at 2048


@triton.jit
def _load_sum(
    x_ptrs: tl.tuple, bias: tl.tensor, t: tl.tensor, low: tl.tensor, high: tl.tensor, channel: tl.tensor,
    vectors: tl.tensor, NUM_TERMS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sum of the terms and the bias at times t to t + 4. Times are clamped to [low, high]: replicate padding."""
    x = ()
    for i in tl.static_range(5):
        offsets = tl.minimum(tl.maximum(t + i, low), high) * vectors * WIDTH + channel
        total = bias
        for term in tl.static_range(NUM_TERMS):
            total += tl.load(x_ptrs[term] + offsets).to(tl.float32)
        x += (total,)
    return x


@triton.jit
def _store(
    y_ptr: tl.tensor, y: tl.tuple, t: tl.tensor, length: tl.tensor, padded_len: tl.tensor, channel: tl.tensor,
    vectors: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(5):
        offsets = (t + i) * vectors * WIDTH + channel
        tl.store(y_ptr + offsets, tl.where(i < length - t, y[i], 0.0), mask=i < padded_len - t)


@triton.jit
def _upsample_and_activate(
    x: tl.tuple, up: tl.tuple, alpha: tl.tensor, gain: tl.tensor, previous: tl.tensor,
    at_start: tl.tensor, remaining: tl.tensor, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The activated upsampled samples 2t − 5 to 2t + 4. x[5] is sample t, and `remaining` is length − t."""
    inner = ()
    for p in tl.static_range(5):
        odd, even = interpolate(x, up, p + 5)
        odd = tl.where(remaining >= p - 2, activate(odd, alpha, gain, USE_PTX), previous)  # replicate the last sample
        previous = tl.where(remaining > p - 2, activate(even, alpha, gain, USE_PTX), odd)
        inner += (odd, previous)
    activated = ()
    for n in tl.static_range(10):
        if n < 5:  # replicate the first sample
            activated += (tl.where(at_start, inner[5], inner[n]),)
        else:
            activated += (inner[n],)
    return activated


@triton.jit
def add_snake_kernel(
    x0_ptr: tl.tensor, x1_ptr: tl.tensor, x2_ptr: tl.tensor, x3_ptr: tl.tensor, y_ptr: tl.tensor, sum_ptr: tl.tensor,
    b0_ptr: tl.tensor, b1_ptr: tl.tensor, b2_ptr: tl.tensor, b3_ptr: tl.tensor,
    alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor, frames_ptr: tl.tensor,
    padded_len: tl.int32, vectors: tl.int32, blocks: tl.int32, steps: tl.int32, num_biases: tl.int32,
    divisor: tl.int32, rate: tl.int32, offset: tl.int32,
    NUM_TERMS: tl.constexpr, NUM_PARAMETERS: tl.constexpr, LOG_SCALE: tl.constexpr, KEEP_SUM: tl.constexpr,
    WIDTH: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A time step has `vectors` × WIDTH channels. Times count from the program's first, so offsets fit 32 bits."""
    first = tl.program_id(0) % blocks * NUM_THREADS
    start = first // vectors * steps * 5
    item = first % vectors + tl.arange(0, NUM_THREADS)[:, None]
    t = item // vectors * steps * 5
    channel = item % vectors * WIDTH + tl.arange(0, WIDTH)[None, :]
    base = ((tl.program_id(0) // blocks).to(tl.int64) * padded_len + start) * vectors * WIDTH
    x_ptrs = (x0_ptr + base, x1_ptr + base, x2_ptr + base, x3_ptr + base)
    length = tl.load(frames_ptr).to(tl.int32) * rate + offset - start
    high = tl.maximum(length - 1, -5)

    num_biases += tl.zeros_like(channel)  # Triton 3.9's interpreter cannot broadcast a scalar mask
    bias = tl.load(b0_ptr + channel, mask=num_biases > 0, other=0.0).to(tl.float32)
    bias += tl.load(b1_ptr + channel, mask=num_biases > 1, other=0.0).to(tl.float32)
    bias += tl.load(b2_ptr + channel, mask=num_biases > 2, other=0.0).to(tl.float32)
    bias += tl.load(b3_ptr + channel, mask=num_biases > 3, other=0.0).to(tl.float32)
    if NUM_PARAMETERS > 0:
        alpha, gain = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    x = _load_sum(x_ptrs, bias, t, -start, high, channel, vectors, NUM_TERMS, WIDTH)
    step = 0
    if NUM_PARAMETERS == 4:
        up = load_taps(up_ptr, 2.0)
        down = load_taps(down_ptr, 1.0)
        behind = _load_sum(x_ptrs, bias, t - 5, -start, high, channel, vectors, NUM_TERMS, WIDTH)
        older = x + x  # the first step stores nothing, so any ten values will do
        while step <= steps:  # software pipelining: each step loads the next one's inputs to hide their latency
            now = t + 5 * step
            next_t = t + 5 * tl.minimum(step + 1, steps)
            ahead = _load_sum(x_ptrs, bias, next_t, -start, high, channel, vectors, NUM_TERMS, WIDTH)
            newer = _upsample_and_activate(behind + x, up, alpha, gain, older[9], now == -start, length - now, USE_PTX)
            if step > 0:
                y = decimate(older + newer, down, 5)
                _store(y_ptr + base, y, now - 5, length, padded_len - start, channel, vectors, WIDTH)
                if KEEP_SUM:
                    _store(sum_ptr + base, behind, now - 5, length, padded_len - start, channel, vectors, WIDTH)
            behind = x
            x = ahead
            older = newer
            step += 1
    else:
        y = ()
        for i in tl.static_range(5):
            if NUM_PARAMETERS == 2:
                y += (activate(x[i], alpha, gain, False),)
            else:
                y += (x[i] / divisor,)
        _store(y_ptr + base, y, t, length, padded_len - start, channel, vectors, WIDTH)
        if KEEP_SUM:
            _store(sum_ptr + base, x, t, length, padded_len - start, channel, vectors, WIDTH)


def _pad_to_four(given: tuple[Tensor, ...], spare: Tensor) -> tuple[Tensor, ...]:
    """The kernel always takes four pointers, so the unused ones repeat another tensor."""
    return (*given, *[given[0] if given else spare] * 4)[:4]


def make_launch(args: AddSnakeArgs, y: Tensor, total: Tensor) -> Launch:
    batch, channels, _, padded_len = y.shape
    steps, width = STEPS if len(args.parameters) == 4 else 1, 2 - channels % 2
    threads = cdiv(padded_len, 5 * steps) * (channels // width)
    blocks = cdiv(threads, WARPS * warp_size(y.device))
    terms, biases, parameters = (_pad_to_four(each, y) for each in (args.terms, args.biases, args.parameters))
    tensors = (*terms, y, total, *biases, *parameters, args.frames)
    scalars = (padded_len, channels // width, blocks, steps, len(args.biases), args.divisor, args.rate, args.offset)
    constants = (len(args.terms), len(args.parameters), args.log_scale, total is not y, width)
    return Launch(add_snake_kernel, batch * blocks, tensors, scalars, constants, WARPS, tuple(range(MAX_TERMS + 2)))


def run(args: AddSnakeArgs, y: Tensor, total: Tensor) -> None:
    make_launch(args, y, total).run()
