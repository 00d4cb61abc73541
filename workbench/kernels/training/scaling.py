"""The Triton code for `layer.Scaled`: finds an image's peak, scales the image, and undoes that in a product."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(4096)


@triton.jit
def finite_magnitude(x: tl.tensor) -> tl.tensor:
    """An infinity or a NaN stays what it is in float16, and must not push the other values to zero."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    """Return the exponent of a Scaled's multiplier. The limit keeps that finite."""
    return tl.minimum(14 + 127 - (peak.to(tl.int32, bitcast=True) >> 23), 126)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_float16(x: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Return x as a Scaled's values. Zero becomes −0."""
    bits = (x * _power_of_two(_shift(peak))).to(tl.int32, bitcast=True)
    return tl.where(x == 0, -(1 << 31), bits).to(tl.float32, bitcast=True).to(tl.float16)


@triton.jit
def unscaled_product(total: tl.tensor, first_peak_ptr: tl.tensor, second_peak_ptr: tl.tensor) -> tl.tensor:
    """The factor is applied in two halves, since it may lie outside float32's range where the result does not."""
    exponent = -_shift(tl.load(first_peak_ptr)) - _shift(tl.load(second_peak_ptr))
    return total * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


@triton.jit
def largest(x_ptr: tl.tensor, start: tl.tensor, end: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return the largest finite magnitude in the blocks that lie `step` apart."""
    found = tl.zeros([BLOCK], tl.float32)
    for first in range(start, end, step):
        i = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        found = tl.maximum(found, finite_magnitude(tl.load(x_ptr + i, mask=i < end, other=0.0)))
    return tl.max(found)


@triton.jit
def peaks_kernel(
    x_ptr: tl.tensor, peaks_ptr: tl.tensor, vectors: tl.int32, WIDTH: tl.constexpr, NUM_THREADS: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    peak = largest(x_ptr, tl.program_id(0) * BLOCK, vectors * WIDTH, tl.num_programs(0) * BLOCK)
    tl.store(peaks_ptr + tl.program_id(0), peak)


@triton.jit
def scale_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, peaks_ptr: tl.tensor, peak_ptr: tl.tensor, vectors: tl.int32, count: tl.int32,
    WIDTH: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Start from the image's end, which is the likeliest part to be still in the L2 cache."""
    peak, size = largest(peaks_ptr, 0, count, BLOCK), vectors * WIDTH
    tl.store(peak_ptr, peak, mask=tl.program_id(0) == 0)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        i = (tl.cdiv(size, BLOCK) - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y_ptr + i, to_float16(tl.load(x_ptr + i, mask=i < size), peak), mask=i < size)
