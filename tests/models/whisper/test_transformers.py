"""transformers' Whisper, accelerated, generates the stock tokens; and `align` takes it."""

import copy

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import assert_near, in_matrix, need
from tests.speech import SAMPLES, TEXT, hiss
from workbench.models._common.engine_cache import engine_cache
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
    assert engine_cache(fast).entries[mels.device, torch.float32].engine.graphs.entries, "the fast path did not run"


def test_a_long_recording_with_the_temperature_fallback(pair, monkeypatch):
    stock, fast, mels = pair
    options = {"temperature": (0.0, 0.5), "logprob_threshold": -0.2, "no_speech_threshold": 0.6, "max_new_tokens": 12}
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
    assert engine_cache(pipe.model).entries
    assert wb.align(pipe.model, SAMPLES, TEXT) == wb.align(tiny, SAMPLES, TEXT)
    assert "Dashwood" in wb.transcribe(pipe.model.bfloat16(), SAMPLES, language="en").text
    assert pipe.model.dtype == torch.bfloat16
