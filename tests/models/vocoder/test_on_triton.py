"""Whole models on the Triton kernels. With no GPU, test_triton_without_gpu.py runs this in the interpreter."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests import zoo
from tests.helpers import assert_near, in_matrix
from tests.models.streaming.common import streamed
from tests.models.vocoder.small import small
from tests.models.vocoder.test_fusion_groups import compiler, fusing, twins  # noqa: F401
from tests.models.vocoder.test_tracer import TRACED, build
from workbench.graph import ops, passes
from workbench.graph.engine import Engine
from workbench.graph.passes import buckets
from workbench.graph.tracing import trace
from workbench.kernels.conv import tiling
from workbench.models.state import activation_of
from workbench.models.streaming import offline, plan

pytestmark = [pytest.mark.backends("triton"), pytest.mark.filterwarnings("ignore::FutureWarning")]


def fused(model, *inputs):
    traced = trace(model, "__call__", inputs, {}, inputs[0].device, activation_of=activation_of)
    return passes.optimise(traced, inputs[0].device, "triton", {})


def check(model, x):
    wb.accelerate(model, graphs=False)
    engine = Engine(fused(model, x), x.device)
    torch.manual_seed(0)
    found = engine([x[..., 2:]])
    torch.manual_seed(0)
    assert_near(found, model(x[..., 2:]), 1e-5)


@pytest.mark.parametrize("name", ["BigVGAN, linear Snake, AMPBlock2", "SNAC"])
def test_a_real_class(where, name):
    model, x = zoo.build(name, where.device)
    check(model, x[:1, :, :6])


@pytest.mark.parametrize(
    "middle",
    [
        TRACED["padding to a multiple"],
        TRACED["shifts and scales"],
        lambda self, x: torch.nn.functional.instance_norm(x) * self.alpha,
    ],
)
def test_strides_crops_and_norms(where, middle):
    check(build(where.device, middle), torch.randn(2, 3, 20, device=where.device))


def _styled(self, x, style):
    scale, shift = self.style(style)[..., None].chunk(2, 1)
    x = self.conv(x + self.conv(x) * torch.randn(len(x), 1, x.shape[2], device=x.device))
    return self.conv(torch.nn.functional.instance_norm(x) * (1 + scale) + shift) + x


ONE_REGION = ["style", "padding to a multiple"]


@pytest.mark.parametrize("name", [*ONE_REGION, *in_matrix(*sorted(TRACED.keys() - ONE_REGION))])
def test_new_lengths_share_the_graph_of_their_bucket(where, name, replays, monkeypatch, request):
    monkeypatch.setattr(buckets, "MIN_NODES", 1)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)  # it fills the padding with NaN
    styled = name == "style"
    model = build(where.device, _styled, style=torch.nn.Linear(5, 8)) if styled else build(where.device, TRACED[name])
    wb.accelerate(model, graphs=False)

    def inputs(frames):
        return [torch.randn(2, 3, frames, device=where.device), *[torch.randn(2, 5, device=where.device)] * styled]

    graph = fused(model, *(x := inputs(20)))
    engine = Engine(graph, x[0].device, bucketed=True)
    for frames in (21, 22, 23, 25, 24, 21):
        x = inputs(frames)
        torch.manual_seed(frames)
        found = engine(x)
        torch.manual_seed(frames)
        assert_near(found, model(*x), 1e-5)
    assert len(replays) >= 2
    assert len(engine.graphs.buckets) == 1 or name not in ONE_REGION


@pytest.mark.parametrize("name", ["conv_kernel", *in_matrix("partial_sums_kernel", "checksum_kernel")])
def test_a_kernel_that_fails_leaves_the_rest_of_a_bucket_on_triton(where, name, replays, break_kernels, monkeypatch):
    monkeypatch.setattr(buckets, "MIN_NODES", 1)
    refused, built = break_kernels(lambda launch: launch.kernel.__name__ == name)
    model = build(where.device, lambda self, x: self.conv(torch.nn.functional.instance_norm(x) * self.alpha) + x)
    wb.accelerate(model, graphs=False)
    clips = [torch.randn(2, 3, frames, device=where.device) for frames in (21, 22, 23, 25, 24)]
    device = clips[0].device
    engine = Engine(fused(model, clips[0]), device, bucketed=True)
    engine._checksum.backend = "triton"  # also in the interpreter
    with pytest.warns(RuntimeWarning, match=f"could not build {name}") as said:
        results = [engine([x]) for x in clips]
    for found, x in zip(results, clips, strict=True):
        assert_near(found, model(x), 1e-5)
    assert (sum("workbench" in str(each.message) for each in said), len(replays) >= 2, bool(refused)) == (1, True, True)
    assert {"conv_kernel", "partial_sums_kernel", "checksum_kernel"} - set(built) == {name}


def test_streams_and_masked_batches(where, monkeypatch):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(plan, "select_backend", lambda *given: "triton")
    monkeypatch.setattr(offline, "_overlap_save", lambda model, field, clips, max_frames: dict.fromkeys(clips))
    stock, x = small(where.device, lambda self, x: self.conv(x)[..., 1:].tanh())
    wb.accelerate(fast := copy.deepcopy(stock))
    clips = [torch.randn(3, frames).to(x) for frames in (150, 40, 149, 77)]
    for result, clip in zip(wb.run_batched(fast, clips), clips, strict=True):
        assert_near(result, stock(clip[None])[0], 1e-5)
    assert_near(streamed(fast, clips[1][None], sizes=[10]), stock(clips[1][None]), 1e-5)


@pytest.mark.parametrize("name", list(zoo.OTHER_FILTERS)[:2])
def test_other_filters_in_a_masked_batch(where, name, monkeypatch):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(plan, "select_backend", lambda *given: "triton")
    monkeypatch.setattr(offline, "_overlap_save", lambda model, field, clips, max_frames: dict.fromkeys(clips))
    stock, x = small(where.device, act=zoo.other_filters(name))
    wb.accelerate(fast := copy.deepcopy(stock))
    clips = [torch.randn(3, frames).to(x) for frames in (60, 41)]
    for result, clip in zip(wb.run_batched(fast, clips), clips, strict=True):
        assert_near(result, stock(clip[None])[0], 1e-5)


@pytest.mark.parametrize("allowed", [False, True])
def test_a_linear_layers_input_is_rounded_to_tf32_only_if_matmuls_allow_it(where, allowed, matmul_tf32, monkeypatch):
    monkeypatch.setattr(tiling, "uses_tf32", lambda device: True)
    matmul_tf32(allowed)

    class Block(nn.Sequential):
        def forward(self, x):
            return self[2](F.gelu(self[1](self[0](x).mT))).mT

    model = Block(nn.Conv1d(16, 16, 3, groups=16), nn.Linear(16, 48), nn.Linear(48, 16)).to(where.device)
    x = torch.randn(2, 16, 30, device=where.device)
    graph, exact = fused(model, x), copy.deepcopy(model).double()(x.double())
    assert ((Engine(graph, x.device)([x]) - exact).norm() / exact.norm() > 1e-6) == allowed


def test_rounding_to_tf32_early_gives_the_same(where, monkeypatch):
    monkeypatch.setattr(tiling, "uses_tf32", lambda device: True)
    model, x = small(
        where.device, lambda self, x: self.conv(self.conv(y := self.conv(x)).relu()) + self.conv(y.relu()) + y
    )
    x[1, 0, 3] = torch.nan
    exact = model(x)
    wb.accelerate(model, graphs=False)

    def run():
        graph = fused(model, x)
        return Engine(graph, x.device)([x]), sum(node.target is ops.for_rounded_input for node in graph.calls)

    early, count = run()
    monkeypatch.setattr(passes, "round_in_producers", lambda graph: graph)
    torch.testing.assert_close(early, run()[0], rtol=0, atol=1e-6, equal_nan=True)
    assert count >= 3
    assert early[1].isnan().any()
    assert 1e-5 < (early[0] - exact[0]).norm() / exact[0].norm() < 2e-3


def test_small_masked_batches_share_a_few_shapes(where, monkeypatch):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(plan, "select_backend", lambda *given: "triton")
    stock, x = small(where.device)
    wb.accelerate(fast := copy.deepcopy(stock))
    shapes, call = set(), Engine.__call__
    monkeypatch.setattr(
        Engine,
        "__call__",
        lambda self, given, *more: shapes.add(len(given) > 1 and given[0].shape) or call(self, given),
    )
    for lengths in ([33, 40, 21, 35, 30], [47, 20, 21, 22, 23, 48], [41, 25, 39, 26, 27]):
        clips = [torch.randn(3, frames).to(x) for frames in lengths]
        for result, clip in zip(wb.run_batched(fast, clips), clips, strict=True):
            assert_near(result, stock(clip[None])[0], 1e-5)
    assert shapes - {False} == {(6, 3, 48)}


def test_no_group_is_checked_on_the_arbitrary_padding_of_a_masked_batch(where, compiler, replays, monkeypatch):  # noqa: F811
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(plan, "select_backend", lambda *given: "triton")
    stock, fast = twins(where.device, lambda self, x: x * x.erf())
    clips = [torch.randn(3, frames, device=where.device) for frames in (40, 21, 33)]
    wb.run_batched(fast, clips)
    compiler.sources.clear()  # of the calls that measured the model
    for _ in range(4):
        assert_near(wb.run_batched(fast, clips)[1], stock(clips[1][None])[0], 1e-5)
    assert (bool(replays), compiler.sources) == (True, [])
