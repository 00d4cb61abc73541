"""The passes that move linear layers onto signals, join residual units, split STFTs and spread branches on streams."""

import contextlib
import copy
import itertools
import weakref
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder.small import steps_of
from tests.models.vocoder.test_tracer import build, compare
from workbench.graph import cuda_graphs, ops
from workbench.graph.ir import Graph, GuardFailure, meta
from workbench.graph.passes import branches, stft
from workbench.graph.passes.outlining import whole
from workbench.graph.program import Program, value_of_constant
from workbench.graph.tracing import trace
from workbench.kernels.conv import op, tiling


class ConvNeXt(nn.Module):
    def __init__(self, flip, conditioned):
        super().__init__()
        self.depthwise, self.norm = nn.Conv1d(16, 16, 7, padding=3, groups=16), nn.LayerNorm(16)
        self.up, self.down, self.gamma = nn.Linear(16, 48), nn.Linear(48, 16, bias=False), nn.Parameter(torch.randn(16))
        self.flip, self.conditioned = flip, conditioned

    def forward(self, x):
        y = self.norm(self.flip(self.depthwise(x)))
        y = y * x.mean(2)[:, None] + y.shape[1] / 9 if self.conditioned else y
        return x + self.flip(self.gamma * self.down(F.gelu(self.up(y))))


@pytest.mark.parametrize("conditioned", [False, True])
@pytest.mark.parametrize("flip", [lambda x: x.mT, lambda x: x.transpose(-1, 1), lambda x: x.permute((0, 2, 1))])
def test_a_convnext_block(device, flip, conditioned, runs):
    stock = nn.Sequential(nn.Conv1d(3, 16, 1), ConvNeXt(flip, conditioned), ConvNeXt(flip, conditioned)).to(device)
    patch = compare(stock, device, [(2, 16), (2, 21), (3, 48)])
    if tiling.suits_linear(torch.device(device), torch.float32):
        assert all(part in repr(patch) for part in ("4 linear layers", "3 convolutions", "2 GELUs", "2 sums"))
        assert conditioned or sum(node.target is ops.as_stock for node in runs[-1].graph.calls) == 1


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, x: F.layer_norm(x.mT, x.mT.shape[1:]).mT,
        lambda self, x: (x.mT * x.mT[:, :, :1] - x.mT[0]).mT,
        lambda self, x: (2 / (x.mT.abs() + 1) + torch.ones(3, 1, 1, 1).to(x)).sum(0).mT,
        lambda self, x: (x.mT + 1).view(len(x), -1, 2, 2).flatten(2).mT,
        lambda self, x: x + torch.randn_like(F.relu(x.mT)).mT,
    ],
)
def test_other_work_on_a_transpose(device, middle):
    compare(build(device, middle), device)


@pytest.mark.backends("triton")
@pytest.mark.parametrize(("channels", "affine", "broken"), [(16, True, False), (100, False, False), (24, True, True)])
def test_a_layer_norm_joins_a_depthwise_convolution(where, channels, affine, broken, break_kernels):
    from tests.models.vocoder.test_on_triton import Engine, fused

    class Normed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).mT)

    model = Normed(nn.Conv1d(channels, channels, 7, padding=3, groups=channels), nn.LayerNorm(channels, 0.1, affine))
    for parameter in model.to(where.device).parameters():
        parameter.normal_(3)
    break_kernels(lambda launch: broken and launch.kernel.__name__ == "conv_kernel")
    engine = Engine(fused(model, x := torch.randn(2, channels, 70, device=where.device)), x.device)
    with pytest.warns(RuntimeWarning, match="could not build") if broken else contextlib.nullcontext():
        assert_near(engine([x[..., 3:]]), copy.deepcopy(model).double()(x[..., 3:].double()), 2e-6)
    assert engine.summary.startswith("fused 1 convolution, 1 layer norm")


class Unit(nn.Module):
    def __init__(self, hidden, shared):
        super().__init__()
        self.first, self.second, self.shared = nn.Conv1d(32, hidden, 3, padding=1), nn.Conv1d(hidden, 32, 1), shared

    def forward(self, x):
        y = F.elu(self.first(x))
        return F.relu(x + self.second(y)) * (y.mean() if self.shared else 1)


@pytest.mark.backends("triton")
@pytest.mark.parametrize(
    ("hidden", "shared", "kernels"), [(64, False, 1), (64, True, 2), (48, False, 2), (136, False, 2)]
)
def test_a_residual_unit_is_one_kernel_where_it_fits(where, hidden, shared, kernels):
    from tests.models.vocoder.test_on_triton import Engine, fused

    model, x = Unit(hidden, shared).to(where.device).half(), torch.randn(2, 32, 70, device=where.device).half()
    engine = Engine(fused(model, x), x.device)
    assert_near(engine([x[..., 3:]]), copy.deepcopy(model).double()(x[..., 3:].double()), 2e-3)
    assert steps_of(engine)["convolution"] == kernels or not tiling.fits_unit(
        (64, 32, 3), ops.Geometry(), 32, x.device, x.dtype
    )
    assert "2 convolutions, 1 ELU" in engine.summary


def split(function, x, **parts):
    model = nn.Module()
    for name, part in parts.items():
        model.register_buffer(name, part)
    model.__class__ = type("Model", (nn.Module,), {"forward": function})
    stft.split_stfts(graph := trace(model, "__call__", (x,), {}, x.device))
    graph.eliminate_dead_code()
    return Program(graph), [node.target for node in graph.calls]


@given(
    n_fft=st.integers(4, 21), share=st.floats(0.1, 0.5), spare=st.integers(0, 1), frames=st.integers(2, 12),
    normalized=st.booleans(),
)  # fmt: skip
def test_the_inverse_stft_is_pytorchs(n_fft, share, spare, frames, normalized):
    hop, window = max(1, int(share * (n_fft - spare))), torch.hamming_window(n_fft - spare)
    x = torch.randn(2, n_fft // 2 + 1, frames, dtype=torch.complex64)

    def inverse(self, x):
        return torch.istft(x, n_fft, hop, n_fft - spare, self.window, normalized=normalized)

    program, targets = split(inverse, torch.cat([x, x], 2), window=window)
    assert ops.overlap_add in targets
    assert_near(
        program([x])[0], torch.istft(x.cdouble(), n_fft, hop, len(window), window.double(), normalized=normalized), 1e-6
    )


def test_a_window_with_gaps_is_still_refused():
    x, window = torch.randn(1, 5, 9, dtype=torch.complex64), torch.ones(8)
    program, _ = split(lambda self, x: torch.istft(x, 8, 4, window=self.window), x, window=window)
    value_of_constant(program._graph, program._graph.fx.find_nodes(op="get_attr")[0])[::4] = 0
    with pytest.raises(GuardFailure):
        program([x])


@pytest.mark.parametrize("n_fft", [8, 9])
def test_the_stft_keeps_every_bit(n_fft):
    """A model may take its phase, which jumps where a rounding changes a sign."""

    def forward(self, x):
        return torch.stft(x, n_fft, 2, window=torch.hann_window(n_fft), return_complex=True)

    program, targets = split(forward, torch.randn(2, 30))
    assert ops.pad in targets
    assert torch.equal(program([x := torch.randn(2, 41)])[0], forward(None, x))


def test_tensors_that_a_model_builds_from_numbers_are_traced(device, runs):
    def middle(self, x):
        phase = torch.distributions.Uniform(-1, 1, validate_args=True).sample((len(x), 4, 1)).to(x.device)
        return x * torch.FloatTensor([[1], [2], [3], [4]]).to(x.device) + phase + torch.zeros(x.shape).to(x.device)

    assert compare(build(device, middle), device, [(2, 21), (2, 30)]).skipped == {}
    assert runs[0] is runs[-1]


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, x: x * torch.FloatTensor([x.shape[2]]).to(x.device),
        lambda self, x: x * torch.FloatTensor([x.sum()]).to(x.device),
        lambda self, x: x * torch.FloatTensor(x.detach().cpu().double().numpy()[0, 0, :1].tolist()).to(x.device),
    ],
)
@pytest.mark.filterwarnings("ignore:workbench")
def test_a_tensor_built_from_a_size_or_a_value_is_no_constant(device, middle):
    compare(build(device, middle), device)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.lists(st.integers(0, 6), max_size=3), st.integers(-2, 2)), min_size=8, max_size=30))
def test_streams_keep_every_dependency_and_the_memory_that_they_share(calls):
    """A call is one of our kernels (-2), or PyTorch's. That returns a new tensor (-1), or a view of one argument."""
    graph, view_of = Graph(), {}
    nodes = [graph.input("x")]
    for indices, kind in calls:
        sources, target = [nodes[-1 - at % len(nodes)] for at in indices], ops.convolve if kind == -2 else max
        nodes.append(graph.call(target, *sources, operation="call", static=False, required=True, layer=len(nodes)))
        view_of[len(nodes) - 1] = kind % len(sources) if sources and kind >= 0 else None
    spread = branches.on_streams(whole(graph.finish([])))
    last_use = {value: node for node in spread.calls for value in (node, *node.all_input_nodes)}
    current, done, events = 0, [set() for _ in range(cuda_graphs.MAX_STREAMS)], {}
    base, streams, users, alive = {}, {}, defaultdict(set), set()
    for node in spread.calls:
        if node.target is cuda_graphs.use_stream:
            done[current := node.args[0]].update(*map(events.get, node.args[1]))
        elif node.target is cuda_graphs.record_event:
            events[node] = set(done[current])
        elif node.target is cuda_graphs.join_streams:
            done = [set().union(*done)] * len(done)
        else:
            sources = [each for each in node.all_input_nodes if each.op != "placeholder"]
            assert done[current].issuperset(sources)
            done[current].add(node)
            streams[node], at = current, view_of[meta(node).layer]
            base[node] = node if at is None else base.get(node.args[at])
            alive.add(node)
            for each in (node, *sources):
                users[base[each]].add(node)
        freed = {base[each] for each in alive}
        alive = {each for each in alive if last_use[each] is not node}
        for storage in freed - {None, *map(base.get, alive)}:  # the stream that allocated it may now write to it
            assert done[streams[storage]] >= users[storage]
    assert (len(streams), spread.calls[-1].target) == (len(calls), cuda_graphs.join_streams)


@pytest.mark.parametrize(("max_graphed", "most"), [(0, 5), (1 << 26, 9)])
def test_parallel_branches_keep_few_signals_alive(device, max_graphed, most, replays, monkeypatch):
    monkeypatch.setattr("workbench.graph.engine.MAX_GRAPHED_ELEMENTS", max_graphed)
    wb.accelerate(model := wb.bench.vocoder("tiny").to(device))
    signals, counts, convolve = [], [], op.convolve

    def counting(*args):
        signals.append(weakref.ref((results := convolve(*args))[0]))
        counts.append(sum(each() is not None for each in signals))
        return results

    monkeypatch.setattr(op, "convolve", counting)
    for _ in range(4):
        model(torch.randn(1, 100, 4, device=device))
    assert 3 <= max(counts) <= most


def test_a_vocoders_three_blocks_get_three_streams(runs):
    wb.accelerate(model := wb.bench.vocoder("tiny"))
    model(torch.randn(1, 100, 4))
    branches.on_streams(runs[-1]._folded, streams := {})
    first = [
        {at for node, at in streams.items() if meta(node).layer.startswith(f"resblocks.{n}.convs1")} for n in range(3)
    ]
    assert all(len(a) == 1 and a != b for a, b in itertools.permutations(first, 2))
