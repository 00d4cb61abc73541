"""The channels-last alias-free Snake in Triton.

Each thread walks along time in one or two channels, and neighbouring threads take neighbouring channels, so loads are
coalesced. It advances SPAN samples per step, which covers the downsampling filter (5 for BigVGAN's), so each step needs
only the values that the previous step left in registers.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._common import cdiv
from ..._common.launch import Launch, card_of, placeholder, supports_pdl, warp_size
from ..._common.layout import empty_channels_last
from ..._common.triton_utils import pdl_wait, round_to_tf32
from ..gpu import activate, channel_parameters, decimate, interpolate, load_taps
from ..variant import Variant
from . import backward

WARPS = 4


@triton.jit
def _load(
    x_ptrs: tl.tensor, t: tl.tensor, ends: tl.tuple, channels: tl.tensor, COUNT: tl.constexpr, REPLICATE: tl.constexpr,
    AT_EDGE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load COUNT time steps from t on. Beyond its first and last time, `ends`, x repeats its edge sample or is zero."""
    x = ()
    for i in tl.static_range(COUNT):
        if AT_EDGE:
            clamped = tl.minimum(tl.maximum(t + i, ends[0]), ends[1])
            value = tl.load(x_ptrs + clamped * channels)
            x += (value if REPLICATE else tl.where(clamped == t + i, value, tl.zeros_like(value)),)
        else:
            x += (tl.load(x_ptrs + t * channels + i * channels),)
    return x


@triton.jit
def _last(values: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """Return the last COUNT values, as float32."""
    kept = ()
    for i in tl.static_range(len(values) - COUNT, len(values)):
        kept += (values[i].to(tl.float32),)
    return kept


@triton.jit
def _activate_and_pad(
    older: tl.tuple, u: tl.tuple, snake: tl.tuple, at_start: tl.tensor, remaining: tl.tensor, RATIO: tl.constexpr,
    DOWN_SHIFT: tl.constexpr, AT_EDGE: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return `older` and the activated `u`, with the row's edge samples replicated.

    Item DOWN_SHIFT of the result is the first upsampled sample of a time step that is `remaining` from the row's end.
    """
    window = older
    for n in tl.static_range(len(older), len(older) + len(u)):
        value = activate(u[n - len(older)], snake[0], snake[1], USE_PTX)
        window += (tl.where(remaining > (n - DOWN_SHIFT) // RATIO, value, window[n - 1]) if AT_EDGE else value,)
    padded = ()
    for n in tl.static_range(len(window)):
        padded += (tl.where(at_start, window[DOWN_SHIFT], window[n]) if AT_EDGE and n < DOWN_SHIFT else window[n],)
    return padded


@triton.jit
def _walk(
    x_ptrs: tl.tensor, y_ptrs: tl.tensor, t: tl.tensor, ends: tl.tuple, channels: tl.tensor, steps: tl.tensor,
    snake: tl.tuple, up: tl.tuple, down: tl.tuple, TO_TF32: tl.constexpr, RATIO: tl.constexpr, UP_SHIFT: tl.constexpr,
    DOWN_SHIFT: tl.constexpr, REPLICATE: tl.constexpr, AHEAD: tl.constexpr, SPAN: tl.constexpr, USE_PTX: tl.constexpr,
    AT_EDGE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `steps` × SPAN outputs from time t on. Without AT_EDGE, it must not come near either of the `ends`."""
    BEHIND: tl.constexpr = (len(up) - 1) // RATIO  # the inputs that one step leaves for the next
    OLDER: tl.constexpr = RATIO * AHEAD + DOWN_SHIFT - UP_SHIFT  # the activated samples that one step leaves
    x = _load(x_ptrs, t - SPAN + AHEAD - BEHIND, ends, channels, BEHIND + SPAN, REPLICATE, AT_EDGE)
    x, ahead = _last(x, BEHIND + SPAN), _load(x_ptrs, t + AHEAD, ends, channels, SPAN, REPLICATE, AT_EDGE)
    older = ()
    for _ in tl.static_range(OLDER):
        older += (x[0],)  # any values will do
    # The first step only fills the registers, and stores nothing. Unrolling saves moving them from step to step, but on
    # AMD's cards it takes up to a third more of them.
    for step in tl.range(-1, steps, loop_unroll_factor=2 if USE_PTX and not AT_EDGE else 1):
        now = t + SPAN * step
        # Software pipelining: inputs are loaded two steps early, which hides their latency.
        later = _load(x_ptrs, now + 2 * SPAN + AHEAD, ends, channels, SPAN, REPLICATE, AT_EDGE)
        u = interpolate(x, up, RATIO * BEHIND, RATIO * SPAN, RATIO)
        at_start, remaining = now == ends[0], ends[1] + 1 - now
        window = _activate_and_pad(older, u, snake, at_start, remaining, RATIO, DOWN_SHIFT, AT_EDGE, USE_PTX)
        if step >= 0:
            y = decimate(window, down, SPAN, RATIO)
            for i in tl.static_range(SPAN):
                value = round_to_tf32(y[i]) if TO_TF32 else y[i]
                tl.store(y_ptrs + now * channels + i * channels, value, mask=now + i <= ends[1] if AT_EDGE else None)
        x, ahead, older = _last(x + ahead, BEHIND + SPAN), later, _last(window, OLDER)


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
    pdl_wait(USE_PDL)
    clip, first = tl.program_id(0) // blocks, (tl.program_id(0) % blocks).to(tl.int64) * NUM_THREADS
    run, channels = steps * SPAN, vectors * WIDTH
    start, skipped = (first // vectors).to(tl.int32) * run, (first % vectors).to(tl.int32)
    length = tl.load(lengths_ptr + 2 * clip, mask=masked > 0, other=total) - start
    if length <= 0:
        return
    item = skipped + tl.arange(0, NUM_THREADS)[:, None]
    t, channel = item // vectors * run, item % vectors * WIDTH + tl.arange(0, WIDTH)[None, :]
    offsets = (clip.to(tl.int64) * total + start) * channels + channel
    snake = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    up, down = load_taps(up_ptr, UP_TAPS, RATIO), load_taps(down_ptr, DOWN_TAPS, 1)

    # The kernel is bound by its instruction count. So a program far from the row's ends runs a second copy of the loop,
    # with no padding or masks, which saves a fifth. A long filter gets no such copy, because Triton's compile time
    # grows with the square of the code's size.
    ALWAYS_AT_EDGE: tl.constexpr = SPAN > 6
    stop = ((skipped + NUM_THREADS - 1) // vectors + 1) * run + 2 * SPAN + AHEAD
    at_edge = (start < SPAN + UP_TAPS) | (stop > length) | ALWAYS_AT_EDGE
    for AT_EDGE in tl.static_range(1 if ALWAYS_AT_EDGE else 0, 2):
        if at_edge == AT_EDGE:
            _walk(
                x_ptr + offsets, y_ptr + offsets, t, (-start, length - 1), channels, steps, snake, up, down, TO_TF32,
                RATIO, UP_SHIFT, DOWN_SHIFT, REPLICATE, AHEAD, SPAN, USE_PTX, AT_EDGE,
            )  # fmt: skip


def _steps(total: int, multiprocessors: int) -> int:
    """Return how many of the `total` steps each thread takes. It is odd, as one more fills the registers.

    Starting a thread costs about two steps, but with long threads the card idles while the last ones finish. The rule
    was fitted on an H100, from 0.1 to 13 million values.
    """
    return min(math.isqrt(total // (42 * multiprocessors)) | 1, 15)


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
    steps = _steps(x.numel() // (span * width), card_of(x.device).multiprocessors)
    blocks = cdiv(cdiv(length, span * steps) * (channels // width), WARPS * warp_size(x.device))
    tensors = (x, y, *parameters, placeholder(x.device, torch.int32) if lengths is None else lengths)
    scalars = (length, channels // width, blocks, steps, int(lengths is not None))
    constants = (variant.log_scale, width, to_tf32, use_pdl := supports_pdl(x.device), *geometry, ahead, span)
    return Launch(channels_last_kernel, batch * blocks, tensors, scalars, constants, WARPS, (0, 1), use_pdl)


def run(x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, lengths: Tensor | None, to_tf32: bool) -> Tensor:
    y = empty_channels_last(x.shape, x)
    make_launch(x, y, parameters, variant, lengths, to_tf32).run()
    return y


def gradients(
    grad: Tensor, x: Tensor, other: Tensor | None, parameters: tuple[Tensor, ...], variant: Variant
) -> tuple[Tensor, ...]:
    (launch := backward.make_launch(grad, x, other, parameters, variant)).run()
    return launch.tensors[3], *launch.tensors[4]
