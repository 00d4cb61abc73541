"""The convolution on a CPU.

On x86, a dense convolution runs in `gemm.py`. oneDNN's channels-last kernel is as fast, but sums all the terms of an
output in one accumulator, which in float32 gives up to five times the error of eager PyTorch. `library.py` handles
other CPUs, and bfloat16 where the CPU has instructions for it.
"""

import torch
from torch import Tensor

from ..._common import torch_internals
from ..._common.numba_utils import flat_view
from ..._common.validation import Config
from ..op import DEFAULT_TILE, Epilogue
from ..weights import Geometry, PackedWeight, rearrange
from . import gemm, library
from .epilogue import Output, clip_of


def pack(weight: Tensor, geometry: Geometry) -> PackedWeight:
    native = weight.dtype == torch.bfloat16 and torch_internals.onednn_has_bfloat16()
    packed = rearrange(weight if native else weight.float(), geometry)
    if packed.depthwise:
        return packed
    use_gemm = gemm.IS_TUNED and not native
    return packed._replace(matrix=(gemm if use_gemm else library).pack(packed), library=not use_gemm)


def convolve(
    x: Tensor, weight: PackedWeight, left: int, crop: int, epilogue: Epilogue, y: Tensor, kept: Tensor, config: Config
) -> None:
    for clip in range(x.shape[0]):
        output = Output(clip, epilogue, y, kept)
        if weight.depthwise:
            geometry = (weight.taps, weight.step, weight.dilation, weight.phases, left, crop)
            output.write("conv1d", clip_of(x, clip), taps=flat_view(weight.matrix), geometry=geometry)
        elif not weight.library:
            gemm.convolve(clip_of(x, clip), weight, left, crop, output, config.get("tile", DEFAULT_TILE))
        else:
            library.convolve(x[clip].T, weight, left, crop, output)


def pointwise(x: Tensor, epilogue: Epilogue, y: Tensor, kept: Tensor) -> None:
    for clip in range(x.shape[0]):
        Output(clip, epilogue, y, kept).write("pointwise", clip_of(x, clip))
