"""A small vocoder whose middle a test chooses."""

from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from tests import zoo
from workbench.graph.ir import meta
from workbench.kernels._common.torch_internals import tensors_in


class Small(nn.Module):
    def __init__(self, middle=lambda self, x: x, **parts):
        super().__init__()
        self.up, self.act, self.conv = nn.ConvTranspose1d(3, 4, 5, 2), zoo.activation(4), nn.Conv1d(4, 4, 3, padding=1)
        self.post, self.middle = nn.Conv1d(4, 2, 7, dilation=2), middle
        self.gains, self.config = [1.0], SimpleNamespace(audio=SimpleNamespace(gain=np.ones(1)))
        self.features, self.history = torch.zeros(1), deque()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *args, **kwargs):
        x = self.middle(self, self.up(x), *args, **kwargs)
        return self.post(self.act(x)) * self.gains[0] * self.config.audio.gain[0]


class Layer(nn.Module):
    """A submodule with no convolution."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(self, *args)


class SimulatedPool:
    """A replay writes to the tensors that the capture returned. It keeps their Python numbers, and spoils the outputs
    of the other graphs in the pool.
    """

    def __init__(self):
        self.outputs = []

    def capture(self, function):
        result = function()
        own = [t for t in tensors_in(result) if t.is_floating_point()]
        self.outputs.append(own)

        def replay():
            fresh = function()
            for others in self.outputs:
                for tensor in others if others is not own else ():
                    tensor.data.fill_(torch.nan)
            for old, new in zip(tensors_in(result), tensors_in(fresh), strict=True):
                old.data.copy_(new)

        return SimpleNamespace(replay=replay), result


def small(device, *middle, **parts):
    return Small(*middle, **parts).to(device), torch.randn(2, 3, 21, device=device)


def seeded(model, *args, **kwargs):
    """The result, and what would be drawn next."""
    torch.manual_seed(1)
    return model(*args, **kwargs), torch.rand(3, device=args[0].device)


def steps_of(engine):
    """How many kernels of each kind a call runs, and how many of each of PyTorch's operations."""
    return Counter(info.operation for info in map(meta, engine.graph.calls) if info.operation and not info.static)
