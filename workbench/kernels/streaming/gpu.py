"""A stream's last inputs and its KV cache, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch, card_of, supports_pdl
from .._common.triton_utils import pdl_wait
from . import reference

SOURCE, TARGET, POSITION, COUNT = map(
    tl.constexpr, (reference.SOURCE, reference.TARGET, reference.POSITION, reference.COUNT)
)
_BLOCK = 1024  # values that a program of `extend_kernel` copies
_QUERIES = 16  # the fewest rows that tensor cores take


@triton.jit
def extend_kernel(
    x_ptr: tl.tensor, state_ptr: tl.tensor, y_ptr: tl.tensor, rows_ptr: tl.tensor,
    pitch: tl.int32, length: tl.int32, history: tl.int32, period: tl.int32, size: tl.int32, blocks: tl.int32,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A row's time steps and channels are one axis here. Sizes count vectors of WIDTH values, so loads are aligned."""
    row = (tl.program_id(0) // blocks).to(tl.int64)
    i = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(USE_PDL)
    source, target = tl.load(rows_ptr + 4 * row + SOURCE), tl.load(rows_ptr + 4 * row + TARGET)
    count, held = tl.load(rows_ptr + 4 * row + COUNT).to(tl.int32) * period * WIDTH, history * WIDTH
    old = tl.load(state_ptr + source * held + i, mask=i < held)
    new = tl.load(x_ptr + (row * pitch * WIDTH - held) + i, mask=(i >= held) & (i < held + length * WIDTH))
    joined = tl.where(i < held, old, new)
    tl.store(y_ptr + row * size * WIDTH + i, joined, mask=i < size * WIDTH)
    tl.store(state_ptr + (target * held - count) + i, joined, mask=(i >= count) & (i < count + held))


def extend_launch(x: Tensor, state: Tensor, rows: Tensor, rate: int, y: Tensor) -> Launch:
    (batch, channels, length), history, use_pdl = x.shape, state.shape[1], supports_pdl(x.device)
    width = 1 if channels % 8 or x.stride(0) % 8 or x.data_ptr() % 16 else 8
    vectors, blocks = channels // width, cdiv((history + length) * channels, _BLOCK)
    sizes = x.stride(0) // width, *(steps * vectors for steps in (length, history, rate, y.shape[2])), blocks
    aligned = (0, 1, 2) if width > 1 else ()
    return Launch(
        extend_kernel, batch * blocks, (x, state, y, rows), sizes, (width, _BLOCK, use_pdl), 4, aligned, use_pdl
    )


def extend(x: Tensor, state: Tensor, rows: Tensor, rate: int, y: Tensor) -> None:
    extend_launch(x, state, rows, rate, y).run()


@triton.jit
def _add_keys(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, seen: tl.tensor, scale: tl.tensor,
    largest: tl.tensor, total: tl.tensor, y: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Add a block of keys to a running softmax. `seen` [queries, keys] is the mask."""
    scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee") * scale
    scores = tl.where(seen, scores, -float("inf"))
    raised = tl.maximum(largest, tl.max(scores, 1))
    weights, decay = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
    y = tl.dot(weights.to(query.dtype), values.to(query.dtype), y * decay[:, None], input_precision="ieee")
    return raised, total * decay + tl.sum(weights, 1), y


@triton.jit
def attend_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor, cache_ptr: tl.tensor, y_ptr: tl.tensor,
    rows_ptr: tl.tensor, query_row: tl.int32, query_head: tl.int32, query_step: tl.int32, key_row: tl.int32,
    key_head: tl.int32, key_step: tl.int32, value_row: tl.int32, value_head: tl.int32, value_step: tl.int32,
    heads: tl.int32, group: tl.int32, steps: tl.int32, capacity: tl.int32, rate: tl.int32, delay: tl.int32,
    window: tl.int32, scale: tl.float32, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, QUERIES: tl.constexpr,
    KEYS: tl.constexpr, WIDENED: tl.constexpr, USE_PDL: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one head of a few queries. It reads earlier keys from the cache, and new ones directly."""
    blocks = tl.cdiv(steps, QUERIES)
    first, head = tl.program_id(0) % blocks * QUERIES, tl.program_id(0) // blocks % heads
    row, shared = (tl.program_id(0) // blocks // heads).to(tl.int64), head // group
    step, k = first + tl.arange(0, QUERIES), tl.arange(0, BLOCK_D)[None, :]
    pdl_wait(USE_PDL)
    time, stream = tl.load(rows_ptr + 4 * row + POSITION) * rate, tl.load(rows_ptr + 4 * row + TARGET) // 2
    in_clip, place = tl.minimum(time - delay, window).to(tl.int32), (time % capacity).to(tl.int32)
    keys_ptr = cache_ptr + (stream * 2 * (heads // group) + shared) * capacity * SIZE + k
    values_ptr = keys_ptr + (heads // group) * capacity * SIZE
    live = (step < steps)[:, None] & (k < SIZE)
    query = tl.load(query_ptr + row * query_row + head * query_head + step[:, None] * query_step + k, live, 0.0)
    if WIDENED:
        query = query.to(tl.float32)
    largest, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    y = tl.zeros([QUERIES, BLOCK_D], tl.float32)

    for start in range(-tl.minimum(in_clip, window - 1 - first), 0, KEYS):  # counted from this call's first step
        old = start + tl.arange(0, KEYS)
        at, exists = tl.where(place + old < 0, place + old + capacity, place + old)[:, None] * SIZE, old < 0
        keys = tl.load(keys_ptr + at, exists[:, None] & (k < SIZE), 0.0)
        values = tl.load(values_ptr + at, exists[:, None] & (k < SIZE), 0.0)
        in_window = exists[None, :] & (step[:, None] - old[None, :] < window)
        largest, total, y = _add_keys(query, keys, values, in_window, scale, largest, total, y)

    for start in range(0, first + 1, QUERIES):
        new = start + tl.arange(0, QUERIES)
        given = ((new < steps) & (in_clip + new >= 0))[:, None] & (k < SIZE)
        new_keys = tl.load(key_ptr + row * key_row + shared * key_head + new[:, None] * key_step + k, given, 0.0)
        new_values = tl.load(
            value_ptr + row * value_row + shared * value_head + new[:, None] * value_step + k, given, 0.0
        )
        distance = step[:, None] - new[None, :]
        seen = (distance >= 0) & (distance < window) & ((in_clip + new >= 0)[None, :] | (distance == 0))
        largest, total, y = _add_keys(query, new_keys, new_values, seen, scale, largest, total, y)
        if start == first and head % group == 0:
            tl.store(keys_ptr + (place + new[:, None]) % capacity * SIZE, new_keys, live)
            tl.store(values_ptr + (place + new[:, None]) % capacity * SIZE, new_values, live)

    tl.store(y_ptr + ((row * steps + step[:, None]) * heads + head) * SIZE + k, y / total[:, None], live)


def attend_launch(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, rows: Tensor, rate: int, delay: int, window: int,
    scale: float, y: Tensor,
) -> Launch:  # fmt: skip
    (batch, heads, steps, size), use_pdl = query.shape, supports_pdl(query.device)
    strides = [stride for x in (query, key, value) for stride in x.stride()[:3]]
    scalars = *strides, heads, heads // key.shape[1], steps, cache.shape[3], rate, delay, window, scale
    block_d = max(triton.next_power_of_2(size), 16)
    # Triton's interpreter cannot multiply bfloat16. A block of keys and one of values take half of the shared memory.
    widened = query.dtype == torch.bfloat16 and runtime.interpreting()
    keys = max(min(card_of(query.device).shared_bytes // (8 * block_d * query.itemsize), 128), 16)
    constants = size, block_d, _QUERIES, 1 << keys.bit_length() - 1, widened, use_pdl
    tensors, grid = (query, key, value, cache, y, rows), batch * heads * cdiv(steps, _QUERIES)
    return Launch(attend_kernel, grid, tensors, scalars, constants, 4, (3, 4), use_pdl, stages=2)


def attend(*arguments: object) -> None:
    attend_launch(*arguments).run()  # type: ignore[arg-type]
