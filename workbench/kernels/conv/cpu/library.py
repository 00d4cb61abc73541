"""The dense convolution in PyTorch's own library, which is oneDNN on most machines.

We convolve one tile of time steps per call, so the epilogue reads the result while it is still in the cache. Tiles are
padded here, because oneDNN is up to three times slower when it pads a long dilated convolution itself. We use few
distinct tile lengths, because oneDNN compiles and keeps a kernel for each.
"""

import itertools

import torch.nn.functional as F
from torch import Tensor

from ..._common import cdiv, torch_internals
from ..._common.numba_utils import flat_view
from ..weights import PackedWeight
from .epilogue import Output

_TILE_VALUES = 1 << 21  # the target size of a tile's input or output


def _round(rows: int, up: bool) -> int:
    """Round a number of rows up or down to one of 16 lengths per octave."""
    unit = max(2, 1 << rows.bit_length() >> 5)
    return (cdiv(rows, unit) if up else rows // unit) * unit


def _max_rows(weight: PackedWeight) -> int:
    widest = max(weight.step * weight.in_channels, weight.phases * weight.out_channels)
    return min(max(_TILE_VALUES // widest, 256), 16384)


def _tiles(rows: int, head: int, tail: int, max_rows: int) -> list[int]:
    """Return the number of rows in each tile.

    The first `head` rows and the last `tail` read padding, so their tiles have to be copied.

    A long signal gets a short tile at each end, and tiles of equal length between them.

    >>> _tiles(100, 3, 3, 4096), _tiles(10000, 3, 3, 4096)
    ([100], [32, 3200, 3200, 3200, 368])
    """
    first = cdiv(head, 32) * 32
    if (inner := rows - first - tail) < min(max_rows, 2048):
        return [_round(cdiv(rows, count := cdiv(rows, max_rows)), up=True)] * count
    middle = [_round(inner // (count := cdiv(inner, max_rows)), up=False)] * count
    return [size for size in (first, *middle, _round(rows - first - sum(middle), up=True)) if size]


def _span(rows: int, weight: PackedWeight) -> int:
    return (rows - 1) * weight.step + (weight.taps - 1) * weight.dilation + 1


def pack(weight: PackedWeight) -> Tensor:
    typical = (1, weight.in_channels, 1, _span(_max_rows(weight), weight))
    return torch_internals.onednn_pack(weight.matrix.mT[:, :, None], weight.step, weight.dilation, typical)


def convolve(x: Tensor, weight: PackedWeight, left: int, crop: int, output: Output) -> None:
    """Convolve one clip x [T, C], and write it to `output`."""
    width, total, crop = weight.phases * weight.out_channels, len(output.y), crop * weight.out_channels
    rows = cdiv(total + crop, width)
    overhang = _span(rows, weight) - left - len(x)
    head, tail = (cdiv(max(each, 0), weight.step) for each in (left, overhang))
    tiles = _tiles(rows, head, tail, _max_rows(weight))
    for first, tile in zip(itertools.accumulate([0, *tiles]), tiles, strict=False):
        start, span = first * weight.step - left, _span(tile, weight)
        source = x[max(start, 0) : max(start + span, 0)].to(weight.matrix.dtype)
        if len(source) < span:
            before = min(max(-start, 0), span)
            source = F.pad(source, (0, 0, before, span - before - len(source)))
        image = source.view(1, 1, span, -1).permute(0, 3, 1, 2)
        product = flat_view(torch_internals.onednn_conv(image, weight.matrix, weight.step, weight.dilation))
        output.write_product(product, first * width - crop)
