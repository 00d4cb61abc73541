"""How a convolution is laid out and tiled for the Triton kernel. Unlike `gpu/`, this imports without Triton."""

import functools
import itertools
import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.layout import round_to_tf32
from .._common.validation import dense_and_aligned
from .weights import Geometry, PackedWeight, rearrange

SIZES = ("tiny", "short", "medium", "long", "huge")
SIZE_LIMITS = (2048, 6144, 16384, 65536)  # between those, in output values for each multiprocessor
MAX_SPLIT_TILES = 128  # a layer with more tiles fills a card without splitting their sums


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


def has_tensor_cores(device: torch.device) -> bool:
    """Return whether Triton's products run on NVIDIA's tensor cores on this device."""
    return (_nvidia_capability(device) or (0, 0)) >= (8, 0) and not prefers_cudnn(device)


def has_tma(architecture: str) -> bool:
    """Return whether the card loads through tensor descriptors (TMA): Hopper and later, from Triton 3.6."""
    version = getattr(sys.modules.get("triton"), "__version__", "0.0").split(".")[:2]
    return architecture.startswith("sm_") and int(architecture[3:]) >= 90 and tuple(map(int, version)) >= (3, 6)


def suits_linear(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a linear layer is best run as our convolution on this device.

    Full float32 takes three TF32 products, which beat cuBLAS only on data-centre cards. A GeForce has slow TF32.
    """
    if device.type != "cuda":
        return True
    capability = _nvidia_capability(device) or (0, 0)
    is_narrow = dtype != torch.float32 or runtime.matmuls_allow_tf32()
    return has_tensor_cores(device) and (is_narrow or capability in ((8, 0), (9, 0), (10, 0)))


def fits_unit(
    shape: tuple[int, ...], geometry: Geometry, outputs: int, device: torch.device, dtype: torch.dtype
) -> bool:
    """Return whether one tile holds all the outputs of a weight of this shape, for a 1 × 1 convolution to `outputs`."""
    hidden, capability = geometry.channels(shape)[1], (8, 0) if runtime.interpreting() else _nvidia_capability(device)
    if not capability or capability < (8, 0) or prefers_cudnn(device) or geometry.transposed:
        return False
    is_aligned = not hidden % 8 and not outputs % 8 and outputs >= 32
    if dtype == torch.float32:
        return is_aligned and hidden == 64 and uses_tf32(device)
    return is_aligned and (64 <= hidden <= 128 or (hidden, geometry.groups, capability) == (192, 1, (9, 0)))


def pack(weight: Tensor, geometry: Geometry, is_linear: bool = False) -> PackedWeight:
    """Return the weight in the Triton kernel's layout, or in cuDNN's layout if cuDNN computes the product."""
    if geometry.groups > 1:
        packed = rearrange(weight, geometry)
        return packed._replace(matrix=dense_and_aligned(packed.matrix))
    if prefers_cudnn(weight.device):
        packed = rearrange(weight, geometry)
        return packed._replace(matrix=packed.matrix.contiguous()[:, None].permute(0, 3, 1, 2), library=True)
    (inputs, outputs), fold = geometry.channels(weight.shape), 1
    if spare := -inputs % (16 // weight.itemsize):  # loads that are not 16 bytes wide are up to ten times slower
        weight = F.pad(weight, (0, 0, 0, 0, 0, spare) if geometry.transposed else (0, 0, 0, spare))
    while fold * outputs < (64 if weight.shape[2] > 1 else 16) and fold < 16 and not is_linear:
        fold *= 2
    if weight.shape[2] >= 7 and fold * outputs == 64 and fold > 1:
        fold *= 2  # filling a whole tile of 128 columns is worth the extra taps
    packed = rearrange(weight, geometry, fold)
    matrix, is_float32 = packed.matrix.contiguous(), weight.dtype == torch.float32
    tf32 = is_float32 and (_nvidia_capability(weight.device) is not None if is_linear else uses_tf32(weight.device))
    remainders = tf32 and is_linear and not runtime.matmuls_allow_tf32()
    if tf32:
        rounded = round_to_tf32(matrix)
        matrix = torch.cat([rounded, matrix - rounded]) if remainders else rounded
    counters = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=weight.device)
    return packed._replace(matrix=dense_and_aligned(matrix), tf32=tf32, remainders=remainders, counters=counters)


def suits_tma(weight: PackedWeight, dtype: torch.dtype) -> bool:
    """Return whether the layer's rows are long enough for TMA, and its columns split into parts of one phase each."""
    is_plain = weight.taps and not weight.depthwise and weight.interleave == 1 and min(weight.step, weight.phases) == 1
    whole_parts = not weight.out_channels % (32 if weight.phases > 1 else 16 // dtype.itemsize)
    return bool(is_plain) and whole_parts and weight.in_channels >= 32 and (dtype != torch.float32 or weight.tf32)


def default_config(
    weight: PackedWeight, architecture: str = "sm_90", size: str = "long", is_unit: bool = False
) -> dict[str, int]:
    """Return the tile sizes for this weight, card and `size` of signal, which is one of SIZES.

    A shorter signal gets smaller tiles, so that it still has a program for most multiprocessors.

    The sizes did best in a sweep over the layers of 15 models on an H100. There, two programs should fit on a
    multiprocessor, so that the epilogue of one overlaps the main loop of the other. Other cards get large tiles that
    still compile without spills. Tiles shrink where the kernel needs more registers: without tensor cores, on AMD's
    cards (which load through registers), and for a channel count that allows no wide stores.
    """
    dtype, columns, outputs = weight.matrix.dtype, weight.phases * weight.out_channels, weight.out_channels
    tensor_cores = not architecture.startswith(("sm_6", "sm_7", "gfx10", "gfx900", "gfx906"))
    tensor_cores &= dtype != torch.float32 or weight.tf32
    store_bytes = load_width(outputs, dtype) * dtype.itemsize
    block_k, hopper = 128 // dtype.itemsize, architecture == "sm_90" and store_bytes == 16
    if tma := has_tma(architecture) and suits_tma(weight, dtype):
        block_k >>= weight.in_channels % block_k == block_k // 2  # or half of each tap's last step would be zeros
    stages, is_small = 3 if block_k * dtype.itemsize == 128 else 4, size in SIZES[:2]
    is_deep = hopper and tma and weight.taps * weight.in_channels >= 3072
    if is_unit:
        width = next(width for width in (64, 96, 128, 192) if width >= columns)
        tile = 64 if width == 192 else 128, width, block_k, 4 if hopper else 8, stages
    elif not tensor_cores or architecture.startswith("gfx"):
        tile = 64, 64, 32 if tensor_cores else 16, 4, 2
    elif columns <= 32 and hopper and not is_small:
        tile = 128, 32, block_k, 4, 3
    elif store_bytes < 4:
        tile = 64, 32, block_k, 4, 4
    elif size == "tiny" or (size == "short" and (weight.remainders or not (hopper and tma))):
        is_doubled = hopper and not (tma and weight.in_channels % (2 * block_k))
        tile = 64, 32, block_k << is_doubled, 4, 4 - weight.remainders
    elif weight.remainders:
        tile = 64, 64, block_k, 4, 3
    elif weight.tf32 and size in SIZES[1:3]:
        tile = 64, 128 if hopper and tma and columns > 128 else 64, block_k, 4, 4
    elif size == "short":
        tile = 64, 64, block_k, 4, 6
    elif weight.tf32 and not (hopper and weight.rounded_input):  # x passes through registers to be rounded
        tile = 128, 64, block_k, 4, 3
    elif hopper and (64 < columns <= 96 or (tma and outputs == 96)):
        tile = 128, 96, block_k, 4, stages
    elif (
        hopper
        and tma
        and size != "medium"
        and weight.taps > 1
        and not columns % 192
        and (columns % 128 or (is_deep and size == "long"))
    ):
        tile = 128, 192, block_k, 8, 4
    elif hopper and tma and size == "huge" and not weight.tf32 and weight.taps > 2 and weight.in_channels >= 384:
        tile = 256, 128, block_k, 8, 3  # it reads a quarter less from the L2 cache, which pays only in a whole model
    elif is_deep and size == "medium":
        tile = 128, 128, block_k, 8, 4
    elif (
        size == "medium"
        or (tma and weight.taps == 1 and size == "long")
        or cdiv(columns, 64) * 64 < 0.8 * cdiv(columns, 128) * 128
    ):
        tile = 128, 64, block_k, 4, stages
    else:
        tile = 128, 128, block_k, 4 if hopper else 8, 3
    return dict(zip(("block_t", "block_n", "block_k", "warps", "stages"), tile, strict=True))


def candidates(weight: PackedWeight, architecture: str, size: str, is_unit: bool) -> list[dict[str, int]]:
    """Return the default config, and then the others that `tune` tries. None wastes a third of its columns."""
    default, columns = default_config(weight, architecture, size, is_unit), weight.phases * weight.out_channels
    tiles = [(64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 96, 4), (128, 128, 4), (128, 128, 8)]
    tiles = tiles[:4] if size in SIZES[:2] else [*tiles[1:], (128, 192, 8), (256, 64, 8), (256, 128, 8), (128, 256, 8)]
    tiles = (
        [(t, default["block_n"], warps) for t, warps in ((64, 4), (128, 4), (128, 8), (256, 8))] if is_unit else tiles
    )
    step, found = 128 // weight.matrix.itemsize, [default]
    pipelines = [(step, 3), (step, 4), (2 * step, 3) if size in SIZES[:2] else (step // 2, 4)]
    for (block_k, stages), (block_t, block_n, warps) in itertools.product(pipelines, tiles):
        config = dict(zip(default, (block_t, block_n, block_k, warps, stages), strict=True))
        if config != default and cdiv(columns, block_n) * block_n <= max(1.34 * columns, default["block_n"]):
            found.append(config)
    return found


def load_width(channels: int, dtype: torch.dtype) -> int:
    """Return the channels per aligned load: 16 bytes' worth, else 4 bytes' (the least for an async copy), else 1."""
    return next(width for width in (16 // dtype.itemsize, 4 // dtype.itemsize, 1) if channels % width == 0)
