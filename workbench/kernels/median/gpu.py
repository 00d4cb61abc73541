"""The median filter in Triton.

The tensor is filtered as one long row, 16 bytes at a time whatever its shape. That is wrong within half a window of
each row's ends, so each program then does those few outputs again.
"""

import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch
from .._common.triton_utils import columns_of, tile_of
from .._common.validation import Config
from . import reference

NANS = tl.constexpr(reference.NANS)


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) - NANS


@triton.jit
def _value(key: tl.tensor) -> tl.tensor:
    bits = key + NANS
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _two_medians(keys: tl.tuple, AT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Of the windows that start at keys[AT] and keys[AT + 1].

    They share all but one key. An insertion network sorts the shared ones, and the compiler drops each comparison
    that the middle two do not need. A window's median is then its own key, clamped between those two.
    """
    ordered = (keys[AT + 1],)
    for i in tl.static_range(1, WIDTH - 1):
        rising = keys[AT + 1 + i]
        longer = ()
        for j in tl.static_range(i):
            longer += (tl.minimum(ordered[j], rising),)
            rising = tl.maximum(ordered[j], rising)
        ordered = longer + (rising,)
    low, high = ordered[WIDTH // 2 - 1], ordered[WIDTH // 2]
    return tl.minimum(tl.maximum(keys[AT], low), high), tl.minimum(tl.maximum(keys[AT + WIDTH], low), high)


@triton.jit
def _reflected(X: tl.tensor, step: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The key `step` samples from X, in a row that reaches from X + first to X + last."""
    return _key(tl.load(X + tl.minimum(tl.maximum(step, 2 * first - step), 2 * last - step)))


@triton.jit
def _direct(X: tl.tensor, t: tl.tensor, length: tl.tensor, half: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The median around X, which is sample t of its row. WIDTH is 0 for windows too wide for a network."""
    first, last = -tl.minimum(t, half).to(tl.int32), tl.minimum(length - 1 - t, half).to(tl.int32)
    if WIDTH > 0:
        keys = ()
        for i in tl.static_range(WIDTH):
            keys += (_reflected(X, i - WIDTH // 2, first, last),)
        median, _ = _two_medians(keys + (keys[0],), 0, WIDTH)
    else:  # bit by bit, the largest key that has at most `half` keys below it
        median = tl.full(t.shape, -(2**31), tl.int32)
        for bit in range(32):
            guess = median ^ (tl.full(t.shape, 1, tl.int32) << (31 - bit))
            below = tl.zeros(t.shape, tl.int32)
            step = -half
            while step <= half:
                below += tl.where(_reflected(X, step, first, last) < guess, 1, 0)
                step += 1
            median = tl.where(below <= half, guess, median)
    return _value(median)


@triton.jit
def median_kernel(
    X: tl.tensor, Y: tl.tensor, total: tl.int64, length: tl.int64, half: tl.int32, runs: tl.int32,
    WIDTH: tl.constexpr, RUN: tl.constexpr, LANES: tl.constexpr, NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes `runs` runs of outputs. The first and last, which cannot look outside, go one by one."""
    start = tl.program_id(0).to(tl.int64) * runs * RUN
    count = tl.minimum(total - start, runs * RUN).to(tl.int32)
    X += start
    Y += start
    inner = (start > 0) & (start + count + 8 <= total) & (half < WIDTH)
    if WIDTH > 0:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if inner:
            VECTOR: tl.constexpr = 4 if RUN == 4 or X.dtype.element_ty == tl.float32 else 8
            MARGIN: tl.constexpr = (WIDTH // 2 + VECTOR - 1) // VECTOR * VECTOR
            done = 0
            while done < runs:
                lane = done + tl.arange(0, LANES)
                at = (tl.minimum(lane, runs - 1) * RUN)[:, None] + tl.arange(0, VECTOR)[None, :]
                keys = ()
                for i in tl.static_range(0, RUN + 2 * MARGIN, VECTOR):
                    keys += columns_of(_key(tl.load(X + (i - MARGIN) + at)), LANES, VECTOR)
                medians = ()
                for i in tl.static_range(0, RUN, 2):
                    medians += _two_medians(keys, MARGIN - WIDTH // 2 + i, WIDTH)
                for i in tl.static_range(0, RUN, VECTOR):
                    tl.store(Y + i + at, _value(tile_of(medians, i, LANES, VECTOR)), mask=(lane < runs)[:, None])
                done += LANES

    # A seam is where one row ends and the next begins. 2 · half outputs around each must be done again.
    SEAM: tl.constexpr = WIDTH - 1 if WIDTH > 0 else 1
    t0 = start % length
    skipped = (t0 >= half).to(tl.int32)  # the seam before this block, if it is out of reach
    todo = tl.where(inner, (((t0 + count - 1 + half) // length).to(tl.int32) + 1 - skipped) * SEAM, count)
    tl.debug_barrier()  # so that these stores come last
    again = 0
    while again < todo:
        slot = again + tl.arange(0, LANES)
        place = tl.where(inner, (skipped + slot // SEAM) * length - t0 + slot % SEAM - half, slot)
        wanted = (place >= 0) & (place < count)
        place = tl.where(wanted, place, 0)
        tl.store(Y + place, _direct(X + place, (t0 + place) % length, length, half, WIDTH), mask=wanted)
        again += LANES


def plan(x: Tensor, y: Tensor, width: int, hints: Config) -> Launch:
    """x and y are contiguous, and start on 16 bytes."""
    run, network = hints["run"], width <= reference.WIDEST_NETWORK
    block = hints["block"] if network else 256  # a wide window is much work, so spread it over more programs
    integers = (x.numel(), x.shape[-1], width // 2, block // run)
    constants = (width if network else 0, run)
    return Launch(median_kernel, -(-x.numel() // block), (x, y), integers, constants, hints["warps"], (0, 1))


def fill(x: Tensor, y: Tensor, width: int, hints: Config) -> None:
    plan(x.clone() if x.data_ptr() % 16 else x, y, width, hints).run()
