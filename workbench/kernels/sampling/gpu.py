"""The logit filters and greedy sampling in two launches, where the reference takes about thirty.

The first reduces each block of logits to its max, argmax and sum of exponentials. The second merges the blocks, picks
the token and updates the decode state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch
from . import reference

BLOCK = tl.constexpr(512)
AFTER_TEXT = tl.constexpr(reference.AFTER_TEXT)
SEGMENT_ENDED = tl.constexpr(reference.SEGMENT_ENDED)
SEGMENT_BEGUN = tl.constexpr(reference.SEGMENT_BEGUN)


@triton.jit
def _softmax_stats(logits: tl.tensor, tokens: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """The max, the first token that has it, and Σ count · exp(logit − max). NaN counts as largest, as in argmax."""
    ranks = tl.where(logits != logits, float("inf"), logits)
    best = tl.max(ranks)
    total = tl.sum(tl.where(logits == -float("inf"), 0.0, counts * tl.exp(logits - best)))
    return best, tl.min(tl.where(ranks == best, tokens, float("inf"))), total


@triton.jit
def reduce_blocks_kernel(
    logits_ptr: tl.tensor, suppress_ptr: tl.tensor, use_timestamps_ptr: tl.tensor, phase_ptr: tl.tensor,
    last_timestamp_ptr: tl.tensor, position_ptr: tl.tensor, partials_ptr: tl.tensor, vocabulary: tl.int32,
    timestamp_begin: tl.int32, text_blocks: tl.int32, blocks: tl.int32, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """No block mixes text and timestamps. Token ids are stored as float32, which represents them exactly."""
    program = tl.program_id(0).to(tl.int64)
    row, block = program // blocks, program % blocks
    is_text = block < text_blocks
    tokens = tl.where(is_text, block * BLOCK, timestamp_begin + (block - text_blocks) * BLOCK) + tl.arange(0, BLOCK)
    mask = tokens < tl.where(is_text, timestamp_begin, vocabulary)
    phase = tl.load(phase_ptr + row)
    logits = tl.load(logits_ptr + row * vocabulary + tokens, mask=mask, other=0).to(tl.float32)
    earliest = tl.load(last_timestamp_ptr + row) + tl.where(phase == SEGMENT_ENDED, 0, 1)
    too_early = (tokens >= timestamp_begin) & (tokens < earliest) & (tl.load(use_timestamps_ptr) != 0)
    suppress_mask = tl.load(suppress_ptr + phase * vocabulary + tokens, mask=mask, other=1) != 0
    filtered = tl.where(suppress_mask | too_early, -float("inf"), logits)
    best, token, total = _softmax_stats(filtered, tokens.to(tl.float32), 1.0)
    tl.store(partials_ptr + 3 * program, best)
    tl.store(partials_ptr + 3 * program + 1, token)
    tl.store(partials_ptr + 3 * program + 2, total)
    if program == 0:  # advanced here, because every program of the next launch reads it
        tl.store(position_ptr, tl.load(position_ptr) + 1)


@triton.jit
def select_token_kernel(
    partials_ptr: tl.tensor, use_timestamps_ptr: tl.tensor, phase_ptr: tl.tensor, last_timestamp_ptr: tl.tensor,
    last_token_ptr: tl.tensor, position_ptr: tl.tensor, tokens_ptr: tl.tensor, sums_ptr: tl.tensor,
    timestamp_begin: tl.int32, text_blocks: tl.int32, blocks: tl.int32, length: tl.int32, eot: tl.int32,
    MAX_BLOCKS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_BLOCKS)
    partials_ptr += 3 * (row * blocks + block)
    maxima = tl.load(partials_ptr, mask=block < blocks, other=-float("inf"))
    tokens = tl.load(partials_ptr + 1, mask=block < blocks, other=0)
    totals = tl.load(partials_ptr + 2, mask=block < blocks, other=0)
    phase, finished = tl.load(phase_ptr + row), tl.load(last_token_ptr + row) == eot
    sum_logprobs = tl.load(sums_ptr + row)
    times = tl.where(block < text_blocks, -float("inf"), maxima)
    timestamp_max, _, timestamp_sum = _softmax_stats(times, tokens, totals)
    text_max = tl.max(tl.where(block < text_blocks, maxima, -float("inf")))
    force_timestamp = (timestamp_max + tl.log(timestamp_sum) > text_max) & (tl.load(use_timestamps_ptr) != 0)
    _, found, total = _softmax_stats(tl.where(force_timestamp, times, maxima), tokens, totals)
    token = tl.where(finished, eot, found.to(tl.int64))

    tl.debug_barrier()  # all threads must finish reading the state before it is overwritten
    tl.store(sums_ptr + row, sum_logprobs - tl.where(finished, 0.0, tl.where(total > 0, tl.log(total), float("nan"))))
    timestamp = tl.where(phase == AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN)
    tl.store(phase_ptr + row, tl.where(token < timestamp_begin, AFTER_TEXT, timestamp))
    tl.store(last_timestamp_ptr + row, token, mask=token >= timestamp_begin)
    tl.store(last_token_ptr + row, token)
    tl.store(tokens_ptr + row * length + tl.load(position_ptr), token)


def make_launches(logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState) -> list[Launch]:
    (rows, count), first = logits.shape, filters.timestamp_begin
    text_blocks = cdiv(first, BLOCK.value)
    blocks = text_blocks + cdiv(count - first, BLOCK.value)
    partials = logits.new_empty((rows * blocks, 3), dtype=torch.float32)
    shared = (filters.use_timestamps.view(torch.int8), filters.phase, filters.last_timestamp)
    reduce_tensors = (logits, filters.suppress_mask.view(torch.int8), *shared, state.position, partials)
    select_tensors = (partials, *shared, state.last_token, state.position, state.tokens, state.sum_logprobs)
    sizes = (first, text_blocks, blocks, state.tokens.shape[1], state.eot)
    return [
        Launch(reduce_blocks_kernel, rows * blocks, reduce_tensors, (count, first, text_blocks, blocks), (), 4),
        Launch(select_token_kernel, rows, select_tensors, sizes, (triton.next_power_of_2(blocks),), 1),
    ]
