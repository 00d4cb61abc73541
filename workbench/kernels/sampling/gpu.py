"""The logit filters with greedy sampling or beam search, in two launches, where the reference takes about thirty.

The first reduces each block of logits to its max, argmax and sum of exponentials. The second merges the blocks, picks
the tokens and updates the decode state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import runtime
from .._common import cdiv
from .._common.launch import Launch
from . import reference

BLOCK = tl.constexpr(512)
AFTER_TEXT = tl.constexpr(reference.AFTER_TEXT)
SEGMENT_ENDED = tl.constexpr(reference.SEGMENT_ENDED)
SEGMENT_BEGUN = tl.constexpr(reference.SEGMENT_BEGUN)


@triton.jit
def _softmax_stats(logits: tl.tensor, tokens: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Return the max, the first token that has it, and Σ count · exp(logit − max). NaN is largest, as in argmax."""
    ranks = tl.where(logits != logits, float("inf"), logits)
    best = tl.max(ranks)
    total = tl.sum(tl.where(logits == -float("inf"), 0.0, counts * tl.exp(logits - best)))
    return best, tl.min(tl.where(ranks == best, tokens, float("inf"))), total


@triton.jit
def _logsumexp(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    largest = tl.maximum(tl.max(x, AXIS), -3e38)  # so that a row of −∞ gives −∞
    return largest + tl.log(tl.sum(tl.exp(x - tl.expand_dims(largest, AXIS)), AXIS))


@triton.jit
def _tokens_of(block: tl.tensor, vocabulary: tl.tensor, timestamp_begin: tl.tensor, text_blocks: tl.tensor) -> tl.tuple:
    """Return a block's token ids, and a mask of those that exist. No block mixes text and timestamps."""
    is_text = block < text_blocks
    tokens = tl.where(is_text, block * BLOCK, timestamp_begin + (block - text_blocks) * BLOCK) + tl.arange(0, BLOCK)
    return tokens, tokens < tl.where(is_text, timestamp_begin, vocabulary)


@triton.jit
def _filter(
    logits: tl.tensor, tokens: tl.tensor, mask: tl.tensor, suppress_ptr: tl.tensor, use_timestamps: tl.tensor,
    phase: tl.tensor, last_timestamp: tl.tensor, vocabulary: tl.tensor, timestamp_begin: tl.tensor,
) -> tl.tensor:  # fmt: skip
    earliest = last_timestamp + tl.where(phase == SEGMENT_ENDED, 0, 1)
    too_early = (tokens >= timestamp_begin) & (tokens < earliest) & use_timestamps
    suppress_mask = tl.load(suppress_ptr + phase * vocabulary + tokens, mask=mask, other=1) != 0
    return tl.where(suppress_mask | too_early, -float("inf"), logits)


@triton.jit
def _next_phase(phase: tl.tensor, token: tl.tensor, timestamp_begin: tl.tensor) -> tl.tensor:
    return tl.where(token < timestamp_begin, AFTER_TEXT, tl.where(phase == AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN))


@triton.jit
def reduce_blocks_kernel(
    logits_ptr: tl.tensor, suppress_ptr: tl.tensor, use_timestamps_ptr: tl.tensor, phase_ptr: tl.tensor,
    last_timestamp_ptr: tl.tensor, position_ptr: tl.tensor, partials_ptr: tl.tensor, vocabulary: tl.int32,
    timestamp_begin: tl.int32, text_blocks: tl.int32, blocks: tl.int32, left_out: tl.int32,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Filter one block of one row's logits, and store its max, argmax and sum of exponentials.

    Token ids are stored as float32, which is exact. `left_out` is a token to exclude: EOT in beam search, or else −1.
    """
    program = tl.program_id(0).to(tl.int64)
    row, block = program // blocks, program % blocks
    tokens, mask = _tokens_of(block, vocabulary, timestamp_begin, text_blocks)
    logits = tl.load(logits_ptr + row * vocabulary + tokens, mask=mask, other=-float("inf")).to(tl.float32)
    state = tl.load(use_timestamps_ptr) != 0, tl.load(phase_ptr + row), tl.load(last_timestamp_ptr + row)
    filtered = _filter(
        logits, tokens, mask & (tokens != left_out), suppress_ptr, state[0], state[1], state[2], vocabulary,
        timestamp_begin,
    )  # fmt: skip
    best, token, total = _softmax_stats(filtered, tokens.to(tl.float32), 1.0)
    tl.store(partials_ptr + 4 * program, best)
    tl.store(partials_ptr + 4 * program + 1, token)
    tl.store(partials_ptr + 4 * program + 2, total)
    if left_out >= 0:
        tl.store(partials_ptr + 4 * program + 3, _logsumexp(logits, 0))
    if program == 0:  # advance the position here, because every program of the next launch reads it
        tl.store(position_ptr, tl.load(position_ptr) + 1)


@triton.jit
def select_token_kernel(
    partials_ptr: tl.tensor, use_timestamps_ptr: tl.tensor, phase_ptr: tl.tensor, last_timestamp_ptr: tl.tensor,
    last_token_ptr: tl.tensor, sums_ptr: tl.tensor, timestamp_begin: tl.int32, text_blocks: tl.int32, blocks: tl.int32,
    eot: tl.int32, MAX_BLOCKS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_BLOCKS)
    partials_ptr += 4 * (row * blocks + block)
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
    tl.store(phase_ptr + row, _next_phase(phase, token, timestamp_begin))
    tl.store(last_timestamp_ptr + row, token, mask=token >= timestamp_begin)
    tl.store(last_token_ptr + row, token)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Return the one value where `chosen` holds."""
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def select_beams_kernel(
    logits_ptr: tl.tensor, suppress_ptr: tl.tensor, use_timestamps_ptr: tl.tensor, phase_ptr: tl.tensor,
    last_timestamp_ptr: tl.tensor, position_ptr: tl.tensor, partials_ptr: tl.tensor, last_token_ptr: tl.tensor,
    sums_ptr: tl.tensor, indirection_ptr: tl.tensor, log_ptr: tl.tensor, vocabulary: tl.int32,
    timestamp_begin: tl.int32, text_blocks: tl.int32, blocks: tl.int32, eot: tl.int32, beams: tl.int32,
    length: tl.int32, renormalise: tl.int32, MAX_BEAMS: tl.constexpr, MAX_BLOCKS: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Choose one clip's next beams, and update their decode state.

    For each new beam, it picks the best token of the best block, then rereads that block to find its next best token.
    """
    first = tl.program_id(0).to(tl.int64) * beams
    beam = tl.arange(0, MAX_BEAMS)
    block = tl.arange(0, MAX_BLOCKS)[None, :]
    row, live = first + beam, beam < beams
    mask, is_text = live[:, None] & (block < blocks), block < text_blocks
    partials_ptr += 4 * (row[:, None] * blocks + block)
    maxima = tl.load(partials_ptr, mask=mask, other=-float("inf"))
    best_tokens = tl.load(partials_ptr + 1, mask=mask, other=0)
    masses = maxima + tl.log(tl.load(partials_ptr + 2, mask=mask, other=0))
    unfiltered = _logsumexp(tl.load(partials_ptr + 3, mask=mask, other=-float("inf")), 1)
    use_timestamps, phase = tl.load(use_timestamps_ptr) != 0, tl.load(phase_ptr + row, mask=live, other=0)
    last_timestamp = tl.load(last_timestamp_ptr + row, mask=live, other=0)
    sums = tl.load(sums_ptr + row, mask=live, other=0)
    may_end = live & (tl.load(suppress_ptr + phase * vocabulary + eot) == 0)
    end = tl.load(logits_ptr + row * vocabulary + eot, mask=may_end, other=-float("inf")).to(tl.float32)

    text_max = tl.maximum(tl.max(tl.where(is_text, maxima, -float("inf")), 1), end)
    force_timestamp = (_logsumexp(tl.where(is_text, -float("inf"), masses), 1) > text_max) & use_timestamps
    allowed = ~(force_timestamp[:, None] & is_text)
    end = tl.where(force_timestamp, -float("inf"), end)
    filtered = _logsumexp(tl.join(_logsumexp(tl.where(allowed, masses, -float("inf")), 1), end), 1)
    normaliser = tl.where(renormalise > 0, filtered, unfiltered)
    scores = maxima - normaliser[:, None] + sums[:, None]
    scores = tl.where(allowed & (scores == scores), scores, -float("inf"))
    ended = end - normaliser + sums

    index = beam[:, None] * MAX_BLOCKS + block
    parents, new_tokens, new_sums = tl.zeros_like(row), tl.zeros_like(row), tl.zeros_like(sums)
    for rank in range(beams):
        score = tl.max(scores)
        winner = tl.min(tl.where(scores == score, index, MAX_BEAMS * MAX_BLOCKS))
        parent, token = winner // MAX_BLOCKS, _pick(best_tokens, index == winner).to(tl.int32)
        parents, new_tokens = tl.where(beam == rank, parent, parents), tl.where(beam == rank, token, new_tokens)
        new_sums, own = tl.where(beam == rank, score, new_sums), beam == parent

        tokens, exist = _tokens_of(winner % MAX_BLOCKS, vocabulary, timestamp_begin, text_blocks)
        logits = tl.load(logits_ptr + (first + parent) * vocabulary + tokens, mask=exist, other=0).to(tl.float32)
        chosen_logit = _pick(logits, tokens == token)
        remain = exist & (tokens != eot) & ((logits < chosen_logit) | ((logits == chosen_logit) & (tokens > token)))
        logits = _filter(
            logits, tokens, remain, suppress_ptr, use_timestamps, _pick(phase, own), _pick(last_timestamp, own),
            vocabulary, timestamp_begin,
        )  # fmt: skip
        next_logit, next_token, _ = _softmax_stats(logits, tokens.to(tl.float32), 1.0)
        next_score = next_logit - _pick(normaliser, own) + _pick(sums, own)
        scores = tl.where(index == winner, tl.where(next_score <= score, next_score, -float("inf")), scores)
        best_tokens = tl.where(index == winner, next_token, best_tokens)

    source, position = first + parents, tl.load(position_ptr)
    phase, last_timestamp = tl.load(phase_ptr + source), tl.load(last_timestamp_ptr + source)
    for start in range(0, length, BLOCK):
        t = start + tl.arange(0, BLOCK)[None, :]
        past = live[:, None] & (t < tl.minimum(position, length))
        slots = tl.load(indirection_ptr + source[:, None] * length + t, mask=past, other=0)
        tl.debug_barrier()  # all threads must finish reading the state before it is overwritten
        tl.store(indirection_ptr + row[:, None] * length + t, slots, mask=past)
    tl.store(phase_ptr + row, _next_phase(phase, new_tokens, timestamp_begin), mask=live)
    tl.store(last_timestamp_ptr + row, tl.where(new_tokens < timestamp_begin, last_timestamp, new_tokens), mask=live)
    tl.store(last_token_ptr + row, new_tokens, mask=live)
    tl.store(sums_ptr + row, new_sums, mask=live)
    tl.store(log_ptr + 4 * row, new_tokens.to(tl.float32), mask=live)
    tl.store(log_ptr + 4 * row + 1, parents.to(tl.float32), mask=live)
    tl.store(log_ptr + 4 * row + 2, new_sums, mask=live)
    tl.store(log_ptr + 4 * row + 3, tl.where(ended == ended, ended, -float("inf")), mask=live)


def _reduce_blocks(logits: Tensor, filters: reference.LogitFilters, position: Tensor, left_out: int) -> Launch:
    (rows, count), first = logits.shape, filters.timestamp_begin
    text_blocks = cdiv(first, BLOCK.value)
    blocks = text_blocks + cdiv(count - first, BLOCK.value)
    partials = logits.new_empty((rows * blocks, 4), dtype=torch.float32)
    flags = filters.suppress_mask.view(torch.int8), filters.use_timestamps.view(torch.int8)
    tensors = (logits, *flags, filters.phase, filters.last_timestamp, position, partials)
    return Launch(reduce_blocks_kernel, rows * blocks, tensors, (count, first, text_blocks, blocks, left_out), (), 4)


def greedy_launches(logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState) -> list[Launch]:
    reduce = _reduce_blocks(logits, filters, state.position, -1)
    (_, _, *shared, _, partials), (_, first, text_blocks, blocks, _) = reduce.tensors, reduce.scalars
    tensors = (partials, *shared, state.last_token, state.sum_logprobs)
    sizes = (first, text_blocks, blocks, state.eot)
    return [reduce, Launch(select_token_kernel, len(logits), tensors, sizes, (triton.next_power_of_2(blocks),), 1)]


def beam_launches(
    logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState, beams: reference.Beams
) -> list[Launch]:
    reduce = _reduce_blocks(logits, filters, state.position, state.eot)
    tensors = (*reduce.tensors, state.last_token, state.sum_logprobs, beams.cache_indirection, beams.log)
    sizes = (*reduce.scalars, beams.size, beams.cache_indirection.shape[1], int(beams.renormalise))
    constants = triton.next_power_of_2(beams.size), triton.next_power_of_2(reduce.scalars[3])
    return [reduce, Launch(select_beams_kernel, len(logits) // beams.size, tensors, sizes, constants, 4)]


def _run(launches: list[Launch], position: Tensor) -> None:
    """Run both launches. If either fails, the decode state is left as it was, so that the reference can take over."""
    reduce, select = (launch.bind() for launch in launches)  # both are compiled before either runs
    reduce(*launches[0].tensors)
    try:
        select(*launches[1].tensors)
    except runtime.BackendError:
        position.sub_(1)  # the first launch has advanced it
        raise


def greedy_step(logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState) -> None:
    _run(greedy_launches(logits, filters, state), state.position)


def beam_step(
    logits: Tensor, filters: reference.LogitFilters, state: reference.DecodeState, beams: reference.Beams
) -> None:
    _run(beam_launches(logits, filters, state, beams), state.position)
