"""The channels-last alias-free Snake in Triton.

Each thread walks along time in one or two channels, and neighbouring threads take neighbouring channels, so loads are
coalesced. It advances SPAN samples per step, which covers the downsampling filter (5 for BigVGAN's), so each step needs
only the values that the previous step left in registers.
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
from ..variant import Variant

STEPS, WARPS = 5, 4  # on the H100, BigVGAN-v2 is within 1% of its best with these, at 256 frames and at 2048


@triton.jit
def _load(
    x_ptr: tl.tensor, t: tl.tensor, low: tl.tensor, high: tl.tensor, channel: tl.tensor, vectors: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, REPLICATE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load COUNT time steps from t on. Outside [low, high], x repeats its edge sample or is zero."""
    x = ()
    for i in tl.static_range(COUNT):
        clamped = tl.minimum(tl.maximum(t + i, low), high)
        value = tl.load(x_ptr + clamped * vectors * WIDTH + channel).to(tl.float32)
        x += (value if REPLICATE else tl.where(clamped == t + i, value, 0.0),)
    return x


@triton.jit
def _last(values: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    kept = ()
    for i in tl.static_range(len(values) - COUNT, len(values)):
        kept += (values[i],)
    return kept


@triton.jit
def _activate_and_pad(
    older: tl.tuple, u: tl.tuple, alpha: tl.tensor, gain: tl.tensor, at_start: tl.tensor, remaining: tl.tensor,
    RATIO: tl.constexpr, DOWN_SHIFT: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return `older` and the activated `u`, with the row's edge samples replicated.

    Item DOWN_SHIFT of the result is the first upsampled sample of a time step that is `remaining` from the row's end.
    """
    window = older
    for n in tl.static_range(len(older), len(older) + len(u)):
        inside = remaining > (n - DOWN_SHIFT) // RATIO
        window += (tl.where(inside, activate(u[n - len(older)], alpha, gain, USE_PTX), window[n - 1]),)
    padded = ()
    for n in tl.static_range(len(window)):
        padded += (tl.where(at_start, window[DOWN_SHIFT], window[n]) if n < DOWN_SHIFT else window[n],)
    return padded


@triton.jit
def channels_last_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, up_ptr: tl.tensor,
    down_ptr: tl.tensor, lengths_ptr: tl.tensor,
    total: tl.int32, vectors: tl.int32, blocks: tl.int32, steps: tl.int32, masked: tl.int32,
    LOG_SCALE: tl.constexpr, WIDTH: tl.constexpr, TO_TF32: tl.constexpr, USE_PDL: tl.constexpr, RATIO: tl.constexpr,
    UP_TAPS: tl.constexpr, DOWN_TAPS: tl.constexpr, UP_SHIFT: tl.constexpr, DOWN_SHIFT: tl.constexpr,
    REPLICATE: tl.constexpr, AHEAD: tl.constexpr, SPAN: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `steps` × SPAN outputs of WIDTH channels in each thread, whose inputs lead its outputs by AHEAD samples.

    A time step has `vectors` × WIDTH channels. Times are relative to the program's first step, so offsets fit 32 bits.
    """
    BEHIND: tl.constexpr = (UP_TAPS - 1) // RATIO  # the inputs that one step leaves for the next
    OLDER: tl.constexpr = RATIO * AHEAD + DOWN_SHIFT - UP_SHIFT  # the activated samples that one step leaves
    pdl_wait(USE_PDL)
    first = (tl.program_id(0) % blocks).to(tl.int64) * NUM_THREADS
    start = (first // vectors).to(tl.int32) * steps * SPAN
    item = (first % vectors).to(tl.int32) + tl.arange(0, NUM_THREADS)[:, None]
    t = item // vectors * steps * SPAN - SPAN  # the first step only fills the registers, and stores nothing
    channel = item % vectors * WIDTH + tl.arange(0, WIDTH)[None, :]
    base = ((tl.program_id(0) // blocks).to(tl.int64) * total + start) * vectors * WIDTH
    x_ptr += base
    y_ptr += base
    length = tl.load(lengths_ptr + 2 * (tl.program_id(0) // blocks), mask=masked > 0, other=total) - start
    if length <= 0:
        return

    alpha, gain = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    up = load_taps(up_ptr, UP_TAPS, RATIO)
    down = load_taps(down_ptr, DOWN_TAPS, 1)
    x = _load(x_ptr, t + AHEAD - BEHIND, -start, length - 1, channel, vectors, BEHIND + SPAN, WIDTH, REPLICATE)
    older = ()
    for _ in tl.static_range(OLDER):
        older += (x[0],)  # any values will do
    step = 0
    while step <= steps:  # software pipelining: each step loads the next one's inputs to hide their latency
        now = t + SPAN * step
        following = t + AHEAD + SPAN * tl.minimum(step + 1, steps)
        ahead = _load(x_ptr, following, -start, length - 1, channel, vectors, SPAN, WIDTH, REPLICATE)
        u = interpolate(x, up, RATIO * BEHIND, RATIO * SPAN, RATIO)
        window = _activate_and_pad(older, u, alpha, gain, now == -start, length - now, RATIO, DOWN_SHIFT, USE_PTX)
        if step > 0:
            y = decimate(window, down, SPAN, RATIO)
            for i in tl.static_range(SPAN):
                value = round_to_tf32(y[i]) if TO_TF32 else y[i]
                tl.store(y_ptr + (now + i) * vectors * WIDTH + channel, value, mask=now + i < length)
        x = _last(x + ahead, BEHIND + SPAN)
        older = _last(window, OLDER)
        step += 1


def make_launch(
    x: Tensor,
    y: Tensor,
    parameters: tuple[Tensor, ...],
    variant: Variant,
    lengths: Tensor | None = None,
    to_tf32: bool = False,
) -> Launch:
    (batch, channels, length), geometry = x.shape, variant.geometry(parameters)
    lag = geometry.down_shift - geometry.up_shift
    ahead = max(geometry.halo[1], -lag // geometry.ratio + 1)  # each step leaves at least one sample for the next
    span = max(ahead + cdiv(lag, geometry.ratio), cdiv(geometry.down_shift, geometry.ratio), 4)
    width = 2 if channels % 2 == 0 and geometry.up_taps + geometry.down_taps <= 32 else 1  # longer filters would spill
    blocks = cdiv(cdiv(length, span * STEPS) * (channels // width), WARPS * warp_size(x.device))
    tensors = (x, y, *parameters, placeholder(x.device, torch.int32) if lengths is None else lengths)
    scalars = (length, channels // width, blocks, STEPS, int(lengths is not None))
    constants = (variant.log_scale, width, to_tf32, use_pdl := supports_pdl(x.device), *geometry, ahead, span)
    return Launch(channels_last_kernel, batch * blocks, tensors, scalars, constants, WARPS, (0, 1), use_pdl)


def run(x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, lengths: Tensor | None, to_tf32: bool) -> Tensor:
    y = empty_channels_last(x.shape, x)
    make_launch(x, y, parameters, variant, lengths, to_tf32).run()
    return y
