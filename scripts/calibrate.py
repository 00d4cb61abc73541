"""Fits the aligner's parameters to labelled clips of English: python scripts/calibrate.py LABEL_FILE ...

It rewrites workbench/alignment/core/calibration.json, starting from the weights that are there. On clean sentences
with true transcripts it would learn that every sound is a word, so it also trains on degraded audio and corrupted text.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.signal import fftconvolve
from torch import Tensor
from whisper import Whisper

import workbench as wb
from workbench.alignment import evaluation
from workbench.alignment.core import calibration, char_aligner, char_tokens, forward_backward, heads, scores
from workbench.alignment.core.acoustic_features import STEP_SECONDS, AcousticFeatures
from workbench.alignment.core.aligner import row_starts
from workbench.alignment.core.cross_attention import HeadIndex, TeacherForcer
from workbench.alignment.core.recording import Recording
from workbench.alignment.core.voice import sung, synthetic_music, synthetic_noise
from workbench.io.atomic import atomic_write
from workbench.io.audio import RATE

MODELS = ("tiny", "base", "small")  # the last one times the shipped clip
CANDIDATES, EPOCHS, WINDOWS = 8, 5, 60
KINDS = ("pauses", "noise", "music", "reverberation", "sung")
EXACT_SECONDS = 0.1
# An English text in this spelling is as improbable to Whisper as a language that it does not know.
RESPELLING = {
    "ph": "f",
    "[cq]k?": "k",
    "e[ea]": "i",
    "oo": "u",
    "th": "d",
    "sh": "x",
    "y": "i",
    "w": "u",
    r"(?<=..)e$": "",
}
random = np.random.default_rng(0)


class Speech(NamedTuple):
    samples: np.ndarray
    words: list[str]
    times: np.ndarray  # [words, 2], in samples; NaN for a word that is not spoken
    kind: str = "clean"


class Encoded(NamedTuple):
    speech: Speech
    features: Tensor
    frames: Sequence[int]
    acoustics: AcousticFeatures


class Example(NamedTuple):
    model: str
    standardised: Tensor
    text: char_tokens.CharTokens
    acoustics: AcousticFeatures
    times: Tensor  # in steps of 10 ms
    scale: float  # the error, in steps, that costs a factor of e


def degraded(clips: list[Speech], kind: str) -> Speech:
    """Join a few clips, insert pauses that may hold noises, and apply the degradation that `kind` names."""
    parts, words, times = [np.zeros(0)], list[str](), list[np.ndarray]()
    for index in random.permutation(len(clips))[: 1 if kind == "sung" else 3]:
        samples, own, at, _ = clips[index]
        if kind == "sung":
            samples, at = sung(samples, stretch := random.uniform(1.5, 3.5), random.uniform(1, 1.4)), at * stretch
        samples, at = samples / samples.std(), at.astype(float)
        for word in random.permutation(len(own))[: 1 + (kind == "pauses")]:
            pause = synthetic_noise(random, int(RATE * random.choice([0.15, 0.25, 0.4, 0.8, 1.5])))
            pause *= random.choice([0, 0.01])
            if kind == "pauses" and (burst := len(pause) - 5000) > 4000:
                pause[2500:-2500] += (synthetic_music, synthetic_noise)[word % 2](random, burst) * random.random()
            samples = np.insert(samples, int(at[word, 0]), pause)
            at[word:] += len(pause)
        if (before := sum(map(len, parts))) + len(samples) <= 30 * RATE:
            parts, words, times = [*parts, samples], words + own, [*times, at + before]
    joined = np.concatenate(parts)
    if kind == "reverberation":
        echo = random.normal(size=RATE // 2) * np.exp(-6.9 * np.arange(RATE // 2) / RATE / random.uniform(0.2, 0.6))
        joined += fftconvolve(joined, echo * random.uniform(0.4, 1.2) / np.linalg.norm(echo))[: len(joined)]
    if kind != "pauses":
        background = synthetic_music if kind in ("music", "sung") else synthetic_noise
        decibels = random.uniform(12, 30) if kind == "reverberation" else random.uniform(-2, 10)
        joined += background(random, len(joined)) * 10 ** (-decibels / 20)
    return Speech(0.05 * joined, words, np.concatenate(times), kind)


def corrupted(speech: Speech, vocabulary: list[str], kind: str) -> Speech:
    """Return the speech with a text that is wrong as `kind` says. `vocabulary` is running text to draw phrases from."""
    words, times, count = speech.words, speech.times, len(speech.words)
    at, length = random.integers(count), random.choice([1, 1, 2, 4, 8])
    order = {
        "true": [*range(count)],
        "omitted": [*range(at), *range(at + 1, count)] or [0],
        "replaced": [*range(at), *[-1] * length, *range(at + length, count)],
        "added": [*range(at), *[-1] * length, *range(at, count)],
        "swapped": [*range(at, count), *range(at)],
        "other": [-1] * count,
    }[kind]
    others = iter(np.resize(np.roll(vocabulary, -random.integers(len(vocabulary))), len(order)).tolist())
    words = [words[index] if index >= 0 else next(others) for index in order]
    if kind == "added" and length == 1 and random.random() < 0.5:
        words[at] = f"www.{''.join(random.choice(vocabulary, random.integers(1, 5)))}.org"
    return speech._replace(words=words, times=np.vstack([times, [np.nan, np.nan]])[order])


def encode(model: Whisper, speech: Speech) -> Encoded:
    with Recording(model, torch.from_numpy(speech.samples).float()) as recording:
        forcer, (acoustics,) = recording.prepare([recording.whole], "en")
        return Encoded(speech, recording.encoder_output([recording.whole]).half(), forcer.frames, acoustics)


def make_example(name: str, model: Whisper, names: list[HeadIndex], encoded: Encoded) -> Example:
    speech, features, frames, acoustics = encoded
    forcer = TeacherForcer(model, features, frames, "en")
    ((text, attention),) = char_tokens.char_attention(forcer, [[(" ", word) for word in speech.words]], names)
    times, scale = torch.tensor(speech.times / RATE / STEP_SECONDS), 4 if speech.kind == "sung" else 2
    return Example(name, char_tokens.standardise(attention), text, acoustics, times, scale)


def lattice_of(example: Example, table: Tensor, weights: Tensor) -> forward_backward.Lattice:
    _, standardised, text, acoustics, *_ = example
    combined = scores.combine_heads(standardised, table, text, acoustics.steps)
    (path,) = wb.dtw([scores.cost_matrix(combined.detach(), text, acoustics)])
    return scores.lattice_around(row_starts(path), combined, text, acoustics, weights)


def log_partition(lattice: forward_backward.Lattice) -> Tensor:
    """Return the log-sum over all paths. Its gradient is the posterior, which the forward-backward algorithm gives."""
    centres, bonus, starts, ends, penalties = lattice
    sums = forward_backward.messages(*(part.detach().numpy() for part in lattice))
    forward, backward = (torch.from_numpy(each.copy()) for each in sums)
    total = forward[-1].logsumexp(0)
    posterior = (forward + backward - bonus.detach()).softmax(1)
    end = torch.arange(bonus.shape[1]) - centres.diff()[:, None]  # where a row ends if it is skipped
    both = forward[:-1] + backward[1:].gather(1, end.clamp(min=0)) - penalties.detach()[:, 1:] - total
    skipped = both.exp().where(end >= 0, 0).sum(1)
    linear = (posterior * bonus).sum() + (posterior[1:] * ends - posterior[:-1] * starts).sum()
    linear = linear - (penalties * torch.stack([1 - skipped, skipped], 1)).sum()
    return total + linear - linear.detach()


def loss(example: Example, lattice: forward_backward.Lattice) -> Tensor:
    """Return minus the log of the expected exp(−error / scale), under the posterior over paths."""
    spaces, tilted = torch.tensor(example.text.spaces), lattice.bonus.clone()
    for rows, labelled in zip((spaces[:-1] + 1, spaces[1:]), example.times.T, strict=True):
        instants = lattice.centres[rows, None] + torch.arange(-forward_backward.BAND, forward_backward.BAND + 1)
        tilted[rows] -= ((instants - labelled[:, None]).abs() / example.scale).clamp(max=15)
    return log_partition(lattice) - log_partition(lattice._replace(bonus=tilted))


def fit(examples: list[Example], automatic: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Fit and return each model's table of heads, the shared weights, and the taps of heads that are not calibrated.

    `automatic` has the tables that such heads would get. A quarter of the steps use them, so the weights suit both.
    """
    units = torch.tensor([1, 1, 1, 0.1])  # so that one step size suits every parameter
    sizes = torch.tensor(
        [1.0 if re.match("attention|pause(?!_pen)", name) else 5 for name in calibration.Weights._fields]
    )
    tables = {name: (table / units).requires_grad_() for name, table in automatic.items()}
    weights, taps = (torch.tensor(calibration.WEIGHTS) / sizes).requires_grad_(), torch.tensor(calibration.TAPS)
    shares = {name: table[:, 1:2] / taps[1] for name, table in automatic.items()}
    optimiser = torch.optim.Adam([weights, taps.requires_grad_(), *tables.values()], 0.012, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, EPOCHS * len(examples) // 4)
    for epoch in range(EPOCHS):
        summed = 0.0
        for count, index in enumerate(random.permutation(len(examples)), 1):
            name = (example := examples[index]).model
            table = tables[name] * units if count % 4 else torch.cat([shares[name] * taps, automatic[name][:, 3:]], 1)
            (value := loss(example, lattice_of(example, table, weights * sizes))).backward()
            summed += value.item()
            if count % 4 == 0:
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                weights.data[0, 0] = 1  # the tables carry the scale of the attention
        print(f"epoch {epoch + 1}: loss {summed / sum(len(each.times) for each in examples):.3f} a word", flush=True)
    return {name: table * units for name, table in tables.items()}, weights * sizes, taps


def labelled_features(
    model: Whisper, table: dict[HeadIndex, calibration.Head], encoded: Encoded, vocabulary: list[str]
) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]]:
    """Align a few true and corrupted texts, and yield training data for the confidence.

    Each item has the words' features, whether each word overlaps its label, and whether its boundaries are exact.
    """
    for kind in ("true", *random.choice(["omitted", "replaced", "replaced", "added", "added", "swapped", "other"], 2)):
        _, words, times, _ = corrupted(encoded.speech, vocabulary, kind)
        if foreign := random.random() < 0.25:
            for old, new in RESPELLING.items():
                words = [re.sub(old, new, word) for word in words]
        forcer = TeacherForcer(model, encoded.features, encoded.frames, "sw" if foreign else "en")
        evidence = char_aligner.gather_evidence(forcer, [[(" ", w) for w in words]], [encoded.acoustics], list(table))
        (found,) = char_aligner.align_windows(evidence, table, [0])
        placed, labelled = np.array([(word.start, word.end) for word in found.words]), times / RATE
        overlaps = (placed[:, 0] < labelled[:, 1] + 0.05) & (placed[:, 1] > labelled[:, 0] - 0.05)
        yield found.features, overlaps, (np.abs(placed - labelled) <= EXACT_SECONDS).all(1)


def logistic_regression(features: dict[str, np.ndarray], labels: np.ndarray) -> dict[str, float]:
    """Fit the coefficients. A wrong word counts four times, as a missed fault costs a user more than a false alarm."""
    inputs, signs = np.stack(list(features.values()), 1), np.where(labels, 1, -1)
    weights = np.where(labels, 1, 4)

    def objective(fit: np.ndarray) -> float:
        return np.average(np.logaddexp(0, -signs * (inputs @ fit)), weights=weights) + 1e-5 * fit[1:] @ fit[1:]

    return dict(zip(features, minimize(objective, np.zeros(len(features))).x.round(2).tolist(), strict=True))


def fit_confidence(judged: list[tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]]) -> dict[str, dict[str, float]]:
    """Fit both regressions: that a word was spoken there, and that its boundaries are exact."""
    features = {name: np.concatenate([each[0][name] for each in judged]) for name in judged[0][0]}
    spoken, exact = (np.concatenate([each[at] for each in judged]) for at in (1, 2))
    timing = {"intercept": features["intercept"][spoken], "spread": features.pop("spread")[spoken]}
    # Weighting wrong words puts 0.5 where we want it, but also lowers sure words. A steeper slope undoes that.
    steeper = {name: round(1.5 * value, 2) for name, value in logistic_regression(timing, exact[spoken]).items()}
    return {"spoken": logistic_regression(features, spoken), "exact": steeper}


def rounded(values: Tensor) -> Any:
    return values.detach().double().numpy().round(3).tolist()


def main(paths: list[Path]) -> None:
    clips = []
    for audio, labels, _ in map(evaluation.clip_of, paths):
        times = np.array([(label.start, label.end) for label in labels]) * RATE
        clips.append(Speech(wb.load_audio(audio), [label.text for label in labels], times))
    vocabulary = [word for clip in clips for word in clip.words]
    speech = clips + [degraded(clips, KINDS[index % len(KINDS)]) for index in range(WINDOWS)]
    for clip in clips:  # white noise at 0 dB
        speech.append(clip._replace(samples=clip.samples + random.normal(0, clip.samples.std(), len(clip.samples))))

    models = {name: wb.load_whisper(name, "cpu") for name in MODELS}
    encoded = {name: [encode(model, each) for each in speech] for name, model in models.items()}
    names, automatic, examples = {}, {}, []
    for name, model in models.items():
        candidates = heads.select_heads(model, CANDIDATES)
        names[name], automatic[name] = list(candidates), torch.tensor(list(candidates.values()))
        automatic[name][:, :3], used = 0, torch.tensor(list(heads.select_heads(model).values()))
        automatic[name][: len(used)] = used
        omissions = [each._replace(speech=corrupted(each.speech, vocabulary, "omitted")) for each in encoded[name][::5]]
        own = [make_example(name, model, names[name], each) for each in encoded[name] + omissions]
        examples += own + 3 * own[: len(clips)]  # clean speech is the commonest case
    tables, weights, taps = fit(examples, automatic)

    calibration.WEIGHTS, judged, entries = rounded(weights), [], {}
    for name, model in models.items():
        rows = [(head, row) for head, row in zip(names[name], rounded(tables[name]), strict=True)]
        rows = [(head, row) for head, row in rows if max(map(abs, row[:3])) > 0.03]
        entries[name] = {"fingerprint": heads.fingerprint(model), "heads": [[*head, *row] for head, row in rows]}
        table = {head: calibration.Head(*row) for head, row in rows}
        spoken = (each for each in encoded[name] if each.speech.kind != "sung")  # 100 ms is too strict for singing
        judged += [found for each in spoken for found in labelled_features(model, table, each, vocabulary)]
    samples, text = heads.shipped_speech()
    shipped = make_example(name, model, names[name], encode(model, Speech(samples.numpy(), text.split(), np.zeros(0))))
    ((starts, _),) = forward_backward.posterior_boundaries([lattice_of(shipped, tables[name], weights)])
    stored = {"version": 2, "weights": dict(zip(calibration.Weights._fields, rounded(weights.T), strict=True))}
    stored |= {"taps": rounded(taps), **fit_confidence(judged), "models": entries}
    stored["clip_rows"] = starts.round().astype(int).tolist()
    with atomic_write(calibration.FILE) as partial:
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in stored.items())
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
