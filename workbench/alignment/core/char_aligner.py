"""Our method: attention letter by letter, pauses as rows of their own, and a soft path that listens for edges."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import whisper
from torch import Tensor

from ...io.text import Script
from ...io.word import Word
from ...kernels.dtw import dtw
from . import calibration, char_tokens, forward_backward
from .acoustic_features import CELL, Sound
from .aligner import Method, entries
from .calibration import Head, Weights
from .confidence import confidence, plausibility
from .cross_attention import HeadName, Reader
from .heads import heads_for
from .recording import Recording

_SHORTEST_GAP = 2  # cells; a shorter one is only doubt about a boundary
_NEAR, _FAR = 20, 50  # cells from a loud one
_FULL_STOP = 0.05  # for each cell of a pause between those, or a short word might cross to the wrong sentence
_FIGURE = 0.5  # a digit or sign is said for longer than it is attended to, so it outbids a pause wherever it is loud
_DETOUR = 3.0  # for each cell, or a whole word could slip down one column for nothing; twice for a letter in silence


class Reading(NamedTuple):
    """What the model and the signal say of one script in one window."""

    script: Script
    text: char_tokens.Spelled
    sound: Sound
    attention: Tensor
    plausibility: np.ndarray


def read(
    reader: Reader, scripts: Sequence[Script], sounds: Sequence[Sound], heads: Sequence[HeadName]
) -> list[Reading]:
    parts = zip(scripts, char_tokens.attend(reader, scripts, heads), sounds, plausibility(reader, scripts), strict=True)
    return [Reading(script, text, sound, attention, plausible) for script, (text, attention), sound, plausible in parts]


def weighed(filtered: Tensor, weights: Tensor, lags: Tensor, cells: int) -> Tensor:
    """[rows, cells]: the heads' weighted sum."""
    return char_tokens.on_cells(filtered * weights[:, None, None], lags, cells).sum(0)


def _cost(attended: Tensor, text: char_tokens.Spelled, sound: Sound, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's score and cost, and the rows of spaces. A letter scores its attention, and a space its quiet."""
    spaces = torch.tensor(text.spaces, device=attended.device)
    level, above_noise = ((each[1:] + each[:-1]) / 2 for each in (sound.level, sound.above_noise))
    quiet = weights.pause + weights.pause_near_noise * ((8.5 - above_noise) / 3).sigmoid()
    quiet = quiet + weights.pause_faint * ((-37 - level) / 5).sigmoid()
    # Deep in a pause no space's attention counts, or the one with the vaguest would gain from every cell of it.
    near, far = (F.max_pool1d(sound.loud[None, 1:].float(), 2 * reach + 1, 1, reach) for reach in (_NEAR, _FAR))
    stops = attended.new_tensor([[_FULL_STOP * (row in text.stops)] for row in text.spaces])
    paused = quiet + weights.pause_attention * near * attended[spaces] + stops * (far - near)
    score = attended.index_copy(0, spaces, paused)
    if text.figures:
        score[text.figures] += _FIGURE
    return score, (_DETOUR - score + _DETOUR * ~sound.audible[1:]).index_copy_(0, spaces, _DETOUR - paused), spaces


def _chain(
    attended: Tensor, score: Tensor, spaces: Tensor, sound: Sound, weights: Weights, path: Tensor
) -> forward_backward.Chain:
    change, dip = sound.change.log1p() - 1.5, -sound.level.clamp(min=-40) / 15 - 1
    edge = weights.start_change_20 * change[0] + weights.start_change_40 * change[1] + weights.start_dip * dip
    before = attended[spaces[:-1]]
    bonus = score.new_zeros(len(score) + 1, sound.cells + 1)
    bonus[spaces[:-1] + 1] = edge + weights.start_attention * torch.cat([before, before[:, -1:]], 1)

    tolls, rows = torch.zeros(len(score), 2), spaces.cpu()
    tolls[:, 1] = weights.skip_toll
    tolls[rows] = 0
    tolls[rows[1:-1], 0] = weights.pause_toll
    return forward_backward.chain(score, bonus, tolls, entries(path))


def search(
    windows: Sequence[tuple[Tensor, char_tokens.Spelled, Sound]], weights: Weights
) -> list[tuple[Tensor, Tensor, forward_backward.Chain]]:
    """For each window's attention: each cell's cost, the cheapest path, and the paths near it."""
    costs = [_cost(*window, weights) for window in windows]
    paths = dtw([cost for _, cost, _ in costs])
    return [
        (cost, path, _chain(attended, score, spaces, sound, weights, path))
        for (attended, _, sound), (score, cost, spaces), path in zip(windows, costs, paths, strict=True)
    ]


def _words(reading: Reading, attended: Tensor, boundaries: np.ndarray, offset: float) -> list[Word]:
    spaces, sound = np.array(reading.text.spaces), reading.sound
    joined = spaces[1:-1][boundaries[spaces[1:-1] + 1] - boundaries[spaces[1:-1]] < _SHORTEST_GAP]
    boundaries[joined] = boundaries[joined + 1] = (boundaries[joined] + boundaries[joined + 1]) / 2
    times = np.stack([boundaries[spaces[:-1] + 1], boundaries[spaces[1:]]], 1)

    # Even parts are pauses, and odd ones words: among the rows, and among the cells.
    rows = np.diff([*np.stack([spaces, spaces + 1], 1).ravel()])
    cells = np.diff(times.round().astype(int).ravel(), prepend=0, append=sound.cells)
    row_parts, parts = (np.repeat(np.arange(len(sizes)), sizes) for sizes in (rows, cells))
    own = torch.from_numpy(row_parts).to(attended.device)[:, None] == torch.from_numpy(parts).to(attended.device)
    measures = torch.stack([(attended * own).amax(0), sound.audible[:-1], sound.above_noise[:-1]]).cpu().numpy()
    attention, audible = (np.bincount(parts, each, len(cells))[1::2] for each in measures[:2])
    peaks = np.full(len(cells), -np.inf)
    np.maximum.at(peaks, parts, measures[2])
    rows, cells = rows[1::2], cells[1::2]
    sure = confidence(reading.plausibility, attention / cells.clip(1), cells / rows, peaks[1::2]) * (audible > 0)
    columns = (*(offset + times * CELL).round(3).T, sure.round(3), audible > 0)
    return [
        Word(text=text, start=start, end=end, confidence=sure, placed=placed, spaced=bool(space))
        for (space, text), start, end, sure, placed in zip(reading.script, *(c.tolist() for c in columns), strict=True)
    ]


def _solve(
    readings: Sequence[Reading], attended: Sequence[Tensor], offsets: Sequence[float]
) -> list[tuple[Tensor, Tensor, list[Word]]]:
    windows = [(seen, each.text, each.sound) for seen, each in zip(attended, readings, strict=True)]
    costs, paths, chains = zip(*search(windows, calibration.WEIGHTS), strict=True)
    words = map(_words, readings, attended, forward_backward.boundaries(chains), offsets)
    return list(zip(costs, paths, words, strict=True))


def place(readings: Sequence[Reading], table: Mapping[HeadName, Head], offsets: Sequence[float]) -> list[list[Word]]:
    """The words of a batch of windows, which start at `offsets` seconds and were read with the heads of `table`."""
    weights, lags = readings[0].attention.new_tensor(list(table.values())).T
    attended = [weighed(char_tokens.standardise(each.attention), weights, lags, each.sound.cells) for each in readings]
    return [words for _, _, words in _solve(readings, attended, offsets)]


class Letters(Method):
    WIDTH, STEP, rows = 1, CELL, slice(None)  # a letter lasts about three frames, so any median blurs it

    def __init__(
        self,
        model: whisper.Whisper,
        samples: Tensor,
        words: Script,
        language: str | None,
        also: Sequence[HeadName] = (),
    ) -> None:
        self._table = heads_for(model)
        self.heads = list(self._table)
        self.kept = sorted({*self.heads, *also})
        with Recording(model, samples) as recording:
            reader = recording.reader([recording.whole], language)
            (self._reading,) = read(reader, [words], recording.sounds([recording.whole]), self.kept)
        self.language, self.attention = reader.language, self._reading.attention

    def standardise(self, attention: Tensor) -> Tensor:
        return char_tokens.standardise(attention)

    def _weights_and_lags(self, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor]:
        """A head that is not in the table gets the mean of each. Any choice of heads weighs as much as the table."""
        table = torch.tensor(list(self._table.values()))
        usual = Head(*table.mean(0).tolist())
        weights, lags = torch.tensor([self._table.get(name, usual) for name in heads]).T
        device = self.attention.device
        return (weights * (table[:, 0].sum() / weights.sum())).to(device), lags.to(device)

    def solve(self, filtered: Tensor, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor, list[Word]]:
        attended = weighed(filtered, *self._weights_and_lags(heads), self._reading.sound.cells)
        ((cost, path, words),) = _solve([self._reading], [attended], [0])
        return cost, path.cpu(), words
