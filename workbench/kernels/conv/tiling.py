"""How a convolution is laid out and tiled for the Triton kernel. Unlike `gpu.py`, this imports without Triton."""

import functools
import sys

import torch
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.validation import dense_and_aligned
from .weights import Geometry, PackedWeight, rearrange


@functools.cache
def _nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    if device.type != "cuda" or torch.version.hip or runtime.under_zluda(device) or runtime.interpreting():
        return None
    return torch.cuda.get_device_capability(device)


def uses_tf32(device: torch.device) -> bool:
    """Return whether PyTorch's own float32 convolutions use TF32 on this device. Ours do the same."""
    return runtime.convolutions_allow_tf32() and (_nvidia_capability(device) or (0, 0)) >= (8, 0)


def prefers_cudnn(device: torch.device) -> bool:
    """Return whether the product should be left to cuDNN on this card.

    Before Ampere, Triton does not use the tensor cores, and cuDNN does. Triton 3.3.0, which comes with torch 2.7.0,
    cannot compile any matrix product for an RTX 50.
    """
    capability = _nvidia_capability(device) or (8, 0)
    too_new = capability >= (12, 0) and getattr(sys.modules.get("triton"), "__version__", "").startswith("3.3.0")
    return torch.backends.cudnn.enabled and (capability < (8, 0) or too_new)


def pack(weight: Tensor, geometry: Geometry) -> PackedWeight:
    """Return the weight in the Triton kernel's layout, or in cuDNN's layout if cuDNN computes the product."""
    if geometry.groups == 1 and prefers_cudnn(weight.device):
        packed = rearrange(weight, geometry)
        return packed._replace(matrix=packed.matrix.contiguous()[:, None].permute(0, 3, 1, 2), library=True)
    outputs, fold = geometry.channels(weight.shape)[1], 1
    while fold * outputs < (64 if weight.shape[2] > 1 else 16) and fold < 16:
        fold *= 2
    if weight.shape[2] >= 7 and fold * outputs in (64, 192):
        fold *= 2  # filling whole tiles of 128 columns is worth the extra taps
    packed = rearrange(weight, geometry, fold)
    matrix = packed.matrix.contiguous()
    tf32 = weight.dtype == torch.float32 and not packed.depthwise and uses_tf32(weight.device)
    if tf32:  # Veltkamp's splitting rounds to TF32's 11 bits
        scaled = matrix * (2**13 + 1)
        matrix = scaled - (scaled - matrix)
    return packed._replace(matrix=dense_and_aligned(matrix), tf32=tf32)


def default_config(weight: PackedWeight, architecture: str = "sm_90", size: str = "long") -> dict[str, int]:
    """Return the tile sizes for this weight, card and `size` of signal: "short", "medium" or "long".

    A shorter signal gets smaller tiles, so that it still has a program for most multiprocessors.

    The sizes did best in a sweep over the layers of 13 models on an H100. There, two programs must fit on a
    multiprocessor, so that the epilogue of one overlaps the main loop of the other. Other cards get large tiles that
    still compile without spills. Tiles shrink where the kernel needs more registers: without tensor cores, on AMD's
    cards (which load through registers), and for a channel count that allows no wide loads.
    """
    dtype, columns = weight.matrix.dtype, weight.phases * weight.out_channels
    tensor_cores = not architecture.startswith(("sm_6", "sm_7", "gfx10", "gfx900", "gfx906"))
    tensor_cores &= dtype != torch.float32 or weight.tf32
    load_bytes = [load_width(each, dtype) * dtype.itemsize for each in (weight.in_channels, weight.out_channels)]
    block_k, hopper = 128 // dtype.itemsize, architecture == "sm_90" and load_bytes == [16, 16]
    if not tensor_cores or architecture.startswith("gfx"):
        tile = 64, 64, 32 if tensor_cores else 16, 4, 2
    elif min(load_bytes) < 4:
        tile = 64, 32, block_k, 4, 4
    elif size == "short":
        tile = 64, 32, block_k << hopper, 4, 4
    elif weight.tf32 and size == "medium":
        tile = 64, 64, block_k, 4, 4
    elif weight.tf32 and not (hopper and weight.rounded_input):  # x passes through registers to be rounded
        tile = 128, 64, block_k, 4, 3
    elif hopper and 64 < columns <= 96:
        tile = 128, 96, block_k, 4, 3
    elif size == "medium" or cdiv(columns, 64) * 64 < 0.8 * cdiv(columns, 128) * 128:
        tile = 128, 64, block_k, 4, 3
    else:
        tile = 128, 128, block_k, 4 if hopper else 8, 3
    return dict(zip(("block_t", "block_n", "block_k", "warps", "stages"), tile, strict=True))


def load_width(channels: int, dtype: torch.dtype) -> int:
    """Return the channels per aligned load: 16 bytes' worth, else 4 bytes' (the least for an async copy), else 1."""
    return next(width for width in (16 // dtype.itemsize, 4 // dtype.itemsize, 1) if channels % width == 0)
