import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.conftest import DEVICES, INTERPRETING
from tests.models.training import common
from workbench import runtime
from workbench.graph.ir import leaves
from workbench.graph.training import captures, replays
from workbench.graph.training.tapes import Tape
from workbench.kernels._common import torch_internals
from workbench.models.vocoder import training


@pytest.fixture(params=["cpu"] if INTERPRETING else DEVICES)
def device(request, monkeypatch):
    """In Triton's interpreter, a model on the CPU trains as it would on a GPU, but for the CUDA graphs."""
    if INTERPRETING:
        monkeypatch.setattr(runtime, "_FASTEST", {"cpu": "triton"})
        monkeypatch.setattr(runtime, "why_no_kernel", lambda device, dtype: None)
    return request.param


class SimulatedGraph:
    """Launches nothing while it is captured. A replay runs the function again, and overwrites the first results."""

    replays = 0

    def __init__(self, function):
        from workbench.kernels._common import launch

        with mock.patch.object(launch.Launch, "run"), mock.patch.object(torch_internals, "foreach_copy"):
            self.function, self.results = function, function()

    def replay(self):
        SimulatedGraph.replays += 1
        for old, new in zip(leaves(self.results), leaves(self.function()), strict=True):
            if isinstance(old, Tape):
                vars(old).update(vars(new))
            elif isinstance(old, torch.Tensor):
                old.data.copy_(new)


@pytest.fixture
def simulated_graphs(device, monkeypatch):
    """Lets the interpreter run all that decides on captures and replays."""
    if not INTERPRETING:
        pytest.skip("needs Triton's interpreter")
    pool = SimpleNamespace(
        sibling=lambda: pool, capture=lambda function: (graph := SimulatedGraph(function), graph.results)
    )
    graphs = SimpleNamespace(pool=pool, exclusive=contextlib.nullcontext)
    monkeypatch.setattr(captures, "GraphCache", lambda *_: graphs)
    monkeypatch.setattr(captures, "_cards", {})
    monkeypatch.setattr(captures.Card, "free_bytes", lambda card: 1 << 30)
    monkeypatch.setattr(replays, "RECURRING", 1)
    monkeypatch.setattr(training, "_has_cuda_graphs", lambda device: True)
    monkeypatch.setitem(common.ROUNDS, "cpu", 2)
    monkeypatch.setattr(SimulatedGraph, "replays", 0)
    yield
    assert SimulatedGraph.replays
