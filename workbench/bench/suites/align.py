"""`workbench bench align`: `align` on long recordings, with Whisper's real weights. Whisper is imported lazily."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch

from ...io.audio import RATE
from ...io.package_data import CLIP, DATA, read_wave
from ..baselines import start_numba_threads
from ..report import WrongResult, type_name
from ..runner import Comparison, Options, Suite
from ..timing import peak_bytes

_TOLERANCE = 0.1  # seconds by which a word may leave its sentence


def sentences() -> list[tuple[np.ndarray, str]]:
    """Return the 16 kHz samples and the text of each of the five sentences that come with the package."""
    samples, lines = read_wave(DATA / "sentences.wav"), (DATA / "sentences.tsv").read_text(encoding="utf-8")
    more = [(samples[int(a) : int(b)], text) for a, b, text in (line.split("\t") for line in lines.splitlines())]
    return [(read_wave(CLIP), CLIP.with_suffix(".txt").read_text(encoding="utf-8").strip()), *more]


def _synthesise(seconds: float) -> tuple[np.ndarray, str, np.ndarray]:
    """Return the samples, the transcript, and the start and end of each word's sentence as [words, 2]."""
    if not 8 <= seconds <= 86400:
        raise ValueError(f"seconds must be from 8 to 86400, got {seconds!r}")
    random, known = np.random.default_rng(0), sentences()
    samples = random.standard_normal(round(seconds * RATE), np.float32)
    samples *= 0.001
    at, texts, spans = 0, [], []
    for index in itertools.chain.from_iterable(map(random.permutation, itertools.repeat(len(known)))):
        sound, text = known[index]
        if at + len(sound) > len(samples):
            break
        samples[at : at + len(sound)] = sound
        texts.append(text)
        spans += [(at / RATE, (at + len(sound)) / RATE)] * len(text.split())
        at += len(sound) + round(random.uniform(0.1, 0.9) * RATE)
    return samples, " ".join(texts), np.array(spans)


def speech(seconds: float) -> tuple[np.ndarray, str]:
    """Return 16 kHz samples of that length and their transcript: five real sentences, shuffled and repeated."""
    return _synthesise(seconds)[:2]


def _check(words: list[Any], spans: np.ndarray) -> float:
    """Return the share of words that are not placed, or lie outside their sentence. Over 0.5% raises WrongResult."""
    starts, ends, placed = np.array([(word.start, word.end, word.placed) for word in words]).T
    wrong = np.mean((placed == 0) | (starts < spans[:, 0] - _TOLERANCE) | (ends > spans[:, 1] + _TOLERANCE))
    if wrong > 0.005:
        raise WrongResult(f"{wrong:.1%} of the words are not in their own sentence, so align was not timed")
    return float(f"{wrong:.2g}")


def speech_comparison(name: str, seconds: int, device: torch.device, dtype: torch.dtype) -> Comparison:
    """Return an empty case whose input is `speech(seconds)`."""
    fields = {"shape": [seconds * RATE], "dtype": type_name(dtype), "backend": device.type, "seconds": seconds}
    return Comparison(name, device, **fields)


def _aligning(options: Options, size: str, seconds: int, calls: int, skipped: Collection[str] = ()) -> Comparison:
    """Time `align` beside Whisper's own word times. `skipped` names the contenders that would take many minutes."""
    from ...alignment import align
    from ...alignment.core.recording import Recording
    from ...alignment.longform.windows import split_windows
    from ...models.whisper.loading import load_whisper

    start_numba_threads()
    model = load_whisper(size, options.device)
    if not options.quick:  # compile the kernels, Whisper's too
        align(model, *speech(360 if options.on_gpu else 40), language="en", progress=False)
        model.transcribe(speech(8)[0], language="en", word_timestamps=True, fp16=options.on_gpu)
    (samples, text, spans), results = _synthesise(seconds), []
    ours = functools.partial(align, model, samples, language="en", progress=False)
    quickest = {"temperature": 0, "condition_on_previous_text": False, "fp16": options.on_gpu}

    def encoder() -> None:
        with Recording(model, torch.from_numpy(samples)) as recording:
            windows = split_windows(recording.samples, recording.whole)
            for start in range(0, len(windows), 8):
                recording.encoder_output(windows[start : start + 8])

    contenders: dict[str, Callable[[], object]] = {
        "Whisper": lambda: model.transcribe(samples, language="en", word_timestamps=True, **quickest),
        "with no text": ours,
        "workbench": lambda: results.append(ours(text)),
        "encoder": encoder,
    }
    comparison = speech_comparison(f"align, {size}", seconds, options.device, torch.float32)
    for name, contender in contenders.items():
        if name not in skipped:
            comparison.time_calls(name, contender, 1 if name == "Whisper" else calls)
    comparison.errors["workbench"] = max(_check(result.words, spans) for result in results)
    if options.on_gpu:
        comparison.fields["peak_bytes"] = {"workbench": peak_bytes(lambda: ours(text), options.device)}
    return comparison


SUITE = Suite(
    quick=[(_aligning, "tiny", 8, 1)],
    cpu=[(_aligning, "base", 360, 1), (_aligning, "base", 3600, 1, ["Whisper", "with no text", "encoder"])],
    cuda=[(_aligning, "tiny", 360, 5), (_aligning, "tiny", 3600, 5, ["Whisper"])],
    error_heading="misplaced words",
)
