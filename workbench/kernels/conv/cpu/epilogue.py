"""The epilogue in Numba. A `job` is the record of `job.py`, and `like` is a scalar of the output's type.

The loops treat a chunk of time steps × channels as one flat array, so they vectorise even with few channels.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32

from ..._common.numba_launch import FLOAT32, array_at, itemsize_of
from ..._common.numba_utils import bits_to_float, jit, jit_inline, load, store
from ...snake.cpu import activate
from ..reference import ACTIVATIONS, EXPM1

E0, E1, E2, E3, E4, E5, E6 = map(f32, EXPM1)
# Φ(−u) = exp(−u² / 2) · t · Σ Gₖ tᵏ, with t = 1 / (1 + u / 4): a minimax fit up to u = 13.3, to a relative 8e-9.
G0, G1, G2, G3, G4 = map(f32, (0.0997505985, 0.0994437983, 0.095895082, 0.0703319376, 0.0912257624))
G5, G6, G7, G8, G9 = map(f32, (0.00460711335, 0.037758821, 0.0449350362, -0.0600367165, 0.016088571))
SNAKE, RELU, LEAKY_RELU, ELU, SILU, TANH, GELU = range(1, len(ACTIVATIONS))
CHUNK = 1024  # values per pass of the epilogue, chosen so that they and the per-channel vectors fit the L1 cache
# The rows of the tiled vectors: those of `Epilogue.vectors`, and two that stand in for absent operands.
_BIAS, _SCALE, _SHIFT, _ALPHA, _GAIN, _GATE, _NO_BIAS, _NO_RESIDUAL, TILED_ROWS = range(9)


@jit
def exponential(u: Any) -> tuple[Any, Any]:
    """Return eᵘ and eᵘ − 1, for u ≤ 0. Unlike libm's exp, this vectorises."""
    u = f32(-87) if u < f32(-87) else u
    n = np.rint(u * f32(1.4426950408889634))
    r = u - n * f32(0.693359375) + n * f32(2.12194440e-4)  # ln 2, in two parts
    power = bits_to_float(np.int32((np.int32(n if n == n else f32(0)) + 127) << 23))
    small = r * (E0 + r * (E1 + r * (E2 + r * (E3 + r * (E4 + r * (E5 + r * E6))))))
    return power * small + power, power * small + (power - f32(1))


@jit_inline
def gelu(v: Any) -> Any:
    t = f32(1) / (f32(1) + f32(0.25) * abs(v))
    series = G0 + t * (G1 + t * (G2 + t * (G3 + t * (G4 + t * (G5 + t * (G6 + t * (G7 + t * (G8 + t * G9))))))))
    tail = exponential(f32(-0.5) * v * v)[0] * t * series
    return v * (tail if v < 0 else f32(1) - tail)


@jit_inline
def vector_size(job: Any) -> int:
    """Return the length to which a per-channel vector is tiled, so that a chunk can start at any channel."""
    return (min(CHUNK, job.y_length) + job.channels + 15) & -16


@jit
def tile_vectors(job: Any, like: Any, clip: int, vectors: int) -> None:
    """Tile one clip's per-channel vectors into the `TILED_ROWS` rows of `vector_size` floats at this address."""
    channels, size = job.channels, vector_size(job)
    for row, source in enumerate((job.bias, job.scale, job.shift, job.alpha, job.gain)):
        out = array_at(vectors, row, size, FLOAT32)
        vector = array_at(source, clip * (job.per_clip >> row & 1), channels, FLOAT32)
        if source:
            for c in range(channels):
                out[c] = vector[c] * (1 / np.pi if row == _ALPHA else 1)
            repeat(vectors + 4 * row * size, channels, size)
        elif row == _BIAS or (row < _ALPHA and job.scale + job.shift):
            out[:] = 1 if row == _SCALE else -0.0  # adding −0 changes nothing, not even a zero's sign
    array_at(vectors, _NO_BIAS, size, FLOAT32)[:] = -0.0
    zeros = array_at(vectors + 4 * _NO_RESIDUAL * size, 0, size, like)
    for i in range(size):
        store(zeros, i, f32(-0.0))


@jit_inline
def repeat(at: int, period: int, size: int) -> None:
    """Repeat the first `period` floats at an address until there are `size`."""
    while period < size:
        source, target = array_at(at, 0, period, FLOAT32), array_at(at, 1, period, FLOAT32)
        for i in range(min(period, size - period)):
            target[i] = source[i]
        period *= 2


@jit_inline
def _total(operands: Any, i: int) -> Any:
    v, bias, first, second, factor = operands
    return (v[i] + bias[i] + load(first, i) + load(second, i)) * factor


@jit
def _activate(activation: int, slope: Any, operands: Any, alpha_over_pi: Any, gain: Any, out: np.ndarray) -> None:
    if activation == SNAKE:
        for i in range(len(out)):
            store(out, i, activate(_total(operands, i), alpha_over_pi[i], gain[i]))
    elif activation == RELU:
        for i in range(len(out)):
            v = _total(operands, i)
            store(out, i, f32(0) if v < 0 else v)
    elif activation == LEAKY_RELU:
        for i in range(len(out)):
            v = _total(operands, i)
            store(out, i, v * slope if v < 0 else v)
    elif activation == ELU:
        for i in range(len(out)):
            v = _total(operands, i)
            below = exponential(-abs(v))[1]
            store(out, i, below if v < 0 else v)
    elif activation == SILU:
        for i in range(len(out)):
            v = _total(operands, i)
            e = exponential(-abs(v))[0]
            store(out, i, v * (e if v < 0 else f32(1)) / (f32(1) + e))
    elif activation == TANH:
        for i in range(len(out)):
            v = _total(operands, i)
            e = exponential(f32(-2) * abs(v))[1]
            store(out, i, (e if v < 0 else -e) / (f32(2) + e))
    elif activation == GELU:
        for i in range(len(out)):
            store(out, i, gelu(_total(operands, i)))
    else:
        for i in range(len(out)):
            store(out, i, _total(operands, i))


@jit
def write(job: Any, like: Any, vectors: int, clip: int, start: int, count: int, product: int) -> None:
    """Apply the epilogue to `count` floats at `product`, and store them in a clip from its value `start` on.

    Those that lie outside the clip are dropped. `vectors` is the address that `tile_vectors` filled.
    """
    channels, size, end = job.channels, vector_size(job), min(start + count, job.y_length)
    absent, itemsize = vectors + 4 * _NO_RESIDUAL * size, itemsize_of(like)
    gate = array_at(job.gate, clip * (job.per_clip >> _GATE & 1), job.y_length // channels, FLOAT32)
    for at in range(max(start, 0), end, CHUNK):
        n, tiled, offset = min(CHUNK, end - at), vectors + 4 * (at % channels), (clip * job.y_length + at) * itemsize
        v, bias = array_at(product + 4 * (at - start), 0, n, FLOAT32), array_at(tiled, _BIAS, size, FLOAT32)
        if job.scale + job.shift:
            scale, shift = array_at(tiled, _SCALE, size, FLOAT32), array_at(tiled, _SHIFT, size, FLOAT32)
            for i in range(n):
                v[i] = (v[i] + bias[i]) * scale[i] + shift[i]
            bias = array_at(tiled, _NO_BIAS, size, FLOAT32)
        if job.gate:
            for t in range(at // channels, (at + n - 1) // channels + 1):
                value = gate[t]
                for i in range(max(t * channels - at, 0), min((t + 1) * channels - at, n)):
                    v[np.uint64(i)] = (v[np.uint64(i)] + bias[np.uint64(i)]) * value
            bias = array_at(tiled, _NO_BIAS, size, FLOAT32)
        first = array_at(job.first + offset if job.first else absent, 0, n, like)
        second = array_at(job.second + offset if job.second else absent, 0, n, like)
        alpha_over_pi, gain = array_at(tiled, _ALPHA, size, FLOAT32), array_at(tiled, _GAIN, size, FLOAT32)
        for target, activation in ((job.kept, 0), (job.y, job.activation)):
            if target:
                out = array_at(target + offset, 0, n, like)
                _activate(activation, job.slope, (v, bias, first, second, job.factor), alpha_over_pi, gain, out)
