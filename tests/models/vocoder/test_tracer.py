"""Whatever a model does between its convolutions, the accelerated one gives the stock result."""

import copy
import functools
import math
import operator
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import workbench as wb
from tests.helpers import assert_near
from tests.models.vocoder.small import Layer, seeded, small, steps_of
from workbench.graph import ops
from workbench.models.state import installed_state
from workbench.models.vocoder import network

SHAPES = [(2, 21), (2, 21), (1, 13), (3, 30)]
GLOBAL = torch.ones(1)


def compare(stock, device, shapes=SHAPES, tolerance=1e-5, **kwargs):
    patch = wb.accelerate(fast := copy.deepcopy(stock))
    for batch, frames in shapes:
        x = torch.randn(batch, 3, frames, generator=torch.Generator().manual_seed(frames)).to(device)
        (expected, next_draw), (found, our_draw) = (seeded(model, x, **kwargs) for model in (stock, fast))
        assert_near(found, expected, tolerance)
        assert (found.dtype, found.stride(), our_draw.tolist()) == (
            expected.dtype,
            expected.stride(),
            next_draw.tolist(),
        )
    return patch


def _accumulate(self, x):
    total = alias = self.conv(x)
    total += x
    total /= 2
    return alias + total + x + self.conv(x) + F.leaky_relu(alias, 0.3, inplace=True) + alias + x + x


def _assign(self, x):
    x[:, 0, 3:] = x[:, 1, :-3] * 2
    return self.conv(x).clamp_(min=-0.1)


def _forgiving(self, x):
    try:
        return x.view(7, 4, 63)
    except RuntimeError:
        return -x


def _pad_to_a_multiple(self, x):
    length = x.shape[-1]
    return F.conv1d(F.pad(x, (1, math.ceil(length / 6) * 6 - length)), self.conv.weight, stride=2)[..., : length // 2]


def _sizes_in_tensors(self, x):
    extra = (torch.ceil(x.shape[-1] / self.hop).to(torch.int64) * self.hop - x.shape[-1]).item()
    return self.conv(F.pad(x, (self.hop, extra)))[..., self.hop // 2 :]


TRACED = {
    "in place": _accumulate,
    "assignment": _assign,
    "a reduction": lambda self, x: x - x.mean(),
    "isinstance": lambda self, x: 3 * x + 1 if isinstance(x, torch.Tensor) and isinstance(x.size(2), int) else x,
    "a branch on channels": lambda self, x: 2 * x if self.post(x).shape[1] == x.shape[1] else x,
    "arithmetic with the length": lambda self, x: x / x.shape[-1] ** 0.5 + x.numel() / 100,
    "padding to a multiple": _pad_to_a_multiple,
    "sizes in tensors": _sizes_in_tensors,
    "a constant": lambda self, x: (x + torch.tensor(1.0)) * torch.rsqrt(torch.tensor(2)),
    "shifts and scales": lambda self, x: ((self.conv(x) - x.mean(2, keepdim=True)) * self.alpha + 1) * 3 - 2 - 1,
    "an attribute": lambda self, x: x + self.features.to(x) + self.alpha.exp(),
    "add with alpha": lambda self, x: x.add(self.conv(x), alpha=2),
    "an activation read twice": lambda self, x: x + self.act(x),
    "a view": lambda self, x: x.view(x.size(0), 2, -1).flip(1).view(x.shape),
    "a transposed view": lambda self, x: (x.mT.contiguous().mT + x).mT.view(-1, 4).view(x.size(0), -1, 4).mT,
    "noise": lambda self, x: x + torch.randn(x.shape[0], 1, x.shape[2], device=x.device) * self.conv(x),
    "noise like a signal": lambda self, x: x + torch.randn_like(x) + 0 * torch.rand([]),
    "a shape as an argument": lambda self, x: x + x.new(x.size()).normal_(),
    "dropout": lambda self, x: F.dropout(x, 0.5) + F.dropout(x, 0.5, training=False),
    "gates": lambda self, x: math.prod(self.conv(x).chunk(2, dim=1)).repeat(1, 2, 1) * x.sigmoid(),
    "an STFT": lambda self, x: torch.fft.irfft(torch.fft.rfft(x) * 1j, x.shape[-1]),
    "groups": lambda self, x: F.conv1d(x, self.conv.weight[:, :2], groups=2),
    "a computed filter": lambda self, x: F.conv1d(x, self.conv.bias.expand(x.shape[1], 1, 4), groups=x.shape[1]),
    "other paddings": lambda self, x: self.conv(
        F.pad(F.pad(F.pad(x, (3, 1), "reflect"), (0, 2), "replicate"), (-1, 2))
    ),
    "a mean of branches": lambda self, x: torch.stack([x, self.conv(x), self.conv(x * x)]).mean(dim=0),
    "Python's sum": lambda self, x: sum(self.conv(x * each) for each in (1, 2)) / 2,
    "a pooled condition": lambda self, x: x * self.conv(x.mean(2, keepdim=True)) + self.conv(x[..., :1]),
    "NumPy's integers": lambda self, x: F.conv1d(x, self.conv.weight, None, np.int64(1), np.int64(2)) * np.float32(2),
}


def build(device, middle, **parts):
    model, _ = small("cpu", middle, alpha=nn.Parameter(torch.rand(1, 4, 1) + 0.5), **parts)
    model.register_buffer("hop", torch.tensor(4))
    return model.to(device)


@pytest.mark.parametrize("name", TRACED)
def test_one_trace_serves_every_shape(device, name, runs):
    patch = compare(build(device, TRACED[name]), device)
    assert (len(runs), len(set(runs)), patch.skipped) == (len(SHAPES), 1, {})


@pytest.mark.parametrize(
    "middle",
    [
        lambda self, x: ((x - 0.1) * math.inf).sigmoid(),
        lambda self, x: ((2 * x + 0.1) / (self.alpha * 0)).sigmoid(),
        lambda self, x: ((F.instance_norm(x) + 0.1) * math.inf).sigmoid(),
        lambda self, x: (9 * x + 1.5 * 2**23) - 1.5 * 2**23,  # it rounds to whole numbers
    ],
)
def test_shifts_and_scales_keep_their_order(device, middle, runs):
    compare(build(device, middle), device)
    assert len(runs) == len(SHAPES)


@pytest.mark.parametrize(
    "snake",
    [
        lambda x, a: x + (1 / a) * (torch.sin(a * x) ** 2),
        lambda x, a: torch.sin(x * a).square() / (a + 1e-9) + x,
        lambda x, a: x + a.exp().reciprocal()[0] * torch.pow(torch.sin(x * a.exp()), 2),
        lambda x, a: x + (lambda s: s * s)((a * x).sin()) * a,
    ],
)
def test_an_inline_snake_is_the_epilogue_of_the_convolution_before_it(device, snake, runs):
    model = build(device, lambda self, x: self.conv(snake(x, self.alpha)) + x)
    model.alpha[0, :2, 0] = torch.tensor([-0.026, 9.5e-5])  # as in Kokoro
    assert "1 Snake" in repr(compare(model, device))
    assert steps_of(runs[0]) == {"convolution": 3, "alias-free Snake": 1}


@pytest.mark.parametrize(
    "other",
    [
        lambda x, a: x + torch.sin(a * x) ** 3 / a,
        lambda x, a: x + torch.sin(a * (2 * x)) ** 2 / a,
        lambda x, a: x - torch.sin(a * x) ** 2 / a,
        lambda x, a: x + a / (torch.sin(a * x) ** 2 + 1),
        lambda x, a: x + torch.sin(a * x) * torch.sin(x) / a,
    ],
)
def test_what_only_resembles_a_snake_is_not_taken_for_one(device, other):
    assert "1 Snake" not in repr(compare(build(device, lambda self, x: other(x, self.alpha)), device))


def test_instance_norm_and_style_scaling_take_two_passes(device, runs):
    def adain(self, x, style):
        gain, shift = self.fc(style).view(style.size(0), -1, 1).chunk(2, 1)
        return self.conv(F.leaky_relu((1 + gain) * self.norm(x + 30) + shift, 0.2))

    model = build(device, adain, fc=nn.Linear(5, 8), norm=nn.InstanceNorm1d(4, affine=True))
    model.norm.weight.normal_(), model.norm.bias.normal_()
    compare(model, device, style=torch.randn(1, 5, device=device), tolerance=3e-5)
    compare(model, device, [(3, 9)], style=torch.randn(3, 5, device=device), tolerance=3e-5)
    assert [(steps_of(each)["instance norm"], steps_of(each)["pointwise"]) for each in runs[-2:]] == [(1, 1)] * 2


OPERATIONS = [
    lambda self, a, b: self.conv(a),
    lambda self, a, b: self.conv(a) + b,
    lambda self, a, b: a + b,
    lambda self, a, b: a * b,
    lambda self, a, b: a / 3,
    lambda self, a, b: a - 0.25,
    lambda self, a, b: self.alpha * a,
    lambda self, a, b: a - self.alpha,
    lambda self, a, b: a * b[:, :1],
    lambda self, a, b: F.leaky_relu(a, 0.1),
    lambda self, a, b: F.elu(a),
    lambda self, a, b: a + torch.sin(self.alpha * a) ** 2 / self.alpha,
    lambda self, a, b: F.instance_norm(a),
    lambda self, a, b: self.conv(F.pad(a, (2, 1)))[..., 3:],
    lambda self, a, b: F.conv1d(F.pad(a, (2, 0)), self.conv.weight),
    lambda self, a, b: a.contiguous() + 0,
    lambda self, a, b: a.mul_(0.5),
    lambda self, a, b: a.add_(b),
    lambda self, a, b: self.act(a),
    lambda self, a, b: a.flip(2),
]


@settings(max_examples=120)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(1, 3), st.integers(1, 4)), min_size=3, max_size=12))
def test_any_program(device, program):
    def middle(self, x):
        values = [x, self.conv(x), x + 1, x.tanh()]
        for operation, first, second in program:
            values.append(operation(self, values[-first], values[-second]))
        return values[-1] + values[-2]

    torch.manual_seed(0)
    compare(build(device, middle), device, SHAPES[1:3], 1e-4)


def _through_a_view(self, x):
    x[:, :2].mul_(2)
    return x


UNRECORDABLE = {
    "a branch on values": (lambda self, x: x if x.sum() > 0 else -x, "reads a tensor's values"),
    "NumPy": (lambda self, x: x + x.cpu().numpy().max(), "reads a tensor's values"),
    "a global": (lambda self, x: x + GLOBAL.to(x), "a tensor whose origin"),
    "a view that is modified": (lambda self, x: _through_a_view(self, x + 0), "through a view"),
    "a caught error": (_forgiving, "tracing it failed"),
    "strides": (lambda self, x: x * x.stride(2), "uses stride"),
    "out=": (lambda self, x: torch.add(x, 1, out=torch.empty_like(x)), "uninitialised"),
}


@pytest.mark.parametrize("name", UNRECORDABLE)
def test_a_submodule_that_cannot_be_recorded_is_called_from_the_graph(device, name, runs):
    model = build(device, lambda self, x: self.conv(self.layer(x)) + x, layer=Layer(UNRECORDABLE[name][0]))
    assert "left to PyTorch: layer (Layer)" in repr(compare(model, device))
    assert (len(runs), len(set(runs))) == (len(SHAPES), 1)


def test_an_lstm_attention_and_a_submodule_that_returns_a_length(device, runs):
    def middle(self, x):
        x = self.attention(self.lstm(x.mT)[0])
        found = self.layer(x.mT)
        return self.conv(found["x"])[..., : found["length"]]

    layer = Layer(lambda self, x: {"x": x, "length": int(x.shape[2]) - 1, "cache": SimpleNamespace()})
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    compare(
        build(device, middle, lstm=nn.LSTM(4, 4, batch_first=True), attention=attention, layer=layer).eval(), device
    )
    assert (len(runs), len(set(runs))) == (len(SHAPES), 1)


def _with_forked_noise(self, x):
    with torch.random.fork_rng():
        return x + torch.randn_like(x)


def _in_full_precision(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x * 2).float()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        *UNRECORDABLE.values(),
        (_in_full_precision, "changes autocast"),
        (lambda self, x: torch.manual_seed(1) and x + torch.randn_like(x), "seeds or restores"),
        (lambda self, x: (x + torch.randn_like(x), torch.manual_seed(5))[0], "seeds or restores"),
        (_with_forked_noise, "seeds or restores"),
        (lambda self, x: x * self.layer(x).gain, "reads a SimpleNamespace from a submodule"),
        (lambda self, x: self.writer(x) + x, "writer modifies its argument"),
        (lambda self, x: x + torch.rand(1, generator=torch.default_generator).item(), "a generator of its own"),
    ],
)
def test_a_model_that_cannot_be_traced_runs_layer_by_layer_and_says_why(device, middle, reason, kernel_calls):
    layer = Layer(lambda self, x: SimpleNamespace(gain=1 + float(x.max())))
    model = build(device, middle, layer=layer, writer=Layer(lambda self, x: x.mul_(float(x.max())).neg()))
    with pytest.warns(RuntimeWarning, match=f"Small runs layer by layer: .*{reason}"):
        patch = compare(model, device)
    assert reason in patch.skipped[""]
    assert "traced and fused" not in repr(patch)
    assert len(kernel_calls) == len(SHAPES)


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (_counting, "keeps state"),
        (lambda self, x: self.layer(x), "keeps state"),
        (lambda self, x: self.history.append(x) or x * len(self.history), "keeps state"),
        (lambda self, x: setattr(self.config.audio, "last", x) or x, "keeps state"),
        (lambda self, x: self.norm(x) + self.norm.running_mean[:, None], "writes to"),
        (lambda self, x: x * self.alpha.data.mul_(1.5), "writes to"),
        (lambda self, x: x * random.random(), "outside PyTorch"),
        (lambda self, x: x * np.random.rand(), "outside PyTorch"),
    ],
)
def test_a_side_effect_happens_once_for_each_call(device, middle, reason, runs):
    stock = build(device, middle, layer=Layer(_counting), norm=nn.BatchNorm1d(4))
    wb.accelerate(fast := copy.deepcopy(stock))
    x, results = torch.randn(2, 3, 9, device=device), []

    def run(model):
        random.seed(0), np.random.seed(0)
        results.append(torch.stack([model(x) for _ in range(4)]))

    run(stock)
    with pytest.warns(RuntimeWarning, match=reason):
        run(fast)
    assert_near(*results, 1e-5)
    assert not runs


def test_a_cache_that_fills_once_costs_one_call(device, runs):
    def cached(self, x):
        if not hasattr(self, "window"):
            self.window = torch.hann_window(4, device=x.device)[:, None]
        return x * self.window

    assert not compare(build(device, cached), device).skipped
    assert len(runs) == len(SHAPES) - 1


def test_each_branch_gets_a_trace_and_noise_is_drawn_once(device, runs):
    def middle(self, x):
        x = x + torch.randn_like(x)
        return 2 * x if x.shape[2] > 30 else x[..., 1:] if len(x) > 1 else x

    compare(build(device, middle), device, [(2, 21), (2, 8), (1, 8), (2, 20), (2, 9), (1, 9)])
    assert runs[3:] == runs[:3]
    assert len(set(runs)) == 3


def test_a_shape_that_broadcasts_only_in_some_calls(device, runs):
    stock = build(device, lambda self, x, other: self.conv(x) + other)
    wb.accelerate(fast := copy.deepcopy(stock))
    x = torch.randn(1, 3, 9, device=device)
    for shape in [(1, 4, 21), (1, 4, 1), (3, 4, 21), (3, 4, 1), (1, 1, 21), (1, 1, 1), (1, 4, 21)]:
        other = torch.randn(shape, device=device)
        assert_near(fast(x, other), stock(x, other), 1e-5)
    assert len(runs) == 7


def test_a_size_is_that_of_the_broadcast_result(device):
    stock = build(device, lambda self, x, mask: x / (x * mask).size(0))
    wb.accelerate(fast := copy.deepcopy(stock))
    x = torch.randn(1, 3, 9, device=device)
    for clips in (1, 3):
        mask = torch.ones(clips, 1, 21, device=device)
        assert_near(fast(x, mask), stock(x, mask), 1e-5)


def test_a_cache_that_the_caller_passes_is_written(device):
    def middle(self, x, cache):
        cache["last"] = x = x + cache.get("last", 0)
        return x

    stock, caches = build(device, middle), ({}, {})
    wb.accelerate(fast := copy.deepcopy(stock))
    chunks = torch.randn(3, 1, 3, 9, device=device)
    with pytest.warns(RuntimeWarning, match="writes to a list or a dict"):
        found = [fast(x, caches[0]) for x in chunks]
    assert_near(torch.stack(found), torch.stack([stock(x, caches[1]) for x in chunks]), 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_submodule_that_writes_only_to_loud_input(device, mode):
    limiter = Layer(lambda self, x: x.div_(x.abs().max()) if x.abs().max() > 0.1 else x)
    model = build(device, lambda self, x: self.conv(self.limiter(x)) + x, limiter=limiter)
    with mode(), pytest.warns(RuntimeWarning, match="modifies its argument in place"):
        compare(model, device)


def test_results_share_no_memory(device, runs):
    class Several(nn.Sequential):
        def forward(self, x):
            y = super().forward(kept := x.clone())
            return y, y.clone(), kept, torch.zeros(64, device=x.device)[: x.shape[2]], self[0].bias * 2

    model, x = Several(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 1)).to(device), torch.ones(1, 1, 5, device=device)
    expected = model(x)
    wb.accelerate(model)
    for _ in range(4):
        for found, wanted in zip(model(x), expected, strict=True):
            torch.testing.assert_close(found, wanted)
            found += 5
    assert (len(runs), x.sum()) == (4, 5)


def test_seeded_noise_follows_the_inputs_layout(device):
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(y := x.relu()) + torch.randn_like(y)

    stock = Noisy(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)).to(device)
    wb.accelerate(fast := copy.deepcopy(stock))
    for x in (torch.randn(2, 1, 4).mT, torch.randn(2, 9, 4).mT, torch.randn(2, 4, 9)):
        assert_near(seeded(fast, x.to(device))[0], seeded(stock, x.to(device))[0], 1e-5)


def test_a_size_in_a_buffer_is_followed(device):
    stock, x = build(device, _sizes_in_tensors), torch.randn(1, 3, 20, device=device)
    wb.accelerate(fast := copy.deepcopy(stock))
    for hop in (4, 4, 4, 7):
        if hop != stock.hop:
            stock.hop.fill_(hop), fast.hop.fill_(hop)
        assert_near(fast(x), stock(x), 1e-5)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_branch_on_a_size_in_a_tensor_is_guarded_without_tensors(device, name):
    def forward(self, x):
        rest = x.shape[-1] - 4 * self.hop
        return 2 * x if getattr(operator, name)(rest, self.hop) else x

    stock = build(device, forward)
    wb.accelerate(fast := copy.deepcopy(stock))
    for frames in (19, 20, 21, 20, 19):  # the two sides are equal at 20
        assert_near(fast(x := torch.randn(1, 3, frames, device=device)), stock(x), 1e-5)
    targets = {node.target for graph in installed_state(fast).graphs for node in graph.calls}
    assert getattr(operator, name) in targets
    assert getattr(torch.Tensor, name) not in targets


def test_keywords_and_flags(device, runs):
    stock = build(device, lambda self, x, gain=1.0, *, extra=None: x * gain if extra is None else x + extra[0])
    wb.accelerate(fast := copy.deepcopy(stock))
    x = torch.randn(1, 3, 9, device=device)
    for args, kwargs in [((x,), {}), ((), {"x": x, "gain": 2}), ((x, 3.0), {}), ((x,), {"extra": [x[0, 0, 0]]})] * 2:
        assert_near(fast(*args, **kwargs), stock(*args, **kwargs), 1e-5)
    assert (len(runs), len(set(runs))) == (8, 4)


def test_a_model_that_needs_a_trace_for_every_length_gets_a_bounded_number(device, runs, monkeypatch):
    monkeypatch.setattr(network, "MAX_TRACES", 3)
    model = build(device, lambda self, x: x * len(range(x.shape[2])))
    with pytest.warns(RuntimeWarning, match="nearly every call needs a new trace"):
        compare(model, device, [(1, frames) for frames in (8, 9, 10, 11, 12, 8)])
    assert (len(runs), len(set(runs))) == (4, 3)


def test_the_blocks_of_a_model_that_cannot_be_traced_are_fused(device, runs):
    def block():
        return nn.Sequential(nn.Conv1d(4, 16, 3), nn.ELU(), nn.Conv1d(16, 4, 1))

    model = build(
        device, lambda self, x: self.blocks[x.sum() > 1e9](self.blocks[1](x)), blocks=nn.ModuleList([block(), block()])
    )
    with pytest.warns(RuntimeWarning, match="Small runs layer by layer"):
        patch = compare(model, device)
    assert len(runs) == 2 * len(SHAPES)
    assert repr(patch).splitlines()[:2] == [
        "Patch: 2 changed, 1 skipped",
        "  blocks.1 and 1 more: fused 2 convolutions, 1 ELU",
    ]


def test_a_size_that_a_library_has_cached_is_a_plain_number_afterwards(device):
    @functools.cache
    def shape_for(batch, channels, length):
        return batch, channels * 2 // 2, length

    def middle(self, x):
        return self.conv(x).reshape(shape_for(*x.shape)) * (shape_for(*x.shape)[2] / 50.0)

    stock, x = small(device, middle)
    wb.accelerate(fast := copy.deepcopy(stock))
    for clip in (x, x[..., 2:], x, x[:1]):
        assert_near(fast(clip), stock(clip), 1e-5)
    wb.accelerate(other := copy.deepcopy(stock))
    assert_near(other(x), stock(x), 1e-5)


def _reshaped(x):
    return x.reshape(x.shape[0], -1).reshape(x.shape)


# Whether the first ones return a view depends on the shape, and the next ones write in place.
ALIASING = [
    lambda self, a, b: _reshaped(a),
    lambda self, a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda self, a, b: a.transpose(0, 1).flatten().view(4, a.shape[0], -1).transpose(0, 1),
    lambda self, a, b: a.transpose(0, 1).to(memory_format=torch.contiguous_format).transpose(0, 1),
    lambda self, a, b: a.mT.contiguous().mT,
    lambda self, a, b: a.contiguous(),
    lambda self, a, b: a.clone(),
    lambda self, a, b: self.layer(a),
    lambda self, a, b: a.mul_(-0.5),
    lambda self, a, b: a.add_(b + 1),
    lambda self, a, b: F.leaky_relu(a, 0.3, inplace=True),
    lambda self, a, b: F.elu_(a, 1, 2, 0.5),
    lambda self, a, b: F.elu_(a, scale=3),
    lambda self, a, b: torch.ops.aten.elu(a, input_scale=2),
    lambda self, a, b: F.elu(a, 0.5),
    lambda self, a, b: F.gelu(a, approximate="tanh"),
    lambda self, a, b: F.glu(torch.cat([a, b], 1), 1),
    lambda self, a, b: torch.add(a, b, alpha=2),
    lambda self, a, b: a * 2 if torch.is_inference_mode_enabled() else a + 1,
    lambda self, a, b: self.conv(a),
    lambda self, a, b: self.conv(a) + b,
]


@pytest.mark.filterwarnings("ignore:workbench. Small runs layer by layer.*(through a view|modifies its argument)")
@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(ALIASING), st.integers(1, 2), st.integers(1, 3)), min_size=2, max_size=6),
    st.permutations([(1, 6), (2, 6), (3, 9)]),
    st.sampled_from([torch.no_grad, torch.inference_mode]),
)
def test_any_program_with_views_and_writes(device, program, shapes, mode):
    def middle(self, x):
        values = [x, self.conv(x), self.conv(x + 1)]
        for operation, first, second in program:
            values.append(operation(self, values[-first], values[-second]))
        return values[-1] + values[-3]

    torch.manual_seed(0)
    layer = Layer(lambda self, x: _reshaped(x.transpose(0, 1)).transpose(0, 1) if x.stride(2) else x)
    with mode():
        compare(build(device, middle, layer=layer), device, shapes, 1e-4)


@pytest.mark.parametrize("operation", ALIASING[1:4])
@pytest.mark.parametrize("batches", [(1, 2), (2, 1)])
def test_a_write_to_what_is_a_view_at_one_batch_size_only(device, operation, batches):
    model = build(device, lambda self, x: operation(self, x, x).mul_(3) + x)
    with pytest.warns(RuntimeWarning, match="through a view"):
        compare(model, device, [(batch, 9) for batch in batches])


def test_another_librarys_operator_is_not_taken_for_pytorchs(device):
    def relu(x):
        return handle_torch_function(relu, (x,), x) if has_torch_function((x,)) else x.clamp(min=-0.1)

    compare(build(device, lambda self, x: relu(x)), device)


def test_a_signal_is_not_transposed_for_an_elementwise_operation(device, runs):
    model = build(device, lambda self, x: self.conv(F.glu(self.wide(F.gelu(x)), 1).tanh()), wide=nn.Conv1d(4, 8, 1))
    assert "left to PyTorch: glu, tanh" in repr(compare(model, device))
    assert sum(node.target is ops.as_stock for node in runs[0].graph.calls) == 1  # the output


def test_sizes_that_differ_only_in_the_sign_of_zero(device):
    def middle(self, x):
        plus, minus = (x.new_ones(1) * (x.shape[2] * zero) for zero in (0.0, -0.0))
        return x.copysign(plus) + 2 * x.copysign(minus)

    stock, x = small(device, middle)
    wb.accelerate(fast := copy.deepcopy(stock))
    assert_near(fast(x), stock(x), 1e-5)


def test_a_submodule_that_writes_to_a_list_only_at_some_lengths(device):
    def grow(self, x, gains):
        gains += [2.0] * (int(x.shape[2]) > 30)
        return x * sum(gains)

    stock, x = small(device, lambda self, x: self.layer(x, gains := [1.0]) * len(gains), layer=Layer(grow))
    wb.accelerate(fast := copy.deepcopy(stock))
    assert_near(fast(x[..., :5]), stock(x[..., :5]), 1e-5)
    with pytest.warns(RuntimeWarning, match="modifies its argument"):
        results = [fast(x), fast(x)]
    for result in results:
        assert_near(result, stock(x), 1e-5)
