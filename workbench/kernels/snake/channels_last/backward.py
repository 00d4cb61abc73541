"""The backward pass of the channels-last alias-free Snake in Triton, on the device functions of `backward/gpu.py`.

A thread takes several runs of one channel, and neighbouring threads take neighbouring channels. The samples near the
ends of a row get a thread each. Every thread stores its own partial sums, so their order is fixed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch, warp_size
from ..._common.layout import empty_channels_last
from ..backward.gpu import margins, parameter_gradients, polyphase_run, row_ends
from ..gpu import channel_parameters, load_taps
from ..variant import Variant

RUN, WARPS = tl.constexpr(16), 2
_RUNS_PER_THREAD = 3


@triton.jit
def _load(x_ptrs: tl.tensor, channels: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    x = ()
    for i in tl.static_range(COUNT):
        x += (tl.load(x_ptrs + i * channels).to(tl.float32),)
    return x


@triton.jit
def _store(dx: tl.tensor, at: tl.tensor, live: tl.tensor, pointers: tl.tuple, ADDS: tl.constexpr) -> tl.tensor:
    dx_ptr, other_ptr = pointers
    if ADDS:
        dx += tl.load(other_ptr + at).to(tl.float32)
    tl.store(dx_ptr + at, dx, mask=live)
    return dx


@triton.jit
def channels_last_backward_kernel(
    grad_ptr: tl.tensor, x_ptr: tl.tensor, other_ptr: tl.tensor, dx_ptr: tl.tensor, sums_ptr: tl.tensor,
    alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor, down_ptr: tl.tensor,
    batch: tl.int32, length: tl.int32, channels: tl.int32, runs: tl.int32, steps: tl.int32,
    LOG_SCALE: tl.constexpr, ADDS: tl.constexpr, RATIO: tl.constexpr, UP_TAPS: tl.constexpr, DOWN_TAPS: tl.constexpr,
    UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute dx, plus another gradient if ADDS. A row has `runs` runs from time LEFT on; a thread takes `steps`."""
    ends, chunks = length - runs * RUN, tl.cdiv(runs, steps)
    end_programs = tl.cdiv(batch * ends * channels, NUM_THREADS)
    is_end = tl.program_id(0) < end_programs
    item = tl.where(is_end, tl.program_id(0), tl.program_id(0) - end_programs) * NUM_THREADS + tl.arange(0, NUM_THREADS)
    parts = tl.where(is_end, ends, chunks)
    live, channel, row = (
        item < batch * parts * channels,
        item % channels,
        tl.minimum(item // channels, batch * parts - 1),
    )
    start, part = row // parts * length * channels + channel, row % parts
    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    if is_end:
        t = tl.where(part < LEFT, part, part + runs * RUN)
        dx, alpha_sum, beta_sum = row_ends(
            grad_ptr + start, x_ptr + start, up_ptr, down_ptr, t, length, channels, alpha, gain,
            RATIO, UP_TAPS, DOWN_TAPS, UP_SHIFT, DOWN_SHIFT, REPLICATE,
        )  # fmt: skip
        total = _store(dx, start + t * channels, live, (dx_ptr, other_ptr), ADDS)
    else:
        up, down = load_taps(up_ptr, UP_TAPS, RATIO), load_taps(down_ptr, DOWN_TAPS, 1)
        total, row = tl.zeros([NUM_THREADS], tl.float32), row + batch * ends
        alpha_sum, beta_sum = total, total
        for step in range(steps):
            exists = live & (part * steps + step < runs)
            at = start + tl.minimum(part * steps + step, runs - 1) * RUN * channels
            g, x = _load(grad_ptr + at, channels, LEFT + RUN + RIGHT), _load(x_ptr + at, channels, LEFT + RUN + RIGHT)
            run, for_alpha, for_beta = polyphase_run(
                g, x, up, down, alpha, gain, RATIO, UP_SHIFT, DOWN_SHIFT, LEFT, RUN
            )
            run_sum = tl.zeros([NUM_THREADS], tl.float32)
            for i in tl.static_range(RUN):
                run_sum += _store(run[i], at + (LEFT + i) * channels, exists, (dx_ptr, other_ptr), ADDS)
            total += tl.where(exists, run_sum, 0.0)
            alpha_sum += tl.where(exists, for_alpha, 0.0)
            beta_sum += tl.where(exists, for_beta, 0.0)
    sums = (total,) + parameter_gradients(beta_ptr + channel, alpha_sum, beta_sum, alpha, gain, LOG_SCALE)  # noqa: RUF005
    for i in tl.static_range(3):
        tl.store(sums_ptr + (i * batch * (ends + chunks) + row) * channels + channel, sums[i], mask=live)


def make_launch(
    grad: Tensor, x: Tensor, other: Tensor | None, parameters: tuple[Tensor, ...], variant: Variant
) -> Launch:
    """Return the launch. Its fourth tensor receives dx, and its fifth the partial sums of dx, dα and dβ."""
    (batch, channels, length), geometry = x.shape, variant.geometry(parameters)
    runs = max(length - sum(halo := margins(geometry)), 0) // RUN.value
    rows = batch * (length - runs * RUN.value), batch * cdiv(runs, _RUNS_PER_THREAD)
    results = empty_channels_last(x.shape, x), x.new_empty((3, sum(rows), channels), dtype=torch.float32)
    tensors = grad, x, x if other is None else other, *results, *parameters
    grid = sum(cdiv(count * channels, WARPS * warp_size(x.device)) for count in rows)
    constants = variant.log_scale, other is not None, *geometry, *halo
    return Launch(
        channels_last_backward_kernel,
        grid,
        tensors,
        (batch, length, channels, runs, _RUNS_PER_THREAD),
        constants,
        WARPS,
    )
