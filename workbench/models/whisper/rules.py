"""Turns Whisper's logit filters into tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from whisper import decoding

from ...kernels.sampling.reference import SEGMENT_BEGUN, SEGMENT_ENDED, START, Rules


def blank_rules(rows: int, tokens: int, first_time: int, device: torch.device) -> Rules:
    barred, timed = (torch.zeros(shape, dtype=torch.bool, device=device) for shape in ((4, tokens), (1,)))
    state, last_time = torch.zeros((2, rows), dtype=torch.int64, device=device)
    return Rules(barred, timed, state, last_time, first_time)


def start(rules: Rules, filters: Sequence[Any]) -> None:
    """In place, as a graph holds their addresses."""
    barred, first, timed = np.zeros(rules.barred.shape, bool), rules.first_time, False
    for rule in filters:
        if isinstance(rule, decoding.SuppressBlank):
            barred[START, [*rule.tokenizer.encode(" "), rule.tokenizer.eot]] = True
        elif isinstance(rule, decoding.SuppressTokens):
            barred[:, rule.suppress_tokens] = True
        else:
            timed = True
            barred[:, rule.tokenizer.no_timestamps] = True
            barred[START, :first] = barred[SEGMENT_BEGUN, first:] = barred[SEGMENT_ENDED, : rule.tokenizer.eot] = True
            if rule.max_initial_timestamp_index is not None:
                barred[START, first + rule.max_initial_timestamp_index + 1 :] = True
    rules.barred.copy_(torch.from_numpy(barred))
    rules.timed.fill_(timed)
    rules.state.fill_(START)
    rules.last_time.fill_(first - 1)
