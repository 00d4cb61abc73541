"""The backward pass in Triton.

Decimation and interpolation are each other's adjoints. So with g the gradient of y, and away from the edges:

    h = interpolate(g, down)        u = interpolate(x, R up)        dx = decimate(h · snake′(u), R up)
    dα = Σ h u sin(2αu) / β         dβ = −Σ h sin²(αu) / β²

That is the forward kernel with one more filter. The sine is always computed by the polynomial, because the hardware
sine has an absolute error that 1 / β would magnify in dα and dβ.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch
from ..._common.validation import Config
from .. import reference
from ..gpu import (
    aligned_body,
    channel_parameters,
    decimate,
    interpolate,
    load_run,
    load_taps,
    reach,
    reduced_sine,
    split_rows,
    store_run,
    upsampled_sample,
)
from ..variant import Geometry, Variant

C0, C1, C2, C3, C4 = (tl.constexpr(term) for term in reference.COSINE)


@triton.jit
def snake_backward(h: tl.tensor, u: tl.tensor, alpha: tl.tensor, gain: tl.tensor) -> tl.tuple:
    """Return dL/du, and this sample's terms of dα and dβ without their constant factors, from h = dL/d snake(u)."""
    r, sine = reduced_sine(u, alpha)
    q = r * r
    h_sin_cos = (h * sine) * (C0 + q * (C1 + q * (C2 + q * (C3 + q * C4))))
    return h + (2.0 * alpha * gain) * h_sin_cos, h_sin_cos * u, (h * sine) * sine


@triton.jit
def parameter_gradients(
    beta_ptr: tl.tensor, alpha_sum: tl.tensor, beta_sum: tl.tensor, alpha: tl.tensor, gain: tl.tensor,
    LOG_SCALE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return dα and dβ from the sums of their terms. `beta_ptr` points at the channel."""
    d_alpha = 2.0 * gain * alpha_sum
    d_beta = -gain * beta_sum
    if LOG_SCALE:
        d_alpha *= alpha
        d_beta *= tl.exp(tl.load(beta_ptr).to(tl.float32))
    return d_alpha, d_beta * gain


@triton.jit
def _store_partial_sums(sums_ptr: tl.tensor, sums: tl.tuple) -> None:
    tl.store(sums_ptr + tl.program_id(0), sums[0])
    tl.store(sums_ptr + tl.num_programs(0) + tl.program_id(0), sums[1])


@triton.jit
def row_ends(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor, t: tl.tensor, length: tl.tensor,
    stride: tl.tensor, alpha: tl.tensor, gain: tl.tensor, RATIO: tl.constexpr, UP_TAPS: tl.constexpr,
    DOWN_TAPS: tl.constexpr, UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return dx[t] straight from the formula, edges included, and the terms for dα and dβ of t's upsampled samples."""
    tap = tl.arange(0, 32)
    up = RATIO * tl.load(up_ptr + tap, mask=tap < UP_TAPS, other=0.0).to(tl.float32)
    down = tl.load(down_ptr + tap, mask=tap < DOWN_TAPS, other=0.0).to(tl.float32)
    before = 0.0  # the gradients of the replicate padding before and after the activated signal
    after = 0.0
    for i in tl.static_range((DOWN_SHIFT + RATIO - 1) // RATIO):
        first = tl.where(i < length, tl.load(grad_ptr + tl.minimum(i, length - 1) * stride).to(tl.float32), 0.0)
        before += first * tl.sum(tl.where(tap < DOWN_SHIFT - RATIO * i, down, 0.0))
    for i in tl.static_range((DOWN_TAPS - 1 - DOWN_SHIFT) // RATIO):
        last = tl.where(i < length, tl.load(grad_ptr + tl.maximum(length - 1 - i, 0) * stride).to(tl.float32), 0.0)
        after += last * tl.sum(tl.where(tap >= DOWN_SHIFT + RATIO * (i + 1), down, 0.0))

    t = tl.minimum(t, length - 1)
    low, high = reach(t, length)
    dx = tl.zeros(t.shape, tl.float32)
    alpha_sum = tl.zeros(t.shape, tl.float32)
    beta_sum = tl.zeros(t.shape, tl.float32)
    for k in range(UP_TAPS):
        n = k - UP_SHIFT  # the upsampled sample's index, relative to RATIO · t
        u = RATIO * upsampled_sample(x_ptr + t * stride, stride, up_ptr, k, low, high, RATIO, UP_TAPS, REPLICATE)
        h = upsampled_sample(
            grad_ptr + t * stride, stride, down_ptr, n + DOWN_SHIFT, low, high, RATIO, DOWN_TAPS, False
        )
        h += tl.where(n == RATIO * low, before, 0.0) + tl.where(n == RATIO * (high + 1) - 1, after, 0.0)
        du, term_alpha, term_beta = snake_backward(h, u, alpha, gain)
        weight = RATIO * tl.load(up_ptr + k).to(tl.float32) + tl.zeros(t.shape, tl.float32)
        if REPLICATE:  # an edge sample of x is copied into the padding, so it also meets the other taps of this phase
            same_phase = tap % RATIO == k % RATIO
            weight += tl.where(low == 0, tl.sum(tl.where((tap > k) & same_phase, up, 0.0)), 0.0)
            weight += tl.where(high == 0, tl.sum(tl.where((tap < k) & same_phase, up, 0.0)), 0.0)
        dx += tl.where((n >= RATIO * low) & (n < RATIO * (high + 1)), weight * du, 0.0)
        if (n >= 0) & (n < RATIO):
            alpha_sum += term_alpha
            beta_sum += term_beta
    return dx, alpha_sum, beta_sum


@triton.jit
def polyphase_run(
    g: tl.tuple, x: tl.tuple, up: tl.tuple, down: tl.tuple, alpha: tl.tensor, gain: tl.tensor, RATIO: tl.constexpr,
    UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, LEFT: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Compute one run of dx per thread. The upsampled samples in its halo are left out of the sums."""
    COUNT: tl.constexpr = RATIO * (ELEMS_PER_THREAD - 1) + len(up)
    h = interpolate(g, down, RATIO * LEFT - UP_SHIFT + DOWN_SHIFT, COUNT, RATIO)
    u = interpolate(x, up, RATIO * LEFT, COUNT, RATIO)
    du = ()
    alpha_sum = tl.zeros(x[0].shape, tl.float32)
    beta_sum = tl.zeros(x[0].shape, tl.float32)
    for n in tl.static_range(COUNT):
        slope, term_alpha, term_beta = snake_backward(h[n], u[n], alpha, gain)
        du += (slope,)
        if n >= UP_SHIFT and n < UP_SHIFT + RATIO * ELEMS_PER_THREAD:
            alpha_sum += term_alpha
            beta_sum += term_beta
    return decimate(du, up, ELEMS_PER_THREAD, RATIO), alpha_sum, beta_sum


@triton.jit
def polyphase_backward_kernel(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, dx_ptr: tl.tensor, sums_ptr: tl.tensor,
    alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor,
    length: tl.int64, channels: tl.int32, row_blocks: tl.int32, block_runs: tl.int32,
    LOG_SCALE: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr, RATIO: tl.constexpr, UP_TAPS: tl.constexpr,
    DOWN_TAPS: tl.constexpr, UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, END_SLOTS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one block of the alias-free gradients. A row has a body and two ends, as in the forward kernel."""
    row = tl.program_id(0) // row_blocks
    block = tl.program_id(0) % row_blocks
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    row_offset = row.to(tl.int64) * length
    body, head, body_runs = aligned_body(row_offset, length, LEFT, RIGHT, ELEMS_PER_THREAD)

    if block == 0:
        slot = tl.arange(0, END_SLOTS)
        t = tl.where(slot < head, slot, slot + body_runs * ELEMS_PER_THREAD)
        ends, terms_alpha, terms_beta = row_ends(
            grad_ptr + row_offset, x_ptr + row_offset, up_ptr, down_ptr, t, length, 1, alpha, gain,
            RATIO, UP_TAPS, DOWN_TAPS, UP_SHIFT, DOWN_SHIFT, REPLICATE,
        )  # fmt: skip
        tl.store(dx_ptr + row_offset + t, ends, mask=t < length)
        alpha_sum = tl.sum(tl.where(t < length, terms_alpha, 0.0))
        beta_sum = tl.sum(tl.where(t < length, terms_beta, 0.0))
    else:
        skipped = (block - 1).to(tl.int64) * block_runs
        num_runs = tl.minimum(body_runs - skipped, block_runs).to(tl.int32)
        start = body + skipped * ELEMS_PER_THREAD
        up = load_taps(up_ptr, UP_TAPS, RATIO)
        down = load_taps(down_ptr, DOWN_TAPS, 1)
        thread_alpha = tl.zeros([NUM_THREADS], tl.float32)
        thread_beta = tl.zeros([NUM_THREADS], tl.float32)
        first = 0
        while first < num_runs:
            thread = first + tl.arange(0, NUM_THREADS)
            offsets = tl.minimum(thread, num_runs - 1) * ELEMS_PER_THREAD
            g = load_run(grad_ptr + (start - LEFT), offsets, LEFT + ELEMS_PER_THREAD + RIGHT, NUM_THREADS)
            x = load_run(x_ptr + (start - LEFT), offsets, LEFT + ELEMS_PER_THREAD + RIGHT, NUM_THREADS)
            dx, run_alpha, run_beta = polyphase_run(
                g, x, up, down, alpha, gain, RATIO, UP_SHIFT, DOWN_SHIFT, LEFT, ELEMS_PER_THREAD
            )
            store_run(dx_ptr + start, offsets, dx, thread < num_runs, ELEMS_PER_THREAD, NUM_THREADS)
            thread_alpha += tl.where(thread < num_runs, run_alpha, 0.0)
            thread_beta += tl.where(thread < num_runs, run_beta, 0.0)
            first += NUM_THREADS
        alpha_sum = tl.sum(thread_alpha)
        beta_sum = tl.sum(thread_beta)
    beta_ptr += row % channels
    _store_partial_sums(sums_ptr, parameter_gradients(beta_ptr, alpha_sum, beta_sum, alpha, gain, LOG_SCALE))


@triton.jit
def plain_backward_kernel(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, dx_ptr: tl.tensor, sums_ptr: tl.tensor, alpha_ptr: tl.tensor,
    beta_ptr: tl.tensor, length: tl.int64, channels: tl.int32, row_blocks: tl.int32, block_runs: tl.int32,
    LOG_SCALE: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one block of plain Snake's gradients. Tiles are aligned, so only a row's first and last need a mask."""
    row = tl.program_id(0) // row_blocks
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, row % channels, LOG_SCALE, USE_PTX)
    row_offset = row.to(tl.int64) * length
    start = row_offset // 8 * 8 + (tl.program_id(0) % row_blocks).to(tl.int64) * block_runs * ELEMS_PER_THREAD
    low = tl.maximum(row_offset - start, 0).to(tl.int32)
    high = tl.minimum(row_offset + length - start, block_runs * ELEMS_PER_THREAD).to(tl.int32)

    alpha_sum = tl.zeros([NUM_THREADS * ELEMS_PER_THREAD], tl.float32)
    beta_sum = tl.zeros([NUM_THREADS * ELEMS_PER_THREAD], tl.float32)
    step = 0
    while step * (NUM_THREADS * ELEMS_PER_THREAD) < high:
        first = step * (NUM_THREADS * ELEMS_PER_THREAD)
        offsets = first + tl.arange(0, NUM_THREADS * ELEMS_PER_THREAD)
        if (first >= low) & (first + NUM_THREADS * ELEMS_PER_THREAD <= high):
            g = tl.load(grad_ptr + start + offsets).to(tl.float32)
            dx, term_alpha, term_beta = snake_backward(g, tl.load(x_ptr + start + offsets).to(tl.float32), alpha, gain)
            tl.store(dx_ptr + start + offsets, dx)
        else:
            inside = (offsets >= low) & (offsets < high)
            g = tl.load(grad_ptr + start + offsets, mask=inside, other=0.0).to(tl.float32)
            x = tl.load(x_ptr + start + offsets, mask=inside, other=0.0).to(tl.float32)
            dx, term_alpha, term_beta = snake_backward(g, x, alpha, gain)
            tl.store(dx_ptr + start + offsets, dx, mask=inside)
        alpha_sum += term_alpha
        beta_sum += term_beta
        step += 1
    beta_ptr += row % channels
    sums = parameter_gradients(beta_ptr, tl.sum(alpha_sum), tl.sum(beta_sum), alpha, gain, LOG_SCALE)
    _store_partial_sums(sums_ptr, sums)


def margins(geometry: Geometry) -> tuple[int, int]:
    """Return a run's halo. It reads the gradient over the forward halo's mirror image, and x over a filter's span."""
    (after, before), span = geometry.halo, cdiv(geometry.up_taps, geometry.ratio)
    return max(before, span), max(after, span)


def make_launch(
    grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config
) -> Launch:
    """Return the launch, whose fourth tensor receives the partial sums. grad, x and dx are contiguous and aligned."""
    batch, channels, length = x.shape
    block, run = config["block"], config["run"]
    constants: tuple[int, ...] = (variant.log_scale, run)
    if geometry := variant.geometry(parameters):
        row_blocks, sizes = split_rows(length, margins(geometry), config)
        kernel, constants = polyphase_backward_kernel, (*constants, *geometry, *sizes)
    else:
        kernel, row_blocks = plain_backward_kernel, cdiv(length + (7 if length % 8 else 0), block)
    tensors = (grad, x, dx, x.new_empty((2, batch, channels, row_blocks), dtype=torch.float32), *parameters)
    grid, scalars = batch * channels * row_blocks, (length, channels, row_blocks, block // run)
    return Launch(kernel, grid, tensors, scalars, constants, config["warps"], (0, 1, 2))


def run(
    grad: Tensor, x: Tensor, dx: Tensor, parameters: tuple[Tensor, ...], variant: Variant, config: Config
) -> Tensor:
    """Write dx, and return partial sums of dα and dβ as [2, batch, channels, blocks]."""
    launch = make_launch(grad, x, dx, parameters, variant, config)
    launch.run()
    return launch.tensors[3]
