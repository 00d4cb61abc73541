"""The checksum in Numba."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import uint32, uint64
from torch import Tensor

from .._common.numba_launch import array_at
from .._common.numba_utils import jit, parallel_for


@jit
def _hash(words: np.ndarray) -> Any:
    total = uint64(0)
    for i in range(len(words)):
        key = uint32(uint32(i + 1) * uint32(0x9E3779B1))
        key = uint32(key ^ (key >> uint32(15)))
        total += uint64(uint32(words[i] ^ key)) * uint64(uint32(key | uint32(1)))
    return total


@jit
def _hash_blocks(first: int, last: int, blocks: np.ndarray, sums: np.ndarray) -> None:
    for index in range(first, last):
        address, size = blocks[index]
        sums[index] = _hash(array_at(address, 0, size // 4, uint32(0)))
        sums[index] += _hash(array_at(address + size // 4 * 4, 0, size % 4, np.uint8(0)))


def bind(blocks: Tensor, sums: Tensor) -> Callable[[], None]:
    arguments = len(blocks), int(blocks[:, 1].sum()) // 4, blocks.numpy(), sums.numpy().view(uint64)
    return functools.partial(parallel_for, "checksum", _hash_blocks, *arguments, openmp=True)
