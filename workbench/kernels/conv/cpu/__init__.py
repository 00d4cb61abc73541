"""The convolution on a CPU.

On x86, a dense convolution runs in `gemm.py`. oneDNN's channels-last kernel sums all the terms of an output in one
accumulator, which in float32 gives up to five times the error of eager PyTorch. `library.py` handles other CPUs, and
bfloat16 where the CPU has Intel's matrix unit, AMX.
"""

import torch
from torch import Tensor

from ..._common import torch_internals
from ..._common.numba_utils import CPU_FEATURES
from ..._common.validation import Config
from ..op import DEFAULT_TILE, Epilogue
from ..weights import Geometry, PackedWeight, rearrange
from . import depthwise, gemm, library

HAS_AMX = "+amx-bf16" in CPU_FEATURES


def pack(weight: Tensor, geometry: Geometry, rows: int | None = None) -> PackedWeight:
    if geometry.groups > 1:
        return rearrange(weight, geometry)
    native = weight.dtype == torch.bfloat16 and torch_internals.onednn_has_bfloat16()
    if gemm.IS_TUNED and not (native and HAS_AMX):
        return gemm.pack(weight, geometry, rows)
    packed = rearrange(weight if native else weight.float(), geometry)
    return packed._replace(matrix=library.pack(packed), library=True)


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config
) -> None:
    if weight.depthwise or weight.library:
        (depthwise if weight.depthwise else library).convolve(x, weight, left, crop, epilogue, y, kept)
    else:
        gemm.convolve(x, weight, left, crop, epilogue, y, kept, config.get("tile", DEFAULT_TILE))


def pointwise(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
    depthwise.convolve(x, None, 0, 0, epilogue, y, kept)
