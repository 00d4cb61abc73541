"""A clip may end in the middle of an encoder's hop. The result is then the whole call's, or the model is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.helpers import assert_near
from tests.models.streaming.common import Recurrent, around, streamed
from tests.models.vocoder.test_codecs import build


def _down(x):
    return F.avg_pool1d(x, 8, 4, 2)


def _up(x):
    return F.avg_pool1d(x, 2, ceil_mode=True).repeat_interleave(2, -1)


def _skip_connection(x):
    y = F.avg_pool1d(x, 2).repeat_interleave(2, -1)
    return x[..., : (length := min(x.shape[2], y.shape[2]))] + y[..., :length]


def _assert_exact(model, device):
    stream = wb.Stream(model)
    for frames in (96, 97, 102, 111, 19):
        x = torch.randn(2, 3, frames, device=device)
        assert_near(streamed(stream, x), model(x), 1e-5)
        assert_near(wb.run_tiled(model, x, max_frames=80, progress=False), model(x), 1e-5)


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: _down(F.pad(x, (0, 4 - x.shape[2] % 4), "replicate") if x.shape[2] % 4 else x),
        lambda x: _down(F.pad(x, (0, math.ceil(x.shape[2] / 16) * 16 - x.shape[2]))),
        lambda x: F.avg_pool1d(x[..., :-1] if x.shape[2] % 2 else x, 3, 2, 1),
        lambda x: x[..., : x.shape[2] // 10 * 10],
        lambda x: F.pad(x[..., torch.arange(x.shape[2], device=x.device)], (0, 5), "replicate"),
        lambda x: F.pad(x, (0, 9), "reflect"),
        lambda x: F.interpolate(F.avg_pool2d(x[:, None], (1, 4), (1, 2))[:, 0], scale_factor=1.5),
        lambda x: F.conv_transpose2d(x[:, None], x.new_ones(1, 1, 1, 3), None, (1, 2), (0, 3))[:, 0],
        lambda x: F.conv_transpose2d(x[:, None], x.new_ones(1, 1, 1, 3), None, (1, 3), (0, 1))[:, 0],
        lambda x: x[..., 4::3],
        lambda x: F.pad(y := F.avg_pool2d(x[:, None], (1, 2))[:, 0], (5, -y.shape[2] % 3)),
        lambda x: F.lp_pool1d(x, 2, 3),
        lambda x: x if len(x) > 1 else 1 * x,
        _skip_connection,
    ],
)
def test_what_a_model_does_with_the_last_frames(device, middle):
    _assert_exact(around(middle, device), device)


def test_a_clip_of_which_a_crop_leaves_nothing():
    model, x = (lambda x: F.pad(x[..., 4:], (3, 0), value=0.5)), torch.ones(1, 3, 2)
    assert torch.equal(streamed(model, x, sizes=[1]), model(x))


def test_a_crop_to_the_inputs_length_after_a_layer_with_state(device):
    inner = around(Recurrent(4, 4, batch_first=True), device)
    _assert_exact(lambda x: y[..., : x.shape[2]] if (y := _up(inner(x))).shape[2] > x.shape[2] else y, device)


def test_a_whole_codec_from_samples_to_samples(device):
    mimi, x = build("Mimi", device).model, torch.randn(1, 1, 307, device=device)
    found = streamed(lambda x: mimi(x).audio_values, x, sizes=(5, 40))
    assert_near(found, mimi(x).audio_values, 1e-5)


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: _down(F.pad(x, (-x.shape[2] % 4, 0))),
        lambda x: x + F.interpolate(F.avg_pool1d(x, 4), x.shape[2]),
        nn.Upsample(scale_factor=0.5, mode="linear", recompute_scale_factor=True),
        nn.Upsample(scale_factor=0.25, mode="area"),
    ],
)
def test_a_model_whose_every_sample_depends_on_the_remainder_is_refused(device, middle):
    with pytest.raises(ValueError, match="the clip's length"):
        wb.Stream(around(middle, device))


def test_a_model_that_needs_whole_periods_says_so_at_the_flush(device):
    stream = wb.Stream(around(lambda x: x + F.avg_pool1d(x, 4).repeat_interleave(4, -1), device))
    stream.push(torch.ones(1, 3, 41, device=device))
    with pytest.raises(ValueError, match="fails on a clip of 1 frames more than a multiple of 4"):
        stream.flush()
