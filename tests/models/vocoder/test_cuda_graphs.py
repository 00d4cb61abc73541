"""The engine's CUDA graphs: real ones on a GPU, and on a CPU a simulation of what a replay does."""

import copy
import gc

import pytest
import torch

import workbench as wb
from tests.conftest import GPU
from tests.helpers import assert_near
from tests.models.vocoder import test_codecs
from tests.models.vocoder.small import Layer, SimulatedPool, seeded, small
from tests.models.vocoder.test_engine import twins
from tests.models.vocoder.test_tracer import TRACED, UNRECORDABLE, build
from workbench import runtime
from workbench.bench.suites.codecs import inputs_for
from workbench.graph import cuda_graphs, engine
from workbench.graph.ir import meta
from workbench.graph.passes import buckets

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def _around_the_host(self, x):
    first = self.conv(x)
    kept = (self.conv(self.layer(first)) + x)[0, 0].gt(0).nonzero()
    return self.conv(first[..., : kept.shape[0] + 13]) + torch.randn_like(x[..., :1])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("middle", [TRACED["noise"], TRACED["sizes in tensors"], _around_the_host])
def test_replays_follow_inputs_weights_and_noise(device, replays, middle, frozen):
    stock = build(device, middle, layer=Layer(UNRECORDABLE["a branch on values"][0]))
    wb.accelerate(fast := copy.deepcopy(stock), frozen=frozen)
    results = []
    for step, frames in enumerate([20, 20, 25, 20, 25, 25, 20, 25, 20, 20, 20, 20, 20, 25, 25, 25, 25]):
        x = torch.randn(2, 3, frames, generator=torch.Generator().manual_seed(step)).to(device)
        for model in (stock, fast) * (step == 6):
            (model.conv.weight if frozen else model.conv.weight.data).mul_(-1.5)
        results.append([seeded(model, x) for model in (fast, stock)])
    for (found, our_draw), (expected, next_draw) in results:
        assert_near(found, expected, 1e-5)
        assert torch.equal(our_draw, next_draw)
    assert len(replays) >= (8 if middle is _around_the_host else 4)


def test_only_a_short_shape_that_comes_again_is_captured(device, replays, runs, monkeypatch):
    monkeypatch.setattr(engine, "MAX_GRAPHS", 4)
    monkeypatch.setattr(engine, "MAX_GRAPHED_ELEMENTS", 1000)
    model, _ = small(device)
    wb.accelerate(model)
    monkeypatch.setattr(buckets, "MIN_NODES", 1000)
    for frames in [*range(10, 30), 400, 400, 400, 400]:
        model(torch.randn(1, 3, frames, device=device))
    assert not replays
    for frames in [29] * 4 + [*range(30, 40), 29]:
        model(torch.randn(1, 3, frames, device=device))
    assert len(replays) == (4 if device == "cpu" else 3)  # with buckets, the third call captures
    for frames in [*range(10, 20)] * 2:
        model(torch.randn(1, 3, frames, device=device))
    assert len(runs[0].graphs.entries) == 4


def test_a_capture_that_fails_costs_only_speed(device, replays, monkeypatch):
    def fail(self, function):
        raise RuntimeError("no capture")

    for pool in (SimulatedPool, cuda_graphs.GraphPool):
        monkeypatch.setattr(pool, "capture", fail)
    stock, x = small(device)
    wb.accelerate(fast := copy.deepcopy(stock))
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        fast(x), fast(x), fast(x)
    for _ in range(3):
        for model in (stock, fast):
            model.up.weight.data.mul_(2)
        assert_near(fast(x), stock(x), 1e-5)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.skipif(not GPU, reason="needs a GPU")
class TestOnAGpu:
    def test_new_lengths_compile_nothing_and_memory_is_bounded(self, device, monkeypatch):
        monkeypatch.setattr(engine, "MAX_GRAPHS", 4)
        stock, fast, x = twins("BigVGAN", device)
        fast(x[:1, :, :1])
        gc.collect()  # or what earlier tests left may be freed between the two readings
        compiled, used = len(runtime.compilations), []
        for frames in [*range(1, 40), 50_000] * 3:
            x = torch.randn(1, 10, frames, device=device)
            assert_near([fast(x) for _ in range(3)][-1], stock(x), 1e-5)
            used.append(torch.cuda.memory_allocated())
        assert (len(runtime.compilations), used[-1]) == (compiled, used[-41])

    @pytest.mark.parametrize("leave", [lambda model, patch: patch.undo(), lambda model, patch: model.cpu()])
    def test_its_memory_is_given_back(self, device, leave, replays):
        def in_graphs():
            gc.collect()
            torch.cuda.empty_cache()
            return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))

        (model, x), before = small(device), in_graphs()
        patch = wb.accelerate(model)
        model(x), model(x), model(x)
        assert in_graphs() > before
        replays.clear()
        leave(model, patch)
        assert in_graphs() == before

    @pytest.mark.parametrize("name", ["Qwen3-Omni", "Mimi"])
    def test_a_transformer_is_captured_with_the_rest(self, device, name, runs):
        codec = test_codecs.build(name, device)
        wb.accelerate(fast := codec.copy())
        inputs = inputs_for(codec, 20, device, torch.float32)
        assert_near([codec.run(fast, inputs) for _ in range(5)][-1], codec.run(codec.model, inputs), 2e-5)
        assert not any(meta(node).needs_host for node in runs[-1].graph.calls)
        assert [replay.graphed.is_captured for replay, *_ in runs[-1].graphs.entries.values()] == [True]
        assert torch.backends.cuda.cudnn_sdp_enabled()

    @pytest.mark.parametrize("skips_its_check", [False, True])
    def test_a_submodule_that_asks_about_a_capture(self, device, skips_its_check, replays):
        """So does transformers. If it still waits, the capture is given up with no warning."""

        def check(self, x):
            if not (torch.cuda.is_current_stream_capturing() and skips_its_check):
                assert x.isfinite().all()
            return x.tanh()

        stock, x = small(device, lambda self, x: self.conv(self.layer(x)), layer=Layer(check))
        wb.accelerate(fast := copy.deepcopy(stock))
        for _ in range(6):
            assert_near(fast(x.mul_(1.1)), stock(x), 1e-5)
        assert bool(replays) == skips_its_check

    def test_inside_the_callers_own_graph(self, device):
        stock, fast, x = twins("BigVGAN", device)
        fast(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fast(x)
        x.mul_(2)
        graph.replay()
        assert_near(y, stock(x), 1e-5)

    def test_tf32_is_used_where_pytorch_uses_it_and_cudnn_is_not_needed(self, device, runs):
        model, x = wb.bench.vocoder("tiny").to(device), torch.randn(1, 100, 64, device=device)
        exact = copy.deepcopy(model).double()(x.double())
        wb.accelerate(model)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            assert 1e-5 < (model(x) - exact).norm() / exact.norm() < 3e-3
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
            assert_near(model(x), exact, 1e-5)
        assert len(runs) == 2

    def test_an_edit_between_calls_runs_no_hook_twice_and_keeps_the_noise(self, device):
        stock = build(device, _around_the_host, layer=Layer(UNRECORDABLE["a branch on values"][0]))
        wb.accelerate(fast := copy.deepcopy(stock))
        x, calls = torch.randn(2, 3, 20, device=device), []
        fast(x), fast(x)
        stock.gains[0] = fast.gains[0] = 2.0
        (found, our_draw), (expected, next_draw) = seeded(fast, x), seeded(stock, x)
        assert_near(found, expected, 1e-5)
        assert torch.equal(our_draw, next_draw)
        fast.layer.register_forward_hook(lambda *_: calls.append(1))
        with pytest.warns(RuntimeWarning, match="has a hook"):
            fast(x)
        assert calls == [1]
