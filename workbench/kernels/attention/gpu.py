"""Decode attention in Triton: online softmax for self-attention, and split-K (flash-decoding) for cross-attention.

The KV cache, the position and the cache indirection were written by earlier steps. So with programmatic dependent
launch, the kernels start to load them while the query is still being computed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch, supports_pdl
from .._common.triton_utils import pdl_wait

BLOCK = tl.constexpr(128)  # keys per block


@triton.jit
def _load_kv(
    k_ptr: tl.tensor, v_ptr: tl.tensor, slots: tl.tensor, d: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    offsets = slots[:, None] * WIDTH + d[None, :]
    return tl.load(k_ptr + offsets, mask=mask[:, None], other=0), tl.load(v_ptr + offsets, mask=mask[:, None], other=0)


@triton.jit
def _cache_slots(
    indirection_ptr: tl.tensor, row: tl.tensor, t: tl.tensor, length: tl.tensor, indirect: tl.tensor
) -> tl.tensor:
    return tl.where(indirect, tl.load(indirection_ptr + row * length + t, mask=indirect, other=0), row) * length + t


@triton.jit
def _block_softmax(query: tl.tensor, keys: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """For one block of keys: the maximum score m, Σ exp(score − m), and Σ exp(score − m) · value."""
    scores = tl.where(mask, tl.sum(keys.to(tl.float32) * query[None, :], 1), -float("inf"))
    max_score = tl.max(scores)
    weights = tl.exp(scores - max_score)
    return max_score, tl.sum(weights), tl.sum(weights[:, None] * values.to(tl.float32), 0)


@triton.jit
def self_attention_kernel(
    qkv_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, y_ptr: tl.tensor, position_ptr: tl.tensor,
    indirection_ptr: tl.tensor, length: tl.int32, has_indirection: tl.int32, WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row and head. It appends the new key and value to the cache, and reads no slot beyond them."""
    row = (tl.program_id(0) // (WIDTH // HEAD_DIM)).to(tl.int64)
    d = tl.program_id(0) % (WIDTH // HEAD_DIM) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    position = tl.load(position_ptr)
    t = tl.arange(0, BLOCK)
    slots = _cache_slots(indirection_ptr, row, t, length, t < position * has_indirection)
    keys, values = _load_kv(k_ptr, v_ptr, slots, d, t < position, WIDTH)
    pdl_wait(USE_PDL)
    qkv_ptr += row * 3 * WIDTH + d
    query = tl.load(qkv_ptr).to(tl.float32) * HEAD_DIM**-0.5
    key = tl.load(qkv_ptr + WIDTH)
    value = tl.load(qkv_ptr + 2 * WIDTH)
    tl.store(k_ptr + (row * length + position) * WIDTH + d, key)
    tl.store(v_ptr + (row * length + position) * WIDTH + d, value)

    running_max = tl.sum(query * key.to(tl.float32))
    denominator = tl.full([], 1, tl.float32)
    y = value.to(tl.float32)
    start = 0
    while start < position:
        block_max, block_sum, block_y = _block_softmax(query, keys, values, start + t < position)
        start += BLOCK
        slots = _cache_slots(indirection_ptr, row, start + t, length, start + t < position * has_indirection)
        keys, values = _load_kv(k_ptr, v_ptr, slots, d, start + t < position, WIDTH)
        new_max = tl.maximum(running_max, block_max)
        old_scale, new_scale = tl.exp(running_max - new_max), tl.exp(block_max - new_max)
        denominator = denominator * old_scale + block_sum * new_scale
        y = y * old_scale + block_y * new_scale
        running_max = new_max
    tl.store(y_ptr + row * WIDTH + d, y / denominator)


@triton.jit
def cross_attention_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, partials_ptr: tl.tensor, frames: tl.int32, splits: tl.int32,
    group: tl.int32, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """One program per row, head and block of frames. Without the split, most of the GPU would be idle."""
    program = tl.program_id(0).to(tl.int64)
    row = program // splits // (WIDTH // HEAD_DIM)
    d = program // splits % (WIDTH // HEAD_DIM) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    t = program % splits * BLOCK + tl.arange(0, BLOCK)
    keys, values = _load_kv(k_ptr, v_ptr, row // group * frames + t, d, t < frames, WIDTH)
    pdl_wait(USE_PDL)
    query = tl.load(q_ptr + row * WIDTH + d).to(tl.float32) * HEAD_DIM**-0.5
    max_score, total, y = _block_softmax(query, keys, values, t < frames)
    partials_ptr += program * (HEAD_DIM + 2)
    tl.store(partials_ptr + tl.arange(0, HEAD_DIM), y)
    tl.store(partials_ptr + HEAD_DIM, max_score)
    tl.store(partials_ptr + HEAD_DIM + 1, total)


@triton.jit
def merge_splits_kernel(
    partials_ptr: tl.tensor, y_ptr: tl.tensor, splits: tl.int32, MAX_SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr,
    USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    mask, d = tl.arange(0, MAX_SPLITS) < splits, tl.arange(0, HEAD_DIM)
    partials_ptr += (program * splits + tl.arange(0, MAX_SPLITS)) * (HEAD_DIM + 2)
    pdl_wait(USE_PDL)
    max_score = tl.load(partials_ptr + HEAD_DIM, mask=mask, other=-float("inf"))
    total = tl.load(partials_ptr + HEAD_DIM + 1, mask=mask, other=0)
    ys = tl.load(partials_ptr[:, None] + d[None, :], mask=mask[:, None], other=0)
    scale = tl.exp(max_score - tl.max(max_score))
    tl.store(y_ptr + program * HEAD_DIM + d, tl.sum(ys * scale[:, None], 0) / tl.sum(total * scale))


def _aligned(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(index for index, tensor in enumerate(tensors) if tensor.data_ptr() % 16 == 0)


def self_attention_decode(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, indirection: Tensor | None, use_pdl: bool
) -> tuple[Tensor, list[Launch]]:
    rows, length, width = keys.shape
    y, use_pdl = qkv.new_empty(rows, width), use_pdl and supports_pdl(qkv.device)
    tensors = (qkv, keys, values, y, position, position if indirection is None else indirection)
    scalars, constants = (length, int(indirection is not None)), (width, width // heads, use_pdl)
    aligned = _aligned(qkv, keys, values)
    return y, [Launch(self_attention_kernel, rows * heads, tensors, scalars, constants, 8, aligned, use_pdl)]


def cross_attention_decode(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, use_pdl: bool
) -> tuple[Tensor, list[Launch]]:
    use_pdl = use_pdl and supports_pdl(query.device)
    (rows, width), (clips, frames, _) = query.shape, keys.shape
    head_dim, splits = width // heads, cdiv(frames, BLOCK.value)
    y, partials = torch.empty_like(query), query.new_empty((rows * heads * splits, head_dim + 2), dtype=torch.float32)
    tensors, scalars = (query, keys, values, partials), (frames, splits, rows // clips)
    constants, aligned = (width, head_dim, use_pdl), _aligned(query, keys, values)
    attend = Launch(cross_attention_kernel, len(partials), tensors, scalars, constants, 4, aligned, use_pdl)
    constants = (triton.next_power_of_2(splits), head_dim, use_pdl)
    return y, [attend, Launch(merge_splits_kernel, rows * heads, (partials, y), (splits,), constants, 1, (), use_pdl)]
