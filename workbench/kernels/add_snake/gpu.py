"""The join in Triton.

A lane walks along time in one or two channels, and its neighbours take the next channels. It moves five samples at a
step, which is how far the filters reach, so each step needs only what the last one left in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch, lanes_a_warp
from ..snake.gpu import activate, decimate, interpolate, parameters_of, taps_of
from . import TERMS, Join

STEPS, WARPS = 5, 4  # on the H100, BigVGAN-v2 is within 1% of its best with these, at 256 frames and at 2048


@triton.jit
def _read(
    X: tl.tuple, bias: tl.tensor, t: tl.tensor, low: tl.tensor, high: tl.tensor, channel: tl.tensor,
    groups: tl.tensor, TERMS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sum at t and the four times after it. The samples at `low` and `high` repeat."""
    x = ()
    for i in tl.static_range(5):
        at = tl.minimum(tl.maximum(t + i, low), high) * groups * WIDTH + channel
        total = bias
        for term in tl.static_range(TERMS):
            total += tl.load(X[term] + at).to(tl.float32)
        x += (total,)
    return x


@triton.jit
def _write(
    Y: tl.tensor, y: tl.tuple, t: tl.tensor, length: tl.tensor, room: tl.tensor, channel: tl.tensor,
    groups: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    for i in tl.static_range(5):
        tl.store(Y + ((t + i) * groups * WIDTH + channel), tl.where(i < length - t, y[i], 0.0), mask=i < room - t)


@triton.jit
def _five_pairs(
    x: tl.tuple, up: tl.tuple, alpha: tl.tensor, gain: tl.tensor, previous: tl.tensor,
    at_start: tl.tensor, left: tl.tensor, NVIDIA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The activated samples from 2t − 5 to 2t + 4, where x[5] is sample t, and `left` samples start there."""
    inner = ()
    for p in tl.static_range(5):
        odd, even = interpolate(x, up, p + 5)
        odd = tl.where(left >= p - 2, activate(odd, alpha, gain, NVIDIA), previous)  # the last one repeats
        previous = tl.where(left > p - 2, activate(even, alpha, gain, NVIDIA), odd)
        inner += (odd, previous)
    activated = ()
    for n in tl.static_range(10):
        if n < 5:  # and so does the first
            activated += (tl.where(at_start, inner[5], inner[n]),)
        else:
            activated += (inner[n],)
    return activated


@triton.jit
def join_kernel(
    X0: tl.tensor, X1: tl.tensor, X2: tl.tensor, X3: tl.tensor, Y: tl.tensor, SUM: tl.tensor,
    B0: tl.tensor, B1: tl.tensor, B2: tl.tensor, B3: tl.tensor,
    ALPHA: tl.tensor, BETA: tl.tensor, UP: tl.tensor, DOWN: tl.tensor, FRAMES: tl.tensor,
    room: tl.int32, groups: tl.int32, parts: tl.int32, steps: tl.int32, biases: tl.int32, divisor: tl.int32,
    rate: tl.int32, offset: tl.int32,
    TERMS: tl.constexpr, PARAMETERS: tl.constexpr, LOG_SCALE: tl.constexpr, KEEP_SUM: tl.constexpr,
    WIDTH: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Times count from the program's first sample, so that every offset fits 32 bits."""
    first = tl.program_id(0) % parts * LANES
    start = first // groups * steps * 5
    item = first % groups + tl.arange(0, LANES)[:, None]
    t = item // groups * steps * 5
    channel = item % groups * WIDTH + tl.arange(0, WIDTH)[None, :]
    origin = ((tl.program_id(0) // parts).to(tl.int64) * room + start) * groups * WIDTH
    X = (X0 + origin, X1 + origin, X2 + origin, X3 + origin)
    length = tl.load(FRAMES).to(tl.int32) * rate + offset - start
    high = tl.maximum(length - 1, -5)

    biases += tl.zeros_like(channel)  # Triton 3.9's interpreter cannot broadcast a scalar mask
    bias = tl.load(B0 + channel, mask=biases > 0, other=0.0).to(tl.float32)
    bias += tl.load(B1 + channel, mask=biases > 1, other=0.0).to(tl.float32)
    bias += tl.load(B2 + channel, mask=biases > 2, other=0.0).to(tl.float32)
    bias += tl.load(B3 + channel, mask=biases > 3, other=0.0).to(tl.float32)
    if PARAMETERS > 0:
        alpha, gain = parameters_of(ALPHA, BETA, channel, LOG_SCALE, NVIDIA)
    x = _read(X, bias, t, -start, high, channel, groups, TERMS, WIDTH)
    step = 0
    if PARAMETERS == 4:
        up = taps_of(UP, 2.0)
        down = taps_of(DOWN, 1.0)
        behind = _read(X, bias, t - 5, -start, high, channel, groups, TERMS, WIDTH)
        older = x + x  # the first step stores nothing, so any ten values will do
        while step <= steps:  # each step reads for the next, which hides the wait
            now = t + 5 * step
            ahead = _read(X, bias, t + 5 * tl.minimum(step + 1, steps), -start, high, channel, groups, TERMS, WIDTH)
            newer = _five_pairs(behind + x, up, alpha, gain, older[9], now == -start, length - now, NVIDIA)
            if step > 0:
                _write(
                    Y + origin, decimate(older + newer, down, 5), now - 5, length, room - start, channel, groups, WIDTH
                )
                if KEEP_SUM:
                    _write(SUM + origin, behind, now - 5, length, room - start, channel, groups, WIDTH)
            behind = x
            x = ahead
            older = newer
            step += 1
    else:
        y = ()
        for i in tl.static_range(5):
            if PARAMETERS == 2:
                y += (activate(x[i], alpha, gain, False),)
            else:
                y += (x[i] / divisor,)
        _write(Y + origin, y, t, length, room - start, channel, groups, WIDTH)
        if KEEP_SUM:
            _write(SUM + origin, x, t, length, room - start, channel, groups, WIDTH)


def _four(given: tuple[Tensor, ...], spare: Tensor) -> tuple[Tensor, ...]:
    """Every place in the kernel's signature takes a tensor, so those that it does not read repeat another."""
    return (*given, *[given[0] if given else spare] * 4)[:4]


def plan(work: Join, y: Tensor, total: Tensor) -> Launch:
    batch, channels, _, room = y.shape
    steps, width = STEPS if len(work.parameters) == 4 else 1, 2 - channels % 2
    lanes = -(-room // (5 * steps)) * (channels // width)
    parts = -(-lanes // (WARPS * lanes_a_warp(y.device)))
    tensors = (*_four(work.terms, y), y, total, *_four(work.biases, y), *_four(work.parameters, y), work.frames)
    integers = (room, channels // width, parts, steps, len(work.biases), work.divisor, work.rate, work.offset)
    constants = (len(work.terms), len(work.parameters), work.log_scale, total is not y, width)
    return Launch(join_kernel, batch * parts, tensors, integers, constants, WARPS, tuple(range(TERMS + 2)))


def fill(work: Join, y: Tensor, total: Tensor) -> None:
    plan(work, y, total).run()
