"""The dense convolution as an implicit GEMM in Numba: `weights.py` has the formula.

The weight is stored in panels of columns. One panel's block of `block_k` terms stays in the L1 cache while the
microkernel walks down a tile's rows. Each block is summed separately and then added, which keeps rounding error low.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_utils import flat_view, jit, parallel_for
from ...snake.cpu_filters import load_as_float32
from ..weights import PackedWeight
from .epilogue import CHUNK, Arrays, Output, run_epilogue
from .microkernel import IS_TUNED, LANES, PANEL, ROWS, VECTORS, accumulate_block

__all__ = ["IS_TUNED", "convolve", "pack"]

Sizes = tuple[int, ...]  # input channels, columns, taps, step, dilation, left


def pack(weight: PackedWeight) -> Tensor:
    """Return the weight's matrix as panels of columns: [panels, taps · C, PANEL]."""
    matrix = weight.matrix
    if spare := -len(matrix) % PANEL:
        matrix = F.pad(matrix, (0, 0, 0, 0, 0, spare))
    return matrix.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).contiguous().flatten(1, 2)


@jit
def _window(x: np.ndarray, sizes: Sizes, first_row: int, rows: int) -> np.ndarray:
    """Return the input that these rows read, as float32 with its zero padding. Away from the edges it may be a view."""
    channels, _, taps, step, dilation, left = sizes
    start = (first_row * step - left) * channels
    end = start + ((rows - 1) * step + (taps - 1) * dilation + 1) * channels
    if x.itemsize == 4 and start >= 0 and end <= len(x):
        return x[start:end].view(f32)
    window = np.zeros(end - start, f32)
    if end > 0:
        load_as_float32(x[max(start, 0) : end], window[max(-start, 0) :])
    return window


@jit
def _product(
    window: np.ndarray, w: np.ndarray, sizes: Sizes, rows: int, first: int, last: int, out: np.ndarray
) -> None:
    """Add panels `first` to `last` of the product to `out`, whose rows are padded to whole vectors."""
    channels, columns, taps, step, dilation, _ = sizes
    stride, depth = cdiv(columns, LANES) * LANES, taps * channels
    run = depth if dilation == 1 else channels  # the number of consecutive terms that are contiguous in x
    block_k = cdiv(run, cdiv(run, 64 if depth > 128 else 32 if depth > 32 else 16 if depth > 16 else 8))
    x_address, w_address, out_address = np.int64(window.ctypes.data), np.int64(w.ctypes.data), np.int64(out.ctypes.data)
    for panel in range(first, last):
        vectors = min(VECTORS, (stride - panel * PANEL) // LANES)
        for part in range(depth // run):
            for done in range(0, run, block_k):
                count = min(block_k, run - done)
                source = x_address + 4 * (part * dilation * channels + done)
                weights = w_address + 4 * PANEL * (panel * depth + part * run + done)
                for row in range(0, rows, ROWS):
                    # The first few calls each prefetch a part of the next block of weights.
                    ahead = weights + 4 * PANEL * count + 64 * count * min(row // ROWS, PANEL // 16 - 1)
                    target = out_address + 4 * (row * stride + panel * PANEL)
                    at = source + 4 * row * step * channels
                    accumulate_block(vectors, at, step * channels, weights, count, target, stride, ahead)


@jit
def _unpad_rows(out: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Remove the padding of each row in place, and return the dense result."""
    stride = cdiv(columns, LANES) * LANES
    for row in range(1, rows if stride > columns else 0):
        for column in range(columns):
            out[np.uint64(row * columns + column)] = out[np.uint64(row * stride + column)]
    return out[: rows * columns]


@jit
def _zeros(size: int) -> np.ndarray:
    """Return `size` float32 zeros, aligned to a cache line."""
    spare = np.zeros(size + 16, f32)
    return spare[-np.int64(spare.ctypes.data) % 64 // 4 :][:size]


@jit
def _tiles_with_epilogue(
    first: int, last: int, tile: int, rows: int, sizes: Sizes, crop: int, x: np.ndarray, w: np.ndarray, channels: int,
    vectors: Arrays, residuals: Any, scalars: Any, y: np.ndarray, kept: np.ndarray,
) -> None:  # fmt: skip
    columns, chunk_rows = sizes[1], max(CHUNK // channels, 1)
    for index in range(first, last):
        count = min(tile, rows - index * tile)
        window, out = _window(x, sizes, index * tile, count), _zeros(count * cdiv(columns, LANES) * LANES)
        _product(window, w, sizes, count, 0, cdiv(columns, PANEL), out)
        offset = index * tile * columns - crop
        product = _unpad_rows(out, count, columns)[max(-offset, 0) :]
        start, end = max(offset, 0), min(offset + count * columns, len(y))
        chunks, spans = cdiv(end - start, chunk_rows * channels), (residuals[0][start:end], residuals[1][start:end])
        geometry = (channels, 0, 0, 0, 0, 0, 0)
        run_epilogue(
            0, chunks, chunk_rows, geometry, product, w[:0], vectors, spans, scalars, y[start:end], kept[start:end]
        )


@jit
def _panels(
    first: int, last: int, tile: int, rows: int, sizes: Sizes, window: np.ndarray, w: np.ndarray, out: np.ndarray
) -> None:
    tiles, stride = cdiv(rows, tile), cdiv(sizes[1], LANES) * LANES
    for index in range(first, last):
        panel, row = index // tiles, index % tiles * tile
        source = window[row * sizes[3] * sizes[0] :]
        _product(source, w, sizes, min(tile, rows - row), panel, panel + 1, out[row * stride :])


def convolve(x: np.ndarray, weight: PackedWeight, left: int, crop: int, output: Output, tile: int) -> None:
    """Convolve one clip, given as a flat [T · C] array, and write it to `output`."""
    columns, crop, w = weight.phases * weight.out_channels, crop * weight.out_channels, flat_view(weight.matrix)
    sizes = (weight.in_channels, columns, weight.taps, weight.step, weight.dilation, left)
    rows = cdiv(len(output.y) + crop, columns * ROWS) * ROWS
    # With few columns, a tile needs more rows to cover its overhead. The columns are padded to whole vectors.
    tile = cdiv(tile * max(1, 128 // max(columns, LANES)), ROWS) * ROWS
    tiles, work = cdiv(rows, tile), rows * len(w) // 32
    if tiles >= 8 * torch.get_num_threads():
        epilogue = output.channels, output.vectors, output.residuals, output.scalars, output.y, output.kept
        return parallel_for(
            "conv1d", _tiles_with_epilogue, tiles, work, tile, rows, sizes, crop, x, w, *epilogue, openmp=True
        )
    # A short signal has too few tiles to fill the threads, so split the panels too, and run the epilogue afterwards.
    window, out = _window(x, sizes, 0, rows), _zeros(rows * cdiv(columns, LANES) * LANES)
    parallel_for("conv1d", _panels, tiles * len(weight.matrix), work, tile, rows, sizes, window, w, out, openmp=True)
    return output.write_product(_unpad_rows(out, rows, columns), -crop)
