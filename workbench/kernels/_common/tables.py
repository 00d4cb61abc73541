"""Tables of addresses and sizes on the device, through which one launch reaches many tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from .torch_internals import tensor_from_arguments


class Indirect(NamedTuple):
    """Stands for a contiguous tensor whose address changes from one replay of a CUDA graph to the next."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    slot: Tensor  # int64 [1], which holds the address


class Tables:
    """Holds the tables that a CUDA graph reads. They cannot be uploaded while it is being captured."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._memory, self._values = torch.empty(capacity, dtype=torch.int64, device=device), list[int]()

    def append(self, values: Sequence[int]) -> Tensor:
        self._values += values
        return self._memory.narrow(0, len(self._values) - len(values), len(values))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Enclose the capture. The tables are uploaded when it has ended."""
        token = _tables.set(self)
        try:
            yield
        finally:
            _tables.reset(token)
        write(self._memory[: len(self._values)], self._values)


_tables: ContextVar[Tables | None] = ContextVar("tables", default=None)


def write(table: Tensor, values: Sequence[int]) -> Tensor:
    """Fill a table, without waiting for the device."""
    return table.copy_(
        torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=table.is_cuda), non_blocking=True
    )


def upload(items: Sequence[Tensor | int | None], device: torch.device) -> Tensor:
    """Return a table of these numbers and tensors' addresses. The address of None is 0."""
    values = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in items]
    if tables := _tables.get():
        return tables.append(values)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # the user's graph would outlive our memory
        return tensor_from_arguments(values, device)
    return write(torch.empty(len(values), dtype=torch.int64, device=device), values)
