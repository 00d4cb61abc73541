"""What the PyTorch fallbacks of a traced vocoder's kernels share. None waits for the GPU, so all can be captured."""

import torch
from torch import Tensor


def round_to_tf32(x: Tensor) -> Tensor:
    """Float32 to 11 bits, as the Triton function of this name does."""
    return torch.where(x.isnan(), x, ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32))


def zero_past_end(x: Tensor, lengths: Tensor | None) -> Tensor:
    """x is [B, C, T], and `lengths[:, 0]` is where each row ends. What lies beyond may be NaN."""
    return x if lengths is None else x.where(torch.arange(x.shape[2], device=x.device) < lengths[:, :1, None], 0)
