"""The channels-last alias-free Snake in Numba.

A tile is a range of time steps with all their channels, treated as one flat array so that the loops vectorise even with
few channels. Consecutive samples of one channel are `channels` items apart.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.layout import empty_channels_last
from ..._common.numba_utils import flat_view, jit, parallel_for
from ..cpu import alias_free_tile, channel_parameters, settings_of, tile_buffers, unpack
from ..cpu_filters import copy_sample
from ..variant import Variant


@jit
def _alias_free(
    first: int, last: int, tile: int, channels: int, length: int, log: bool, geometry: Any,
    x: np.ndarray, y: np.ndarray, alpha: np.ndarray, beta: np.ndarray, up: np.ndarray, down: np.ndarray,
) -> None:  # fmt: skip
    buffers = tile_buffers(tile, channels, geometry)
    samples = tile + (len(down) - 1) // unpack(geometry)[0] + cdiv(32, channels)
    alpha_over_pi, gain = np.empty(samples * channels, f32), np.empty(samples * channels, f32)
    for channel in range(channels):
        alpha_over_pi[channel], gain[channel] = channel_parameters(alpha, beta, channel, log)
    for each in (alpha_over_pi, gain):
        for sample in range(1, samples):
            copy_sample(each, 0, sample * channels, channels)

    for index in range(first, last):
        batch, part = divmod(index, cdiv(length, tile))
        rows = slice(batch * length * channels, (batch + 1) * length * channels)
        out = y[rows][part * tile * channels : (part + 1) * tile * channels]
        alias_free_tile(x[rows], part * tile, out, channels, geometry, up, down, buffers, alpha_over_pi, gain)


def run(x: Tensor, parameters: tuple[Tensor, ...], variant: Variant, lengths: None, to_tf32: bool) -> Tensor:
    assert (lengths, to_tf32) == (None, False), "only the Triton kernel masks rows and rounds to TF32"
    y = empty_channels_last(x.shape, x)
    batch, channels, length = x.shape
    tile, arrays = max(4096 // channels, 32), map(flat_view, (x, y, *map(Tensor.float, parameters)))
    arguments = (tile, channels, length, *settings_of(variant, parameters), *arrays)
    parallel_for("alias_free_snake", _alias_free, batch * cdiv(length, tile), x.numel(), *arguments, openmp=True)
    return y
