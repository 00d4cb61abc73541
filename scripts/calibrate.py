"""Fits the numbers of the alignment method to labelled clips: python docs/calibrate.py LABEL_FILE ...

It rewrites workbench/alignment/calibration.json, starting from what is there. Clean sentences alone would teach it
that every sound is speech, so it also learns from long windows of them with pauses, noise and music added.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import workbench as wb
from workbench.alignment import evaluation
from workbench.alignment.core import calibration, char_aligner, char_tokens, forward_backward, heads
from workbench.alignment.core.acoustic_features import CELL, Sound
from workbench.alignment.core.recording import Recording
from workbench.io.atomic import replacing
from workbench.io.audio import RATE

MODELS = ("tiny", "base", "small")  # the last one times the shipped clip
CANDIDATES, EPOCHS, WINDOWS = 6, 6, 24
random = np.random.default_rng(0)


class Speech(NamedTuple):
    samples: np.ndarray
    words: list[str]
    times: np.ndarray  # [words, 2], in samples


class Example(NamedTuple):
    model: str
    standardised: Tensor
    text: char_tokens.Spelled
    sound: Sound
    times: Tensor  # in cells


def noise(length: int) -> np.ndarray:
    """Pink, of unit power."""
    spectrum = np.fft.rfft(random.normal(size=length))
    pink = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + length / 300), length)
    return pink / pink.std()


def music(length: int) -> np.ndarray:
    t, pitches = np.arange(4000) / RATE, 110 * 2 ** (random.integers(30, size=length // 4000 + 1) / 12)
    notes = sum(np.sin(2 * np.pi * h * pitches[:, None] * t) / h for h in range(1, 6)) * np.exp(-4 * t)
    return notes.ravel()[:length] / notes.std()


def roughened(clips: list[Speech], kind: int) -> Speech:
    """Up to 30 s of clips. Kinds 0 to 2 get pauses: silent, quiet or eventful; 3 and 4 get noise or music over them."""
    parts = [np.zeros(0)]
    words: list[str] = []
    times: list[np.ndarray] = []
    for index in random.permutation(len(clips)):
        samples, said, at = clips[index]
        at, level = at.copy(), samples.std()
        for word in random.choice(len(said), 2 * (kind < 3 and len(said) > 1), replace=False):
            pause = noise(int(RATE * random.choice([0.15, 0.25, 0.4, 0.8, 1.5]))) * level * 0.01 * (kind > 0)
            if kind == 2 and (burst := len(pause) - 5000) > 4000:
                pause[2500:-2500] += (music, noise)[random.integers(2)](burst) * level * random.uniform(0.2, 1)
            samples = np.insert(samples, at[word, 0], pause)
            at[word:] += len(pause)
        if (before := sum(map(len, parts))) + len(samples) > 30 * RATE:
            break
        parts, words, times = [*parts, samples], words + said, [*times, at + before]
    joined = np.concatenate(parts)
    if kind >= 3:
        joined += (noise, music)[kind - 3](len(joined)) * joined.std() * 10 ** -random.uniform(0.4, 1)
    return Speech(joined.astype(np.float32), words, np.concatenate(times))


def examples(name: str, speech: list[Speech], table: dict[tuple[int, int], calibration.Head]) -> Iterator[Example]:
    model = wb.load_whisper(name, "cpu")
    table |= heads.by_trial(model, CANDIDATES)
    for samples, words, times in speech:
        with Recording(model, torch.from_numpy(samples)) as recording:
            reader, (sound,) = recording.reader([recording.whole], "en"), recording.sounds([recording.whole])
        ((text, attention),) = char_tokens.attend(reader, [[(" ", word) for word in words]], list(table))
        yield Example(name, char_tokens.standardise(attention), text, sound, torch.tensor(times / RATE / CELL))


def chain_of(example: Example, table: Tensor, weights: Tensor) -> forward_backward.Chain:
    """`table` has each head's weight and its lag, in tenths of a second so that one step size suits both."""
    attended = char_aligner.weighed(example.standardised, table[:, 0], table[:, 1] / 10, example.sound.cells)
    return char_aligner.search([(attended, example.text, example.sound)], calibration.Weights(*weights))[0][2]


def total(chain: forward_backward.Chain, bonus: Tensor) -> Tensor:
    """The log of the sum over all paths. It spells out each pair of choices, so that PyTorch can differentiate it."""
    instants = chain.centres[:, None] + torch.arange(-forward_backward.REACH, forward_backward.REACH + 1)
    length = instants[1:, None, :] - instants[:-1, :, None]
    links = chain.ends[:, None, :].double() - chain.starts[:, :, None]
    links = links - torch.where(length > 0, chain.tolls[:, 0, None, None], chain.tolls[:, 1, None, None])
    sums = bonus[0].double()
    for link, next_bonus in zip(
        links.masked_fill(length < 0, forward_backward.NEVER).unbind(), bonus[1:].unbind(), strict=True
    ):
        sums = (sums[:, None] + link).logsumexp(0) + next_bonus
    return sums.logsumexp(0)


def loss(example: Example, chain: forward_backward.Chain) -> Tensor:
    """Minus the log of the mean, over the soft path, of exp(−error / 20 ms)."""
    spaces, tilted = torch.tensor(example.text.spaces), chain.bonus.clone()
    for rows, labelled in zip((spaces[:-1] + 1, spaces[1:]), example.times.T, strict=True):
        instants = chain.centres[rows, None] + torch.arange(-forward_backward.REACH, forward_backward.REACH + 1)
        tilted[rows] -= (instants - labelled[:, None]).abs() / 2
    return total(chain, chain.bonus) - total(chain, tilted)


def fit(lessons: list[Example], tables: dict[str, Tensor], weights: Tensor) -> None:
    groups: list[dict[str, object]] = [
        {"params": [weights.requires_grad_()], "lr": 0.03},
        {"params": [t.requires_grad_() for t in tables.values()]},
    ]
    optimiser = torch.optim.Adam(groups, 0.015, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, EPOCHS * len(lessons) // 4)
    for epoch in range(EPOCHS):
        summed = 0.0
        for count, index in enumerate(random.permutation(len(lessons)), 1):
            example = lessons[index]
            (value := loss(example, chain_of(example, tables[example.model], weights))).backward()
            summed += value.item()
            if count % 4 == 0:
                optimiser.step()
                optimiser.zero_grad()
                schedule.step()
                for table in tables.values():
                    table.data[:, 0].clamp_(min=0)
        print(f"epoch {epoch + 1}: loss {summed / sum(len(each.times) for each in lessons):.3f} a word", flush=True)


def main(paths: list[Path]) -> None:
    clips = []
    for audio, labels, _ in map(evaluation.clip_of, paths):
        times = np.array([label[:2] for label in labels]) * RATE
        clips.append(Speech(wb.load_audio(audio), [label.word for label in labels], times.round().astype(int)))
    speech = clips + [roughened(clips, kind) for kind in itertools.islice(itertools.cycle(range(5)), WINDOWS)]
    samples, text = heads.shipped_speech()
    speech.append(Speech(samples.numpy(), text.split(), np.zeros(0)))

    chosen: dict[str, dict[tuple[int, int], calibration.Head]] = {name: {} for name in MODELS}
    lessons = []
    for name in MODELS:
        *heard, shipped = examples(name, speech, chosen[name])
        lessons += heard + 2 * heard[: len(clips)]  # a long window has many words, so the clips count thrice
    tables = {name: torch.tensor(list(table.values())) * torch.tensor([1, 10]) for name, table in chosen.items()}
    fit(lessons, tables, weights := torch.tensor(calibration.WEIGHTS))

    models = {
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
        forward_backward.boundaries([chain_of(shipped, tables[shipped.model], weights)])[0].round().astype(int).tolist()
    )
    fitted = {name: round(value, 2) for name, value in zip(calibration.Weights._fields, weights.tolist(), strict=True)}
    entries = {"version": 1, "weights": fitted, "models": models, "clip_rows": rows}
    lines = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in entries.items())
    with replacing(calibration.FILE) as partial:
        partial.write_text("{\n" + lines + "\n}\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main([Path(name) for name in sys.argv[1:]])
