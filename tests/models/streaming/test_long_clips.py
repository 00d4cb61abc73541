"""What shows only in a long clip gives the whole call's samples, or is refused."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.helpers import assert_near
from tests.models.streaming.common import around, streamed
from tests.models.vocoder.small import Layer

TABLE = 1 + 1e-5 * torch.arange(5000.0)


def _time(x):
    return torch.arange(x.shape[-1], device=x.device)


def _in_chunks(x):
    return torch.cat([F.avg_pool1d(x[..., at : at + 700], 3, 1, 1) for at in range(0, x.shape[-1], 700)], -1)


def _faded(x):
    x[..., 700:] *= 0.5
    return x


def _run(how, model, x):
    if how == "tiled":
        return wb.run_tiled(model, x, max_frames=90)
    return streamed(model, x, sizes=(70, 200))


each_way = pytest.mark.parametrize("how", ["tiled", "streamed"])


@each_way
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: 2 * x if x.shape[-1] > 700 else x,
        lambda x: x if x.size(2) / 100 <= 7.0 else -x,
        lambda x: 2 * x if x.shape[2] // 701 else x,
        lambda x: x * (700 / max(700, x[0].numel() / 4)),
        lambda x: torch.cat([F.avg_pool1d(part, 3, 1, 1) for part in x.split(700, -1)], -1),
        _in_chunks,
        _faded,
        lambda x: -x if int(x.shape[-1]) > 700 else x,
        lambda x: -x if 0.5 * len(x[0, 0]) > 350 else x,
        lambda x: torch.cat([F.avg_pool1d(part, 3, 1, 1) for part in x.chunk(int(np.ceil(x.shape[2] / 700)), -1)], -1),
    ],
)
def test_a_branch_on_the_length_limits_the_clip(device, how, middle):
    model, x = around(middle, device), torch.randn(1, 3, 701, device=device)
    assert_near(_run(how, model, x[..., :700]), model(x[..., :700]), 1e-5)
    with pytest.raises(ValueError, match=r"takes another branch in clips of more than 700 frames"):
        _run(how, model, x)


@each_way
@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x + 1e-7 * _time(x),
        lambda x: x * torch.exp(-1e-9 * _time(x)),
        lambda x: x * (_time(x) < 3000),
        lambda x: x + (_time(x) - 3000).clamp(min=0),
        lambda x: x + 1e-7 * torch.ones_like(x).cumsum(-1),
        lambda x: x * TABLE[: x.shape[-1]].to(x).pow(0.01),
        lambda x: x + torch.arange(3, x.shape[-1] / 2 + 3, 0.5).to(x).sin(),
    ],
)
def test_what_depends_on_the_position_is_carried_on(device, how, middle):
    model, x = around(middle, device), torch.randn(2, 3, 4000, device=device)
    assert_near(_run(how, model, x), model(x), 1e-6)


@each_way
@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda x: x + torch.from_numpy(1e-7 * np.arange(x.shape[-1])).to(x), "takes another branch in clips of more"),
        (lambda x: x * (1 + 1e-8 * x.shape[-1]), "computes with the clip's length"),
        (lambda x: x * TABLE[: x.shape[-1]].to(x), "takes another branch in clips of more than 5000 frames"),
    ],
)
def test_a_slow_drift_that_cannot_be_followed_is_refused(device, how, middle, message):
    with pytest.raises(ValueError, match=rf"1 \(Layer\) {message}"):
        _run(how, around(middle, device), torch.randn(1, 3, 5001, device=device))


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x * (1 - 2 * (_time(x) % 2)),
        lambda x: x * (_time(x) < x.shape[-1]),
        lambda x: x[..., torch.arange(2 * x.shape[-1], device=x.device) // 2],
        lambda x: x if x.shape[-1] > 2 else F.pad(x, (0, 2)),
        lambda x: x + torch.full_like(x, 0.5),
        lambda x: x.repeat(1, 100, 1)[:, :256][:, :4] * x.repeat(1, 100, 1).split(200, 1)[1][:, :4].sigmoid(),
        lambda x: F.pad(x, (0, -x.shape[-1] % 6))[..., : x.shape[-1]] if x.shape[-1] % 6 else x,
    ],
)
def test_what_repeats_or_only_masks_is_served_at_any_length(device, middle):
    model, x = around(middle, device), torch.randn(1, 3, 3000, device=device)
    assert_near(wb.run_tiled(model, x, max_frames=500), model(x), 1e-5)


SHARED = {"ones": torch.ones(0)}


def _cached_in_the_layer(self, x):
    if len(getattr(self, "ones", ())) < x.shape[-1]:
        self.ones = torch.ones(x.shape[-1])
    return x * self.ones[: x.shape[-1]]


def _cached_in_a_global(self, x):
    if len(SHARED["ones"]) < x.shape[-1]:
        SHARED["ones"] = torch.ones(x.shape[-1])
    return x * SHARED["ones"][: x.shape[-1]]


@pytest.mark.parametrize("as_a_function", [False, True])
@pytest.mark.parametrize("middle", [_cached_in_the_layer, _cached_in_a_global])
def test_a_table_that_grows_is_no_branch_and_is_not_spoilt(middle, as_a_function, monkeypatch):
    monkeypatch.setitem(SHARED, "ones", torch.ones(0))
    model, x = around(Layer(middle)), torch.randn(1, 3, 3000)
    assert_near(wb.run_tiled((lambda x: model(x)) if as_a_function else model, x, max_frames=500), model(x), 1e-5)


def test_a_batch_with_a_clip_past_the_limit_runs_one_by_one(device, monkeypatch):
    monkeypatch.setattr("workbench.models.streaming.offline._BATCHED_DEVICES", ("cpu", "cuda"))
    model = around(lambda x: 2 * x if x.shape[-1] > 700 else x, device)
    clips = [torch.randn(3, frames, device=device) for frames in (690, 710)]
    with pytest.warns(RuntimeWarning, match="one by one.*takes another branch"):
        results = wb.run_batched(model, clips)
    for clip, found in zip(clips, results, strict=True):
        assert_near(found, model(clip[None])[0], 1e-5)
