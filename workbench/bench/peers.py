"""NVIDIA's CUDA kernel for BigVGAN, the fastest peer, built from the sources in the `bigvgan` package."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .generator import Activation


@functools.cache
def _extension() -> Any:
    """Built with NVIDIA's flags, but for this card: their loader asks for sm_70, which CUDA 13 rejects."""
    from torch.utils import cpp_extension

    package = importlib.util.find_spec("bigvgan")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("its sources come from the bigvgan package, which is not installed")
    folder = Path(package.origin).parent / "alias_free_activation" / "cuda"
    sources = [str(folder / name) for name in ("anti_alias_activation.cpp", "anti_alias_activation_cuda.cu")]
    flags = ["-O3", "--use_fast_math", "-U__CUDA_NO_HALF_OPERATORS__", "-U__CUDA_NO_HALF_CONVERSIONS__"]
    flags += ["--expt-relaxed-constexpr", "--expt-extended-lambda"]
    return cpp_extension.load("workbench_nvidia_peer", sources, extra_cflags=["-O3"], extra_cuda_cflags=flags)


class NvidiaActivation(nn.Module):
    """An activation on NVIDIA's kernel. Its tensors must have the input's type."""

    def __init__(self, eager: Activation) -> None:
        super().__init__()
        self.kernel = _extension().forward
        self.tensors = (eager.upsample.filter, eager.downsample[0].filter, eager.act.alpha, eager.act.beta)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, *self.tensors)
