"""The convolution's epilogue in Triton: `op.Epilogue` has the formula."""

import triton
import triton.language as tl

from ..._common.triton_utils import round_to_tf32
from ...snake.gpu import activate
from .. import reference

SNAKE, RELU, LEAKY_RELU, ELU, SILU, TANH, GELU = (tl.constexpr(code) for code in range(1, len(reference.ACTIVATIONS)))
E0, E1, E2, E3, E4, E5, E6 = (tl.constexpr(term) for term in reference.EXPM1)


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    """Return eᵘ − 1 for u ≤ 0. Near zero a polynomial is used, as the subtraction would cancel."""
    small = u * (E0 + u * (E1 + u * (E2 + u * (E3 + u * (E4 + u * (E5 + u * E6))))))
    return tl.where(u > -0.35, small, tl.exp(u) - 1)


@triton.jit
def load_vector(
    vector_ptr: tl.tensor, clips: tl.tensor, clip: tl.tensor, size: tl.tensor, index: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    """Load this clip's row of a [clips, size] tensor. A single row is broadcast. If `clips` is 0, return ABSENT."""
    offset = tl.where(clips > 1, clip, 0).to(tl.int64) * size
    return tl.load(vector_ptr + offset + index, mask=index < tl.where(clips > 0, size, 0), other=ABSENT)


@triton.jit
def load_snake(activation: tl.tuple, channels: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """Load α and the gain if the activation is Snake. Masks stand in for a branch, so other loads need not wait."""
    code, _, alpha_ptr, gain_ptr = activation
    is_snake = (code == SNAKE).to(tl.int32)
    alpha = load_vector(alpha_ptr, is_snake, 0, channels, channel, 0.0)
    return alpha[None, :], load_vector(gain_ptr, is_snake, 0, channels, channel, 0.0)[None, :]


@triton.jit
def apply_activation(
    y: tl.tensor, activation: tl.tuple, snake: tl.tuple, COSTLY: tl.constexpr, FAST_SINE: tl.constexpr
) -> tl.tensor:
    """Of the activations after LEAKY_RELU, which are slow to compile, a kernel has only the one that COSTLY names."""
    code, slope, _, _ = activation
    if code == SNAKE:
        y = activate(y, snake[0], snake[1], FAST_SINE)
    elif code > LEAKY_RELU:
        if COSTLY == ELU and FAST_SINE:  # as for the sine, a narrow type hides the error of the short form
            y = tl.where(y < 0, tl.where(y > -0.004, y + 0.5 * y * y, tl.exp(y) - 1), y)
        elif COSTLY == ELU:
            y = tl.where(y < 0, _expm1(-tl.abs(y)), y)
        elif COSTLY == SILU:
            e = tl.exp(-tl.abs(y))
            y = y * tl.where(y < 0, e, 1.0) / (1 + e)
        elif COSTLY == TANH:
            e = _expm1(-2 * tl.abs(y))
            y = tl.where(y < 0, e, -e) / (2 + e)
        elif COSTLY == GELU:
            y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif code > SNAKE:
        y = tl.where(y < 0, tl.where(code == RELU, 0.0, y * slope), y)
    return y


@triton.jit
def finish(
    y: tl.tensor, channel: tl.tensor, channels: tl.tensor, clip: tl.tensor, signals: tl.tuple, place: tl.tuple,
    vectors: tl.tuple, gate: tl.tensor, flags: tl.tuple, activation: tl.tuple, COSTLY: tl.constexpr,
    FAST_SINE: tl.constexpr, USE_TMA: tl.constexpr, PIPELINED: tl.constexpr, LAYER_NORM: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the epilogue to a tile [time, channel] of the product, and store it.

    With USE_TMA, the `signals` are tensor descriptors, and `place` has the tile's coordinates in them. Otherwise they
    are pointers, and `place` has its offsets, its mask, and the mask of the first residual.
    """
    out, kept, r0, r1 = signals
    bias_ptr, bias_clips, scale_ptr, scale_clips, shift_ptr, shift_clips = vectors
    residuals, factor, keep_input, to_tf32, epsilon = flags
    if not USE_TMA:
        residual = tl.load(r0 + place[0], mask=place[2], other=0.0)
    elif PIPELINED:  # a load in a branch is not pipelined, so an absent residual is read from outside the tensor
        residual = _load(r0, (tl.where(residuals > 0, clip, -1), place[1], place[2], place[3]), y, USE_TMA)
    snake = load_snake(activation, channels, channel)
    y += load_vector(bias_ptr, bias_clips, clip, channels, channel, 0.0)[None, :]
    if LAYER_NORM:  # the tile has all the channels
        y = tl.where(place[1], y - tl.sum(tl.where(place[1], y, 0.0), 1)[:, None] / channels, 0.0)
        y /= tl.sqrt_rn(tl.sum(y * y, 1) / channels + epsilon)[:, None]
    if scale_clips + shift_clips > 0:
        y *= load_vector(scale_ptr, scale_clips, clip, channels, channel, 1.0)[None, :]
        y += load_vector(shift_ptr, shift_clips, clip, channels, channel, 0.0)[None, :]
    y *= gate
    if PIPELINED:
        y += residual
    elif residuals > 0:
        y += _load(r0, place, y, USE_TMA) if USE_TMA else residual.to(tl.float32)
    if residuals > 1:
        y += _load(r1, place, y, USE_TMA)
    y *= factor
    if keep_input > 0:
        _store(kept, place, y, USE_TMA)
    y = apply_activation(y, activation, snake, COSTLY, FAST_SINE)
    if (out.dtype if USE_TMA else out.dtype.element_ty) == tl.float32:
        y = tl.where(to_tf32 > 0, round_to_tf32(y), y)
    _store(out, place, y, USE_TMA)


@triton.jit
def _load(signal: tl.tensor, place: tl.tuple, like: tl.tensor, USE_TMA: tl.constexpr) -> tl.tensor:
    if USE_TMA:
        tile = tl.reshape(signal.load([place[0], place[1], place[2], place[3]]), like.shape)
    else:
        tile = tl.load(signal + place[0], mask=place[1], other=0.0)
    return tile.to(tl.float32)


@triton.jit
def _store(signal: tl.tensor, place: tl.tuple, tile: tl.tensor, USE_TMA: tl.constexpr) -> None:
    if USE_TMA:
        signal.store([place[0], place[1], place[2], place[3]], tl.reshape(tile.to(signal.dtype), signal.block_shape))
    else:
        tl.store(signal + place[0], tile, mask=place[1])
