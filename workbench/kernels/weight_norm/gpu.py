"""The work on a model's weights in Triton. Each program looks up its job in a table, so one launch serves all layers.

A pointer named `like` only gives the type of the tensors whose addresses are in the table.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv, tables
from .._common.launch import Launch, placeholder
from .._common.torch_internals import foreach_copy
from .._common.triton_utils import round_to_tf32
from .jobs import Gradient, Preparation, SpectralNorm, Sum

BLOCK, TILE = tl.constexpr(512), tl.constexpr(32)


@triton.jit
def _job(table_ptr: tl.tensor, jobs: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """Return this program's index within its job, and the job's fields. The table starts with the first programs."""
    job = -1
    for start in range(0, jobs, BLOCK):
        i = start + tl.arange(0, BLOCK)
        job += tl.sum((tl.load(table_ptr + i, mask=i < jobs, other=1 << 40) <= tl.program_id(0)).to(tl.int32))
    found = ((tl.program_id(0) - tl.load(table_ptr + job)).to(tl.int32),)
    for field in tl.static_range(FIELDS):
        found += (tl.load(table_ptr + jobs + job * FIELDS + field),)
    return found


@triton.jit
def _load(address: tl.tensor, like: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(address.to(like.dtype) + at, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _dot(a_ptr: tl.tensor, b_ptr: tl.tensor, length: tl.tensor) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length.to(tl.int32), BLOCK):
        i = start + tl.arange(0, BLOCK)
        a, b = tl.load(a_ptr + i, mask=i < length, other=0.0), tl.load(b_ptr + i, mask=i < length, other=0.0)
        total += a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(total)


@triton.jit
def prepare_kernel(
    like: tl.tensor, result_like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Scale one row [channels, taps], and store it as [taps, channels]."""
    row, v, g, result, channels, taps, to_tf32 = _job(table_ptr, jobs, 6)
    channels, taps, scale = channels.to(tl.int32), taps.to(tl.int32), 1.0
    v_ptr, length = v.to(like.dtype) + row * channels * taps, channels * taps
    if g != 0:
        scale = tl.div_rn(tl.load(g.to(like.dtype) + row).to(tl.float32), tl.sqrt_rn(_dot(v_ptr, v_ptr, length)))
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        w = scale * tl.load(v_ptr + i % channels * taps + i // channels, mask=i < length).to(tl.float32)
        w = tl.where(to_tf32 > 0, round_to_tf32(w), w)
        tl.store(result.to(result_like.dtype) + row * length + i, w, mask=i < length)


@triton.jit
def flip_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    """Transpose a tile of one tap of one group, and store it at the opposite tap."""
    index, direct, flipped, rows, columns, taps = _job(table_ptr, jobs, 5)
    rows, columns, taps = rows.to(tl.int32), columns.to(tl.int32), taps.to(tl.int32)
    down, across = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    c = index % across * TILE + tl.arange(0, TILE)[None, :]
    n = index // across % down * TILE + tl.arange(0, TILE)[:, None]
    tap, group, live = index // (across * down) % taps, index // (across * down * taps), (n < rows) & (c < columns)
    tile = tl.load(direct.to(like.dtype) + ((group * rows + n) * taps + tap) * columns + c, mask=live)
    tl.store(flipped.to(like.dtype) + ((group * columns + c) * taps + taps - 1 - tap) * rows + n, tile, mask=live)


@triton.jit
def _weight_gradient(terms: tl.tuple, like: tl.tensor, offset: tl.tensor, i: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    """Return elements i of a row [channels, taps] of the terms' sum. The terms are channels-last."""
    channels, taps = sizes
    at = offset + i % taps * channels + i // taps
    second = _load(terms[1], like, at, i < tl.where(terms[1] != 0, channels * taps, 0))
    return _load(terms[0], like, at, i < channels * taps) + second


@triton.jit
def gradient_kernel(
    like: tl.tensor, term_like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """For one row, compute dg = v · dw / ‖v‖ and dv = (dw − v · dg / ‖v‖) · g / ‖v‖."""
    row, v, g, dv, dg, first, second, channels, taps = _job(table_ptr, jobs, 8)
    sizes = channels.to(tl.int32), taps.to(tl.int32)
    length, scale, along = sizes[0] * sizes[1], 1.0, 0.0
    if g != 0:
        squares, products = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, length, BLOCK):
            i = start + tl.arange(0, BLOCK)
            x = _load(v, like, row * length + i, i < length)
            squares += x * x
            products += x * _weight_gradient((first, second), term_like, row * length, i, sizes)
        norm = tl.sqrt_rn(tl.sum(squares))
        slope = tl.div_rn(tl.sum(products), norm)
        tl.store(dg.to(like.dtype) + row, slope)
        scale, along = tl.div_rn(tl.load(g.to(like.dtype) + row).to(tl.float32), norm), tl.div_rn(slope, norm)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        dw = _weight_gradient((first, second), term_like, row * length, i, sizes)
        dw -= along * _load(v, like, row * length + i, i < tl.where(g != 0, length, 0))
        tl.store(dv.to(like.dtype) + row * length + i, scale * dw, mask=i < length)


@triton.jit
def sum_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    """Add up eight columns of two matrices."""
    index, result, columns, first, first_rows, second, second_rows = _job(table_ptr, jobs, 6)
    c, total = index * 8 + tl.arange(0, 8), tl.zeros([BLOCK, 8], tl.float32)
    for start in range(0, tl.maximum(first_rows, second_rows).to(tl.int32), BLOCK):
        r = start + tl.arange(0, BLOCK)[:, None]
        total += _load(first, like, r * columns + c[None, :], (r < first_rows) & (c < columns)[None, :])
        total += _load(second, like, r * columns + c[None, :], (r < second_rows) & (c < columns)[None, :])
    tl.store(result.to(like.dtype) + c, tl.sum(total, 0), mask=c < columns)


@triton.jit
def power_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, epsilon: tl.float32, TRANSPOSED: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Store x as a unit vector, or with a negative `epsilon` as it is, and 16 elements of W or Wᵀ times that."""
    index, w, x, unit, y, outputs, inputs = _job(table_ptr, jobs, 6)
    x_ptr, norm = x.to(like.dtype), 1.0
    if epsilon >= 0:
        norm = tl.maximum(tl.sqrt_rn(_dot(x_ptr, x_ptr, inputs)), epsilon)
    n, total = index * 16 + tl.arange(0, 16), tl.zeros([16, 256], tl.float32)
    for start in range(0, inputs.to(tl.int32), 256):
        i = start + tl.arange(0, 256)
        part = _load(x, like, i, i < inputs) / norm
        tl.store(unit.to(like.dtype) + i, part, mask=i < tl.where((index == 0) & (unit != 0), inputs, 0))
        at = n[:, None] + i[None, :] * outputs if TRANSPOSED else n[:, None] * inputs + i[None, :]
        total += _load(w, like, at, (n < outputs)[:, None] & (i < inputs)[None, :]) * part[None, :]
    tl.store(y.to(like.dtype) + n, tl.sum(total, 1), mask=n < outputs)


@triton.jit
def dots_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    """Store the dot product of one row of two matrices."""
    row, a, b, result, length = _job(table_ptr, jobs, 4)
    tl.store(result.to(like.dtype) + row, _dot(a.to(like.dtype) + row * length, b.to(like.dtype) + row * length, length))


@triton.jit
def divide_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    """Store one row of (W − Σ dots · u vᵀ) / σ. Without `dots`, that is W / σ."""
    row, w, sigma, result, dots, u, v, rows, length = _job(table_ptr, jobs, 8)
    along = tl.zeros([BLOCK], tl.float32)
    for start in range(0, tl.where(dots != 0, rows, 0).to(tl.int32), BLOCK):
        i = start + tl.arange(0, BLOCK)
        along += _load(dots, like, i, i < rows)
    weight, divisor = tl.sum(along) * tl.load(u.to(like.dtype) + row), tl.load(sigma.to(like.dtype))
    for start in range(0, length.to(tl.int32), BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = _load(w, like, row * length + i, i < length) - weight * _load(v, like, i, i < length)
        tl.store(result.to(like.dtype) + row * length + i, x / divisor, mask=i < length)


def make_launch(
    kernel: Any, likes: Sequence[Tensor], jobs: Sequence[Sequence[Any]], scalars: Any = (), constants: Any = ()
) -> Launch:
    """Return a kernel's launch. Each job is its number of programs, followed by its fields."""
    (*firsts, grid), device = itertools.accumulate((job[0] for job in jobs), initial=0), likes[0].device
    table = tables.upload([*firsts, *[field for job in jobs for field in job[1:]]], device)
    tensors = *[placeholder(device, each.dtype) for each in likes], table
    return Launch(kernel, grid, tensors, (len(jobs), *scalars), constants, 4)


def _taps(weight: Tensor) -> int:
    return math.prod(weight.shape[2:])


def prepare(jobs: list[Preparation]) -> None:
    likes, flips = (jobs[0].v, jobs[0].result.direct), []
    rows = [(len(v), v, g, result.direct, v.shape[1], _taps(v), to_tf32) for v, g, result, _, to_tf32 in jobs]
    make_launch(prepare_kernel, likes, rows).run()
    for v, _, (direct, flipped), groups, _ in jobs:
        sizes = len(v) // groups, v.shape[1], _taps(v)
        tiles = groups * cdiv(sizes[0], TILE.value) * cdiv(sizes[1], TILE.value) * sizes[2]
        flips += [] if flipped is None else [(tiles, direct, flipped, *sizes)]
    if flips:
        make_launch(flip_kernel, likes[1:], flips).run()


def gradients(jobs: list[Gradient]) -> None:
    rows = [(len(v), v, g, dv, dg, *[*terms, None][:2], v.shape[1], _taps(v)) for v, g, terms, dv, dg in jobs]
    make_launch(gradient_kernel, (jobs[0].v, jobs[0].terms[0]), rows).run()


def sum_rows(jobs: list[Sum]) -> None:
    rows = []
    for (first, *rest), total in jobs:
        second = (rest[0], len(rest[0])) if rest else (None, 0)
        rows.append((cdiv(total.numel(), 8), total, total.numel(), first, len(first), *second))
    make_launch(sum_kernel, [jobs[0].total], rows).run()


def _divide(jobs: list[SpectralNorm], matrices: Sequence[Tensor], results: Sequence[Tensor], dots: Sequence[Any]) -> None:
    rows = [
        (len(matrix), matrix, job.sigma, result, each, job.new_u, job.new_v, len(matrix), len(job.v))
        for job, matrix, result, each in zip(jobs, matrices, results, dots, strict=True)
    ]
    make_launch(divide_kernel, matrices[:1], rows).run()


def spectral_norms(jobs: list[SpectralNorm], iterations: int, v_first: bool, epsilon: float) -> None:
    """Multiply by W and Wᵀ in turn. Each product normalises its input, so one more than the iterations' gives σ."""
    likes, vectors = [jobs[0].weight], [job.u if v_first else job.v for job in jobs]
    for step in range(v_first, v_first + 2 * iterations + 1):
        units = [(job.new_u, job.new_v)[:: 1 if step % 2 else -1] for job in jobs]
        products = [torch.empty_like(other) for _, other in units]
        rows = [
            (cdiv(len(y), 16), job.weight, x, unit, y, len(y), len(x))
            for job, x, (unit, _), y in zip(jobs, vectors, units, products, strict=True)
        ]
        make_launch(power_kernel, likes, rows, (-1.0 if step == v_first else epsilon,), (step % 2,)).run()
        vectors = products
    if not iterations:
        foreach_copy([other for _, other in units], [job.v if v_first else job.u for job in jobs])
    rows = [(1, y, other, job.sigma, len(y)) for job, y, (_, other) in zip(jobs, vectors, units, strict=True)]  # type: ignore[misc]
    make_launch(dots_kernel, likes, rows).run()
    _divide(jobs, [job.weight for job in jobs], [job.normalised for job in jobs], [None] * len(jobs))


def spectral_gradients(jobs: list[SpectralNorm], grads: list[Tensor], results: list[Tensor]) -> None:
    dots = [torch.empty_like(job.u) for job in jobs]
    rows = [(len(g), g, job.normalised, each, len(job.v)) for job, g, each in zip(jobs, grads, dots, strict=True)]
    make_launch(dots_kernel, grads[:1], rows).run()
    _divide(jobs, grads, results, dots)
