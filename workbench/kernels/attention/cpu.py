"""Whisper's attention in Numba, in float32.

In decode attention, a tile is a block of one cache's time steps with all their heads, so it reads memory in order. The
blocks' softmaxes are merged afterwards, as in split-K.

The attention of many queries, as in the encoder, runs on the convolution's microkernel. A tile is a few queries of one
head. Their scores against all keys fit the L2 cache, so the softmax takes one pass.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import BOOL, FLOAT32, INT64, address, array_at, copy, launch, scratch
from .._common.numba_utils import bits_to_float, jit, jit_inline, jit_reduction, prefetch
from ..conv.cpu.epilogue import exponential
from ..conv.cpu.microkernel import IS_TUNED, PANEL, ROWS, VECTORS, multiply_block
from ..linear.dot_products import MAX_ROWS, OUTPUTS, add_dot_products

BLOCK = 128
_AHEAD = 8  # how many time steps ahead the cache is prefetched
_QUERIES = 8 * ROWS  # queries in a tile of `attention`
_BLOCK_K = 128  # time steps whose values stay in the L1 cache together


@jit_reduction
def _softmax_numerators(scores: np.ndarray, scale: np.float32) -> tuple[Any, Any]:
    """Replace each score with exp(scale · score − m), where m is the largest scale · score. Return m and their sum."""
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for t in range(len(bits)):  # a float maximum does not vectorise, so compare order-preserving integer keys
        top = max(top, np.int32(bits[t] ^ ((bits[t] >> 31) & 0x7FFFFFFF)))
    largest, total = bits_to_float(np.int32(top ^ ((top >> 31) & 0x7FFFFFFF))), f32(0)
    for t in range(len(scores)):
        power = (scores[t] - largest) * scale
        scores[t] = f32(0) if power < f32(-80) else exponential(power)[0]  # subnormal products would be slow
        total += scores[t]
    return largest * scale, total


@jit_inline
def _four_steps(cache_at: int, slots: np.ndarray, t: int, width: int, following: int) -> tuple[tuple[int, ...], int]:
    """Return the addresses of four time steps from t on, and the address to prefetch while they are read.

    Past the block's end, its last step is repeated, and the prefetch goes on from the address `following`.
    """
    last, stride = len(slots) - 1, 4 * width
    steps = (
        cache_at + stride * slots[t], cache_at + stride * slots[min(t + 1, last)],
        cache_at + stride * slots[min(t + 2, last)], cache_at + stride * slots[min(t + 3, last)],
    )  # fmt: skip
    beyond = t + _AHEAD - len(slots)
    return steps, cache_at + stride * slots[t + _AHEAD] if beyond < 0 else following + stride * beyond


@jit_inline
def _add_weighted(weights_at: int, values: tuple[int, ...], size: int, out_at: int) -> None:
    """Add the weighted sum of the four rows at the addresses `values` to the row at `out_at`."""
    weights, out = array_at(weights_at, 0, 4, FLOAT32), array_at(out_at, 0, size, FLOAT32)
    a, b = array_at(values[0], 0, size, FLOAT32), array_at(values[1], 0, size, FLOAT32)
    c, d = array_at(values[2], 0, size, FLOAT32), array_at(values[3], 0, size, FLOAT32)
    p, q, r, s = weights[0], weights[1], weights[2], weights[3]
    for k in range(size):
        out[k] = out[k] + p * a[k] + q * b[k] + r * c[k] + s * d[k]


@jit
def _block(queries_at: int, keys_at: int, values_at: int, slots: np.ndarray, partials: np.ndarray) -> None:
    """Attend to one block of keys, and fill `partials` [queries, heads, size + 2].

    Each query and head gets Σ exp(score − m) · value, then the maximum score m, then Σ exp(score − m).
    """
    (rows, heads, size), count = partials.shape, len(slots)
    size -= 2
    width, scores = heads * size, np.zeros((rows, heads, BLOCK), f32)
    scores_at = address(scores)
    for t in range(0, count, OUTPUTS):
        (a, b, c, d), later = _four_steps(keys_at, slots, t, width, values_at + 4 * width * slots[0])
        for head in range(heads):
            at = 4 * head * size
            for row in range(0, rows, MAX_ROWS):
                queries, out = queries_at + 4 * row * width + at, scores_at + 4 * ((row * heads + head) * BLOCK + t)
                keys, ahead, group = (a + at, b + at, c + at, d + at), later + OUTPUTS * at, min(MAX_ROWS, rows - row)
                add_dot_products(FLOAT32, group, queries, width, keys, size, out, heads * BLOCK, 0 if row else ahead)
    partials[:] = scores[:, :, count:] = 0
    for row in range(rows):
        for head in range(heads):
            own = array_at(scores_at + 4 * (row * heads + head) * BLOCK, 0, count, FLOAT32)
            partials[row, head, size], partials[row, head, size + 1] = _softmax_numerators(own, f32(size**-0.5))
    for t in range(0, count, OUTPUTS):
        (a, b, c, d), later = _four_steps(values_at, slots, t, width, keys_at + 4 * width * (slots[-1] + 1))
        for head in range(heads):
            at = 4 * head * size
            for offset in range(0, 4 * OUTPUTS * size, 64):
                prefetch(later + OUTPUTS * at + offset)
            for index in range(head, rows * heads, heads):
                # Numba frees an array after its last use by name, so its address alone would not keep `scores`.
                weights, out = address(scores) + 4 * (index * BLOCK + t), address(partials) + 4 * index * (size + 2)
                _add_weighted(weights, (a + at, b + at, c + at, d + at), size, out)


@jit
def _steps(arguments: np.ndarray, cache: int) -> int:
    """Return how many time steps of this cache are attended to."""
    length, position_at, active_at = arguments[3], arguments[4], arguments[5]
    if active_at and not array_at(active_at, cache, 1, BOOL)[0]:
        return 0
    return array_at(position_at, 0, 1, INT64)[0] + 1 if position_at else length


@jit
def attention_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    """Compute the partial softmaxes of a range of tiles.

    If a position is given, this is self-attention: each query is followed by a key and a value, which are appended to
    the cache at that position.
    """
    group, heads, size, length, position_at, _, partials_at, queries_at = arguments[:8]
    keys_at, values_at, indirection_at = arguments[8:11]
    width, blocks = heads * size, cdiv(length, BLOCK)
    for tile in range(first, last):
        cache, start = tile // blocks, tile % blocks * BLOCK
        count = _steps(arguments, cache)
        if start >= count:
            continue
        own = queries_at + 4 * cache * width * (3 if position_at else group)
        if position_at and count <= start + BLOCK:
            new, slot = array_at(own, 0, 3 * width, FLOAT32), cache * length + count - 1
            key, value = array_at(keys_at, slot, width, FLOAT32), array_at(values_at, slot, width, FLOAT32)
            for k in range(width):
                key[k], value[k] = new[width + k], new[2 * width + k]
        slots, sources = np.empty(min(BLOCK, count - start), np.int64), array_at(indirection_at, cache, length, INT64)
        for t in range(start, start + len(slots)):
            # Read the newest token from this row's own cache. Another thread may still be writing another row's.
            slots[t - start] = length * (sources[t] if indirection_at and t < count - 1 else cache) + t
        partials = array_at(partials_at, tile, group * heads * (size + 2), FLOAT32).reshape(group, heads, size + 2)
        _block(own, keys_at, values_at, slots, partials)


@jit
def merge_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    """Merge the blocks' partial softmaxes into the output. A tile is one head of one query."""
    group, heads, size, length, _, _, partials_at, y_at = arguments[:8]
    for tile in range(first, last):
        cache, y = tile // (group * heads), array_at(y_at, tile, size, FLOAT32)
        start, count = cache * cdiv(length, BLOCK) * group * heads + tile % (group * heads), _steps(arguments, cache)
        rows = range(start, start + cdiv(count, BLOCK) * group * heads, group * heads)
        largest, total = f32(-np.inf), f32(0)
        for row in rows:
            largest = max(largest, array_at(partials_at, row, size + 2, FLOAT32)[size])
        y[:] = 0
        for row in rows:
            part = array_at(partials_at, row, size + 2, FLOAT32)
            scale = exponential(part[size] - largest)[0]
            total += scale * part[size + 1]
            for d in range(size):
                y[d] += scale * part[d]
        for d in range(size if count else 0):
            y[d] /= total


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor | None, active: Tensor | None,
    indirection: Tensor | None,
) -> Tensor:  # fmt: skip
    (caches, length, width), rows = keys.shape, len(query)
    blocks, y = cdiv(length, BLOCK), query.new_empty(rows, width)
    partials = query.new_empty(rows * blocks * heads, width // heads + 2)
    shared = rows // caches, heads, width // heads, length, position, active, partials
    launch("attention", attention_kernel, caches * blocks, 2 * keys.numel(), *shared, query, keys, values, indirection)
    launch("attention", merge_kernel, rows * heads, partials.numel(), *shared, y)
    return y


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, indirection: Tensor | None, use_pdl: bool
) -> Tensor:
    return _attend(qkv, keys, values, heads, position, None, indirection)


def cross_attention_decode(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, active: Tensor | None, use_pdl: bool
) -> Tensor:
    return _attend(query, keys, values, heads, None, active, None)


def has_attention(head_size: int) -> bool:
    return IS_TUNED and not head_size % PANEL


@jit
def _visible_keys(visible_at: int, start: int, rows: int, length: int) -> int:
    """Return the number of keys up to the last that one of these queries sees."""
    count = 1
    for row in range(start + rows - 1, start - 1, -1):
        visible = array_at(visible_at, row, length, BOOL)
        for key in range(length - 1, count - 1, -1):
            if visible[key]:
                count = key + 1
                break
    return count


@jit
def _pack_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    """Copy keys and values into the microkernel's panels. A tile is PANEL time steps of one head.

    Keys become [heads, panels, size, PANEL], padded with zeros, and values [heads, size / PANEL, length, PANEL].
    """
    length, heads, size, keys_at, key_head, key_step, values_at, value_head, value_step, packed_keys_at = arguments[:10]
    panels, packed_values_at = cdiv(length, PANEL), arguments[10]
    for tile in range(first, last):
        head, start = tile % heads, tile // heads * PANEL
        panel = array_at(packed_keys_at, head * panels + tile // heads, size * PANEL, FLOAT32)
        if start + PANEL > length:
            panel[:] = 0
        for t in range(start, min(start + PANEL, length)):
            key = array_at(keys_at + 4 * (head * key_head + t * key_step), 0, size, FLOAT32)
            for d in range(size):
                panel[np.uint64(d * PANEL + t - start)] = key[d]
            for part in range(size // PANEL):
                value = values_at + 4 * (head * value_head + t * value_step + part * PANEL)
                copy(FLOAT32, value, packed_values_at + 4 * ((head * size + part * PANEL) * length + t * PANEL), PANEL)


@jit_inline
def _multiply(x: int, x_stride: int, panel: int, depth: int, out: int, out_stride: int, add: bool, row: int) -> None:
    """Store ROWS rows of x @ panel in `out`, or add them. The first rows each prefetch a part of the next panel."""
    ahead = panel + 4 * depth * (PANEL + 16 * min(row // ROWS, PANEL // 16 - 1))
    multiply_block(VECTORS, 0, x, x_stride, panel, depth, out, out_stride, add, ahead, 16)


@jit
def _many_queries_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    total, length, heads, size, queries_at, query_head, query_step, keys_at, values_at, visible_at, y_at = arguments
    padded, blocks, totals = cdiv(length, PANEL) * PANEL, cdiv(total, _QUERIES), np.empty(_QUERIES, f32)
    stride = padded + 16  # rows whose distance is a power of two would share cache sets
    buffer = scratch(_QUERIES * (2 * size + stride))
    buffer[: _QUERIES * size] = 0
    for tile in range(first, last):
        tile_at = address(buffer)  # in the loop, as Numba frees an array after its last use by name
        out_at, scores_at = tile_at + 4 * _QUERIES * size, tile_at + 8 * _QUERIES * size
        head, start = tile // blocks, tile % blocks * _QUERIES
        rows = min(_QUERIES, total - start)
        seen = _visible_keys(visible_at, start, rows, length) if visible_at else length
        for row in range(rows):
            query = queries_at + 4 * (head * query_head + (start + row) * query_step)
            copy(FLOAT32, query, tile_at + 4 * row * size, size)
        for key in range(0, seen, PANEL):
            panel = keys_at + 4 * (head * padded + key) * size
            for row in range(0, rows, ROWS):
                queries, target = tile_at + 4 * row * size, scores_at + 4 * (row * stride + key)
                _multiply(queries, size, panel, size, target, stride, False, row)
        for row in range(rows):
            scores = array_at(scores_at + 4 * row * stride, 0, seen, FLOAT32)
            visible = array_at(visible_at, start + row, length, BOOL)
            for key in range(seen if visible_at else 0):
                scores[key] = scores[key] if visible[key] else f32(-np.inf)
            totals[row] = _softmax_numerators(scores, f32(size**-0.5))[1]
        for column in range(0, size, PANEL):
            for key in range(0, seen, _BLOCK_K):
                panel = values_at + 4 * ((head * size + column) * length + key * PANEL)
                count = min(_BLOCK_K, seen - key)
                for row in range(0, rows, ROWS):
                    weights, target = scores_at + 4 * (row * stride + key), out_at + 4 * (row * size + column)
                    _multiply(weights, stride, panel, count, target, size, key > 0, row)
        for row in range(rows):
            y, out = array_at(y_at, (start + row) * heads + head, size, FLOAT32), array_at(out_at, row, size, FLOAT32)
            for d in range(size):
                y[d] = out[d] / totals[row]


def attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
    """Return what `scaled_dot_product_attention` does. The inputs and the result are [batch, heads, length, size].

    Their last axis must be contiguous. `visible` is a mask [batch, 1, queries, keys].
    A query that sees no key gets NaN.
    """
    (batch, heads, total, size), length = query.shape, keys.shape[2]
    y, panels = query.new_empty(batch, total, heads, size), heads * cdiv(length, PANEL)
    packed, tiles = query.new_empty(2, panels, size, PANEL), heads * cdiv(total, _QUERIES)
    for clip in range(batch):
        q, k, v = ((each[clip], each.stride(1), each.stride(2)) for each in (query, keys, values))
        launch("attention", _pack_kernel, panels, packed.numel(), length, heads, size, *k, *v, *packed)
        mask = None if visible is None else visible[clip].contiguous()
        tensors = *q, packed[0], packed[1], mask, y[clip]
        launch("attention", _many_queries_kernel, tiles, heads * total * length, total, length, heads, size, *tensors)
    return y.transpose(1, 2)
