"""All that lies between two convolutions of a vocoder, in one pass over channels-last tensors.

It adds up to four tensors and biases, and then divides by a whole number or applies a Snake activation. A signal may be
shorter than its tensor. What lies past its end is never read, and is zero in the results, so the next convolution
finds its own padding there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import runtime
from .. import kernels

TERMS = 4


class Join(NamedTuple):
    terms: tuple[Tensor, ...]  # each [B, C, 1, T], channels-last and of one type
    biases: tuple[Tensor, ...]  # each [C]
    divisor: int  # 1 if there is an activation
    parameters: tuple[Tensor, ...]  # none; α and β; or those and the two filters
    log_scale: bool
    frames: Tensor  # one int64 on the device, so that a CUDA graph serves many lengths
    rate: int  # the signal has rate · frames + offset samples, at least one
    offset: int


def join(work: Join, keep_sum: bool, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """The result, and the sum before the activation if `keep_sum`, or else the result again."""
    x = work.terms[0]
    y = torch.empty_like(x, memory_format=torch.channels_last)
    total = torch.empty_like(y) if keep_sum else y
    kernels(__name__, runtime.choose(backend, x.device, x.dtype)).fill(work, y, total)
    return y, total
