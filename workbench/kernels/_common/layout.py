"""Channels-last signals: the shape is [B, C, T], as PyTorch expects, and the memory is a contiguous [B, T, C]."""

import numpy as np
import torch
from torch import Tensor

from .validation import dense_and_aligned

_LARGE = 1 << 22  # bytes. From here on, NumPy asks for huge pages


def channels_last(x: Tensor) -> Tensor:
    """It is copied only if it has another layout, or is not 16-byte aligned."""
    batch, channels, length = x.shape
    if x.stride() == (channels * length, 1, channels) and not x.data_ptr() % 16 and not x.is_neg():
        return x
    return dense_and_aligned(x.mT).view(-1).view(batch, length, channels).mT


def empty_channels_last(shape: tuple[int, ...], like: Tensor) -> Tensor:
    batch, channels, length = shape
    if like.is_cpu and (size := batch * channels * length * like.itemsize) >= _LARGE:
        # NumPy asks Linux for huge pages, and PyTorch does not. With small pages, the first write to a fresh signal
        # takes longer than the kernel that computes it.
        memory = torch.from_numpy(np.empty(size + 64, np.uint8))
        return memory[-memory.data_ptr() % 64 :][:size].view(like.dtype).view(batch, length, channels).mT
    return like.new_empty_strided(shape, (channels * length, 1, channels))
