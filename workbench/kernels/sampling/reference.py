"""Whisper's logit filters and greedy sampling, in plain PyTorch: the specification.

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
    position: Tensor  # int64 [1]: the index of `last_token` in `tokens`
    tokens: Tensor  # int64 [rows, length]
    sum_logprobs: Tensor  # float32 [rows]
    eot: int


def apply_filters(logits: Tensor, filters: LogitFilters) -> Tensor:
    """Returns float32 logits [rows, vocabulary], with −∞ for suppressed tokens."""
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
    state.tokens.index_copy_(1, state.position, token[:, None])
