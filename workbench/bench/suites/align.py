"""`workbench bench align`: `align` on long recordings, with Whisper's real weights. Whisper is imported lazily."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from ...io.package_data import CLIP, DATA, read_wave
from .. import report
from ..baselines import start_numba_threads
from ..report import Case, WrongResult
from ..timing import peak_bytes, summary, wall_times

_RATE = 16000
_TOLERANCE = 0.1  # seconds by which a word may leave its sentence


def sentences() -> list[tuple[np.ndarray, str]]:
    samples, lines = read_wave(DATA / "sentences.wav"), (DATA / "sentences.tsv").read_text(encoding="utf-8")
    more = [(samples[int(a) : int(b)], text) for a, b, text in (line.split("\t") for line in lines.splitlines())]
    return [(read_wave(CLIP), CLIP.with_suffix(".txt").read_text(encoding="utf-8").strip()), *more]


def _synthesise(seconds: float) -> tuple[np.ndarray, str, np.ndarray]:
    """Returns the samples, the transcript, and for each word the start and end of its sentence."""
    if not 8 <= seconds <= 86400:
        raise ValueError(f"seconds must be from 8 to 86400, got {seconds!r}")
    random, known = np.random.default_rng(0), sentences()
    samples = random.standard_normal(round(seconds * _RATE), np.float32)
    samples *= 0.001
    at, texts, spans = 0, [], []
    for index in itertools.chain.from_iterable(map(random.permutation, itertools.repeat(len(known)))):
        sound, text = known[index]
        if at + len(sound) > len(samples):
            break
        samples[at : at + len(sound)] = sound
        texts.append(text)
        spans += [(at / _RATE, (at + len(sound)) / _RATE)] * len(text.split())
        at += len(sound) + round(random.uniform(0.1, 0.9) * _RATE)
    return samples, " ".join(texts), np.array(spans)


def speech(seconds: float) -> tuple[np.ndarray, str]:
    """16 kHz samples of any length and their transcript: five real sentences, shuffled over and over, with pauses."""
    return _synthesise(seconds)[:2]


def _check(words: list[Any], spans: np.ndarray) -> float:
    """Returns the fraction of words that are not placed, or fall outside their own sentence."""
    starts, ends, placed = np.array([(word.start, word.end, word.placed) for word in words]).T
    wrong = np.mean((placed == 0) | (starts < spans[:, 0] - _TOLERANCE) | (ends > spans[:, 1] + _TOLERANCE))
    if wrong > 0.005:
        raise WrongResult(f"{wrong:.1%} of the words are not in their own sentence, so align was not timed")
    return float(f"{wrong:.2g}")


def _case(model: Any, size: str, seconds: int, calls: int, skipped: Collection[str] = ()) -> Case:
    from ...alignment import align
    from ...alignment.core.recording import Recording
    from ...alignment.longform.windows import split_windows

    (samples, text, spans), device, results = _synthesise(seconds), model.device, []
    ours = functools.partial(align, model, samples, language="en", progress=False)
    quickest = {"temperature": 0, "condition_on_previous_text": False, "fp16": device.type == "cuda"}

    def encoder() -> None:
        with Recording(model, torch.from_numpy(samples)) as recording:
            windows = split_windows(recording.samples, recording.whole)
            for start in range(0, len(windows), 8):
                recording.encoder_output(windows[start : start + 8])

    functions: dict[str, Callable[[], object]] = {
        "Whisper": lambda: model.transcribe(samples, language="en", word_timestamps=True, **quickest),
        "with no text": ours,
        "workbench": lambda: results.append(ours(text)),
        "encoder": encoder,
    }
    timings = {}
    for name in [name for name in functions if name not in skipped]:
        timings[name] = summary(wall_times(functions[name], device, 1 if name == "Whisper" else calls))
    case = {"name": f"align, {size}", "shape": [len(samples)], "dtype": "float32", "backend": device.type}
    case |= {"seconds": seconds, "timings": timings, "left_out": {}}
    case["errors"] = {"workbench": max(_check(result.words, spans) for result in results)}
    if device.type == "cuda":
        case["peak_bytes"] = {"workbench": peak_bytes(lambda: ours(text), device)}
    return case


def suite(device: torch.device, *, sweep: bool, quick: bool) -> Iterator[Case]:
    from ...alignment import align
    from ...models.whisper.loading import load_whisper

    start_numba_threads()
    on_gpu = device.type == "cuda"
    model = load_whisper(size := "tiny" if on_gpu or quick else "base", device)
    if not quick:  # compile the kernels, Whisper's too
        align(model, *speech(360 if on_gpu else 40), language="en", progress=False)
        model.transcribe(speech(8)[0], language="en", word_timestamps=True, fp16=on_gpu)
    calls = 5 if on_gpu and not quick else 1
    yield _case(model, size, 8 if quick else 360, calls)
    if not quick:  # without the contenders that would take minutes
        yield _case(model, size, 3600, calls, ["Whisper"] if on_gpu else ["Whisper", "with no text", "encoder"])


def table(case: Case) -> str:
    lines = [f"{case['name']}, {case['seconds']} s of speech, on {case['backend']}"]
    for name, timing in case["timings"].items():
        seconds = timing["median"]
        lines.append(f"  {name:<14}{report.duration(seconds):>9}{case['seconds'] / seconds:>9.1f} × real time")
    lines.append(f"  {case['errors']['workbench']:.2%} of the words are outside their sentence, or not placed")
    return "\n".join(lines)
