"""The depthwise convolution in Numba. With no taps, its kernel applies the epilogue alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_launch import FLOAT32, address, array_at, next_task, run_job, scratch
from ..._common.numba_utils import jit, load
from ...snake.cpu_filters import load_as_float32
from ..op import Epilogue
from ..weights import PackedWeight
from .epilogue import CHUNK, TILED_ROWS, repeat, tile_vectors, vector_size, write
from .job import make_job


@jit
def _kernel(job: Any, x_like: Any, y_like: Any) -> None:
    channels, phases, size = job.channels, job.phases, job.tile * job.channels
    # Where consecutive outputs read consecutive inputs, the taps are tiled, and one loop covers all a tile's rows.
    run = size if job.advance == channels and phases == 1 else channels
    memory = scratch(size + job.taps * phases * run + TILED_ROWS * vector_size(job) + 16)
    product, taps = address(memory), address(memory) + 4 * size
    vectors = (taps + 4 * job.taps * phases * run + 63) & -64
    for k in range(job.taps * phases):
        load_as_float32(array_at(job.w, k, channels, FLOAT32), array_at(taps, k, run, FLOAT32))
        repeat(taps + 4 * k * run, channels, run)
    parts, tiled_for = cdiv(job.y_length, size * job.span), -1
    while True:
        task = next_task(job)
        if task < 0:
            break
        clip, part = divmod(task, parts)
        if clip != tiled_for:
            tile_vectors(job, y_like, clip, vectors)
            tiled_for = clip
        x, first = array_at(job.x, clip, job.x_length, x_like), part * job.span * size
        for start in range(first, min(first + job.span * size, job.y_length), size):
            v = array_at(product, 0, min(size, job.y_length - start), FLOAT32)
            if job.taps:
                v[:] = -0.0  # unlike 0, this does not become a call of memset, which is slow to start
            else:
                load_as_float32(x[start : start + len(v)], v)
            for at in range(0, len(v) if job.taps else 0, run):
                group, phase = divmod((start + at + job.crop) // channels, phases)
                for k in range(job.taps):
                    source = group * job.advance + k * job.dilation * channels - job.left
                    tap = array_at(taps, k * phases + phase, run, FLOAT32)
                    # Unsigned indices skip Numba's check for negative ones, so the loop vectorises.
                    for i in range(max(-source, 0), min(run, len(v) - at, len(x) - source)):
                        v[np.uint64(at + i)] += load(x, np.uint64(source + i)) * tap[np.uint64(i)]
            write(job, y_like, vectors, clip, start, len(v), product)
    memory[0] = 0  # Numba frees an array after its last use


def convolve(
    x: Tensor, weight: PackedWeight | None, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor
) -> None:
    batch, channels, length = y.shape
    w, taps, step, dilation, phases = (weight.matrix.data_ptr(), *weight[3:7]) if weight else (0, 0, 1, 1, 1)
    rows = min(max(CHUNK // channels, 1), length)
    span = cdiv(batch * length, 8 * torch.get_num_threads() * rows)  # the tiles in a task
    job = make_job(
        x, epilogue, y, kept, w=w, taps=taps, dilation=dilation, phases=phases, advance=step * channels,
        left=left * channels, crop=crop * channels, tile=rows, span=span,
    )  # fmt: skip
    tasks, work = batch * cdiv(length, rows * span), y.numel() * (1 + taps // 2)
    run_job("conv1d" if taps else "pointwise", _kernel, job, tasks, work, x.dtype, y.dtype)
