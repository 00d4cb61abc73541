"""`run_tiled` and `run_batched`, against the stock model's own calls."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import workbench as wb
from tests.conftest import GPU
from tests.helpers import assert_near
from tests.models.streaming.common import Attention, Recurrent, around, maybe_accelerated, stock_and_fast
from tests.models.vocoder.small import small
from workbench.models.streaming import offline, plan

MODELS = {
    "decoder": lambda: small("cpu")[0],
    "encoder": lambda: nn.Sequential(nn.Conv1d(3, 4, 7, 3, 2), nn.ELU(), nn.Conv1d(4, 2, 4, 2, 3)),
    "reflection": lambda: around(nn.ReflectionPad1d(3)),
}
each_model = pytest.mark.parametrize("name", MODELS)


@stock_and_fast
@each_model
@pytest.mark.parametrize(("frames", "max_frames"), [(333, 47), (333, 332), (20, 20)])
def test_tiles_equal_one_call_and_keep_to_their_size(device, name, fast, frames, max_frames, monkeypatch, capsys):
    model, x, sizes = MODELS[name]().to(device), torch.randn(2, 3, frames, device=device), []
    call = offline.call_model
    monkeypatch.setattr(offline, "call_model", lambda model, x: sizes.append(x.shape[-1]) or call(model, x))
    assert_near(wb.run_tiled(maybe_accelerated(model, fast), x, max_frames=max_frames), model(x), 1e-5)
    assert max(sizes) <= max_frames
    assert ("running:" in capsys.readouterr().err) == (frames > max_frames)


@stock_and_fast
@pytest.mark.parametrize("progress", [False, True])
def test_tiles_and_batches_carry_state(device, fast, progress, monkeypatch, capsys):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    model = around(nn.Sequential(Attention(20), Recurrent(4, 4, batch_first=True)), device)
    x, ours = torch.randn(2, 3, 333, device=device), maybe_accelerated(model, fast)
    assert_near(wb.run_tiled(ours, x, max_frames=50, progress=progress), model(x), 1e-5)
    assert ("running:" in capsys.readouterr().err) == progress
    clips = [x[0, :, :frames] for frames in (2, 200, 31, 190)]
    for result, clip in zip(wb.run_batched(ours, clips), clips, strict=True):
        assert_near(result, model(clip[None])[0], 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_default_tile_bounds_memory(python):
    script = """
        import torch, workbench as wb

        def peak():  # in kB. `ru_maxrss` would start at the peak of the test's own process
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        nn = torch.nn
        model = nn.Sequential(nn.Conv1d(1, 256, 3, padding=1), nn.ELU(), nn.Conv1d(256, 1, 1))
        x = torch.randn(1, 1, 1_000_000)  # a whole call would take 2 GB
        wb.run_tiled(model, x[..., :100_000])
        before = peak()
        y = wb.run_tiled(model, x)
        assert peak() - before < 300_000
        torch.testing.assert_close(y[..., -50_000:], model(x[..., -50_001:])[..., 1:])
    """
    python(script)


def test_the_default_tile_follows_the_widest_layer(monkeypatch):
    monkeypatch.setitem(plan.MAX_ELEMENTS, "cpu", 6400)
    model, sizes = nn.Sequential(nn.ConvTranspose1d(1, 16, 4, 4), nn.Conv1d(16, 1, 3)), []
    call = offline.call_model
    monkeypatch.setattr(offline, "call_model", lambda model, x: sizes.append(model[0](x).numel()) or call(model, x))
    wb.run_tiled(model, torch.randn(1, 1, 1000))
    assert max(sizes) == 6400


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_long_input_may_stay_on_the_host():
    model, x = small("cuda")[0], torch.randn(1, 3, 500)
    y = wb.run_tiled(model, x, max_frames=100)
    assert y.is_cpu
    assert_near(y, model(x.cuda()), 1e-5)


@stock_and_fast
@each_model
@pytest.mark.filterwarnings("ignore:workbench. run_batched computes the end")
def test_each_clip_of_a_batch_equals_its_own_call(device, name, fast, monkeypatch):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu", "cuda"))
    model, sizes, call = MODELS[name]().to(device), [], offline.call_model
    monkeypatch.setattr(offline, "call_model", lambda model, x: sizes.append(len(x)) or call(model, x))
    clips = [torch.randn(3, frames, device=device) for frames in (9, 200, 187, 9, 31, 201, 190, 95, 14)]
    results = wb.run_batched(maybe_accelerated(model, fast), iter(clips))
    for result, clip in zip(results, clips, strict=True):
        assert_near(result, model(clip[None])[0], 1e-5)
    assert (fast and name == "decoder" and device == "cuda" and not sizes) or max(sizes) >= 4


@pytest.mark.parametrize("batched", [(), ("cpu",)])
def test_a_model_with_a_norm_runs_its_clips_one_by_one_and_is_not_tiled(batched, monkeypatch, recwarn):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", batched)
    model, clips = around(nn.InstanceNorm1d(4)), [torch.randn(3, frames) for frames in (50, 40)]
    for result, clip in zip(wb.run_batched(model, clips), clips, strict=True):
        assert torch.equal(result, model(clip[None])[0])
    assert ["one by one: 1 (InstanceNorm1d)" in str(each.message) for each in recwarn] == [True] * len(batched)
    with pytest.raises(ValueError, match="InstanceNorm1d"):
        wb.run_tiled(model, clips[0][None])


def test_a_model_that_squeezes_its_result(monkeypatch):
    monkeypatch.setattr(offline, "_BATCHED_DEVICES", ("cpu",))
    conv, clips = nn.Conv1d(3, 1, 3), [torch.randn(3, frames) for frames in (50, 49, 7)]
    for result, clip in zip(wb.run_batched(lambda x: conv(x).squeeze(), clips), clips, strict=True):
        assert_near(result, F.conv1d(clip, conv.weight, conv.bias)[0], 1e-5)


def test_bad_input_is_named():
    model, x = around(nn.ELU()), torch.ones(3, 50)
    assert wb.run_batched(model, []) == []
    for call, message in [
        (lambda: wb.run_tiled(model, x[None], max_frames=4), "max_frames is 4, and this model needs 5"),
        (lambda: wb.run_tiled(model, x[None], max_frames=9.5), "must be an integer"),
        (lambda: wb.run_tiled(model, x.numpy()), "x must be a torch.Tensor"),
        (lambda: wb.run_batched(model, x), "must be a list"),
        (lambda: wb.run_batched(model, [x, x[:2]]), r"clips\[1\] is torch.float32 \[2, frames\]"),
        (lambda: wb.run_batched(model, [x, x[:, :0]]), r"clips\[1\] has no frames"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
