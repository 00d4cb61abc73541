"""The Triton kernels for a model's weights. Each program looks up its job in a table, so one launch serves all layers.

A pointer named `like` only gives the type of the tensors whose addresses are in the table.
"""

import triton
import triton.language as tl

from ..training.scaling import finite_magnitude, to_float16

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
def row_peaks_kernel(
    like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    """Store the largest finite magnitude in one row of a weight."""
    row, v, g, channels, taps, peaks = _job(table_ptr, jobs, 5)
    length, squares, peak = (channels * taps).to(tl.int32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = _load(v, like, row * length + i, i < length)
        squares, peak = squares + x * x, tl.maximum(peak, finite_magnitude(x))
    if g != 0:
        peak *= tl.div_rn(tl.load(g.to(like.dtype) + row), tl.sqrt_rn(tl.sum(squares)))
    tl.store(peaks.to(like.dtype) + 1 + row, tl.max(finite_magnitude(peak)))


@triton.jit
def prepare_kernel(
    like: tl.tensor, result_like: tl.tensor, table_ptr: tl.tensor, jobs: tl.int32, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Scale one row [channels, taps], and store it as [taps, channels]. `peaks` has the weight's, then each row's."""
    row, v, g, channels, taps, result, peaks, rows = _job(table_ptr, jobs, 7)
    found = tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows.to(tl.int32), BLOCK):
        i = start + tl.arange(0, BLOCK)
        found = tl.maximum(found, _load(peaks, like, 1 + i, i < rows))
    peak = tl.max(found)
    tl.store(peaks.to(like.dtype), peak, mask=(row == 0) & (rows > 0))
    channels, taps, scale = channels.to(tl.int32), taps.to(tl.int32), 1.0
    v_ptr, length = v.to(like.dtype) + row * channels * taps, channels * taps
    if g != 0:
        scale = tl.div_rn(tl.load(g.to(like.dtype) + row).to(tl.float32), tl.sqrt_rn(_dot(v_ptr, v_ptr, length)))
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        w = scale * tl.load(v_ptr + i % channels * taps + i // channels, mask=i < length).to(tl.float32)
        if rows > 0:
            w = to_float16(w, peak).to(tl.float32)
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
    row, v, g, channels, taps, first, second, dv, dg = _job(table_ptr, jobs, 8)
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
    """Add up TILE columns of two matrices."""
    index, result, columns, first, first_rows, second, second_rows = _job(table_ptr, jobs, 6)
    c, total = index * TILE + tl.arange(0, TILE), tl.zeros([4 * TILE, TILE], tl.float32)
    for start in range(0, tl.maximum(first_rows, second_rows).to(tl.int32), 4 * TILE):
        r = start + tl.arange(0, 4 * TILE)[:, None]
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
    tl.store(
        result.to(like.dtype) + row, _dot(a.to(like.dtype) + row * length, b.to(like.dtype) + row * length, length)
    )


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
