"""A checksum of tensors. It detects writes that bypass `Tensor._version`, and runs at memory bandwidth.

Each 32-bit word is weighted by a scrambled form of its position, so moving or negating values changes the sum too.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend

BLOCK = 1 << 16  # bytes per partial sum


def _storages(tensors: Iterable[Tensor]) -> Iterable[torch.UntypedStorage]:
    return {(t.device, (s := t.untyped_storage()).data_ptr()): s for t in tensors}.values()


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _hash_in_pytorch(tensors: Sequence[Tensor], device: torch.device, sums: Tensor) -> None:
    """Write one hash of all the storages to `sums`, as the fallback for the kernel. It does not wait for the GPU."""
    parts = [_as_bytes(storage) for storage in _storages(tensors) if storage.device == device]
    words = torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % 4)]).view(torch.int32)
    total, step = words.new_zeros((), dtype=torch.int64), 1 << 22  # in chunks, as words are widened to int64
    for start in range(0, len(words), step):
        key = torch.arange(start + 1, min(start + step, len(words)) + 1, device=device) * 0x9E3779B1 & 0xFFFFFFFF
        key ^= key >> 15
        total += ((words[start : start + step] ^ key) * (key | 1)).sum()
    sums.copy_(total.repeat(len(sums)), non_blocking=True)


class Checksum:
    """A checksum of the tensors' whole storages. A storage that several tensors share is read once.

    If it is `sampled`, it reads only the start of every sixteenth block, which shows a write to a whole tensor.
    """

    def __init__(self, tensors: Sequence[Tensor], device: torch.device, backend: str, *, sampled: bool = False) -> None:
        self._tensors, self._device, self.backend = tensors, device, backend
        self._size, self._pitch = (256, 16 * BLOCK) if sampled else (BLOCK, BLOCK)
        self._addresses: list[int] | None = None
        self._done: torch.cuda.Event | None = None

    def _locate(self) -> None:
        """Build the table of (address, bytes) through which the kernel reads the storages.

        A storage that the kernel cannot read is left out; `result` copies all of it to the host instead.
        """
        if self._done:  # the GPU must finish writing the previous sums before their buffer is freed
            self._done.synchronize()
        blocks, self._copied = list[tuple[int, int]](), list[Tensor]()
        for storage in _storages(self._tensors):
            at, size = storage.data_ptr(), storage.nbytes()
            if storage.device == self._device and not (at % 16 and self.backend == "triton"):
                blocks += [(at + start, min(self._size, size - start)) for start in range(0, size, self._pitch)]
            else:
                self._copied.append(_as_bytes(storage))
        table = torch.tensor(blocks, dtype=torch.int64, device=self._device).view(-1, 2)
        # A GPU writes its sums straight to pinned memory, except under ZLUDA, where we do not pin memory.
        pinned = self._device.type == "cuda" and not runtime.under_zluda(self._device)
        self._sums = torch.empty(
            len(table), dtype=torch.int64, device="cpu" if pinned else self._device, pin_memory=pinned
        )
        self._done = torch.cuda.Event() if pinned else None
        self._hash: Callable[[], None] = lambda: None
        if blocks:
            self._hash = load_backend(__name__, self.backend).bind(table, self._sums)

    def start(self, stream: Any = None) -> None:
        """Start to compute the checksum, without waiting for a GPU. Passing its current `stream` saves a look-up."""
        addresses = list(map(Tensor.data_ptr, self._tensors))
        try:
            if addresses != self._addresses:
                self._locate()
            self._hash()
        except runtime.KernelError as error:
            runtime.warn_kernel_fallback(error)
            self._hash = functools.partial(_hash_in_pytorch, self._tensors, self._device, self._sums)
            self._hash()
        self._addresses = addresses
        if self._done:
            self._done.record(stream or torch.cuda.current_stream(self._device))

    def result(self) -> list[bytes]:
        """Return the checksum. This waits for it, but not for any work that was queued after `start`."""
        if self._done:
            self._done.synchronize()
        return [each.numpy(force=True).tobytes() for each in (self._sums, *self._copied)]
