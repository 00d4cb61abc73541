"""Whisper's rules for the next token, and its greedy choice, in plain PyTorch: the specification.

Which tokens are barred depends only on the last timestamp and on one of four states. So the rules are tensors, and
applying them never waits for the GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

START, AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN = range(4)


class Rules(NamedTuple):
    barred: Tensor  # bool [states, tokens]
    timed: Tensor  # bool [1]: whether the rules for timestamps hold
    state: Tensor  # int64 [rows]
    last_time: Tensor  # int64 [rows]: the token of the last timestamp
    first_time: int  # the token of 0 s; all before it count as text


class Lines(NamedTuple):
    """The sequences so far."""

    last: Tensor  # int64 [rows]
    position: Tensor  # int64 [1]: the place of `last`
    tokens: Tensor  # int64 [rows, length]
    sums: Tensor  # float32 [rows]: of the log-probabilities
    end: int


def allowed(logits: Tensor, rules: Rules) -> Tensor:
    """[rows, tokens] in float32, with −∞ for what is barred."""
    logits = logits.float().masked_fill(rules.barred.index_select(0, rules.state), -torch.inf)
    text, times = logits[:, : rules.first_time], logits[:, rules.first_time :]
    # Time does not go back, and only a segment that has just ended may repeat it.
    earliest = rules.last_time + (rules.state != SEGMENT_ENDED)
    early = torch.arange(rules.first_time, logits.shape[1], device=logits.device) < earliest[:, None]
    times.masked_fill_(early & rules.timed, -torch.inf)
    # A timestamp is due when all of them together are likelier than any one text token.
    due = times.logsumexp(-1, keepdim=True) > text.amax(-1, keepdim=True)
    text.masked_fill_(due & rules.timed, -torch.inf)
    return logits


def append(token: Tensor, rules: Rules, lines: Lines) -> None:
    is_text = token < rules.first_time
    rules.state.copy_(torch.where(rules.state == AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN))
    rules.state.masked_fill_(is_text, AFTER_TEXT)
    torch.where(is_text, rules.last_time, token, out=rules.last_time)
    lines.last.copy_(token)
    lines.position.add_(1)


def take_the_best(logits: Tensor, rules: Rules, lines: Lines) -> None:
    """A row that has ended gets more ends, for free."""
    logits = allowed(logits, rules)
    token, ended = logits.argmax(-1), lines.last == lines.end
    lines.sums.add_(logits.log_softmax(-1).gather(1, token[:, None])[:, 0].masked_fill_(ended, 0))
    append(token.masked_fill_(ended, lines.end), rules, lines)
    lines.tokens.index_copy_(1, lines.position, token[:, None])
