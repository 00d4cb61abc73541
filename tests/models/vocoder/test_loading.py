"""A model is served however it was loaded."""

import copy
import inspect
import io
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import workbench as wb
from tests import zoo
from tests.helpers import assert_near, in_matrix, need
from tests.models.vocoder.small import small, steps_of
from tests.models.vocoder.test_codecs import build
from workbench.bench import codecs
from workbench.bench.suites.codecs import inputs_for

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def assert_fused(codec, model, runs, dtype=torch.float32):
    """Every convolution that the stock call runs is ours, in one graph, and the result is the stock one."""
    device, called = next(iter(model.state_dict().values())).device, []
    inputs = inputs_for(codec, 13, device, dtype)
    layers = [part for part in model.modules() if isinstance(part, nn.Conv1d | nn.ConvTranspose1d)]
    hooks = [layer.register_forward_hook(lambda *_: called.append(1)) for layer in layers]
    torch.manual_seed(0)
    expected = codec.run(model, inputs)
    for hook in hooks:
        hook.remove()
    patch = wb.accelerate(model)
    torch.manual_seed(0)
    assert_near(codec.run(model, inputs), expected, 2e-5 if dtype == torch.float32 else 0.05)
    assert ([steps_of(each)["convolution"] for each in runs], patch.skipped) == ([len(called)], {})
    assert re.search(rf"fused .*\b{len(called)} convolutions", repr(patch))


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    if type(model).__name__ == "Qwen3OmniMoeCode2Wav":  # some versions take its config for that of the whole model
        options["config"] = model.config
    return type(model).from_pretrained(folder, **options).eval()


def assigned(codec):
    """As a large checkpoint is loaded: into a model on the meta device. Buffers that it lacks are set afterwards."""
    real, model = codec.model, codec.copy().to("meta")
    model.load_state_dict(real.state_dict(), assign=True)
    for path, buffer in real.named_buffers():
        if model.get_buffer(path).is_meta:
            setattr(model.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2], buffer)
    return model


# SNAC's from_pretrained is a load_state_dict. HiFT, Kokoro's decoder and Oobleck's encoder alone have none.
PRETRAINED = ["DAC decode", "DAC encode", "Oobleck decode", "Qwen3-Omni", "Qwen2.5-Omni", "LTX-2", "HiFi-GAN", "Mimi"]


@pytest.mark.parametrize("name", PRETRAINED)
def test_after_save_pretrained_and_from_pretrained(name, device, tmp_path, runs):
    codec = build(name, "cpu")
    assert_fused(codec, reloaded(codec.model, tmp_path).to(device), runs)


def test_encodec_after_from_pretrained(device, tmp_path, runs):
    transformers = need("transformers")
    config = transformers.EncodecConfig(num_filters=4, hidden_size=8, upsampling_ratios=[3, 2], codebook_size=16)
    encoder = reloaded(codecs.randomise(transformers.EncodecModel(config)), tmp_path).encoder.to(device)
    codec = codecs.Codec(encoder, "__call__", 0, lambda clips, frames: {"hidden_states": torch.randn(1, 1, 6 * frames)})
    assert_fused(codec, encoder, runs)


@pytest.mark.parametrize("name", ["BigVGAN", "Xcodec2", "MiniMax H3"])
def test_the_other_classes_with_assigned_weights(name, runs):
    """They are parts of larger models, which `from_pretrained` builds on the meta device and then assigns to."""
    stock, x = zoo.build(name)
    codec = codecs.Codec(stock, "__call__", 0, lambda *_: {next(iter(inspect.signature(stock.forward).parameters)): x})
    assert_fused(codec, assigned(codec), runs)


@pytest.mark.parametrize("option", ["bfloat16", "device_map", "eager", "sdpa", *in_matrix("float16")])
def test_the_usual_options_of_from_pretrained(option, device, tmp_path, runs):
    codec, dtype = build("Mimi", "cpu"), getattr(torch, option, torch.float32)
    keyword = "dtype" if need("transformers").__version__[0] >= "5" else "torch_dtype"
    options = {keyword: dtype} | ({"attn_implementation": option} if option in ("eager", "sdpa") else {})
    if option == "device_map":
        need("accelerate")
        options["device_map"] = device
    assert_fused(codec, reloaded(codec.model, tmp_path, **options).to(device), runs, dtype)


@pytest.mark.parametrize("name", ["Mimi", "SNAC", "HiFT", "Kokoro", *in_matrix("DAC decode", "Oobleck encode")])
def test_load_state_dict_with_assign(name, runs):
    codec = build(name, "cpu")
    assert_fused(codec, assigned(codec), runs)


def test_accelerated_on_the_meta_device_and_loaded_afterwards(runs):
    stock, x = small("cpu")
    patch = wb.accelerate(model := copy.deepcopy(stock).to("meta"))
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_near(model(x), stock(x), 1e-5)
    assert (len(runs), patch.skipped) == (1, {})


@pytest.mark.parametrize("name", ["Mimi", "HiFi-GAN"])
def test_a_pickle_of_a_model_that_was_accelerated(name, device, runs):
    codec = build(name, device)
    wb.accelerate(codec.model)
    codec.run(codec.model, inputs_for(codec, 5, device, torch.float32))
    torch.save(codec.model, file := io.BytesIO())
    runs.clear()
    assert_fused(codec, torch.load(io.BytesIO(file.getvalue()), weights_only=False), runs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_that_remove_parametrizations_left_as_buffers(device, mode, runs):
    model = (codec := build("HiFi-GAN", device)).model
    with mode():
        for layer in [part for part in model.modules() if isinstance(part, nn.Conv1d | nn.ConvTranspose1d)]:
            parametrize.remove_parametrizations(nn.utils.parametrizations.weight_norm(layer), "weight")
    assert not any(parameter.ndim == 3 for parameter in model.parameters())
    assert_fused(codec, model, runs)
    mel = torch.randn(1, 80, 90, device=device)
    assert_near(wb.run_tiled(lambda x: model(x.mT), mel, max_frames=70), model(mel.mT), 1e-5)


@pytest.mark.parametrize("how", ["merge_and_unload", "merge_adapter", "unmerged"])
def test_a_lora(how, device, runs):
    peft, codec = need("peft"), build("HiFi-GAN", device)
    targets = peft.LoraConfig(r=2, target_modules=["conv_pre", "conv_post"], init_lora_weights=False)
    model = peft.get_peft_model(codec.model, targets).eval()
    model = model.merge_and_unload() if how == "merge_and_unload" else model
    if how == "merge_adapter":
        model.merge_adapter()
    assert_fused(codec, model, runs)


def test_a_call_that_asked_for_hidden_states_leaves_it_fused(runs):
    """transformers leaves its hooks on the layers afterwards."""
    codec = build("Mimi", "cpu")
    if not hasattr(codec.model.decoder, "upsample"):
        pytest.skip("this transformers' Mimi returns no hidden states")
    codec.model.decode(torch.zeros(1, 8, 3, dtype=torch.int64), output_hidden_states=True)
    assert any(part._forward_hooks for part in codec.model.modules())
    assert_fused(codec, codec.model, runs)


def test_a_tensor_that_a_graph_cannot_hold_matters_only_if_it_is_read(runs):
    model, x = small("cpu", lambda self, x, read=False: x + self.spare.to_dense().sum() if read else x)
    model.unused, model.spare = torch.empty(3, device="meta"), torch.eye(2).to_sparse()
    patch = wb.accelerate(model)
    model(x)
    assert (len(runs), patch.skipped) == (1, {})
    with pytest.warns(RuntimeWarning, match="it reads spare, which is sparse; move that code"):
        model(x, read=True)
