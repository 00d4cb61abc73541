"""New lengths replay the CUDA graph of their bucket. On a CPU, the kernels' PyTorch fallbacks do the masking."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.helpers import assert_near, in_matrix, need
from tests.models.vocoder import test_codecs
from tests.models.vocoder.small import Layer, seeded
from tests.models.vocoder.test_tracer import TRACED, build
from workbench import runtime
from workbench.bench import codecs
from workbench.bench.suites.codecs import inputs_for
from workbench.graph.ir import meta
from workbench.graph.passes import buckets, padded_runs
from workbench.kernels import Kernel
from workbench.kernels._common.torch_internals import nan_filled_allocations, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
LENGTHS = (41, 42, 43, 50, 45, 44, 47, 46)  # one bucket


@pytest.fixture
def outside(device, replays, monkeypatch):
    """The operations that have been left outside a bucket's graph. It also fills unwritten memory with NaN."""
    need("triton")
    if device == "cpu":

        def fail(*args, **kwargs):
            raise runtime.KernelError("no GPU")

        monkeypatch.setattr(runtime, "select_backend", lambda *given: "triton")
        monkeypatch.setattr(runtime, "warn_kernel_fallback", bool)
        monkeypatch.setattr("workbench.kernels.conv.gpu.convolve", fail)
        monkeypatch.setattr(Kernel, "launch", fail)
    found, schedule, capture = set(), buckets._schedule, padded_runs.PaddedRun._capture

    def noting(graph, padding):
        found.update(meta(node).operation for node in graph.calls if node not in padding.safe)
        return schedule(graph, padding)

    def must_succeed(self, inputs):
        capture(self, inputs)
        assert not self._has_failed

    monkeypatch.setattr(buckets, "MIN_NODES", 1)
    monkeypatch.setattr(buckets, "_schedule", noting)
    monkeypatch.setattr(padded_runs.PaddedRun, "_capture", must_succeed)
    with nan_filled_allocations():
        yield found


def compare(stock, device, lengths=LENGTHS, silent=0, batches=None):
    wb.accelerate(fast := copy.deepcopy(stock))
    for index, frames in enumerate(lengths):
        x = torch.randn(batches[index] if batches else 2, 3, frames, device=device) * (index >= silent)
        (expected, next_draw), (found, our_draw) = seeded(stock, x), seeded(fast, x)
        assert_near(found, expected, 2e-5)
        assert torch.equal(our_draw, next_draw)


def opaque(function):
    """A submodule that is too large to be traced."""
    layer = Layer(function)
    layer.parts = nn.ModuleList(nn.Identity() for _ in range(7))
    return layer


def _attention(x, is_causal):
    return F.scaled_dot_product_attention(*[x.mT[:, None]] * 3, is_causal=is_causal)[:, 0].mT


def _round_trip(self, x):
    window = self.window * 1
    spectrum = torch.stft(x[:, 0], 8, 2, 6, window, return_complex=True)
    return torch.istft(spectrum * 1j**0.3, 8, 2, 6, window)[:, None].repeat(1, 4, 1)


IGNORE_PADDING = {
    "causal attention": lambda self, x: _attention(x, True),
    "a running sum": lambda self, x: x.cumsum(2) / 9,
    "a codebook": lambda self, x: F.embedding(x.argmax(1) + 1, torch.eye(5, 4, device=x.device)).mT,
    "indices from values": lambda self, x: F.embedding((x[:, 0].tanh() * 1.9 + 2).long(), torch.eye(4).to(x)).mT,
    "positions": lambda self, x: x + torch.arange(x.shape[2], device=x.device).sin(),
    "a norm of each step": lambda self, x: F.layer_norm(x.mT, (4,)).mT,
    "upsampling": lambda self, x: x.repeat_interleave(3, 2),
}
NEED_THE_END = {
    "full attention": lambda self, x: _attention(x, False),
    "a mean": lambda self, x: x - x.mean(2, keepdim=True),
    "a peak": lambda self, x: x / (x.abs().amax() + 1e-3),
    "the least size": lambda self, x: x + (x.abs() + 1).amin(),
    "a median": lambda self, x: x - x.median(),
    "the length": lambda self, x: x * (40 / x.shape[2]),
    "time reversed": lambda self, x: x.flip(2),
    "a roll": lambda self, x: x.roll(1, 2),
    "one step ahead": lambda self, x: x + 1e-3 * F.max_pool1d(x, 3, 1, 1),
    "the last step": lambda self, x: torch.cat([x[..., :-1], 2 * x[..., -1:]], 2),
    "interpolation": lambda self, x: F.interpolate(x, scale_factor=2, mode="linear"),
    "a branch inside the bucket": lambda self, x: x if x.shape[2] > 92 else -x,
    "a length rounded up": lambda self, x: F.pad(x, (0, -x.shape[2] % 4)),
}


@pytest.mark.parametrize("name", [*IGNORE_PADDING, *NEED_THE_END])
def test_a_submodule_is_padded_only_if_that_changes_nothing(device, name, outside, replays):
    """The first calls are silent, as a warm-up often is, so they show nothing of this."""
    layer = opaque({**IGNORE_PADDING, **NEED_THE_END}[name])
    stock = build(device, lambda self, x: self.conv(self.layer(x - self.up.bias[:, None])), layer=layer)
    compare(stock, device, silent=3)
    assert ("module" in outside, bool(replays)) == (name in NEED_THE_END, True)


@pytest.mark.parametrize("name", [*IGNORE_PADDING, *NEED_THE_END])
def test_the_same_operations_traced(device, name, outside, replays):
    middle = {**IGNORE_PADDING, **NEED_THE_END}[name]
    compare(build(device, lambda self, x: self.conv(middle(self, x))), device, silent=3 * (name in NEED_THE_END))
    assert not (outside and name in IGNORE_PADDING)


@pytest.mark.parametrize("name", TRACED)
def test_whatever_is_traced(device, name, outside, replays):
    compare(build(device, TRACED[name]), device)
    assert replays


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_a_padding_follows_the_true_end(device, mode, outside):
    compare(build(device, lambda self, x: self.conv(F.pad(self.conv(x), (2, 5), mode).sin())), device)
    assert not outside


def test_a_fixed_crop_and_a_length_that_a_submodule_returns(device, outside):
    def middle(self, x):
        y, length = self.layer(x)
        return self.conv(y[..., : length - 3]) + self.conv(x)[..., :5].mean(2, keepdim=True) + length

    compare(build(device, middle, layer=opaque(lambda self, x: (x.tanh(), x.shape[2] // 2 * 2))), device)
    assert "module" in outside


def test_an_stft_and_its_inverse(device, outside, runs):
    stock = build(device, lambda self, x: _round_trip(self, x[..., 1:]), window=nn.Parameter(torch.hann_window(6)))
    compare(stock, device)
    assert not outside
    assert not any(meta(node).needs_host for node in runs[-1].graph.calls)


def test_the_batch_size_is_not_taken_for_a_length(device, outside, replays):
    compare(build(device, TRACED["noise"]), device, [41] * 4 + [*LENGTHS[1:]], batches=[4, 5, 6, 5] + [2] * 7)
    assert len(replays) >= 3


def test_buckets_share_a_masked_graph_only_if_they_need_the_same(device, outside, monkeypatch):
    built, masked = [], padded_runs._masked
    monkeypatch.setattr(padded_runs, "_masked", lambda *given: (built.append(given), masked(*given))[1])
    lengths = [first + step for first in (41, 52, 66, 83) for step in range(4)]
    compare(build(device, lambda self, x: self.conv(x).cos()), device, lengths)
    assert (len(built), outside) == (1, set())
    layer = opaque(lambda self, x: x.flip(2) if x.shape[2] > 2 * 64 + 3 else x.cos())  # only short clips can be padded
    compare(build(device, lambda self, x: self.conv(self.layer(x)), layer=layer), device, lengths)
    assert (len(built), outside) == (1 + 3, {"module"})  # the whole, and the parts before and after the layer


def test_a_call_with_nan_does_not_spoil_the_next(device, outside):
    stock = build(device, lambda self, x: self.layer(x), layer=opaque(IGNORE_PADDING["causal attention"]))
    wb.accelerate(fast := copy.deepcopy(stock))
    for frames in (41, 42, 43, 50):
        fast(torch.randn(1, 3, frames, device=device) * (torch.nan if frames == 50 else 1))
    assert_near(fast(x := torch.randn(1, 3, 44, device=device)), stock(x), 1e-5)


QUICK = ["DAC encode", "SNAC", "Mimi", "UnivNet", "Vocos"]
LEFT_OUTSIDE = {"DAC encode": {"mse_loss"}, "Kokoro": {"interpolate", "__getitem__"}}


@pytest.mark.parametrize("name", [*QUICK, *in_matrix(*[name for name in codecs.BUILDERS if name not in QUICK])])
def test_a_codec_replays_all_of_a_new_length(device, name, outside, replays):
    codec = test_codecs.build(name, device)
    wb.accelerate(fast := codec.copy())
    for frames in (41, 49, 43, 48, 42, 44, 47, 46, 45):
        inputs, results = inputs_for(codec, frames, device, torch.float32), []
        for model in (fast, codec.model):
            torch.manual_seed(0)
            results.append(tensors_in(getattr(model, codec.method)(**inputs)))
        for found, expected in zip(*results, strict=True):
            assert_near(found.float(), expected.float(), 1e-4)
    assert len(replays) >= 3
    assert outside == LEFT_OUTSIDE.get(name, set())
