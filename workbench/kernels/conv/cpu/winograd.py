"""Winograd's minimal filtering F(3, 3), which gives three outputs of three taps with five products instead of nine.

With g the taps and d five inputs, the outputs are Aᵀ [(G g) ⊙ (Bᵀ d)]. This is Toom-Cook multiplication, transposed: G
and A evaluate a quadratic at five points, and B interpolates a quartic from them. A longer filter is cut into segments
of three taps. Each segment's inputs are the previous one's, a group of three later, and their products add up before
Aᵀ. So each point has an ordinary convolution, with a third of the taps at a third of the rate.

The points are close to evenly spaced on the projective line, which keeps the rounding error within 1.5 times eager
PyTorch's. The usual 0, ±1, 2 and ∞ give 1.4 times as much, and F(4, 4) about twice. Bᵀ and Aᵀ are exact in float32.
"""

import numpy as np
import torch
from torch import Tensor

from ..._common import cdiv
from .microkernel import constant_product

GROUP, POINTS = 3, 5
_FINITE = (3 / 8, -3 / 8, 11 / 8, -11 / 8)  # the last point is ∞, where a polynomial's value is its top coefficient
_OTHERS = [[other for other in _FINITE if other != point] for point in _FINITE]
_A = np.array([*([1, point, point**2] for point in _FINITE), [0, 0, 1]])
_G = _A / np.array([*map(np.polyval, map(np.poly, _OTHERS), _FINITE), 1])[:, None]
_BT = [*([*np.poly(others)[::-1], 0] for others in _OTHERS), np.poly(_FINITE)[::-1]]

transform_input, transform_output = constant_product(np.array(_BT).tolist()), constant_product(_A.T.tolist())


def transform_taps(panels: Tensor) -> Tensor:
    """Return the points' filters, one after another, for panels [P, K, values]: [P, 4 · ⌈K / 3⌉ + ⌊K / 3⌋, values].

    The filter at ∞ has each segment's third tap, so an incomplete segment adds nothing to it.
    """
    count, taps, values = panels.shape
    matrix = np.concatenate([np.kron(np.eye(cdiv(taps, GROUP)), row)[:, :taps] for row in _G])
    matrix = matrix[matrix.any(1)]
    filters = panels.new_empty(count, len(matrix), values)
    for panel, out in zip(panels, filters, strict=True):  # one at a time, so that the float64 values stay in the cache
        out.copy_(torch.from_numpy(matrix) @ panel.double())
    return filters
