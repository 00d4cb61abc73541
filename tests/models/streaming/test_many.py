"""`push_streams`, against the stock model's call on each stream's whole clip."""

import random

import pytest
import torch
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.streaming.common import Attention, Recurrent, around, maybe_accelerated, stock_and_fast
from tests.models.streaming.test_state import Rotary
from tests.models.vocoder.conftest import replays  # noqa: F401
from tests.models.vocoder.small import Layer, small
from tests.models.vocoder.test_codecs import build
from workbench.models.streaming.plan import Plan

MODELS = {
    "vocoder": lambda device: small(device)[0],
    "encoder": lambda device: around(nn.Conv1d(4, 4, 6, 3, 2, padding_mode="reflect"), device),
    "attention": lambda device: around(nn.Sequential(Rotary(9), Layer(lambda _, x: x.cumsum(-1) / 9)), device),
    "recurrent": lambda device: around(Recurrent(4, 4, batch_first=True), device),
}


def causal(device, middle=None):
    layers = nn.ZeroPad1d((2, 0)), nn.Conv1d(3, 4, 3), middle or Attention(9), nn.ZeroPad1d((2, 0)), nn.Conv1d(4, 2, 3)
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def batches(monkeypatch):
    """The shape of each batch that a model is given."""
    shapes, step = [], Plan.step
    monkeypatch.setattr(
        Plan, "step", lambda self, x, *rest, **named: shapes.append(x.shape) or step(self, x, *rest, **named)
    )
    return shapes


@stock_and_fast
@pytest.mark.parametrize("name", MODELS)
def test_streams_join_flush_and_leave_at_any_time(device, fast, name):
    stock, rng, live, finished = MODELS[name](device), random.Random(0), {}, 0
    model = maybe_accelerated(stock, fast)
    for _ in range(40):
        if rng.random() < 0.5 or not live:
            live[wb.Stream(model)] = [], [], rng.choice([1, 1, 2])
        chosen = rng.sample(list(live), rng.randint(1, len(live)))
        frames = [torch.randn(live[each][2], 3, rng.choice([0, 1, 4, 7, 11, 90]), device=device) for each in chosen]
        for stream, x, y in zip(chosen, frames, wb.push_streams(chosen, frames), strict=True):
            live[stream][0].append(x), live[stream][1].append(y)
        if rng.random() < 0.1:
            del live[chosen[0]]
        elif rng.random() < 0.4 and (x := torch.cat(live[chosen[0]][0], -1)).shape[-1] > 12:
            assert_near(torch.cat([*live.pop(chosen[0])[1], chosen[0].flush()], -1), stock(x), 1e-5)
            finished += 1
    assert finished > 5


def test_streams_at_any_position_share_one_batch_and_one_cuda_graph(device, batches, replays):  # noqa: F811
    model = maybe_accelerated(causal(device), True)
    streams = [wb.Stream(model) for _ in range(8)]
    wb.push_streams(streams, [torch.randn(1, 3, index, device=device) for index in range(8)])
    for first in (0, 0, 0, 1, 4, 2):
        batches.clear(), replays.clear()
        streams[first].flush()
        wb.push_streams(streams[first : first + 4], [torch.randn(1, 3, n, device=device) for n in (2, 1, 3, 2)])
    assert (batches, len(replays)) == ([(4, 3, 3)], 1)


@stock_and_fast
def test_a_dropped_stream_frees_its_slot_and_its_nan_reaches_nobody(device, fast):
    stock, x = causal(device), torch.randn(1, 3, 40, device=device)
    model, parts = maybe_accelerated(stock, fast), []
    stream = wb.Stream(model)
    for chunk in x.split(4, -1):
        spoilt, fresh = wb.Stream(model), wb.Stream(model)
        parts.append(wb.push_streams([spoilt, stream], [torch.full_like(x, torch.nan)[..., :15], chunk])[1])
        del spoilt
        assert_near(fresh.push(x[..., :5]), stock(x[..., :5]), 1e-5)
        del fresh
    assert_near(torch.cat(parts, -1), stock(x), 1e-5)
    assert len(stream._plan.pool.free) == 1
    assert all(part.untyped_storage().nbytes() == part.nbytes for part in parts)


@stock_and_fast
def test_a_refused_push_changes_no_stream(device, fast):
    mimi, codes = build("Mimi", device).model, torch.randint(32, (3, 8, 6), device=device)
    expected = mimi.decode(codes).audio_values
    mimi = maybe_accelerated(mimi, fast)
    streams = [wb.Stream(mimi.decode) for _ in range(3)]
    parts, (first, second, third) = [wb.push_streams(streams, codes[..., :2].split(1))], codes[..., 2:].split(1)
    for given, frames, message in [
        (
            streams,
            [first, second.index_fill(1, torch.tensor(5, device=device), 32), third],
            r"frames\[1\] has the code 32 at \[0, 5, 0\], and this model takes 0 to 31",
        ),
        (streams, [first, second[..., :1], -1 - third], r"frames\[2\] has the code -"),
        (streams, [first, second, third[:, :7]], r"and frames\[2\] are torch.int64 \[1, 7, frames\]"),
        (streams, [first, second.float(), third], r"and frames\[1\] are torch.float32"),
        (streams, [first, None, third], r"frames\[1\] must be a torch.Tensor"),
        (streams, [first, second], "3 streams, and frames for 2"),
        (streams, codes, "a list with a tensor"),
        ([*streams[:2], streams[0]], [first, second, third], r"streams\[2\] is given twice"),
        ([streams[0], wb.Stream(mimi.decode)], [first, second[:, :7]], r"and frames\[1\] are torch.int64 \[1, 7"),
        ([streams[0], wb.Stream(torch.tanh)], [first, second], r"streams\[1\] has another model"),
        ([streams[0], mimi], [first, second], r"streams\[1\] must be a Stream"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wb.push_streams(given, frames)
    parts.append(wb.push_streams(streams, [first, second, third]))
    assert_near(torch.cat(list(map(torch.cat, parts)), -1), expected, 1e-5)
    assert wb.push_streams([], []) == []


@pytest.mark.parametrize("length", [3, 300], ids=["one call", "several calls"])
def test_a_push_that_fails_half_way_changes_no_stream(device, length):
    def own(_, y):
        if y.cpu().numpy().max() > 1e6:
            raise OverflowError
        return y

    model, x = causal(device, nn.Sequential(Attention(9), Layer(own))), torch.randn(2, 3, 20 + length, device=device)
    streams, bad = [wb.Stream(model) for _ in range(2)], x[..., 20:].clone()
    first, bad[1, :, -2:] = wb.push_streams(streams, x[..., :20].split(1)), torch.tensor([1e12, -1e12], device=device)
    with pytest.raises(OverflowError):
        wb.push_streams(streams, bad.split(1))
    assert_near(
        torch.cat([torch.cat(first), torch.cat(wb.push_streams(streams, x[..., 20:].split(1)))], -1), model(x), 1e-5
    )


def test_lambdas_from_one_line_are_one_model(device):
    model, x = causal(device), torch.randn(3, 3, 9, device=device)
    streams = [wb.Stream(lambda x: 2 * model(x)) for _ in range(3)]
    assert_near(torch.cat(wb.push_streams(streams, x.split(1))), 2 * model(x), 1e-5)


def test_the_state_outlasts_a_change_of_the_model(device):
    model, x = causal(device), torch.randn(2, 3, 30, device=device)
    streams, expected = [wb.Stream(model) for _ in range(2)], model(x)
    parts = [wb.push_streams(streams, x[..., :10].split(1))]
    patch = wb.accelerate(model)
    parts.append([streams[0].push(x[:1, :, 10:20]), streams[1].push(x[1:, :, 10:20])])
    patch.undo()
    parts.append(wb.push_streams(streams, x[..., 20:].split(1)))
    assert_near(torch.cat(list(map(torch.cat, parts)), -1), expected, 1e-5)
    model[2].window = 5
    with pytest.raises(RuntimeError, match="has changed in the middle of a clip"):
        streams[0].push(x[:1])
