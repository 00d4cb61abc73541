"""Describes one member of the Snake family, and where its two filters lie along the signal.

With R the ratio, and u the signal at R times the sample rate, the alias-free form is:

    u[n] = R Σᵢ up[n + up_shift − R i] x[i]          y[t] = Σₖ down[k] snake(u[R t + k − down_shift])

Beyond their ends, x and u repeat their edge samples. BigVGAN has R = 2, filters of 12 taps, and shifts of 5.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import reference

RATIOS, TAPS, CAUSAL = (2, 4), range(4, 33, 2), (False, True, "down")


class Geometry(NamedTuple):
    """Holds the integers of the formula above."""

    ratio: int
    up_taps: int
    down_taps: int
    up_shift: int
    down_shift: int
    replicate: bool  # if not, x is zero beyond its ends: BigVGAN does not pad for fewer than 2 R taps

    @property
    def halo(self) -> tuple[int, int]:
        """The numbers of inputs before t and after t on which y[t] depends."""
        lag = self.down_shift - self.up_shift
        return (self.up_taps - 1 + lag) // self.ratio, (self.down_taps - 1 - lag) // self.ratio


class Variant(NamedTuple):
    """Holds the arguments of a Snake activation that are not tensors. Plain Snake has only the first."""

    log_scale: bool
    ratio: int = 2
    causal: bool | str = False

    def geometry(self, parameters: Sequence[Tensor | None]) -> Any:
        """Return the Geometry for (α, β, up, down), where None is the default filter. For (α, β), return None."""
        if len(parameters) == 2:
            return None
        default = len(reference.DEFAULT_FILTERS[self.ratio])
        up, down = (default if each is None else each.numel() for each in parameters[2:])
        return _geometry(self.ratio, self.causal, up, down)


@functools.cache
def _geometry(ratio: int, causal: bool | str, up_taps: int, down_taps: int) -> Geometry:
    left, _, cropped = reference.upsample_padding(up_taps, ratio, causal)
    down_shift, _ = reference.downsample_padding(down_taps, causal)
    return Geometry(ratio, up_taps, down_taps, cropped - ratio * left, down_shift, left > 0)
