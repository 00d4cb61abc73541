"""The rules and the greedy choice in two launches, where the specification takes about thirty.

The first sums up each block of logits, for text and for timestamps apart. The second joins the blocks and decides.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch
from . import reference

BLOCK = tl.constexpr(512)
AFTER_TEXT = tl.constexpr(reference.AFTER_TEXT)
SEGMENT_ENDED = tl.constexpr(reference.SEGMENT_ENDED)
SEGMENT_BEGUN = tl.constexpr(reference.SEGMENT_BEGUN)


@triton.jit
def _summary(logits: tl.tensor, tokens: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The largest, the first token that has it, and Σ count · exp(logit − largest). NaN is largest, as in argmax."""
    ranks = tl.where(logits != logits, float("inf"), logits)
    best = tl.max(ranks)
    total = tl.sum(tl.where(logits == -float("inf"), 0.0, counts * tl.exp(logits - best)))
    return best, tl.min(tl.where(ranks == best, tokens, float("inf"))), total


@triton.jit
def blocks_kernel(
    LOGITS: tl.tensor, BARRED: tl.tensor, TIMED: tl.tensor, STATE: tl.tensor, LAST_TIME: tl.tensor,
    POSITION: tl.tensor, PARTS: tl.tensor, count: tl.int32, first_time: tl.int32, text_blocks: tl.int32,
    blocks: tl.int32, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """The timestamps start a block of their own. Tokens are kept as floats, which hold them exactly."""
    program = tl.program_id(0).to(tl.int64)
    row, block = program // blocks, program % blocks
    is_text = block < text_blocks
    tokens = tl.where(is_text, block * BLOCK, first_time + (block - text_blocks) * BLOCK) + tl.arange(0, BLOCK)
    live = tokens < tl.where(is_text, first_time, count)
    state = tl.load(STATE + row)
    logits = tl.load(LOGITS + row * count + tokens, mask=live, other=0).to(tl.float32)
    earliest = tl.load(LAST_TIME + row) + tl.where(state == SEGMENT_ENDED, 0, 1)
    early = (tokens >= first_time) & (tokens < earliest) & (tl.load(TIMED) != 0)
    barred = tl.load(BARRED + state * count + tokens, mask=live, other=1) != 0
    best, token, total = _summary(tl.where(barred | early, -float("inf"), logits), tokens.to(tl.float32), 1.0)
    tl.store(PARTS + 3 * program, best)
    tl.store(PARTS + 3 * program + 1, token)
    tl.store(PARTS + 3 * program + 2, total)
    if program == 0:  # here, as every program of the next launch reads it
        tl.store(POSITION, tl.load(POSITION) + 1)


@triton.jit
def choice_kernel(
    PARTS: tl.tensor, TIMED: tl.tensor, STATE: tl.tensor, LAST_TIME: tl.tensor, LAST: tl.tensor, POSITION: tl.tensor,
    TOKENS: tl.tensor, SUMS: tl.tensor, first_time: tl.int32, text_blocks: tl.int32, blocks: tl.int32,
    length: tl.int32, end: tl.int32, MOST: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, MOST)
    PARTS += 3 * (row * blocks + block)
    bests = tl.load(PARTS, mask=block < blocks, other=-float("inf"))
    tokens = tl.load(PARTS + 1, mask=block < blocks, other=0)
    totals = tl.load(PARTS + 2, mask=block < blocks, other=0)
    state, ended, so_far = tl.load(STATE + row), tl.load(LAST + row) == end, tl.load(SUMS + row)
    times = tl.where(block < text_blocks, -float("inf"), bests)
    latest, _, together = _summary(times, tokens, totals)
    due = latest + tl.log(together) > tl.max(tl.where(block < text_blocks, bests, -float("inf")))
    _, found, total = _summary(tl.where(due & (tl.load(TIMED) != 0), times, bests), tokens, totals)
    token = tl.where(ended, end, found.to(tl.int64))

    tl.debug_barrier()  # every thread has read what is now written
    tl.store(SUMS + row, so_far - tl.where(ended, 0.0, tl.where(total > 0, tl.log(total), float("nan"))))
    timestamp = tl.where(state == AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN)
    tl.store(STATE + row, tl.where(token < first_time, AFTER_TEXT, timestamp))
    tl.store(LAST_TIME + row, token, mask=token >= first_time)
    tl.store(LAST + row, token)
    tl.store(TOKENS + row * length + tl.load(POSITION), token)


def plan(logits: Tensor, rules: reference.Rules, lines: reference.Lines) -> list[Launch]:
    (rows, count), first = logits.shape, rules.first_time
    text_blocks = triton.cdiv(first, BLOCK.value)
    blocks = text_blocks + triton.cdiv(count - first, BLOCK.value)
    parts = logits.new_empty((rows * blocks, 3), dtype=torch.float32)
    shared = (rules.timed.view(torch.int8), rules.state, rules.last_time)
    reading = (logits, rules.barred.view(torch.int8), *shared, lines.position, parts)
    deciding = (parts, *shared, lines.last, lines.position, lines.tokens, lines.sums)
    sizes = (first, text_blocks, blocks, lines.tokens.shape[1], lines.end)
    return [
        Launch(blocks_kernel, rows * blocks, reading, (count, first, text_blocks, blocks), (), 4),
        Launch(choice_kernel, rows, deciding, sizes, (triton.next_power_of_2(blocks),), 1),
    ]
