"""The dense convolution as an implicit GEMM in Numba: `weights.py` has the formula.

The weight is stored in panels of columns. One panel's block of `block_k` terms stays in the L1 cache while the
microkernel walks down a tile's rows. Each block is summed separately and then added, which keeps rounding error low.
A few panels at a time go through the epilogue, while they are still in the cache.

The microkernel also prefetches: the next block of weights, then what the epilogue will read and write, and then the
next tile's input. A layer with few channels would otherwise wait for memory as long as it computes.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_launch import FLOAT32, INT64, address, array_at, itemsize_of, next_task, run_job, scratch
from ..._common.numba_utils import jit, jit_inline
from ...snake.cpu_filters import load_as_float32
from ..op import Epilogue
from ..weights import Geometry, PackedWeight, rearrange
from .epilogue import TILED_ROWS, tile_vectors, vector_size, write
from .job import make_job
from .microkernel import HAS_PAIRS, IS_TUNED, LANES, ROWS, VECTORS, multiply_block
from .winograd import GROUP, POINTS, transform_input, transform_output, transform_taps

__all__ = ["IS_TUNED", "convolve", "pack"]

# Winograd's form of a weight is up to twice as large. A layer with more values than this has few rows, and reading its
# weight takes much of its time, or all of it in a stream.
_MAX_WINOGRAD_WEIGHT = 1 << 21
_MIN_WINOGRAD_ROWS = 1024  # about what repays the transform of a weight that is used once
_COLUMNS_AT_ONCE = 256
_MAX_PREFETCH = 3 << 17  # bytes of one signal; more would not stay in the L2 cache


def _suits_winograd(weight: PackedWeight) -> bool:
    """Return whether `winograd.py` applies and gains. A stride counts as that many times more channels."""
    matrix, channels, _, taps, step, dilation, *_ = weight
    applies = not taps % step and not step * channels % LANES and dilation <= (16 if step == 1 else 1)
    is_wide = min(step * channels, len(matrix)) >= 32  # or the transforms cost more than is saved
    return applies and taps > step and is_wide and matrix.numel() <= _MAX_WINOGRAD_WEIGHT


def pack(weight: Tensor, geometry: Geometry, rows: int | None = None) -> PackedWeight:
    """Return the weight with its matrix as panels of columns: [panels, depth, width, values in a word]."""
    channels, outputs = geometry.channels(weight.shape)
    paired = HAS_PAIRS and weight.dtype == torch.bfloat16 and not channels % 2
    fold = max(LANES // outputs, 1) if geometry.dilation == 1 else 1  # so that few channels still fill a vector
    packed = rearrange(weight if paired else weight.float(), geometry, fold)
    matrix, vectors = packed.matrix, cdiv(len(packed.matrix), LANES)
    width = LANES * cdiv(vectors, cdiv(vectors, VECTORS))
    if spare := -len(matrix) % width:
        matrix = F.pad(matrix, (0, 0, 0, 0, 0, spare))
    panels = matrix.unflatten(2, (-1, 1 + paired)).unflatten(0, (-1, width)).permute(0, 2, 3, 1, 4).contiguous()
    if not paired and _suits_winograd(packed) and (rows is None or rows >= _MIN_WINOGRAD_ROWS):
        panels = transform_taps(panels.view(len(panels), packed.taps // packed.step, -1))
    return packed._replace(matrix=panels.view(len(panels), -1, width, 1 + paired))


@jit
def _window(job: Any, like: Any, clip: int, start: int, count: int, buffer: int) -> int:
    """Return the address of `count` values of a clip from `start` on, as words and with their zero padding.

    They are copied to `buffer` only if they reach past an end, or have to be converted.
    """
    x, paired = array_at(job.x, clip, job.x_length, like), job.paired
    if (x.itemsize == 4 or paired) and start >= 0 and start + count <= len(x):
        return address(x) + start * x.itemsize
    window, start = array_at(buffer, 0, count >> paired, FLOAT32), start >> paired
    low, high = min(max(-start, 0), len(window)), max(min((len(x) >> paired) - start, len(window)), 0)
    window[:low] = window[high:] = 0
    if paired:
        load_as_float32(array_at(address(x) + 4 * (start + low), 0, high - low, FLOAT32), window[low:])
    else:
        load_as_float32(array_at(address(x) + x.itemsize * (start + low), 0, high - low, like), window[low:])
    return buffer


@jit
def _plan_prefetches(job: Any, itemsize: int, clip: int, x_start: int, y_start: int, queue: np.ndarray) -> None:
    """Queue a tile of each of the epilogue's signals, and then one of x. The first span is left for the weights."""
    for i, signal in enumerate((job.first, job.second, job.kept, job.y, job.x)):
        start = clip * job.y_length + y_start if i < 4 else clip * job.x_length + x_start
        size = job.tile * (job.columns if i < 4 else job.advance) * itemsize
        queue[2 * i + 2] = signal + start * itemsize
        queue[2 * i + 3] = queue[2 * i + 2] + (size if signal and size <= _MAX_PREFETCH and not job.by_columns else 0)


@jit_inline
def _take(queue: np.ndarray, size: int, otherwise: int) -> int:
    """Take `size` bytes from a queue of spans, each a start and an end, and return their address."""
    for i in range(0, len(queue), 2):
        if queue[i] < queue[i + 1]:
            queue[i] += size
            return queue[i] - size
    return otherwise


@jit
def _product(
    job: Any, like: Any, x: int, taps: int, w: int, rows: int, out: int, stride: int, queue: np.ndarray
) -> None:
    """Store `rows` rows of the convolution of x with one panel's `taps` in `out`. Meanwhile, prefetch from `queue`."""
    width, channels, x_stride = job.width, job.in_channels >> job.paired, job.advance >> job.paired
    paired, vectors = job.paired * (itemsize_of(like) == 2), width // LANES  # so float32 compiles no loop for pairs
    run = taps * channels if job.dilation == 1 else channels  # the number of consecutive words that are contiguous in x
    block_k = cdiv(run, cdiv(run, job.block_k))
    # A step is a cache line. If only weights are prefetched, shorter steps spread them over all the rows' calls.
    step = min(cdiv(width * ROWS, rows), 16) if job.by_columns else 16
    for part in range(1 if job.dilation == 1 else taps):
        for done in range(0, run, block_k):
            count, source, add = min(block_k, run - done), x + 4 * (part * job.dilation * channels + done), part + done
            queue[0], queue[1] = w + 4 * count * width, w + 8 * count * width
            for row in range(0, rows, ROWS):
                at, target = source + 4 * row * x_stride, out + 4 * row * stride
                ahead = _take(queue, 4 * step * count, w)
                multiply_block(vectors, paired, at, x_stride, w, count, target, stride, add, ahead, step)
            w += 4 * count * width


@jit_inline
def _write_rows(job: Any, like: Any, vectors: int, clip: int, start: int, rows: int, columns: int, out: int) -> None:
    """Pass some `columns` of the product to the epilogue. Whole rows go in one piece, once their padding is removed."""
    stride = job.at_once * job.width
    if columns == job.columns:
        values = array_at(out, 0, rows * stride, FLOAT32)
        for row in range(1, rows if stride > columns else 0):
            for column in range(columns):
                values[np.uint64(row * columns + column)] = values[np.uint64(row * stride + column)]
        rows, columns = 1, rows * columns
    for row in range(rows):
        write(job, like, vectors, clip, start + row * job.columns, columns, out + 4 * row * stride)


@jit
def _kernel(job: Any, like: Any) -> None:
    """Compute tasks, each of which is a tile of rows, and a part of the columns that has `at_once` panels."""
    channels, dilation, advance, tile, winograd = job.in_channels, job.dilation, job.advance, job.tile, job.winograd
    width, stride = job.width, job.at_once * job.width
    panels, tiles = cdiv(job.columns, width), cdiv(job.rows, tile)
    segments, tap = cdiv(job.taps, GROUP), dilation * channels  # `tap` is the distance in x from one tap to the next
    halo = (GROUP * segments - 1) * tap if winograd else (job.taps - 1) * tap + channels - advance

    # Each of Winograd's points has a plane of inputs and one of products. A spare line spreads them over the cache.
    x_plane = (tile // GROUP * channels + (segments - 1) * tap + 16) * winograd
    y_plane = (tile // GROUP * stride + 16) * winograd
    tiled = TILED_ROWS * vector_size(job)
    memory = scratch(32 + tiled + tile * stride + POINTS * (x_plane + y_plane) + tile * advance + halo)
    queue, vectors = array_at(address(memory), 0, 12, INT64), address(memory) + 4 * 32
    out = vectors + 4 * tiled
    inputs = out + 4 * tile * stride
    products, buffer = inputs + 4 * POINTS * x_plane, inputs + 4 * POINTS * (x_plane + y_plane)

    parts, prepared, x = cdiv(panels, job.at_once), -1, 0
    while True:
        task = next_task(job)
        if task < 0:
            break
        index, part = divmod(task, job.tasks // parts)[::-1] if job.by_columns else divmod(task, parts)
        clip, first_row = index // tiles, index % tiles * tile
        rows, y_start = min(tile, job.rows - first_row), first_row * job.columns - job.crop
        # With Winograd, a group is three runs of `dilation` rows, and becomes one such run in each plane.
        groups = cdiv(rows, GROUP * dilation) * winograd
        padded = cdiv(groups * dilation if winograd else rows, ROWS) * ROWS
        if prepared < 0 or clip != prepared // tiles:
            tile_vectors(job, like, clip, vectors)
        if index != prepared:
            prepared, start, read = index, first_row * advance - job.left, cdiv(padded, dilation)
            x = _window(job, like, clip, start, (GROUP * read * tap if winograd else padded * advance) + halo, buffer)
            for group in range((read + segments - 1) * winograd):
                transform_input(x + 4 * GROUP * group * tap, tap, inputs + 4 * group * tap, x_plane, tap)
            _plan_prefetches(job, itemsize_of(like), clip, start + tile * advance + halo, y_start, queue)
        first, last, size = part * job.at_once, min((part + 1) * job.at_once, panels), dilation * stride
        for point in range(POINTS if winograd else 1):
            source, target, taps = x, out, job.taps
            if winograd:
                source, target = inputs + 4 * point * x_plane, products + 4 * point * y_plane
                taps = segments if point < POINTS - 1 else taps // GROUP
            if not taps:
                array_at(target, 0, padded * stride, FLOAT32)[:] = 0
            for panel in range(first, last if taps else first):
                w = job.w + 4 * width * (panel * job.depth + point * segments * channels)
                _product(job, like, source, taps, w, padded, target + 4 * (panel - first) * width, stride, queue)
        for group in range(groups):
            transform_output(products + 4 * group * size, y_plane, out + 4 * GROUP * group * size, size, size)
        columns = min(last * width, job.columns) - first * width
        _write_rows(job, like, vectors, clip, y_start + first * width, rows, columns, out)
    memory[0] = 0  # Numba frees an array after its last use


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, tile: int
) -> None:
    matrix, channels, outputs, taps, step, dilation, phases, *_ = weight
    (panels, depth, width, word), (batch, _, length) = matrix.shape, y.shape
    winograd, rows, threads = depth * word > taps * channels, cdiv(length + crop, phases), torch.get_num_threads()
    tile *= max(1, 128 // (panels * width))  # with few columns, a tile needs more rows to cover its overhead
    unit = GROUP * math.lcm(ROWS, dilation) if winograd else ROWS
    tile = cdiv(rows, cdiv(rows, tile) * unit) * unit
    tiles = batch * cdiv(rows, tile)
    # A short signal has too few tiles to share out evenly, so its columns are cut into more parts.
    at_once = cdiv(panels, max(cdiv(panels * width, _COLUMNS_AT_ONCE), cdiv(8 * threads, tiles)))
    # A thread's share of the tasks is a stretch of time, or else some of the columns, if most of the data are weights.
    by_columns = matrix.numel() > 2 * (x.numel() + y.numel())
    if winograd:  # eager's error grows with the taps, so a short filter needs shorter blocks to match it
        block_k = 64 if taps > 6 * step else 32
    else:
        block_k = 64 if depth > 128 or word > 1 else 32 if depth > 32 else 16 if depth > 16 else 8
    merged = step if winograd else 1  # the taps that count as channels
    job = make_job(
        x, epilogue, y, kept, w=matrix.data_ptr(), depth=depth, width=width, paired=word - 1,
        in_channels=channels * merged, taps=taps // merged, advance=step * channels, dilation=dilation,
        left=left * channels, crop=crop * outputs, rows=rows, columns=phases * outputs, winograd=winograd, tile=tile,
        by_columns=by_columns, at_once=at_once, block_k=block_k,
    )  # fmt: skip
    work = batch * max(rows, 32) * matrix.numel() // 32  # with few rows, it is that of reading the weight
    run_job("conv1d", _kernel, job, tiles * cdiv(panels, at_once), work, x.dtype)
