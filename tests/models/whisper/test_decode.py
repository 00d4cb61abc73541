"""An accelerated Whisper decodes as the stock one does, whatever the options and whatever came before."""

import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import whisper
from torch.utils._pytree import tree_leaves
from whisper import decoding

import workbench as wb
from tests.conftest import GPU
from tests.helpers import assert_near, need, never_rewinding
from tests.speech import SAMPLES, hiss, random_whisper
from workbench import runtime
from workbench.kernels import sampling
from workbench.kernels._common.numba_utils import CONVERTS_FLOAT16
from workbench.models.state import state_of
from workbench.models.whisper import openai_decoding
from workbench.models.whisper.decoder import MAX_CACHED_SHAPES, DecodeBatch, Decoder
from workbench.models.whisper.openai_layers import decoder_layers

SHORT = {"language": "en", "sample_len": 12, "fp16": False}


def lively(device, **changes):
    """Small, with weights for which the next token depends on the audio and on the past."""
    model = random_whisper(n_audio_ctx=150, **changes)
    with torch.no_grad():
        model.decoder.token_embedding.weight.mul_(0.3)
        for name, parameter in model.decoder.blocks.named_parameters():
            parameter.normal_(float(name.endswith("ln.weight")), 0.4)
    return model.to(device)


@pytest.fixture
def pair(device):
    """A stock model, an accelerated copy, and spectrograms of three clips."""
    stock = lively(device)
    wb.accelerate(fast := copy.deepcopy(stock))
    return stock, fast, 3 * torch.randn(3, 80, 300, device=device)


def engines_of(module):
    return [engine] if (engine := state_of(module).engine) else []


def assert_same(found, expected):
    for ours, theirs in zip(*(each if isinstance(each, list) else [each] for each in (found, expected)), strict=True):
        assert (ours.tokens, ours.text, ours.language) == (theirs.tokens, theirs.text, theirs.language)
        for name in ("avg_logprob", "no_speech_prob", "temperature"):
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=2e-3, abs=1e-9, nan_ok=True), name
        assert_near(ours.audio_features, theirs.audio_features, 1e-4)


def agree(stock, fast, mel, **options):
    results = []
    for model in (fast, stock):
        torch.manual_seed(1)
        results.append(model.decode(mel, **SHORT | options))
    assert_same(*results)
    return results[0]


def all_but(*kept):
    return [token for token in range(50364) if token not in kept]


OPTIONS = [
    {},
    {"without_timestamps": True},
    {"language": None, "task": "translate"},
    {"task": "lang_id"},
    {"prompt": "Once upon a time", "prefix": "there was"},
    {"prompt": list(range(300)), "prefix": list(range(215)), "sample_len": 9},  # it reaches the end of the context
    {"suppress_blank": False, "suppress_tokens": "", "max_initial_timestamp": None},
    {"suppress_tokens": all_but(7, 8, 50257), "max_initial_timestamp": 0.2},
    {"sample_len": 1},
    {"temperature": 0.7},
    {"temperature": 1.0, "best_of": 3, "length_penalty": 0.5},
    {"beam_size": 1},
    {"beam_size": 4, "prompt": "Hello"},
    {"beam_size": 3, "patience": 2.0, "suppress_tokens": all_but(7, 8, 9, 10, 11, 50257)},
    {"beam_size": 3, "patience": 0.4, "suppress_tokens": all_but(7, 8, 9, 10, 11, 50257)},
]


def test_every_option_in_turn_on_one_model(pair):
    stock, fast, mels = pair
    found = [agree(stock, fast, mels[index % 3], **options) for index, options in enumerate(OPTIONS + OPTIONS[:1])]
    assert len({tuple(result.tokens) for result in found}) >= len(OPTIONS) - 1
    assert len(set(found[0].tokens)) > 5
    assert engines_of(fast)[0].graphs.entries, "the fast path did not run"


def test_batches_whose_rows_end_at_different_times(pair):
    stock, fast, mels = pair
    with torch.no_grad():
        for model in (stock, fast):
            model.decoder.token_embedding.weight[50257] = model.decoder.token_embedding.weight[:4].sum(0) / 2
    options = {"suppress_tokens": [*all_but(*range(9), 50257), *range(50364, 51865)], "without_timestamps": True}
    mels = torch.cat([mels, 9 * torch.randn_like(mels)])
    lengths = {len(result.tokens) for result in agree(stock, fast, mels, sample_len=40, **options)}
    assert len(lengths) > 1
    agree(stock, fast, mels[:2], temperature=0.5, language=None)
    agree(stock, fast, stock.encoder(mels[:2]).detach())


def test_a_batch_with_beams_is_each_clip_alone(pair):
    stock, fast, mels = pair
    assert_same(fast.decode(mels, beam_size=2, **SHORT), [stock.decode(mel, beam_size=2, **SHORT) for mel in mels])
    agree(stock, fast, mels, beam_size=1)


@pytest.mark.parametrize("clips_at_once", [3, 2])
@pytest.mark.parametrize("options", [{"beam_size": 3, "patience": 0.7}, {"best_of": 3, "temperature": 0.9}])
def test_clips_whose_beams_or_samples_end_at_different_times(pair, options, clips_at_once, monkeypatch):
    stock, fast, mels = pair
    monkeypatch.setattr(openai_decoding, "_clips_at_once", lambda *given: clips_at_once)
    for model in (stock, fast):
        model.decoder.token_embedding.weight.data[50257] = model.decoder.token_embedding.weight.data[:4].sum(0) / 2
    options = options | {"suppress_tokens": [*all_but(*range(9), 50257), *range(50364, 51865)], "sample_len": 25}
    options |= {"without_timestamps": True, "language": None, "fp16": False}

    def decode(model, mel):
        torch.manual_seed(1)
        with never_rewinding():
            return model.decode(mel, **options)

    mels = mels * mels.new_tensor([1, 4, 0.1])[:, None, None]
    assert_same(found := decode(fast, mels), [decode(stock, mel) for mel in mels])
    assert len({len(result.tokens) for result in found}) > 1


def test_float16_copies_are_read_only_while_they_are_exact():
    stock, mel = lively("cpu").half().float(), 3 * torch.randn(80, 300)
    wb.accelerate(fast := copy.deepcopy(stock))
    for scale, exact in [(1, True), (-2, True), (1.0001, False)]:
        for model in (stock, fast):
            model.decoder.blocks[1].mlp[0].weight.data.mul_(scale)
        agree(stock, fast, mel)
        assert bool(engines_of(fast)[0].halves._copies) == (exact and CONVERTS_FLOAT16)


@pytest.mark.parametrize("threads", [1, 5])
def test_a_replayed_step_on_a_cpu_has_the_bits_of_the_recorded_one(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    features = torch.randn(2, 150, 128)
    decoder = Decoder(decoder_layers(lively("cpu", n_text_state=128).decoder), features)
    decoder.refresh()
    with torch.no_grad():
        (batch := DecodeBatch(decoder, 2, 150, 2, {})).prefill(features, torch.randint(99, (2, 131)))
        recorded = batch.decode_one_token().clone()
        for _ in range(20):
            batch._cpu_graph.result.fill_(torch.nan)
            assert torch.equal(batch.decode_one_token(), recorded)


@pytest.mark.parametrize("changes", [{"n_vocab": 51864}, {"n_vocab": 51866, "n_text_state": 48, "n_audio_state": 48}])
def test_other_vocabularies_and_heads_of_an_odd_size(changes, device):
    stock = lively(device, **changes)
    wb.accelerate(fast := copy.deepcopy(stock))
    agree(stock, fast, torch.randn(80, 300, device=device))


def through_data(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.data.copy_(theirs)  # which moves no version counter


def swap_a_block(model, other):
    model.decoder.blocks[0], model.encoder.blocks[1] = copy.deepcopy((other.decoder.blocks[1], other.encoder.blocks[0]))


CHANGES = {
    "load": lambda model, other: model.load_state_dict(other.state_dict()),
    "assign": lambda model, other: model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
    "data": through_data,
    "block": swap_a_block,
    "fewer blocks": lambda model, other: model.decoder.blocks.pop(1),
    "heads": lambda model, other: setattr(model.decoder.blocks[0].cross_attn, "n_head", 1),
    "transposed": lambda model, _: setattr(w := model.decoder.blocks[0].attn.out.weight, "data", w.data.T),
    "there and back": lambda model, other: through_data(model.cpu().double().float().to(other.device), other),
}


def test_every_change_to_the_model_is_followed(pair, device):
    stock, fast, mels = pair
    last = agree(stock, fast, mels[0])
    for seed, (name, change) in enumerate(CHANGES.items(), 10):
        torch.manual_seed(seed)
        other = lively(device)
        other.decoder.blocks = other.decoder.blocks[: len(stock.decoder.blocks)]
        change(stock, other), change(fast, other)
        last, before = agree(stock, fast, mels[0]), last
        assert last.avg_logprob != before.avg_logprob, name


def test_a_bad_clip_or_an_interruption_does_not_spoil_the_next_call(pair):
    stock, fast, mels = pair
    fast.decode(mels[0] * torch.nan, **SHORT | {"sample_len": 30})
    agree(stock, fast, mels[0])
    with (
        mock.patch.object(sampling, "greedy_step", side_effect=[None, None, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        fast.decode(mels[1:], **SHORT)  # on a GPU, the third call is during the capture
    agree(stock, fast, mels[1:])


def test_results_are_not_overwritten_and_inference_mode_may_come_and_go(pair):
    stock, fast, mels = pair
    with torch.inference_mode():
        results = [fast.decode(mel, **SHORT) for mel in mels]
    results += [fast.decode(mel, **SHORT) for mel in mels]
    assert_same(results, [stock.decode(mel, **SHORT) for mel in mels] * 2)


def test_threads_share_a_model_while_another_model_captures_its_graphs(pair):
    stock, fast, mels = pair
    wb.accelerate(second := copy.deepcopy(stock))
    jobs = [(mel, SHORT | options) for mel in mels for options in ({}, {"beam_size": 2}, {"language": None})]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if mels.is_cuda and index % 2 else None):
            return (second if index % 4 == 3 else fast).decode(jobs[index][0], **jobs[index][1])

    expected = [stock.decode(mel, **options) for mel, options in jobs]
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(work, range(len(jobs)))), expected)


def test_new_prompts_and_batch_sizes_do_not_grow_memory(pair):
    _, fast, mels = pair
    options = SHORT | {"sample_len": 3}
    fast.decode(mels[0], prompt=[1], **options)
    (engine,) = engines_of(fast)

    def held():
        gc.collect()
        return (
            engine.kv_buffer.data_ptr(),
            [*engine.graphs.entries.values()],
            mels.is_cuda and torch.cuda.memory_allocated(),
        )

    before = held()
    for length in range(2, 200, 17):
        fast.decode(mels[0], prompt=[1] * length, **options)
    assert held() == before
    for clips in range(MAX_CACHED_SHAPES + 2, 0, -1):
        fast.decode(mels[:1].expand(clips, -1, -1), **options)
    assert len(engine.graphs.entries) == MAX_CACHED_SHAPES


@pytest.mark.parametrize("leave", ["undo", "move", "delete"])
def test_the_engines_are_freed(leave, device):
    patch = wb.accelerate(model := lively(device))
    model.decode(torch.randn(80, 300, device=device), **SHORT)
    engines = list(map(weakref.ref, engines_of(model) + engines_of(model.encoder)))
    assert len(engines) == 2
    if leave == "undo":
        patch.undo()
    elif leave == "move":
        model.encoder.to("meta"), model.decoder.to("meta")
    else:
        del model, patch
    assert [engine() for engine in engines] == [None] * len(engines)


class Adapter(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return -self.layer(x)


EDITS = {
    "blocks.1.mlp has a hook": lambda decoder: decoder.blocks[1].mlp.register_forward_hook(lambda *a: -a[2]),
    "blocks.0.attn.query is a Adapter": lambda d: setattr(d.blocks[0].attn, "query", Adapter(d.blocks[0].attn.query)),
    "the decoder has a hook": lambda decoder: decoder.register_forward_hook(lambda *a: -a[2]),
    "blocks.0.mlp.1 has approximate='tanh'": lambda decoder: setattr(decoder.blocks[0].mlp[1], "approximate", "tanh"),
    "ln has eps=9.0": lambda decoder: setattr(decoder.ln, "eps", 9.0),
}


@pytest.mark.parametrize("reason", EDITS)
def test_a_hook_or_an_edit_takes_the_stock_path_and_says_why(reason, pair):
    stock, fast, mels = pair
    fast.decoder.blocks[1].unused = torch.nn.Parameter(mels[0, 0])
    agree(stock, fast, mels[0])
    for model in (stock, fast):
        EDITS[reason](model.decoder)
    with pytest.warns(RuntimeWarning, match=f"own decoding loop runs: {reason}"):
        agree(stock, fast, mels[0])
    assert f"own decoding loop runs: {reason}" in wb.accelerate(stock).skipped["decoder"]


def test_the_patch_shows_how_the_latest_call_ran(device):
    patch, mel = wb.accelerate(model := lively(device)), torch.randn(80, 300, device=device)
    hooks = [part.blocks[1].register_forward_hook(lambda *given: None) for part in (model.decoder, model.encoder)]
    with pytest.warns(RuntimeWarning, match="has a hook"):
        model.decode(mel, **SHORT)
    assert list(patch.skipped) == ["encoder", "decoder"]
    assert all(
        each.endswith("blocks.1 has a hook or a replaced forward; remove that") for each in patch.skipped.values()
    )
    for hook in hooks:
        hook.remove()
    model.decode(mel, **SHORT)
    assert patch.skipped == {}


def test_a_pickle_with_a_lora_merged_in_is_served(device):
    peft, mel = need("peft"), 3 * torch.randn(80, 300, device=device)
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    stock = peft.get_peft_model(lively(device), config).merge_and_unload()
    patch = wb.accelerate(fast := pickle.loads(pickle.dumps(stock)))
    agree(stock, fast, mel)
    assert (patch.skipped, len(engines_of(fast)[0].graphs.entries), len(engines_of(fast.encoder))) == ({}, 1, 1)


def test_a_patch_of_whispers_logit_filters_is_honoured(pair, monkeypatch):
    monkeypatch.setattr(decoding.SuppressTokens, "apply", lambda self, logits, tokens: logits[:, 77].add_(99))
    with pytest.warns(RuntimeWarning, match=r"replaced Whisper's SuppressTokens\.apply"):
        assert 77 in agree(*pair[:2], pair[2][0]).tokens


def test_a_decoding_task_or_a_cache_of_somebody_elses_is_honoured(pair, monkeypatch):
    stock, fast, mels = pair
    first = agree(stock, fast, mels[0]).tokens

    class Stricter(decoding.DecodingTask):
        def _get_suppress_tokens(self):
            return (*super()._get_suppress_tokens(), *first)

    monkeypatch.setattr(decoding, "DecodingTask", Stricter)
    assert not set(agree(stock, fast, mels[0]).tokens) & set(first)
    fast.install_kv_cache_hooks = lambda: whisper.Whisper.install_kv_cache_hooks(fast)
    with pytest.warns(RuntimeWarning, match="replaced install_kv_cache_hooks"):
        agree(stock, fast, mels[0])


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_data_parallel_replica_of_the_encoder_trains():
    wb.accelerate(model := lively("cuda"))
    (replica,) = torch.nn.parallel.replicate(model.encoder, [0])
    replica(torch.randn(1, 80, 300, device="cuda")).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.encoder.parameters())


def test_without_graphs_nothing_is_kept_and_with_gradients_the_encoder_trains(device):
    model, mel = lively(device), torch.randn(1, 80, 300, device=device)
    with wb.accelerate(model, graphs=False) as patch:
        model.decode(mel, **SHORT)
        assert (patch.changed, engines_of(model)) == ([""], [])
    with wb.accelerate(model):
        model.encoder(mel).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.encoder.parameters())


@pytest.mark.filterwarnings("ignore:workbench. (using plain PyTorch|too late)")
@pytest.mark.parametrize("trouble", ["no Triton", "ZLUDA"])
def test_on_a_card_with_no_triton_or_under_zluda(trouble, monkeypatch):
    if trouble == "no Triton" and not GPU:
        pytest.skip("needs a GPU")
    stock, mels = lively("cpu"), 3 * torch.randn(2, 80, 300)
    calls = [(mels, SHORT), (mels[0], SHORT | {"beam_size": 3})]
    expected = [stock.decode(mel, **options) for mel, options in calls]

    def compare():
        stock.encoder.cuda(), stock.decoder.cuda()
        wb.accelerate(stock)
        for (mel, options), result in zip(calls, expected, strict=True):
            stock.decode(mel.cuda() * torch.nan, **options | {"sample_len": 20})
            assert_same(stock.decode(mel.cuda(), **options), result)
        assert engines_of(stock)[0].graphs.entries

    if trouble == "ZLUDA":
        with (
            wb.compat.simulate_zluda(),
            wb.compat.apply("zluda", quiet=True),
            pytest.warns(RuntimeWarning, match="untested under ZLUDA"),
        ):
            compare()
    else:
        monkeypatch.setattr(runtime, "import_problem", lambda package: "it is hidden")
        compare()


@pytest.mark.skipif(not GPU or bool(runtime.import_problem("triton")), reason="needs Triton and a GPU")
def test_the_same_bits_with_and_without_pdl_even_if_cublas_workspaces_are_freed(monkeypatch):
    from workbench.kernels._common import launch

    sizes = {f"n_{part}_{name}": size for part in ("audio", "text") for name, size in (("state", 1280), ("head", 20))}
    model, mels = random_whisper(**sizes, n_text_layer=6).cuda(), torch.randn(2, 80, 3000, device="cuda")
    model.decoder.token_embedding.weight.data.mul_(0.05)

    def results(times):
        calls = [(mels[0], {}), (mels, {}), (mels[1], {"beam_size": 3})] * times
        with wb.accelerate(model):
            found = []
            for mel, options in calls:
                found.append(model.decode(mel, language="en", sample_len=150, **options))
                torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
                torch.cuda.empty_cache()
        return [(each.tokens, each.avg_logprob) for each in tree_leaves(found)]

    with_pdl = results(8)
    load = launch.Launch.load  # the same kernels, but each starts only when the one before it has ended
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch.Launch, "load", lambda self: load(self._replace(use_pdl=False)))
    assert with_pdl == results(1) * 8


def test_real_speech_in_float32_over_two_windows(tiny):
    audio = np.concatenate([SAMPLES, hiss(22), SAMPLES])
    wb.accelerate(fast := copy.deepcopy(tiny))
    found, expected = (model.transcribe(audio, fp16=False, temperature=0) for model in (fast, tiny))
    assert "Dashwood" in found["text"]
    assert len({segment["seek"] for segment in found["segments"]}) > 1
    assert [each["tokens"] for each in found["segments"]] == [each["tokens"] for each in expected["segments"]]
    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(SAMPLES)).to(tiny.device)
    agree(tiny, fast, mel, beam_size=3, sample_len=None)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_real_speech_in_float16_differs_only_at_near_ties(tiny):
    """Where the two first differ, float32 must rate both choices alike, to within float16's error.

    A choice between text and a timestamp compares the best text token with the sum over all timestamps.
    """
    wb.accelerate(fast := copy.deepcopy(tiny))
    tokenizer, equal = whisper.tokenizer.get_tokenizer(True, language="en", task="transcribe"), 0
    clips = [
        SAMPLES[start:] + hiss(7.1, level)[: len(SAMPLES) - start]
        for start in range(0, 64000, 8000)
        for level in (0, 0.01, 0.03)
    ]
    for clip in clips:
        mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(clip)).cuda()
        ours, theirs = ([*model.decode(mel, language="en").tokens, tokenizer.eot] for model in (fast, tiny))
        equal += ours == theirs
        if ours != theirs:
            at = next(index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            prefix = torch.tensor([[*tokenizer.sot_sequence, *ours[:at]]]).cuda()
            with torch.no_grad():
                logits = tiny(mel[None], prefix)[0, -1]
            low, high = sorted((ours[at], theirs[at]))
            earliest = max(ours[:at], default=0)
            crosses = low < tokenizer.timestamp_begin <= high
            gap = logits[low] - (logits[earliest + 1 :].logsumexp(0) if crosses else logits[high])
            print(f"token {at}: {low} or {high}, a gap of {gap:.4f}")
            assert abs(gap) < 0.1
    print(f"{equal} of {len(clips)} are equal")
    assert equal >= 0.75 * len(clips)
