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
from tests.models.streaming.common import Recurrent, around, maybe_accelerated, stock_and_fast, streamed
from tests.models.vocoder.conftest import replays  # noqa: F401
from tests.models.vocoder.small import Layer, small
from tests.models.vocoder.test_codecs import build
from workbench.graph import ops
from workbench.kernels._common.torch_internals import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize(
    ("model", "lookahead", "context"),
    [
        (nn.Conv1d(3, 2, 7, padding=9, dilation=3), 9, 9),
        (nn.Conv1d(3, 2, 3, padding=300, dilation=300), 300, 300),
        (nn.Sequential(nn.ZeroPad1d((6, 0)), nn.Conv1d(3, 2, 7)), 0, 6),
        (nn.Conv1d(3, 2, 7), 6, 0),
        (nn.Conv1d(3, 2, 8, stride=4, padding=2), 4, 1),
        (nn.ConvTranspose1d(3, 2, 8, stride=4, padding=2), 1, 2),
        (around(lambda x: F.avg_pool1d(x, 5, 1, 2)), 4, 4),
        (around(lambda x: F.interpolate(x, scale_factor=4)), 2, 5),
        (around(lambda x: x + 1e-30 * F.pad(x, (-40, 40))), 42, 2),
    ],
)
def test_the_receptive_field_is_the_one_worked_out_by_hand(device, model, lookahead, context):
    stream, x = wb.Stream(model := copy.deepcopy(model).to(device)), torch.randn(2, 3, 701, device=device)
    assert (stream.lookahead, stream._plan.field.left_halo) == (lookahead, context)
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


# How each class becomes a function of one tensor, or the name of the method that is one; its input's shape and codes
REAL = {
    "DAC decode": (lambda model, x: model.decode(audio_codes=x), (1, 2, 163), 32),
    "DAC encode": (lambda model, x: model.encoder(x), (1, 1, 803), None),
    "SNAC": (lambda model, x: model.decoder(x), (1, 8, 163), None),
    "Oobleck decode": ("decode", (1, 64, 163), None),
    "Oobleck encode": ("__call__", (1, 2, 803), None),
    "Qwen3-Omni": ("__call__", (1, 16, 163), 2048),
    "Qwen2.5-Omni": ("__call__", (1, 80, 163), None),
    "LTX-2": (lambda model, x: model(x.unflatten(1, (2, 64)).mT), (1, 128, 163), None),
    "HiFi-GAN": (lambda model, x: model(x.mT), (1, 80, 163), None),
    "Vocos": ("decode", (1, 100, 163), None),
    "Mimi": ("decode", (2, 8, 163), 32),
    "Mimi encode": ("encode", (1, 1, 2003), None),
    "EnCodec": ("decode", (1, 2, 8, 163), 1024),
    "EnCodec encode": ("encode", (2, 1, 803), None),
}
IN_CI = {"DAC decode": (False, True), "DAC encode": [True], "SNAC": [True], "Mimi": [False], "LTX-2": [True]}
IN_CI |= {"Qwen3-Omni": [True], "Mimi encode": [True], "EnCodec": [True], "EnCodec encode": [False], "Vocos": [True]}


def as_function(name, model):
    function = REAL[name][0]
    return getattr(model, function) if isinstance(function, str) else functools.partial(function, model)


def assert_same(found, expected):
    if expected.is_floating_point():
        return assert_near(found, expected, 1e-5)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert (found != expected).any(-2).sum() <= 1  # a tie, to rounding
    return None


@pytest.mark.parametrize(
    ("name", "fast"),
    [
        pytest.param(name, fast, marks=[] if fast in IN_CI.get(name, ()) else pytest.mark.matrix)
        for name in REAL
        for fast in (False, True)
    ],
)
def test_a_real_class(name, device, fast, recwarn):
    """Mimi's and Qwen3's clips are longer than their attention windows."""
    (_, shape, codes), model = (
        REAL[name],
        build(name.removesuffix(" encode") if name[0] in "ME" else name, device).model,
    )
    for path, parameter in model.named_parameters():
        if name == "SNAC" and path.endswith("linear.parametrizations.weight.original0"):
            parameter.zero_()  # the gain of its noise
        if path.endswith("layer_scale.scale"):
            parameter.fill_(1)  # so that the attention counts
    x = (torch.randint(codes, shape) if codes else torch.randn(shape)).to(device)
    clips, scales = [x, x[..., : 49 if "encode" in name else 9]], [[None]] * (name == "EnCodec")
    expected = [tensors_in(as_function(name, model)(clip, *scales))[0] for clip in clips]
    if fast:
        wb.accelerate(model)
    stream = wb.Stream(as_function(name, model))
    for clip, whole in zip(clips, expected, strict=True):
        assert_same(streamed(stream, clip, sizes=(0, 1, 5, 40)), whole)
    measured = any(node.target is ops.call_submodule for node in stream._plan.analysis.graph.calls)
    assert not measured or name == "SNAC"  # whose Snake is compiled with TorchScript
    told = [str(each.message) for each in recwarn if "workbench" in str(each.message)]
    assert ["draws noise" in each for each in told] == [True] * (name == "SNAC")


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
        lambda x: F.interpolate(x, 2 * x.shape[-1], mode="linear"),
        lambda x: F.interpolate(x, scale_factor=1 / 3, mode="linear"),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.avg_pool1d(x, 5, 3, 2, ceil_mode=True, count_include_pad=False),
        lambda x: x.unfold(2, 4, 2).mean(-1),
        lambda x: x[..., 1::3],
        lambda x: x.narrow(2, 2, x.shape[2] - 5),
        lambda x: torch.stack([x, -x, x.sin()], -1).flatten(2),
        lambda x: F.pad(F.pad(x, (5, 2), "replicate").tanh(), (2, 4), value=0.5),
        lambda x: F.pad(x, (4, 0), "reflect") + F.pad(F.avg_pool1d(x, 9, 1, 4), (0, 4)),
        lambda x: F.pad(x[:, :3], (2, 1, 1, 0)),
        lambda x: torch.cat([x.new_zeros(len(x), 4, 3), x, torch.zeros(len(x), 4, 2).to(x)], 2),
        lambda x: torch.cat([x[..., :1].expand(-1, -1, 3), x], 2),
        lambda x: torch.cat([x, x[..., -1:]], 2),
        lambda x: x - x[..., :3].mean(-1, keepdim=True),
        lambda x: x.mT.reshape(-1, 4).softmax(1).view(len(x), -1, 4).mT * x.max(1, keepdim=True).values,
        lambda x: F.avg_pool2d(x[:, None], 3, 1, 1)[:, 0],
        lambda x: F.avg_pool1d(F.pad(x.flip(-1), (0, 3)), 4, 1).flip(-1),
        lambda x: torch.from_numpy(x.cpu().numpy().clip(-0.2, 0.2)).to(x),
        lambda x: (
            torch.stft(x.flatten(0, 1), 4, 2, window=x.new_ones(4), return_complex=True)
            .abs()
            .sum(1)
            .view(len(x), 4, -1)
        ),
    ],
)
def test_pytorchs_operations_between_the_convolutions(device, fast, middle):
    model, x = around(middle, device), torch.randn(2, 3, 99, device=device)
    assert_near(streamed(maybe_accelerated(model, fast), x), model(x), 1e-5)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (nn.InstanceNorm1d(4), r"1 \(InstanceNorm1d\) depends on the whole clip"),
        (nn.GroupNorm(1, 4), r"1 \(GroupNorm\) depends"),
        (Recurrent(4, 2, batch_first=True, bidirectional=True), r"1 \(Recurrent\) depends"),
        (lambda x: x + 1e-9 * x.mean(-1, keepdim=True), r"1 \(Layer\) depends"),
        (lambda x: x.flip(-1).cumsum(-1).flip(-1), r"1 \(Layer\) uses flip"),
        (lambda x: F.scaled_dot_product_attention(x.mT, x.mT, x.mT).mT, r"1 \(Layer\) depends on the whole clip"),
        (lambda x: ((x.mT @ x).softmax(-1) @ x.mT).mT, r"1 \(Layer\) depends on the whole clip"),
        (lambda x: F.interpolate(x, scale_factor=2, mode="linear", align_corners=True), "the clip's length"),
        (lambda x: x * torch.linspace(0, 1, x.shape[-1]).to(x), "the clip's length"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5j, x.shape[-1]), r"1 \(Layer\)"),
        (lambda x: x / x.shape[-1] * 50, "the clip's length"),
        (lambda x: F.dropout(x, 0.5), "model.eval"),
        (lambda x: x + torch.randn(4, 1).to(x), r"1 \(Layer\) draws random values that hold for the whole clip"),
        (lambda x: x / max(1.0, x.abs().max().item()), r"1 \(Layer\) reads a value"),
        (lambda x: x / 2 if x.abs().max() > 2 else x, "reads a value"),
        (lambda x: x * (x > 9).any(), "depends on the whole clip"),
        (lambda x: x[..., :1], "does not grow"),
    ],
)
def test_a_model_that_cannot_be_exact_is_refused(device, middle, message):
    with pytest.raises(ValueError, match=message):
        wb.Stream(around(middle, device))


def test_kokoro_is_refused_by_layer(device):
    kokoro = build("Kokoro", device).model
    with pytest.raises(ValueError, match=r"adain1.0.norm \(InstanceNorm1d\) depends on the whole clip"):
        wb.Stream(lambda x: kokoro(x, x.new_ones(1, 8), x.new_ones(1, x.shape[-1]))).push(
            torch.ones(1, 16, 0).to(device)
        )


def test_a_push_computes_each_sample_once_from_one_cuda_graph(device, replays, monkeypatch):  # noqa: F811
    model, x = small(device)[0], torch.randn(1, 3, 400, device=device)
    stream = wb.Stream(maybe_accelerated(model, True))
    parts = [stream.push(chunk) for chunk in x[..., :80].split(8, -1)]
    replays.clear()
    lengths, convolve = set(), ops.op.convolve
    monkeypatch.setattr(ops.op, "convolve", lambda *given: lengths.add(given[4]) or convolve(*given))
    parts += [stream.push(chunk) for chunk in x[..., 80:].split(8, -1)]
    assert (len(replays), len(set(replays)), lengths - {16}) == (40, 1, set())
    assert_near(torch.cat([*parts, stream.flush()], -1), model(x), 1e-5)


def test_a_push_on_a_cpu_is_replayed_and_leaves_earlier_samples_alone(monkeypatch):
    from workbench.graph.streaming.recording import Recording

    model, x, replayed, replay = small("cpu")[0], torch.randn(1, 3, 400), [], Recording.replay
    stream = wb.Stream(maybe_accelerated(model, True))
    parts = [stream.push(chunk) for chunk in x[..., :80].split(8, -1)]
    monkeypatch.setattr(Recording, "replay", lambda self, inputs: replayed.append(self) or replay(self, inputs))
    parts += [stream.push(chunk) for chunk in x[..., 80:].split(8, -1)]
    assert (len(replayed), len(set(replayed))) == (40, 1)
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
    engine = weakref.ref(next(iter(stream._plan.engines.values())))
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


def test_the_callers_buffer_may_be_reused():
    model, x, buffer = around(nn.ReflectionPad1d((6, 0))), torch.randn(1, 3, 40), torch.empty(1, 3, 2)
    stream = wb.Stream(lambda x: model(x.mul_(1)))
    with torch.enable_grad():
        parts = [stream.push(buffer.copy_(chunk)) for chunk in x.split(2, -1)]
    assert_near(torch.cat([*parts, stream.flush()], -1), model(x), 1e-5)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="model must be a module or a function"):
        wb.Stream(3)
    with pytest.raises(RuntimeError, match="push frames first"):
        wb.Stream(torch.tanh).lookahead  # noqa: B018
    with pytest.raises(TypeError, match="returns a tuple with 2 signals; pass a function that returns one tensor"):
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
