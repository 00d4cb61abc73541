"""Winograd's minimal filtering F(3, 3), which gives three outputs of three taps with five products instead of nine.

With g the taps and d five inputs, the outputs are Aᵀ [(G g) ⊙ (Bᵀ d)]. This is Toom-Cook multiplication, transposed: G
and A evaluate a quadratic at five points, and B interpolates a quartic from them. A longer filter is cut into segments
of three taps. Each segment's inputs are the previous one's, a group of three later, and their products add up before
Aᵀ. So each point has an ordinary convolution, with a third of the taps at a third of the rate.

The points are close to evenly spaced on the projective line, and the rounding error is then about that of eager
PyTorch. The usual 0, ±1, 2 and ∞ give 1.4 times as much, and F(4, 4) at best twice. Bᵀ and Aᵀ are exact in float32.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .microkernel import constant_product

GROUP, POINTS = 3, 5
_FINITE = (3 / 8, -3 / 8, 11 / 8, -11 / 8)  # the last point is ∞, where a polynomial's value is its top coefficient
_OTHERS = [[other for other in _FINITE if other != point] for point in _FINITE]
_A = np.array([*([1, point, point**2] for point in _FINITE), [0, 0, 1]])
_G = _A / np.array([*map(np.polyval, map(np.poly, _OTHERS), _FINITE), 1])[:, None]
_BT = [*([*np.poly(others)[::-1], 0] for others in _OTHERS), np.poly(_FINITE)[::-1]]

transform_input, transform_output = constant_product(np.array(_BT).tolist()), constant_product(_A.T.tolist())


def transform_taps(taps: Tensor) -> Tensor:
    """Return the points' filters for taps [N, K, C], one after another: [N, 4 · ⌈K / 3⌉ + ⌊K / 3⌋, C].

    The filter at ∞ has each segment's third tap, so an incomplete segment adds nothing to it.
    """
    segments = F.pad(taps.double(), (0, 0, 0, -taps.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    finite = torch.einsum("pj,nsjc->npsc", torch.from_numpy(_G[:-1]), segments).float()
    return torch.cat([finite.flatten(1, 2), taps[:, GROUP - 1 :: GROUP]], 1)
