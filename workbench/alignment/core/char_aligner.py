"""Our forced aligner: character-level cross-attention, explicit pauses, DTW, then forward-backward."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from whisper import Whisper

from ...io.text import WordList
from ...io.word import Word
from ...kernels.dtw import dtw
from . import calibration, char_tokens, forward_backward
from .acoustic_features import STEP_SECONDS, AcousticFeatures
from .aligner import Aligner, row_starts
from .calibration import Head, Weights
from .confidence import confidence, mean_log_probabilities
from .cross_attention import HeadIndex, TeacherForcer
from .heads import heads_for
from .recording import Recording

_MIN_GAP = 2  # steps. A shorter gap between words is only uncertainty about their boundary
_NEAR, _FAR = 20, 50  # distances from speech, in steps
# Per step of a pause between sentences, between _NEAR and _FAR. It keeps a short word with its own sentence.
_SENTENCE_PAUSE_BONUS = 0.05
_DIGIT_BONUS = 0.5  # digits and symbols take longer to say than their attention lasts, so they must outscore a pause
# Added to every cell of the path, or a whole word could pass through one column at no cost. It is doubled for a
# character in digital silence.
_CELL_COST = 3.0


class WindowEvidence(NamedTuple):
    """What the model and the signal say about one text in one window."""

    words: WordList
    text: char_tokens.CharTokens
    acoustics: AcousticFeatures
    attention: Tensor  # [heads, rows, frames]
    log_probabilities: np.ndarray  # [words]


def gather_evidence(
    forcer: TeacherForcer, texts: Sequence[WordList], acoustics: Sequence[AcousticFeatures], heads: Sequence[HeadIndex]
) -> list[WindowEvidence]:
    attention, log_probs = char_tokens.char_attention(forcer, texts, heads), mean_log_probabilities(forcer, texts)
    parts = zip(texts, attention, acoustics, log_probs, strict=True)
    return [WindowEvidence(words, text, sound, each, scores) for words, (text, each), sound, scores in parts]


def combine_heads(filtered: Tensor, weights: Tensor, lags: Tensor, steps: int) -> Tensor:
    """The weighted sum of the heads, as [rows, steps]."""
    return char_tokens.resample_to_steps(filtered * weights[:, None, None], lags, steps).sum(0)


def _cost(
    combined: Tensor, text: char_tokens.CharTokens, acoustics: AcousticFeatures, weights: Weights
) -> tuple[Tensor, Tensor, Tensor]:
    """The score and DTW cost matrices, and the rows of spaces. Characters score by attention, spaces by silence."""
    spaces = torch.tensor(text.spaces, device=combined.device)
    level, above_noise = ((each[1:] + each[:-1]) / 2 for each in (acoustics.level, acoustics.above_noise))
    quiet = weights.pause + weights.pause_near_noise * ((8.5 - above_noise) / 3).sigmoid()
    quiet = quiet + weights.pause_faint * ((-37 - level) / 5).sigmoid()
    # Far from speech, ignore the spaces' attention. Otherwise the space with the most diffuse attention would win every
    # long pause.
    is_speech = acoustics.is_speech[None, 1:].float()
    near, far = (F.max_pool1d(is_speech, 2 * reach + 1, 1, reach) for reach in (_NEAR, _FAR))
    sentence_breaks = _SENTENCE_PAUSE_BONUS * combined.new_tensor([[at in text.sentence_breaks] for at in text.spaces])
    paused = quiet + weights.pause_attention * near * combined[spaces] + sentence_breaks * (far - near)
    score = combined.index_copy(0, spaces, paused)
    if text.digits:
        score[text.digits] += _DIGIT_BONUS
    cost = _CELL_COST - score + _CELL_COST * ~acoustics.audible[1:]
    return score, cost.index_copy_(0, spaces, _CELL_COST - paused), spaces


def _lattice(
    combined: Tensor, score: Tensor, spaces: Tensor, acoustics: AcousticFeatures, weights: Weights, path: Tensor
) -> forward_backward.Lattice:
    change, dip = acoustics.change.log1p() - 1.5, -acoustics.level.clamp(min=-40) / 15 - 1
    edge = weights.start_change_20 * change[0] + weights.start_change_40 * change[1] + weights.start_dip * dip
    before = combined[spaces[:-1]]
    bonus = score.new_zeros(len(score) + 1, acoustics.steps + 1)
    bonus[spaces[:-1] + 1] = edge + weights.start_attention * torch.cat([before, before[:, -1:]], 1)

    penalties, rows = torch.zeros(len(score), 2), spaces.cpu()
    penalties[:, 1] = weights.skip_penalty
    penalties[rows] = 0
    penalties[rows[1:-1], 0] = weights.pause_penalty
    return forward_backward.make_lattice(score, bonus, penalties, row_starts(path))


def search_paths(
    windows: Sequence[tuple[Tensor, char_tokens.CharTokens, AcousticFeatures]], weights: Weights
) -> list[tuple[Tensor, Tensor, forward_backward.Lattice]]:
    """For each window: the cost matrix, its DTW path, and the lattice around that path."""
    costs = [_cost(*window, weights) for window in windows]
    paths = dtw([cost for _, cost, _ in costs])
    return [
        (cost, path, _lattice(combined, score, spaces, acoustics, weights, path))
        for (combined, _, acoustics), (score, cost, spaces), path in zip(windows, costs, paths, strict=True)
    ]


def word_times(spaces: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """[words, 2]: each word's start and end, in steps."""
    gapless = spaces[1:-1][boundaries[spaces[1:-1] + 1] - boundaries[spaces[1:-1]] < _MIN_GAP]
    boundaries[gapless] = boundaries[gapless + 1] = (boundaries[gapless] + boundaries[gapless + 1]) / 2
    return np.stack([boundaries[spaces[:-1] + 1], boundaries[spaces[1:]]], 1)


def word_statistics(evidence: WindowEvidence, combined: Tensor, times: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each word: its mean attention, its steps per character, its peak level, and whether it is audible."""
    spaces, acoustics = np.array(evidence.text.spaces), evidence.acoustics

    # Label the rows and the steps by segment: even segments are pauses, and odd ones are words.
    rows = np.diff([*np.stack([spaces, spaces + 1], 1).ravel()])
    steps = np.diff(times.round().astype(int).ravel(), prepend=0, append=acoustics.steps)
    of_row, of_step = (np.repeat(np.arange(len(sizes)), sizes) for sizes in (rows, steps))
    own = torch.from_numpy(of_row).to(combined.device)[:, None] == torch.from_numpy(of_step).to(combined.device)
    measures = torch.stack([(combined * own).amax(0), acoustics.audible[:-1], acoustics.above_noise[:-1]]).cpu().numpy()
    attention, audible = (np.bincount(of_step, each, len(steps))[1::2] for each in measures[:2])
    peaks = np.full(len(steps), -np.inf)
    np.maximum.at(peaks, of_step, measures[2])
    return attention / steps[1::2].clip(1), steps[1::2] / rows[1::2], peaks[1::2], audible > 0


def _timed_words(evidence: WindowEvidence, combined: Tensor, boundaries: np.ndarray, offset: float) -> list[Word]:
    times = word_times(np.array(evidence.text.spaces), boundaries)
    attention, steps_per_char, peaks, placed = word_statistics(evidence, combined, times)
    scores = confidence(evidence.log_probabilities, attention, steps_per_char, peaks) * placed
    columns = (column.tolist() for column in (*(offset + times * STEP_SECONDS).round(3).T, scores.round(3), placed))
    return [
        Word(text=text, start=start, end=end, confidence=score, placed=is_placed, spaced=bool(space))
        for (space, text), start, end, score, is_placed in zip(evidence.words, *columns, strict=True)
    ]


def _solve(
    batch: Sequence[WindowEvidence], combined: Sequence[Tensor], offsets: Sequence[float]
) -> list[tuple[Tensor, Tensor, list[Word]]]:
    windows = [(attention, each.text, each.acoustics) for attention, each in zip(combined, batch, strict=True)]
    costs, paths, lattices = zip(*search_paths(windows, calibration.WEIGHTS), strict=True)
    words = map(_timed_words, batch, combined, forward_backward.posterior_medians(lattices), offsets)
    return list(zip(costs, paths, words, strict=True))


def align_windows(
    batch: Sequence[WindowEvidence], table: Mapping[HeadIndex, Head], offsets: Sequence[float]
) -> list[list[Word]]:
    """The timed words of a batch of windows that start at `offsets` seconds. `table` describes the heads."""
    weights, lags = batch[0].attention.new_tensor(list(table.values())).T
    combined = [
        combine_heads(char_tokens.standardise(each.attention), weights, lags, each.acoustics.steps) for each in batch
    ]
    return [words for _, _, words in _solve(batch, combined, offsets)]


class CharAligner(Aligner):
    # a character lasts about three frames, so any median filter would blur it
    WIDTH, STEP, rows = 1, STEP_SECONDS, slice(None)

    def __init__(
        self, model: Whisper, samples: Tensor, words: WordList, language: str | None, extra: Sequence[HeadIndex] = ()
    ) -> None:
        self._table = heads_for(model)
        self.heads = list(self._table)
        self.recorded_heads = sorted({*self.heads, *extra})
        with Recording(model, samples) as recording:
            forcer = recording.teacher_forcer([recording.whole], language)
            acoustics = recording.acoustic_features([recording.whole])
        (self._evidence,) = gather_evidence(forcer, [words], acoustics, self.recorded_heads)
        self.language, self.attention = forcer.language, self._evidence.attention

    def standardise(self, attention: Tensor) -> Tensor:
        return char_tokens.standardise(attention)

    def _weights_and_lags(self, heads: Sequence[HeadIndex]) -> tuple[Tensor, Tensor]:
        """A head that is not in the table gets the table's means. The weights are scaled to the table's total."""
        table = torch.tensor(list(self._table.values()))
        usual = Head(*table.mean(0).tolist())
        weights, lags = torch.tensor([self._table.get(name, usual) for name in heads]).T
        device = self.attention.device
        return (weights * (table[:, 0].sum() / weights.sum())).to(device), lags.to(device)

    def solve(self, filtered: Tensor, heads: Sequence[HeadIndex]) -> tuple[Tensor, Tensor, list[Word]]:
        combined = combine_heads(filtered, *self._weights_and_lags(heads), self._evidence.acoustics.steps)
        ((cost, path, words),) = _solve([self._evidence], [combined], [0])
        return cost, path.cpu(), words
