"""The median filter in Triton, by a sorting network.

The tensor is filtered as one flat row with 16-byte vector loads, whatever its shape. That gives wrong outputs within
half a window of each row boundary, so each program then recomputes those few with reflect padding.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common import cdiv
from .._common.launch import Launch
from .._common.triton_utils import pack_columns, unpack_columns
from .._common.validation import Config, dense_and_aligned
from . import reference

NAN_OFFSET = tl.constexpr(reference.NAN_OFFSET)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) - NAN_OFFSET


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    bits = key + NAN_OFFSET
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _two_medians(keys: tl.tuple, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the medians of the two windows that start at keys[START] and keys[START + 1].

    The windows share all but one key. An insertion network sorts the shared keys, and the compiler removes the
    comparisons that the middle two do not need. Each median is then the window's own key, clamped between those two.
    """
    ordered = (keys[START + 1],)
    for i in tl.static_range(1, WIDTH - 1):
        carry = keys[START + 1 + i]
        longer = ()
        for j in tl.static_range(i):
            longer += (tl.minimum(ordered[j], carry),)
            carry = tl.maximum(ordered[j], carry)
        ordered = longer + (carry,)
    low, high = ordered[WIDTH // 2 - 1], ordered[WIDTH // 2]
    return tl.minimum(tl.maximum(keys[START], low), high), tl.minimum(tl.maximum(keys[START + WIDTH], low), high)


@triton.jit
def _load_reflected(x_ptr: tl.tensor, step: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Load the key at x_ptr + step, with reflect padding for a row that spans offsets `first` to `last`."""
    return _key(tl.load(x_ptr + tl.minimum(tl.maximum(step, 2 * first - step), 2 * last - step)))


@triton.jit
def _direct(x_ptr: tl.tensor, t: tl.tensor, length: tl.tensor, half: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the median around x_ptr, which is sample t of its row.

    WIDTH is 0 if a sorting network would be too big.
    """
    first, last = -tl.minimum(t, half).to(tl.int32), tl.minimum(length - 1 - t, half).to(tl.int32)
    if WIDTH > 0:
        keys = ()
        for i in tl.static_range(WIDTH):
            keys += (_load_reflected(x_ptr, i - WIDTH // 2, first, last),)
        median, _ = _two_medians(keys + (keys[0],), 0, WIDTH)
    else:  # radix select: the largest key that has at most `half` keys below it
        median = tl.full(t.shape, -(2**31), tl.int32)
        for bit in range(32):
            guess = median ^ (tl.full(t.shape, 1, tl.int32) << (31 - bit))
            below = tl.zeros(t.shape, tl.int32)
            step = -half
            while step <= half:
                below += tl.where(_load_reflected(x_ptr, step, first, last) < guess, 1, 0)
                step += 1
            median = tl.where(below <= half, guess, median)
    return _value(median)


@triton.jit
def median_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, total: tl.int64, length: tl.int64, half: tl.int32, block_runs: tl.int32,
    WIDTH: tl.constexpr, ELEMS_PER_THREAD: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute `block_runs` runs of ELEMS_PER_THREAD outputs in each program.

    The first and last programs would read outside the tensor, so they compute every output by the scalar path.
    """
    start = tl.program_id(0).to(tl.int64) * block_runs * ELEMS_PER_THREAD
    count = tl.minimum(total - start, block_runs * ELEMS_PER_THREAD).to(tl.int32)
    x_ptr += start
    y_ptr += start
    inner = (start > 0) & (start + count + 8 <= total) & (half < WIDTH)
    if WIDTH > 0:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if inner:
            VECTOR: tl.constexpr = 4 if ELEMS_PER_THREAD == 4 or x_ptr.dtype.element_ty == tl.float32 else 8
            HALO: tl.constexpr = (WIDTH // 2 + VECTOR - 1) // VECTOR * VECTOR
            done = 0
            while done < block_runs:
                thread = done + tl.arange(0, NUM_THREADS)
                run_start = tl.minimum(thread, block_runs - 1) * ELEMS_PER_THREAD
                offsets = run_start[:, None] + tl.arange(0, VECTOR)[None, :]
                keys = ()
                for i in tl.static_range(0, ELEMS_PER_THREAD + 2 * HALO, VECTOR):
                    keys += unpack_columns(_key(tl.load(x_ptr + (i - HALO) + offsets)), NUM_THREADS, VECTOR)
                medians = ()
                for i in tl.static_range(0, ELEMS_PER_THREAD, 2):
                    medians += _two_medians(keys, HALO - WIDTH // 2 + i, WIDTH)
                for i in tl.static_range(0, ELEMS_PER_THREAD, VECTOR):
                    y = _value(pack_columns(medians, i, NUM_THREADS, VECTOR))
                    tl.store(y_ptr + i + offsets, y, mask=(thread < block_runs)[:, None])
                done += NUM_THREADS

    # The scalar path: recompute the 2 · half outputs around each row boundary.
    PER_BOUNDARY: tl.constexpr = WIDTH - 1 if WIDTH > 0 else 1
    t0 = start % length
    skipped = (t0 >= half).to(tl.int32)  # 1 if the boundary before this block is too far away to affect it
    num_scalar = tl.where(inner, (((t0 + count - 1 + half) // length).to(tl.int32) + 1 - skipped) * PER_BOUNDARY, count)
    tl.debug_barrier()  # so that these stores come last
    scalar_done = 0
    while scalar_done < num_scalar:
        slot = scalar_done + tl.arange(0, NUM_THREADS)
        index = tl.where(inner, (skipped + slot // PER_BOUNDARY) * length - t0 + slot % PER_BOUNDARY - half, slot)
        mask = (index >= 0) & (index < count)
        index = tl.where(mask, index, 0)
        tl.store(y_ptr + index, _direct(x_ptr + index, (t0 + index) % length, length, half, WIDTH), mask=mask)
        scalar_done += NUM_THREADS


def make_launch(x: Tensor, y: Tensor, width: int, config: Config) -> Launch:
    """Return the launch for x and y, which are contiguous and 16-byte aligned."""
    run, network = config["run"], width <= reference.MAX_NETWORK_WIDTH
    block = config["block"] if network else 256  # a wide window is much work, so spread it over more programs
    scalars = (x.numel(), x.shape[-1], width // 2, block // run)
    constants = (width if network else 0, run)
    return Launch(median_kernel, cdiv(x.numel(), block), (x, y), scalars, constants, config["warps"], (0, 1))


def run(x: Tensor, width: int, config: Config) -> Tensor:
    y = x.new_empty(x.shape)
    make_launch(dense_and_aligned(x), y, width, config).run()
    return y
