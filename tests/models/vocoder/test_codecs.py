"""The real classes of other people's vocoders and codecs, built small."""

import functools
import re

import pytest
import torch
from torch import nn

import workbench as wb
from tests.helpers import assert_near, in_matrix, missing
from tests.models.vocoder.small import steps_of
from workbench.bench import codecs
from workbench.bench.suites.codecs import errors_against_float64, inputs_for

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
# Activations and sums that no convolution comes before, or that follow one which already has its own
POINTWISE_KERNELS = {
    "DAC decode": 0,
    "DAC encode": 2,
    "Oobleck decode": 0,
    "Oobleck encode": 0,
    "HiFi-GAN": 0,
    "Mimi": 0,
}


def build(name, device, dtype=torch.float32):
    try:
        codec = codecs.build(name, small=True)
    except ImportError as error:
        missing(f"{name} cannot be imported: {error}")
    codec.model.to(device, dtype)
    return codec


@pytest.mark.parametrize(("name", "validate"), [*((name, True) for name in codecs.BUILDERS), ("HiFT", False)])
def test_it_runs_from_one_graph_at_every_length_and_undoes(name, validate, device, runs, monkeypatch):
    # torch.compile turns this check off for the whole process. With it on, HiFT's sine source reads constant tensors.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validate)
    codec = build(name, device)
    fast = codec.copy()
    classes = [type(module) for module in fast.modules()]
    patch, called = wb.accelerate(fast), []
    for module in codec.model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.register_forward_hook(lambda *_: called.append(1))
    for frames in (13, 13, 4 if name == "UnivNet" else 2, 29, 7):  # its reflection needs 4
        inputs, results = inputs_for(codec, frames, device, torch.float32), []
        called.clear()
        for model in (codec.model, fast):
            torch.manual_seed(frames)
            results.append(codec.run(model, inputs))
        assert_near(*results, 2e-5)
    assert (len(set(runs[-4:])), patch.skipped) == (1 + (name == "EnCodec"), {})  # it pads a short clip twice
    steps = steps_of(runs[-1])
    assert (steps["convolution"], steps["conv1d"], steps["instance_norm"]) == (len(called), 0, 0)
    assert steps["sin"] == {"Kokoro": 2, "HiFT": 3, "Vocos": 1}.get(name, 0)  # of a phase
    assert steps["pointwise"] <= POINTWISE_KERNELS.get(name, len(called))
    assert re.search(rf"fused .*\b{len(called)} convolutions", repr(patch))
    assert len(repr(patch).splitlines()) <= 3
    assert str(patch.graph).count("= convolution") == len(called)
    assert str(patch.graph.fused).count("ops.convolve]") == len(called) + steps["linear layer"]
    assert "conv1d" in str(patch.graph.traced)
    patch.undo()
    assert [type(module) for module in fast.modules()] == classes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, *in_matrix(torch.float16)], ids=str)
@pytest.mark.parametrize("name", codecs.BUILDERS)
def test_its_error_is_at_most_one_and_a_half_times_eagers(name, device, dtype):
    if name in ("Kokoro", "HiFT", "Vocos") and dtype != torch.float32:
        pytest.skip("its STFT needs float32")
    codec = build(name, device, dtype)
    wb.accelerate(fast := codec.copy())
    contenders = {
        key: functools.partial(codec.run, model) for key, model in {"eager": codec.model, "ours": fast}.items()
    }
    contenders["ours"](inputs := inputs_for(codec, 40, device, dtype))
    errors = errors_against_float64(codec, contenders, inputs)
    assert errors["ours"] <= 1.5 * errors["eager"] < (1e-3 if dtype == torch.float32 else 0.5)


@pytest.mark.parametrize("name", ["SNAC", "Qwen3-Omni", "Mimi", "Oobleck decode"])
def test_under_autocast(name, device, runs):
    codec = build(name, device)
    wb.accelerate(fast := codec.copy())
    inputs, results = inputs_for(codec, 20, device, torch.float32), []
    for model in (codec.model, fast, fast):
        torch.manual_seed(0)
        with torch.autocast(device, torch.bfloat16):
            results.append(codec.run(model, inputs))
    assert (results[0].dtype, bool(runs)) == (results[2].dtype, True)
    assert_near(results[2], results[0], 0.03)


def test_a_result_that_cannot_be_rebuilt_leaves_the_method_to_its_own_code(device, runs):
    codec = build("Oobleck decode", device)
    patch, x = wb.accelerate(fast := codec.copy()), torch.randn(1, 2, 80, device=device)
    assert_near(fast.encode(x).latent_dist.mean, codec.model.encode(x).latent_dist.mean, 1e-5)
    assert (len(runs), patch.skipped) == (1, {})
    assert "encode(): runs its own code around its blocks: it returns a OobleckDiagonal" in repr(patch)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("VITS", 16000), ("Xcodec2 encode", 16000), ("LongCat decode", 24000), ("VibeVoice decode", 24000)],
)
def test_an_untuned_models_second_is_a_second_of_audio(name, rate):
    with torch.device("meta"):
        try:
            codec = codecs.UNTUNED[name]()
        except ImportError as error:
            missing(f"{name} cannot be imported: {error}")
        inputs = codec.inputs(1, frames := codec.frames(10))
        samples = max(each.shape[-1] for each in (*inputs.values(), codec.run(codec.model, inputs)))
    assert samples / frames * codec.frame_rate == pytest.approx(rate, rel=1e-3)
