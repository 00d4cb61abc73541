"""The median filter of Whisper's word timing: the public function, its checks and its choice of back end."""

from numbers import Integral

from torch import Tensor

from .. import Kernel
from .._common.validation import Config, check_tensor, powers_of_two
from . import reference

CONFIG_SPACE = {
    "block": powers_of_two(256, 16384),  # Triton: outputs per program
    "run": powers_of_two(4, 16),  # Triton: outputs a thread computes at once
    "warps": powers_of_two(1, 8),  # Triton: warps per program
    "tile": powers_of_two(32, 65536),  # Numba: outputs per pass
}
DEFAULT_CONFIG = {"block": 1024, "run": 8, "warps": 4, "tile": 4096}
KERNEL = Kernel(
    __name__,
    reference.median_filter,
    fits=lambda backend, x, width: reference.needs_filtering(x, width),
    config_space=CONFIG_SPACE,
    default_config=DEFAULT_CONFIG,
)


def median_filter(x: Tensor, width: int, *, backend: str | None = None, config: Config | None = None) -> Tensor:
    """Return the median of each `width` neighbours along the last axis, with reflected edges. NaN is the largest.

    As in Whisper, rows of `width // 2` samples or fewer, which are too short to reflect, come back unfiltered.

    >>> import torch
    >>> median_filter(torch.tensor([1.0, 2.0, 9.0, 4.0, 5.0]), 3)
    tensor([2., 2., 4., 5., 4.])
    """
    check_tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis to filter along, got a scalar")
    if isinstance(width, bool) or not isinstance(width, (int, Integral)) or width < 1 or width % 2 == 0:
        raise ValueError(f"width must be a positive odd number, got {width!r}")
    return KERNEL(x, int(width), backend=backend, config=config)
