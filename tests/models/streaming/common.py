import copy
import itertools
import random

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.vocoder.small import Layer

stock_and_fast = pytest.mark.parametrize("fast", [False, True], ids=["stock", "accelerated"])


def maybe_accelerated(model, fast):
    if fast:
        wb.accelerate(model := copy.deepcopy(model))
    return model


def streamed(stream, x, seed=0, sizes=(0, 1, 1, 3, 8, 30)):
    """The joined result of random pushes. Each push must yield all that lies a lookahead behind it."""
    stream = stream if isinstance(stream, wb.Stream) else wb.Stream(stream)
    choose, parts, pushed = random.Random(seed).choice, [], [0]
    while pushed[-1] < x.shape[-1]:
        parts.append(stream.push(x[..., pushed[-1] : (stop := pushed[-1] + choose(sizes))]))
        pushed.append(min(stop, x.shape[-1]))
    field = stream._plan.field
    for frames, samples in zip(pushed[1:], itertools.accumulate(part.shape[-1] for part in parts), strict=True):
        if frames >= field.min_periods * field.period:
            assert samples >= (frames - stream.lookahead) // field.period * field.hop
    return torch.cat([*parts, stream.flush()], -1)


def around(middle, device="cpu"):
    """Two convolutions, with a module or a function between them."""
    middle = middle if isinstance(middle, nn.Module) else Layer(lambda _, x, function=middle: function(x))
    return nn.Sequential(nn.Conv1d(3, 4, 3, padding=1), middle, nn.Conv1d(4, 2, 3, padding=1)).to(device).eval()


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.mT)[0].mT


class Attention(nn.Module):
    def __init__(self, window, fused=True):
        super().__init__()
        self.window, self.fused = window, fused

    def forward(self, x):
        distance = (time := torch.arange(x.shape[-1], device=x.device))[:, None] - time
        allowed, rows = (distance >= 0) & (distance < self.window), x.mT[:, None].contiguous()
        if self.fused:
            return nn.functional.scaled_dot_product_attention(rows, rows, rows, allowed)[:, 0].mT
        scores = rows @ rows.mT + torch.finfo(x.dtype).min * ~allowed
        return (scores.softmax(-1) @ rows)[:, 0].mT
