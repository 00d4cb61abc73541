"""`accelerate` on Whisper, and how its two kernels meet bad arguments, PyTorch and machines without Triton."""

import copy
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import whisper

import workbench as wb
from tests.conftest import GPU
from tests.helpers import in_matrix
from tests.speech import SAMPLES, TEXT, error, random_whisper
from workbench import runtime
from workbench.models.whisper import fast_path, word_timestamps

OPTIONS = {"word_timestamps": True, "language": "en", "temperature": 0, "fp16": GPU}


@pytest.fixture
def calls(monkeypatch):
    """The config of each call to our kernels."""
    seen = []
    for name in ("dtw", "median_filter"):

        def counted(*arguments, config, name=name):
            seen.append((name, config))
            return getattr(wb, name)(*arguments, config=config)

        monkeypatch.setattr(word_timestamps, name, counted)
    return seen


def words(model):
    segments = model.transcribe(SAMPLES, **OPTIONS)["segments"]
    return [(word["word"], word["start"], word["end"]) for segment in segments for word in segment["words"]]


def test_the_same_words_and_times_from_our_kernels_for_this_model_only(tiny, calls):
    model = copy.deepcopy(tiny)
    with wb.accelerate(model, config={"dtw": {"tile": 64}}) as patch:
        assert (patch.changed, patch.skipped) == (["", "encoder"], {})
        stock = words(tiny)
        assert len(stock) > 20
        assert not calls
        assert words(model) == stock
        assert calls[:2] == [("median_filter", {}), ("dtw", {"tile": 64})]
    assert type(model) is whisper.Whisper


@pytest.mark.filterwarnings("ignore:.*own DTW is used")
def test_a_window_is_encoded_once_for_its_language_its_text_and_its_word_times(tiny, monkeypatch):
    wb.accelerate(model := copy.deepcopy(tiny))
    audio, encoded = np.resize(SAMPLES, 31 * 16000), []
    model.encoder.conv1.register_forward_hook(lambda _, given, result: encoded.append(given[0].sum().item()))
    result = model.transcribe(audio, **OPTIONS | {"language": None, "sample_len": 30, "clip_timestamps": [0, 31]})
    assert result["segments"][0]["words"]
    assert len(set(encoded)) == len(encoded) == len({segment["seek"] for segment in result["segments"]})


@pytest.mark.filterwarnings("ignore:.*own (decoding loop runs|DTW is used)")
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("places", [r"find_alignment|disable_sdpa|install_hooks|encoding_once", *in_matrix(".*")])
def test_ctrl_c_at_any_line_leaves_a_model_that_works(device, graphs, places, monkeypatch):
    """The exception is kept, as a notebook keeps it, so no generator's `finally` runs by garbage collection."""
    monkeypatch.setattr(whisper.model.MultiHeadAttention, "use_sdpa", True)
    monkeypatch.setitem(whisper.transcribe.__globals__, "N_FRAMES", 100)  # windows of a second
    monkeypatch.setitem(whisper.transcribe.__globals__, "N_SAMPLES", 16000)
    model, seen, visited = random_whisper(n_audio_ctx=50).to(device), [], set()
    model.decoder.token_embedding.weight.data.mul_(0.1)[50257:] = 0
    model.encoder.conv1.register_forward_hook(lambda *given: seen.append(None))
    wb.accelerate(model, graphs=graphs)
    folders = tuple(str(Path(each.__file__).parent) for each in (whisper, word_timestamps))

    def transcribe():
        return model.transcribe(SAMPLES[:16000], **OPTIONS | {"sample_len": 3, "without_timestamps": True})

    def interrupt_at_a_new_line(frame, event, _):
        if not frame.f_code.co_filename.startswith(folders) or not re.fullmatch(places, frame.f_code.co_name):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in visited:
            visited.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    expected, kept, tracer = transcribe(), [], sys.gettrace()
    assert expected["segments"][0]["words"]
    while True:
        with torch.enable_grad():  # a tracer can also interrupt the exit of a `with`, which a signal cannot
            sys.settrace(interrupt_at_a_new_line)
            try:
                assert transcribe() == expected
                break
            except KeyboardInterrupt as interrupt:
                kept.append(interrupt)
            finally:
                sys.settrace(tracer)
        assert whisper.model.MultiHeadAttention.use_sdpa
        assert not any(module._forward_hooks for module in model.decoder.modules())
        assert fast_path._encoded.get() is None
    assert len(kept) == len(visited) > 40
    seen.clear()
    assert transcribe() == expected
    assert seen, "the user's own hook was removed"


def test_copies_are_stock_and_patches_undo_in_any_order():
    holder = torch.nn.ModuleDict({"asr": (model := random_whisper())})
    first, second = wb.accelerate(holder), wb.accelerate(model)
    assert first.changed == ["asr", "asr.encoder"]
    assert type(copy.deepcopy(model)) is whisper.Whisper
    assert b"workbench" not in pickle.dumps(model)
    first.undo()
    assert type(model) is not whisper.Whisper
    second.undo()
    assert type(model) is whisper.Whisper


def test_a_transcribe_of_somebody_elses_is_left_alone():
    model = random_whisper()
    model.transcribe = lambda audio: {}
    assert "something has replaced" in wb.accelerate(model).skipped[""]
    assert type(model) is whisper.Whisper


def test_nan_in_whispers_attention_does_not_stop_a_transcription():
    add = word_timestamps.with_fast_word_timestamps(whisper.transcribe, {"dtw": {}, "median_filter": {}}).__globals__
    find = add["add_word_timestamps"].__globals__["find_alignment"]
    arguments = (random_whisper(), whisper.tokenizer.get_tokenizer(True), [500, 600], torch.zeros(80, 3000), 2)
    with pytest.warns(RuntimeWarning, match="Whisper's own DTW is used"):
        assert find(*arguments) == whisper.timing.find_alignment(*arguments)


@pytest.mark.filterwarnings("ignore:.*using plain PyTorch")
def test_without_a_kernel_for_the_device_it_works_and_names_the_cause(tiny, monkeypatch):
    """On a GPU this is CUDA without Triton."""
    monkeypatch.setattr(runtime, "import_problem", lambda package: f"{package} cannot be imported (it is hidden)")
    with pytest.warns(RuntimeWarning, match=f"{'triton' if GPU else 'numba'} cannot be imported"):
        assert error(wb.align(tiny, SAMPLES, TEXT, language="en")) < 28


def test_a_simulated_apple_gpu_is_never_asked_for_float64(monkeypatch):
    """CPU tensors that say they are on MPS, and refuse float64 as it does."""

    class Apple(torch.Tensor):
        device = property(lambda self: torch.device("mps"))

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.cpu:
                return args[0].as_subclass(torch.Tensor)
            result = super().__torch_function__(function, types, args, kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                assert getattr(result, "dtype", None) != torch.float64
            return result

    cost, moved = torch.randn(5, 9), []
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: moved.append(device.type) or self)
    with pytest.warns(RuntimeWarning, match="no kernel for mps tensors"):
        path = wb.dtw(cost.as_subclass(Apple))
    assert (path.tolist(), moved) == (wb.dtw(cost).tolist(), ["mps"])


def test_gradients_and_torch_compile(device):
    x = torch.randn(3, 20, device=device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="under autograd"):
        (ours,) = torch.autograd.grad(wb.median_filter(x, 5).sum(), x)
    assert torch.equal(ours.cpu(), torch.autograd.grad(whisper.timing.median_filter(x.cpu(), 5).sum(), x)[0].cpu())

    def both(x):
        return wb.dtw(wb.median_filter(x, 3))

    assert torch.equal(torch.compile(both, backend="eager")(x.detach()), both(x.detach()))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: wb.median_filter(torch.ones(9), 4), ValueError, "positive odd number"),
        (lambda: wb.median_filter(torch.ones(9), -1), ValueError, "positive odd number"),
        (lambda: wb.median_filter(torch.ones(()), 3), ValueError, "scalar"),
        (lambda: wb.median_filter(np.ones(9), 3), TypeError, "torch.Tensor"),
        (lambda: wb.median_filter(torch.ones(9), 3, config={"tile": 3}), ValueError, "must be one of"),
        (lambda: wb.dtw(torch.ones(9)), ValueError, r"\[rows, columns\]"),
        (lambda: wb.dtw(torch.ones(2, 2).long()), TypeError, "float32"),
        (lambda: wb.dtw([torch.ones(2, 2), torch.ones(2, 2).half()]), ValueError, "must be alike"),
        (lambda: wb.dtw(torch.ones(2, 2), backend="cuda"), ValueError, "backend must be"),
        (lambda: wb.dtw(torch.ones(2, 2), backend="triton"), RuntimeError, "cannot run"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
