"""Sums of a signal and of its square over blocks of time, in Triton.

Float64 is slow on most cards. So a block is centred on its own mean in float32, and only its two totals are widened.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch
from . import BLOCK

BLOCK_C = 32


@triton.jit
def partial_sums_kernel(
    x_ptr: tl.tensor, partial_ptr: tl.tensor, length: tl.int32, vectors: tl.int32, blocks: tl.int32,
    WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * WIDTH
    channel_blocks = (channels + BLOCK_C - 1) // BLOCK_C
    index = tl.program_id(0) // channel_blocks
    channel = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    start = index % blocks * BLOCK_T
    count = tl.minimum(length - start, BLOCK_T)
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


def make_launch(x: Tensor, partial: Tensor) -> Launch:
    (batch, channels, length), blocks = x.shape, partial.shape[1]
    width = 1 if channels % 8 else 8
    grid, scalars = batch * blocks * cdiv(channels, BLOCK_C), (length, channels // width, blocks)
    return Launch(partial_sums_kernel, grid, (x, partial), scalars, (width, BLOCK, BLOCK_C), 8, (0,))


def partial_sums(x: Tensor, partial: Tensor) -> None:
    make_launch(x, partial).run()
