"""How a convolution is laid out and tiled for the Triton kernel. Unlike `gpu.py`, this imports without Triton."""

import functools

import torch
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.validation import dense_and_aligned
from .weights import Geometry, PackedWeight, rearrange


@functools.cache
def _is_amd(device: torch.device) -> bool:
    return device.type == "cuda" and (bool(torch.version.hip) or runtime.under_zluda(device))


@functools.cache
def _has_small_tiles(device: torch.device) -> bool:
    """AMD's cards, and NVIDIA's before Ampere, load through registers and so have fewer to spare."""
    return _is_amd(device) or (device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0))


def _uses_tf32(device: torch.device) -> bool:
    """Where PyTorch's own float32 convolutions do."""
    if device.type != "cuda" or _is_amd(device) or runtime.interpreting():
        return False
    return runtime.convolutions_allow_tf32() and torch.cuda.get_device_capability(device) >= (8, 0)


def pack(weight: Tensor, geometry: Geometry) -> PackedWeight:
    outputs, fold = geometry.channels(weight.shape)[1], 1
    while fold * outputs < (64 if weight.shape[2] > 1 else 16) and fold < 16:
        fold *= 2
    packed = rearrange(weight, geometry, fold)
    matrix = packed.matrix.contiguous()
    tf32 = weight.dtype == torch.float32 and not packed.depthwise and _uses_tf32(weight.device)
    if tf32:  # Veltkamp's splitting rounds to TF32's 11 bits
        scaled = matrix * (2**13 + 1)
        matrix = scaled - (scaled - matrix)
    return packed._replace(matrix=dense_and_aligned(matrix), tf32=tf32)


def default_config(weight: PackedWeight, short: bool = False) -> dict[str, int]:
    """A `short` signal gets small tiles, so that it still has a program for most multiprocessors.

    Each is large, yet compiles without spills. Float32 without tensor cores needs more registers, and so does a
    channel count that allows no wide loads.
    """
    dtype, columns = weight.matrix.dtype, weight.phases * weight.out_channels
    if _has_small_tiles(weight.matrix.device) or (dtype == torch.float32 and not weight.tf32):
        return {"block_t": 64, "block_n": 64, "block_k": 64 // dtype.itemsize, "warps": 4, "stages": 2}
    block_k = 128 // dtype.itemsize
    if short or min(load_width(each, dtype) for each in (weight.in_channels, weight.out_channels)) * dtype.itemsize < 4:
        return {"block_t": 64, "block_n": 32, "block_k": block_k, "warps": 4, "stages": 4}
    narrow = cdiv(columns, 64) * 64 < 0.8 * cdiv(columns, 128) * 128
    return {
        "block_t": 128,
        "block_n": 64 if narrow else 128,
        "block_k": block_k,
        "warps": 4 if narrow else 8,
        "stages": 3,
    }


def load_width(channels: int, dtype: torch.dtype) -> int:
    """The most channels in one aligned load: 16 bytes, 4 bytes (the least for an asynchronous copy), or one."""
    return next(width for width in (16 // dtype.itemsize, 4 // dtype.itemsize, 1) if channels % width == 0)
