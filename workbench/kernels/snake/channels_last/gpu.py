"""The channels-last alias-free Snake in Triton.

Each thread walks along time in one or two channels, and neighbouring threads take neighbouring channels, so loads are
coalesced. It advances five samples per step, which is the filters' halo, so each step needs only the values that the
previous step left in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch, placeholder, supports_pdl, warp_size
from ..._common.layout import empty_channels_last
from ..._common.triton_utils import pdl_wait, round_to_tf32
from ..gpu import activate, channel_parameters, decimate, interpolate, load_taps

STEPS, WARPS = 5, 4  # on the H100, BigVGAN-v2 is within 1% of its best with these, at 256 frames and at 2048


@triton.jit
def _load(
    x_ptr: tl.tensor, t: tl.tensor, low: tl.tensor, high: tl.tensor, channel: tl.tensor, vectors: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load five time steps from t on. Their indices are clamped to [low, high], which is replicate padding."""
    x = ()
    for i in tl.static_range(5):
        x += (tl.load(x_ptr + tl.minimum(tl.maximum(t + i, low), high) * vectors * WIDTH + channel).to(tl.float32),)
    return x


@triton.jit
def _upsample_and_activate(
    x: tl.tuple, up: tl.tuple, alpha: tl.tensor, gain: tl.tensor, previous: tl.tensor,
    at_start: tl.tensor, remaining: tl.tensor, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the activated upsampled samples 2t − 5 to 2t + 4. x[5] is sample t, and `remaining` is length − t."""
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
def channels_last_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor,
    down_ptr: tl.tensor, lengths_ptr: tl.tensor,
    total: tl.int32, vectors: tl.int32, blocks: tl.int32, steps: tl.int32, masked: tl.int32,
    LOG_SCALE: tl.constexpr, WIDTH: tl.constexpr, TO_TF32: tl.constexpr, USE_PDL: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `steps` × 5 outputs of WIDTH channels in each thread.

    A time step has `vectors` × WIDTH channels. Times are relative to the program's first step, so offsets fit 32 bits.
    """
    pdl_wait(USE_PDL)
    first = (tl.program_id(0) % blocks).to(tl.int64) * NUM_THREADS
    start = (first // vectors).to(tl.int32) * steps * 5
    item = (first % vectors).to(tl.int32) + tl.arange(0, NUM_THREADS)[:, None]
    t = item // vectors * steps * 5
    channel = item % vectors * WIDTH + tl.arange(0, WIDTH)[None, :]
    base = ((tl.program_id(0) // blocks).to(tl.int64) * total + start) * vectors * WIDTH
    x_ptr += base
    y_ptr += base
    length = tl.load(lengths_ptr + 2 * (tl.program_id(0) // blocks), mask=masked > 0, other=total) - start
    if length <= 0:
        return

    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    up = load_taps(up_ptr, 2.0)
    down = load_taps(down_ptr, 1.0)
    behind = _load(x_ptr, t - 5, -start, length - 1, channel, vectors, WIDTH)
    x = _load(x_ptr, t, -start, length - 1, channel, vectors, WIDTH)
    older = x + x  # the first step stores nothing, so any ten values will do
    step = 0
    while step <= steps:  # software pipelining: each step loads the next one's inputs to hide their latency
        now = t + 5 * step
        ahead = _load(x_ptr, t + 5 * tl.minimum(step + 1, steps), -start, length - 1, channel, vectors, WIDTH)
        newer = _upsample_and_activate(behind + x, up, alpha, gain, older[9], now == -start, length - now, USE_PTX)
        if step > 0:
            y = decimate(older + newer, down, 5)
            for i in tl.static_range(5):
                value = round_to_tf32(y[i]) if TO_TF32 else y[i]
                tl.store(y_ptr + (now - 5 + i) * vectors * WIDTH + channel, value, mask=now - 5 + i < length)
        behind = x
        x = ahead
        older = newer
        step += 1


def make_launch(
    x: Tensor,
    y: Tensor,
    parameters: tuple[Tensor, ...],
    log_scale: bool,
    lengths: Tensor | None = None,
    to_tf32: bool = False,
) -> Launch:
    batch, channels, length = x.shape
    width = 2 - channels % 2
    blocks = cdiv(cdiv(length, 5 * STEPS) * (channels // width), WARPS * warp_size(x.device))
    tensors = (x, y, *parameters, placeholder(x.device, torch.int32) if lengths is None else lengths)
    scalars = (length, channels // width, blocks, STEPS, int(lengths is not None))
    constants = (log_scale, width, to_tf32, use_pdl := supports_pdl(x.device))
    return Launch(channels_last_kernel, batch * blocks, tensors, scalars, constants, WARPS, (0, 1), use_pdl)


def run(x: Tensor, parameters: tuple[Tensor, ...], log_scale: bool, lengths: Tensor | None, to_tf32: bool) -> Tensor:
    y = empty_channels_last(x.shape, x)
    make_launch(x, y, parameters, log_scale, lengths, to_tf32).run()
    return y
