"""PyTorch's arithmetic between our kernels runs on channels-last signals, and all else gets the stock layout."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder import test_buckets
from tests.models.vocoder.small import Layer
from tests.models.vocoder.test_buckets import outside  # noqa: F401
from tests.models.vocoder.test_tracer import compare
from workbench.graph import ops
from workbench.graph.passes.cost_model import Cost
from workbench.kernels.conv import tiling

CHANNELS = 16


def between_convolutions(device, function, channels=CHANNELS):
    torch.manual_seed(0)
    middle = Layer(function)
    middle.wide, middle.weight = nn.Conv1d(channels, 2 * channels, 1), nn.Parameter(torch.randn(channels))
    middle.up, middle.down = nn.Linear(channels, 32), nn.Linear(32, channels)
    return nn.Sequential(nn.Conv1d(3, channels, 3, padding=1), middle, nn.Conv1d(channels, 2, 3)).to(device)


def transposes(engine):
    """The number of signals, other than the output, that are put into the stock layout."""
    return sum(node.target is ops.as_stock for node in engine.graph.calls) - 1


def _gate(self, x):
    both = self.wide(x)
    return torch.tanh(both[:, : x.shape[1]]) * torch.sigmoid(both[:, x.shape[1] :])


def _chunks(self, x):
    first, second = self.wide(x).chunk(2, 1)
    return first * second.sigmoid()


def _rms_norm(self, x):
    rows = x.transpose(1, 2).to(torch.float32)
    return self.weight * (rows * torch.rsqrt(rows.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _location_variable_convolution(self, x):
    filters = self.wide(x).view(len(x), 2, x.shape[1], -1).contiguous()
    windows = F.pad(x, (1, 0)).unfold(2, 2, 1)[:, :2]
    return torch.einsum("bstk,bkot->bots", windows, filters).contiguous().view(*x.shape, 2).sum(3)


FRAMEWISE = {
    "a WaveNet's gate": _gate,
    "chunks": _chunks,
    "an RMS norm": lambda self, x: _rms_norm(self, x).transpose(1, 2),
    "a norm over channels": lambda self, x: (x - x.mean(1, True)) / (1 + x.var(1, keepdim=True)).sqrt(),
    "reversed operands": lambda self, x: 2 / (1 + x * x) - (1 - x) ** 2,
    "in place": lambda self, x: x.square().add_(1).log_(),
    "a view that splits the channels": lambda self, x: self.wide(x).view(len(x), 2, x.shape[1], -1).sum(1),
}
ANY_LAYOUT = FRAMEWISE | {
    "a view that needs a copy": lambda self, x: x.view(len(x), -1).cos().view(x.shape),
    "a location-variable convolution": _location_variable_convolution,
    "a deviation over time": lambda self, x: x * x.std(2, keepdim=True).reciprocal(),
}
STOCK_LAYOUT = {
    "noise": lambda self, x: x + torch.randn_like(x.cos()),
    "dropout": lambda self, x: F.dropout(x.cos(), 0.5),
    "a random activation": lambda self, x: F.rrelu(x, training=True),
    "strides": lambda self, x: x.cos().as_strided(x.shape, (x.shape[1] * x.shape[2], 1, x.shape[1])),
    "a view as another type": lambda self, x: x.cos().exp().view(torch.int32) / 2**30,
    "one of two readers": lambda self, x: (y := x.cos()) * y.abs() + torch.rand_like(y),
}


@pytest.mark.parametrize("name", ANY_LAYOUT)
def test_arithmetic_that_leads_back_to_a_kernel_needs_no_transpose(device, name, runs):
    compare(between_convolutions(device, ANY_LAYOUT[name]), device)
    assert (len(runs), max(map(transposes, runs))) == (4, 0)
    assert runs[0].graph.cost.transposes == 2  # the input and the output


@pytest.mark.parametrize("name", STOCK_LAYOUT)
def test_what_depends_on_the_layout_gets_the_stock_one(device, name, runs):
    compare(between_convolutions(device, STOCK_LAYOUT[name]), device)
    assert (len(runs), min(map(transposes, runs))) == (4, 1)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.norm(dim=2),
        lambda x: x.square().sum(2),
        lambda x: x.var(2),
        lambda x: torch.einsum("bct,bct->bc", x, x),
        lambda x: torch.einsum("bct,bdt->bcd", x, x).mean(2),
    ],
)
def test_a_long_sum_is_as_exact_as_eagers(device, reduce, runs, monkeypatch):
    monkeypatch.setattr(Cost, "is_slower", lambda *given: False)
    stock = between_convolutions(device, lambda self, x: x * reduce(x)[..., None])
    x = torch.randn(1, 3, 200_000, device=device)
    expected, _ = copy.deepcopy(stock).double()(x.double()), wb.accelerate(fast := copy.deepcopy(stock))
    assert (fast(x) - expected).norm() <= 1.5 * (stock(x) - expected).norm() + 1e-6 * expected.norm()
    assert runs


def test_few_channels_are_transposed(device, runs):
    compare(between_convolutions(device, _gate, channels=4), device)
    assert transposes(runs[0]) == 1


def test_a_result_that_the_caller_gets_keeps_the_stock_layout(device):
    stock = between_convolutions(device, _gate)[:2]
    assert "fused 2 convolutions" in repr(compare(stock, device))  # `compare` checks the strides


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "autocast"])
def test_linear_layers_after_an_rms_norm_run_on_the_signal(device, mode, runs):
    stock = between_convolutions(device, lambda self, x: x + self.down(F.gelu(self.up(_rms_norm(self, x)))).mT)
    x, dtype = torch.randn(2, 3, 37, device=device), torch.bfloat16 if mode == "bfloat16" else torch.float32
    stock, x = stock.to(dtype), x.to(dtype)
    expected, patch = copy.deepcopy(stock).double()(x.double()), wb.accelerate(fast := copy.deepcopy(stock))
    with torch.autocast(device, torch.bfloat16) if mode == "autocast" else contextlib.nullcontext():
        found, eager = fast(x), stock(x)
    assert found.dtype == eager.dtype
    assert (found - expected).norm() <= 1.5 * (eager - expected).norm() + 1e-6 * expected.norm()
    if tiling.suits_linear(torch.device(device), found.dtype):
        assert ("2 linear layers" in repr(patch), transposes(runs[0])) == (True, 0)


@settings(max_examples=25)
@example(names=["dropout", "a view that splits the channels"], flip=False)  # a guard fails after the draw
@given(names=st.lists(st.sampled_from([*ANY_LAYOUT, *STOCK_LAYOUT]), min_size=2, max_size=4), flip=st.booleans())
def test_any_chain_of_these_gives_the_stock_result(device, names, flip):
    def chain(self, x):
        for name in names:
            x = (ANY_LAYOUT | STOCK_LAYOUT)[name](self, x.contiguous()).clamp(-2, 2)
            x = x.mT.contiguous().mT if flip else x
        return x

    compare(between_convolutions(device, chain), device, [(2, 21), (1, 16)], 1e-4)


@pytest.mark.parametrize("name", FRAMEWISE)
def test_new_lengths_still_share_a_graph(device, name, outside):  # noqa: F811
    test_buckets.compare(between_convolutions(device, FRAMEWISE[name]), device)
    assert not outside


@pytest.mark.parametrize("name", FRAMEWISE)
def test_a_stream_gives_the_whole_call(device, name):
    stock, x = between_convolutions(device, FRAMEWISE[name]), torch.randn(1, 3, 90, device=device)
    wb.accelerate(fast := copy.deepcopy(stock))
    stream = wb.Stream(fast)
    assert_near(torch.cat([*map(stream.push, x.split(7, -1)), stream.flush()], -1), stock(x), 1e-5)
