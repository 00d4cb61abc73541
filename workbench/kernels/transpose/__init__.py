"""Copies an image between PyTorch's layout and channels-last, and changes its type on the way."""

import torch
from torch import Tensor

from .. import Kernel
from .._common.tables import Indirect
from ..training.layer import empty_image, in_2d


def _reference(source: Tensor, target: Tensor, to_image: bool, swapped: bool) -> None:
    if isinstance(source, Indirect) or isinstance(target, Indirect):
        raise RuntimeError("the kernel that copies a CUDA graph's results cannot be built")
    target.copy_(source)


KERNEL = Kernel(__name__, _reference)


def is_channels_last(x: Tensor) -> bool:
    return in_2d(x).is_contiguous(memory_format=torch.channels_last)


def to_channels_last(x: Tensor | Indirect, dtype: torch.dtype, swapped: bool, backend: str) -> Tensor:
    """Return x [B, C, ...] as a dense, aligned image. If `swapped`, H is the inner of its two axes in memory."""
    shape = (*x.shape[:2], x.shape[3], x.shape[2]) if swapped else x.shape
    if isinstance(x, Tensor):
        if x.dtype == dtype and is_channels_last(x.mT if swapped else x) and not x.data_ptr() % 16:
            return x
        backend = backend if x.is_contiguous() and x.shape[1] > 1 else "torch"
    y = empty_image(shape, x if isinstance(x, Tensor) else x.slot, dtype)
    KERNEL.run_in_graph(backend, x, y := y.mT if swapped else y, True, swapped)
    return y


def to_contiguous(x: Tensor, dtype: torch.dtype, backend: str, slot: Tensor | None = None) -> Tensor | Indirect:
    """Return a copy of an image in PyTorch's layout. With a `slot`, it is written to the address in that."""
    y = x.new_empty(x.shape, dtype=dtype) if slot is None else Indirect(tuple(x.shape), dtype, slot)
    KERNEL.run_in_graph(backend, x, y, False, not is_channels_last(x))
    return y
