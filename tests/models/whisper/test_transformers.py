"""transformers' Whisper, accelerated, generates the stock tokens; and `align` takes it."""

import copy
import pickle
import tomllib

import numpy as np
import pytest
import torch

import workbench as wb
from tests.conftest import ROOT
from tests.helpers import assert_near, in_matrix, need
from tests.speech import SAMPLES, TEXT, hiss
from workbench.models.state import state_of
from workbench.models.whisper import OLDEST_TRANSFORMERS, transformers_version
from workbench.models.whisper.encoder import Encoder

EOS, START, ENGLISH, NO_TIMESTAMPS, VOCABULARY = 20, 21, 22, 29, 90


def small(device, **changes):
    """With weights for which the next token depends on the audio and on the past, and sequences end early."""
    transformers = need("transformers")
    ids = {"eos_token_id": EOS, "pad_token_id": EOS, "bos_token_id": EOS, "decoder_start_token_id": START}
    sizes = {"d_model": 32, "vocab_size": VOCABULARY, "max_source_positions": 50, "max_target_positions": 64}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 40}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes | ids | changes))
    model.generation_config = transformers.GenerationConfig(
        **ids, max_length=24, suppress_tokens=[1, *range(START, NO_TIMESTAMPS)], begin_suppress_tokens=[2, EOS],
        no_timestamps_token_id=NO_TIMESTAMPS, max_initial_timestamp_index=5, is_multilingual=True, prev_sot_token_id=27,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": 23}, task_to_id={"transcribe": 24, "translate": 25},
        alignment_heads=[[1, 0]],
    )  # fmt: skip
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(name.endswith("norm.weight")), 0.1 if "conv" in name else 0.35)
        model.proj_out.weight[NO_TIMESTAMPS:] *= 0.2
        model.proj_out.weight[EOS] = model.proj_out.weight[3:9].sum(0) / 2.5
    return model.eval().to(device)


@pytest.fixture
def pair(device):
    stock = small(device)
    patch = wb.accelerate(fast := copy.deepcopy(stock))
    assert (patch.changed, patch.skipped) == (["", "model.encoder"], {})
    return stock, fast, 3 * torch.randn(6, 80, 100, device=device)


def agree(stock, fast, mels, **options):
    results = []
    for model in (fast, stock):
        torch.manual_seed(1)
        results.append(model.generate(mels, **{"language": "en"} | copy.deepcopy(options)))
    found, expected = (each if isinstance(each, torch.Tensor) else each["sequences"] for each in results)
    assert found.tolist() == expected.tolist(), options
    assert (found.device, found.dtype) == (expected.device, expected.dtype)
    return results


OPTIONS = [
    {},
    {"language": None},
    {"return_timestamps": True},
    {"max_new_tokens": 1},
    {"min_new_tokens": 9, "max_new_tokens": 60, "pad_token_id": 0},
    {"prompt_ids": torch.tensor([27, *range(3, 19)]), "max_new_tokens": 12},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"temperature": 0.8, "top_k": 5},
    {"num_beams": 5},
    {"num_beams": 3, "return_timestamps": True},
    {"num_beams": 2, "early_stopping": True, "min_length": 7},
    {"num_beams": 4, "length_penalty": 0.3, "num_return_sequences": 2},
    {"num_beams": 3, "early_stopping": "never", "length_penalty": 2.0, "max_new_tokens": 9},
]


@pytest.mark.parametrize("seed", [0, *in_matrix(*range(1, 8))])
def test_every_covered_option_in_turn_on_one_model(device, seed):
    torch.manual_seed(seed)
    wb.accelerate(fast := copy.deepcopy(stock := small(device)))
    mels, ends = 3 * torch.randn(6, 80, 100, device=device), set()
    for options in OPTIONS:
        options = {name: value.to(device) if name == "prompt_ids" else value for name, value in options.items()}
        ends |= set((agree(stock, fast, mels, **options)[0] != EOS).sum(1).tolist())
    assert len(ends) > 5, "the sequences should end at many lengths"
    assert state_of(fast).engine.graphs.entries, "the fast path did not run"


def test_a_long_recording_with_the_temperature_fallback(pair, monkeypatch):
    stock, fast, mels = pair
    options = {"temperature": (0.0, 0.5), "logprob_threshold": -0.2, "no_speech_threshold": 0.6, "max_new_tokens": 12}
    if (4, 49) <= transformers_version() < (4, 53):
        del options["no_speech_threshold"]  # with it, these versions raise a TypeError of their own
    encoded, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, mel: encoded.append(mel.sum().item()) or encode(self, mel))
    agree(
        stock, fast, torch.cat([*mels[:3]], 1)[None], return_timestamps=True, condition_on_prev_tokens=True, **options
    )
    assert len(set(encoded)) == len(encoded) >= 3


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("word timestamps need", {"return_token_timestamps": True}),
        ("return_dict_in_generate is set", {"return_dict_in_generate": True, "output_scores": True}),
        ("it has a RepetitionPenalty", {"num_beams": 2, "repetition_penalty": 1.3}),
    ],
)
def test_other_options_run_the_stock_loop_with_one_warning_and_spoil_nothing(pair, reason, options):
    stock, fast, mels = pair
    with pytest.warns(RuntimeWarning, match=f"own decoding loop runs: {reason}") as warned:
        ours, theirs = [agree(stock, fast, mels[:2], **options) for _ in range(2)][1]
    assert (type(ours), sum("workbench" in str(each.message) for each in warned)) == (type(theirs), 1)
    agree(stock, fast, mels)


def test_the_patch_shows_how_the_latest_call_ran(device):
    patch, mels = wb.accelerate(model := small(device)), torch.randn(1, 80, 100, device=device)
    with pytest.warns(RuntimeWarning, match="word timestamps"):
        model.generate(mels, language="en", return_token_timestamps=True)
    assert "model.decoder: transformers' own decoding loop runs: word timestamps need" in str(patch)
    assert "model.encoder: Whisper's own encoder runs: attentions" in str(patch)
    model.generate(mels, language="en")
    assert patch.skipped == {}
    model.model.encoder(mels)
    assert "gradients are recorded" in patch.skipped["model.encoder"]


def reloaded(**options):
    def load(model, folder):
        model.save_pretrained(folder)
        given = dict(options)
        if "device_map" in given:
            need("accelerate")
            given["device_map"] = {"": model.device} if given["device_map"] is dict else str(model.device)
        if "dtype" in given and transformers_version() < (4, 56):
            given["torch_dtype"] = given.pop("dtype")
        return type(model).from_pretrained(folder, **given).to(model.device)

    return load


def assigned(model, _):
    model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
    assert model.proj_out.weight is not model.model.decoder.embed_tokens.weight
    return model


def with_lora(model, **options):
    peft = need("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options))


def merged(model, _):
    model.enable_input_require_grads()  # as for gradient checkpointing
    return with_lora(model, modules_to_save=["proj_out"]).merge_and_unload().eval()


LOADERS = {
    "saved": reloaded(),
    "eager": reloaded(attn_implementation="eager"),
    "sdpa": reloaded(attn_implementation="sdpa"),
    "device_map": reloaded(device_map=str),
    "device_map as a dict": reloaded(device_map=dict),
    "float16": reloaded(dtype=torch.float16),
    "bfloat16": reloaded(dtype=torch.bfloat16),
    "assigned": assigned,
    "pickled": lambda model, _: pickle.loads(pickle.dumps(model)),
    "merged LoRA": merged,
}


@pytest.mark.parametrize("how", LOADERS)
def test_it_is_served_however_it_was_loaded(how, device, tmp_path):
    model = LOADERS[how](small(device), tmp_path)
    mels, stock = 3 * torch.randn(2, 80, 100, device=device).to(model.dtype), copy.deepcopy(model)
    patch = wb.accelerate(model)
    assert (patch.changed, patch.skipped) == (["", "model.encoder"], {})
    assert model.dtype == getattr(torch, how, torch.float32)
    for beams in (3, 1):
        if model.dtype == torch.float32:
            agree(stock, model, mels, num_beams=beams)
        else:
            model.generate(mels, language="en", num_beams=beams)
    if model.dtype != torch.float32:  # ties are wide, so the first scores are compared in place of the tokens
        scores = []
        options = {"language": "en", "max_new_tokens": 1, "logits_processor": [lambda _, x: scores.append(x) or x]}
        for each in (model, stock):
            each.generate(mels, **options | {"logits_processor": list(options["logits_processor"])})
        assert_near(*(each.nan_to_num(neginf=0) for each in scores), 16 * torch.finfo(model.dtype).eps)
    decoder, encoder = (state_of(each) for each in (model, model.model.encoder))
    assert (len(decoder.engine.graphs.entries), type(encoder.engine), patch.skipped) == (2, Encoder, {})


def test_an_untied_output_layer_is_followed_as_it_changes(pair):
    stock, fast, mels = pair
    found = [agree(stock, fast, mels)[0].tolist()]
    for change in (
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.flip(1))),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.roll(1, 1)),
    ):
        change(stock.proj_out), change(fast.proj_out)
        found.append(agree(stock, fast, mels)[0].tolist())
        assert found[-1] not in found[:-1]


def test_an_adapter_is_named_at_once_and_is_served_when_it_is_merged(device):
    tuned, mels = with_lora(small(device)).eval(), 3 * torch.randn(2, 80, 100, device=device)
    stock, patch = copy.deepcopy(tuned).merge_and_unload(), wb.accelerate(tuned)
    assert list(patch.skipped) == ["base_model.model.model.decoder", "base_model.model.model.encoder"]
    for reason in patch.skipped.values():
        assert reason.endswith(
            "layers.0.self_attn.q_proj is a Linear from peft; merge the adapter with merge_and_unload()"
        )
    agree(stock, tuned.merge_and_unload(), mels)
    assert patch.skipped == {}


def test_what_cannot_be_served_is_skipped_at_once(tmp_path):
    def reason(model, name="model.decoder"):
        return wb.accelerate(model).skipped[name]

    assert "torch.float64 on cpu; use float32" in reason(small("cpu").double(), "model.encoder")
    assert "layer_norm.weight is on meta; load it" in reason(small("meta"), "model.encoder")
    assert "call model.eval()" in reason(small("cpu", dropout=0.1).train())
    assert "layers.0.activation_fn is" in reason(small("cpu", activation_function="gelu_new"))
    assert "no offloading" in reason(need("accelerate").disk_offload(small("cpu"), tmp_path, "cpu"))
    assert "only a whole WhisperForConditionalGeneration" in reason(small("cpu").model, "")


def test_the_oldest_transformers_is_the_stated_one_and_others_are_left_alone(monkeypatch):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]["test"]
    assert any(each.startswith("transformers>={}.{}.".format(*OLDEST_TRANSFORMERS)) for each in extra)
    model = small("cpu")
    with monkeypatch.context() as older:
        older.setattr("transformers.__version__", "4.9.2")
        patch = wb.accelerate(model)
    assert (patch.changed, patch.skipped) == ([], {"": "transformers 4.9.2 is too old; upgrade it to 4.46 or later"})
    monkeypatch.setattr(type(model), "_beam_search", lambda self, input_ids, state, **options: None, raising=False)
    patch = wb.accelerate(model)
    assert patch.changed == []
    assert "has other decoding loops" in patch.skipped[""]


def test_an_assistant_model_runs_the_stock_loop(pair, device):
    stock, fast, mels = pair
    with pytest.warns(RuntimeWarning, match="own decoding loop runs: it is given an assistant model"):
        agree(stock, fast, mels[:1], assistant_model=small(device))


def test_new_weights_hooks_training_and_undo(device):
    stock, mels = small(device, dropout=0.3), 3 * torch.randn(2, 80, 100, device=device)
    patch = wb.accelerate(fast := copy.deepcopy(stock))
    before = agree(stock, fast, mels)[0]
    for *ours, theirs in zip(fast.parameters(), stock.parameters(), small(device).parameters(), strict=True):
        for each in ours:
            each.data.copy_(theirs)
    assert agree(stock, fast, mels)[0].tolist() != before.tolist()
    with torch.no_grad():
        assert_near(*(model.model.encoder(mels, return_dict=False)[0] for model in (fast, stock)), 1e-5)
        assert len(fast.model.encoder(mels, output_hidden_states=True).hidden_states) == 3
    fast(mels, labels=before).loss.backward()
    assert fast.model.encoder.conv1.weight.grad.any()
    with pytest.warns(RuntimeWarning, match="training mode, with dropout"):
        agree(stock.train(), fast.train(), mels)
    for model in (stock.eval(), fast.eval()):
        model.proj_out.register_forward_hook(lambda *given: -given[2])
    with pytest.warns(RuntimeWarning, match="proj_out has a hook"):
        agree(stock, fast, mels)
    assert type(copy.deepcopy(fast)) is type(stock)
    patch.undo()
    assert (type(fast), type(fast.model.encoder)) == (type(stock), type(stock.model.encoder))


def test_the_pipeline_and_align_on_real_speech(tiny):
    transformers = need("transformers")
    pipe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=tiny.device)
    audio = np.concatenate([SAMPLES, hiss(1)])
    expected = pipe(audio, return_timestamps=True)  # it detects the language, and has five beams
    wb.accelerate(pipe.model)
    assert pipe(audio, return_timestamps=True) == expected
    assert "Dashwood" in expected["text"]
    assert state_of(pipe.model).engine
    assert wb.align(pipe.model, SAMPLES, TEXT) == wb.align(tiny, SAMPLES, TEXT)
    assert "Dashwood" in wb.transcribe(pipe.model.bfloat16(), SAMPLES, language="en").text
    assert pipe.model.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["model.decoder.layers.1.fc1", "model.encoder.layers.0.fc2", "model.decoder"])
def test_a_replaced_layer_is_never_left_out(pair, name):
    stock, fast, mels = pair
    _, before = agree(stock, fast, mels)

    def negated(y):
        return -y if isinstance(y, torch.Tensor) else type(y)(**{**y, "last_hidden_state": -y.last_hidden_state})

    with (
        stock.get_submodule(name).register_forward_hook(lambda module, args, y: negated(y)),
        wb.replace(fast, name, lambda module, *args, **kwargs: negated(module(*args, **kwargs))),
        pytest.warns(RuntimeWarning, match="calls your function from wb.replace"),
    ):
        _, after = agree(stock, fast, mels)
    assert after.tolist() != before.tolist()
    agree(stock, fast, mels)
