"""Sums of a signal and of its square over blocks of time, in Triton.

Float64 is slow on most cards. So a block is centred on its own mean in float32, and only its two totals are widened.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, placeholder
from . import BLOCK

BLOCK_C = 32


@triton.jit
def partial_sums_kernel(
    x_ptr: tl.tensor, partial_ptr: tl.tensor, lengths_ptr: tl.tensor,
    length: tl.int32, vectors: tl.int32, blocks: tl.int32, masked: tl.int32,
    WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * WIDTH
    channel_blocks = (channels + BLOCK_C - 1) // BLOCK_C
    index = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    start = index % blocks * BLOCK_T
    count = tl.minimum(tl.load(lengths_ptr + 2 * (index // blocks), mask=masked > 0, other=length) - start, BLOCK_T)
    if count <= 0:
        return
    t = tl.arange(0, BLOCK_T)[:, None]
    live = (t < count) & (channel < channels)[None, :]
    x_ptr += ((index // blocks).to(tl.int64) * length + start) * channels
    x = tl.load(x_ptr + t * channels + channel[None, :], mask=live, other=0.0).to(tl.float32)
    centre = tl.sum(x, 0) / count
    x = tl.where(live, x - centre[None, :], 0.0)
    total, squares, wide = tl.sum(x, 0).to(tl.float64), tl.sum(x * x, 0).to(tl.float64), centre.to(tl.float64)
    partial_ptr += index.to(tl.int64) * 2 * channels + channel
    tl.store(partial_ptr, total + count * wide, mask=channel < channels)
    tl.store(partial_ptr + channels, squares + wide * (2 * total + count * wide), mask=channel < channels)


@triton.jit
def statistics_kernel(
    partial_ptr: tl.tensor, negated_mean_ptr: tl.tensor, inverse_deviation_ptr: tl.tensor, lengths_ptr: tl.tensor,
    length: tl.int32, channels: tl.int32, blocks: tl.int32, masked: tl.int32, epsilon: tl.float32,
    BLOCK_T: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the partial sums of four channels, and store their statistics."""
    clip = (tl.program_id(0) // tl.cdiv(channels, 4)).to(tl.int64)
    channel = tl.program_id(0) % tl.cdiv(channels, 4) * 4 + tl.arange(0, 4)
    length = tl.load(lengths_ptr + 2 * clip, mask=masked > 0, other=length)
    total, squares = tl.zeros([256, 4], tl.float64), tl.zeros([256, 4], tl.float64)
    for first in range(0, blocks, 256):
        block = first + tl.arange(0, 256)[:, None]
        live = (block < tl.cdiv(length, BLOCK_T)) & (channel < channels)[None, :]
        total_ptrs = partial_ptr + (clip * blocks + block) * 2 * channels + channel[None, :]
        total += tl.load(total_ptrs, mask=live, other=0.0)
        squares += tl.load(total_ptrs + channels, mask=live, other=0.0)
    mean = tl.sum(total, 0) / length
    variance = tl.sum(squares, 0) / length - mean * mean
    inverse_deviation = 1 / tl.sqrt(tl.where(variance < 0, 0.0, variance) + epsilon)
    tl.store(negated_mean_ptr + clip * channels + channel, -mean, mask=channel < channels)
    tl.store(inverse_deviation_ptr + clip * channels + channel, inverse_deviation, mask=channel < channels)


def make_launches(
    x: Tensor, epsilon: float, partial: Tensor, *outputs: Tensor, lengths: Tensor | None = None
) -> list[Launch]:
    (batch, channels, length), blocks = x.shape, partial.shape[1]
    width, masked = 1 if channels % 8 else 8, int(lengths is not None)
    ends = placeholder(x.device, torch.int32) if lengths is None else lengths
    grid, scalars = batch * blocks * cdiv(channels, BLOCK_C), (length, channels // width, blocks, masked)
    sizes = (length, channels, blocks, masked, float(epsilon))
    return [
        Launch(partial_sums_kernel, grid, (x, partial, ends), scalars, (width, BLOCK, BLOCK_C), 8, (0,)),
        Launch(statistics_kernel, batch * cdiv(channels, 4), (partial, *outputs, ends), sizes, (BLOCK,), 4),
    ]


def statistics(x: Tensor, epsilon: float, partial: Tensor, *outputs: Tensor, lengths: Tensor | None = None) -> None:
    for launch in make_launches(x, epsilon, partial, *outputs, lengths=lengths):
        launch.run()
