"""Fused add and Snake: everything between two convolutions of a vocoder, in one pass over channels-last tensors.

The kernel sums up to four tensors and their biases, then either divides by an integer or applies a Snake activation.
The tensors may be longer than the signal. It never reads past the signal's true length, and writes zeros there, which
the next convolution uses as its zero padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend

MAX_TERMS = 4


class AddSnakeArgs(NamedTuple):
    terms: tuple[Tensor, ...]  # each [B, C, 1, padded_len], channels-last, all of one dtype
    biases: tuple[Tensor, ...]  # each [C]
    divisor: int  # 1 if there is an activation
    parameters: tuple[Tensor, ...]  # () for no activation, (α, β) for Snake, or (α, β, up, down) for alias-free Snake
    log_scale: bool
    frames: Tensor  # int64 [1], read on the device so that one CUDA graph serves many lengths
    rate: int  # the signal's true length is rate · frames + offset, and at least 1
    offset: int


def fused_add_snake(args: AddSnakeArgs, keep_sum: bool, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output, and the sum before the activation if `keep_sum` (or else the output again)."""
    x = args.terms[0]
    y = torch.empty_like(x, memory_format=torch.channels_last)
    total = torch.empty_like(y) if keep_sum else y
    load_backend(__name__, runtime.select_backend(backend, x.device, x.dtype)).run(args, y, total)
    return y, total
