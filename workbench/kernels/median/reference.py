"""The median filter in plain PyTorch: the specification."""

import torch
from torch import Tensor

MAX_NETWORK_WIDTH = 15  # a sorting network grows with the square of the width, and so does its time to compile

# The kernels compare floats as integer keys. Flipping all but the sign bit of a negative float makes integer order
# match float order, with NaNs at both ends. Subtracting NAN_OFFSET wraps the lower NaNs round to the top, so that every
# NaN sorts last, as in torch.sort.
NAN_OFFSET = 0x7FFFFF


def needs_filtering(x: Tensor, width: int) -> bool:
    """Return False if x passes through unchanged: the window is one sample, or the rows are too short to reflect."""
    return width > 1 and x.shape[-1] > width // 2


def median_filter(x: Tensor, width: int) -> Tensor:
    """Return the median of each `width` neighbours along the last axis of x, with the edges reflected."""
    if not needs_filtering(x, width) or x.numel() == 0:
        return x.clone(memory_format=torch.contiguous_format)
    half = width // 2
    before, after = x[..., 1 : half + 1].flip(-1), x[..., -half - 1 : -1].flip(-1)
    windows = torch.cat([before, x, after], -1).unfold(-1, width, 1)
    return windows.sort(-1).values[..., half].contiguous()
