"""Rewrites every kind of 1-D convolution as one form, which is all that the kernels implement.

The form is a matrix product. Row r reads `taps` input samples, `dilation` apart, and gives `phases` output samples,
`interleave` apart. With (q, m) = divmod(r, interleave):

    y[(q · phases + p) · interleave + m, n] = Σₖ Σ꜀ matrix[p · N + n, k, c] · x[q · step + m + k · dilation − left, c]

An ordinary convolution has one phase. A transposed one has a phase for each step of its stride (the polyphase
decomposition). With few channels, several outputs share a row, which folds time into channels: the product gets wide
enough for tensor cores, and each input is loaded fewer times.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common import cdiv


class Geometry(NamedTuple):
    """The settings of a convolution that do not depend on its padding."""

    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    def channels(self, weight_shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the numbers of input and output channels of a weight in PyTorch's layout."""
        outer, inner, _ = weight_shape
        return (outer, inner * self.groups) if self.transposed else (inner * self.groups, outer)

    def has_kernel(self, weight_shape: tuple[int, ...]) -> bool:
        """Return whether the convolution is dense or depthwise. We have no kernel for other groupings."""
        return self.groups == 1 or self.channels(weight_shape) == (self.groups, self.groups)

    def output_length(self, length: int, width: int, padding: int, output_padding: int = 0) -> int:
        """Return the output's length for `length` inputs and `width` taps. `padding` is the sum of both sides.

        >>> Geometry(2).output_length(10, 4, 2), Geometry(2, transposed=True).output_length(5, 4, 2)
        (5, 10)
        """
        span = self.dilation * (width - 1) + 1
        if self.transposed:
            return (length - 1) * self.stride + span - padding + output_padding
        return (length + padding - span) // self.stride + 1


class PackedWeight(NamedTuple):
    """Holds a convolution's weight as the matrix of the formula in this module's docstring, with its sizes."""

    matrix: Tensor  # [phases · N, taps, C], or [taps, phases · N] if depthwise. A back end may change its layout
    in_channels: int
    out_channels: int
    taps: int
    step: int
    dilation: int
    phases: int = 1
    interleave: int = 1
    left: int = 0
    depthwise: bool = False
    tf32: bool = False
    library: bool = False  # whether oneDNN or cuDNN computes the product
    rounded_input: bool = False  # whether x is already TF32, so tensor cores can read it straight from shared memory
    remainders: bool = False  # whether the matrix goes on with what rounding to TF32 has lost, for float32's accuracy
    counters: Tensor | None = None  # int32 zeros, by which the programs that split a tile's sum find the last of them


def _polyphase(taps: Tensor, stride: int, dilation: int) -> Tensor:
    """Rearrange a transposed convolution's taps [N, K, C] as [stride · N, cdiv(K, stride), C]."""
    if dilation > 1:
        taps = F.pad(taps[:, :, None], (0, 0, 0, dilation - 1)).flatten(1, 2)[:, : 1 - dilation]
    if spare := -taps.shape[1] % stride:
        taps = F.pad(taps, (0, 0, 0, spare))
    # The copy keeps C outermost in memory, as it is in the weight. Transposing it here would cause cache misses.
    return taps.unflatten(1, (-1, stride)).flip(1).permute(3, 1, 2, 0).flatten(2).permute(2, 1, 0)


def _fold(taps: Tensor, phases: int) -> Tensor:
    """Rearrange taps [N, K, C] as the Toeplitz matrix [phases · N, K + phases − 1, C]."""
    padded = F.pad(taps, (0, 0, phases - 1, phases - 1))
    return padded.unfold(1, taps.shape[1] + phases - 1, 1).flip(1).permute(1, 0, 3, 2).flatten(0, 1)


def rearrange(weight: Tensor, geometry: Geometry, fold: int = 1) -> PackedWeight:
    """Convert a weight from PyTorch's layout. In a dense convolution of stride 1, `fold` outputs share a row."""
    stride, dilation, groups, transposed = geometry
    channels, depthwise = geometry.channels(weight.shape), groups > 1
    taps = weight.permute(1, 2, 0) if transposed and not depthwise else weight.mT
    if transposed:
        count = cdiv(dilation * (weight.shape[2] - 1) + 1, stride)
        packed = PackedWeight(_polyphase(taps, stride, dilation), *channels, count, 1, 1, stride, left=count - 1)
    elif fold > 1 and stride == 1 and not depthwise:
        count = weight.shape[2] + fold - 1
        packed = PackedWeight(_fold(taps, fold), *channels, count, fold * dilation, dilation, fold, dilation)
    else:
        packed = PackedWeight(taps, *channels, weight.shape[2], stride, dilation)
    if depthwise:
        return packed._replace(matrix=packed.matrix[:, :, 0].T.to(torch.float32).contiguous(), depthwise=True)
    return packed
