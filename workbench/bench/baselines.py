"""The fastest alternatives to our kernels: torch.compile, NVIDIA's CUDA kernel, and transformers' Whisper."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import runtime
from ..kernels._common.torch_internals import forget_compiled
from .bigvgan import Activation
from .whispers import with_random_weights


def working_baselines(makers: Mapping[str, Callable[[], Any]], *args: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Build each baseline and try it on `args`. Returns those that work here, and the error of each other one."""
    found, left_out = {}, {}
    for name, make in makers.items():
        try:
            function = make()
            function(*args)
            found[name] = function
        except Exception as error:  # a baseline that fails must not stop the benchmark
            left_out[name] = runtime.describe(error)
    return found, left_out


def start_numba_threads() -> None:
    """Start Numba's thread pool now. Whisper's DTW would do so later, and reset PyTorch's thread count to all cores."""
    threads = torch.get_num_threads()
    importlib.import_module("numba").get_num_threads()
    torch.set_num_threads(threads)


def compiled(module: nn.Module) -> Callable[[Tensor], Tensor]:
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


def compiled_whisper(size: str, mel: Tensor, tokens: int) -> Callable[[], object]:
    """transformers' Whisper of that size in float16, compiled over a static cache. It has no logit filters."""
    transformers = importlib.import_module("transformers")
    model = with_random_weights(size, mel.device).half()
    settings = transformers.GenerationConfig(
        max_new_tokens=tokens, cache_implementation="static", decoder_start_token_id=50258
    )
    model.generation_config, features = settings, mel.half()

    def generate() -> object:
        found = transformers.GenerationMixin.generate(model, input_features=features, generation_config=settings)
        if found.shape[1] != tokens + 1:
            raise RuntimeError(f"it made {found.shape[1] - 1} tokens, and not {tokens}")
        return found.tolist()

    return generate
