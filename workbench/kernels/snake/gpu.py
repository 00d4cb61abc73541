"""The Snake activations in Triton.

With x clamped to its row, and u the signal at twice the rate:

    u[2p − 1] = 2 Σⱼ up[2j] x[p + 2 − j]        u[2p] = 2 Σⱼ up[2j + 1] x[p + 2 − j]        j < 6
    y[t] = Σₖ down[k] snake(u[clamp(2t + k − 5)])                                            k < 12

`direct_kernel` evaluates that as written: 72 loads and 12 sines an output. `polyphase_kernel` uses the fact that
u[2p − 1] and u[2p] read the same six inputs, and that six neighbouring outputs read the same pair.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .._common.launch import Launch
from .._common.triton_utils import columns_of, tile_of
from .._common.validation import Config
from . import reference

EPSILON = tl.constexpr(reference.EPSILON)
S0, S1, S2, S3, S4 = (tl.constexpr(term) for term in reference.SINE)


@triton.jit
def parameters_of(
    ALPHA: tl.tensor, BETA: tl.tensor, channel: tl.tensor, LOG_SCALE: tl.constexpr, NVIDIA: tl.constexpr
) -> tl.tuple:
    alpha = tl.load(ALPHA + channel).to(tl.float32)
    beta = tl.load(BETA + channel).to(tl.float32)
    if LOG_SCALE:
        if NVIDIA:  # tl.exp is approximate there, and a loud input multiplies the error
            alpha = libdevice.exp(alpha)
        else:
            alpha = tl.exp(alpha)
        beta = tl.exp(beta)
    return alpha, 1.0 / (beta + EPSILON)


@triton.jit
def phase_and_sine(u: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    """r and sin(πr), where πr is αu but for whole half turns: sin² has period π."""
    turns = u * tl.fma(alpha, 0.31830987334251404, alpha * 1.2841276653e-08)  # 1/π, in two parts
    r = turns - tl.floor(turns + 0.5)
    r = tl.where(tl.abs(r) > 0.5, 0.5, r)  # rounding can leave the range once turns passes 2²³
    q = r * r
    return r, r * (S0 + q * (S1 + q * (S2 + q * (S3 + q * S4))))


@triton.jit
def activate(u: tl.tensor, alpha: tl.tensor, gain: tl.tensor, HARDWARE: tl.constexpr) -> tl.tensor:
    if HARDWARE:  # NVIDIA's sine: two instructions
        sine = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [alpha * u], tl.float32, True, 1)
    else:
        _, sine = phase_and_sine(u, alpha)
    return u + (gain * sine) * sine


@triton.jit
def _row_start(row: tl.tensor, channels: tl.tensor, batch_stride: tl.tensor, channel_stride: tl.tensor) -> tl.tensor:
    return (row // channels).to(tl.int64) * batch_stride + (row % channels).to(tl.int64) * channel_stride


@triton.jit
def _direct(
    X: tl.tensor, UP: tl.tensor, DOWN: tl.tensor, t: tl.tensor, length: tl.tensor,
    alpha: tl.tensor, gain: tl.tensor, NVIDIA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """y[t] of the row at X, straight from the formula. Indices are relative to t, so that they fit 32 bits."""
    t = tl.minimum(t, length - 1)
    low = -tl.minimum(t, 8).to(tl.int32)
    high = tl.minimum(length - 1 - t, 8).to(tl.int32)
    y = tl.zeros(t.shape, tl.float32)
    for k in range(12):
        n = tl.minimum(tl.maximum(k - 5, 2 * low), 2 * high + 1) + 1
        u = tl.zeros(t.shape, tl.float32)
        for j in tl.static_range(6):
            x = tl.load(X + t + tl.minimum(tl.maximum((n >> 1) + 2 - j, low), high))
            u += tl.load(UP + 2 * j + (n & 1)).to(tl.float32) * x.to(tl.float32)
        y += tl.load(DOWN + k).to(tl.float32) * activate(2.0 * u, alpha, gain, NVIDIA)
    return y


@triton.jit
def direct_kernel(
    X: tl.tensor, Y: tl.tensor, ALPHA: tl.tensor, BETA: tl.tensor, UP: tl.tensor, DOWN: tl.tensor,
    length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64, parts: tl.int32,
    LOG_SCALE: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // parts
    t = (tl.program_id(0) % parts).to(tl.int64) * 128 + tl.arange(0, 128)
    alpha, gain = parameters_of(ALPHA, BETA, row % channels, LOG_SCALE, NVIDIA)
    y = _direct(X + _row_start(row, channels, batch_stride, channel_stride), UP, DOWN, t, length, alpha, gain, NVIDIA)
    tl.store(Y + row.to(tl.int64) * length + t, y, mask=t < length)


@triton.jit
def taps_of(FILTER: tl.tensor, GAIN: tl.constexpr) -> tl.tuple:
    taps = ()
    for k in tl.static_range(12):
        taps += (GAIN * tl.load(FILTER + k).to(tl.float32),)
    return taps


@triton.jit
def interpolate(x: tl.tuple, taps: tl.tuple, LAST: tl.constexpr) -> tl.tuple:
    """The pair of samples at twice the rate that comes from the six inputs up to x[LAST]."""
    odd = taps[0] * x[LAST]
    even = taps[1] * x[LAST]
    for j in tl.static_range(1, 6):
        odd += taps[2 * j] * x[LAST - j]
        even += taps[2 * j + 1] * x[LAST - j]
    return odd, even


@triton.jit
def decimate(fast: tl.tuple, taps: tl.tuple, RUN: tl.constexpr) -> tl.tuple:
    """RUN outputs from RUN + 5 pairs."""
    y = ()
    for t in tl.static_range(RUN):
        total = taps[0] * fast[2 * t]
        for k in tl.static_range(1, 12):
            total += taps[k] * fast[2 * t + k]
        y += (total,)
    return y


@triton.jit
def _polyphase(
    x: tl.tuple, up: tl.tuple, down: tl.tuple, alpha: tl.tensor, gain: tl.tensor,
    RUN: tl.constexpr, NVIDIA: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """RUN outputs a lane, from its inputs x[0 : RUN + 16], which start 8 samples earlier. All in registers."""
    activated = ()
    for p in tl.static_range(RUN + 5):  # each pair is computed once ...
        odd, even = interpolate(x, up, p + 8)
        activated += (activate(odd, alpha, gain, NVIDIA), activate(even, alpha, gain, NVIDIA))
    return decimate(activated, down, RUN)  # ... and serves six outputs


@triton.jit
def body_of(origin: tl.tensor, length: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """For the row that starts at `origin`: where its body starts, the samples before that, and its runs."""
    body = (origin + 15) // 8 * 8
    return body, body - origin, tl.maximum(length - 8 - (body - origin), 0) // RUN


@triton.jit
def read_run(X: tl.tensor, at: tl.tensor, RUN: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's RUN + 16 samples from X[at] on, 16 bytes at a time."""
    WIDTH: tl.constexpr = 4 if RUN == 4 or X.dtype.element_ty == tl.float32 else 8
    x = ()
    for i in tl.static_range(0, RUN + 16, WIDTH):
        x += columns_of(tl.load(X + at[:, None] + (i + tl.arange(0, WIDTH))[None, :]).to(tl.float32), LANES, WIDTH)
    return x


@triton.jit
def write_run(
    Y: tl.tensor, at: tl.tensor, y: tl.tuple, wanted: tl.tensor, RUN: tl.constexpr, LANES: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = 4 if RUN == 4 or Y.dtype.element_ty == tl.float32 else 8
    for i in tl.static_range(0, RUN, WIDTH):
        place = Y + at[:, None] + (i + tl.arange(0, WIDTH))[None, :]
        tl.store(place, tile_of(y, i, LANES, WIDTH), mask=wanted[:, None])


@triton.jit
def polyphase_kernel(
    X: tl.tensor, Y: tl.tensor, ALPHA: tl.tensor, BETA: tl.tensor, UP: tl.tensor, DOWN: tl.tensor,
    length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    parts: tl.int32, runs: tl.int32,
    LOG_SCALE: tl.constexpr, PACKED: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A row is a body of whole runs that starts on an aligned address, and two short ends.

    The body is at least 8 samples from either edge, so it needs no padding and moves 16 bytes at a time whatever the
    length. Program 0 of a row computes the ends by the direct formula; each of the others takes `runs` runs.
    """
    row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    alpha, gain = parameters_of(ALPHA, BETA, row % channels, LOG_SCALE, NVIDIA)
    origin = row.to(tl.int64) * length
    body, head, body_runs = body_of(origin, length, RUN)

    if part == 0:
        slot = tl.arange(0, 64)  # the ends hold at most 15 + 8 + 31 samples
        t = tl.where(slot < head, slot, slot + body_runs * RUN)
        source = X + _row_start(row, channels, batch_stride, channel_stride)
        tl.store(Y + origin + t, _direct(source, UP, DOWN, t, length, alpha, gain, NVIDIA), mask=t < length)
    else:
        done = (part - 1).to(tl.int64) * runs
        todo = tl.minimum(body_runs - done, runs).to(tl.int32)
        target = Y + (body + done * RUN)
        if PACKED:  # x is laid out like y, so it is aligned where y is
            inputs = X + (body + done * RUN - 8)
        else:
            inputs = X + (_row_start(row, channels, batch_stride, channel_stride) + head + done * RUN - 8)
        up = taps_of(UP, 2.0)
        down = taps_of(DOWN, 1.0)

        first = 0
        while first < todo:  # not `for`, which the interpreter of older Tritons cannot run with NumPy 2.4
            lane = first + tl.arange(0, LANES)
            at = tl.minimum(lane, todo - 1) * RUN  # spare lanes read a valid run, and store nothing
            if PACKED:
                x = read_run(inputs, at, RUN, LANES)
            else:
                x = ()
                for i in tl.static_range(RUN + 16):
                    x += (tl.load(inputs + at + i).to(tl.float32),)
            write_run(target, at, _polyphase(x, up, down, alpha, gain, RUN, NVIDIA), lane < todo, RUN, LANES)
            first += LANES


@triton.jit
def plain_kernel(
    X: tl.tensor, Y: tl.tensor, ALPHA: tl.tensor, BETA: tl.tensor,
    length: tl.int64, channels: tl.int32, batch_stride: tl.int64, channel_stride: tl.int64,
    y_batch_stride: tl.int64, y_channel_stride: tl.int64, parts: tl.int32, runs: tl.int32,
    LOG_SCALE: tl.constexpr, PACKED: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Snake alone. Tiles are cut at aligned addresses, so only the first and last of a row need a mask.

    It waits for memory, so the polynomial, which is more exact than the hardware's sine, costs nothing.
    """
    row = tl.program_id(0) // parts
    alpha, gain = parameters_of(ALPHA, BETA, row % channels, LOG_SCALE, NVIDIA)
    if PACKED:
        origin = row.to(tl.int64) * length
        x_start = origin // 8 * 8
        y_start = x_start
        early = origin - x_start
    else:
        x_start = _row_start(row, channels, batch_stride, channel_stride)
        y_start = _row_start(row, channels, y_batch_stride, y_channel_stride)
        early = 0
    done = (tl.program_id(0) % parts).to(tl.int64) * runs * RUN
    source = X + (x_start + done)
    target = Y + (y_start + done)
    low = tl.maximum(early - done, 0).to(tl.int32)
    high = tl.minimum(early + length - done, runs * RUN).to(tl.int32)

    step = 0
    while step * (LANES * RUN) < high:
        first = step * (LANES * RUN)
        at = first + tl.arange(0, LANES * RUN)
        if (first >= low) & (first + LANES * RUN <= high):
            tl.store(target + at, activate(tl.load(source + at).to(tl.float32), alpha, gain, False))
        else:
            inside = (at >= low) & (at < high)
            x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
            tl.store(target + at, activate(x, alpha, gain, False), mask=inside)
        step += 1


def _packed(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def _plain(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Launch:
    batch, channels, length = x.shape
    block, run, packed = hints["block"], hints["run"], _packed(x) and _packed(y)
    parts = -(-(length + (7 if length % 8 else 0)) // block)
    integers = (length, channels, *x.stride()[:2], *y.stride()[:2], parts, block // run)
    return Launch(
        plain_kernel, batch * channels * parts, (x, y, *parameters), integers, (log_scale, packed, run),
        hints["warps"], (0, 1) if packed else (),
    )  # fmt: skip


def _alias_free(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Launch:
    batch, channels, length = x.shape
    block, run, packed = hints["block"], hints["run"], _packed(x)
    parts = 1 + -(-max(length - 16, 0) // block)
    integers = (length, channels, *x.stride()[:2], parts, block // run)
    return Launch(
        polyphase_kernel, batch * channels * parts, (x, y, *parameters), integers, (log_scale, packed, run),
        hints["warps"], (0, 1) if packed else (1,),
    )  # fmt: skip


def plan(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Launch:
    """`parameters` are α and β, and for the alias-free form the two filters; then `y` must be new and contiguous."""
    return (_plain if len(parameters) == 2 else _alias_free)(x, y, parameters, log_scale, hints)


def bind(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Callable[..., None]:
    """A function `(x, y, *parameters)` that fills y, for any tensors laid out as these are."""
    return plan(x, y, parameters, log_scale, hints).bind()


def plan_direct(x: Tensor, y: Tensor, parameters: tuple[Tensor, ...], log_scale: bool) -> Launch:
    """A step in the derivation, and a baseline. No public call uses it."""
    batch, channels, length = x.shape
    parts = -(-length // 128)
    integers = (length, channels, *x.stride()[:2], parts)
    return Launch(direct_kernel, batch * channels * parts, (x, y, *parameters), integers, (log_scale,), 2)
