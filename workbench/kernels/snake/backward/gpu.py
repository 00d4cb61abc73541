"""The backward pass in Triton.

Decimation and interpolation are each other's adjoints. So with g the gradient of y, and away from the edges:

    h = interpolate(g, down)        u = interpolate(x, 2 up)        dx = decimate(h · snake′(u), 2 up)
    dα = Σ h u sin(2αu) / β         dβ = −Σ h sin²(αu) / β²

That is the forward kernel with one more filter. The sine is always the polynomial: the hardware's has an absolute
error, which 1 / β would magnify in dα and dβ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common.launch import Launch
from ..._common.validation import Config
from .. import reference
from ..gpu import body_of, decimate, interpolate, parameters_of, phase_and_sine, read_run, taps_of, write_run

C0, C1, C2, C3, C4 = (tl.constexpr(term) for term in reference.COSINE)


@triton.jit
def _through_snake(h: tl.tensor, u: tl.tensor, alpha: tl.tensor, gain: tl.tensor) -> tl.tuple:
    """The gradient of u, and its terms of dα and dβ but for their constant factors."""
    r, sine = phase_and_sine(u, alpha)
    q = r * r
    wave = (h * sine) * (C0 + q * (C1 + q * (C2 + q * (C3 + q * C4))))
    return h + (2.0 * alpha * gain) * wave, wave * u, (h * sine) * sine


@triton.jit
def _store_sums(
    SUMS: tl.tensor, BETA: tl.tensor, for_alpha: tl.tensor, for_beta: tl.tensor, alpha: tl.tensor, gain: tl.tensor,
    LOG_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """This program's share. BETA points at its channel."""
    of_alpha = 2.0 * gain * for_alpha
    of_beta = -gain * for_beta
    if LOG_SCALE:
        of_alpha *= alpha
        of_beta *= tl.exp(tl.load(BETA).to(tl.float32))
    tl.store(SUMS + tl.program_id(0), of_alpha)
    tl.store(SUMS + tl.num_programs(0) + tl.program_id(0), of_beta * gain)


@triton.jit
def _ends(
    G: tl.tensor, X: tl.tensor, UP: tl.tensor, DOWN: tl.tensor, t: tl.tensor, length: tl.tensor,
    alpha: tl.tensor, gain: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """dx[t] straight from the formula, edges included, and the terms of samples 2t and 2t + 1 for dα and dβ."""
    tap = tl.arange(0, 16)
    up = 2.0 * tl.load(UP + tap, mask=tap < 12, other=0.0).to(tl.float32)
    down = tl.load(DOWN + tap, mask=tap < 12, other=0.0).to(tl.float32)
    before = 0.0  # what the copies of the first activated sample got, and those of the last
    after = 0.0
    for i in tl.static_range(3):
        first = tl.load(G + i, mask=i < length, other=0.0).to(tl.float32)
        last = tl.load(G + (length - 1 - i), mask=i < length, other=0.0).to(tl.float32)
        before += first * tl.sum(tl.where(tap < 5 - 2 * i, down, 0.0))
        after += last * tl.sum(tl.where(tap > 6 + 2 * i, down, 0.0))

    t = tl.minimum(t, length - 1)
    low = -tl.minimum(t, 8).to(tl.int32)
    high = tl.minimum(length - 1 - t, 8).to(tl.int32)
    dx = tl.zeros(t.shape, tl.float32)
    for_alpha = tl.zeros(t.shape, tl.float32)
    for_beta = tl.zeros(t.shape, tl.float32)
    for k in range(12):
        n = k - 5  # this sample's place, counted from 2t
        u = tl.zeros(t.shape, tl.float32)
        h = tl.where(n == 2 * low, before, 0.0) + tl.where(n == 2 * high + 1, after, 0.0)
        for j in tl.static_range(6):
            at = tl.minimum(tl.maximum(k // 2 - j, low), high)
            u += tl.load(UP + 2 * j + k % 2).to(tl.float32) * tl.load(X + t + at).to(tl.float32)
            g = tl.load(G + t + at, mask=at == k // 2 - j, other=0.0)
            h += tl.load(DOWN + 2 * j + k % 2).to(tl.float32) * g.to(tl.float32)
        du, term_alpha, term_beta = _through_snake(h, 2.0 * u, alpha, gain)
        # The copies of an edge sample of x meet the other taps of the same parity.
        weight = tl.load(UP + k).to(tl.float32) * 2.0
        weight += tl.where(low == 0, tl.sum(tl.where((tap > k) & (tap % 2 == k % 2), up, 0.0)), 0.0)
        weight += tl.where(high == 0, tl.sum(tl.where((tap < k) & (tap % 2 == k % 2), up, 0.0)), 0.0)
        dx += tl.where((n >= 2 * low) & (n <= 2 * high + 1), weight * du, 0.0)
        if (n == 0) | (n == 1):
            for_alpha += term_alpha
            for_beta += term_beta
    return dx, for_alpha, for_beta


@triton.jit
def _polyphase(
    g: tl.tuple, x: tl.tuple, up: tl.tuple, down: tl.tuple, alpha: tl.tensor, gain: tl.tensor, RUN: tl.constexpr
) -> tl.tuple:
    """RUN values of dx a lane. Of the 2 RUN + 10 samples that it computes, the middle 2 RUN count in its sums."""
    du = ()
    for_alpha = tl.zeros(x[0].shape, tl.float32)
    for_beta = tl.zeros(x[0].shape, tl.float32)
    for p in tl.static_range(RUN + 5):
        h = interpolate(g, down, p + 8)
        u = interpolate(x, up, p + 8)
        for i in tl.static_range(2):
            slope, term_alpha, term_beta = _through_snake(h[i], u[i], alpha, gain)
            du += (slope,)
            if 2 * p + i >= 5 and 2 * p + i < 2 * RUN + 5:
                for_alpha += term_alpha
                for_beta += term_beta
    return decimate(du, up, RUN), for_alpha, for_beta


@triton.jit
def polyphase_backward_kernel(
    G: tl.tensor, X: tl.tensor, DX: tl.tensor, SUMS: tl.tensor,
    ALPHA: tl.tensor, BETA: tl.tensor, UP: tl.tensor, DOWN: tl.tensor,
    length: tl.int64, channels: tl.int32, parts: tl.int32, runs: tl.int32,
    LOG_SCALE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A row is cut into a body and two ends, as in the forward kernel."""
    row = tl.program_id(0) // parts
    part = tl.program_id(0) % parts
    alpha, gain = parameters_of(ALPHA, BETA, row % channels, LOG_SCALE, NVIDIA)
    origin = row.to(tl.int64) * length
    body, head, body_runs = body_of(origin, length, RUN)

    if part == 0:
        slot = tl.arange(0, 32 if RUN <= 8 else 64)  # the ends hold at most 15 + 8 + RUN − 1 samples
        t = tl.where(slot < head, slot, slot + body_runs * RUN)
        ends, terms_alpha, terms_beta = _ends(G + origin, X + origin, UP, DOWN, t, length, alpha, gain)
        tl.store(DX + origin + t, ends, mask=t < length)
        for_alpha = tl.sum(tl.where(t < length, terms_alpha, 0.0))
        for_beta = tl.sum(tl.where(t < length, terms_beta, 0.0))
    else:
        done = (part - 1).to(tl.int64) * runs
        todo = tl.minimum(body_runs - done, runs).to(tl.int32)
        start = body + done * RUN
        up = taps_of(UP, 2.0)
        down = taps_of(DOWN, 1.0)
        lanes_alpha = tl.zeros([LANES], tl.float32)
        lanes_beta = tl.zeros([LANES], tl.float32)
        first = 0
        while first < todo:
            lane = first + tl.arange(0, LANES)
            at = tl.minimum(lane, todo - 1) * RUN
            g = read_run(G + (start - 8), at, RUN, LANES)
            x = read_run(X + (start - 8), at, RUN, LANES)
            dx, run_alpha, run_beta = _polyphase(g, x, up, down, alpha, gain, RUN)
            write_run(DX + start, at, dx, lane < todo, RUN, LANES)
            lanes_alpha += tl.where(lane < todo, run_alpha, 0.0)
            lanes_beta += tl.where(lane < todo, run_beta, 0.0)
            first += LANES
        for_alpha = tl.sum(lanes_alpha)
        for_beta = tl.sum(lanes_beta)
    _store_sums(SUMS, BETA + row % channels, for_alpha, for_beta, alpha, gain, LOG_SCALE)


@triton.jit
def plain_backward_kernel(
    G: tl.tensor, X: tl.tensor, DX: tl.tensor, SUMS: tl.tensor, ALPHA: tl.tensor, BETA: tl.tensor,
    length: tl.int64, channels: tl.int32, parts: tl.int32, runs: tl.int32,
    LOG_SCALE: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are cut at aligned addresses, so only the first and last of a row need a mask."""
    row = tl.program_id(0) // parts
    alpha, gain = parameters_of(ALPHA, BETA, row % channels, LOG_SCALE, NVIDIA)
    origin = row.to(tl.int64) * length
    start = origin // 8 * 8 + (tl.program_id(0) % parts).to(tl.int64) * runs * RUN
    low = tl.maximum(origin - start, 0).to(tl.int32)
    high = tl.minimum(origin + length - start, runs * RUN).to(tl.int32)

    for_alpha = tl.zeros([LANES * RUN], tl.float32)
    for_beta = tl.zeros([LANES * RUN], tl.float32)
    step = 0
    while step * (LANES * RUN) < high:
        first = step * (LANES * RUN)
        at = first + tl.arange(0, LANES * RUN)
        if (first >= low) & (first + LANES * RUN <= high):
            g = tl.load(G + start + at).to(tl.float32)
            dx, term_alpha, term_beta = _through_snake(g, tl.load(X + start + at).to(tl.float32), alpha, gain)
            tl.store(DX + start + at, dx)
        else:
            inside = (at >= low) & (at < high)
            g = tl.load(G + start + at, mask=inside, other=0.0).to(tl.float32)
            x = tl.load(X + start + at, mask=inside, other=0.0).to(tl.float32)
            dx, term_alpha, term_beta = _through_snake(g, x, alpha, gain)
            tl.store(DX + start + at, dx, mask=inside)
        for_alpha += term_alpha
        for_beta += term_beta
        step += 1
    _store_sums(SUMS, BETA + row % channels, tl.sum(for_alpha), tl.sum(for_beta), alpha, gain, LOG_SCALE)


def plan(grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Launch:
    """The three large tensors are contiguous and aligned. The launch's fourth tensor takes the sums."""
    batch, channels, length = x.shape
    block, run = hints["block"], hints["run"]
    if len(parameters) == 2:
        kernel, parts = plain_backward_kernel, -(-(length + (7 if length % 8 else 0)) // block)
    else:
        kernel, parts = polyphase_backward_kernel, 1 + -(-max(length - 16, 0) // block)
    tensors = (grad, x, dx, x.new_empty((2, batch, channels, parts), dtype=torch.float32), *parameters)
    integers = (length, channels, parts, block // run)
    return Launch(kernel, batch * channels * parts, tensors, integers, (log_scale, run), hints["warps"], (0, 1, 2))


def fill(grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, hints: Config) -> Tensor:
    """Write dx, and return the shares of dα and dβ: [2, batch, channels, parts]."""
    launch = plan(grad, x, dx, parameters, log_scale, hints)
    launch.run()
    return launch.tensors[3]
