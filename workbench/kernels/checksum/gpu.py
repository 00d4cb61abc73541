"""The checksum in Triton. One launch reads every tensor, as each program looks up its own address."""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from .._common.launch import Launch

WORDS = 4096  # per step of the loop


@triton.jit
def _hash(words: tl.tensor, position: tl.tensor) -> tl.tensor:
    key = (position + 1).to(tl.uint32) * 0x9E3779B1
    key ^= key >> 15
    return (words ^ key).to(tl.uint64) * (key | 1).to(tl.uint64)


@triton.jit
def checksum_kernel(
    blocks_ptr: tl.tensor, sums_ptr: tl.tensor, WORDS: tl.constexpr, NUM_THREADS: tl.constexpr, USE_PTX: tl.constexpr
) -> None:
    address = tl.load(blocks_ptr + 2 * tl.program_id(0))
    size = tl.load(blocks_ptr + 2 * tl.program_id(0) + 1).to(tl.int32)
    words_ptr, count = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16), size // 16 * 4
    total = tl.zeros([WORDS], tl.uint64)
    for start in range(0, count, WORDS):
        i = tl.multiple_of(start, WORDS) + tl.arange(0, WORDS)
        total += _hash(tl.load(words_ptr + i, mask=i < count, other=0), i)
    j = 4 * count + tl.arange(0, 16)  # the bytes after the last whole vector
    tail = tl.load(address.to(tl.pointer_type(tl.uint8)) + j, mask=j < size, other=0)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(total) + tl.sum(_hash(tail.to(tl.uint32), j)))


def make_launch(blocks: Tensor, sums: Tensor) -> Launch:
    return Launch(checksum_kernel, len(sums), (blocks, sums), (), (WORDS,), 8)


def bind(blocks: Tensor, sums: Tensor) -> Callable[[], None]:
    return functools.partial(make_launch(blocks, sums).bind(), blocks, sums)
