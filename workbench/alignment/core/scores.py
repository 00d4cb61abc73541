"""Combines attention and acoustic cues into a score for every character, and every pause, at every step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import forward_backward
from .acoustic_features import AcousticFeatures
from .calibration import Weights
from .char_tokens import CharTokens, resample_to_steps

# DTW decides which sound a word belongs to. It uses these fixed pause scores, which penalise speech that no word
# covers. The fitted weights only refine the boundaries, in a band around the DTW path.
_PAUSE_IN_VOICE, _PAUSE_UNVOICED, _PAUSE_QUIET = -0.15, 0.8, 0.1
# Added to every cell of the path, or a whole word could pass through one column at no cost. It is doubled for a
# character in digital silence.
_CELL_COST = 3.0
STEPS_PER_COLUMN = 2  # in DTW's matrix. With finer columns, words that were never said could be squeezed in for free
_NEAR, _FAR = 20, 50  # distances from the nearest speech, in steps
# A pause between sentences gains this for each step that is _NEAR to _FAR from speech. That makes DTW put the long
# pause at the sentence break, and keeps a short word with its own sentence.
_SENTENCE_PAUSE_BONUS = 0.05
_DIGIT_BONUS = 0.5  # digits and symbols take longer to say than their attention lasts, so they must outscore a pause
_SPELLING_PENALTY = 0.1  # per step of a pause inside a spelled-out code, so that a pause beside the code is preferred
_PLAIN_HEADS = 3  # the confidence is computed from this many heads, those with the largest weights
_SHARED = 0.8  # the interpolation weight with which the repetitions of a phrase share their attention
_REPEAT_GAIN = 0.3  # the attention of a phrase that is said n times is multiplied by (n / 2) ** this


def combine_heads(filtered: Tensor, table: Tensor, text: CharTokens, steps: int) -> Tensor:
    """Return the weighted sum [rows, steps] of `filtered` [heads, rows, frames]. `table` [heads, 4] has each `Head`."""
    rows = F.pad(filtered, (0, 0, 1, 1))
    taps = table[:, :3, None, None]
    tapped = (taps[:, 1] * filtered).addcmul_(taps[:, 0], rows[:, :-2]).addcmul_(taps[:, 2], rows[:, 2:])
    return _share_repeats(resample_to_steps(tapped, table[:, 3], steps), text)


def plain_attention(filtered: Tensor, table: Tensor, text: CharTokens, steps: int) -> Tensor:
    """Return a sum [rows, steps] of the strongest heads, with no negative weights.

    Its boundaries are blurrier than those of `combine_heads`, but it tells true text from false better.
    """
    weights = table[:, 1].clamp(min=0).square()
    best = weights.topk(min(len(weights), _PLAIN_HEADS)).indices
    weighted = filtered[best] * (weights[best] / weights[best].sum())[:, None, None]
    return _share_repeats(resample_to_steps(weighted, table[best, 3], steps), text)


def _share_repeats(combined: Tensor, text: CharTokens) -> Tensor:
    """Let each repetition of a phrase attend to all of them. Whisper loses count, so DTW then does the counting."""
    if not text.same_as:
        return combined
    first = torch.tensor(text.same_as, device=combined.device)
    peaks = combined.scatter_reduce(0, first[:, None].expand_as(combined), combined, "amax")
    gain = (torch.bincount(first)[first] / 2).clamp(min=1) ** _REPEAT_GAIN  # the softmax is split between repeats
    return combined.lerp(peaks[first], _SHARED) * gain[:, None]


def _with_pauses(score: Tensor, pause: Tensor, text: CharTokens, unvoiced: Tensor) -> Tensor:
    """Return `score` [rows, steps] with `pause` [spaces, steps] in the spaces' rows, and digits and codes adjusted."""
    score = score.index_copy(0, torch.tensor(text.spaces, device=score.device), pause)
    if text.digits:
        score[text.digits] += _DIGIT_BONUS * (1 - unvoiced)
    if text.spelled:
        score[text.spelled] = score[text.spelled].maximum(pause.amin(0) - _SPELLING_PENALTY)
    return score


def cost_matrix(combined: Tensor, text: CharTokens, acoustics: AcousticFeatures) -> Tensor:
    """Return DTW's cost matrix [rows, steps / 2]. Characters are cheap where they attend, and spaces in silence."""
    unvoiced, near_noise, faint = acoustics.pause_cues
    pause = _PAUSE_IN_VOICE + (_PAUSE_UNVOICED - _PAUSE_IN_VOICE) * unvoiced
    pause = pause + _PAUSE_QUIET * (near_noise * (1 - acoustics.noisiness[1:]) + faint)
    near, far = (F.max_pool1d((unvoiced[None] < 0.5).float(), 2 * reach + 1, 1, reach) for reach in (_NEAR, _FAR))
    sentence_breaks = combined.new_tensor([[at in text.sentence_breaks] for at in text.spaces])
    pause = pause + _SENTENCE_PAUSE_BONUS * sentence_breaks * (far - near)
    cost = _CELL_COST - _with_pauses(combined - _CELL_COST * ~acoustics.audible[1:], pause, text, unvoiced)
    return F.avg_pool1d(cost, STEPS_PER_COLUMN, ceil_mode=True)


def lattice_around(
    path_starts: Tensor, combined: Tensor, text: CharTokens, acoustics: AcousticFeatures, both: Tensor
) -> forward_backward.Lattice:
    """Return the forward-backward lattice around a DTW path.

    `both` [2, weights] has the clean and the noisy weights.
    """
    weights = Weights(*both[0].lerp(both[1], acoustics.noisiness[0]))
    spaces, combined = torch.tensor(text.spaces, device=combined.device), weights.attention * combined
    unvoiced, near_noise, faint = acoustics.pause_cues
    pause = weights.pause + weights.pause_unvoiced * unvoiced + weights.pause_near_noise * near_noise
    pause = pause + weights.pause_faint * faint + weights.pause_attention * combined[spaces]
    score = _with_pauses(combined, pause, text, unvoiced)

    change, dip = acoustics.change.log1p() - 1.5, -acoustics.level.clamp(min=-40) / 15 - 1
    edge = weights.start_change_20 * change[0] + weights.start_change_40 * change[1] + weights.start_dip * dip
    edge, before = edge + weights.start_novelty * acoustics.novelty, combined[spaces[:-1]]
    bonus = score.new_zeros(len(score) + 1, acoustics.steps + 1)
    bonus[spaces[:-1] + 1] = edge + weights.start_attention * torch.cat([before, before[:, -1:]], 1)

    penalties = torch.stack([torch.zeros_like(weights.skip_penalty), weights.skip_penalty]).repeat(len(score), 1)
    penalties[spaces] = 0
    penalties[spaces[1:-1], 0] = weights.pause_penalty
    return forward_backward.make_lattice(score, bonus, penalties, STEPS_PER_COLUMN * path_starts)
