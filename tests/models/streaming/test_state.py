"""Layers that remember more than their last inputs, against the stock model's call on the whole input."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.helpers import assert_near, need
from tests.models.streaming.common import Attention, Recurrent, around, maybe_accelerated, stock_and_fast, streamed
from tests.models.vocoder.small import Layer
from tests.models.vocoder.test_codecs import build
from workbench.graph import ops
from workbench.graph.streaming import attention, lengths
from workbench.graph.streaming.measure import intercepting
from workbench.kernels._common.torch_internals import push_transparent_mode

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Rotary(nn.Module):
    """Causal attention with rotary positions, in which four heads share two heads of keys and values."""

    def __init__(self, window=None):
        super().__init__()
        self.qkv, self.out, self.window = nn.Linear(4, 64), nn.Linear(32, 4), window

    def forward(self, x):
        batch, _, length = x.shape
        query, key, value = self.qkv(x.mT).view(batch, length, 8, 8).transpose(1, 2).split([4, 2, 2], 1)
        angles = torch.arange(length, device=x.device)[:, None] * 0.3 ** torch.arange(4, device=x.device)
        query, key = (
            torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
            for a, b in (query.chunk(2, -1), key.chunk(2, -1))
        )
        mask = self.window and torch.ones(length, length, device=x.device).tril().triu(1 - self.window).bool()
        y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=not self.window, enable_gqa=True)
        return self.out(y.transpose(1, 2).reshape(batch, length, -1)).mT


class Transformer(nn.TransformerEncoderLayer):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[-1], x.device)
        return super().forward(x.mT, mask, is_causal=True).mT


class TimeFirst(nn.Module):
    """A recurrent layer on [T, B, C], which starts from a learned state."""

    def __init__(self, kind):
        super().__init__()
        self.rnn, self.start = kind(4, 4, num_layers=2), nn.Parameter(torch.randn(2, 1, 4))

    def forward(self, x):
        start = self.start.repeat(1, len(x), 1)
        return self.rnn(x.permute(2, 0, 1), (start, -start) if type(self.rnn) is nn.LSTM else start)[0].permute(1, 2, 0)


def _masked_by_filling(x):
    return (F.softmax((x.mT @ x / 2).masked_fill(_hidden(x), -math.inf), dim=-1) @ x.mT).mT


def _both_ways(x):
    distance = (time := torch.arange(x.shape[-1], device=x.device))[:, None] - time
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, distance.abs() < 4).mT


def _hidden(x):
    return torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool, device=x.device).triu(1)


def _with_einsum(x):
    scores = x.shape[1] ** -0.5 * torch.einsum("b i d, b j d -> b i j", x.mT, x.mT)
    return torch.einsum("b i j, b j d -> b i d", torch.where(_hidden(x), -1e9, scores).softmax(-1), x.mT).mT


def _with_a_cache(x):
    """Its values are wider than its keys, and it joins the keys to an empty cache, as transformers does."""
    keys = torch.cat([torch.tensor([], device=x.device), x.mT[..., :2]], -2)
    return F.scaled_dot_product_attention(keys, keys, x.mT, is_causal=True).mT


class FromBuffers(nn.Module):
    """Its positions and its mask are tables with an end, as in GPT-2."""

    def __init__(self, positions, mask):
        super().__init__()
        self.positions, self.mask = nn.Embedding(positions, 4), nn.Buffer(torch.ones(mask, mask).tril())

    def forward(self, x):
        x = x.mT + self.positions(torch.arange(length := x.shape[2], device=x.device))
        return ((x @ x.mT).masked_fill(self.mask[:length, :length] == 0, -math.inf).softmax(-1) @ x).mT


def _first_step_raised(x):
    x = x.clone()
    x[:, :, 0] = x[:, :, 0] + 2
    return (x.cumsum(2) / 50).sin()


LAYERS = {
    "window": lambda: Attention(20),
    "window of one": lambda: Attention(1),
    "long window": lambda: Attention(600),
    "spelled out": lambda: Attention(20, fused=False),
    "filled mask": lambda: _masked_by_filling,
    "einsum": lambda: _with_einsum,
    "empty cache": lambda: _with_a_cache,
    "tables": lambda: FromBuffers(900, 1000),
    "both ways": lambda: _both_ways,
    "rotary": lambda: Rotary(7),
    "no window": Rotary,
    "PyTorch's transformer": lambda: Transformer(4, 2, 8, batch_first=True),
    "GRU": lambda: Recurrent(4, 4, batch_first=True),
    "LSTM": lambda: TimeFirst(nn.LSTM),
    "RNN": lambda: TimeFirst(nn.RNN),
    "running mean": lambda: lambda x: x.cumsum(-1) / torch.arange(1, x.shape[-1] + 1, device=x.device),
    "positions by keyword": lambda: lambda x: x + torch.arange(3, end=2 * x.shape[2] + 3, step=2).to(x).sin(),
    "complex sum": lambda: lambda x: torch.complex(x, -x).cumsum(2).abs(),
    "first step": lambda: _first_step_raised,
}


@stock_and_fast
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_a_long_memory(device, fast, name):
    """The layer follows one that looks ahead, so its first chunks lie partly before the clip."""
    model, x = around(LAYERS[name](), device), torch.randn(2, 3, 900, device=device)
    stream = wb.Stream(maybe_accelerated(model, fast))
    assert_near(streamed(stream, x, sizes=(0, 1, 3, 17, 150)), model(x), 1e-5)
    assert_near(streamed(stream, x[:1, :, :9], sizes=[1]), model(x[:1, :, :9]), 1e-5)
    assert any(node.target is ops.call_submodule for node in stream._plan.analysis.graph.calls) == (name == "both ways")


def test_the_state_stays_level_and_the_positions_go_on(device):
    """The clip is far too long for a whole call. Its end equals a call on that part, as the attention is relative."""
    model, x = around(Attention(20), device), torch.randn(1, 3, 30_000, device=device)
    stream, sizes = wb.Stream(model), set()
    for chunk in x.split(1000, -1):
        y = stream.push(chunk)
        sizes.add(sum(state.tensor.nbytes for state in stream._plan.pool.states.values()))
    assert len(sizes) == 1
    assert_near(torch.cat([y, stream.flush()], -1)[..., -900:], model(x[..., -1000:])[..., -900:], 1e-5)


def test_attention_with_no_window_says_when_its_cache_is_full(device, monkeypatch):
    for module in (attention, lengths):
        monkeypatch.setattr(module, "MAX_KEYS", 700)
    model, x = around(Rotary(), device), torch.randn(1, 3, 701, device=device)
    first = (stream := wb.Stream(model)).push(x[..., :700])
    with pytest.raises(ValueError, match=r"1 \(Rotary\) has no window, and its KV cache is full after 700 frames"):
        stream.push(x[..., 700:])
    assert_near(torch.cat([first, stream.flush()], -1), model(x[..., :700]), 1e-5)


@pytest.mark.parametrize("sizes", [(200, 300), (300, 200)])
def test_a_table_with_an_end_limits_the_clip(device, sizes):
    model, x = around(FromBuffers(*sizes), device), torch.randn(1, 3, 201, device=device)
    assert_near(streamed(model, x[..., :200]), model(x[..., :200]), 1e-5)
    with pytest.raises(ValueError, match="more than 200 frames"):
        wb.Stream(model).push(x)


def _in_blocks(x):
    block = torch.arange(x.shape[2], device=x.device) // 600
    return F.scaled_dot_product_attention(x.mT, x.mT, x.mT, ~_hidden(x) & (block[:, None] == block)).mT


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda x: F.scaled_dot_product_attention(*[x.mT] * 3, is_causal=True, scale=1 / x.shape[2]).mT, "length"),
        (lambda x: ((x.mT @ x / x.shape[2]).masked_fill(_hidden(x), -1e9).softmax(-1) @ x.mT).mT, "length"),
        (lambda x: ((x.mT @ x).tanh().masked_fill(_hidden(x), -1e9).softmax(-1) @ x.mT).mT, r"\(Layer\) uses matmul"),
        (_in_blocks, r"1 \(Layer\)"),
        (lambda x: x.flip(1, 2), "uses flip"),
    ],
)
def test_attention_that_no_kv_cache_can_serve_is_refused(device, middle, message):
    with pytest.raises(ValueError, match=message):
        wb.Stream(around(middle, device)).push(torch.randn(1, 3, 700, device=device))


def test_a_recurrent_layer_is_never_taken_for_one_with_a_short_memory(device):
    model = around(Recurrent(4, 4, batch_first=True), device)
    model[1].register_forward_hook(lambda *given: None)
    with pytest.raises(ValueError, match=r"1 \(Recurrent\) depends on the whole clip or on all its past"):
        wb.Stream(model)


def test_einops_serves_a_second_model_of_the_same_shape(device):
    rearrange, x = need("einops").rearrange, torch.randn(1, 3, 50, device=device)
    for _ in range(2):
        model = around(lambda x: rearrange(x.repeat(1, 2, 1), "b (c r) t -> b c (t r)", r=2).cumsum(2), device)
        assert_near(streamed(model, x), model(x), 1e-5)


def test_a_running_total_keeps_its_precision_over_an_hour():
    x, stream = torch.rand(1, 1, 1 << 24), wb.Stream(lambda x: x.cumsum(-1))
    last = [stream.push(chunk) for chunk in x.split(1 << 16, -1)][-1]
    assert last[0, 0, -1] == x.double().sum().float()


@stock_and_fast
@pytest.mark.filterwarnings("ignore:workbench. this model draws noise")
def test_a_draw_for_the_whole_clip_is_kept_for_it(device, fast):
    model = nn.Sequential(nn.Conv1d(3, 4, 1), Layer(lambda _, x: x + torch.randn_like(x[..., :1])), nn.Conv1d(4, 2, 1))
    stream, x = wb.Stream(maybe_accelerated(model.to(device), fast)), torch.zeros(2, 3, 30, device=device)
    clips = torch.cat([streamed(stream, x, sizes=[4]) for _ in range(2)])
    assert_near(clips, clips[..., :1].expand_as(clips), 1e-6)
    assert len(set(clips[:, 0, 0].tolist())) == 4


class CausalSource(nn.Module):
    """A causal sine source: it sums the phase at the frame rate, and its noise is a table."""

    def __init__(self, hop):
        super().__init__()
        self.hop, self.noise, self.start, self.mix = hop, torch.randn(1, 40 * hop, 3), torch.rand(1, 3), nn.Linear(3, 1)

    def forward(self, pitch):
        turns = pitch * torch.arange(1, 4).to(pitch) / 24000 % 1
        turns[:, 0, :] = turns[:, 0, :] + self.start.to(pitch.device)
        turns = F.interpolate(turns.transpose(1, 2), scale_factor=1 / self.hop, mode="linear").transpose(1, 2)
        phase = F.interpolate(torch.cumsum(turns, dim=1).transpose(1, 2) * self.hop, scale_factor=self.hop).transpose(
            1, 2
        )
        sines = (2 * math.pi * phase).sin() * (pitch > 0.1).float() + self.noise[:, : pitch.shape[1]].to(
            pitch.device
        ) / 99
        return self.mix(sines).tanh(), None, None


@stock_and_fast
@pytest.mark.parametrize("causal", [False, True], ids=["Chatterbox's source", "a causal source"])
@pytest.mark.filterwarnings("ignore:workbench. this model draws noise")
def test_hift(device, fast, causal, monkeypatch):
    """The noise of Chatterbox's own source is made zero, on both sides."""
    hift, x = build("HiFT", device).model, torch.randn(1, 80, 31, device=device)
    hift.f0_predictor.classifier.bias.fill_(200)
    if causal:
        hift.m_source = CausalSource(480).to(device)
    with intercepting():
        expected = hift.inference(x)[0]
    if fast:
        wb.accelerate(hift)
    stream = wb.Stream(lambda x: hift.inference(x)[0])
    stream.push(x[..., :0])
    leave = push_transparent_mode(
        lambda op, args, kwargs: (
            op(*args, **kwargs).zero_() if torch.Tag.nondeterministic_seeded in op.tags else op(*args, **kwargs)
        )
    )
    try:
        assert_near(streamed(stream, x, sizes=(1, 2, 5)), expected, 1e-3)
    finally:
        leave()
    assert not any(node.target is ops.call_submodule for node in stream._plan.analysis.graph.calls)


@pytest.mark.parametrize("how", ["replaced", "hooked"])
def test_a_users_own_code_runs_beside_the_state_and_sees_no_nan(device, how):
    model, x = around(nn.Sequential(Attention(20), nn.ELU()), device), torch.randn(1, 3, 200, device=device)

    def own(y):
        values = y.cpu().numpy()
        assert abs(values).max() < math.inf
        return torch.from_numpy(values.clip(-0.1, 0.3)).to(y)

    if how == "replaced":
        wb.replace(model, nn.ELU, lambda module, y: own(y))
    else:
        model[1][1].register_forward_hook(lambda module, given, y: own(2 * y))
    assert_near(streamed(model, x), model(x), 1e-5)


def test_a_stock_model_is_left_as_it_was(device):
    mimi, codes = build("Mimi", device).model, torch.randint(32, (1, 8, 5), device=device)
    before = [(type(part), dict(vars(part))) for part in mimi.modules()]
    for model in (mimi.decode, lambda codes: mimi.decode(codes).audio_values):
        assert (stream := wb.Stream(model)).push(codes).shape == (1, 1, 60)
    after = [(type(part), vars(part)) for part in mimi.modules()]
    filled = [key for (_, old), (_, new) in zip(before, after, strict=True) for key in new if old[key] is not new[key]]
    assert ([each[0] for each in before], filled, stream.lookahead) == ([each[0] for each in after], [], 0)


def test_a_function_follows_what_it_reads(device):
    class Speaker:
        def decode(self, x):
            return gain * model(x + self.voice)

    model, x, speaker, gain = around(nn.ELU(), device), torch.randn(1, 3, 30, device=device), Speaker(), 1.0
    speaker.voice = torch.zeros(3, 1, device=device)
    stream = wb.Stream(speaker.decode)
    for change in range(3):
        assert_near(streamed(stream, x), speaker.decode(x), 1e-5)
        speaker.voice = speaker.voice + 1 if change == 0 else speaker.voice
        gain = 3.0 if change == 1 else gain


def test_a_function_with_a_condition_for_each_clip_of_its_batch(device):
    model, x, gains = (
        around(nn.ELU(), device),
        torch.randn(3, 3, 60, device=device),
        torch.randn(3, 2, 1, device=device),
    )
    assert_near(streamed(lambda x: model(x) * gains, x), model(x) * gains, 1e-5)


def test_a_model_that_takes_one_clip_at_a_time(device):
    model, x = around(nn.ELU(), device), torch.randn(1, 3, 60, device=device)
    assert_near(streamed(lambda x: model(x.view(3, -1)), x), model(x[0]), 1e-5)
