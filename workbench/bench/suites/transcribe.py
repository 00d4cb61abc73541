"""`workbench bench transcribe`: Whisper against faster-whisper, with batches, with beams and on whole recordings."""

import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import regex
import torch
from torch import Tensor

from ... import runtime
from ...graph.module_state import clone_module
from ...io.audio import RATE, load_audio
from ...kernels._common import cdiv
from ...models import accelerate
from ...models.state import state_of
from .. import whispers
from ..baselines import start_numba_threads
from ..report import FASTER_WHISPER, WrongResult
from ..runner import Comparison, Options, Suite
from .align import speech, speech_comparison
from .decode import compute_dtype, decoding_error, decoding_options

_MAX_WORD_ERRORS = 0.2


def word_error_rate(found: str, truth: str) -> float:
    """Return the edit distance between two texts' words, as a share of the true text's words.

    >>> word_error_rate("Hello, my world!", "hello big world now")
    0.5
    """
    from rapidfuzz.distance import Levenshtein

    heard, said = (regex.findall(r"[\w']+", text.lower()) for text in (found, truth))
    return round(Levenshtein.distance(heard, said) / len(said), 4)


def _peers(model: Any, options: Options) -> tuple[dict[str, Any], dict[str, str]]:
    """Return faster-whisper with this model's weights for each compute type, and why it is left out, if it is."""
    try:
        peers = whispers.in_faster_whisper(
            model, options.device, ["float16"] if options.on_gpu else ["float32", "int8"]
        )
    except (ImportError, RuntimeError, ValueError) as error:
        return {}, {FASTER_WHISPER: runtime.describe(error)}
    return {f"{FASTER_WHISPER} {compute_type}": peer for compute_type, peer in peers.items()}, {}


def _peer_decoding(peer: Any, mels: Tensor, tokens: int, beams: int) -> None:
    features = importlib.import_module("ctranslate2").StorageView.from_array(mels if mels.is_cuda else mels.numpy())
    prompts = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>"]] * len(mels)
    # CTranslate2 generates half of `max_length` tokens.
    settings = {"beam_size": beams, "max_length": 2 * tokens, "suppress_tokens": [-1, whispers.EOT]}
    counts = {len(each.sequences_ids[0]) for each in peer.model.generate(features, prompts, **settings)}
    if counts != {tokens}:
        raise WrongResult(f"{FASTER_WHISPER} made {counts} tokens, and not {tokens}")


def _generate(model: Any, mels: Tensor, tokens: int, beams: int) -> list[list[int]]:
    settings = {"language": "en", "num_beams": beams, "min_new_tokens": tokens, "max_new_tokens": tokens}
    if (found := model.generate(mels.to(model.dtype), **settings)).shape != (len(mels), tokens):
        raise WrongResult(f"generate made {found.shape[1]} tokens, and not {tokens}")
    return found.tolist()


@torch.no_grad()
def _batches(options: Options, size: str, tokens: int, shapes: list[tuple[int, int]]) -> Iterator[Comparison]:
    """Yield a case for each (windows, beams) in `shapes`. The weights are random, and the times include the encoder."""
    from ...models.whisper.loading import from_transformers

    start_numba_threads()
    device, dtype = options.device, compute_dtype(options.device)
    hf_model = whispers.with_random_weights(size, device).to(dtype)
    hf_model.generation_config = whispers.pretrained("tiny").generation_config
    (peers, left_out), stock = _peers(hf_model, options), from_transformers(hf_model)
    accelerate(fast := clone_module(stock))
    accelerate(hf_model)
    importlib.import_module("transformers").logging.set_verbosity_error()  # it warns of `max_new_tokens` at every call
    for windows, beams in shapes:
        state_of(fast).clear()
        state_of(hf_model).clear()
        torch.cuda.empty_cache()  # faster-whisper has an allocator of its own
        mels = torch.randn(windows, stock.dims.n_mels, 3000, generator=torch.Generator().manual_seed(0)).to(device)
        name = f"{size}, {windows} × {tokens} tokens, {f'{beams} beams' if beams > 1 else 'greedy'}"
        comparison = Comparison(name, mels[:, :, 0].to(dtype))
        comparison.left_out |= left_out
        settings = decoding_options(device, tokens, beams if beams > 1 else None)
        comparison.errors["workbench"] = decoding_error(stock, mels[-1:], settings, fast.decode(mels, settings)[-1])
        calls: dict[str, Callable[[], object]] = {
            name: functools.partial(_peer_decoding, peer, mels, tokens, beams) for name, peer in peers.items()
        }
        calls["workbench"] = functools.partial(fast.decode, mels, settings)
        if windows <= 16:  # with more windows, a third KV cache would not fit on the card
            calls["from transformers"] = functools.partial(_generate, hf_model, mels, tokens, beams)
        comparison.time(calls, options.seconds)
        yield comparison


def _time_recording(comparison: Comparison, contenders: dict[str, Callable[[Path], str]], rounds: int) -> None:
    """Time functions that take a WAV file and return its text, and check the word error rate of ours."""
    from scipy.io import wavfile

    samples, truth = speech(comparison.fields["seconds"])
    with tempfile.TemporaryDirectory() as folder:
        short, path, texts = Path(folder, "short.wav"), Path(folder, "speech.wav"), {}
        for file, count in ((short, cdiv(len(samples), 6)), (path, len(samples))):
            wavfile.write(file, RATE, (samples[:count] * 32767).astype("int16"))

        def keep_text(name: str) -> None:
            texts[name] = contenders[name](path)

        for contender in contenders.values() if rounds > 1 else ():
            contender(short)  # a warm-up
        for name in list(contenders) * rounds:
            comparison.time_calls(name, functools.partial(keep_text, name))
    comparison.errors = {name: word_error_rate(text, truth) for name, text in texts.items()}
    if comparison.errors["workbench"] > _MAX_WORD_ERRORS:
        raise WrongResult(f"{comparison.errors['workbench']:.0%} of the words are wrong, so it was not timed")


def _recordings(options: Options, size: str, seconds: int, rounds: int, functions: list[str]) -> Iterator[Comparison]:
    """Yield a case for each of `functions`, "model.transcribe" and "wb.transcribe", decoding real speech greedily.

    On a GPU, the model has the dimensions of `size`, but computes what whisper-tiny does (see `tiny_at_the_cost_of`).
    """
    from ...alignment import transcribe
    from ...models.whisper.loading import from_transformers

    start_numba_threads()
    device, padded = options.device, options.on_gpu and size != "tiny"
    hf_model = whispers.tiny_at_the_cost_of(size, device) if padded else whispers.pretrained(size).to(device)
    peers, left_out = _peers(hf_model, options)
    stock, fast = from_transformers(hf_model), from_transformers(hf_model)
    accelerate(fast)
    settings = {"language": "en", "temperature": 0, "condition_on_previous_text": False}

    def window_by_window(model: Any, path: Path) -> str:
        return model.transcribe(load_audio(path), fp16=options.on_gpu, **settings)["text"]

    def with_peer(peer: Any, path: Path, **more: Any) -> str:
        segments, _ = peer.transcribe(load_audio(path), beam_size=1, **settings, **more)
        return "".join(segment.text for segment in segments)

    def batched(peer: Any) -> Callable[[Path], str]:
        pipeline = importlib.import_module("faster_whisper").BatchedInferencePipeline(peer)
        return functools.partial(with_peer, pipeline, word_timestamps=True, batch_size=32 if options.on_gpu else 8)

    def to_subtitles(path: Path) -> str:
        (result := transcribe(fast, path, language="en", progress=False)).save(path.with_suffix(".srt"))
        return result.text

    for function in functions:
        contenders: dict[str, Callable[[Path], str]]
        if function == "model.transcribe":
            contenders = {name: functools.partial(with_peer, peer) for name, peer in peers.items()}
            contenders["Whisper"] = functools.partial(window_by_window, stock)
            contenders["workbench"] = functools.partial(window_by_window, fast)
        else:
            contenders = {name: batched(peer) for name, peer in peers.items()} | {"workbench": to_subtitles}
        comparison = speech_comparison(f"{size}, {function}, {seconds} s", seconds, device, compute_dtype(device))
        comparison.left_out |= left_out
        _time_recording(comparison, contenders, rounds)
        yield comparison


SUITE = Suite(
    quick=[
        (_recordings, "tiny", 8, 1, ["wb.transcribe"]),
        (_recordings, "tiny", 25, 1, ["model.transcribe"]),
        (_batches, "quick", 5, [(2, 1), (1, 2)]),
    ],
    cpu=[(_recordings, "base", 180, 3, ["model.transcribe", "wb.transcribe"])],
    cuda=[
        (_batches, "large-v3", 100, [(1, 1), (4, 1), (16, 1), (64, 1), (1, 5), (16, 5)]),
        (_batches, "turbo", 100, [(1, 1), (16, 5)]),
        (_recordings, "turbo", 3600, 3, ["wb.transcribe"]),
    ],
    seconds={"cpu": 0.25, "cuda": 0.25},
    error_heading="word errors",
)
