"""The dense convolution as an implicit GEMM in Numba: `weights.py` has the formula.

The weight is stored in panels of columns. One panel's block of `block_k` terms stays in the L1 cache while the
microkernel walks down a tile's rows. Each block is summed separately and then added, which keeps rounding error low.
A few panels at a time go through the epilogue, while they are still in the cache.
"""

import functools
import math
import os
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_launch import FLOAT32, INT64, array_at, next_task, run_job
from ..._common.numba_utils import jit, jit_inline
from ...snake.cpu_filters import load_as_float32
from ..op import Epilogue
from ..weights import Geometry, PackedWeight, rearrange
from .epilogue import TILED_ROWS, address, make_job, scratch, tile_vectors, vector_size, write
from .microkernel import HAS_PAIRS, IS_TUNED, LANES, ROWS, VECTORS, multiply_block
from .winograd import GROUP, POINTS, transform_input, transform_output, transform_taps

__all__ = ["IS_TUNED", "convolve", "pack"]
T = dict(tile=1, wtile=1, width=256, wwidth=128, kb=64, kw=64, kw1=32, wino=1, pf=3, large=256, span=32)

# Winograd's form of a weight is up to twice as large. A layer with a larger weight than this has few rows, and reading
# the weight takes much of its time, or all of it in a stream.
_MAX_WINOGRAD_WEIGHT = 1 << 21


def _suits_winograd(weight: PackedWeight) -> bool:
    """Return whether `winograd.py` applies and gains. A stride counts as that many times more channels."""
    matrix, channels, _, taps, step, dilation, *_ = weight
    fits = not taps % step and (step == 1 or dilation == 1) and not step * channels % LANES and dilation <= 16
    return (
        T["wino"]
        and fits
        and taps > step
        and min(step * channels, len(matrix)) >= 32
        and matrix.numel() <= _MAX_WINOGRAD_WEIGHT
    )


def pack(weight: Tensor, geometry: Geometry) -> PackedWeight:
    """Return the weight with its matrix as panels of columns: [panels, depth, width, values in a word]."""
    channels, outputs = geometry.channels(weight.shape)
    paired = HAS_PAIRS and weight.dtype == torch.bfloat16 and not channels % 2
    fold = max(LANES // outputs, 1) if geometry.dilation == 1 else 1  # so that few channels still fill a vector
    packed = rearrange(weight if paired else weight.float(), geometry, fold)
    matrix, vectors = packed.matrix, cdiv(len(packed.matrix), LANES)
    if not paired and _suits_winograd(packed):
        matrix = transform_taps(matrix.reshape(len(matrix), -1, packed.step * channels))
    width = LANES * cdiv(vectors, cdiv(vectors, VECTORS))
    if spare := -len(matrix) % width:
        matrix = F.pad(matrix, (0, 0, 0, 0, 0, spare))
    panels = matrix.unflatten(2, (-1, 1 + paired)).unflatten(0, (-1, width)).permute(0, 2, 3, 1, 4)
    return packed._replace(matrix=panels.contiguous().flatten(1, 2))


@jit
def _window(job: Any, clip: int, start: int, count: int, buffer: int) -> int:
    """Return the address of `count` values of a clip from `start` on, as words and with their zero padding.

    They are copied to `buffer` only if they reach past an end, or have to be converted.
    """
    x = array_at(job.x, clip, job.x_length, job.x_like)
    if (x.itemsize == 4 or job.paired) and start >= 0 and start + count <= len(x):
        return address(x) + start * x.itemsize
    start, count, like = start >> job.paired, count >> job.paired, job.x_like
    window, length = array_at(buffer, 0, count, FLOAT32), len(x) >> job.paired
    low, high = min(max(-start, 0), count), max(min(length - start, count), 0)
    window[:low] = window[high:] = 0
    if job.paired:
        load_as_float32(array_at(address(x) + 4 * (start + low), 0, high - low, FLOAT32), window[low:])
    else:
        load_as_float32(array_at(address(x) + x.itemsize * (start + low), 0, high - low, like), window[low:])
    return buffer


@jit_inline
def _next_to_prefetch(queue: np.ndarray, size: int, otherwise: int) -> int:
    """Take `size` bytes from the first span that is not used up, of a queue of (start, end), and return their address."""
    for i in range(0, len(queue), 2):
        if queue[i] < queue[i + 1]:
            queue[i] += size
            return queue[i] - size
    return otherwise


@jit
def _product(job: Any, x: int, taps: int, w: int, rows: int, out: int, out_stride: int, queue: np.ndarray) -> None:
    """Store `rows` rows of the convolution of x with one panel's `taps` in `out`. Meanwhile, prefetch from `queue`."""
    width, channels, x_stride = job.width, job.in_channels >> job.paired, job.x_stride
    paired, vectors = job.paired * (array_at(0, 0, 0, job.x_like).itemsize == 2), width // LANES
    run = taps * channels if job.dilation == 1 else channels  # the number of consecutive words that are contiguous in x
    block_k = cdiv(run, cdiv(run, job.block_k))
    for part in range(1 if job.dilation == 1 else taps):
        for done in range(0, run, block_k):
            count, source, add = min(block_k, run - done), x + 4 * (part * job.dilation * channels + done), part + done
            following = w + 4 * count * width
            queue[0], queue[1] = following, following + 4 * count * width * job.large
            for row in range(0, rows, ROWS):
                at, target = source + 4 * row * x_stride, out + 4 * row * out_stride
                ahead = _next_to_prefetch(queue, 64 * count, w)
                multiply_block(vectors, paired, at, x_stride, w, count, target, out_stride, add, ahead, 16)
            w = following


@jit_inline
def _write_rows(job: Any, vectors: int, clip: int, start: int, rows: int, columns: int, out: int, stride: int) -> None:
    """Pass some `columns` of the product to the epilogue. Whole rows go in one piece, once their padding is removed."""
    if columns == job.columns:
        values = array_at(out, 0, rows * stride, FLOAT32)
        for row in range(1, rows if stride > columns else 0):
            for column in range(columns):
                values[np.uint64(row * columns + column)] = values[np.uint64(row * stride + column)]
        rows, columns = 1, rows * columns
    for row in range(rows):
        write(job, vectors, clip, start + row * job.columns, columns, out + 4 * row * stride)


@jit
def _kernel(job: Any) -> None:
    """Compute tasks, each of which is a tile of rows and a part of the panels."""
    channels, dilation, width, tile, winograd = job.in_channels, job.dilation, job.width, job.tile, job.winograd
    advance, panels, stride = job.x_stride << job.paired, cdiv(job.columns, width), job.panels_at_once * width
    segments, line = cdiv(job.taps, GROUP), dilation * channels
    halo = (GROUP * segments - 1) * line if winograd else (job.taps - 1) * line + channels - advance
    # For each of Winograd's points there is a plane of inputs, and one of products.
    inputs_plane, products_plane = tile // GROUP * channels + (segments - 1) * line + 16, tile // GROUP * stride + 16
    sizes = (
        TILED_ROWS * vector_size(job),
        tile * stride,
        POINTS * inputs_plane * winograd,
        POINTS * products_plane * winograd,
    )
    memory = scratch(32 + sum(sizes) + tile * advance + halo)
    memory_end = address(memory)
    vectors = memory_end + 128
    out = vectors + 4 * sizes[0]
    inputs = out + 4 * sizes[1]
    products = inputs + 4 * sizes[2]
    buffer, tiles, tiled_for = products + 4 * sizes[3], cdiv(job.rows, tile), -1
    queue, itemsize = array_at(memory_end, 0, 12, INT64), array_at(0, 0, 0, job.y_like).itemsize
    item = stop = 0
    while True:
        if item == stop:
            item = next_task(job) * job.span
            stop = min(item + job.span, job.items)
            if item >= stop:
                break
        clip, index = divmod(item, tiles * job.parts)
        item += 1
        part, first_row = index // tiles, index % tiles * tile
        if clip != tiled_for:
            tile_vectors(job, clip, vectors)
            tiled_for = clip
        rows = min(tile, job.rows - first_row)
        groups = cdiv(rows, GROUP * dilation)
        padded = cdiv(groups * dilation if winograd else rows, ROWS) * ROWS
        count = (GROUP * dilation * cdiv(padded, dilation) if winograd else padded) * advance + halo
        x = _window(job, clip, first_row * advance - job.left, count, buffer)
        for group in range(cdiv(padded, dilation) + segments - 1 if winograd else 0):
            transform_input(x + 4 * GROUP * group * line, line, inputs + 4 * group * line, inputs_plane, line)
        start = (clip * job.y_length + first_row * job.columns - job.crop) * itemsize
        for i, signal in enumerate((job.first, job.second, job.kept, job.y)):
            queue[2 * i + 2] = signal + start
            queue[2 * i + 3] = signal + start + rows * job.columns * itemsize * (signal != 0) * (job.pf & 1)
        queue[10] = job.x + (clip * job.x_length + (first_row + tile) * advance - job.left + halo) * itemsize
        queue[11] = queue[10] + tile * advance * itemsize * (item < stop) * (job.pf >> 1)
        last = (part + 1) * panels // job.parts
        for first in range(part * panels // job.parts, last, job.panels_at_once):
            for point in range(POINTS if winograd else 1):
                source, target, taps = x, out, job.taps
                if winograd:
                    source, target = inputs + 4 * point * inputs_plane, products + 4 * point * products_plane
                    taps = segments if point < POINTS - 1 else job.taps // GROUP
                if not taps:
                    array_at(target, 0, padded * stride, FLOAT32)[:] = 0
                for panel in range(first, min(first + job.panels_at_once, last) if taps else 0):
                    w = job.w + 4 * width * (panel * job.depth + point * segments * channels)
                    _product(job, source, taps, w, padded, target + 4 * (panel - first) * width, stride, queue)
            for group in range(groups if winograd else 0):
                size = dilation * stride
                transform_output(
                    products + 4 * group * size, products_plane, out + 4 * GROUP * group * size, size, size
                )
            columns = min(min(first + job.panels_at_once, last) * width, job.columns) - first * width
            _write_rows(
                job, vectors, clip, first_row * job.columns + first * width - job.crop, rows, columns, out, stride
            )
    memory[0] = 0  # Numba frees an array after its last use


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, tile: int
) -> None:
    matrix, channels, outputs, taps, step, dilation, phases, *_ = weight
    (panels, depth, width, word), (batch, _, length) = matrix.shape, y.shape
    winograd, rows, threads = depth * word > taps * channels, cdiv(length + crop, phases), torch.get_num_threads()
    at_once = cdiv(panels, cdiv(panels * width, T["wwidth"] if winograd else T["width"]))
    # With few columns, a tile needs more rows to cover its overhead.
    tile = int(tile * max(1, 128 // (panels * width)) * (T["wtile"] if winograd else T["tile"]))
    unit = GROUP * math.lcm(ROWS, dilation) if winograd else ROWS
    tile = cdiv(rows, cdiv(rows, tile) * unit) * unit
    tiles = batch * cdiv(rows, tile)
    parts = min(panels, cdiv(8 * threads, tiles)) if threads > 1 else 1  # a short signal has too few tiles to share out
    block_k = T["kb"] if word > 1 else 64 if depth > 128 else 32 if depth > 32 else 16 if depth > 16 else 8
    if winograd:
        block_k = T["kw"] if taps // step > 6 else T["kw1"]
    span = max(1, tiles // (T["span"] * threads))
    job = make_job(
        cdiv(tiles * parts, span), x, epilogue, y, kept, span=span, items=tiles * parts, pf=T["pf"] * (parts == 1), large=matrix.nbytes > T["large"] * 1024, w=matrix.data_ptr(), depth=depth, width=width, paired=word - 1,
        winograd=winograd, in_channels=channels * step if winograd else channels, taps=taps // step if winograd else taps,
        x_stride=step * channels // word, dilation=dilation, left=left * channels, crop=crop * outputs, rows=rows,
        columns=phases * outputs, tile=tile, parts=parts, panels_at_once=min(at_once, cdiv(panels, parts)), block_k=block_k,
    )  # fmt: skip
    run_job("conv1d", _kernel, job, batch * max(rows, 32) * matrix.numel() // 32)
