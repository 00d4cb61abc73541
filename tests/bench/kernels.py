"""Triton kernels as a user would write them, with faults that a config can switch on."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh


@triton.jit
def square(x):
    return x * x


@triton.jit
def snake_kernel(x_ptr, alpha_ptr, y_ptr, length, BLOCK: tl.constexpr, FAULT: tl.constexpr, ROWS: tl.constexpr = 0):
    row = tl.program_id(ROWS)
    t = tl.program_id(1 - ROWS) * BLOCK + tl.arange(0, BLOCK)
    at, alpha = row * length + t, tl.load(alpha_ptr + row).to(tl.float32)
    if FAULT == "no mask":
        x = tl.load(x_ptr + at).to(tl.float32)
        tl.store(y_ptr + at, x + square(tl.sin(alpha * x)) / alpha)
    else:
        x = tl.load(x_ptr + at, t < length).to(tl.float32)
        if FAULT == "far":
            tl.store(y_ptr + at.to(tl.int64) + (1 << 40), x)
        if FAULT == "before":
            x += 0 * tl.load(x_ptr + at - 2, t < length).to(tl.float32)
        if FAULT == "atomic":
            tl.atomic_add(y_ptr + at, 0.0)
        tl.store(y_ptr + at, x + square(tl.sin(alpha * x)) / alpha, t < length - 3 * (FAULT == "short"))


def snake(x, alpha, BLOCK=256, num_warps=4, FAULT="", ROWS=0):
    """`ROWS` is the axis of the grid that runs over the rows."""
    y, (rows, length) = torch.empty_like(x), x.shape
    snake_kernel[lambda meta: (rows, triton.cdiv(length, meta["BLOCK"]))[:: 1 - 2 * ROWS]](
        x, alpha, y, length, BLOCK=BLOCK, FAULT=FAULT, ROWS=ROWS, num_warps=num_warps
    )
    return y


def snake_reference(x, alpha):
    return x + torch.sin(alpha[:, None] * x) ** 2 / alpha[:, None]


@triton.jit
def energy_kernel(x_ptr, y_ptr, length, BLOCK: tl.constexpr = 64):
    """It computes in the input's type, loops, and calls libdevice in three spellings."""
    t, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], x_ptr.dtype.element_ty)
    for start in range(0, length, BLOCK):
        x = tl.load(x_ptr + tl.program_id(0) * length + start + t, start + t < length, 0.0)
        total += x * x
    mean = tl.sum(total, 0).to(tl.float32) / length
    tl.store(y_ptr + tl.program_id(0), libdevice.pow(tanh(mean), 2.0) + tl.extra.cuda.libdevice.log1p(mean))


def energy(x, kernel=energy_kernel):
    kernel[(len(x),)](x, y := x.new_empty(len(x)), x.shape[1])
    return y


def energy_reference(x):
    return (mean := (x * x).mean(1)).tanh() ** 2 + mean.log1p()


@triton.jit
def peak_kernel(x_ptr, y_ptr, LENGTH: tl.constexpr):
    tl.store(y_ptr, tl.load(x_ptr + tl.arange(0, LENGTH)).max())


@triton.jit
def matmul_kernel(a_ptr, b_ptr, c_ptr, N: tl.constexpr, PRECISION: tl.constexpr = None):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(c_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision=PRECISION))


def matmul(a, b):
    matmul_kernel[(1,)](a, b, c := torch.empty_like(a), len(a), num_warps=8)
    return c


@triton.jit
def hold_kernel(x_ptr, y_ptr, BLOCK: tl.constexpr):
    """Every sample must stay in a register until the sum is known."""
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(y_ptr + tl.arange(0, BLOCK), x - tl.sum(x, 0) / BLOCK)


def centre(x, num_warps):
    hold_kernel[(1,)](x, y := torch.empty_like(x), len(x), num_warps=num_warps)
    return y


@triton.jit
def queue_kernel(x_ptr, y_ptr, next_ptr):
    at = tl.atomic_add(next_ptr, 1)
    tl.store(y_ptr + at, tl.load(x_ptr + at))


def queued_copy(x):
    queue_kernel[(len(x),)](x, y := torch.empty_like(x), x.new_zeros(1, dtype=torch.int32))
    return y


@triton.jit
def overlap_add_kernel(frames_ptr, y_ptr, lock_ptr, HOW: tl.constexpr):
    at, frame = 32 * tl.program_id(0) + tl.arange(0, 64), tl.load(frames_ptr + 64 * tl.program_id(0) + tl.arange(0, 64))
    if HOW == "atomic":
        tl.atomic_add(y_ptr + at, frame)
    else:
        if HOW == "lock":
            while tl.atomic_cas(lock_ptr, 0, 1) == 1:
                pass
        tl.store(y_ptr + at, tl.load(y_ptr + at) + frame)
        if HOW == "lock":
            tl.atomic_xchg(lock_ptr, 0)


def overlap_add(frames, HOW):
    y = frames.new_zeros(32 * len(frames) + 32)
    overlap_add_kernel[(len(frames),)](frames, y, frames.new_zeros(1, dtype=torch.int32), HOW)
    return y


@triton.jit
def descriptor_kernel(x_ptr, y_ptr, rows, length):
    x = tl.make_tensor_descriptor(x_ptr, [rows, length], [length, 1], [4, 64])
    y = tl.make_tensor_descriptor(y_ptr, [rows, length], [length, 1], [4, 64])
    y.store([0, 64 * tl.program_id(0)], 2 * x.load([0, 64 * tl.program_id(0)]))


@triton.jit
def sum_of_squares_kernel(x_ptr, total_ptr, length, BLOCK: tl.constexpr, FAULT: tl.constexpr = ""):
    tl.static_assert(BLOCK >= 32)
    t = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + t, t < length - (FAULT == "short"), 0.0)
    tl.atomic_add(total_ptr, tl.sum(x * x, 0))


@triton.jit
def pointwise_conv_kernel(x_ptr, weight_ptr, y_ptr, length, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    c, t = tl.arange(0, CHANNELS)[:, None], tl.arange(0, BLOCK)
    x = tl.load(x_ptr + c * length + t[None, :], t[None, :] < length, 0.0)
    y = tl.sum(tl.load(weight_ptr + tl.program_id(0) * CHANNELS + c) * x, 0)
    tl.store(y_ptr + tl.program_id(0) * length + t, y, t < length)


class PointwiseConv(torch.autograd.Function):
    """A convolution of one tap, on [channels, length]. `gain` is the factor by which the weight's gradient is off."""

    @staticmethod
    def forward(ctx, x, weight, gain, extra_rows):
        ctx.save_for_backward(x, weight)
        ctx.gain, y = gain, x.new_empty(len(weight), x.shape[1])
        pointwise_conv_kernel[(len(weight) + extra_rows,)](x, weight, y, x.shape[1], len(x), 64)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return weight[..., 0].T @ grad, ctx.gain * (grad @ x.T)[..., None], None, None


@triton.jit
def double_kernel(x_ptr, y_ptr, total, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, 2 * tl.load(x_ptr + at, mask=at < total), mask=at < total)
