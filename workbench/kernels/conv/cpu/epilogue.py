"""The epilogue and the depthwise convolution in Numba.

The loops treat a chunk of time steps × channels as one flat array, so they vectorise even with few channels.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from torch import Tensor

from ..._common import cdiv
from ..._common.numba_utils import bits_to_float, flat_view, jit, load, parallel_for, store
from ...snake.cpu import activate
from ...snake.cpu_filters import load_as_float32
from ..op import MAX_RESIDUALS, Epilogue
from ..reference import ACTIVATIONS, EXPM1

E0, E1, E2, E3, E4, E5, E6 = map(f32, EXPM1)
SNAKE, RELU, LEAKY_RELU, ELU, SILU, TANH, GELU = range(1, len(ACTIVATIONS))
CHUNK = 2048  # values per pass of the epilogue, chosen so that they and the per-channel vectors fit the L1 cache
_ABSENT = np.empty(0, f32)
Arrays = tuple[np.ndarray, ...]


@jit
def exponential(u: Any) -> tuple[Any, Any]:
    """Return eᵘ and eᵘ − 1, for u ≤ 0. Unlike libm's exp, this vectorises."""
    u = f32(-87) if u < f32(-87) else u
    n = np.rint(u * f32(1.4426950408889634))
    r = u - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2, in two parts
    power = bits_to_float(np.int32((np.int32(n if n == n else f32(0)) + 127) << 23))
    small = r * (E0 + r * (E1 + r * (E2 + r * (E3 + r * (E4 + r * (E5 + r * E6))))))
    return power * small + power, power * small + (power - f32(1))


@jit
def _activate(
    v: np.ndarray, activation: int, slope: Any, alpha_over_pi: np.ndarray, gain: np.ndarray, out: np.ndarray
) -> None:
    if activation == SNAKE:
        for i in range(len(out)):
            store(out, i, activate(v[i], alpha_over_pi[i], gain[i]))
    elif activation == RELU:
        for i in range(len(out)):
            store(out, i, f32(0) if v[i] < 0 else v[i])
    elif activation == LEAKY_RELU:
        for i in range(len(out)):
            store(out, i, v[i] * slope if v[i] < 0 else v[i])
    elif activation == ELU:
        for i in range(len(out)):
            below = exponential(-abs(v[i]))[1]
            store(out, i, below if v[i] < 0 else v[i])
    elif activation == SILU:
        for i in range(len(out)):
            e = exponential(-abs(v[i]))[0]
            store(out, i, v[i] * (e if v[i] < 0 else f32(1)) / (f32(1) + e))
    elif activation == TANH:
        for i in range(len(out)):
            e = exponential(f32(-2) * abs(v[i]))[1]
            store(out, i, (e if v[i] < 0 else -e) / (f32(2) + e))
    else:
        for i in range(len(out)):
            store(out, i, v[i])


@jit
def _repeat(vector: np.ndarray, absent: float, factor: float, size: int) -> np.ndarray:
    """Return `vector` · `factor`, tiled to `size` values so that it lines up with a flat chunk.

    If the vector is empty, every value is `absent`.
    """
    out = np.full(size, f32(absent))
    for start in range(0, size if len(vector) else 0, max(len(vector), 1)):
        row = out[start:]
        for channel in range(len(vector)):
            row[channel] = vector[channel] * factor
    return out


@jit
def _accumulate(source: np.ndarray, v: np.ndarray) -> None:
    for i in range(len(v)):
        v[i] += load(source, i)


@jit
def _depthwise(x: np.ndarray, taps: np.ndarray, geometry: tuple[int, ...], first: int, v: np.ndarray) -> None:
    """Write the depthwise convolution from time `first` on into `v`.

    Unsigned indices skip Numba's negative-index check, so the loop vectorises.
    """
    channels, count, step, dilation, phases, left, crop = geometry
    v[:] = 0
    for row in range(len(v) // channels):
        group, phase = divmod(first + row + crop, phases)
        for k in range(count):
            t = group * step + k * dilation - left
            if t >= 0 and t * channels < len(x):
                source, tap, target = t * channels, (k * phases + phase) * channels, row * channels
                for c in range(channels):
                    v[np.uint64(target + c)] += load(x, np.uint64(source + c)) * taps[np.uint64(tap + c)]


@jit
def run_epilogue(
    first: int, last: int, rows: int, geometry: tuple[int, ...], x: np.ndarray, taps: np.ndarray, vectors: Arrays,
    residuals: Arrays, scalars: tuple[Any, int, Any], y: np.ndarray, kept: np.ndarray,
) -> None:  # fmt: skip
    """Apply the epilogue to x, or to its depthwise convolution if there are `taps`, in chunks of `rows` time steps."""
    channels, gate = geometry[0], vectors[5]
    factor, activation, slope = scalars
    size = rows * channels
    affine, snake = size * (len(vectors[1]) + len(vectors[2]) > 0), size * (activation == SNAKE)  # 0 if unused
    bias = _repeat(vectors[0], 0, 1, size)
    scale, shift = _repeat(vectors[1], 1, 1, affine), _repeat(vectors[2], 0, 1, affine)
    alpha_over_pi, gain = _repeat(vectors[3], 0, 1 / np.pi, snake), _repeat(vectors[4], 0, 1, snake)
    buffer = np.empty(size, f32)
    for chunk in range(first, last):
        start, end = chunk * size, min((chunk + 1) * size, len(y))
        v = buffer[: end - start]
        if len(taps):
            _depthwise(x, taps, geometry, chunk * rows, v)
        else:
            load_as_float32(x[start:end], v)
        if affine:
            for i in range(len(v)):
                v[i] = (v[i] + bias[i]) * scale[i] + shift[i]
        elif len(vectors[0]):
            _accumulate(bias, v)
        for row in range(len(v) // channels if len(gate) else 0):
            value = gate[chunk * rows + row]
            for c in range(channels):
                v[np.uint64(row * channels + c)] *= value
        for residual in residuals:
            if len(residual):
                _accumulate(residual[start:end], v)
        if factor != 1:
            for i in range(len(v)):
                v[i] *= factor
        if len(kept):
            _activate(v, 0, slope, alpha_over_pi, gain, kept[start:end])
        _activate(v, activation, slope, alpha_over_pi, gain, y[start:end])


def clip_of(tensor: Tensor, clip: int) -> np.ndarray:
    """Return one clip of a batch as a flat array. A tensor with a single clip serves the whole batch."""
    return flat_view(tensor if tensor.shape[0] == 1 else tensor[clip])


class Output:
    """The destination of one clip of a batch. Writing to it applies the epilogue."""

    def __init__(self, clip: int, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
        self.channels = y.shape[1]
        self.vectors = tuple(_ABSENT if v is None else clip_of(v, clip) for v in epilogue.vectors)
        self.y, *residuals = (clip_of(each, clip) for each in (y, *epilogue.residuals))
        self.kept = clip_of(kept, clip) if epilogue.keep_input else self.y[:0]
        self.residuals = (*residuals, *[self.y[:0]] * (MAX_RESIDUALS - len(residuals)))
        self.scalars = f32(epilogue.factor), ACTIVATIONS.index(epilogue.activation), f32(epilogue.slope)

    def write(
        self, name: str, x: np.ndarray, span: slice = slice(None), taps: np.ndarray = _ABSENT,
        geometry: tuple[int, ...] = (0,) * 6,
    ) -> None:  # fmt: skip
        y, residuals = self.y[span], tuple(each[span] for each in self.residuals)
        rows = min(max(CHUNK, self.channels), len(y)) // self.channels
        arguments = rows, (self.channels, *geometry), x, taps, self.vectors, residuals, self.scalars, y, self.kept[span]
        parallel_for(name, run_epilogue, cdiv(len(y), rows * self.channels), len(y), *arguments, openmp=True)

    def write_product(self, product: np.ndarray, offset: int) -> None:
        """Write a part of the product that starts at `offset` in the output. It may reach past either end."""
        if -len(product) < offset < len(self.y):
            self.write("conv1d", product[max(-offset, 0) :], slice(max(offset, 0), offset + len(product)))
