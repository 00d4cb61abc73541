"""The dense convolution in PyTorch's own library, which is oneDNN on most machines.

We convolve one tile of time steps per call, so the epilogue reads the result while it is still in the cache. Tiles are
padded here, because oneDNN is up to three times slower when it pads a long dilated convolution itself. We use few
distinct tile lengths, because oneDNN compiles and keeps a kernel for each.
"""

import itertools
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from ..._common import cdiv, torch_internals
from ..op import Epilogue
from ..weights import PackedWeight
from . import depthwise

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


def _convolve_clip(x: Tensor, weight: PackedWeight, left: int, rows: int) -> Iterator[tuple[int, Tensor]]:
    """Yield `rows` rows of the product for one clip x [T, C], as tiles [time, N], each with its first time step."""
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
        product = torch_internals.onednn_conv(image, weight.matrix, weight.step, weight.dilation)
        yield first * weight.phases, product.permute(0, 2, 3, 1).reshape(-1, weight.out_channels)


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor
) -> None:
    length = y.shape[2]
    for clip in range(len(x)):
        vectors = [v if v is None or len(v) == 1 else v[clip, None] for v in epilogue.vectors]
        for first, product in _convolve_clip(x[clip].T, weight, left, cdiv(length + crop, weight.phases)):
            start, end = max(first - crop, 0), min(first - crop + len(product), length)
            if start < end:
                *residuals, y_part, kept_part = (s[clip, None, :, start:end] for s in (*epilogue.residuals, y, kept))
                part = Epilogue._make([*vectors, tuple(residuals), *epilogue[len(vectors) + 1 :]])
                depthwise.convolve(product[start + crop - first :][: end - start], None, 0, 0, part, y_part, kept_part)
