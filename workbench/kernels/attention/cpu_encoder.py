"""An encoder's attention in Numba, on the convolution's microkernel: float32, with no mask.

A tile is a few queries of one head. Their scores against all keys fit the L2 cache, so the softmax takes one pass.
"""

import numpy as np
import torch.nn.functional as F
from numpy import float32 as f32
from torch import Tensor

from .._common import cdiv
from .._common.numba_launch import FLOAT32, array_at, launch
from .._common.numba_utils import bits_to_float, jit, jit_reduction
from ..conv.cpu.epilogue import exponential
from ..conv.cpu.microkernel import IS_TUNED, PANEL, ROWS, VECTORS, accumulate_block

_QUERIES = 5 * ROWS  # queries per tile
_BLOCK_K = 128  # time steps whose values stay in the L1 cache together


def fits(head_size: int) -> bool:
    return IS_TUNED and not head_size % PANEL


@jit_reduction
def _softmax_numerators(scores: np.ndarray, scale: np.float32) -> np.float32:
    """Replace each score with exp(scale · (score − the maximum)), and return their sum."""
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for t in range(len(bits)):  # on integers that sort as the floats do, since a maximum of floats does not vectorise
        top = max(top, np.int32(bits[t] ^ ((bits[t] >> 31) & 0x7FFFFFFF)))
    largest, total = bits_to_float(np.int32(top ^ ((top >> 31) & 0x7FFFFFFF))), f32(0)
    for t in range(len(scores)):
        scores[t] = exponential((scores[t] - largest) * scale)[0]
        total += scores[t]
    return total


@jit
def _attention_kernel(first: int, last: int, arguments: np.ndarray) -> None:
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
                panel, count = (
                    values_at + 4 * ((head * size + column) * length + key * PANEL),
                    min(_BLOCK_K, length - key),
                )
                for row in range(0, _QUERIES, ROWS):
                    weights, target = scores_at + 4 * (row * padded + key), out_at + 4 * (row * size + column)
                    accumulate_block(VECTORS, weights, padded, panel, count, target, size, panel + 4 * PANEL * count)
        for row in range(min(_QUERIES, length - start)):
            y = array_at(y_at, (start + row) * heads + head, size, FLOAT32)
            for d in range(size):
                y[d] = out[row, d] / totals[row]


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Return unmasked self-attention [batch, length, width], from `qkv` [batch, length, 3 · width]."""
    (batch, length, _), size = qkv.shape, qkv.shape[2] // 3 // heads
    y = qkv.new_empty(batch, length, heads * size)
    for clip, out in zip(qkv, y, strict=True):
        query, key, value = clip.view(length, 3, heads, size).permute(1, 2, 0, 3)
        query = F.pad(query, (0, 0, 0, -length % _QUERIES)).contiguous()
        key = F.pad(key, (0, 0, 0, -length % PANEL)).unflatten(1, (-1, PANEL)).mT.contiguous()
        value = value.unflatten(2, (-1, PANEL)).transpose(1, 2).contiguous()
        sizes, tiles = (length, key.shape[1] * PANEL, heads, size), heads * cdiv(length, _QUERIES)
        launch("attention", _attention_kernel, tiles, heads * length * length, *sizes, query, key, value, out)
    return y
