"""Whisper's attention in Numba, in float32.

In decode attention, a tile is a block of one cache's time steps with all their heads, so it reads memory in order. The
blocks' softmaxes are merged afterwards, as in split-K.

The encoder's attention has no mask, and runs on the convolution's microkernel. A tile is a few queries of one head.
Their scores against all keys fit the L2 cache, so the softmax takes one pass.
"""

import numpy as np
import torch.nn.functional as F
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import BOOL, FLOAT32, INT64, array_at, launch
from .._common.numba_utils import bits_to_float, jit, jit_reduction, prefetch
from ..conv.cpu.epilogue import exponential
from ..conv.cpu.microkernel import IS_TUNED, PANEL, ROWS, VECTORS, accumulate_block

BLOCK = 128
_AHEAD = 4  # how many time steps ahead the cache is prefetched
_QUERIES = 5 * ROWS  # queries in a tile of the encoder's attention
_BLOCK_K = 128  # time steps whose values stay in the L1 cache together


@jit
def _prefetch_row(address: int, slot: int, width: int) -> None:
    for offset in range(0, 4 * width, 64):
        prefetch(address + 4 * slot * width + offset)


@jit_reduction
def _block(queries_at: int, keys_at: int, values_at: int, slots: np.ndarray, partials: np.ndarray) -> None:
    """Attend to one block of keys, and fill `partials` [queries, heads, size + 2].

    Each query and head gets Σ exp(score − m) · value, then the maximum score m, then Σ exp(score − m).
    """
    (rows, heads, size), count = partials.shape, len(slots)
    size -= 2
    scores, scale = np.empty((rows, heads, count), f32), f32(size**-0.5)
    for t in range(count):
        _prefetch_row(keys_at, slots[min(t + _AHEAD, count - 1)], heads * size)
        for head in range(heads):
            key = array_at(keys_at, slots[t] * heads + head, size, FLOAT32)
            for row in range(rows):
                total, query = f32(0), array_at(queries_at, row * heads + head, size, FLOAT32)
                for d in range(size):
                    total += query[d] * key[d]
                scores[row, head, t] = total * scale
    partials[:] = 0
    for row in range(rows):
        for head in range(heads):
            largest, total = f32(-np.inf), f32(0)
            for t in range(count):
                largest = max(largest, scores[row, head, t])
            for t in range(count):
                scores[row, head, t] = exponential(scores[row, head, t] - largest)[0]
                total += scores[row, head, t]
            partials[row, head, size], partials[row, head, size + 1] = largest, total
    for t in range(count):
        _prefetch_row(values_at, slots[min(t + _AHEAD, count - 1)], heads * size)
        for head in range(heads):
            value = array_at(values_at, slots[t] * heads + head, size, FLOAT32)
            for row in range(rows):
                weight = scores[row, head, t]
                for d in range(size):
                    partials[row, head, d] += weight * value[d]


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


def has_encoder_attention(head_size: int) -> bool:
    return IS_TUNED and not head_size % PANEL


@jit_reduction
def _softmax_numerators(scores: np.ndarray, scale: np.float32) -> np.float32:
    """Replace each score with exp(scale · (score − the maximum)), and return their sum."""
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for t in range(len(bits)):  # a float maximum does not vectorise, so compare order-preserving integer keys
        top = max(top, np.int32(bits[t] ^ ((bits[t] >> 31) & 0x7FFFFFFF)))
    largest, total = bits_to_float(np.int32(top ^ ((top >> 31) & 0x7FFFFFFF))), f32(0)
    for t in range(len(scores)):
        scores[t] = exponential((scores[t] - largest) * scale)[0]
        total += scores[t]
    return total


@jit
def _encoder_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    length, padded, heads, size, queries_at, keys_at, values_at, y_at = arguments
    scores, out, totals = np.empty((_QUERIES, padded), f32), np.empty((_QUERIES, size), f32), np.empty(_QUERIES, f32)
    scores_at, out_at, blocks = np.int64(scores.ctypes.data), np.int64(out.ctypes.data), cdiv(length, _QUERIES)
    for tile in range(first, last):
        head, start = tile // blocks, tile % blocks * _QUERIES
        scores[:] = out[:] = 0
        for key in range(0, padded, PANEL):
            panel = keys_at + 4 * (head * padded + key) * size
            for row in range(0, _QUERIES, ROWS):
                queries, target = queries_at + 4 * (tile * _QUERIES + row) * size, scores_at + 4 * (row * padded + key)
                accumulate_block(VECTORS, queries, size, panel, size, target, padded, panel + 4 * PANEL * size)
        for row in range(_QUERIES):
            totals[row] = _softmax_numerators(scores[row, :length], f32(size**-0.5))
        for column in range(0, size, PANEL):
            for key in range(0, length, _BLOCK_K):
                panel = values_at + 4 * ((head * size + column) * length + key * PANEL)
                count = min(_BLOCK_K, length - key)
                for row in range(0, _QUERIES, ROWS):
                    weights, target = scores_at + 4 * (row * padded + key), out_at + 4 * (row * size + column)
                    accumulate_block(VECTORS, weights, padded, panel, count, target, size, panel + 4 * PANEL * count)
        for row in range(min(_QUERIES, length - start)):
            y = array_at(y_at, (start + row) * heads + head, size, FLOAT32)
            for d in range(size):
                y[d] = out[row, d] / totals[row]


def encoder_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return unmasked self-attention [batch, length, width], from `qkv` [batch, length, 3 · width]."""
    (batch, length, _), size = qkv.shape, qkv.shape[2] // 3 // heads
    y = qkv.new_empty(batch, length, heads * size)
    for clip, out in zip(qkv, y, strict=True):
        query, key, value = clip.view(length, 3, heads, size).permute(1, 2, 0, 3)
        query = F.pad(query, (0, 0, 0, -length % _QUERIES)).contiguous()
        key = F.pad(key, (0, 0, 0, -length % PANEL)).unflatten(1, (-1, PANEL)).mT.contiguous()
        value = value.unflatten(2, (-1, PANEL)).transpose(1, 2).contiguous()
        sizes, tiles = (length, key.shape[1] * PANEL, heads, size), heads * cdiv(length, _QUERIES)
        launch("attention", _encoder_kernel, tiles, heads * length * length, *sizes, query, key, value, out)
    return y
