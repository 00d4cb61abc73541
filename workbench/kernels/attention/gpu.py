"""Decode attention in Triton: online softmax for self-attention, and split-K (flash-decoding) for cross-attention.

The KV cache, the position and the cache indirection were written by earlier steps. So with programmatic dependent
launch, the kernels start to load them while the query is still being computed.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch, placeholder, supports_pdl
from .._common.triton_utils import pdl_wait


def self_attention_tile(rows: int) -> tuple[int, int]:
    """Return the keys per block, and the warps.

    With few rows, a program must hide its own latency. With many, programs should be cheap.
    """
    return (64, 4) if rows <= 16 else (64, 2) if rows <= 64 else (32, 1)


def cross_attention_tile(clips: int, group: int, dtype: torch.dtype, device: torch.device) -> tuple[int, int, int]:
    """Return the keys per block, queries per program, and warps.

    The sizes come from a sweep on an H100, where all the queries of a clip go through one tensor-core matmul.
    """
    if dtype == torch.float32 or not supports_pdl(device):
        return 128, 1, 4
    return 128 if clips == 1 else 256, 16 if group > 1 else 1, 4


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
    """Return the maximum score m of one block of keys, Σ exp(score − m), and Σ exp(score − m) · value."""
    scores = tl.where(mask, tl.sum(keys.to(tl.float32) * query[None, :], 1), -float("inf"))
    max_score = tl.max(scores)
    weights = tl.exp(scores - max_score)
    return max_score, tl.sum(weights), tl.sum(weights[:, None] * values.to(tl.float32), 0)


@triton.jit
def self_attention_kernel(
    qkv_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, y_ptr: tl.tensor, position_ptr: tl.tensor,
    indirection_ptr: tl.tensor, length: tl.int32, has_indirection: tl.int32, WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Append the new key and value to the cache, and attend up to them. A program is one head of one row."""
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
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, partials_ptr: tl.tensor, active_ptr: tl.tensor,
    frames: tl.int32, splits: tl.int32, group: tl.int32, has_active: tl.int32, WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr, WIDEN: tl.constexpr, USE_PDL: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute a partial softmax for one head, one block of frames, and QUERIES rows of a clip.

    Without the split over frames, most of the GPU would be idle.
    """
    HEADS: tl.constexpr = WIDTH // HEAD_DIM
    program, row_blocks = tl.program_id(0), tl.cdiv(group, QUERIES)
    head, first = program % HEADS, program // HEADS % row_blocks * QUERIES
    split, clip = program // HEADS // row_blocks % splits, (program // HEADS // row_blocks // splits).to(tl.int64)
    d, t = tl.arange(0, HEAD_DIM), split * BLOCK + tl.arange(0, BLOCK)
    end = frames * tl.load(active_ptr + clip, mask=has_active > 0, other=1).to(tl.int32)
    start = clip * frames * WIDTH + head * HEAD_DIM
    keys, values = _load_kv(k_ptr + start, v_ptr + start, t, d, t < end, WIDTH)
    pdl_wait(USE_PDL)
    row = clip * group + first
    q_ptr += row * WIDTH + head * HEAD_DIM
    partials_ptr += ((row * HEADS + head) * splits + split) * (HEAD_DIM + 2)
    if QUERIES == 1:
        query = tl.load(q_ptr + d).to(tl.float32) * HEAD_DIM**-0.5
        max_score, total, y = _block_softmax(query, keys, values, t < frames)
        tl.store(partials_ptr + d, y)
        tl.store(partials_ptr + HEAD_DIM, max_score)
        tl.store(partials_ptr + HEAD_DIM + 1, total)
    else:
        r = tl.arange(0, QUERIES)
        live = first + r < group
        queries = tl.load(q_ptr + r[:, None] * WIDTH + d[None, :], mask=live[:, None], other=0)
        if WIDEN:
            queries, keys, values = queries.to(tl.float32), keys.to(tl.float32), values.to(tl.float32)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * HEAD_DIM**-0.5
        scores = tl.where((t < frames)[None, :], scores, -float("inf"))
        max_scores = tl.max(scores, 1)
        weights = tl.exp(scores - max_scores[:, None])
        ys = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        row_ptrs = partials_ptr + r * HEADS * splits * (HEAD_DIM + 2)
        tl.store(row_ptrs[:, None] + d[None, :], ys, mask=live[:, None])
        tl.store(row_ptrs + HEAD_DIM, max_scores, mask=live)
        tl.store(row_ptrs + HEAD_DIM + 1, tl.sum(weights, 1), mask=live)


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


def self_attention_launches(
    qkv: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, indirection: Tensor | None, use_pdl: bool
) -> tuple[Tensor, list[Launch]]:
    """Return the output [rows, width], and the launches that will fill it."""
    rows, length, width = keys.shape
    y, use_pdl = qkv.new_empty(rows, width), use_pdl and supports_pdl(qkv.device)
    tensors = (qkv, keys, values, y, position, position if indirection is None else indirection)
    block, warps = self_attention_tile(rows)
    scalars, constants = (length, int(indirection is not None)), (width, width // heads, block, use_pdl)
    aligned = _aligned(qkv, keys, values)
    return y, [Launch(self_attention_kernel, rows * heads, tensors, scalars, constants, warps, aligned, use_pdl)]


def cross_attention_launches(
    query: Tensor, keys: Tensor, values: Tensor, heads: int, active: Tensor | None, use_pdl: bool
) -> tuple[Tensor, list[Launch]]:
    """Return the output [rows, width], and the launches that will fill it."""
    use_pdl = use_pdl and supports_pdl(query.device)
    (rows, width), (clips, frames, _) = query.shape, keys.shape
    block, queries, warps = cross_attention_tile(clips, group := rows // clips, query.dtype, query.device)
    head_dim, splits = width // heads, cdiv(frames, block)
    y, partials = torch.empty_like(query), query.new_empty((rows * heads * splits, head_dim + 2), dtype=torch.float32)
    flags = placeholder(query.device, torch.int8) if active is None else active.view(torch.int8)
    tensors, scalars = (query, keys, values, partials, flags), (frames, splits, group, int(active is not None))
    widen = query.dtype == torch.bfloat16 and runtime.interpreting()  # the interpreter's `dot` lacks bfloat16
    constants, aligned = (width, head_dim, block, queries, widen, use_pdl), _aligned(query, keys, values)
    grid = clips * splits * cdiv(group, queries) * heads
    attend = Launch(cross_attention_kernel, grid, tensors, scalars, constants, warps, aligned, use_pdl)
    constants = (triton.next_power_of_2(splits), head_dim, use_pdl)
    return y, [attend, Launch(merge_splits_kernel, rows * heads, (partials, y), (splits,), constants, 1, (), use_pdl)]


def _run(y: Tensor, launches: list[Launch]) -> Tensor:
    for launch in launches:
        launch.run()
    return y


def self_attention_decode(*arguments: Any, **options: Any) -> Tensor:
    return _run(*self_attention_launches(*arguments, **options))


def cross_attention_decode(*arguments: Any, **options: Any) -> Tensor:
    return _run(*cross_attention_launches(*arguments, **options))
