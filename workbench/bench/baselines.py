"""The fastest alternatives to our kernels: torch.compile, and NVIDIA's CUDA kernel."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels._common.torch_internals import forget_compiled
from .bigvgan import Activation


def start_numba_threads() -> None:
    """Start Numba's thread pool now. Whisper's DTW would do so later, and reset PyTorch's thread count to all cores."""
    threads = torch.get_num_threads()
    importlib.import_module("numba").get_num_threads()
    torch.set_num_threads(threads)


def compiled(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return the module's `forward` under `torch.compile`, with static shapes."""
    log = logging.getLogger("torch.utils.cpp_extension")  # on import, it warns of a CUDA build with no GPU
    disabled, log.disabled = log.disabled, True
    try:
        importlib.import_module(log.name)
    finally:
        log.disabled = disabled
    forget_compiled(type(module).forward)  # or Dynamo would hit its recompile limit, and run eagerly
    return torch.compile(module.forward, dynamic=False, fullgraph=True)


@functools.cache
def _extension() -> Any:
    """Build and load NVIDIA's kernel, with their flags. Their loader targets sm_70, which CUDA 13 rejects."""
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
    """Runs an `Activation` with NVIDIA's CUDA kernel. Its parameters and filters must have the input's dtype."""

    def __init__(self, eager: Activation) -> None:
        super().__init__()
        self.kernel = _extension().forward
        self.tensors = (eager.upsample.filter, eager.downsample[0].filter, eager.act.alpha, eager.act.beta)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, *self.tensors)
