"""Fits the aligner's parameters to labelled clips: python scripts/calibrate.py LABEL_FILE ...

It rewrites workbench/alignment/core/calibration.json, starting from the weights that are there. On clean sentences
alone it would learn that every sound is speech, so it also trains on windows with pauses, noise and music added.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

import workbench as wb
from workbench.alignment import evaluation
from workbench.alignment.core import calibration, char_aligner, char_tokens, forward_backward, heads
from workbench.alignment.core.acoustic_features import STEP_SECONDS, AcousticFeatures
from workbench.alignment.core.recording import Recording
from workbench.io.atomic import atomic_write
from workbench.io.audio import RATE

MODELS = ("tiny", "base", "small")  # the last one times the shipped clip
CANDIDATES, EPOCHS, WINDOWS, SUBSTITUTIONS = 6, 6, 24, 4
random = np.random.default_rng(0)


class Speech(NamedTuple):
    samples: np.ndarray
    words: list[str]
    times: np.ndarray  # [words, 2], in samples


class Example(NamedTuple):
    model: str
    standardised: Tensor
    text: char_tokens.CharTokens
    acoustics: AcousticFeatures
    times: Tensor  # in steps of 10 ms


def noise(length: int) -> np.ndarray:
    """Pink, of unit power."""
    spectrum = np.fft.rfft(random.normal(size=length))
    pink = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + length / 300), length)
    return pink / pink.std()


def music(length: int) -> np.ndarray:
    t, pitches = np.arange(4000) / RATE, 110 * 2 ** (random.integers(30, size=length // 4000 + 1) / 12)
    notes = sum(np.sin(2 * np.pi * h * pitches[:, None] * t) / h for h in range(1, 6)) * np.exp(-4 * t)
    return notes.ravel()[:length] / notes.std()


def augment(clips: list[Speech], kind: int) -> Speech:
    """Up to 30 s of clips. Kinds 0 to 2 get pauses: silent, quiet or eventful; 3 and 4 get noise or music over them."""
    parts = [np.zeros(0)]
    words: list[str] = []
    times: list[np.ndarray] = []
    for index in random.permutation(len(clips)):
        samples, clip_words, at = clips[index]
        at, level = at.copy(), samples.std()
        for word in random.choice(len(clip_words), 2 * (kind < 3 and len(clip_words) > 1), replace=False):
            pause = noise(int(RATE * random.choice([0.15, 0.25, 0.4, 0.8, 1.5]))) * level * 0.01 * (kind > 0)
            if kind == 2 and (burst := len(pause) - 5000) > 4000:
                pause[2500:-2500] += (music, noise)[random.integers(2)](burst) * level * random.uniform(0.2, 1)
            samples = np.insert(samples, at[word, 0], pause)
            at[word:] += len(pause)
        if (before := sum(map(len, parts))) + len(samples) > 30 * RATE:
            break
        parts, words, times = [*parts, samples], words + clip_words, [*times, at + before]
    joined = np.concatenate(parts)
    if kind >= 3:
        joined += (noise, music)[kind - 3](len(joined)) * joined.std() * 10 ** -random.uniform(0.4, 1)
    return Speech(joined.astype(np.float32), words, np.concatenate(times))


def make_examples(name: str, speech: list[Speech], table: dict[tuple[int, int], calibration.Head]) -> Iterator[Example]:
    model = wb.load_whisper(name, "cpu")
    table |= heads.select_heads(model, CANDIDATES)
    for samples, words, times in speech:
        with Recording(model, torch.from_numpy(samples)) as recording:
            forcer, (acoustics,) = (
                recording.teacher_forcer([recording.whole], "en"),
                recording.acoustic_features([recording.whole]),
            )
        ((text, attention),) = char_tokens.char_attention(forcer, [[(" ", word) for word in words]], list(table))
        yield Example(
            name, char_tokens.standardise(attention), text, acoustics, torch.tensor(times / RATE / STEP_SECONDS)
        )


def lattice_of(example: Example, table: Tensor, weights: Tensor) -> forward_backward.Lattice:
    """`table` has each head's weight and its lag, in tenths of a second so that one step size suits both."""
    combined = char_aligner.combine_heads(example.standardised, table[:, 0], table[:, 1] / 10, example.acoustics.steps)
    return char_aligner.search_paths([(combined, example.text, example.acoustics)], calibration.Weights(*weights))[0][2]


def log_partition(lattice: forward_backward.Lattice, bonus: Tensor) -> Tensor:
    """The log-sum over all paths. This O(band²) form is slower than the package's, but PyTorch can differentiate it."""
    instants = lattice.centres[:, None] + torch.arange(-forward_backward.BAND, forward_backward.BAND + 1)
    length = instants[1:, None, :] - instants[:-1, :, None]
    links = lattice.ends[:, None, :].double() - lattice.starts[:, :, None]
    links = links - torch.where(length > 0, lattice.penalties[:, 0, None, None], lattice.penalties[:, 1, None, None])
    sums = bonus[0].double()
    for link, next_bonus in zip(
        links.masked_fill(length < 0, forward_backward.LOG_ZERO).unbind(), bonus[1:].unbind(), strict=True
    ):
        sums = (sums[:, None] + link).logsumexp(0) + next_bonus
    return sums.logsumexp(0)


def loss(example: Example, lattice: forward_backward.Lattice) -> Tensor:
    """Minus the log of the expected exp(−error / 20 ms), under the posterior over paths."""
    spaces, tilted = torch.tensor(example.text.spaces), lattice.bonus.clone()
    for rows, labelled in zip((spaces[:-1] + 1, spaces[1:]), example.times.T, strict=True):
        instants = lattice.centres[rows, None] + torch.arange(-forward_backward.BAND, forward_backward.BAND + 1)
        tilted[rows] -= (instants - labelled[:, None]).abs() / 2
    return log_partition(lattice, lattice.bonus) - log_partition(lattice, tilted)


def fit(examples: list[Example], tables: dict[str, Tensor], weights: Tensor) -> None:
    groups: list[dict[str, object]] = [
        {"params": [weights.requires_grad_()], "lr": 0.03},
        {"params": [t.requires_grad_() for t in tables.values()]},
    ]
    optimiser = torch.optim.Adam(groups, 0.015, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, EPOCHS * len(examples) // 4)
    for epoch in range(EPOCHS):
        summed = 0.0
        for count, index in enumerate(random.permutation(len(examples)), 1):
            example = examples[index]
            (value := loss(example, lattice_of(example, tables[example.model], weights))).backward()
            summed += value.item()
            if count % 4 == 0:
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                for table in tables.values():
                    table.data[:, 0].clamp_(min=0)
        print(f"epoch {epoch + 1}: loss {summed / sum(len(each.times) for each in examples):.3f} a word", flush=True)


def word_features(recording: Recording, words: list[str], table: list[list[Any]], weights: Tensor) -> np.ndarray:
    """[words, 2]: the two inputs of the confidence's regression, log-probability and attention."""
    window, names = [recording.whole], [(layer, head) for layer, head, _, _ in table]
    forcer, text = recording.teacher_forcer(window, "en"), [(" ", word) for word in words]
    (evidence,) = char_aligner.gather_evidence(forcer, [text], recording.acoustic_features(window), names)
    standardised, (head_weights, lags) = char_tokens.standardise(evidence.attention), torch.tensor(table).T[2:]
    combined = char_aligner.combine_heads(standardised, head_weights, lags, evidence.acoustics.steps)
    found = char_aligner.search_paths([(combined, evidence.text, evidence.acoustics)], calibration.Weights(*weights))
    times = char_aligner.word_times(
        np.array(evidence.text.spaces), forward_backward.posterior_medians([found[0][2]])[0]
    )
    return np.stack([evidence.log_probabilities, char_aligner.word_statistics(evidence, combined, times)[0]], 1)


@torch.no_grad()
def fit_confidence(clips: list[Speech], models: dict[str, Any], weights: Tensor) -> dict[str, float]:
    """A logistic regression between true words and substituted ones, with both classes weighted equally.

    Each clip is aligned with its true text, and then SUBSTITUTIONS times with one word replaced by another.
    """
    draw, vocabulary = np.random.default_rng(0), sorted({word for clip in clips for word in clip.words})
    true, wrong = [], []
    for name, entry in models.items():
        model = wb.load_whisper(name, "cpu")
        for samples, words, _ in clips:
            with Recording(model, torch.from_numpy(samples)) as recording:
                true += list(word_features(recording, words, entry["heads"], weights))
                for at in draw.integers(len(words), size=SUBSTITUTIONS):
                    other = str(draw.choice([word for word in vocabulary if word != words[at]]))
                    changed = [*words[:at], other, *words[at + 1 :]]
                    wrong.append(word_features(recording, changed, entry["heads"], weights)[at])

    def negative_log_likelihood(fit: np.ndarray) -> float:
        true_logits, wrong_logits = (np.array(rows) @ fit[:2] + fit[2] for rows in (true, wrong))
        return np.logaddexp(0, -true_logits).mean() + np.logaddexp(0, wrong_logits).mean()

    fit = minimize(negative_log_likelihood, np.zeros(3)).x
    return dict(zip(calibration.CONFIDENCE, fit.round(2).tolist(), strict=True))


def main(paths: list[Path]) -> None:
    clips = []
    for audio, labels, _ in map(evaluation.clip_of, paths):
        times = np.array([label[:2] for label in labels]) * RATE
        clips.append(Speech(wb.load_audio(audio), [label.word for label in labels], times.round().astype(int)))
    speech = clips + [augment(clips, kind) for kind in itertools.islice(itertools.cycle(range(5)), WINDOWS)]
    samples, text = heads.shipped_speech()
    speech.append(Speech(samples.numpy(), text.split(), np.zeros(0)))

    chosen: dict[str, dict[tuple[int, int], calibration.Head]] = {name: {} for name in MODELS}
    examples = []
    for name in MODELS:
        *training, shipped = make_examples(name, speech, chosen[name])
        examples += training + 2 * training[: len(clips)]  # a long window has many words, so the clips count thrice
    tables = {name: torch.tensor(list(table.values())) * torch.tensor([1, 10]) for name, table in chosen.items()}
    fit(examples, tables, weights := torch.tensor(calibration.WEIGHTS))

    models: dict[str, Any] = {
        name: {
            "fingerprint": heads.fingerprint(wb.load_whisper(name, "cpu")),
            "heads": [
                [*head, round(weight, 2), round(lag / 10, 3)]
                for head, (weight, lag) in zip(chosen[name], tables[name].tolist(), strict=True)
                if weight > 0.02
            ],
        }
        for name in MODELS
    }
    rows = (
        forward_backward.posterior_medians([lattice_of(shipped, tables[shipped.model], weights)])[0]
        .round()
        .astype(int)
        .tolist()
    )
    fitted = {name: round(value, 2) for name, value in zip(calibration.Weights._fields, weights.tolist(), strict=True)}
    entries = {
        "version": 1,
        "weights": fitted,
        "confidence": fit_confidence(clips, models, weights),
        "models": models,
        "clip_rows": rows,
    }
    with atomic_write(calibration.FILE) as partial:
        partial.write_text(json.dumps(entries, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
