"""A stream's last inputs and its KV cache, in Numba."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import BOOL, FLOAT32, INT64, array_at, copy, next_task, run_job
from .._common.numba_utils import jit, jit_reduction, parallel_for
from ..conv.cpu.job import job_of
from .reference import COUNT, POSITION, SOURCE, TARGET

_TILE = 1 << 14  # bytes that a task of `_extend` copies


@jit
def _copy_joined(first: int, history: int, second: int, start: int, target: int, size: int) -> None:
    """Copy `size` bytes from `start` on, of the `history` bytes at `first` and then those at `second`."""
    earlier = min(max(history - start, 0), size)
    copy(BOOL, first + start, target, earlier)
    copy(BOOL, second + start + earlier - history, target + earlier, size - earlier)


@jit
def _extend(job: Any) -> None:
    """All sizes are in bytes, so one compilation serves every type. A row's first task also writes its state."""
    history, tiles = job.left, cdiv(job.y_length, _TILE)
    while True:
        task = next_task(job)
        if task < 0:
            break
        row, start = task // tiles, task % tiles * _TILE
        slots, x = array_at(job.rows, row, 4, INT64), job.x + row * job.x_length
        source = job.w + slots[SOURCE] * history
        _copy_joined(source, history, x, start, job.y + row * job.y_length + start, min(job.y_length - start, _TILE))
        if not start:
            _copy_joined(source, history, x, slots[COUNT] * job.advance, job.w + slots[TARGET] * history, history)


def extend(x: Tensor, state: Tensor, rows: Tensor, rate: int, y: Tensor) -> None:
    (batch, channels, length), step = y.shape, y.shape[1] * x.itemsize
    addresses = {"x": x.data_ptr(), "y": y.data_ptr(), "w": state.data_ptr(), "rows": rows.data_ptr()}
    sizes = {"x_length": x.stride(0) * x.itemsize, "y_length": length * step, "left": state.shape[1] * step}
    job = job_of(**addresses, **sizes, advance=rate * step)
    run_job("extend", _extend, job, batch * cdiv(length * step, _TILE), 4 * batch * channels * length)


@jit
def _vector(layout: Any, row: int, head: int, step: int, size: int) -> np.ndarray:
    """Return one head's values at one time step. `layout` has the tensor's address and its first three strides."""
    return array_at(layout[0] + 4 * (row * layout[1] + head * layout[2] + step * layout[3]), 0, size, FLOAT32)


@jit_reduction
def _attend(first: int, last: int, layouts: np.ndarray, sizes: np.ndarray, scale: float) -> None:
    """Compute a range of the pairs of a row and a key head."""
    cache_at, rows_at, key_heads, group, steps, size, capacity, rate, delay, window = sizes
    scores = np.empty(capacity, np.float32)
    for index in range(first, last):
        row, key_head = divmod(index, key_heads)
        slots = array_at(rows_at, row, 4, INT64)
        keys = cache_at + 4 * (slots[TARGET] // 2 * 2 * key_heads + key_head) * capacity * size
        values = keys + 4 * key_heads * capacity * size
        for step in range(steps):
            time = slots[POSITION] * rate + step
            key, value = (
                array_at(keys, time % capacity, size, FLOAT32),
                array_at(values, time % capacity, size, FLOAT32),
            )
            key[:], value[:] = (
                _vector(layouts[1], row, key_head, step, size),
                _vector(layouts[2], row, key_head, step, size),
            )
            count = min(max(time - delay + 1, 1), window)
            oldest = (time + 1 - count) % capacity
            for head in range(key_head * group, (key_head + 1) * group):
                query, y = _vector(layouts[0], row, head, step, size), _vector(layouts[3], row, head, step, size)
                largest, total = f32(-np.inf), f32(0)
                for i in range(count):
                    key, score = array_at(keys, oldest + i - capacity * (oldest + i >= capacity), size, FLOAT32), f32(0)
                    for k in range(size):
                        score += query[k] * key[k]
                    scores[i] = score * f32(scale)
                    largest = max(largest, scores[i])
                y[:] = 0
                for i in range(count):
                    value = array_at(values, oldest + i - capacity * (oldest + i >= capacity), size, FLOAT32)
                    weight = math.exp(scores[i] - largest)
                    total += weight
                    for k in range(size):
                        y[k] += weight * value[k]
                for k in range(size):
                    y[k] /= total


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, rows: Tensor, rate: int, delay: int, window: int,
    scale: float, y: Tensor,
) -> None:  # fmt: skip
    (batch, heads, steps, size), key_heads, capacity = query.shape, key.shape[1], cache.shape[3]
    layouts = np.array([(x.data_ptr(), *x.stride()[:3]) for x in (query, key, value, y.transpose(1, 2))], np.int64)
    shape = key_heads, heads // key_heads, steps, size, capacity
    sizes = np.array([cache.data_ptr(), rows.data_ptr(), *shape, rate, delay, window], np.int64)
    work = query.numel() * min(window, capacity)
    parallel_for("stream attention", _attend, batch * key_heads, work, layouts, sizes, scale, openmp=True)
