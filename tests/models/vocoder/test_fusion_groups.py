"""PyTorch's operations between our kernels, recorded and compiled. On a CPU, the CUDA graphs are simulated."""

import copy
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder.small import Layer, SimulatedPool, seeded
from tests.models.vocoder.test_buckets import IGNORE_PADDING, opaque, outside  # noqa: F401
from tests.models.vocoder.test_tracer import TRACED, build
from workbench.graph import inductor, replay
from workbench.kernels._common import torch_internals

GLOBAL = {"gain": torch.ones(1)}


@pytest.fixture
def fusing(replays, monkeypatch):
    monkeypatch.setattr(replay, "can_fuse", lambda graphs: True)
    monkeypatch.setattr(replay, "FUSED_AT", 2)


class Uncompiled:
    """Stands in for the compiler. It runs a recording as it is, or with `change` applied to each result."""

    def __init__(self):
        self.sources, self.calls, self.change = [], 0, lambda x: x

    def submit(self, sources):
        self.sources += sources
        return list(map(self._job, sources))

    def _job(self, source):
        def run(*tensors):
            self.calls += 1
            assert [(tuple(x.shape), x.stride(), x.dtype) for x in tensors] == found["inputs"]
            return list(map(self.change, found["run"](*tensors)))

        exec(source, found := {"torch": torch})
        (job := Future()).set_result(run)
        return job


@pytest.fixture
def compiler(fusing, monkeypatch):
    monkeypatch.setattr(inductor, "submit", (uncompiled := Uncompiled()).submit)
    return uncompiled


def compare(stock, fast, device, calls=6, lengths=None):
    for frames in lengths or [21] * calls:
        x = torch.randn(2, 3, frames, device=device)
        (expected, next_draw), (found, our_draw) = seeded(stock, x), seeded(fast, x)
        assert_near(found, expected, 1e-5)
        assert torch.equal(our_draw, next_draw)


def twins(device, middle, **parts):
    wb.accelerate(fast := copy.deepcopy(stock := build(device, middle, **parts)))
    return stock, fast


def gated(self, x):
    return self.layer(x.sin() * (self.alpha + 1).log() + x.mean(1, keepdim=True))


def mixer():
    layer = opaque(lambda self, x: x + self.linear(x.mT).mT.softmax(1))
    layer.linear = nn.Linear(4, 4)
    return layer


@pytest.mark.parametrize("name", TRACED)
def test_a_recording_computes_what_was_traced(device, name, compiler):
    compare(*twins(device, TRACED[name]), device)


def test_a_group_follows_new_weights(device, compiler):
    stock, fast = twins(device, gated, layer=mixer())
    for _ in range(2):
        calls = compiler.calls
        compare(stock, fast, device)
        assert compiler.calls > calls + 1
        for model in (stock, fast):
            model.alpha.data.mul_(2), model.layer.linear.weight.data.neg_()
    assert len(set(compiler.sources)) == 1


def test_a_compiled_group_that_differs_is_not_used(device, compiler):
    compiler.change = lambda x: x * 1.0001
    compare(*twins(device, gated, layer=mixer()), device, 8)
    assert compiler.calls == len(compiler.sources) > 0


def test_a_compilation_that_fails_costs_only_speed(device, compiler, monkeypatch):
    (failed := Future()).set_exception(RuntimeError("no compiler"))
    monkeypatch.setattr(compiler, "_job", lambda source: failed)
    with pytest.warns(RuntimeWarning, match="stay unfused .*no compiler"):
        compare(*twins(device, gated, layer=mixer()), device)


def _unseen_kernel(self, x):
    y = torch.empty_like(x)
    with torch_internals.without_dispatch_modes(), torch._C._DisableTorchDispatch():
        y.copy_(x * 2)
    return y.tanh()


@pytest.mark.parametrize("function", [_unseen_kernel, lambda self, x: (x * GLOBAL["gain"]).tanh()])
def test_what_a_recording_cannot_see_is_not_compiled(device, compiler, function, monkeypatch):
    monkeypatch.setitem(GLOBAL, "gain", torch.ones(1, device=device))
    compare(*twins(device, lambda self, x: self.layer(x), layer=opaque(function)), device)
    assert not any("tanh" in source for source in compiler.sources)


def test_a_replaced_layer_is_not_compiled(device, compiler):
    stock, fast = twins(device, gated, layer=Layer(lambda self, x: x.tanh()))
    with wb.replace(fast, "layer", lambda module, x: x.tanh() if x.numel() > float(x.sum().isnan()) else x):
        compare(stock, fast, device)
    assert not any("tanh" in source for source in compiler.sources)


def test_a_bucket_is_fused_too(device, compiler, outside):  # noqa: F811
    layer = opaque(IGNORE_PADDING["causal attention"])
    compare(*twins(device, gated, layer=layer), device, lengths=range(41, 50))
    assert compiler.calls > len(compiler.sources) > 0


@pytest.mark.parametrize("lengths", [[41] * 9, range(41, 50)])
def test_a_layer_that_skips_its_check_in_a_capture_is_fused(device, lengths, compiler, outside, monkeypatch):  # noqa: F811
    """The attention masks of transformers do that, so only a capture can record Mimi's and Qwen3's transformers."""
    simulated, capture = SimpleNamespace(), SimulatedPool.capture

    def capturing(pool, function):
        with mock.patch.object(simulated, "capturing", create=True):
            return capture(pool, function)

    def checked(self, x):
        if not (torch.cuda.is_current_stream_capturing() if x.is_cuda else vars(simulated)):
            x.isinf().any().item()
        return x.erf() * x.cos()

    monkeypatch.setattr(SimulatedPool, "capture", capturing)
    compare(*twins(device, lambda self, x: self.layer(x), layer=opaque(checked)), device, lengths=lengths)
    assert any("aten.erf" in source for source in compiler.sources)
    assert compiler.calls > 0


def test_a_long_input_is_fused_without_a_cuda_graph(device, compiler, replays, monkeypatch):
    monkeypatch.setattr("workbench.graph.engine.MAX_GRAPHED_ELEMENTS", 10)
    compare(*twins(device, lambda self, x: gated(self, x) + torch.randn_like(x), layer=mixer()), device)
    assert (compiler.calls > len(compiler.sources) > 0, replays) == (True, [])


@pytest.mark.skipif(not torch_internals.has_standalone_inductor(), reason="needs torch 2.8")
def test_inductor_compiles_in_another_process_and_changes_nothing_here(device, fusing, runs):
    stock, fast = twins(device, gated, layer=mixer())
    compare(stock, fast, device)
    state, validates = torch.get_rng_state(), torch.distributions.Distribution._validate_args
    inductor.wait()
    assert torch.equal(state, torch.get_rng_state())
    assert validates == torch.distributions.Distribution._validate_args
    compare(stock, fast, device)
    ((entry, *_),) = runs[-1].graphs.entries.values()
    assert len(entry._fusion._compiled) == len(entry._fusion._recordings) > 0
