"""A stream's last inputs and its KV cache, in Numba."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common.numba_launch import BOOL, FLOAT32, INT64, array_at, copy
from .._common.numba_utils import jit, jit_reduction, parallel_for
from .reference import COUNT, POSITION, SOURCE, TARGET


@jit
def _extend(
    batch: int, x_at: int, pitch: int, state_at: int, history: int, rows_at: int, period: int, y_at: int, size: int
) -> None:
    """All sizes are in bytes, so one compilation serves every type."""
    for row in range(batch):
        slots, x, y = array_at(rows_at, row, 4, INT64), x_at + row * pitch, y_at + row * size
        source, target = state_at + slots[SOURCE] * history, state_at + slots[TARGET] * history
        copy(BOOL, source, y, min(history, size))
        copy(BOOL, x, y + history, size - history)
        count = slots[COUNT] * period
        kept = max(history - count, 0)
        copy(BOOL, source + count, target, kept)
        copy(BOOL, x + count + kept - history, target + kept, history - kept)


def extend(x: Tensor, state: Tensor, rows: Tensor, rate: int, y: Tensor) -> None:
    (batch, channels, length), size = y.shape, x.itemsize
    step = channels * size
    _extend(
        batch, x.data_ptr(), x.stride(0) * size, state.data_ptr(), state.shape[1] * step, rows.data_ptr(), rate * step,
        y.data_ptr(), length * step,
    )  # fmt: skip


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
            key, value = array_at(keys, time % capacity, size, FLOAT32), array_at(values, time % capacity, size, FLOAT32)
            key[:], value[:] = _vector(layouts[1], row, key_head, step, size), _vector(layouts[2], row, key_head, step, size)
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
