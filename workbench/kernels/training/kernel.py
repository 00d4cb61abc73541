"""The three products of a trained convolution in Triton, as implicit GEMMs on channels-last images.

A row of a product is one pixel of one clip. Tiles run across the batch, since a discriminator's deep layers have few
pixels in a clip. The other axis of the im2col matrix runs over taps and channels together, so a layer with one input
channel fills its tiles too. Offsets have 32 bits.

With few output channels, a product is bound by loading each input once for every tap. So FOLD neighbouring outputs
along W may share a row, as further columns with their taps shifted. That loads less, and multiplies some zeros.
"""

import triton
import triton.language as tl

from .._common.triton_utils import column_parts, in_range, rotated
from ..snake.backward.gpu import parameter_gradients, snake_backward
from ..snake.gpu import activate, channel_parameters
from .scaling import finite_magnitude, unscaled_product

FAR = tl.constexpr(1 << 29)  # a coordinate that is outside every image


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, WIDEN: tl.constexpr) -> tl.tensor:
    """WIDEN is for Triton's interpreter, whose `dot` has no bfloat16."""
    if WIDEN:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _gather(x_ptr: tl.tensor, rows: tl.tuple, columns: tl.tuple, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load a tile of the im2col matrix. Its rows and its columns each add to h, to w and to the offset."""
    h, w = rows[0][:, None] + columns[0][None, :], rows[1][:, None] + columns[1][None, :]
    inside = in_range(h, height) & in_range(w, width)
    return tl.load(x_ptr + (rows[2][:, None] + columns[2][None, :]), mask=inside, other=0.0)


@triton.jit
def _load_if(exists: tl.tensor, pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A mask stands in for a branch, so that the loads of several images overlap."""
    return tl.load(pointers, mask=live & (tl.full(live.shape, exists, tl.int32) > 0), other=0.0).to(tl.float32)


@triton.jit
def _finish(
    v: tl.tensor, at: tl.tensor, live: tl.tensor, channel: tl.tensor, pointers: tl.tuple, flags: tl.tuple,
    sums: tl.tuple, SNAKE: tl.constexpr, LOG_SCALE: tl.constexpr, BACKWARD: tl.constexpr, USE_PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply `layer.Epilogue` to a tile, store it, and return its magnitudes. `sums` has pointers, mask and stride."""
    y_ptr, kept_ptr, first_ptr, second_ptr, bias_ptr, alpha_ptr, beta_ptr = pointers
    has_bias, has_first, has_second, factor, is_leaky, slope, keep_input, has_sums = flags
    sums_ptrs, exists, sums_stride = sums
    if SNAKE:
        alpha, gain = channel_parameters(alpha_ptr, beta_ptr, channel, LOG_SCALE, USE_PTX)
    if BACKWARD:
        u = _load_if(1 if SNAKE else is_leaky, kept_ptr + at, live)
        first, second = _load_if(has_first, first_ptr + at, live), _load_if(has_second, second_ptr + at, live)
        v = tl.where(live, v + first, 0.0)
        if SNAKE:
            v, for_alpha, for_beta = snake_backward(v, u, alpha[None, :], gain[None, :])
            both = parameter_gradients(
                beta_ptr + channel, tl.sum(for_alpha, 0), tl.sum(for_beta, 0), alpha, gain, LOG_SCALE
            )
            tl.store(sums_ptrs + sums_stride, both[0], mask=exists)
            tl.store(sums_ptrs + 2 * sums_stride, both[1], mask=exists)
        elif is_leaky > 0:
            # If the types differ, u has a Scaled's values, whose sign bit is clear only where the output was positive.
            is_positive = u > 0 if kept_ptr.dtype == y_ptr.dtype else u.to(tl.int32, bitcast=True) >= 0
            v = tl.where(is_positive, v, tl.where(slope == 0, 0.0, v * slope))
        v = (v + second) * factor
        if has_sums > 0:
            tl.store(sums_ptrs, tl.sum(v, 0), mask=exists)
    else:
        v += _load_if(has_bias, bias_ptr + channel, exists)[None, :]
        if has_first + has_second > 0:
            v += _load_if(has_first, first_ptr + at, live) + _load_if(has_second, second_ptr + at, live)
        v *= factor
        if keep_input > 0:
            tl.store(kept_ptr + at, v, mask=live)
        if SNAKE:
            v = activate(v, alpha[None, :], gain[None, :], False)
        else:
            v = tl.where((v < 0) & (is_leaky > 0), tl.where(slope == 0, 0.0, v * slope), v)
    tl.store(y_ptr + at, v, mask=live)
    return tl.where(live, finite_magnitude(v), 0.0)


@triton.jit
def epilogue_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, kept_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor,
    bias_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, sums_ptr: tl.tensor, peaks_ptr: tl.tensor,
    has_bias: tl.int32, has_first: tl.int32, has_second: tl.int32, factor: tl.float32, is_leaky: tl.int32,
    slope: tl.float32, keep_input: tl.int32, has_sums: tl.int32, rows: tl.int32, vectors: tl.int32,
    SNAKE: tl.constexpr, LOG_SCALE: tl.constexpr, BACKWARD: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the epilogue alone, to an image of `vectors` × WIDTH channels."""
    channels = vectors * WIDTH
    tile, block = tl.program_id(0) // tl.cdiv(channels, BLOCK_N), tl.program_id(0) % tl.cdiv(channels, BLOCK_N)
    row, n = tile * BLOCK_M + tl.arange(0, BLOCK_M), block * BLOCK_N + tl.arange(0, BLOCK_N)
    at, live = row[:, None] * channels + n[None, :], (row < rows)[:, None] & (n < channels)[None, :]
    pointers = y_ptr, kept_ptr, first_ptr, second_ptr, bias_ptr, alpha_ptr, beta_ptr
    flags = has_bias, has_first, has_second, factor, is_leaky, slope, keep_input, has_sums
    sums = sums_ptr + tile * channels + n, n < channels, tl.cdiv(rows, BLOCK_M) * channels
    v = tl.load(x_ptr + at, mask=live, other=0.0).to(tl.float32)
    v = _finish(v, at, live, tl.minimum(n, channels - 1), pointers, flags, sums, SNAKE, LOG_SCALE, BACKWARD, USE_PTX)
    if y_ptr.dtype.element_ty == tl.float32:
        tl.store(peaks_ptr + tl.program_id(0), tl.max(v))


@triton.jit
def _phase(phase: tl.tensor, phases: tl.tensor, padding: tl.tensor, taps: tl.tensor) -> tl.tuple:
    """Along one axis, return the first tap that meets an input at this phase, that input, and the number of taps."""
    first = (padding - phase + phases * (tl.abs(padding) + 1)) % phases
    return first, (phase + first - padding) // phases, tl.cdiv(taps - first, phases)


@triton.jit
def product_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, kept_ptr: tl.tensor, first_ptr: tl.tensor, second_ptr: tl.tensor,
    bias_ptr: tl.tensor, alpha_ptr: tl.tensor, beta_ptr: tl.tensor, sums_ptr: tl.tensor, peaks_ptr: tl.tensor,
    w_ptr: tl.tensor, x_peak_ptr: tl.tensor, w_peak_ptr: tl.tensor,
    has_bias: tl.int32, has_first: tl.int32, has_second: tl.int32, factor: tl.float32, is_leaky: tl.int32,
    slope: tl.float32, keep_input: tl.int32, has_sums: tl.int32, batch: tl.int32, groups: tl.int32,
    vectors: tl.int32, height: tl.int32, width: tl.int32, out_height: tl.int32, out_width: tl.int32,
    taps_h: tl.int32, taps_w: tl.int32, stride_h: tl.int32, stride_w: tl.int32, phases_h: tl.int32, phases_w: tl.int32,
    padding_h: tl.int32, padding_w: tl.int32, dilation_h: tl.int32, dilation_w: tl.int32, chunks: tl.int32,
    SNAKE: tl.constexpr, LOG_SCALE: tl.constexpr, BACKWARD: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOLD: tl.constexpr, PART_N: tl.constexpr, CHUNK: tl.constexpr,
    WIDEN: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve groups of `chunks` × CHUNK channels to groups of `vectors` × WIDTH, and apply the epilogue.

    A transposed convolution, and so the input's gradient, is an ordinary one of an input with `phases` − 1 zeros after
    each pixel. A program takes outputs of one phase, and skips the taps that meet those zeros.
    """
    outputs, channels = vectors * WIDTH, chunks * CHUNK if CHUNK == BLOCK_K else CHUNK
    blocks, apart = tl.cdiv(FOLD * outputs, BLOCK_N), phases_w if FOLD == 1 else 1  # a folded row has all W's phases
    block, group = tl.program_id(0) % blocks, tl.program_id(0) // blocks % groups
    tile = tl.program_id(0) // (blocks * groups)
    phase_w, phase_h = tile % apart, tile // apart % phases_h
    first_h, origin_h, count_h = _phase(phase_h, phases_h, padding_h, taps_h)
    first_w, origin_w, count_w = _phase(phase_w, phases_w, padding_w, taps_w + (FOLD - 1) * stride_w)

    rows_h, rows_w = tl.cdiv(out_height, phases_h), tl.cdiv(out_width, apart * FOLD)
    row = tile // (phases_h * apart) * BLOCK_M + tl.arange(0, BLOCK_M)
    clip, i, j = row // (rows_h * rows_w), row // rows_w % rows_h, row % rows_w
    h, w = i * stride_h + origin_h, j * (stride_w * FOLD * apart // phases_w) + origin_w
    rows = tl.where(clip < batch, h, FAR), w, (((clip * height + h) * width + w) * groups + group) * channels
    column = block * BLOCK_N + tl.arange(0, BLOCK_N)
    fold, channel = column // outputs, group * outputs + column % outputs
    shift = first_w - fold * stride_w if FOLD > 1 else first_w
    w_ptrs = w_ptr + ((channel * taps_h + first_h) * taps_w + shift)[None, :] * channels

    v = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    per_count = tl.cdiv(1 << 20, tl.maximum(count_w, 1))  # multiplying by it divides up to 1024 taps exactly
    for step in range(tl.cdiv(count_h * count_w * channels, BLOCK_K)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)
        tap = tl.full([BLOCK_K], step // chunks, tl.int32) if CHUNK == BLOCK_K else k // CHUNK
        c = k - tap * channels if CHUNK == BLOCK_K else k % CHUNK
        tap_h = tap * per_count >> 20
        tap_w = tap - tap_h * count_w
        down, across = tap_h * dilation_h, tap_w * dilation_w
        columns = tl.where(tap_h < count_h, down, FAR), across, (down * width + across) * groups * channels + c
        x = _gather(x_ptr, rows, columns, height, width)
        at, exists = (tap_h * phases_h * taps_w + tap_w * phases_w) * channels + c, (tap_h < count_h)[:, None]
        if FOLD > 1:
            exists &= in_range((tap_w * phases_w)[:, None] + shift[None, :], taps_w)
        v = _dot(x, tl.load(w_ptrs + at[:, None], mask=exists, other=0.0), v, WIDEN)
    if x_ptr.dtype != y_ptr.dtype:  # the operands are Scaled
        v = unscaled_product(v, x_peak_ptr, w_peak_ptr)

    h, w = i * phases_h + phase_h, (j * apart + phase_w) * FOLD
    pixel = tl.where((clip < batch) & (h < out_height), w, FAR)
    start = ((clip * out_height + h) * out_width + w) * groups * outputs
    pointers = y_ptr, kept_ptr, first_ptr, second_ptr, bias_ptr, alpha_ptr, beta_ptr
    flags = has_bias, has_first, has_second, factor, is_leaky, slope, keep_input, has_sums
    sums_ptr, sums_stride = sums_ptr + tile * FOLD * groups * outputs, tl.num_programs(0) // blocks * FOLD * outputs
    pending, peak = column_parts(v, PART_N), tl.zeros([BLOCK_M], tl.float32)
    # The tile goes through the epilogue in parts. That needs fewer registers, so another program can run meanwhile.
    for part in range(tl.cdiv(tl.minimum(FOLD * outputs - block * BLOCK_N, BLOCK_N), PART_N)):
        y, pending = pending[0], rotated(pending)
        n = block * BLOCK_N + part * PART_N + tl.arange(0, PART_N)
        later = n // outputs
        own, exists = (later * (groups - 1) + group) * outputs + n, later < FOLD
        live = pixel[:, None] + tl.where(exists, later, FAR)[None, :] < out_width
        place, sums = start[:, None] + own[None, :], (sums_ptr + own, exists, sums_stride)
        found = _finish(
            y, place, live, group * outputs + n % outputs, pointers, flags, sums, SNAKE, LOG_SCALE, BACKWARD, USE_PTX
        )
        peak = tl.maximum(peak, tl.max(found, 1))
    if y_ptr.dtype.element_ty == tl.float32:
        tl.store(peaks_ptr + tl.program_id(0), tl.max(peak))


@triton.jit
def _quotient(n: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """Return n // d for 0 ≤ n < 2³¹, given `gpu.reciprocal(d)`."""
    high = tl.umulhi((2 * n).to(tl.uint32), (reciprocal >> 8).to(tl.uint32))
    return (high >> (reciprocal & 255).to(tl.uint32)).to(tl.int32)


@triton.jit
def weight_gradient_kernel(
    x_ptr: tl.tensor, grad_ptr: tl.tensor, partial_ptr: tl.tensor, x_peak_ptr: tl.tensor, grad_peak_ptr: tl.tensor,
    rows: tl.int32, steps: tl.int32, groups: tl.int32, vectors: tl.int32, per_height: tl.int64, per_width: tl.int64,
    height: tl.int32, width: tl.int32, out_height: tl.int32, out_width: tl.int32, taps_h: tl.int32, taps_w: tl.int32,
    stride_h: tl.int32, stride_w: tl.int32, padding_h: tl.int32, padding_w: tl.int32, dilation_h: tl.int32,
    dilation_w: tl.int32, chunks: tl.int32, is_scaled: tl.int32, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, FOLD: tl.constexpr, CHUNK: tl.constexpr, WIDEN: tl.constexpr,
    NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the transposed im2col matrix by the gradient, over one share of `steps` × BLOCK_M rows (split-K).

    The result is [shares × FOLD, output channels, taps, channels]. The caller adds up the shares, in a fixed order.
    """
    outputs, channels, span = vectors * WIDTH, chunks * CHUNK, taps_w + (FOLD - 1) * stride_w
    parts, blocks = tl.cdiv(taps_h * span * channels, BLOCK_K), tl.cdiv(FOLD * outputs, BLOCK_N)
    k = tl.program_id(0) % parts * BLOCK_K + tl.arange(0, BLOCK_K)
    column = tl.program_id(0) // parts % blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    group, share = tl.program_id(0) // (parts * blocks) % groups, tl.program_id(0) // (parts * blocks * groups)
    tap, c, fold = k // CHUNK // chunks, k // CHUNK % chunks * CHUNK + k % CHUNK, column // outputs
    tap_h, tap_w = tap // span, tap % span
    down, across = tap_h * dilation_h - padding_h, tap_w * dilation_w - padding_w
    columns = tl.where(tap_h < taps_h, down, FAR), across, ((down * width + across) * groups + group) * channels + c
    own, later = (fold * (groups - 1) + group) * outputs + column, tl.where(fold < FOLD, fold, FAR)

    total = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    for step in range(share * steps, tl.minimum((share + 1) * steps, tl.cdiv(rows, BLOCK_M))):
        row = step * BLOCK_M + tl.arange(0, BLOCK_M)
        line = _quotient(row, per_width)
        clip, j = _quotient(line, per_height), (row - line * tl.cdiv(out_width, FOLD)) * FOLD
        h, w = (line - clip * out_height) * stride_h, j * stride_w
        pixels = tl.where(row < rows, h, FAR), w, ((clip * height + h) * width + w) * groups * channels
        x = _gather(x_ptr, pixels, columns, height, width)
        at = ((line * out_width + j) * groups * outputs)[:, None] + own[None, :]
        live = tl.where(row < rows, j, FAR)[:, None] + later[None, :] < out_width
        total = _dot(tl.trans(x), tl.load(grad_ptr + at, mask=live, other=0.0), total, WIDEN)
    if is_scaled > 0:
        total = unscaled_product(total, x_peak_ptr, grad_peak_ptr)
    start = ((share * FOLD * groups * outputs + own) * taps_h * taps_w - fold * stride_w) * channels
    exists = in_range(tl.where(tap_h < taps_h, tap_w, FAR)[:, None] - (fold * stride_w)[None, :], taps_w)
    place = ((tap_h * taps_w + tap_w) * channels + c)[:, None] + start[None, :]
    tl.store(partial_ptr + place, total, mask=exists & (fold < FOLD)[None, :])
