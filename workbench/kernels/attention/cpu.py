"""Decode attention in Numba.

A task takes a block of one cache's time steps with all their heads, so it reads memory in order. The blocks' softmaxes
are merged afterwards, as in split-K.
"""

import numpy as np
import torch
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_utils import address_of, array_at, example_of, jit, jit_reduction, load, parallel_for, prefetch
from ..conv.cpu.epilogue import exponential

BLOCK = 128
_AHEAD = 4  # time steps
_FLOAT32, _INT64 = example_of(torch.float32), example_of(torch.int64)


@jit
def _prefetch_row(address: int, slot: int, size: int) -> None:
    for offset in range(0, size, 64):
        prefetch(address + slot * size + offset)


@jit_reduction
def _block(
    queries: np.ndarray, heads: int, slots: np.ndarray, cache_type: np.ndarray, keys_at: int, values_at: int,
    partials: np.ndarray,
) -> None:  # fmt: skip
    """For each query [rows, width] and head: Σ exp(score − m) · value, the maximum score m, and Σ exp(score − m)."""
    (rows, width), count = queries.shape, len(slots)
    size, row_bytes = width // heads, width * cache_type.itemsize
    scores, scale = np.empty((rows, heads, count), f32), f32(size**-0.5)
    for t in range(count):
        _prefetch_row(keys_at, slots[min(t + _AHEAD, count - 1)], row_bytes)
        for head in range(heads):
            key = array_at(keys_at, slots[t] * heads + head, size, cache_type)
            for row in range(rows):
                total, start = f32(0), np.uint64(head * size)
                for d in range(size):
                    total += queries[row, start + np.uint64(d)] * load(key, d)
                scores[row, head, t] = total * scale
    partials[:] = 0
    for row in range(rows):
        for head in range(heads):
            largest, total = scores[row, head].max(), f32(0)
            for t in range(count):
                scores[row, head, t] = exponential(scores[row, head, t] - largest)[0]
                total += scores[row, head, t]
            partials[row, head, size], partials[row, head, size + 1] = largest, total
    for t in range(count):
        _prefetch_row(values_at, slots[min(t + _AHEAD, count - 1)], row_bytes)
        for head in range(heads):
            value = array_at(values_at, slots[t] * heads + head, size, cache_type)
            for row in range(rows):
                weight = scores[row, head, t]
                for d in range(size):
                    partials[row, head, d] += weight * load(value, d)


@jit
def _blocks(
    first: int, last: int, queries: np.ndarray, caches: np.ndarray, heads: int, count: int, length: int,
    cache_type: np.ndarray, keys_at: int, values_at: int, indirection_at: int, partials: np.ndarray,
) -> None:  # fmt: skip
    """`queries` is [all caches, group, width]. Each of `caches` attends to the first `count` of its `length` steps."""
    blocks = partials.shape[1]
    for task in range(first, last):
        cache, block = caches[task // blocks], task % blocks
        slots = np.arange(block * BLOCK, min((block + 1) * BLOCK, count))
        for index, t in enumerate(slots):
            slots[index] += length * (array_at(indirection_at, cache, length, _INT64)[t] if indirection_at else cache)
        _block(queries[cache], heads, slots, cache_type, keys_at, values_at, partials[task // blocks, block])


@jit
def _merge(partials: np.ndarray, caches: np.ndarray, y: np.ndarray) -> None:
    _, blocks, group, heads, size = partials.shape
    for index, cache in enumerate(caches):
        for row in range(group):
            for head in range(heads):
                parts, out = partials[index, :, row, head], y[cache, row, head * (size - 2) : (head + 1) * (size - 2)]
                scales = np.exp(parts[:, -2] - parts[:, -2].max())
                scales /= (scales * parts[:, -1]).sum()
                for block in range(blocks):
                    for d in range(size - 2):
                        out[d] += scales[block] * parts[block, d]


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, count: int, indirection: Tensor | None, caches: np.ndarray
) -> Tensor:
    _, length, width = keys.shape
    queries = query.float().contiguous().numpy().reshape(len(keys), -1, width)
    partials = np.empty((len(caches), blocks := cdiv(count, BLOCK), queries.shape[1], heads, width // heads + 2), f32)
    arguments = (
        queries,
        caches,
        heads,
        count,
        length,
        example_of(keys.dtype),
        *map(address_of, (keys, values, indirection)),
    )
    parallel_for(
        "attention", _blocks, len(caches) * blocks, 2 * len(query) * count * width, *arguments, partials, openmp=True
    )
    _merge(partials, caches, y := np.zeros_like(queries))
    return torch.from_numpy(y.reshape(-1, width)).to(query.dtype)


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, indirection: Tensor | None
) -> Tensor:
    at = int(position)
    query, keys[:, at], values[:, at] = qkv.chunk(3, -1)
    return _attend(query, keys, values, heads, at + 1, indirection, np.arange(len(keys)))


def cross_attention_decode(query: Tensor, keys: Tensor, values: Tensor, heads: int, active: Tensor | None) -> Tensor:
    clips = np.arange(len(keys)) if active is None else np.flatnonzero(active.numpy())
    return _attend(query, keys, values, heads, keys.shape[1], None, clips)
