"""The median filter of Whisper's word timing: the public function, its checks and its choice of back end."""

from numbers import Integral

import torch
from torch import Tensor

from ... import runtime
from .. import load_backend
from .._common.torch_modes import fall_back_if, is_recorded, why_no_custom_kernel
from .._common.validation import Config, check_backend, check_config, check_tensor, powers_of_two
from . import reference

CONFIG_SPACE = {
    "block": powers_of_two(256, 16384),  # Triton: outputs per program
    "run": powers_of_two(4, 16),  # Triton: outputs a thread computes at once
    "warps": powers_of_two(1, 8),  # Triton: warps per program
    "tile": powers_of_two(32, 65536),  # Numba: outputs per pass
}
DEFAULT_CONFIG = {"block": 1024, "run": 8, "warps": 4, "tile": 4096}


def median_filter(x: Tensor, width: int, *, backend: str | None = None, config: Config | None = None) -> Tensor:
    """The median of each `width` neighbours along the last axis, with the edges reflected. NaN counts as the largest.

    As in Whisper, rows of `width // 2` samples or fewer, which are too short to reflect, come back unfiltered.

    >>> median_filter(torch.tensor([1.0, 2.0, 9.0, 4.0, 5.0]), 3)
    tensor([2., 2., 4., 5., 4.])
    """
    check_tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis to filter along, got a scalar")
    if isinstance(width, bool) or not isinstance(width, Integral) or width < 1 or width % 2 == 0:
        raise ValueError(f"width must be a positive odd number, got {width!r}")
    check_backend(backend)
    config, width = DEFAULT_CONFIG | check_config(config, CONFIG_SPACE), int(width)

    def run(chosen: str) -> Tensor:
        if width == 1 or x.shape[-1] <= width // 2 or x.numel() == 0:
            return x.clone(memory_format=torch.contiguous_format)
        if chosen == "torch":
            return reference.median_filter(x, width)
        source = x.resolve_neg().contiguous()
        y = torch.empty_like(source)
        load_backend(__name__, chosen).run(source, y, width, config)
        return y

    reason = why_no_custom_kernel(x) or ("autograd or a compiler, for median_filter" if is_recorded([x]) else None)
    backend = fall_back_if(reason, backend)
    return run("torch") if backend == "torch" else runtime.run_on_backend(backend, x.device, x.dtype, run)
