"""Helpers for the signals of a traced vocoder. None waits for the GPU, so all can be captured in a CUDA graph.

These signals are channels-last: the shape is [B, C, T], as PyTorch expects, and the memory is a contiguous [B, T, C].
"""

import numpy as np
import torch
from torch import Tensor

from .validation import dense_and_aligned

_LARGE = 1 << 22  # bytes; NumPy asks for huge pages for arrays of this size or more


def channels_last(x: Tensor) -> Tensor:
    """Return x [B, C, T] as a channels-last, 16-byte aligned tensor. It is copied only if it is not one."""
    batch, channels, length = x.shape
    if x.stride() == (channels * length, 1, channels) and not x.data_ptr() % 16 and not x.is_neg():
        return x
    return dense_and_aligned(x.mT).view(-1).view(batch, length, channels).mT


def empty_channels_last(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return an uninitialised channels-last tensor [B, C, T], with the dtype and device of `like`."""
    batch, channels, length = shape
    if like.is_cpu and (size := batch * channels * length * like.itemsize) >= _LARGE:
        # NumPy asks Linux for huge pages, and PyTorch does not. With small pages, the first write to a fresh signal
        # takes longer than the kernel that computes it.
        memory = torch.from_numpy(np.empty(size + 64, np.uint8))
        return memory[-memory.data_ptr() % 64 :][:size].view(like.dtype).view(batch, length, channels).mT
    return like.new_empty_strided(shape, (channels * length, 1, channels))


def round_to_tf32(x: Tensor) -> Tensor:
    """Round float32 values to TF32's 11 significant bits, as the Triton function of this name does."""
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


def zero_past_end(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Return x [B, C, T] with clip b zeroed from time `lengths[b, 0]` on, even where it holds NaN."""
    return x if lengths is None else x.where(torch.arange(x.shape[2], device=x.device) < lengths[:, :1, None], 0)
