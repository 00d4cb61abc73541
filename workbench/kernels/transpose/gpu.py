"""The copy in Triton. Each program takes a tile of pixels and channels, which Triton transposes in shared memory."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, placeholder
from .._common.tables import Indirect
from ..conv.tiling import load_width


@triton.jit
def transpose_kernel(
    image_ptr: tl.tensor, stock_ptr: tl.tensor, slot_ptr: tl.tensor, pixels: tl.int32, vectors: tl.int32,
    across: tl.int32, TO_IMAGE: tl.constexpr, INDIRECT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    if INDIRECT:
        stock_ptr = tl.load(slot_ptr).to(stock_ptr.dtype)
    channels = vectors * WIDTH
    blocks, tiles = tl.cdiv(channels, BLOCK_C), tl.cdiv(pixels, BLOCK_P)
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    p = tl.program_id(0) // blocks % tiles * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    start, live = tl.program_id(0) // (blocks * tiles) * pixels * channels, (p < pixels) & (c < channels)
    pixel = p % across * (pixels // across) + p // across  # `across` is W if the image is swapped, and otherwise 1
    image_ptrs, stock_ptrs = image_ptr + (start + pixel * channels + c), stock_ptr + (start + c * pixels + p)
    if TO_IMAGE:
        tl.store(image_ptrs, tl.load(stock_ptrs, mask=live), mask=live)
    else:
        tl.store(stock_ptrs, tl.load(image_ptrs, mask=live), mask=live)


def make_launch(image: Tensor, stock: Tensor | Indirect, to_image: bool, swapped: bool) -> Launch:
    (batch, channels), pixels = image.shape[:2], math.prod(image.shape[2:])
    block_c, width = 32 if channels > 1 else 1, load_width(channels, image.dtype)
    block_p = 2048 // block_c
    if is_indirect := isinstance(stock, Indirect):
        tensors = image, placeholder(image.device, stock.dtype), stock.slot
    else:
        tensors = image, stock, placeholder(image.device, torch.int64)
    grid, constants = batch * cdiv(pixels, block_p) * cdiv(channels, block_c), (to_image, is_indirect, width)
    scalars = pixels, channels // width, image.shape[-1] if swapped else 1
    return Launch(transpose_kernel, grid, tensors, scalars, (*constants, block_p, block_c), 4, (0,))


def run(source: Tensor | Indirect, target: Tensor | Indirect, to_image: bool, swapped: bool) -> None:
    image, stock = (target, source) if to_image else (source, target)
    assert isinstance(image, Tensor)
    make_launch(image, stock, to_image, swapped).run()
