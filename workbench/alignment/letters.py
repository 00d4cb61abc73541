"""Our method: attention letter by letter, pauses as rows of their own, and a soft path that listens for edges."""

import itertools
from collections.abc import Sequence

import torch
import whisper
from torch import Tensor

from ..kernels.dtw import dtw
from . import calibration, soft, spelled
from .attention import HeadName
from .calibration import Head, Weights
from .confidence import confidence, plausibility
from .heads import heads_for
from .method import Method, entries
from .result import Word
from .sound import CELL, Sound, listen

_SHORTEST_GAP = 2  # cells; a shorter one is only doubt about a boundary
_FIGURE = 0.5  # a digit or sign is said for longer than it is attended to, so it outbids a pause wherever it is loud
_DETOUR = 3.0  # for each cell, or a whole word could slip down one column for nothing; twice for a letter in silence


def weighed(filtered: Tensor, weights: Tensor, lags: Tensor, cells: int) -> Tensor:
    """[rows, cells]: the heads' weighted sum."""
    return (spelled.on_cells(filtered, lags, cells) * weights[:, None, None]).sum(0)


def search(
    attended: Tensor, text: spelled.Spelled, sound: Sound, weights: Weights
) -> tuple[Tensor, Tensor, soft.Chain]:
    """Each cell's cost, the cheapest path, and the paths near it. A letter scores its attention, a space its quiet."""
    spaces = text.spaces
    level, above_noise = ((each[1:] + each[:-1]) / 2 for each in (sound.level, sound.above_noise))
    quiet = weights.pause + weights.pause_near_noise * ((8.5 - above_noise) / 3).sigmoid()
    quiet = quiet + weights.pause_faint * ((-37 - level) / 5).sigmoid()
    score = attended.clone()
    score[spaces] = quiet.to(score.device) + weights.pause_attention * attended[spaces]
    score[text.figures] += _FIGURE
    cost = _DETOUR - score + _DETOUR * ~sound.audible[1:].to(score.device)
    cost[spaces] = _DETOUR - score[spaces]
    path, score = dtw([cost])[0].cpu(), score.cpu()

    change, dip = sound.change.log1p() - 1.5, -sound.level.clamp(min=-40) / 15 - 1
    edge = weights.start_change_20 * change[0] + weights.start_change_40 * change[1] + weights.start_dip * dip
    before = attended[spaces[:-1]].cpu()
    bonus = torch.zeros(len(score) + 1, sound.cells + 1)
    bonus[[row + 1 for row in spaces[:-1]]] = edge + weights.start_attention * torch.cat([before, before[:, -1:]], 1)

    tolls = torch.zeros(len(score), 2)
    tolls[:, 1] = weights.skip_toll
    tolls[spaces] = 0
    tolls[spaces[1:-1], 0] = weights.pause_toll
    return cost, path, soft.chain(score, bonus, tolls, entries(path))


def spans(boundaries: Tensor, spaces: list[int]) -> list[tuple[float, float]]:
    """Each word's start and end, in cells."""
    at = boundaries.tolist()
    for row in spaces[1:-1]:
        if at[row + 1] - at[row] < _SHORTEST_GAP:
            at[row] = at[row + 1] = (at[row] + at[row + 1]) / 2
    return [(at[before + 1], at[after]) for before, after in itertools.pairwise(spaces)]


class Letters(Method):
    WIDTH, STEP, rows = 1, CELL, slice(None)  # a letter lasts about three frames, so any median blurs it

    def __init__(
        self,
        model: whisper.Whisper,
        samples: Tensor,
        words: Sequence[tuple[str, str]],
        language: str | None,
        also: Sequence[HeadName] = (),
    ) -> None:
        reader = spelled.reader_for(model, samples, language)
        self.language, self.texts, self.sound = reader.language, [word for _, word in words], listen(samples)
        self.spelled, self._table = spelled.spell(reader, self.texts), heads_for(model)
        self.heads = list(self._table)
        self.kept = sorted({*self.heads, *also})
        self.attention = spelled.attend(reader, self.texts, self.spelled, self.kept)
        self._plausibility = plausibility(reader, words)

    def standardise(self, attention: Tensor) -> Tensor:
        return spelled.standardise(attention)

    def _weights_and_lags(self, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor]:
        """A head that is not in the table gets the mean of each. Any choice of heads weighs as much as the table."""
        table = torch.tensor(list(self._table.values()))
        usual = Head(*table.mean(0).tolist())
        weights, lags = torch.tensor([self._table.get(name, usual) for name in heads]).T
        device = self.attention.device
        return (weights * (table[:, 0].sum() / weights.sum())).to(device), lags.to(device)

    def solve(self, filtered: Tensor, heads: Sequence[HeadName]) -> tuple[Tensor, Tensor, list[Word]]:
        spaces = self.spelled.spaces
        attended = weighed(filtered, *self._weights_and_lags(heads), self.sound.cells)
        cost, path, chain = search(attended, self.spelled, self.sound, calibration.WEIGHTS)
        words, attended = [], attended.cpu()
        for index, (start, end) in enumerate(spans(soft.boundaries(chain), spaces)):
            cells = slice(round(start), round(end))
            letters = attended[spaces[index] + 1 : spaces[index + 1], cells]
            placed = letters.numel() > 0 and bool(self.sound.audible[cells].any())
            sure = confidence(self._plausibility[index], letters, self.sound.above_noise[cells]) if placed else 0.0
            start, end = round(start * CELL, 3), round(end * CELL, 3)
            words.append(Word(text=self.texts[index], start=start, end=end, confidence=round(sure, 4), placed=placed))
        return cost, path, words
