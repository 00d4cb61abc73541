"""`workbench bench transcribe`: Whisper against faster-whisper, with batches, with beams and on whole recordings."""

import copy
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
from ...kernels._common import cdiv
from ...models import accelerate
from ...models.state import state_of
from .. import report, whispers
from ..baselines import start_numba_threads
from ..report import Case, WrongResult
from ..timing import measure, summary, wall_times
from .align import speech
from .decode import decoding_error, decoding_options

_RATE, _TOKENS, _PEER = 16000, 100, "faster-whisper"
_BATCHES = {"large-v3": [(1, 1), (4, 1), (16, 1), (64, 1), (1, 5), (16, 5)], "turbo": [(1, 1), (16, 5)]}  # and beams
_MAX_WORD_ERRORS = 0.2


def word_error_rate(found: str, truth: str) -> float:
    """
    >>> word_error_rate("Hello, my world!", "hello big world now")
    0.5
    """
    from rapidfuzz.distance import Levenshtein

    ours, theirs = (regex.findall(r"[\w']+", text.lower()) for text in (found, truth))
    return round(Levenshtein.distance(ours, theirs) / len(theirs), 4)


def _peers(model: Any, device: torch.device, types: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """By their names in the report, and why they are left out."""
    try:
        return {f"{_PEER} {key}": each for key, each in whispers.in_faster_whisper(model, device, types).items()}, {}
    except (ImportError, RuntimeError, ValueError) as error:
        return {}, {_PEER: runtime.describe(error)}


def _peer_decoding(peer: Any, mels: Tensor, beams: int) -> None:
    """Its engine takes `max_length` for twice the tokens to generate."""
    features = importlib.import_module("ctranslate2").StorageView.from_array(mels)
    prompts = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>"]] * len(mels)
    options = {"beam_size": beams, "max_length": 2 * _TOKENS, "suppress_tokens": [-1, whispers.EOT]}
    if (counts := {len(each.sequences_ids[0]) for each in peer.model.generate(features, prompts, **options)}) != {
        _TOKENS
    }:
        raise WrongResult(f"{_PEER} made {counts} tokens, and not {_TOKENS}")


def _generate(model: Any, mels: Tensor, beams: int) -> list[list[int]]:
    options = {"language": "en", "num_beams": beams, "min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    if (tokens := model.generate(mels.half(), **options)).shape != (len(mels), _TOKENS):
        raise WrongResult(f"generate made {tokens.shape[1]} tokens, and not {_TOKENS}")
    return tokens.tolist()


@torch.no_grad()
def batches(size: str, device: torch.device) -> Iterator[Case]:
    """Random weights in float16, the encoder included."""
    from ...models.whisper.loading import from_transformers

    theirs = whispers.with_random_weights(size, device).half()
    theirs.generation_config = whispers.pretrained("tiny").generation_config
    (peers, left_out), stock = _peers(theirs, device, ["float16"]), from_transformers(theirs)
    accelerate(fast := copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()}))
    accelerate(theirs)
    importlib.import_module("transformers").logging.set_verbosity_error()  # it warns of `max_new_tokens` at every call
    for windows, beams in _BATCHES[size]:
        state_of(fast).clear()
        state_of(theirs).clear()
        torch.cuda.empty_cache()  # the peer has an allocator of its own
        mels = torch.randn(windows, stock.dims.n_mels, 3000, generator=torch.Generator().manual_seed(0)).to(device)
        options = decoding_options(device, _TOKENS, beams if beams > 1 else None)
        errors = {"workbench": decoding_error(stock, mels[-1:], options, fast.decode(mels, options)[-1])}
        functions: dict[str, Callable[[], object]] = {}
        functions |= {name: functools.partial(_peer_decoding, peer, mels, beams) for name, peer in peers.items()}
        functions["workbench"] = functools.partial(fast.decode, mels, options)
        if windows <= 16:  # or a third KV cache would not fit the card
            functions["from transformers"] = functools.partial(_generate, theirs, mels, beams)
        name = f"{size}, {windows} × {_TOKENS} tokens, {f'{beams} beams' if beams > 1 else 'greedy'}"
        yield report.new_case(name, mels[:, :, 0].half(), measure(functions, device), errors, left_out=left_out)


def _recording(
    name: str,
    functions: dict[str, Callable[[Path], str]],
    seconds: int,
    device: torch.device,
    rounds: int,
    left_out: Any,
) -> Case:
    """Each function takes a WAV file, and returns its text."""
    from scipy.io import wavfile

    (samples, truth), times = speech(seconds), {key: list[float]() for key in functions}
    with tempfile.TemporaryDirectory() as folder:
        short, path, texts = Path(folder, "short.wav"), Path(folder, "speech.wav"), {}
        for file, count in ((short, cdiv(len(samples), 6)), (path, len(samples))):
            wavfile.write(file, _RATE, (samples[:count] * 32767).astype("int16"))
        for function in functions.values() if rounds > 1 else ():
            function(short)
        for _ in range(rounds):
            for key, function in functions.items():
                times[key] += wall_times(lambda: texts.update({key: function(path)}), device, 1)  # noqa: B023
    errors = {key: word_error_rate(text, truth) for key, text in texts.items()}
    if errors["workbench"] > _MAX_WORD_ERRORS:
        raise WrongResult(f"{errors['workbench']:.0%} of the words are wrong, so it was not timed")
    timings, kind = (
        {key: summary(each) for key, each in times.items()},
        "float16" if device.type == "cuda" else "float32",
    )
    case = {"name": f"{name}, {seconds} s", "shape": [len(samples)], "dtype": kind, "backend": device.type}
    return case | {"seconds": seconds, "timings": timings, "errors": errors, "left_out": left_out}


def recordings(size: str, seconds: int, device: torch.device, rounds: int, *, sequential: bool) -> Iterator[Case]:
    """Real speech, greedy. On a GPU, the weights are whisper-tiny's in a model of that size."""
    from ...alignment import transcribe
    from ...io.audio import load_audio
    from ...models.whisper.loading import from_transformers

    on_gpu = device.type == "cuda" and size != "tiny"
    theirs = whispers.tiny_at_the_cost_of(size, device) if on_gpu else whispers.pretrained(size).to(device)
    peers, left_out = _peers(theirs, device, ["float16"] if device.type == "cuda" else ["float32", "int8"])
    stock, fast = from_transformers(theirs), from_transformers(theirs)
    accelerate(fast)
    options = {"language": "en", "temperature": 0, "condition_on_previous_text": False}

    def window_by_window(model: Any, path: Path) -> str:
        return model.transcribe(load_audio(path), fp16=device.type == "cuda", **options)["text"]

    def with_peer(peer: Any, path: Path, **more: Any) -> str:
        return "".join(segment.text for segment in peer.transcribe(load_audio(path), beam_size=1, **options, **more)[0])

    def to_subtitles(path: Path) -> str:
        (result := transcribe(fast, path, language="en", progress=False)).save(path.with_suffix(".srt"))
        return result.text

    functions: dict[str, Callable[[Path], str]] = {}
    if sequential:
        functions = {name: functools.partial(with_peer, peer) for name, peer in peers.items()}
        functions["Whisper"], functions["workbench"] = (functools.partial(window_by_window, m) for m in (stock, fast))
        yield _recording(f"{size}, model.transcribe", functions, seconds, device, rounds, left_out)
    more: dict[str, Any] = {"word_timestamps": True, "batch_size": 32 if device.type == "cuda" else 8}
    batched = {name: importlib.import_module("faster_whisper").BatchedInferencePipeline(p) for name, p in peers.items()}
    functions = {name: functools.partial(with_peer, peer, **more) for name, peer in batched.items()}
    yield _recording(
        f"{size}, wb.transcribe", functions | {"workbench": to_subtitles}, seconds, device, rounds, left_out
    )


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    if problem := runtime.import_problem("transformers"):
        raise OSError(f"this benchmark takes its models from transformers: {problem}")
    start_numba_threads()
    if quick:
        yield from recordings("tiny", 8, device, 1, sequential=False)
    elif device.type != "cuda":
        yield from recordings("base", 180, device, 3, sequential=True)
    else:
        for size in _BATCHES:
            yield from batches(size, device)
        yield from recordings("turbo", 3600, device, 3, sequential=False)


def table(case: Case) -> str:
    """Compares each contender with the fastest type of faster-whisper."""
    medians = {name: timing["median"] for name, timing in case["timings"].items()}
    peer, lines = min((time for name, time in medians.items() if name.startswith(_PEER)), default=None), [case["name"]]
    for name, time in medians.items():
        ratio = f"{peer / time:7.2f} × {_PEER}" if peer else ""
        wrong = f"{case['errors'][name]:8.1%} word errors" if "seconds" in case else ""
        lines.append(f"  {name:<24}{report.duration(time):>9}{ratio}{wrong}")
    return "\n".join(lines + [f"  {name} is left out: {reason}" for name, reason in case["left_out"].items()])
