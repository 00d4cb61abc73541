"""The logit filters and greedy sampling in Numba. A tile is one row."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from .._common.numba_launch import BOOL, FLOAT32, INT64, array_at, launch
from .._common.numba_utils import jit, jit_reduction
from ..conv.cpu.epilogue import exponential
from .reference import AFTER_TEXT, SEGMENT_BEGUN, SEGMENT_ENDED, DecodeState, LogitFilters


@jit_reduction
def _log_sum_exp(logits: np.ndarray, largest: Any) -> Any:
    """Return log Σ exp(logit − largest)."""
    total = f32(0)
    for token in range(len(logits)):
        total += exponential(logits[token] - largest)[0]
    return math.log(total)


@jit
def _greedy_kernel(first: int, last: int, arguments: np.ndarray) -> None:
    size, begin, eot, logits_at, mask_at, use_timestamps_at, phase_at, timestamp_at, token_at, sums_at = arguments
    phases, timestamps = array_at(phase_at, 0, last, INT64), array_at(timestamp_at, 0, last, INT64)
    tokens, sums = array_at(token_at, 0, last, INT64), array_at(sums_at, 0, last, FLOAT32)
    use_timestamps, filtered = array_at(use_timestamps_at, 0, 1, BOOL)[0], np.empty(size, f32)
    for row in range(first, last):
        if tokens[row] == eot:
            continue
        logits, suppressed = array_at(logits_at, row, size, FLOAT32), array_at(mask_at, phases[row], size, BOOL)
        for index in range(size):
            filtered[index] = f32(-np.inf) if suppressed[index] else logits[index]
        if use_timestamps:
            filtered[begin : timestamps[row] + (phases[row] != SEGMENT_ENDED)] = -np.inf
        token = filtered.argmax()
        if use_timestamps:  # a timestamp is forced when all together are likelier than any one text token
            times = filtered[begin:]
            likeliest = times.max() + _log_sum_exp(times, times.max()) > filtered[token]
            if likeliest or (token >= begin and filtered[token] > -np.inf):
                filtered[:begin], token = -np.inf, begin + times.argmax()
        sums[row] -= _log_sum_exp(filtered, filtered[token])
        tokens[row] = token
        if token < begin:
            phases[row] = AFTER_TEXT
        else:
            phases[row], timestamps[row] = SEGMENT_ENDED if phases[row] == AFTER_TEXT else SEGMENT_BEGUN, token


def greedy_step(logits: Tensor, filters: LogitFilters, state: DecodeState) -> None:
    sizes = logits.shape[1], filters.timestamp_begin, state.eot
    tensors = logits.float(), *filters[:4], state.last_token, state.sum_logprobs
    launch("greedy_step", _greedy_kernel, len(logits), 2 * logits.numel(), *sizes, *tensors)
    state.position.add_(1)
