"""Implements our forced aligner: character-level cross-attention, explicit pauses, DTW, then forward-backward."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from whisper import Whisper

from ...io.text import WordList
from ...io.word import Interval, Word
from ...kernels.dtw import dtw
from . import calibration, char_tokens, forward_backward
from .acoustic_features import STEP_SECONDS, AcousticFeatures
from .aligner import Aligner, row_starts
from .calibration import Head
from .confidence import ScoredWord, mean_log_probabilities, probability, word_features
from .cross_attention import HeadIndex, TeacherForcer
from .heads import heads_for, uncalibrated
from .recording import Recording
from .scores import STEPS_PER_COLUMN, combine_heads, cost_matrix, lattice_around, plain_attention

_MIN_GAP = 2  # steps. A shorter gap between words is only uncertainty about their boundary
_MASKED_STEPS = 5  # a word before a pause is lengthened by up to this many steps, as heavy noise masks its end
# Attention dips between the characters of a word. A longer dip suggests that the word covers another word's sound.
_UNATTENDED, _MIN_UNATTENDED_STEPS = 0.5, 18


class WindowEvidence(NamedTuple):
    """Holds what the model and the signal say about one text in one window."""

    words: WordList
    text: char_tokens.CharTokens
    acoustics: AcousticFeatures
    attention: Tensor  # [heads, rows, frames]
    log_probabilities: np.ndarray  # [words]
    encoding: Any  # the tokenizer's BPE encoding


class Solution(NamedTuple):
    cost: Tensor
    path: Tensor
    words: list[ScoredWord]
    features: dict[str, np.ndarray]  # the inputs of the confidence's regressions, each [words]


def gather_evidence(
    forcer: TeacherForcer, texts: Sequence[WordList], acoustics: Sequence[AcousticFeatures], heads: Sequence[HeadIndex]
) -> list[WindowEvidence]:
    """Teacher-force each window's text, and collect its attention, log-probabilities and acoustic cues."""
    attention, log_probs = char_tokens.char_attention(forcer, texts, heads), mean_log_probabilities(forcer, texts)
    parts = zip(texts, attention, acoustics, log_probs, strict=True)
    encoding = forcer.tokenizer.encoding
    return [WindowEvidence(words, text, sound, each, logs, encoding) for words, (text, each), sound, logs in parts]


def _close_gaps(spaces: np.ndarray, boundaries: np.ndarray) -> None:
    """Close each pause of under _MIN_GAP steps in place, by moving both of its boundaries to its middle."""
    gapless = spaces[1:-1][boundaries[spaces[1:-1] + 1] - boundaries[spaces[1:-1]] < _MIN_GAP]
    boundaries[gapless] = boundaries[gapless + 1] = (boundaries[gapless] + boundaries[gapless + 1]) / 2


def _unattended(attention: np.ndarray, of_step: np.ndarray) -> dict[int, tuple[int, int]]:
    """Return each word's longest run of steps with little attention, by word index, for the words that have one.

    `attention` is [steps]. `of_step` [steps] labels each step with 2 * index + 1 in a word, and an even number in a
    pause.
    """
    labels = np.where(attention < _UNATTENDED, of_step, 0)
    edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1))
    runs = np.flatnonzero((np.diff(edges) >= _MIN_UNATTENDED_STEPS) & (labels[edges[:-1]] % 2 == 1))
    return {labels[edges[at]] // 2: (edges[at], edges[at + 1]) for at in runs[np.diff(edges)[runs].argsort()]}


def _measure(
    evidence: WindowEvidence, combined: Tensor, edges: np.ndarray, posterior: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[int, tuple[int, int]]]:
    """Return each word's confidence features, whether it is audible, and its run of unattended steps.

    `combined` is the attention [rows, steps], and `edges` [words, 2] has each word's first row and the row after its
    last.
    """
    acoustics, device, (boundaries, spread) = evidence.acoustics, combined.device, posterior
    # Label the rows and the steps by segment: even segments are pauses, and odd ones are words.
    rows = np.diff(edges.ravel(), prepend=0, append=len(combined))
    steps = np.diff(boundaries[edges].round().astype(int).ravel(), prepend=0, append=acoustics.steps)
    of_row, of_step = (np.repeat(np.arange(len(sizes)), sizes) for sizes in (rows, steps))
    own = combined * (torch.from_numpy(of_row).to(device)[:, None] == torch.from_numpy(of_step).to(device))
    cues = acoustics.voice, acoustics.audible, acoustics.noisiness
    attention, voice, audible, noisiness = torch.stack([own.amax(0), *(cue[:-1] for cue in cues)]).cpu().numpy()
    # Weighting by voice means that a pause inside a word, as in a spelled-out code, does not change the word's score.
    attended, voiced, heard = (
        np.bincount(of_step, each, len(steps))[1::2] for each in (attention * voice, voice, audible)
    )
    features = word_features(
        log_probability=evidence.log_probabilities, attention=attended / (voiced + 1), voiced=voiced,
        rows=rows[1::2], spread=spread[edges].max(1), noisiness=noisiness[0],
    )  # fmt: skip
    return features, heard > 0, _unattended(attention, of_step)


def _timed_words(
    evidence: WindowEvidence, attention: Tensor, posterior: np.ndarray, offset: float
) -> tuple[list[ScoredWord], dict[str, np.ndarray]]:
    """Turn the boundaries' posterior [2, rows + 1] into scored words. The window starts at `offset` seconds."""
    spaces, boundaries = np.array(evidence.text.spaces), posterior[0]
    _close_gaps(spaces, boundaries)
    edges = np.stack([spaces[:-1] + 1, spaces[1:]], 1)
    features, placed, unattended = _measure(evidence, attention, edges, posterior)
    ends, noisiness = spaces[1:], float(features["noisiness"][0])
    boundaries[ends] += np.minimum(_MASKED_STEPS * noisiness, (boundaries[ends + 1] - boundaries[ends]) / 2)
    # Nobody says a character in under 20 ms. That limit is too sharp for the regression to learn, so it is added here.
    spoken = probability(features, calibration.SPOKEN) * placed * (np.exp(features["pace"]) / 2).clip(max=1) ** 2
    exact, noisy = probability(features, calibration.EXACT), noisiness > 0.5
    seconds, words = (offset + boundaries * STEP_SECONDS).round(3).tolist(), []
    columns = (column.tolist() for column in (edges, spoken, exact, placed))
    for (space, text), (first, after), confidence, is_exact, is_placed in zip(evidence.words, *columns, strict=True):
        own = char_tokens.word_tokens(evidence.encoding, text).letters
        starts = [seconds[first + at] for _, at in own]
        letters = tuple(map(Interval, (letter for letter, _ in own), starts, [*starts[1:], seconds[after]]))
        times = {"start": seconds[first], "end": seconds[after], "letters": letters}
        judged = {"confidence": confidence, "exact": is_exact, "placed": is_placed, "noisy": noisy}
        words.append(ScoredWord(text=text, **times, **judged, spaced=bool(space)))
    for at, (start, stop) in unattended.items():
        words[at] = replace(words[at], unattended=(offset + start * STEP_SECONDS, offset + stop * STEP_SECONDS))
    return words, features


def _solve(
    batch: Sequence[WindowEvidence], filtered: Sequence[Tensor], table: Sequence[Head], offsets: Sequence[float]
) -> list[Solution]:
    """Run DTW and forward-backward on each window's standardised attention [heads, rows, frames]."""
    heads, weights = (filtered[0].new_tensor(each) for each in (table, calibration.WEIGHTS))
    texts, sounds = [each.text for each in batch], [each.acoustics for each in batch]
    inputs = [(own, heads, each.text, each.acoustics.steps) for own, each in zip(filtered, batch, strict=True)]
    combined = list(itertools.starmap(combine_heads, inputs))
    paths = dtw(costs := list(map(cost_matrix, combined, texts, sounds)))
    lattices = list(map(lattice_around, map(row_starts, paths), combined, texts, sounds, itertools.repeat(weights)))
    posteriors = forward_backward.posterior_boundaries(lattices)
    found = map(_timed_words, batch, itertools.starmap(plain_attention, inputs), posteriors, offsets)
    return [Solution(cost, path, *each) for cost, path, each in zip(costs, paths, found, strict=True)]


def align_windows(
    batch: Sequence[WindowEvidence], table: Mapping[HeadIndex, Head], offsets: Sequence[float]
) -> list[Solution]:
    """Align a batch of windows that start at `offsets` seconds. `table` describes the heads."""
    return _solve(batch, [char_tokens.standardise(each.attention) for each in batch], list(table.values()), offsets)


class CharAligner(Aligner):
    # a character lasts about three frames, so any median filter would blur it
    WIDTH, STEP, rows = 1, STEPS_PER_COLUMN * STEP_SECONDS, slice(None)

    def __init__(
        self, model: Whisper, samples: Tensor, words: WordList, language: str | None, extra: Sequence[HeadIndex] = ()
    ) -> None:
        self._table = heads_for(model)
        self.heads = list(self._table)
        self.recorded_heads = sorted({*self.heads, *extra})
        with Recording(model, samples) as recording:
            forcer, acoustics = recording.prepare([recording.whole], language)
        (self._evidence,) = gather_evidence(forcer, [words], acoustics, self.recorded_heads)
        self.language, self.attention = forcer.language, self._evidence.attention

    def standardise(self, attention: Tensor) -> Tensor:
        return char_tokens.standardise(attention)

    def _describe(self, heads: Sequence[HeadIndex]) -> list[Head]:
        """Return the weights of the given heads.

        The fitted weights are valid only for the full set of heads, so any other selection is weighted equally.
        """
        if set(heads) == self._table.keys():
            return [self._table[name] for name in heads]
        usual = max(self._table.values(), key=lambda head: head.weight)
        return [uncalibrated(1 / len(heads), self._table.get(name, usual).lag) for name in heads]

    def solve(self, filtered: Tensor, heads: Sequence[HeadIndex]) -> tuple[Tensor, Tensor, list[Word]]:
        (found,) = _solve([self._evidence], [filtered], self._describe(heads), [0])
        return found.cost, found.path.cpu(), [word.final() for word in found.words]
