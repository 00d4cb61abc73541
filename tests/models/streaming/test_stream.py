"""`Stream` against the stock model's call on the whole input."""

import copy
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.streaming.common import Attention, around, streamed
from tests.models.vocoder.conftest import replays  # noqa: F401
from tests.models.vocoder.small import Layer, small
from tests.models.vocoder.test_codecs import build
from workbench.graph import ops

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
stock_and_fast = pytest.mark.parametrize("fast", [False, True], ids=["stock", "accelerated"])
recomputes = pytest.mark.filterwarnings("ignore:workbench. each push recomputes")


def maybe_accelerated(model, fast):
    if fast:
        wb.accelerate(model := copy.deepcopy(model))
    return model


@pytest.mark.parametrize(
    ("model", "lookahead", "context"),
    [
        (nn.Conv1d(3, 2, 7, padding=9, dilation=3), 9, 9),
        (nn.Conv1d(3, 2, 3, padding=300, dilation=300), 300, 300),
        (nn.Sequential(nn.ZeroPad1d((6, 0)), nn.Conv1d(3, 2, 7)), 0, 6),
        (nn.Conv1d(3, 2, 7), 6, 0),
        (nn.Conv1d(3, 2, 8, stride=4, padding=2), 4, 1),
        (nn.ConvTranspose1d(3, 2, 8, stride=4, padding=2), 1, 2),
        (around(Attention(20)), 2, 21),
        (around(Attention(20, fused=False)), 2, 21),
        (around(lambda x: x + 1e-30 * F.pad(x, (-40, 40))), 42, 2),
    ],
)
def test_the_receptive_field_is_the_one_worked_out_by_hand(device, model, lookahead, context):
    stream, x = wb.Stream(model := copy.deepcopy(model).to(device)), torch.randn(2, 3, 701, device=device)
    assert (stream.lookahead, stream._field.left_halo) == (lookahead, context)
    assert_near(streamed(stream, x, sizes=(0, 1, 50)), model(x), 1e-5)


class Block(nn.Module):
    def __init__(self, width, stride, dilation, left, right, transposed, mode):
        super().__init__()
        self.sides, self.mode, self.transposed = (left, right), mode, transposed
        self.conv = (nn.ConvTranspose1d if transposed else nn.Conv1d)(3, 3, width, stride, dilation=dilation)
        self.residual = nn.Conv1d(3, 3, 3, padding=dilation, dilation=dilation, groups=1 + 2 * (width % 2))

    def forward(self, x):
        if self.transposed:
            x = self.conv(x)[..., self.sides[0] : -self.sides[1] or None]
        else:
            x = self.conv(F.pad(x, self.sides, self.mode))
        return x + self.residual(F.leaky_relu(x))


SIZES = [st.integers(*bounds) for bounds in ((1, 6), (1, 3), (1, 2), (0, 4), (0, 3))]


@settings(max_examples=15, phases=[Phase.generate])
@recomputes
@given(
    blocks=st.lists(st.tuples(*SIZES, st.booleans(), st.sampled_from(["constant", "reflect"])), min_size=1, max_size=3),
    batch=st.integers(1, 2),
    extra=st.integers(0, 26),
)
def test_any_geometry(device, blocks, batch, extra):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(*block) for block in blocks)).to(device)
    expected = model(x := torch.randn(batch, 3, 300 + extra, device=device))
    for fast in (False, True):
        assert_near(streamed(maybe_accelerated(model, fast), x, extra, (0, 1, 7, 40)), expected, 1e-5)


# How each class becomes a function of one tensor, its channels, and why it cannot keep each layer's state
REAL = {
    "DAC decode": (lambda model, x: model.decode(audio_codes=x).audio_values, 2, None),
    "DAC encode": (lambda model, x: model.encoder(x), 1, None),
    "SNAC": (lambda model, x: model.decoder(x), 8, None),
    "Oobleck decode": (lambda model, x: model.decode(x).sample, 64, None),
    "Oobleck encode": (lambda model, x: model(x), 2, None),
    "Qwen3-Omni": (lambda model, x: model(x), 16, "attention"),
    "Qwen2.5-Omni": (lambda model, x: model(x), 80, None),
    "LTX-2": (lambda model, x: model(x.unflatten(1, (2, 64)).mT), 128, None),
    "HiFi-GAN": (lambda model, x: model(x.mT), 80, None),
    "Mimi": (lambda model, x: model.decode(x).audio_values, 8, "attention"),
}
IN_CI = {"DAC decode": (False, True), "DAC encode": [True], "SNAC": [True], "Mimi": [False], "LTX-2": [True]}


def ignores_its_window(mimi):
    """Return whether Mimi's first frame affects one that is far past its sliding window, as in transformers 4.46."""
    x = torch.randn(1, 2 * mimi.config.sliding_window, mimi.config.hidden_size, device=mimi.device)
    changed = torch.cat([-x[:, :1], x[:, 1:]], 1)
    return not torch.equal(*(mimi.decoder_transformer(each)[0][:, -1] for each in (x, changed)))


@pytest.mark.parametrize(
    ("name", "fast"),
    [
        pytest.param(name, fast, marks=[] if fast in IN_CI.get(name, ()) else pytest.mark.matrix)
        for name in REAL
        for fast in (False, True)
    ],
)
def test_a_real_class(name, device, fast, recwarn):
    (function, channels, why_no_state), codec = REAL[name], build(name, device)
    for path, parameter in codec.model.named_parameters():
        if name == "SNAC" and path.endswith("linear.parametrizations.weight.original0"):
            parameter.zero_()  # the gain of its noise
    shape = (1, channels, 803 if "encode" in name else 163)
    x = (torch.randint(32, shape) if name in ("DAC decode", "Qwen3-Omni", "Mimi") else torch.randn(shape)).to(device)
    expected = function(codec.model, x)
    if fast:
        wb.accelerate(codec.model)
    model = functools.partial(function, codec.model)
    if name == "Mimi" and ignores_its_window(codec.model):
        with pytest.raises(ValueError, match=r"the attention in decoder_transformer.*has no limit"):
            wb.Stream(model).push(x)
        return
    assert_near(streamed(stream := wb.Stream(model), x, sizes=(0, 1, 5, 40)), expected, 1e-5)
    assert bool(stream._plan.stateful_engine(model, 1)) == (fast and not why_no_state)
    assert_near(
        streamed(stream, x[..., : 9 if "encode" in name else 2]), model(x[..., : 9 if "encode" in name else 2]), 1e-5
    )
    told = " ".join(str(each.message) for each in recwarn if "workbench" in str(each.message))
    assert ("draws noise" in told, "recomputes" in told) == (name == "SNAC", fast and bool(why_no_state))
    assert "layer by layer" not in told


def test_an_encoder_that_returns_codes(device):
    model, x = build("DAC encode", device).model, torch.randn(1, 1, 803, device=device)
    codes = streamed(lambda x: model.encode(x).audio_codes, x, sizes=(3, 100))
    assert codes.dtype == torch.int64
    assert (codes != model.encode(x).audio_codes).sum() <= 1  # a tie, to rounding


@stock_and_fast
@pytest.mark.parametrize("frames", [9, 12, 60])
def test_inputs_around_the_receptive_field(device, fast, frames):
    model, x = small(device)[0], torch.randn(1, 3, frames, device=device)
    assert_near(streamed(maybe_accelerated(model, fast), x, sizes=[1]), model(x), 1e-5)


@stock_and_fast
def test_a_causal_model_that_reflects_its_start_waits_only_there(device, fast):
    model = nn.Sequential(nn.ReflectionPad1d((6, 0)), nn.Conv1d(3, 3, 7), nn.Conv1d(3, 1, 1)).to(device)
    stream, x = wb.Stream(maybe_accelerated(model, fast)), torch.randn(1, 3, 10, device=device)
    parts = [stream.push(frame) for frame in x.split(1, -1)]
    assert (stream.lookahead, [part.shape[-1] for part in parts]) == (0, [0] * 6 + [7, 1, 1, 1])
    assert_near(torch.cat([*parts, stream.flush()], -1), model(x), 1e-5)


@stock_and_fast
@recomputes
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x + F.max_pool1d(x, 4, ceil_mode=True).repeat_interleave(4, -1)[..., : x.shape[-1]],
        lambda x: F.interpolate(x, scale_factor=3, mode="linear"),
        lambda x: x + 1e-3 * F.avg_pool1d(x, 5, 1, 2),
        lambda x: x[..., 1:] - x[..., :-1],
        lambda x: x[..., :-5],
        lambda x: x * (F.max_pool1d(x.abs(), 41, 1, 20) > 1.2),
        lambda x: torch.where(~(F.avg_pool1d(x, 21, 1, 10) > 0).mT, x.mT, 0.1).mT,
        lambda x: x + F.avg_pool1d(x.sign().nan_to_num(), 21, 1, 10),
        lambda x: F.layer_norm(x.mT, [4]).mT.repeat_interleave(2, -1),
        lambda x: torch.cat([x[:, :2], F.pad(x[:, 2:], (3, 0))[..., :-3]], 1),
    ],
)
def test_pytorchs_operations_between_the_convolutions(device, fast, middle):
    model, x = around(middle, device), torch.randn(2, 3, 99, device=device)
    assert_near(streamed(maybe_accelerated(model, fast), x), model(x), 1e-5)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x.mT)[0].mT


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (nn.InstanceNorm1d(4), r"1 \(InstanceNorm1d\) depends on the whole clip"),
        (nn.GroupNorm(1, 4), r"1 \(GroupNorm\) depends"),
        (Recurrent(4, 4, batch_first=True), r"1 \(Recurrent\) depends"),
        (lambda x: x + 1e-9 * x.mean(-1, keepdim=True), r"1 \(Layer\) depends"),
        (lambda x: x + 0 * x.cumsum(-1), r"1 \(Layer\) depends"),
        (Attention(10**9), r"the attention in 1 \(Attention\) reaches more than"),
        (Attention(10**9, fused=False), r"the attention in 1 \(Attention\)"),
        (lambda x: x + torch.arange(x.shape[-1]).to(x).sin(), "changes with the position"),
        (lambda x: x / x.shape[-1] * 50, "the clip's length"),
        (lambda x: F.dropout(x, 0.5), "model.eval"),
        (lambda x: x + torch.randn_like(x[..., :1]), r"1 \(Layer\) draws random values that hold for the whole clip"),
        (lambda x: x / max(1.0, x.abs().max().item()), r"1 \(Layer\) reads a value"),
        (lambda x: x / 2 if x.abs().max() > 2 else x, "reads a value"),
        (lambda x: x * (x > 9).any(), "uses any on a comparison"),
        (lambda x: x.mean(-1, keepdim=True), "does not grow"),
    ],
)
def test_a_model_that_cannot_be_exact_is_refused(device, middle, message):
    with pytest.raises(ValueError, match=message):
        wb.Stream(around(middle, device))


def test_kokoro_and_hift_are_refused_by_layer(device):
    kokoro, hift = (build(name, device).model for name in ("Kokoro", "HiFT"))
    with pytest.raises(ValueError, match=r"resblocks.0.adain1.0.norm \(InstanceNorm1d\) depends on the whole clip"):
        wb.Stream(lambda x: kokoro(x, x.new_ones(1, 8), x.new_ones(1, x.shape[-1]))).push(
            torch.ones(1, 16, 0).to(device)
        )
    with pytest.raises(ValueError, match=r"m_source.l_sin_gen \(SineGen\) depends"):
        wb.Stream(lambda x: hift.inference(x)[0])


def test_a_push_computes_each_sample_once_from_one_cuda_graph(device, replays, monkeypatch):  # noqa: F811
    model, x = small(device)[0], torch.randn(1, 3, 400, device=device)
    stream = wb.Stream(maybe_accelerated(model, True))
    parts = [stream.push(chunk) for chunk in x[..., :80].split(8, -1)]
    replays.clear()
    lengths, convolve = set(), ops.op.convolve
    monkeypatch.setattr(ops.op, "convolve", lambda *given: lengths.add(given[4]) or convolve(*given))
    parts += [stream.push(chunk) for chunk in x[..., 80:].split(8, -1)]
    assert (len(replays), len(set(replays)), lengths - {16}) == (40, 1, set())
    assert stream._frames.shape[-1] < 20
    assert_near(torch.cat([*parts, stream.flush()], -1), model(x), 1e-5)


@stock_and_fast
def test_streams_are_independent_across_threads(device, fast):
    model, inputs = small(device)[0], torch.randn(4, 1, 3, 150, device=device)
    shared = maybe_accelerated(model, fast)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: streamed(shared, x, sizes=[4]), inputs))
    assert_near(torch.cat(results), model(inputs[:, 0]), 1e-5)
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(1)) == 1


def test_it_follows_edits_and_frees_what_it_built(device):
    (stock, _), x = small(device), torch.randn(1, 3, 90, device=device)
    patch, stream = wb.accelerate(fast := copy.deepcopy(stock)), wb.Stream(fast)
    for edit in (
        lambda m: m.up.weight.data.neg_(),
        lambda m: m.gains.insert(0, 3.0),
        lambda m: setattr(m.post, "dilation", (3,)),
    ):
        edit(stock), edit(fast)
        assert_near(streamed(stream, x), stock(x), 1e-5)
    stream.push(x)
    stock.gains[0] = fast.gains[0] = -1.0  # in the middle of a clip
    assert_near(torch.cat([stream.push(x), stream.flush()], -1)[..., -99:], stock(x.repeat(1, 1, 2))[..., -99:], 1e-5)
    engine = weakref.ref(stream._plan.stateful_engine(fast, 1)[0])
    patch.undo()
    gc.collect()
    assert engine() is None
    assert_near(streamed(stream, x), stock(x), 1e-5)
    model = weakref.ref(fast)
    del fast, stream, patch
    gc.collect()
    assert model() is None


@stock_and_fast
@pytest.mark.parametrize("mode", ["bfloat16", "autocast", "inference"])
def test_types_and_modes(device, fast, mode):
    model, x = around(nn.ELU(), device), torch.randn(1, 3, 90, device=device)
    model, x = (model.bfloat16(), x.bfloat16()) if mode == "bfloat16" else (model, x)
    with torch.autocast(device, torch.bfloat16, mode == "autocast"), torch.inference_mode(mode == "inference"):
        found, expected = streamed(maybe_accelerated(model, fast), x), model(x)
    assert found.dtype == expected.dtype
    assert_near(found, expected, 1e-5 if mode == "inference" else 0.01)


def test_noise_is_drawn_once_for_each_sample_and_measuring_draws_none(device):
    model = around(Layer(lambda _, x: x + torch.randn_like(x)), device)
    x, before = torch.zeros(1, 3, 4000, device=device), torch.get_rng_state()
    stream = wb.Stream(maybe_accelerated(model, True))
    assert torch.equal(before, torch.get_rng_state())
    with pytest.warns(RuntimeWarning, match="draws noise"):
        found = streamed(stream, x, sizes=[1])

    def autocovariance(y):
        y = y - y.mean(-1, keepdim=True)
        return torch.stack([(y * y.roll(lag, -1)).mean() for lag in range(3)])

    assert_near(autocovariance(found), autocovariance(model(x)), 0.1)


def test_the_callers_buffer_may_be_reused_and_a_failed_push_loses_nothing():
    model, x, buffer = around(nn.ELU()), torch.randn(1, 3, 40), torch.empty(1, 3, 4)
    failures = []
    stream, parts = wb.Stream(lambda x: model(x.mul_(1)) if not failures else failures.pop() / 0), []
    for chunk in x.split(4, -1):
        failures.append(1) if parts else None
        with pytest.raises(ZeroDivisionError) if parts else torch.enable_grad():
            parts.append(stream.push(buffer.copy_(chunk)))
            continue
        parts.append(stream.push(buffer))
    assert_near(torch.cat([*parts, stream.flush()], -1), model(x), 1e-5)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="model must be a module or a function"):
        wb.Stream(3)
    with pytest.raises(RuntimeError, match="push frames first"):
        wb.Stream(torch.tanh).lookahead  # noqa: B018
    with pytest.raises(TypeError, match="returns a tuple; pass a function that returns one tensor"):
        wb.Stream(lambda x: (x, x)).push(torch.ones(1, 2, 3))
    stream = wb.Stream(around(nn.ELU()))
    assert stream.flush().shape == (1, 2, 0)
    with pytest.raises(ValueError, match=r"fails on frames of torch.float32 \[1, 5, .* to have 3 channels, but got 5"):
        stream.push(torch.ones(1, 5, 4))
    assert stream.push(torch.ones(2, 3, 0)).shape == (2, 2, 0)
    for frames, message in [
        ([1.0], "must be a torch.Tensor"),
        (torch.ones(4), "must have shape"),
        (torch.ones(1, 3, 4), r"\[2, 3, frames\] on cpu, and these"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            stream.push(frames)


def test_a_refusal_leaves_running_statistics_as_they_were(device):
    model = around(nn.BatchNorm1d(4), device).train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"1 \(BatchNorm1d\) changes its own state .* model.eval"):
        wb.Stream(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert wb.Stream(model.eval()).lookahead == 2


@pytest.mark.parametrize("index", [lambda codes: codes - 1000, lambda codes: (codes - 1003).clamp(min=0)])
def test_codes_are_measured_with_those_that_were_pushed(index):
    table, network, codes = nn.Embedding(9, 3), around(nn.ELU()), 1000 + torch.randint(9, (1, 60))

    def model(codes):
        return network(table(index(codes)).mT)

    assert_near(streamed(model, codes, sizes=[10]), model(codes), 1e-5)


def test_a_compiled_model():
    model, x = around(nn.ELU()), torch.randn(1, 3, 30)
    assert_near(streamed(torch.compile(model, backend="eager"), x, sizes=[10]), model(x), 1e-5)


def test_a_clip_that_is_too_short_for_the_model_still_ends():
    stream = wb.Stream(nn.Conv1d(3, 2, 7))
    stream.push(torch.ones(1, 3, 3))
    with pytest.raises(RuntimeError, match="Kernel size"):
        stream.flush()
    assert streamed(stream, torch.ones(1, 3, 10)).shape == (1, 2, 4)
