"""A checksum of CPU tensors. It notices writes that PyTorch does not count, and runs at the speed of memory."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import uint32, uint64
from torch import Tensor

from .numba_utils import jit, parallel_for

_BLOCK = 1 << 20  # bytes


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@jit
def _hash(words: np.ndarray) -> Any:
    """Each word is weighted by a scrambled form of its position, so moving or negating values changes the sum too."""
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
        sums[index] = _hash(numba.carray(_pointer(address), size // 4, np.uint32))
        sums[index] += _hash(numba.carray(_pointer(address + size // 4 * 4), size % 4, np.uint8))


def checksum(tensors: Sequence[Tensor]) -> bytes:
    """Of their whole storages, each of which is read once."""
    storages = {storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, tensors)}
    blocks = [(at + i, min(_BLOCK, size - i)) for at, size in storages.items() for i in range(0, size, _BLOCK)]
    table, sums = np.array(blocks, np.int64).reshape(-1, 2), np.empty(len(blocks), uint64)
    parallel_for("checksum", _hash_blocks, len(blocks), sum(storages.values()) // 4, table, sums, openmp=True)
    return sums.tobytes()
