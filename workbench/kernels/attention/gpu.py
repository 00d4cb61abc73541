"""Attention for one new token of each row, in Triton. Softmax is taken in parts, each against its own maximum.

The caches, the position and the origins were written steps ago, so reading them starts before the query is there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch, can_start_early
from .._common.triton_utils import wait_for_inputs

BLOCK = tl.constexpr(128)  # keys at a time


@triton.jit
def _block(
    KEYS: tl.tensor, VALUES: tl.tensor, slots: tl.tensor, d: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    at = slots[:, None] * WIDTH + d[None, :]
    return tl.load(KEYS + at, mask=live[:, None], other=0), tl.load(VALUES + at, mask=live[:, None], other=0)


@triton.jit
def _slots(ORIGIN: tl.tensor, row: tl.tensor, t: tl.tensor, length: tl.tensor, moved: tl.tensor) -> tl.tensor:
    return tl.where(moved, tl.load(ORIGIN + row * length + t, mask=moved, other=0), row) * length + t


@triton.jit
def _part(query: tl.tensor, keys: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The largest score of a block, the sum of the weights against it, and the sum of the weighted values."""
    scores = tl.where(live, tl.sum(keys.to(tl.float32) * query[None, :], 1), -float("inf"))
    best = tl.max(scores)
    weights = tl.exp(scores - best)
    return best, tl.sum(weights), tl.sum(weights[:, None] * values.to(tl.float32), 0)


@triton.jit
def past_kernel(
    NEW: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, Y: tl.tensor, POSITION: tl.tensor, ORIGIN: tl.tensor,
    length: tl.int32, traded: tl.int32,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, EARLY: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each row and head. No slot beyond the position is read. `traded` is 1 if ORIGIN is given."""
    row = (tl.program_id(0) // (WIDTH // HEAD)).to(tl.int64)
    d = tl.program_id(0) % (WIDTH // HEAD) * HEAD + tl.arange(0, HEAD)
    position = tl.load(POSITION)
    t = tl.arange(0, BLOCK)
    slots = _slots(ORIGIN, row, t, length, t < position * traded)
    keys, values = _block(KEYS, VALUES, slots, d, t < position, WIDTH)
    wait_for_inputs(EARLY)
    NEW += row * 3 * WIDTH + d
    query = tl.load(NEW).to(tl.float32) * HEAD**-0.5
    key = tl.load(NEW + WIDTH)
    value = tl.load(NEW + 2 * WIDTH)
    tl.store(KEYS + (row * length + position) * WIDTH + d, key)
    tl.store(VALUES + (row * length + position) * WIDTH + d, value)

    best = tl.sum(query * key.to(tl.float32))
    total = tl.full([], 1, tl.float32)
    y = value.to(tl.float32)
    start = 0
    while start < position:
        top, weight, part = _part(query, keys, values, start + t < position)
        start += BLOCK
        slots = _slots(ORIGIN, row, start + t, length, start + t < position * traded)
        keys, values = _block(KEYS, VALUES, slots, d, start + t < position, WIDTH)
        higher = tl.maximum(best, top)
        old, new = tl.exp(best - higher), tl.exp(top - higher)
        total = total * old + weight * new
        y = y * old + part * new
        best = higher
    tl.store(Y + row * WIDTH + d, y / total)


@triton.jit
def audio_kernel(
    QUERY: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, PARTS: tl.tensor,
    frames: tl.int32, parts: tl.int32, group: tl.int32,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, EARLY: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each row, head and block of frames: a head alone would leave most of the card idle."""
    program = tl.program_id(0).to(tl.int64)
    row = program // parts // (WIDTH // HEAD)
    d = program // parts % (WIDTH // HEAD) * HEAD + tl.arange(0, HEAD)
    t = program % parts * BLOCK + tl.arange(0, BLOCK)
    keys, values = _block(KEYS, VALUES, row // group * frames + t, d, t < frames, WIDTH)
    wait_for_inputs(EARLY)
    query = tl.load(QUERY + row * WIDTH + d).to(tl.float32) * HEAD**-0.5
    best, total, y = _part(query, keys, values, t < frames)
    PARTS += program * (HEAD + 2)
    tl.store(PARTS + tl.arange(0, HEAD), y)
    tl.store(PARTS + HEAD, best)
    tl.store(PARTS + HEAD + 1, total)


@triton.jit
def join_kernel(
    PARTS: tl.tensor, Y: tl.tensor, parts: tl.int32,
    MOST: tl.constexpr, HEAD: tl.constexpr, EARLY: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    live, d = tl.arange(0, MOST) < parts, tl.arange(0, HEAD)
    PARTS += (program * parts + tl.arange(0, MOST)) * (HEAD + 2)
    wait_for_inputs(EARLY)
    best = tl.load(PARTS + HEAD, mask=live, other=-float("inf"))
    total = tl.load(PARTS + HEAD + 1, mask=live, other=0)
    ys = tl.load(PARTS[:, None] + d[None, :], mask=live[:, None], other=0)
    scale = tl.exp(best - tl.max(best))
    tl.store(Y + program * HEAD + d, tl.sum(ys * scale[:, None], 0) / tl.sum(total * scale))


def _aligned(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(index for index, tensor in enumerate(tensors) if tensor.data_ptr() % 16 == 0)


def plan_past(
    new: Tensor, keys: Tensor, values: Tensor, heads: int, position: Tensor, origin: Tensor | None, settled: bool
) -> tuple[Tensor, list[Launch]]:
    rows, length, width = keys.shape
    y, early = new.new_empty(rows, width), settled and can_start_early(new.device)
    tensors = (new, keys, values, y, position, position if origin is None else origin)
    integers, constants = (length, int(origin is not None)), (width, width // heads, early)
    return y, [Launch(past_kernel, rows * heads, tensors, integers, constants, 8, _aligned(new, keys, values), early)]


def plan_audio(query: Tensor, keys: Tensor, values: Tensor, heads: int, settled: bool) -> tuple[Tensor, list[Launch]]:
    early = settled and can_start_early(query.device)
    (rows, width), (clips, frames, _) = query.shape, keys.shape
    head, parts = width // heads, -(-frames // BLOCK.value)
    y, partial = torch.empty_like(query), query.new_empty((rows * heads * parts, head + 2), dtype=torch.float32)
    tensors, integers = (query, keys, values, partial), (frames, parts, rows // clips)
    return y, [
        Launch(
            audio_kernel, len(partial), tensors, integers, (width, head, early), 4, _aligned(query, keys, values), early
        ),
        Launch(
            join_kernel,
            rows * heads,
            (partial, y),
            (parts,),
            (triton.next_power_of_2(parts), head, early),
            1,
            (),
            early,
        ),
    ]
