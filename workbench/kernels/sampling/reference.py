"""Whisper's logit filters, greedy sampling and beam search, in plain PyTorch: the specification.

Which tokens are suppressed depends only on the last timestamp and on one of four phases of Whisper's timestamp grammar.
So the filters can be expressed as tensors, and applying them needs no synchronisation with the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

START, AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN = range(4)


class LogitFilters(NamedTuple):
    suppress_mask: Tensor  # bool [4, vocabulary]: the tokens that are suppressed in each phase
    use_timestamps: Tensor  # bool [1]: whether the timestamp rules apply
    phase: Tensor  # int64 [rows]
    last_timestamp: Tensor  # int64 [rows]: the last timestamp token so far
    timestamp_begin: int  # the token for 0 s; all tokens before it count as text


class DecodeState(NamedTuple):
    last_token: Tensor  # int64 [rows]
    position: Tensor  # int64 [1]: the index of `last_token` in its sequence
    sum_logprobs: Tensor  # float32 [rows]
    eot: int


def apply_filters(logits: Tensor, filters: LogitFilters) -> Tensor:
    """Return float32 logits [rows, vocabulary], with −∞ for suppressed tokens."""
    logits = logits.float().masked_fill(filters.suppress_mask.index_select(0, filters.phase), -torch.inf)
    text, times = logits[:, : filters.timestamp_begin], logits[:, filters.timestamp_begin :]
    # Timestamps must increase. Only the start of a segment may repeat the end of the previous one.
    earliest = filters.last_timestamp + (filters.phase != SEGMENT_ENDED)
    too_early = torch.arange(filters.timestamp_begin, logits.shape[1], device=logits.device) < earliest[:, None]
    times.masked_fill_(too_early & filters.use_timestamps, -torch.inf)
    # Force a timestamp when all timestamps together are more likely than any single text token.
    force_timestamp = times.logsumexp(-1, keepdim=True) > text.amax(-1, keepdim=True)
    text.masked_fill_(force_timestamp & filters.use_timestamps, -torch.inf)
    return logits


def append_token(token: Tensor, filters: LogitFilters, state: DecodeState) -> None:
    """Make `token` [rows] the last token of each sequence, and advance the position and the timestamp grammar."""
    is_text = token < filters.timestamp_begin
    filters.phase.copy_(torch.where(filters.phase == AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN))
    filters.phase.masked_fill_(is_text, AFTER_TEXT)
    torch.where(is_text, filters.last_timestamp, token, out=filters.last_timestamp)
    state.last_token.copy_(token)
    state.position.add_(1)


def greedy_step(logits: Tensor, filters: LogitFilters, state: DecodeState) -> None:
    """Append the most likely token. Finished sequences keep emitting EOT, and their log-probability is unchanged."""
    logits = apply_filters(logits, filters)
    token, finished = logits.argmax(-1), state.last_token == state.eot
    state.sum_logprobs.add_(logits.log_softmax(-1).gather(1, token[:, None])[:, 0].masked_fill_(finished, 0))
    append_token(token.masked_fill_(finished, state.eot), filters, state)


class Beams(NamedTuple):
    cache_indirection: Tensor  # int64 [rows, length]
    # `log` is float32 [rows, 4]. Its columns are each new beam's token, its parent's index within the clip, its summed
    # log-probability, and the summed log-probability that this row's previous beam would have if it ended with EOT.
    log: Tensor
    size: int
    renormalise: bool  # whether the softmax follows the filters (openai-whisper) or precedes them (transformers)


def beam_step(logits: Tensor, filters: LogitFilters, state: DecodeState, beams: Beams) -> None:
    """Keep each clip's best continuations other than EOT. The host collects the beams that end in EOT from `log`."""
    filtered, (rows, vocabulary) = apply_filters(logits, filters), logits.shape
    normaliser = (filtered if beams.renormalise else logits.float()).logsumexp(-1, keepdim=True)
    scores = (filtered - normaliser).add_(state.sum_logprobs[:, None]).nan_to_num_(-torch.inf, neginf=-torch.inf)
    ended = scores[:, state.eot].clone()
    scores[:, state.eot] = -torch.inf
    best, index = (each.flatten() for each in scores.view(-1, beams.size * vocabulary).topk(beams.size))
    token, parent = index % vocabulary, index // vocabulary
    own = torch.arange(rows, device=logits.device)
    source = own - own % beams.size + parent
    for each in (filters.phase, filters.last_timestamp):
        each.copy_(each[source])
    append_token(token, filters, state)
    state.sum_logprobs.copy_(best)
    past = torch.arange(beams.cache_indirection.shape[1], device=logits.device) < state.position
    beams.cache_indirection.copy_(torch.where(past, beams.cache_indirection[source], own[:, None]))
    torch.stack([token.float(), parent.float(), best, ended], 1, out=beams.log)
