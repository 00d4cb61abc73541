"""Whisper's rules for the next token, as tensors, so that applying them never waits for the GPU.

Which tokens are barred depends only on the last timestamp and on one of four states.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from whisper import decoding

START, AFTER_TEXT, SEGMENT_ENDED, SEGMENT_BEGUN = range(4)
_AFTER_A_TIMESTAMP = [SEGMENT_BEGUN, SEGMENT_ENDED, SEGMENT_BEGUN, SEGMENT_BEGUN]  # the next state, for each state


class Rules:
    def __init__(self, rows: int, tokens: int, first_time: int, device: torch.device) -> None:
        self.first_time = first_time  # the token of 0 s; all before it count as text
        self.barred = torch.zeros((4, tokens), dtype=torch.bool, device=device)
        self.timed = torch.zeros((), dtype=torch.bool, device=device)
        self.times = torch.arange(first_time, tokens, device=device)
        self.following = torch.tensor(_AFTER_A_TIMESTAMP, device=device)
        # The earliest time allowed is the last one plus this. Only a segment that has just ended may repeat it.
        self.gaps = torch.zeros(4, dtype=torch.int64, device=device)
        self.state, self.last_time = torch.zeros((2, rows), dtype=torch.int64, device=device)

    def start(self, filters: Sequence[Any]) -> None:
        barred, first, timed = np.zeros(self.barred.shape, bool), self.first_time, False
        for rule in filters:
            if isinstance(rule, decoding.SuppressBlank):
                barred[START, [*rule.tokenizer.encode(" "), rule.tokenizer.eot]] = True
            elif isinstance(rule, decoding.SuppressTokens):
                barred[:, rule.suppress_tokens] = True
            else:
                timed = True
                barred[:, rule.tokenizer.no_timestamps] = True
                barred[START, :first] = barred[SEGMENT_BEGUN, first:] = barred[SEGMENT_ENDED, : rule.tokenizer.eot] = (
                    True
                )
                if rule.max_initial_timestamp_index is not None:
                    barred[START, first + rule.max_initial_timestamp_index + 1 :] = True
        self.barred.copy_(torch.from_numpy(barred))
        self.gaps.copy_(torch.tensor([1, 1, 0, 1] if timed else [-len(self.times)] * 4))
        self.timed.fill_(timed)
        self.state.fill_(START)
        self.last_time.fill_(first - 1)

    def apply(self, logits: Tensor) -> Tensor:
        """In place, on float32 [rows, tokens]."""
        text, times = logits[:, : self.first_time], logits[:, self.first_time :]
        logits.masked_fill_(self.barred.index_select(0, self.state), -torch.inf)
        times.masked_fill_(self.times < (self.last_time + self.gaps.index_select(0, self.state))[:, None], -torch.inf)
        # A timestamp is due when all of them together are likelier than any one text token.
        due = times.logsumexp(-1, keepdim=True) > text.amax(-1, keepdim=True)
        text.masked_fill_(due & self.timed, -torch.inf)
        return logits

    def append(self, token: Tensor) -> None:
        is_text = token < self.first_time
        self.state.copy_(self.following.index_select(0, self.state).masked_fill_(is_text, AFTER_TEXT))
        torch.where(is_text, self.last_time, token, out=self.last_time)

    def trade(self, sources: Tensor) -> None:
        self.state.copy_(self.state[sources])
        self.last_time.copy_(self.last_time[sources])
